"""The Rank call from arrival to reply. Only a malformed request is an error: all else lowers the answer's quality."""

import asyncio
import random
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rankplane.compiler.scenes.scene import CompiledScene
from rankplane.contract.assignment import Experiment
from rankplane.contract.base import seconds
from rankplane.contract.buckets import experiment_bucket
from rankplane.contract.errors import RequestError, UnavailableError
from rankplane.contract.ranker_pb2 import Provenance, RankRequest, RankResponse
from rankplane.contract.scenes import Scene
from rankplane.engine.admission.dispatch import Dispatcher
from rankplane.engine.context import Execution, Level, Ranked, RequestContext
from rankplane.engine.executor import Executor
from rankplane.engine.request import check_shape, check_sizes
from rankplane.engine.steps.ordering import Ordering
from rankplane.engine.steps.predicting import NoScoresError
from rankplane.engine.steps.screening import Screen
from rankplane.engine.workers import Tier
from rankplane.serving.api.calls import Call, deadline_of, trace_context
from rankplane.serving.loading.loader import LoadedRelease
from rankplane.serving.loading.reconciler import RankerReconciler
from rankplane.serving.recording.events import EventService
from rankplane.serving.recording.recorder import Recorder
from rankplane.serving.request.answers import answer_of
from rankplane.serving.request.forwarding import Forwarder, asks_for_control
from rankplane.serving.request.inspection import explanation
from rankplane.serving.request.interleaving import Interleaver, credit, in_place_of_shadow
from rankplane.serving.request.reply import default_reply, reply_of
from rankplane.serving.request.routes import Route, Routes
from rankplane.serving.request.shadow import Shadows
from rankplane.telemetry.answer import Answer
from rankplane.telemetry.receipts import Receipts

# Its own, so that a program that holds a Scorer and seeds `random` does not repeat ids.
_IDS = random.Random()


def new_request_id() -> str:
    return f"{_IDS.getrandbits(128):032x}"


@dataclass(slots=True)
class _Arrival:
    """One request, and all that was decided about it on arrival."""

    request: RankRequest
    call: Call | None
    arrived: float
    routes: Routes
    scene: Scene
    user: str
    bucket: int
    route: Route

    def deadline(self) -> float:
        return deadline_of(self.arrived, seconds(self.scene.deadline) if self.scene.deadline else None, self.call)

    def provenance(self, release: str, ranked: Ranked | None) -> Provenance:
        """Without `ranked` it is that of default scores."""
        provenance = Provenance(
            release=release,
            scene=self.scene.name,
            experiment=self.route.experiment.name if self.route.experiment else "",
            epoch=self.routes.epoch,
            bucket=self.bucket,
            served_at_unix_ms=int(time.time() * 1000),
        )
        if level := ranked.degradation if ranked else Level.DEFAULT:
            provenance.degradation = level.value  # type: ignore[assignment]
        for node, bundle in ranked.bundles.items() if ranked else ():
            provenance.bundles[node] = bundle
        return provenance


class Ranking:
    def __init__(
        self,
        reconciler: RankerReconciler,
        executor: Executor,
        dispatcher: Dispatcher,
        recorder: Recorder,
        forwarder: Forwarder,
        receipts: Receipts,
        events: EventService,
    ) -> None:
        self._reconciler, self._executor, self._dispatcher = reconciler, executor, dispatcher
        self._recorder, self._forwarder, self._receipts = recorder, forwarder, receipts
        self._events, record = events, recorder.ledger.record_shadow
        self._shadows = Shadows(executor, dispatcher.main, events, recorder.ledger, recorder.sheds_shadows)
        self._interleaver, self._record_shadow = Interleaver(executor, dispatcher), record

    def rank(self, request: RankRequest, call: Call) -> Awaitable[bytes]:
        """A serialised RankResponse."""
        arrival = self._arrive(request, call)
        if arrival.route.experiment and arrival.route.elsewhere is not None and asks_for_control(call):
            arrival.route = arrival.routes.control(arrival.scene.name)
        return self._answer(arrival, call)

    async def _answer(self, arrival: _Arrival, call: Call) -> bytes:
        request, route, stable = arrival.request, arrival.route, arrival.routes.stable
        if route.elsewhere is not None:
            forwarded = await self._forwarder.rank(route.elsewhere, request, call, arrival.deadline())
            if forwarded:
                return forwarded.SerializeToString()
        if route.release is None:
            is_optional = route.experiment and route.experiment.interleave
            return await self._answer_as_control(arrival, call) if is_optional else self._unserved(arrival)
        if rival := route.rival:
            serve = partial(self._serve, arrival)
            serving = self._interleaver.serve(request, arrival.scene.name, arrival.user, stable, rival, serve)
        else:
            serving = self._serve(arrival, route.release, route.experiment)
        release, execution = route.release, await serving
        if execution.error and route.experiment and not isinstance(execution.error, NoScoresError):
            # If the control refuses the request too, the fault was the request's, and counts against nobody.
            reply = await self._answer_as_control(arrival, call)
            self._after_reply(arrival, execution, release, arrival.provenance(stable.id, None))
            return reply
        if execution.error and release is not stable and not route.experiment and arrival.scene.name in stable.scenes:
            # Stable answers in place of a failing candidate. If it refuses too, the fault was the request's.
            failed, release, execution = execution, stable, await self._serve(arrival, stable, None)
            if not isinstance(execution.error, RequestError):
                self._after_reply(arrival, failed, route.release, arrival.provenance(route.release.id, None))
        if isinstance(execution.error, RequestError):
            raise execution.error
        provenance = arrival.provenance(stable.id if route.experiment else release.id, execution.ranked)
        scene = release.scenes[arrival.scene.name]
        if rival:
            credit(provenance, execution, rival.experiment)
        self._receipts.sign(provenance, request.request_id, scene.prediction_keys, execution.context.candidates)
        reply = self._reply(execution, scene, provenance)
        self._after_reply(arrival, execution, release, provenance)
        return reply

    async def _answer_as_control(self, arrival: _Arrival, call: Call) -> bytes:
        control = replace(arrival, route=arrival.routes.control(arrival.scene.name))
        if (targets := control.route.elsewhere) is None or control.route.release:
            return await self._answer(control, call)
        forwarded = await self._forwarder.control(targets, arrival.request, call, arrival.deadline())
        return forwarded.SerializeToString() if forwarded else self._unserved(control)

    async def explain(self, request: RankRequest, only: Sequence[int]) -> dict[str, Any]:
        """As `rank` would answer with time to spare, leaving no trace in metrics or gates."""
        check_sizes(request)
        arrival = self._arrive(request, None)
        release = arrival.route.release
        if release is None:
            raise UnavailableError(
                f'another model group serves this request in scene "{arrival.scene.name}". Ask its pods.'
            )
        scene = release.scenes[arrival.scene.name]
        context = RequestContext(request, arrival.arrived, deadline_of(arrival.arrived, None, None), Tier.MAIN)
        await self._events.read_counters(scene, context)
        execution = await self._executor.execute(scene.schedule, context)
        if isinstance(execution.error, RequestError):
            raise execution.error
        served = arrival.routes.stable if arrival.route.experiment else release
        provenance = arrival.provenance(served.id, execution.ranked)
        response = RankResponse.FromString(self._reply(execution, scene, provenance))
        return await self._executor.call(lambda: explanation(execution, scene, response, only), Tier.SHADOW)

    def program(self, scene: str) -> str:
        """The stable release's, as text."""
        if (routes := self._reconciler.routes) is None:
            raise UnavailableError(f"this pod is not ready: {self._reconciler.not_ready()}")
        name = routes.scene(scene).name
        if (release := routes.control(name).release) is None:
            raise UnavailableError(f'another model group serves scene "{name}". Ask its pods.')
        return str(release.scenes[name].schedule.program)

    def _arrive(self, request: RankRequest, call: Call | None) -> _Arrival:
        arrived, routes = time.monotonic(), self._reconciler.routes
        check_shape(request)
        if routes is None:
            raise UnavailableError(f"this pod is not ready: {self._reconciler.not_ready()}")
        scene = routes.scene(request.scene)
        if not request.request_id:
            request.request_id = new_request_id()
        user = request.bucket_key or request.user_id or request.request_id
        bucket = experiment_bucket(user)
        route = routes.route(scene.name, user, bucket, arrived < self._reconciler.lease_ends)
        return _Arrival(request, call, arrived, routes, scene, user, bucket, route)

    async def _serve(self, arrival: _Arrival, release: LoadedRelease, experiment: Experiment | None) -> Execution:
        scene = release.scenes[arrival.scene.name]
        deadline = deadline_of(arrival.arrived, scene.deadline, arrival.call)
        context = RequestContext(arrival.request, arrival.arrived, deadline, Tier.MAIN)
        context.reservation = getattr(arrival.call, "reservation", None)
        if scene.calls_out:
            context.trace = trace_context(arrival.call)
        shadowed = arrival.route.shadow is not None and self._shadows.has_room
        context.measure_coverage = self._recorder.wants_coverage(shadowed) and not self._dispatcher.main.is_pressed
        release.in_flight += 1
        try:
            if release.spec.counters:
                self._events.log_counters(release, scene, context)
            if scene.blueprint.counters:
                await self._events.read_counters(scene, context)
            return await self._dispatcher.serve(scene, context, experiment)
        finally:
            release.in_flight -= 1

    def _reply(self, execution: Execution, scene: CompiledScene, provenance: Provenance) -> bytes:
        if not execution.ranked:
            execution.unscored = self._dispatcher.default_order(scene.ordering, execution)
        return reply_of(execution, scene, provenance)

    def _after_reply(
        self, arrival: _Arrival, execution: Execution, release: LoadedRelease, provenance: Provenance
    ) -> None:
        metadata = arrival.call.invocation_metadata() if self._recorder.traces and arrival.call else None
        self._recorder.note(execution, release, provenance, arrival.user, metadata)
        if shadow := arrival.route.shadow:
            ended = time.monotonic()
            answer = answer_of(
                execution, provenance.release, provenance.scene, provenance.experiment, arrival.user, ended
            )
            answer.served_at_unix_ms, answer.receipt = provenance.served_at_unix_ms, provenance.receipt
            if rival := in_place_of_shadow(execution):
                answer.declared_kinds = release.scenes[answer.scene].declared_kinds
                asyncio.get_running_loop().call_soon(self._record_shadow, answer, rival)
            else:
                asyncio.get_running_loop().call_soon(self._shadows.start, execution, answer, release, shadow)

    def _unserved(self, arrival: _Arrival) -> bytes:
        """The group that has the scene did not answer."""
        context = RequestContext(arrival.request, arrival.arrived, arrival.arrived, Tier.MAIN)
        count, provenance = context.candidates, arrival.provenance(arrival.routes.stable.id, None)
        self._receipts.sign(provenance, arrival.request.request_id, (), count)
        ordering = self._ordering_at_hand(arrival)
        listed = self._dispatcher.default_order(ordering, Execution(context)) if ordering else None
        reply = default_reply(arrival.scene, arrival.request, provenance, listed)
        answer = Answer(
            provenance.release, provenance.scene, provenance.experiment, arrival.user, count, provenance.degradation
        )
        answer.total_seconds = time.monotonic() - arrival.arrived
        self._recorder.metrics.observe(answer)
        return reply

    def _ordering_at_hand(self, arrival: _Arrival) -> Ordering | None:
        """For a scene that is not loaded here. None if it has filters or rules that this pod cannot apply."""
        stable, experiment, items = arrival.routes.stable, arrival.route.experiment, self._reconciler.items
        if experiment and stable.id not in experiment.variants:
            return None
        promises = _promises(experiment.variants[stable.id].scenes[0] if experiment else arrival.scene)
        if (control := stable.scenes.get(arrival.scene.name)) and _promises(control.spec) == promises:
            return control.ordering
        return Ordering(Screen(items)) if items and not any(promises) else None


def _promises(scene: Scene) -> tuple[object, ...]:
    """What holds in every order of the scene's."""
    return scene.filters(), scene.rules, [cap for cap in scene.diversity if cap.hard]
