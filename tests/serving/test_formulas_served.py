"""Time, vectors, fusion and calibration tables on a real ranker: through warm-up, shadow and the dump."""

import time
from datetime import UTC, datetime, timedelta

import grpc
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from rankplane.contract.values import wire_value
from rankplane_cli.main import app
from rankplane_cli.replay.recording import read_recording
from tests.support.pod import one_model, release, trial
from tests.support.tiny import linear_bundle, write_items
from tests.support.waiting import eventually

START = datetime(2024, 1, 1, tzinfo=UTC)
DAY = 86_400
FEATURES = """\
version: f1
fields:
  request.taste: {type: vector<2>}
  item.vector: {type: vector<2>}
features:
  - {name: x0, op: expression, formula: "coalesce(sqrt(age(item.created) / 86400), -1)"}
  - {name: x1, op: expression, formula: "dot(request.taste, item.vector)"}
"""


@pytest.fixture(scope="module")
def items(folder):
    """Item n was made on day n, and nobody knows when item 100 was."""
    created = [*(START + timedelta(days=n) for n in range(1, 100)), None]
    return write_items(folder / "items.parquet", created=created, vector=[[n, 1.0] for n in range(1, 101)])


@pytest.fixture(scope="module")
def bundles(bundles, folder):
    aged = "version: f1\nfeatures: [{name: x0, op: expression, formula: log(age(item.created))}]"
    return bundles | {
        "fresh": linear_bundle(folder, "fresh", {"age": 1, "likeness": 1}, files={"features.yaml": FEATURES}),
        "aged": linear_bundle(folder, "aged", {"age": 1}, files={"features.yaml": aged}),
    }


def on_day(day, **context):
    return {name: wire_value(value) for name, value in {"_time": int(START.timestamp()) + day * DAY, **context}.items()}


def test_warm_up_does_not_take_place_before_the_items_were_made(pod, bundles):
    by_scene = one_model(bundles, "v1", score="sqrt(age(item.created) / 86400)", defaultScore=-1)
    pod.serve(one_model(bundles, "v1"))
    for candidate in (one_model(bundles, "aged"), by_scene):
        assert pod.settle(candidate=trial(candidate)).releases[1].error == ""
    pod.serve(by_scene)
    response = pod.rank(item_ids=[1, 6, 100], context=on_day(10))
    assert (response.scores, response.defaulted) == ([3, 2, -1], [2])


def test_a_vector_of_the_wrong_length_is_an_invalid_argument(pod, bundles):
    pod.serve(one_model(bundles, "fresh"))
    assert pod.rank(item_ids=[1, 100], context=on_day(10, taste=[2.0, 5.0])).scores == [3 + 7, -1 + 205]
    with pytest.raises(grpc.RpcError, match="has 3 values, and is declared as a vector of 2") as refused:
        pod.rank(item_ids=[1], context=on_day(10, taste=[2.0, 5.0, 1.0]))
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_ranks_count_only_the_candidates_that_are_scored(pod, bundles):
    nodes = [
        {"name": "pre", "model": {"bundle": "v1"}},
        {"name": "best", "select": {"where": "rank(item.price) > 1", "by": "pre.score", "top": 3}},
        {"name": "ctr", "model": {"bundle": "v1"}, "candidates": "best"},
    ]
    scene = {"name": "feed", "nodes": nodes, "score": "10 * rank(ctr.score) + minmax(pre.score)"}
    pod.serve(release([scene], {"v1": bundles["v1"]}))
    assert pod.rank(item_ids=[10, 90, 50, 999, 30, 70]).scores == pytest.approx([0, 0, 20.5, 0, 30, 11])


def test_a_calibration_table_leaves_the_raw_output(pod, bundles):
    calibration = {"table": {"inputs": [0.02, 0.04], "outputs": [0.5, 0.7]}}
    pod.serve(one_model(bundles, "v1", {"calibration": calibration}, score="ctr.score + ctr.ctr.raw"))
    assert pod.rank(item_ids=[10, 30, 90]).scores == pytest.approx([0.51, 0.63, 0.79])


def test_a_dump_has_the_time_although_no_feature_reads_it(pod, bundles, tmp_path):
    pod.serve(one_model(bundles, "v1"), dump={"percent": 100, "uri": str(dump := tmp_path / "dump")})
    before, responses = int(time.time()), [pod.rank(item_ids=[1]), pod.rank(item_ids=[2], context=on_day(10))]
    eventually(lambda: pod.assign(dump=None) and list(dump.rglob("*.parquet")), "the dump's files")
    times = pq.read_table(dump)["request._time"].to_pylist()
    assert before <= times[0] <= time.time() and times[1] == on_day(10)["_time"].integer

    replayed = [case.request.context["_time"].integer for case in read_recording(str(dump), 9, None, {}).cases]
    assert replayed == [responses[0].provenance.served_at_unix_ms // 1000, times[1]]


def test_an_audit_finds_the_ages_that_were_served(pod, bundles, tmp_path):
    pod.serve(one_model(bundles, "fresh"), dump={"percent": 100, "uri": str(dump := tmp_path / "dump")})
    pod.rank(item_ids=[1, 100], context={"taste": wire_value([0.5, 1.0])})
    eventually(lambda: pod.assign(dump=None) and list(dump.rglob("*.parquet")), "the dump's files")
    (tmp_path / "features.yaml").write_text(FEATURES)
    audit = CliRunner().invoke(app, ["audit", str(tmp_path / "features.yaml"), "--dump", str(dump)])
    assert (audit.exit_code, audit.output.strip()) == (0, "2 of 2 features agree on all 2 rows.")
