"""A real ranker's dump, in Parquet and in Kafka, and what reads it: audit, features and bundle build."""

import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from rankplane.bundles.build import build_bundle
from rankplane.bundles.warmup import read_warmup
from rankplane.contract import ranker_pb2 as pb
from rankplane.contract.errors import InvalidError
from rankplane.contract.sources import Dump
from rankplane.contract.values import wire_value
from rankplane.telemetry.dump import Dumper
from rankplane.telemetry.dump_format import FORMAT_KEY, DumpRecord
from rankplane.telemetry.dump_reader import read_dump, read_dump_requests, read_feedback
from rankplane_cli.main import app
from tests.features.paths import MAP
from tests.support.kafka import Kafka
from tests.support.pod import Pod, release
from tests.support.tiny import linear_bundle, write_items, write_table
from tests.support.valkey import Valkey
from tests.support.waiting import eventually

FEATURES = """\
version: f1
fields:
  live.city: {type: int64, default: -1}
  stats.clicks: {type: float32}
  candidate.bid: {type: float32}
features:
  - {name: x0, op: cross, inputs: [live.city, item.category], buckets: 1000}
  - {name: x1, op: lookup, inputs: [user.affinity, item.category], default: -1}
  - {name: x2, op: bucketize, input: item.price, boundaries: [10, 50]}
  - {name: x3, op: expression, formula: candidate.bid * item.price + stats.clicks}
  - {name: x4, op: hash, input: user.age, buckets: 1000}
  - {name: words, op: tokenise, input: request.query}
  - {name: x5, op: hash, input: words, buckets: 1000, maxLength: 1}
  - {name: x6, op: sequence, inputs: [user.recent, item.price], maxLength: 1}
"""
NODES = [
    {"name": "user", "fetch": {"store": "users", "key": "{request.user_id}"}},
    {"name": "live", "fetch": {"store": "redis", "key": "user:{request.user_id}"}},
    {"name": "stats", "fetch": {"store": "redis", "key": "category:{item.category}"}},
    {"name": "ctr", "model": {"bundle": "m", "calibration": {"coefficient": 2}}},
]
REQUESTS = [
    pb.RankRequest(
        request_id="known",
        user_id="ann",
        item_ids=[5, 999, 60, 22],
        context={"query": wire_value("Red shoes")},
        candidate_fields={"bid": wire_value([0.1, 0.2, 0.3, 0.4])},
    ),
    pb.RankRequest(request_id="gaps", user_id="bob", item_ids=[3, 4], candidate_fields={"bid": wire_value([1, 2])}),
    pb.RankRequest(request_id="stranger", user_id="eve", item_ids=[7]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dump")


@pytest.fixture(scope="module")
def kafka():
    with Kafka() as broker:
        yield broker


@pytest.fixture(scope="module")
def pod(folder):
    weights = {f"unused{number}": 0.001 for number in range(7)}
    bundle = linear_bundle(folder, "m", weights, files={"features.yaml": FEATURES})
    affinity = pa.array([{"2": 0.5, "0": 0.25}, None], MAP)
    users = write_table(
        folder / "users.parquet", "id", id=["ann", "bob"], age=[30, None], affinity=affinity, recent=[[9, 1], []]
    )
    with Valkey(folder) as valkey, Pod(folder / "pod") as running:
        valkey.client.hset("user:ann", "city", 712)
        valkey.client.hset("user:bob", "city", "n/a")
        valkey.client.hset("category:2", "clicks", "0.1")
        stores = [{"name": "users", "table": users}, {"name": "redis", "redis": {"url": valkey.url}}]
        stable = release([{"name": "feed", "nodes": NODES}], {"m": bundle}, stores=stores)
        running.serve(stable, items=write_items(folder / "items.parquet"))
        yield running


@pytest.fixture(scope="module")
def responses(pod, folder):
    """Leaves their dump in folder/dump. Turning the dump off writes what it holds."""
    pod.assign(dump={"percent": 100, "uri": str(folder / "dump")})
    answers = [pod.rank(request) for request in REQUESTS]
    eventually(lambda: pod.assign(dump=None) and rows_in(folder / "dump") == 6, "the dump's files")
    return answers


def rows_in(folder):
    return sum(pq.read_metadata(file).num_rows for file in folder.rglob("*.parquet"))


def audit(folder, dump, *more, features=FEATURES):
    (folder / "training.yaml").write_text(features)
    arguments = [folder / "training.yaml", "--dump", dump, "--items", folder / "items.parquet", *more]
    return CliRunner().invoke(app, ["audit", *map(str, arguments)])


def test_a_dump_has_a_row_for_each_scored_candidate(folder, responses):
    rows = [row for batch in read_dump(str(folder / "dump")) for row in batch.to_pylist()]
    known = [row for row in rows if row["request_id"] == "known"]
    response = responses[0]
    assert [(row["position"], row["item_id"]) for row in known] == [(0, 5), (2, 60), (3, 22)]
    assert [row["prediction:score"] for row in known] == [response.scores[at] for at in (0, 2, 3)]
    assert [row["feature:x1"] for row in known] == [0.5, 0.25, -1]
    expected = {
        "user_id": "ann",
        "served_at_unix_ms": response.provenance.served_at_unix_ms,
        "release": response.provenance.release,
        "scene": "feed",
        "node": "ctr",
        "bundle": "m",
        "feature_version": "f1",
        "live.city": "712",
        "request.query": "Red shoes",
        "item.price": 5,
        "feature:x6": [9],
        "prediction:ctr.ctr": response.predictions["ctr.ctr"].values[0],
    }
    assert {name: known[0][name] for name in expected} == expected
    assert {file.parent for file in (folder / "dump").rglob("*.parquet")} == {
        folder / "dump/feed/ctr" / response.provenance.release
    }


def test_audit_finds_no_difference_on_a_clean_dump(folder, responses):
    result = audit(folder, folder / "dump")
    assert (result.exit_code, result.stdout) == (0, "7 of 7 features agree on all 6 rows.\n")


@pytest.mark.parametrize(
    ("served", "trained", "finding"),
    [
        (
            "[10, 50]",
            "[10, 70]",
            "x2: differs in 1 of 6 rows. In one, request 'known' was served 2.0, and offline gives 1.0",
        ),
        ("{type: int64, default: -1}", "{type: string}", "x0: differs in 6 of 6 rows"),
        ("input: request.query}", "input: request.query, lowercase: false}", "x5: differs in 3 of 6 rows"),
        ("user.age", "user.years", "x4: cannot be recomputed. "),
    ],
)
def test_audit_names_the_feature_with_a_planted_skew(folder, responses, served, trained, finding):
    result = audit(folder, folder / "dump", features=FEATURES.replace(served, trained))
    first, last = result.stdout.splitlines()
    assert result.exit_code == 1 and first.startswith(finding) and last.startswith("6 of 7 features agree")


def test_audit_does_not_pass_a_dump_of_another_feature_version(folder, responses):
    later = FEATURES.replace("f1", "f2")
    error = audit(folder, folder / "dump", features=later).exception
    assert 'no rows of feature version "f2". It has node "ctr" with feature version "f1"' in str(error)
    assert audit(folder, folder / "dump", "--node", "ctr", features=later).exit_code == 0


def test_a_dump_is_input_for_training(folder, responses, tmp_path):
    for file in (folder / "dump").rglob("*.parquet"):
        arguments = [folder / "m-source/features.yaml", "--input", file, "--output", tmp_path / "out.parquet"]
        arguments += ["--items", folder / "items.parquet", "--keep", "feature:x0"]
        assert CliRunner().invoke(app, ["features", *map(str, arguments)]).exit_code == 0
        written = pq.read_table(tmp_path / "out.parquet").to_pydict()
        assert written["x0"] == written["feature:x0"]


def test_a_dump_becomes_a_bundles_warm_up_requests(folder, responses, tmp_path):
    build_bundle(folder / "m-source", "warm", tmp_path / "warm", warmup_from=str(folder / "dump"))
    assert sorted(read_warmup(tmp_path / "warm"), key=str) == sorted(REQUESTS, key=str)


def test_a_dump_goes_to_kafka_and_serving_outlives_the_broker(folder, pod, responses, kafka):
    topic = kafka.topic(partitions=2)
    uri = f"kafka://{kafka.address}/{topic['topic']}"
    pod.assign(dump={"percent": 100, "kafka": topic})
    kafka.stop()
    assert [pod.rank(request).scores for request in REQUESTS] == [response.scores for response in responses]
    kafka.start()
    eventually(lambda: len(kafka.values(topic)) == 3, "the dump's messages")
    assert {pa.ipc.open_stream(value).schema.metadata[FORMAT_KEY] for value in kafka.values(topic)} == {b"1"}
    assert audit(folder, uri).stdout == "7 of 7 features agree on all 6 rows.\n"
    assert sorted(read_dump_requests(uri), key=str) == sorted(REQUESTS, key=str)


def test_a_dump_that_cannot_start_is_logged_and_fails_no_request(pod, kafka):
    pod.assign(dump={"percent": 100, "kafka": kafka.topic() | {"secretRef": {"name": "absent"}}})
    assert len(pod.rank(REQUESTS[0]).scores) == 4
    assert 'Secret \\"absent\\" does not exist' in pod.log.read_text()


def record(rows=1, **features):
    request = pb.RankRequest(request_id="r", item_ids=range(rows))
    return DumpRecord(request, pb.Provenance(scene="s", release="r"), "n", "v", np.arange(rows), {}, {}, features, {})


def test_a_stuck_dump_drops_rather_than_blocks(tmp_path):
    now, entered, released = [0], threading.Event(), threading.Event()
    dumper = Dumper(Dump(uri=str(tmp_path)), None, clock=lambda: now[0])
    dumper.offer(lambda: entered.set() or [record()] * released.wait())
    entered.wait()
    for _ in range(1000):
        dumper.offer(lambda: [record()])
    assert 900 < dumper.dropped < 1000
    now[0] = 60
    released.set()
    dumper.close()
    eventually(lambda: rows_in(tmp_path) == 1, "the one record that was not stale")
    assert dumper.dropped == 1000


def test_a_failed_write_is_counted(tmp_path):
    (tmp_path / "file").touch()
    dumper = Dumper(Dump(uri=str(tmp_path / "file")), None, clock=lambda: 0)
    dumper.offer(lambda: [record()])
    dumper.close()
    eventually(lambda: dumper.failures == 1, "the failure")


def test_percent_is_the_share_that_is_sampled(tmp_path):
    for percent, fewest, most in ((0, 0, 0), (10, 800, 1200), (100, 10_000, 10_000)):
        dumper = Dumper(Dump(uri=str(tmp_path), percent=percent), None)
        assert fewest <= sum(dumper.sampled("") for _ in range(10_000)) <= most
        dumper.close()


def test_with_feedback_every_pod_samples_the_same_requests_and_kafka_carries_both(kafka):
    topic = kafka.topic()
    first, second = (Dumper(Dump(kafka=topic, percent=20, feedback=True), None, clock=lambda: 0) for _ in range(2))
    outcomes = [pb.Outcome(request_id=str(n), prediction="ctr.ctr", positions=[4], observed=[1]) for n in range(1000)]
    wanted = list(filter(second.wants_feedback, outcomes))
    assert wanted == [outcome for outcome in outcomes if first.sampled(outcome.request_id)]
    assert 160 < len(wanted) < 240
    first.offer(lambda: [record()])
    second.offer_feedback(wanted)
    first.close()
    second.close()
    uri = f"kafka://{kafka.address}/{topic['topic']}"
    assert [known["ctr.ctr"].request_id for known in read_feedback(uri).values()] == [x.request_id for x in wanted]
    assert len(list(read_dump(uri))) == 1


def test_a_record_too_large_for_one_message_is_split(kafka):
    topic, noise = kafka.topic(), np.random.default_rng(0).random((4, 50_000))
    dumper = Dumper(Dump(kafka=topic), None, clock=lambda: 0)
    dumper.offer(lambda: [record(50_000, **{f"x{n}": pa.array(column) for n, column in enumerate(noise)})])
    dumper.close()
    tables = eventually(lambda: [pa.ipc.open_stream(value).read_all() for value in kafka.values(topic)], "messages")
    assert len(tables) > 1 and pa.concat_tables(tables)["position"].to_pylist() == list(range(50_000))


def test_a_misspelt_kafka_setting_is_named(tmp_path, kafka):
    (tmp_path / "login").mkdir()
    (tmp_path / "login/sasl.usernam").write_text("ann")
    with pytest.raises(InvalidError, match=r"sasl\.usernam"):
        Dumper(Dump(kafka=kafka.topic() | {"secretRef": {"name": "login"}}), tmp_path)


@pytest.mark.parametrize(
    ("metadata", "message"), [(None, "is not part of a Rankplane dump"), ({FORMAT_KEY: b"2"}, "dump of format 2")]
)
def test_only_a_known_format_is_read(tmp_path, metadata, message):
    pq.write_table(pa.table({"x": [1]}, metadata=metadata), tmp_path / "part.parquet")
    with pytest.raises(InvalidError, match=message):
        list(read_dump(str(tmp_path)))
