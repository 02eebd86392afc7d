"""Admits a request: applies quotas, queues it in its lane, waits for it, and charges for what it used."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection
from functools import partial

from rankplane.contract.assignment import Experiment
from rankplane.contract.scenes import Quota
from rankplane.engine.admission.costs import Costs
from rankplane.engine.admission.lane import COST_MARGIN, Lane, affordable_level
from rankplane.engine.admission.quota import Meter, Standing
from rankplane.engine.arranging import Arranged
from rankplane.engine.context import Execution, Level, RequestContext
from rankplane.engine.executor import Executor, Job
from rankplane.engine.schedule import ScheduledScene
from rankplane.engine.steps.ordering import Ordering
from rankplane.engine.steps.predicting import EMBEDDING
from rankplane.engine.workers import Tier

_LAG_TICK_SECONDS = 0.05
# An idle pod runs work this short on the loop: handing it to a worker and back would cost about as much.
_INLINE_SECONDS, _IDLE_LAG_SECONDS = 0.0005, 0.005
# With one core it runs longer work there too. Calls that wait for the loop are hidden from admission, so a streak
# of such work, with no pause in it, must be short in itself and beside the deadline.
_STREAK_SECONDS, _STREAKS_IN_A_DEADLINE, _PAUSE_SECONDS = 0.008, 4, 0.001
# The loop filters the candidates of an answer with no scores itself, for this long, and with this share of its time.
_FILTER_SECONDS, _FILTER_QUOTA = 0.002, Quota(cpu_percent=10)


class Dispatcher:
    """Only the loop calls it."""

    def __init__(self, executor: Executor) -> None:
        self.loop_lag = 0.0
        self._executor = executor
        self.main = self._new_lane(Tier.MAIN)
        self._outsized = self._new_lane(Tier.OUTSIZED)
        self._lanes: defaultdict[str, Lane] = defaultdict(lambda: self._new_lane(Tier.EXPERIMENT))
        self._meters: defaultdict[tuple[str, str, str], Meter] = defaultdict(self._new_meter)
        """By experiment, scene and node. They outlive releases, so that a rollout does not double a quota."""
        self._filtering = Meter(1, time.monotonic())
        self._streak_began = self._inline_ended = 0.0
        self._watching = asyncio.create_task(self._watch_the_loop())

    async def serve(self, scene: ScheduledScene, context: RequestContext, experiment: Experiment | None) -> Execution:
        execution, costs, now = Execution(context), scene.costs, context.arrived
        meters = self._apply_quotas(context, scene, experiment) if experiment or scene.quotas else []
        cost = costs.estimate(context.level, context.candidates, now)
        is_doubtful = context.level or cost * COST_MARGIN >= context.deadline - now
        if is_doubtful and affordable_level(context, costs, context.level, now) is Level.DEFAULT:
            return execution
        if experiment:
            lane = self._lanes[experiment.name]
        elif context.candidates >= costs.usual_limit and costs.is_outsized(context.candidates, now):
            lane = self._outsized
        else:
            lane = self.main
        context.tier = lane.tier
        for meter, _, counted in meters:
            meter.concurrent += counted
        try:
            await self._executor.run(scene.schedule, execution, partial(self._admit, lane, costs, cost))
        finally:
            if context in lane.waiting:
                lane.leave(context)
            now = time.monotonic()
            for meter, node, counted in meters:
                meter.concurrent -= counted
                meter.charge(execution.cpu_seconds_of(node) if node else execution.cpu_seconds, now)
        # One that ran out of time cost at least this much, and without it a hopeless level would never be barred.
        spent = execution.cpu_seconds
        cut_short = execution.missed_deadline and spent > costs.estimate(context.level, context.candidates, now)
        if (execution.ranked or EMBEDDING in execution.results or cut_short) and not context.light_nodes:
            costs.observe(context.level, context.candidates, spent, now)
        return execution

    def default_order(self, ordering: Ordering, execution: Execution) -> Arranged:
        """For a request that got no scores: those of its candidates that can be shown to pass, in its own order."""
        if not execution.context.request.top:
            return Arranged([])
        began, can_afford = time.thread_time(), self._filtering.standing(_FILTER_QUOTA, time.monotonic())
        seconds = _FILTER_SECONDS if can_afford is Standing.WITHIN else 0.0
        arranged = ordering.without_scores(execution.context, dict(execution.partial_results), seconds)
        if seconds:
            self._filtering.charge(time.thread_time() - began, time.monotonic())
        return arranged

    def meter(self, experiment: str) -> Meter:
        return self._meters[experiment, "", ""]

    def keep_only(self, experiments: Collection[str]) -> None:
        for name in self._lanes.keys() - experiments:
            del self._lanes[name]
        for key in [key for key in self._meters if key[0] and key[0] not in experiments]:
            del self._meters[key]

    def close(self) -> None:
        self._watching.cancel()

    def _admit(self, lane: Lane, costs: Costs, cost: float, job: Job) -> bool:
        """Returns whether it has run the job here, on the loop."""
        workers, now = self._executor.workers, job.ready_at
        if now - self._inline_ended > _PAUSE_SECONDS:
            self._streak_began = now
        longest = min(_STREAK_SECONDS, (job.context.deadline - now) / _STREAKS_IN_A_DEADLINE)
        is_short = cost < _INLINE_SECONDS or (workers.count == 1 and now + cost - self._streak_began < longest)
        # I/O in progress counts, since its budget would run out while the loop computes.
        is_idle = len(workers.sleeping) == workers.count and not self._executor.awaited
        if lane is self.main and cost > 0 and is_short and is_idle and self.loop_lag < _IDLE_LAG_SECONDS:
            job.advance()
            self._inline_ended = job.ready_at
            return True
        lane.admit(costs, job)
        return False

    def _apply_quotas(
        self, context: RequestContext, scene: ScheduledScene, experiment: Experiment | None
    ) -> list[tuple[Meter, str, bool]]:
        """Lowers the request's level as its quotas demand. Returns each meter, its node, and whether it counts."""
        name, lights = experiment.name if experiment else "", scene.light_nodes
        quotas: list[tuple[Meter, str, Quota]] = [(self.meter(name), "", experiment.quota)] if experiment else []
        quotas += [(self._meters[name, scene.name, node], node, quota) for node, quota in scene.quotas.items()]
        meters = []
        for meter, node, quota in quotas:
            standing = meter.standing(quota, context.arrived)
            meters.append((meter, node, standing is Standing.WITHIN))
            if standing is Standing.WITHIN:
                continue
            if standing is Standing.FAR_OVER or not (node in lights if node else lights):
                context.level = Level.DEFAULT
            elif node:
                context.light_nodes = {*context.light_nodes, node}
            else:
                context.level = Level.LIGHT
        return meters

    def _new_lane(self, tier: Tier) -> Lane:
        return Lane(self._executor.workers, tier, lambda: self.loop_lag)

    def _new_meter(self) -> Meter:
        return Meter(self._executor.workers.count, time.monotonic())

    async def _watch_the_loop(self) -> None:
        """The lesser of the last two lags, since one stall says nothing about the requests that come after it."""
        last = 0.0
        while True:
            before = time.monotonic()
            await asyncio.sleep(_LAG_TICK_SECONDS)
            lag = max(time.monotonic() - before - _LAG_TICK_SECONDS, 0.0)
            self.loop_lag, last = min(lag, last), lag
