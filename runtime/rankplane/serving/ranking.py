"""The Rank call from arrival to reply. Only a malformed request is an error: all else lowers the answer's quality."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from rankplane.compiler.scenes.scene import CompiledScene
from rankplane.contract.assignment import Experiment
from rankplane.contract.buckets import experiment_bucket
from rankplane.contract.errors import RequestError, UnavailableError
from rankplane.contract.ranker_pb2 import Provenance, RankRequest, RankResponse
from rankplane.contract.scenes import Scene
from rankplane.engine.admission.dispatch import Dispatcher
from rankplane.engine.engine import Engine
from rankplane.engine.request import check_request
from rankplane.engine.run import Run
from rankplane.engine.workers import Tier
from rankplane.serving.calls import Call, deadline_of
from rankplane.serving.forwarding import Forwarder
from rankplane.serving.inspection import explanation
from rankplane.serving.loader import LoadedRelease
from rankplane.serving.reconciler import RankerReconciler
from rankplane.serving.recorder import Recorder
from rankplane.serving.reply import default_reply, reply_of
from rankplane.serving.results import answer_of
from rankplane.serving.routes import Route, Routes
from rankplane.serving.shadow import Shadows
from rankplane.telemetry.answer import Answer


@dataclass(slots=True)
class _Visit:
    """One request, and all that was decided about it on arrival."""

    request: RankRequest
    call: Call | None
    arrived: float
    routes: Routes
    scene: Scene
    user: str
    bucket: int
    route: Route

    def provenance(self, release: str) -> Provenance:
        return Provenance(
            release=release,
            scene=self.scene.name,
            experiment=self.route.experiment.name if self.route.experiment else "",
            epoch=self.routes.epoch,
            bucket=self.bucket,
            served_at_unix_ms=int(time.time() * 1000),
        )


class Ranking:
    def __init__(
        self,
        reconciler: RankerReconciler,
        engine: Engine,
        dispatcher: Dispatcher,
        recorder: Recorder,
        forwarder: Forwarder,
    ) -> None:
        self._reconciler, self._engine, self._dispatcher = reconciler, engine, dispatcher
        self._recorder, self._forwarder = recorder, forwarder
        self._shadows = Shadows(engine, dispatcher.main, recorder.ledger.record_shadow, recorder.sheds_shadows)

    async def rank(self, request: RankRequest, call: Call) -> bytes:
        """A serialised RankResponse."""
        visit = self._arrive(request, call)
        route, stable = visit.route, visit.routes.stable
        if route.elsewhere is not None:
            deadline = deadline_of(visit.arrived, visit.scene.deadline, call)
            if forwarded := await self._forwarder.rank(route.elsewhere, request, call, deadline):
                return forwarded.SerializeToString()
        if route.release is None:
            return self._unserved(visit)
        release, run = route.release, await self._run(visit, route.release, route.experiment)
        if run.error and release is not stable and not route.experiment:
            # Stable answers in place of a failing candidate. If it refuses too, the fault was the request's.
            failed, release, run = run, stable, await self._run(visit, stable, None)
            if not isinstance(run.error, RequestError):
                self._after_reply(visit, failed, route.release, visit.provenance(route.release.id))
        if isinstance(run.error, RequestError):
            raise run.error
        provenance = visit.provenance(stable.id if route.experiment else release.id)
        reply = reply_of(run, release.scenes[visit.scene.name], provenance)
        self._after_reply(visit, run, release, provenance)
        return reply

    async def explain(self, request: RankRequest) -> dict[str, Any]:
        """As `rank` would answer with time to spare, leaving no trace in metrics or gates."""
        visit = self._arrive(request, None)
        release = visit.route.release
        if release is None:
            raise UnavailableError(
                f'another model group serves this request in scene "{visit.scene.name}". Ask its pods.'
            )
        scene = release.scenes[visit.scene.name]
        run = scene.new_run(request, visit.arrived, deadline_of(visit.arrived, None, None), Tier.MAIN)
        await self._engine.execute(scene.graph, run)
        if isinstance(run.error, RequestError):
            raise run.error
        provenance = visit.provenance(visit.routes.stable.id if visit.route.experiment else release.id)
        response = RankResponse.FromString(reply_of(run, scene, provenance))
        return await self._engine.call(lambda: explanation(run, scene, response), Tier.SHADOW)

    def _arrive(self, request: RankRequest, call: Call | None) -> _Visit:
        arrived, routes = time.monotonic(), self._reconciler.routes
        check_request(request)
        if routes is None:
            raise UnavailableError(f"this pod is not ready: {self._reconciler.not_ready()}")
        scene = routes.scene(request.scene)
        user = request.bucket_key or request.user_id or request.request_id
        bucket = experiment_bucket(user)
        route = routes.route(scene.name, user, bucket, arrived < self._reconciler.lease_ends)
        return _Visit(request, call, arrived, routes, scene, user, bucket, route)

    async def _run(self, visit: _Visit, release: LoadedRelease, experiment: Experiment | None) -> Run:
        scene: CompiledScene = release.scenes[visit.scene.name]
        deadline = deadline_of(visit.arrived, scene.spec.deadline, visit.call)
        run = scene.new_run(visit.request, visit.arrived, deadline, Tier.EXPERIMENT if experiment else Tier.MAIN)
        shadowed = visit.route.shadow is not None and self._shadows.has_room
        run.measure_coverage = self._recorder.wants_coverage(shadowed) and not self._dispatcher.main.is_pressed
        release.in_flight += 1
        try:
            await self._dispatcher.serve(run, scene, release.costs[scene.name], experiment)
        finally:
            release.in_flight -= 1
        return run

    def _after_reply(self, visit: _Visit, run: Run, release: LoadedRelease, provenance: Provenance) -> None:
        metadata = visit.call.invocation_metadata() if self._recorder.traces and visit.call else None
        self._recorder.note(run, release, provenance, visit.user, metadata)
        if shadow := visit.route.shadow:
            ended = time.monotonic()
            answer = answer_of(run, provenance.release, provenance.scene, provenance.experiment, visit.user, ended)
            answer.served_at_unix_ms = provenance.served_at_unix_ms
            asyncio.get_running_loop().call_soon(self._shadows.start, visit.request, answer, release, shadow)

    def _unserved(self, visit: _Visit) -> bytes:
        """The group that has the scene did not answer."""
        count, provenance = (
            len(visit.request.item_ids) or len(visit.request.item_keys),
            visit.provenance(visit.routes.stable.id),
        )
        reply = default_reply(visit.scene, count, provenance)
        answer = Answer(
            provenance.release, provenance.scene, provenance.experiment, visit.user, count, provenance.degradation
        )
        answer.total_seconds = time.monotonic() - visit.arrived
        self._recorder.metrics.observe(answer)
        return reply
