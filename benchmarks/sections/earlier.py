"""Overload and a costly experiment on this release and the last, with the same requests, rates and deadline."""

from collections import defaultdict

from benchmarks import variants
from benchmarks.bench import DEADLINE_MS, Bench, median_ms, share
from benchmarks.installs import last_release
from benchmarks.sections.overload import CANDIDATES, PLAN, QUOTA, REQUESTS, TRUNCATE_TO, ranked_percent
from rankplane_cli.load.summary import Summary, summarise


def earlier(bench: Bench) -> None:
    """Overload beside the last release"""
    requests, seconds = bench.workload.requests(CANDIDATES, REQUESTS), 2 * bench.sizes.round_seconds
    main = bench.built_by_last_release("ads104")
    light, heavy = (bench.built_by_last_release(each.__name__, each) for each in (variants.light, variants.heavy))
    stable = bench.release(main, light, deadline=f"{DEADLINE_MS}ms", truncateTo=TRUNCATE_TO)
    plan = PLAN | {"variants": {stable.id: bench.release(heavy, light)}, "quota": QUOTA}
    now: defaultdict[float | str, list[Summary]] = defaultdict(list)
    then: defaultdict[float | str, list[Summary]] = defaultdict(list)
    with (
        bench.ranker(bench.release(main, light), cache=bench.folder(), install=last_release()) as old,
        bench.ranker(stable) as new,
    ):
        capacity = bench.capacity(old, requests)
        for pod in (old, new):
            pod.serve(stable=stable, experiments=[plan | {"active": False}])
        # One stall of the machine costs a side about a percent, so they take many turns.
        for seed in range(2 * bench.sizes.rounds):
            for load in (0.5, 2, 4):
                for pod, rounds in ((old, then), (new, now)):
                    rounds[load].append(bench.offer(pod, requests, load * capacity, seconds, seed=seed))
            for pod, rounds in ((old, then), (new, now)):
                pod.assign(experiments=[plan])
                with bench.load(pod, requests, capacity / 2, seconds=seconds, seed=seed) as calls:
                    rounds["control"].append(summarise([call for call in calls.wait() if not call.experiment]))
                pod.assign(experiments=[plan | {"active": False}])
    bench.record("The last release's capacity", capacity, "a second")
    bench.record("50%: undegraded", 100 * share(now[0.5]), "%", at_least=100 * share(then[0.5]))
    for load in (2, 4):
        bench.record(
            f"{load:.0%}: ranked by a model", ranked_percent(now[load]), "%", at_least=ranked_percent(then[load])
        )
    bench.record("Control: undegraded", 100 * share(now["control"]), "%", at_least=100 * share(then["control"]))
    bench.record("Control: p99", median_ms(now["control"], "p99"), "ms", at_most=median_ms(then["control"], "p99"))
