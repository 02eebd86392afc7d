"""Admits a request: applies quotas, queues it in its lane, waits for it, and charges for what it used."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection

from rankplane.compiler.scenes.scene import CompiledScene
from rankplane.contract.assignment import Experiment
from rankplane.contract.scenes import Quota
from rankplane.engine.admission.costs import Costs
from rankplane.engine.admission.lane import Lane, affordable_level
from rankplane.engine.admission.quota import Meter, Standing
from rankplane.engine.engine import Engine
from rankplane.engine.run import Level, Run
from rankplane.engine.workers import Tier

_LAG_TICK_SECONDS = 0.05


class Dispatcher:
    """Only the loop calls it."""

    def __init__(self, engine: Engine) -> None:
        self.loop_lag = 0.0
        self._engine = engine
        self.main = self._new_lane(Tier.MAIN)
        self._lanes: defaultdict[str, Lane] = defaultdict(lambda: self._new_lane(Tier.EXPERIMENT))
        self._meters: defaultdict[tuple[str, str, str], Meter] = defaultdict(self._new_meter)
        """By experiment, scene and node. They outlive releases, so that a rollout does not double a quota."""
        self._watching = asyncio.create_task(self._watch_the_loop())

    async def serve(self, run: Run, scene: CompiledScene, costs: Costs, experiment: Experiment | None) -> None:
        name = experiment.name if experiment else ""
        lane = self._lanes[name] if experiment else self.main
        meters = self._apply_quotas(run, scene, experiment) if experiment or scene.quotas else []
        if run.level is Level.DEFAULT or affordable_level(run, costs, run.level, run.arrived) is Level.DEFAULT:
            return
        for meter, _, counted in meters:
            meter.concurrent += counted
        try:
            lane.admit(run, costs, self._engine.begin(scene.graph, run))
            await self._engine.finished(run)
        finally:
            lane.leave(run)
            now = time.monotonic()
            for meter, node, counted in meters:
                meter.concurrent -= counted
                meter.charge(run.cpu_seconds_of(node) if node else run.cpu_seconds, now)
        # A run that ran out of time cost at least this much, and without it a hopeless level would never be barred.
        cut_short = run.missed_deadline and run.cpu_seconds > costs.estimate(run.level, run.candidates, now)
        if (run.result is not None or cut_short) and not run.light_nodes:
            costs.observe(run.level, run.candidates, run.cpu_seconds, now)

    def meter(self, experiment: str) -> Meter:
        return self._meters[experiment, "", ""]

    def keep_only(self, experiments: Collection[str]) -> None:
        for name in self._lanes.keys() - experiments:
            del self._lanes[name]
        for key in [key for key in self._meters if key[0] and key[0] not in experiments]:
            del self._meters[key]

    def close(self) -> None:
        self._watching.cancel()

    def _apply_quotas(
        self, run: Run, scene: CompiledScene, experiment: Experiment | None
    ) -> list[tuple[Meter, str, bool]]:
        """Lowers the run's level as its quotas demand. Returns each meter, its node, and whether the run counts."""
        name, lights = experiment.name if experiment else "", scene.blueprint.lights
        quotas: list[tuple[Meter, str, Quota]] = [(self.meter(name), "", experiment.quota)] if experiment else []
        quotas += [(self._meters[name, scene.name, node], node, quota) for node, quota in scene.quotas.items()]
        meters = []
        for meter, node, quota in quotas:
            standing = meter.standing(quota, run.arrived)
            meters.append((meter, node, standing is Standing.WITHIN))
            if standing is Standing.WITHIN:
                continue
            if standing is Standing.FAR_OVER or not (node in lights if node else lights):
                run.level = Level.DEFAULT
            elif node:
                run.light_nodes = {*run.light_nodes, node}
            else:
                run.level = Level.LIGHT
        return meters

    def _new_lane(self, tier: Tier) -> Lane:
        return Lane(self._engine.workers, tier, lambda: self.loop_lag)

    def _new_meter(self) -> Meter:
        return Meter(self._engine.workers.count, time.monotonic())

    async def _watch_the_loop(self) -> None:
        """The lesser of the last two lags, since one stall says nothing about the requests that come after it."""
        last = 0.0
        while True:
            before = time.monotonic()
            await asyncio.sleep(_LAG_TICK_SECONDS)
            lag = max(time.monotonic() - before - _LAG_TICK_SECONDS, 0.0)
            self.loop_lag, last = min(lag, last), lag
