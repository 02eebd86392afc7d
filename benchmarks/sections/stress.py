"""What must hold when a pod is hard pressed: a rollback on a saturated core, and huge requests beside small ones."""

import time

from benchmarks import machine
from benchmarks.bench import DEADLINE_MS, Bench, between, pause
from benchmarks.clients import rank
from benchmarks.service import Service
from rankplane_cli.load.summary import Summary, summarise

_OFFERED_IN_CAPACITIES, _SATURATED = 1.6, 0.95
_PATIENCE_SECONDS = 60
_HUGE_CANDIDATES, _HUGE_EVERY_SECONDS, _HUGE_DEADLINE_SECONDS = 50_000, 5, 10
_SMALL_DEADLINE_MS = 100


def rollback(bench: Bench) -> None:
    """A rollback on a saturated core"""
    good, bad = (bench.release(bundle, deadline=f"{DEADLINE_MS}ms") for bundle in (bench.ads(), bench.fresh()))
    requests, service = bench.workload.requests(), Service(bench.folder(), bench.items())
    with service.running(good):
        service.roll_out(bad)
        with bench.load(service, requests, _OFFERED_IN_CAPACITIES * bench.capacity(service, requests)) as load:
            time.sleep(bench.sizes.round_seconds)
            idle_before = machine.idle_seconds(machine.SERVER_CPU)
            began, ordered = pause(2 * bench.sizes.round_seconds)
            busy = 1 - (machine.idle_seconds(machine.SERVER_CPU) - idle_before) / (ordered - began)
            service.run("rollback")
            while load.calls[-1].release != good.id and time.monotonic() < ordered + _PATIENCE_SECONDS:
                time.sleep(0.2)
            time.sleep(1)
    ended = max(call.due + call.latency for call in load.calls if call.release == bad.id)
    before, during = between(load.calls, began, ordered), between(load.calls, ordered, ended)
    note = (
        f"{busy:.0%} busy at {before.rate:.0f} a second; {during.degradation['none']:.0%} undegraded, "
        f"against {before.degradation['none']:.0%} before"
    )
    if not any(call.release == good.id for call in load.calls):
        note = f"it had not ended by then; {note}"
    name = "Rollback to a cached release on a saturated core"
    bench.record(name, ended - ordered, "s", at_most=10, counts=busy >= _SATURATED, note=note, headline=True)


def mixed(bench: Bench) -> None:
    """Mixed request sizes"""
    small, huge = bench.workload.requests(), bench.workload.requests(_HUGE_CANDIDATES, 3)
    rate, seconds = 1000 / bench.bare_ms(), 20 * bench.sizes.round_seconds
    with bench.ranker(bench.release(bench.ads())) as pod:
        rank(pod, small)
        with bench.load(pod, small, rate, deadline=_SMALL_DEADLINE_MS / 1000) as small_load:
            time.sleep(1)
            began = time.monotonic()
            how = {"seconds": seconds, "even": True, "deadline": _HUGE_DEADLINE_SECONDS}
            with bench.load(pod, huge, 1 / _HUGE_EVERY_SECONDS, **how) as huge_load:
                large = huge_load.wait()
    calls = [call for call in small_load.calls if call.due >= began]
    beside = [call for call in calls if any(0 <= call.due - each.due < each.latency for each in large)]
    of_small, of_huge = summarise(calls), summarise(large)
    name = f"Default scores or errors beside {len(huge[0].item_ids):,} candidates every {_HUGE_EVERY_SECONDS} s"
    note = (
        f"of {of_small.requests:,} requests with {_SMALL_DEADLINE_MS} ms deadlines, and "
        f"{_lost(summarise(beside)):.2%} of the {len(beside):,} that met a huge one; "
        f"{of_huge.degradation['none']:.0%} of the {of_huge.requests} huge ones undegraded"
    )
    bench.record(name, 100 * _lost(of_small), "%", at_most=0.5, note=note, headline=True)


def _lost(summary: Summary) -> float:
    return summary.degradation["defaultScores"] + sum(summary.errors.values()) / summary.requests
