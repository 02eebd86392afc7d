"""A ranker whose one core never runs out of requests. `make bench` has the times."""

import os

import pytest

from rankplane.contract import ranker_pb2 as pb
from tests.support.pod import Pod, one_model, traffic, trial
from tests.support.tiny import linear_bundle


def test_a_load_and_a_rollback_both_end(tmp_path, items):
    reads = {"good": {"item.price": 0.001, "candidate.bid": 1}, "bad": {"item.price": 0.002, "candidate.bid": 1}}
    bundles = {name: linear_bundle(tmp_path, name, weights, busywork=12) for name, weights in reads.items()}
    good, bad = (one_model(bundles, name) for name in reads)
    request, core = pb.RankRequest(item_ids=[10] * 1000), str(max(os.sched_getaffinity(0)))
    with Pod(tmp_path / "pod", prefix=["taskset", "--cpu-list", core], cores=1) as pod:
        pod.serve(good, items=items)
        with traffic(lambda _: pod.rank(request), threads=4) as answers:
            assert pod.settle(candidate=trial(bad)).releases[1].state == "Warm"
            pod.serve(bad)
            assert pod.settle(candidate=trial(good, 2, urgent=True)).releases[1].state == "Warm"
            pod.serve(good)
            assert pod.rank(item_ids=[10]).scores == pytest.approx([0.01])
    assert all(isinstance(answer, pb.RankResponse) for answer in answers)
    assert good.id in {answer.provenance.release for answer in answers}
