"""A ranker's process whose model runs elsewhere: in a tower's process, in MLServer or in Triton."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from benchmarks.machine import family
from benchmarks.peers.launch import ENVIRONMENTS, MODEL, PEERS, VERSION, is_installed, run_peer
from rankplane.bundles.build import build_bundle
from rankplane.contract import ranker_pb2 as pb
from tests.support.pod import Pod, release, trial
from tests.support.sequence_model import write_din
from tests.support.tiny import linear_bundle, write_items
from tests.support.waiting import eventually, free_port, unavailable

MAX_ROWS = 16
BEST_TWO = {"name": "best", "select": {"by": "item.price", "top": 2}}
LIGHT = {"light": {"bundle": "light"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("remote")


@pytest.fixture(scope="module")
def bundles(folder):
    din = build_bundle(write_din(folder / "din-source"), "din", folder / "din").ref
    return {"din": din, "light": linear_bundle(folder, "light", {"item.price": 0.001})}


@pytest.fixture(scope="module")
def stable(bundles):
    on_tower = {"tower": "sequence"}
    scenes = [
        scene("local"),
        scene("tower", on_tower),
        {"name": "phased", "nodes": [BEST_TWO, scene("", on_tower)["nodes"][0] | {"candidates": "best"}]},
        scene("hasty", on_tower | LIGHT, deadline="500ms"),
        scene("hasty-alone", on_tower, deadline="500ms", defaultScore=-1),
    ]
    return release(scenes, bundles, towers=[{"name": "sequence", "batching": {"maxWait": "20ms"}}])


@pytest.fixture(scope="module")
def tower(folder, stable):
    with Pod(folder / "tower", "rankplane.tower", tower="sequence", device="cpu") as pod:
        pod.serve(stable, items={"uri": "unread", "key": "item_id"})
        yield pod


@pytest.fixture(scope="module")
def process(folder):
    with Pod(folder / "ranker") as pod:
        pod.assign(items=write_items(folder / "items.parquet"))
        yield pod


@pytest.fixture
def ranker(process, tower, stable):
    process.serve(stable, towers={"sequence": [tower.target]})
    eventually(lambda: not rank(process, "tower").provenance.degradation, "the tower to answer")
    return process


def scene(name, model=None, **more):
    return {"name": name, "nodes": [{"name": "ctr", "model": {"bundle": "din", **(model or {})}}], **more}


def rank(pod, scene, rows=3):
    """The caller waits for less than a scene without a deadline would."""
    random = np.random.default_rng(rows)
    return pod.rank(
        scene=scene,
        item_ids=range(1, rows + 1),
        context={"history": {"integers": {"values": random.integers(100, size=rows).tolist()}}},
        candidate_fields={"bid": {"numbers": {"values": random.normal(size=rows).tolist()}}},
        timeout=5 if scene.startswith("hasty") else 60,
    )


def assert_as_in_process(ranker, answer):
    assert not answer.provenance.degradation
    assert answer.scores == pytest.approx(rank(ranker, "local", len(answer.scores)).scores[:], abs=1e-5)


def assert_falls_back(ranker):
    def light():
        answer = rank(ranker, "hasty")
        assert answer.provenance.degradation >= pb.DEGRADATION_LIGHT_MODEL
        return answer.provenance.degradation == pb.DEGRADATION_LIGHT_MODEL and answer

    assert eventually(light, "the light model").scores == pytest.approx([0.001, 0.002, 0.003])
    answer = rank(ranker, "hasty-alone")
    assert (answer.provenance.degradation, answer.scores) == (pb.DEGRADATION_DEFAULT_SCORES, [-1, -1, -1])
    assert ranker.report().ready


def batches(tower):
    samples = dict(line.split(" ") for line in tower.metrics().splitlines() if line.startswith("rankplane_tower"))
    return np.array([float(samples[f"rankplane_tower_{name}_count"]) for name in ("batch_rows", "queue_seconds")])


def test_a_tower_scores_the_survivors_of_a_select(ranker):
    assert rank(ranker, "phased").scores == pytest.approx([0, *rank(ranker, "local").scores[1:]], abs=1e-5)


def test_a_tower_gives_the_scores_in_process_whatever_else_is_in_the_batch(ranker, tower):
    def shared_a_batch():
        before = batches(tower)
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(lambda rows: rank(ranker, "tower", rows), (1, 2, 3, 5, 20, 49, 60, 100)))
        for answer in answers:
            assert_as_in_process(ranker, answer)
        runs, calls = batches(tower) - before
        return runs < calls

    eventually(shared_a_batch, "two calls to meet")


def test_a_slow_tower_means_the_light_model_and_then_default_scores(ranker, tower):
    tower.process.send_signal(signal.SIGSTOP)
    try:
        assert_falls_back(ranker)
    finally:
        tower.process.send_signal(signal.SIGCONT)


def test_a_dead_tower_degrades_and_comes_back_without_the_operator(ranker, tower, stable):
    tower.stop(signal.SIGKILL)
    try:
        assert_falls_back(ranker)
    finally:
        tower.start()
    assert tower.wait_for(lambda report: report.ready, "readiness").stable == stable.id
    assert tower.is_healthy()
    eventually(lambda: not rank(ranker, "tower").provenance.degradation, "the ranker to find the tower again")


def test_a_dead_replica_is_passed_over(ranker, tower):
    ranker.assign(towers={"sequence": [f"127.0.0.1:{free_port()}", tower.target]})
    for _ in range(6):
        assert_as_in_process(ranker, rank(ranker, "tower"))


def test_a_tower_with_no_pods_degrades_stable_and_holds_a_candidate_back(ranker, tower, bundles):
    candidate = release([scene("tower", {"tower": "sequence"})], bundles, towers=[{"name": "sequence"}])
    report = ranker.settle(towers={}, candidate=trial(candidate, canary=100))
    assert (report.releases[1].state, report.canary) == ("Retrying", 0)
    assert 'tower "sequence": it has no pods' in report.releases[1].error
    assert_falls_back(ranker)

    ranker.assign(towers={"sequence": [tower.target]})
    ranker.wait_for(lambda report: report.releases[1].state == "Warm", "the candidate")


TRITON_CLIENT = """
import json, sys, numpy as np, tritonclient.grpc as triton
client, name = triton.InferenceServerClient(sys.argv[1]), sys.argv[2]
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(name)
assert not client.is_model_ready("other")
model, inputs = client.get_model_metadata(name), []
for each in model.inputs:
    values = np.zeros([2, *each.shape[1:]], triton.triton_to_np_dtype(each.datatype))
    inputs.append(triton.InferInput(each.name, values.shape, each.datatype).set_data_from_numpy(values))
answer = client.infer(name, inputs, request_id="r1")
outputs = {each.name: [each.datatype, list(each.shape), answer.as_numpy(each.name).shape] for each in model.outputs}
print(json.dumps([client.get_server_metadata().name, answer.get_response().id, outputs]))
"""


def test_tritons_own_client_can_call_a_tower(tower, bundles):
    if not is_installed("pytriton"):
        unavailable("pytriton is not installed: run make peers")
    command = [ENVIRONMENTS / "pytriton/bin/python", "-c", TRITON_CLIENT, tower.target, bundles["din"].sha256]
    assert json.loads(subprocess.check_output(command)) == ["rankplane", "r1", {"ctr": ["FP32", [-1, 1], [2, 1]]}]


def listening_hosts(pid):
    """In the kernel's hexadecimal, for the process and its children."""
    sockets = set()
    for member in family(pid):
        for descriptor in Path(f"/proc/{member}/fd").iterdir():
            with suppress(FileNotFoundError):
                sockets.add(str(descriptor.readlink()))
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@pytest.mark.parametrize("name", PEERS)
def test_an_existing_server_gives_the_scores_in_process(process, bundles, folder, name):
    if not is_installed(name):
        unavailable(f"{name} is not installed: run make peers")
    with run_peer(name, folder / "din/model.onnx", MAX_ROWS) as peer:
        assert {host[-8:] for host in listening_hosts(peer.pid)} == {"0100007F"}
        server = {"target": peer.target, "model": MODEL, "version": VERSION, "maxRows": MAX_ROWS}
        scenes = [
            scene("local"),
            scene("server", {"server": server}),
            scene("hasty", {"server": server} | LIGHT, deadline="500ms"),
            scene("hasty-alone", {"server": server}, deadline="500ms", defaultScore=-1),
        ]
        process.serve(release(scenes, bundles))
        for rows in (1, MAX_ROWS, 2 * MAX_ROWS + 3):
            assert_as_in_process(process, rank(process, "server", rows))

        unknown = release([scene("server", {"server": server | {"version": "2"}})], bundles)
        load = process.settle(candidate=trial(unknown)).releases[1]
        assert load.state == "Retrying"
        assert 'The remote model "model" gave no scores' in load.error
    assert_falls_back(process)
