"""A queue of admitted requests: the main traffic has one, and each experiment its own.

A request's level is decided when a worker takes it, since only then is its wait known.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from rankplane.engine.admission.costs import Costs
from rankplane.engine.admission.overload import NEWEST_FIRST, Ladder, Limit
from rankplane.engine.run import Level, Run
from rankplane.engine.workers import Task, Tier, Workers

# How long a request may queue when neither its scene nor its caller is in more of a hurry.
PATIENCE_SECONDS = 0.5
_PATIENCE_IN_COSTS = 20
# A run's CPU time understates its duration, since the loop shares the core.
COST_MARGIN = 1.25
_RANKED_LEVELS = (Level.FULL, Level.TRUNCATED, Level.LIGHT)
_LEVEL_OF_RUNG = (*_RANKED_LEVELS, Level.LIGHT)
_ALWAYS_ADMITTED_A_WORKER = 4


class _Waiting(NamedTuple):
    costs: Costs
    task: Task


class Lane:
    def __init__(self, workers: Workers, tier: Tier, loop_lag: Callable[[], float]) -> None:
        self.tier = tier
        self.ladder, self.limit = Ladder(), Limit()
        self._workers, self._loop_lag = workers, loop_lag
        self._waiting: OrderedDict[Run, _Waiting] = OrderedDict()
        self._candidates = self._pumps = 0
        self._lock = threading.Lock()

    @property
    def is_pressed(self) -> bool:
        return self.ladder.rung > 0 and bool(self._waiting)

    def admit(self, run: Run, costs: Costs, task: Task) -> None:
        """On the loop. Past the limit, the oldest requests are stopped to make room."""
        dropped = []
        floor = _ALWAYS_ADMITTED_A_WORKER * self._workers.count
        with self._lock:
            self._waiting[run] = _Waiting(costs, task)
            self._candidates += run.candidates
            while self._candidates > self.limit.candidates and len(self._waiting) > floor:
                dropped.append(next(iter(self._waiting)))
                self._remove(dropped[-1])
            needs_pump = self._pumps < self._workers.count
            self._pumps += needs_pump
        if needs_pump:
            self._workers.submit(self._pump(), self.tier)
        for oldest in dropped:
            oldest.stop()

    def leave(self, run: Run) -> None:
        """For a request that has ended, perhaps while still waiting."""
        if run in self._waiting:
            with self._lock:
                self._remove(run)

    def _pump(self) -> Task:
        while task := self._take():
            yield from task
            yield

    def _take(self) -> Task | None:
        with self._lock:
            if not self._waiting:
                self._pumps -= 1
                return None
            now = time.monotonic()
            rung = self._feel_pressure(now)
            run = next(reversed(self._waiting) if rung == NEWEST_FIRST else iter(self._waiting))
            costs, task = self._waiting[run]
            self._remove(run)
        run.level = affordable_level(run, costs, max(run.level, _LEVEL_OF_RUNG[rung]), now)
        return task

    def _feel_pressure(self, now: float) -> int:
        oldest, (costs, _) = next(iter(self._waiting.items()))
        cost = costs.estimate(Level.FULL, oldest.candidates, now)
        patience = min(oldest.deadline - oldest.arrived, max(PATIENCE_SECONDS, _PATIENCE_IN_COSTS * cost))
        pressure = (now - oldest.arrived + self._loop_lag()) / patience
        self.limit.update(pressure, self._candidates, now)
        if len(self._waiting) == 1:
            self.ladder.rung = 0  # Nobody waits behind it, so it may have all the time that it has left.
            return 0
        shares = [costs.estimate(level, oldest.candidates, now) / patience for level in _RANKED_LEVELS]
        return self.ladder.update(pressure, shares)

    def _remove(self, run: Run) -> None:
        if self._waiting.pop(run, None):
            self._candidates -= run.candidates


def affordable_level(run: Run, costs: Costs, best: Level, now: float) -> Level:
    """The best level, from `best` down, whose recent median cost fits in the time left."""
    left = run.deadline - now
    for level in _RANKED_LEVELS[best:]:
        if costs.estimate(level, run.candidates, now) * COST_MARGIN < left:
            return level
    return Level.DEFAULT
