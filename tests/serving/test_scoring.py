import math

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from rankplane.contract import ranker_pb2 as pb
from rankplane.contract.buckets import experiment_bucket
from rankplane.contract.values import wire_value
from tests.support.pod import one_model, release
from tests.support.tiny import linear_bundle, write_table


def test_scores_come_in_request_order_with_their_provenance(pod, bundles):
    stable = one_model(bundles, "v1")
    report = pod.serve(stable)
    response = pod.rank(user_id="u1", item_ids=[30, 10, 30])
    assert response.scores == pytest.approx([0.03, 0.01, 0.03])
    assert response.predictions["ctr.ctr"].values == response.scores
    provenance = response.provenance
    assert (provenance.release, provenance.scene, dict(provenance.bundles)) == (stable.id, "feed", {"ctr": "v1"})
    assert (provenance.epoch, provenance.bucket) == (report.epoch, experiment_bucket("u1"))
    assert not response.defaulted and provenance.degradation == pb.DEGRADATION_NONE


def test_unknown_items_get_the_default_score(pod, bundles):
    pod.serve(one_model(bundles, "v1", defaultScore=-1))
    response = pod.rank(item_ids=[999, 10, -5])
    assert response.scores == pytest.approx([-1, 0.01, -1])
    assert response.predictions["ctr.ctr"].values == pytest.approx([0, 0.01, 0])
    assert response.defaulted == [0, 2] and response.provenance.degradation == pb.DEGRADATION_NONE
    assert pod.rank(item_ids=[999]).scores == [-1]
    assert pod.rank().scores == []


def test_calibration_follows_the_published_formula(pod, bundles):
    calibration = {"downsampling": 0.1, "coefficient": 2, "power": 0.5, "min": 0.03, "max": 0.2}
    pod.serve(one_model(bundles, "v1", {"calibration": calibration}, score="ctr.score + ctr.ctr.raw"))
    response = pod.rank(item_ids=[1, 50, 100])
    middle = 2 * math.sqrt(0.05 / (0.05 + 0.95 / 0.1))
    assert response.predictions["ctr.ctr"].values == pytest.approx([0.03, middle, 0.2])
    assert response.scores == pytest.approx([0.031, middle + 0.05, 0.3])


def test_a_score_that_is_not_finite_is_defaulted(pod, bundles):
    pod.serve(one_model(bundles, "v1", score="ctr.score / item.category"))
    response = pod.rank(item_ids=[2, 3])
    assert response.scores == pytest.approx([0.001, 0]) and response.defaulted == [1]


def test_fetches_chained_models_and_the_formula_work_in_any_declared_order(pod, folder, bundles):
    users = write_table(folder / "users.parquet", "id", id=["u1"], age=[30.0], city=[7])
    cities = write_table(folder / "cities.parquet", "id", id=[7], boost=[2.0])
    categories = write_table(folder / "categories.parquet", "id", id=["c:1", "c:2"], rate=[0.1, 0.2])
    cvr = linear_bundle(folder, "cvr", {"ctr.score": 1, "user.age": 0.01, "cat.rate": 1}, output="cvr")
    nodes = [
        {"name": "cvr", "model": {"bundle": "cvr"}},
        {"name": "city", "fetch": {"store": "cities", "key": "{user.city}"}},
        {"name": "cat", "fetch": {"store": "categories", "key": "c:{item.category}"}},
        {"name": "ctr", "model": {"bundle": "v1"}},
        {"name": "user", "fetch": {"store": "users", "key": "{request.user_id}"}},
    ]
    tables = {"users": users, "cities": cities, "categories": categories}
    scenes = [
        {"name": "search", "nodes": nodes, "score": "candidate.bid * cvr.score + city.boost * request.slot"},
        {"name": "feed", "nodes": nodes[3:4]},
    ]
    stores = [{"name": name, "table": table} for name, table in tables.items()]
    pod.serve(release(scenes, {"v1": bundles["v1"], "cvr": cvr}, stores=stores))
    fields = {"candidate_fields": {"bid": wire_value([2.0, 9.0, 3.0, 1.0])}, "context": {"slot": wire_value(5)}}
    request = pb.RankRequest(user_id="u1", item_ids=[10, 999, 20, 30], **fields)
    response = pod.rank(request)
    assert response.predictions["cvr.cvr"].values == pytest.approx([0.41, 0, 0.52, 0.33])
    assert response.scores == pytest.approx([10.82, 0, 11.56, 10.33])
    assert pod.rank(user_id="stranger", item_ids=[10, 1, 1, 1], **fields).scores[0] == pytest.approx(2 * 0.11)
    assert pod.rank(scene="feed", item_ids=[10]).scores == pytest.approx([0.01])

    explained = pod.explain(request)
    assert explained["models"]["cvr"]["positions"] == [0, 2, 3]
    assert explained["models"]["cvr"]["requestFields"] == {"user.age": 30}
    assert explained["models"]["cvr"]["features"]["x2"] == pytest.approx([0.1, 0.2, 0])
    assert {stage["node"] for stage in explained["stages"]} == {"item", "user", "city", "cat", "ctr", "cvr", "score"}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"scene": "fed"}, "Did you mean feed?"),
        ({"item_keys": ["a"]}, "item_ids and item_keys"),
        ({"item_ids": [], "item_keys": ["a", "b"]}, "keys are integers"),
        ({"prerank_scores": [1.0]}, "prerank_scores has 1 values for 2"),
        ({"candidate_fields": {"bid": wire_value([1.0])}}, "candidate_fields['bid'] has 1 values"),
        ({"candidate_fields": {"bid": wire_value(1.0)}}, "must be a list"),
        ({"candidate_fields": {"bid": wire_value(["a", "b"])}}, "candidate_fields['bid'] is not a number"),
        ({"candidate_fields": {}}, "candidate_fields['bid'] is missing"),
        ({"item_ids": range(50_001)}, "the limit is 50,000"),
        ({"context": {chr(0x100 + number): {} for number in range(1001)}}, "context has 1,001 fields"),
        ({"context": {"query": wire_value("a" * 65_537)}}, "context['query'] has 65,537 characters"),
        ({"context": {"terms": wire_value([1] * 10_001)}}, "context['terms'] has 10,001 values"),
    ],
)
def test_a_malformed_request_is_told_which_field(pod, bundles, fields, named):
    pod.serve(one_model(bundles, "v1", score="ctr.score * candidate.bid"))
    with pytest.raises(grpc.RpcError) as refusal:
        pod.rank(**{"item_ids": [1, 2], "candidate_fields": {"bid": wire_value([1.0, 2.0])}, **fields})
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert named in refusal.value.details()


@pytest.mark.parametrize(
    ("payload", "code"),
    [(b"\xff\xff", "INVALID_ARGUMENT"), (bytes(17 << 20), "RESOURCE_EXHAUSTED")],
    ids=["junk", "huge"],
)
def test_bytes_that_are_no_request_are_refused(pod, payload, code):
    with pytest.raises(grpc.RpcError) as refusal:
        pod.channel.unary_unary("/rankplane.v1.Ranker/Rank")(payload, timeout=60)
    assert refusal.value.code().name == code


def test_reflection_describes_the_service(pod):
    database = ProtoReflectionDescriptorDatabase(pod.channel)
    assert "rankplane.v1.Ranker" in database.get_services()
    described = database.FindFileContainingSymbol("rankplane.v1.Ranker")
    assert [method.name for method in described.service[0].method] == ["Rank", "Embedding", "Feedback", "Events"]
