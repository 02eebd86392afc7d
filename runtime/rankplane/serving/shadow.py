"""Runs a candidate on a request that has already been answered. Nobody waits for it, so it is the first thing shed."""

import asyncio
import time
from collections.abc import Callable

from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.engine.admission.lane import Lane
from rankplane.engine.engine import Engine
from rankplane.engine.run import Run
from rankplane.engine.workers import Tier
from rankplane.serving.loader import LoadedRelease
from rankplane.serving.results import answer_of
from rankplane.telemetry.answer import Answer

_IN_PROGRESS_A_WORKER = 4
_GIVE_UP_SECONDS = 5.0


class Shadows:
    def __init__(self, engine: Engine, main: Lane, record: Callable[[Answer, Answer], None], sheds: bool) -> None:
        self._engine, self._main, self._record, self._sheds = engine, main, record, sheds
        self._running: set[asyncio.Task[None]] = set()

    @property
    def has_room(self) -> bool:
        if not self._sheds:
            return True
        return len(self._running) < _IN_PROGRESS_A_WORKER * self._engine.workers.count and not self._main.is_pressed

    def start(self, request: RankRequest, answered: Answer, stable: LoadedRelease, candidate: LoadedRelease) -> None:
        if self.has_room and not answered.degradation:
            task = asyncio.create_task(self._compare(request, answered, stable, candidate))
            self._running.add(task)
            task.add_done_callback(self._running.discard)

    async def _compare(
        self, request: RankRequest, answered: Answer, stable: LoadedRelease, candidate: LoadedRelease
    ) -> None:
        scene = candidate.scenes[answered.scene]
        run = await self._run(request, candidate, scene.name, light=False, coverage=bool(answered.coverage))
        answer = answer_of(run, candidate.id, scene.name, "", answered.user, time.monotonic())
        if run.missed_deadline and answer.run_seconds < _GIVE_UP_SECONDS / 2:
            return  # It was crowded out, which says nothing about the candidate.
        # It ran behind other work, so only its own run time can be held against the deadline.
        answer.missed_deadline |= scene.deadline is not None and answer.run_seconds > scene.deadline
        for release, side in ((stable, answered), (candidate, answer)):
            side.declared_kinds = release.scenes[scene.name].declared_kinds
            if lights := release.scenes[scene.name].blueprint.lights:
                light = await self._run(request, release, scene.name, light=True, coverage=False)
                if light.missed_deadline:
                    return
                side.error |= light.error is not None
                side.predictions = side.predictions | {
                    f"{key}.light": scores for key, scores in light.predictions.items() if key.split(".")[0] in lights
                }
        self._record(answered, answer)

    async def _run(self, request: RankRequest, release: LoadedRelease, name: str, light: bool, coverage: bool) -> Run:
        scene, now = release.scenes[name], time.monotonic()
        run = scene.new_run(request, now, now + _GIVE_UP_SECONDS, Tier.SHADOW)
        run.light_nodes, run.measure_coverage = scene.blueprint.lights if light else (), coverage
        release.in_flight += 1
        try:
            return await self._engine.execute(scene.graph, run)
        finally:
            release.in_flight -= 1
