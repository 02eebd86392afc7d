import pytest

from rankplane.contract.scenes import Quota
from rankplane.engine.admission.costs import Costs
from rankplane.engine.admission.overload import NEWEST_FIRST, Ladder, Limit
from rankplane.engine.admission.quota import Meter, Standing
from rankplane.engine.context import Level

COSTS = (0.1, 0.02, 0.01)


def test_the_ladder_climbs_in_steps_and_comes_down_late():
    ladder = Ladder()
    pressures = [0.5, 0.65, 0.5, 0.3, 0.8, 0.5, 0.95, 0.6, 0.45, 0.3, 0.1]
    rungs = [ladder.update(pressure, COSTS, now) for now, pressure in enumerate(pressures)]
    assert rungs == [0, 1, 1, 1, 2, 2, NEWEST_FIRST, 3, 2, 1, 0]


def test_the_ladder_stays_light_for_a_while_after_repeated_losses_but_not_after_one_stall():
    ladder = Ladder()
    pressures = [0.95, 0.95, 0.1, 0.95, 0.1, 0.1, 0.1, 0.1]
    rungs = [ladder.update(pressure, COSTS, tick * 0.15) for tick, pressure in enumerate(pressures)]
    assert rungs == [NEWEST_FIRST, NEWEST_FIRST, 0, NEWEST_FIRST, 2, 2, 2, 0]


def test_the_limit_falls_under_lasting_overload_and_recovers():
    limit, waiting = Limit(), 50_000
    for tick in range(100):
        limit.update(pressure=waiting / 10_000, waiting_candidates=waiting, now=tick * 0.06)
        waiting = int(min(limit.candidates, 50_000))
    assert 5_000 <= limit.candidates <= 9_000
    for _ in range(100):
        limit.update(0.1, 1000, 7.0)
    assert limit.candidates > 500_000


def test_a_cost_is_the_recent_median_weighted_by_candidates():
    costs = Costs(truncate_to=150)
    for seconds in (0.002, 0.002, 0.5):
        costs.observe(Level.FULL, 150, seconds, now=10)
        costs.observe(Level.TRUNCATED, 950, seconds, now=10)
    assert costs.estimate(Level.FULL, 950, now=10) == pytest.approx(0.01)
    assert costs.estimate(Level.TRUNCATED, 5000, now=10) == pytest.approx(0.002)
    assert costs.estimate(Level.FULL, 950, now=12) == 0


def test_a_cpu_quota_holds_over_time():
    meter, quota, used = Meter(cores=2, now=0), Quota(cpuPercent=25), 0.0
    for tick in range(6000):
        if meter.standing(quota, tick / 100) is Standing.WITHIN:
            meter.charge(0.02, tick / 100)
            used += 0.02
    assert used == pytest.approx(0.25 * 2 * 60, rel=0.03)
    assert meter.cpu_percent(60) == pytest.approx(25, rel=0.05)


def test_a_concurrency_quota_counts_requests_in_progress():
    meter, quota = Meter(cores=1, now=0), Quota(maxConcurrent=2)
    meter.concurrent = 1
    assert meter.standing(quota, 0) is Standing.WITHIN
    meter.concurrent = 2
    assert meter.standing(quota, 0) is Standing.OVER and meter.refused == 1
