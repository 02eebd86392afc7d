"""Other shapes of request: a pre-rank, one large request on two cores, and ten times the candidates."""

import statistics

from benchmarks import machine
from benchmarks.ads104.data import CANDIDATES
from benchmarks.bench import Bench
from benchmarks.clients import rank_cost

_LARGE_REQUESTS = 200


def prerank(bench: Bench) -> None:
    """Two-tower pre-rank"""
    release = bench.release(bench.two_tower())
    requests = bench.workload.requests(3000, _LARGE_REQUESTS)
    with bench.ranker(release) as pod:
        rank_cost(pod, requests, bench.sizes.round_seconds)
        rounds = [
            (bench.bare_round(), rank_cost(pod, requests, bench.sizes.round_seconds)) for _ in range(bench.sizes.rounds)
        ]
    ratio = statistics.median(cost.cpu_ms / bare for bare, cost in rounds)
    cpu = statistics.median(cost.cpu_ms for _, cost in rounds)
    latency = statistics.median(cost.median_ms for _, cost in rounds)
    note = f"{cpu:.2f} ms of CPU, median latency {latency:.2f} ms"
    bench.record("CPU time to pre-rank 3,000 candidates", ratio, "× bare", at_most=0.4, headline=True, note=note)


def cores(bench: Bench) -> None:
    """Large requests"""
    release, seconds = bench.release(bench.ads()), bench.sizes.round_seconds
    small, large = bench.workload.requests(), bench.workload.requests(10 * CANDIDATES, _LARGE_REQUESTS)
    with (
        bench.ranker(release) as one,
        bench.ranker(release, cpus=machine.CPUS[-2:]) as two,
    ):
        rank_cost(one, small, seconds)
        small_memory = one.memory()
        rounds = [
            (rank_cost(one, small, seconds), rank_cost(one, large, seconds), rank_cost(two, large, seconds))
            for _ in range(bench.sizes.rounds)
        ]
        large_memory = one.memory()
    small_ms = statistics.median(each[0].cpu_ms for each in rounds)
    large_ms = statistics.median(each[1].cpu_ms for each in rounds)
    one_ms, two_ms = (statistics.median(each[index].median_ms for each in rounds) for index in (1, 2))
    note = f"{two_ms:.1f} ms against {one_ms:.1f} ms"
    bench.record("Median latency of 2,000 candidates, two cores", two_ms / one_ms, "× one core", at_most=0.7, note=note)
    note = f"{large_ms:.1f} ms against {small_ms:.2f} ms"
    bench.record("CPU time for ten times the candidates", large_ms / small_ms, "×", at_most=10, note=note)
    bench.record("Memory with ten times the candidates", large_memory / small_memory, "×", at_most=10)
