"""A request's CPU time beside the bare model's and other servers', and where that time goes."""

import contextlib
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import machine
from benchmarks.bench import Bench
from benchmarks.clients import Cost, one_at_a_time, rank, rank_cost
from benchmarks.peers.launch import MODEL, PEERS, VERSION, is_installed, run_peer
from benchmarks.pods import Pod
from benchmarks.workload import CANDIDATES
from rankplane.contract.inference_pb2 import ModelInferRequest
from rankplane.engine.models import protocol

_PEER_NAMES = {"mlserver": "MLServer", "pytriton": "PyTriton"}


def cost(bench: Bench) -> None:
    """CPU time for a request"""
    workload, seconds = bench.workload, bench.sizes.round_seconds
    requests = workload.requests()
    bundles = {
        "fp32": bench.ads(),
        "int8": bench.bundle("int8", workload.model(), int8=True, data=str(workload.rows())),
    }
    with contextlib.ExitStack() as stack:
        pods = {name: stack.enter_context(bench.ranker(bench.release(bundle))) for name, bundle in bundles.items()}
        servers: dict[str, Callable[[], Cost]] = {n: partial(rank_cost, pods[n], requests, seconds) for n in pods}
        servers |= _peers(bench, stack)
        for pod in pods.values():
            rank_cost(pod, requests, seconds)
        rounds: dict[str, list[float]] = defaultdict(list)
        before = _node_totals(pods["fp32"])
        for _ in range(bench.sizes.rounds + 2):
            rounds["bare"].append(bench.bare_round())
            for name, measure in servers.items():
                rounds[name].append(measure().cpu_ms)
        after = _node_totals(pods["fp32"])
        shares = _stage_shares(bench, pods["fp32"])
        errors = {name: _largest_error(bench, pod) for name, pod in pods.items()}

    def ratio(name: str, base: str) -> float:
        return statistics.median(own / other for own, other in zip(rounds[name], rounds[base], strict=True))

    ms = {name: statistics.median(each) for name, each in rounds.items()}
    bench.record("Bare `InferenceSession.run`", ms["bare"], "ms")
    for name, limit in (("fp32", 0.75), ("int8", 0.6)):
        bench.record(f"Rankplane, {name}", ratio(name, "bare"), "× bare", at_most=limit, note=f"{ms[name]:.2f} ms")
    for name in _PEER_NAMES.values():
        if name in rounds:
            bench.record(f"{name}, with no feature work", ratio(name, "bare"), "× bare", note=f"{ms[name]:.2f} ms")
    if "MLServer" in rounds:
        bench.record("Rankplane, fp32, against MLServer", ratio("fp32", "MLServer"), "×", at_most=0.25)
    bench.record("Largest score error, fp32", errors["fp32"], at_most=1e-5)
    bench.record("Largest score error, int8", errors["int8"])
    nodes = {
        node: 1000 * (total - before[node][0]) / (count - before[node][1]) for node, (total, count) in after.items()
    }
    for (node, stage), share in shares.items():
        bench.record(f"Stage, fp32: `{node}`, {stage}", share * nodes[node], "ms")
    rest = statistics.mean(rounds["fp32"]) - sum(nodes.values())
    bench.record("Stage, fp32: the rest (gRPC, admission, metrics)", rest, "ms")


def profile(bench: Bench) -> None:
    """A flame graph"""
    seconds = max(1, round(4 * bench.sizes.round_seconds))
    path, rate = bench.settings.out / "flame.svg", 1000 / bench.bare_round()
    with bench.ranker(bench.release(bench.ads())) as pod, bench.load(pod, bench.workload.requests(), rate):
        sampling = ["--pid", str(pod.pid), "--duration", str(seconds), "--rate", "250", "--function", "--nonblocking"]
        command = [str(Path(sys.executable).with_name("py-spy")), "record", *sampling, "--output", str(path)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print(f"  wrote {path}")


def _peers(bench: Bench, stack: contextlib.ExitStack) -> dict[str, Callable[[], Cost]]:
    packed = map(protocol.pack, bench.workload.tensors())
    payloads = [
        ModelInferRequest(
            model_name=MODEL, model_version=VERSION, inputs=inputs, raw_input_contents=raw
        ).SerializeToString()
        for inputs, raw in packed
    ]
    method, model = f"/{protocol.SERVICE}/ModelInfer", bench.workload.model() / "model.onnx"
    servers: dict[str, Callable[[], Cost]] = {}
    for name in PEERS:
        if not is_installed(name):
            print(f"  {name} is left out: `make peers` installs it")
            continue
        peer = stack.enter_context(run_peer(name, model, CANDIDATES, [machine.SERVER_CPU]))
        servers[_PEER_NAMES[name]] = partial(one_at_a_time, *peer, method, payloads, bench.sizes.round_seconds)
    return servers


def _largest_error(bench: Bench, pod: Pod) -> float:
    expected = bench.workload.expected_scores()
    answers = rank(pod, bench.workload.requests()[: len(expected)])
    return float(np.abs(np.array([answer.scores for answer in answers]) - expected).max())


def _stage_shares(bench: Bench, pod: Pod) -> dict[tuple[str, str], float]:
    """Each stage's part of its node's time. Metrics know only nodes, and `explain` is too slow to time the rounds."""
    times = defaultdict(list)
    for request in bench.workload.requests(count=9):
        for each in pod.explain(request)["stages"]:
            times[each["node"], each["stage"]].append(each["ranMs"])
    medians = {key: statistics.median(each) for key, each in times.items()}
    return {key: own / sum(ms for (node, _), ms in medians.items() if node == key[0]) for key, own in medians.items()}


def _node_totals(pod: Pod) -> dict[str, tuple[float, float]]:
    """Each node's seconds and runs so far."""
    values = {(each.name, each.labels["node"]): each.value for each in pod.metrics() if "node" in each.labels}
    return {
        node: (total, values["rankplane_node_run_seconds_count", node])
        for (name, node), total in values.items()
        if name == "rankplane_node_run_seconds_sum"
    }
