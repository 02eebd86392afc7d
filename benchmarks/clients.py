"""Calls one at a time, for a request's cost without any queue. Load comes from the command's own generator."""

import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import grpc

from benchmarks.machine import cpu_seconds
from rankplane.contract.errors import InvalidError
from rankplane.contract.ranker_pb2 import RankRequest, RankResponse

RANK = "/rankplane.v1.Ranker/Rank"
_TIMEOUT_SECONDS = 60


class Server(Protocol):
    @property
    def target(self) -> str: ...
    @property
    def pid(self) -> int: ...


class Cost(NamedTuple):
    cpu_ms: float
    """The server's, for a request."""
    median_ms: float
    answers: list[bytes]


def one_at_a_time(server: Server, method: str, payloads: Sequence[bytes], seconds: float) -> Cost:
    with grpc.insecure_channel(server.target) as channel:
        call: Any = channel.unary_unary(method)
        call(payloads[-1], timeout=_TIMEOUT_SECONDS)
        answers, times, cpu_before = [], [time.monotonic()], cpu_seconds(server.pid)
        for payload in itertools.cycle(payloads):
            answers.append(call(payload, timeout=_TIMEOUT_SECONDS))
            times.append(time.monotonic())
            if times[-1] - times[0] > seconds:
                break
        cpu = cpu_seconds(server.pid) - cpu_before
    latency = statistics.median(after - before for before, after in itertools.pairwise(times))
    return Cost(1000 * cpu / len(answers), 1000 * latency, answers)


def rank_cost(pod: Server, requests: Sequence[RankRequest], seconds: float) -> Cost:
    """A degraded answer is cheaper than a full one, so it would flatter the figure."""
    cost = one_at_a_time(pod, RANK, [request.SerializeToString() for request in requests], seconds)
    degraded = sum(bool(RankResponse.FromString(answer).provenance.degradation) for answer in cost.answers)
    if degraded > 0.005 * len(cost.answers):
        raise InvalidError(f"{degraded} of {len(cost.answers)} answers were degraded, with no other load.")
    return cost


def rank(pod: Server, requests: Sequence[RankRequest]) -> list[RankResponse]:
    with grpc.insecure_channel(pod.target) as channel:
        call = channel.unary_unary(RANK, RankRequest.SerializeToString, RankResponse.FromString)
        return [call(request, timeout=_TIMEOUT_SECONDS) for request in requests]
