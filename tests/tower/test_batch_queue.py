import math

import pytest

from rankplane.contract.release import Batching
from rankplane.tower.batch_queue import BatchQueue, Waiting


def lane_of(*calls, max_rows=100):
    queue = BatchQueue(Batching(max_rows=max_rows, max_wait="5ms"))
    queue.waiting = [
        Waiting(**{"call": index, "rows": 10, "form": "a", "arrived": index / 1000, "deadline": math.inf} | call)
        for index, call in enumerate(calls)
    ]
    return queue


def taken(queue, now=0):
    return sorted(each.call for each in queue.take(now))


def test_a_batch_waits_for_company_as_long_as_its_oldest_call_may():
    queue = lane_of({}, {})
    assert queue.due() == 0.005
    assert taken(queue) == [0, 1]


def test_a_full_batch_runs_at_once():
    assert lane_of({"rows": 60}, {"rows": 40}).due() == 0


def test_a_batch_starts_early_enough_for_its_nearest_deadline():
    queue = lane_of({}, {"deadline": 0.005})
    queue.record(rows=10, run_seconds=0.001)
    assert queue.due() == pytest.approx(0.002)


def test_a_backlog_is_served_newest_first():
    queue = lane_of(*[{"rows": 40}] * 5)
    assert [taken(queue), taken(queue), taken(queue)] == [[3, 4], [1, 2], [0]]


def test_a_batch_does_not_grow_past_a_deadline():
    queue = lane_of({}, {}, {"deadline": 0.025})
    queue.record(rows=10, run_seconds=0.01)
    assert taken(queue) == [1, 2]


def test_one_row_switches_batching_off_and_never_cuts_a_call():
    queue = lane_of({}, {}, max_rows=1)
    assert queue.due() == 0
    assert [each.rows for each in queue.take(0)] == [10]


def test_calls_of_another_shape_wait_for_a_batch_of_their_own():
    queue = lane_of({}, {"form": "b"}, {})
    assert [taken(queue), taken(queue)] == [[0, 2], [1]]


def test_expired_calls_are_handed_back_unrun():
    queue = lane_of({"deadline": 1}, {"deadline": 3})
    assert [each.call for each in queue.expire(2)] == [0]
    assert taken(queue) == [1]
