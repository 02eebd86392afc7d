import signal
from collections import Counter

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankplane.contract import ranker_pb2 as pb
from rankplane.contract.buckets import experiment_bucket
from rankplane.contract.values import wire_value
from tests.support.pod import one_model, trial
from tests.support.tiny import linear_bundle
from tests.support.waiting import eventually

IDS = list(range(1, 101)) * 10
INSIDE, OUTSIDE = (
    next(f"u{n}" for n in range(99) if (experiment_bucket(f"u{n}") < 500) == side) for side in (True, False)
)
LIGHT = {"light": {"bundle": "v2", "calibration": {"coefficient": 10}}}


@pytest.fixture(scope="module")
def models(folder, bundles):
    """`heavy` scores as v1 does, but slowly."""
    return bundles | {"heavy": linear_bundle(folder, "heavy", {"item.price": 0.001, "candidate.bid": 1}, busywork=12)}


def burst(pod, count, **fields):
    calls = [pod.method("Rank").future(pb.RankRequest(**fields), timeout=60) for _ in range(count)]
    return [call.result() for call in calls]


def levels(responses):
    return Counter(response.provenance.degradation for response in responses)


def experiment(stable, variant, **more):
    return {"name": "exp", "scene": "feed", "buckets": {"from": 0, "to": 499}, "variants": {stable.id: variant}, **more}


def test_overload_keeps_the_best_candidates_fails_nothing_and_passes(pod, models):
    pod.serve(one_model(models, "heavy", LIGHT, truncateTo=10, defaultScore=-1), experiments=[])
    responses = burst(pod, 150, item_ids=IDS, prerank_scores=IDS, top=12)
    assert pod.is_healthy() and levels(responses).keys() & {pb.DEGRADATION_TRUNCATED, pb.DEGRADATION_LIGHT_MODEL}
    best = {pb.DEGRADATION_TRUNCATED: 0.1, pb.DEGRADATION_LIGHT_MODEL: 2.0, pb.DEGRADATION_DEFAULT_SCORES: -1}
    for response in responses:
        if level := response.provenance.degradation:
            assert response.scores == pytest.approx([best[level] if item == 100 else -1 for item in IDS])
            assert response.defaulted == [at for at, score in enumerate(response.scores) if score == -1]
            if level != pb.DEGRADATION_DEFAULT_SCORES:
                assert response.order == [*range(99, 1000, 100), 0, 1]
    assert pod.rank(item_ids=IDS).provenance.degradation == pb.DEGRADATION_NONE


def test_a_deadline_is_answered_with_default_scores(pod, models):
    pod.serve(one_model(models, "heavy", deadline="1ms", defaultScore=0.5), experiments=[])
    response = pod.rank(item_ids=IDS * 10)
    assert response.provenance.degradation == pb.DEGRADATION_DEFAULT_SCORES
    assert set(response.scores) == {0.5} and set(response.predictions["ctr.ctr"].values) == {0}


def test_a_node_over_its_quota_uses_its_light_model(pod, models):
    pod.serve(one_model(models, "heavy", LIGHT | {"quota": {"cpuPercent": 0.5}}), experiments=[])

    def light_answer():
        response = pod.rank(item_ids=IDS[:100])
        return response.provenance.degradation == pb.DEGRADATION_LIGHT_MODEL and response

    response = eventually(light_answer, "the quota to run out")
    assert response.provenance.bundles["ctr"] == "v2" and response.scores[0] == pytest.approx(0.02)


def test_an_experiment_gets_its_buckets_only_when_active_and_keeps_them_in_a_canary(pod, models):
    stable, variant = one_model(models, "v1"), one_model(models, "v1", score="ctr.score * 7")
    pod.serve(stable, experiments=[experiment(stable, variant)])
    assert pod.rank(user_id=INSIDE, item_ids=[10]).provenance.experiment == ""
    pod.settle(
        experiments=[experiment(stable, variant, active=True)], candidate=trial(one_model(models, "v2"), canary=100)
    )
    inside, outside = (pod.rank(bucket_key=user, user_id="x", item_ids=[10]) for user in (INSIDE, OUTSIDE))
    assert (inside.provenance.experiment, inside.provenance.release) == ("exp", stable.id)
    assert inside.scores == pytest.approx([0.07])
    assert (outside.provenance.experiment, outside.scores) == ("", pytest.approx([0.02]))


def test_an_experiment_over_its_quota_degrades_only_itself(pod, models):
    stable = one_model(models, "v1")
    pod.serve(
        stable, experiments=[experiment(stable, one_model(models, "heavy"), active=True, quota={"maxConcurrent": 1})]
    )
    calls = [
        pod.method("Rank").future(pb.RankRequest(user_id=user, item_ids=IDS * 3), timeout=60)
        for user in [INSIDE, OUTSIDE] * 4
    ]
    inside, outside = ([call.result() for call in calls[start::2]] for start in (0, 1))
    assert levels(outside) == {pb.DEGRADATION_NONE: 4}
    assert levels(inside).keys() == {pb.DEGRADATION_NONE, pb.DEGRADATION_DEFAULT_SCORES}
    whole = next(response for response in inside if not response.provenance.degradation)
    assert whole.scores == pytest.approx([item / 1000 for item in IDS * 3])
    assert pod.report().experiments[0].over_quota == levels(inside)[pb.DEGRADATION_DEFAULT_SCORES]


SCALARS = st.text(max_size=3) | st.integers(-(2**63), 2**63 - 1) | st.floats()
LISTS = (
    st.lists(st.text(max_size=3), max_size=3)
    | st.lists(st.integers(-9, 9), max_size=3)
    | st.lists(st.floats(width=32), max_size=3)
)
FIELDS = st.dictionaries(st.sampled_from(["bid", "slot", ""]), (SCALARS | LISTS).map(wire_value) | st.just(pb.Value()))
REQUESTS = st.builds(
    pb.RankRequest,
    user_id=st.text(max_size=3),
    item_ids=st.lists(st.integers(-1, 101), max_size=3),
    context=FIELDS,
    candidate_fields=st.just({}) | FIELDS,
    prerank_scores=st.just([]) | st.lists(st.floats(width=32), max_size=3),
)


def test_any_request_gets_scores_or_invalid_argument_and_never_counts_against_a_canary(pod, tmp_path):
    bundle = {"b": linear_bundle(tmp_path, "b", {"request.slot": 1, "candidate.bid": 1})}
    pod.serve(one_model(bundle, "b"), experiments=[])
    pod.settle(candidate=trial(one_model(bundle, "b", defaultScore=1), canary=50, shadow=50))

    @settings(derandomize=True, max_examples=200, deadline=None, database=None)
    @given(REQUESTS)
    def check(request):
        try:
            response = pod.rank(request)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
        else:
            assert len(response.scores) == len(request.item_ids)
            assert response.provenance.degradation == pb.DEGRADATION_NONE

    check()
    assert '"level": "error"' not in pod.log.read_text()


def test_calls_that_pile_up_during_a_stall_are_all_answered(pod, models):
    pod.serve(one_model(models, "v1"), experiments=[])
    pod.rank(item_ids=[1])
    pod.process.send_signal(signal.SIGSTOP)
    try:
        calls = [pod.method("Rank").future(pb.RankRequest(item_ids=[1]), timeout=120) for _ in range(3200)]
    finally:
        pod.process.send_signal(signal.SIGCONT)
    assert Counter(call.code() for call in calls) == {grpc.StatusCode.OK: 3200}
