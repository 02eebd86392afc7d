"""The Events call, and all else that ties a ranker to its event store: recording, counters, sums and metrics."""

import asyncio
import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from prometheus_client.core import Metric

from rankplane.compiler.scenes.scene import CompiledScene
from rankplane.contract.assignment import Assignment
from rankplane.contract.errors import InvalidError, RankplaneError, RequestError, UnavailableError
from rankplane.contract.events import Events
from rankplane.contract.experiments import TrackedSums
from rankplane.contract.pod import PodSettings
from rankplane.contract.ranker_pb2 import EventsRequest, Provenance, RankRequest
from rankplane.contract.report import EventsReport
from rankplane.engine.context import Counters, RequestContext
from rankplane.engine.features.fields import UNANSWERED
from rankplane.events import remote
from rankplane.events.embedded import EmbeddedStore
from rankplane.events.experiments import Tracking
from rankplane.events.join import Results
from rankplane.events.pipeline import Pipeline
from rankplane.events.reading import CounterReader
from rankplane.events.served import outcomes_of, served_entry, shadow_entry, unknown_predictions
from rankplane.events.store import EventStore
from rankplane.events.turns import in_turns
from rankplane.events.valkey import ValkeyStore
from rankplane.serving.api.calls import Call
from rankplane.serving.loading.loader import LoadedRelease
from rankplane.serving.recording.recorder import Recorder
from rankplane.stores.items import ItemTable
from rankplane.telemetry.answer import Answer
from rankplane.telemetry.pairing import ShadowPair
from rankplane.telemetry.state import counter, gauge
from rankplane.telemetry.traffic import Audience

# The rest of a request's time is for scoring it.
_COUNTERS_SHARE_OF_DEADLINE = 0.5


class EventService:
    """Only the loop calls it."""

    def __init__(self, settings: PodSettings, recorder: Recorder, items: Callable[[], ItemTable | None]) -> None:
        self._settings, self._recorder, self._items = settings, recorder, items
        self._spec: Events | None = None
        self._pipeline: Pipeline | None = None
        self._problem = "this pod has no assignment yet"
        """Why there is no pipeline."""
        self._is_on_trial = self._is_comparing = False
        self._tracked: set[tuple[str, bool]] = set()
        """The scenes whose answers go into experiments' sums, each with whether those are the interleaved ones."""
        self._closing: set[asyncio.Task[None]] = set()
        self._readers: weakref.WeakKeyDictionary[CompiledScene, CounterReader] = weakref.WeakKeyDictionary()
        self._outcomes: dict[tuple[str, ...], list[tuple[str, str]]] = {}
        self._unknown: dict[str, list[str]] = {}
        """By scene, the actions' predictions that its latest answer lacked, though it had their nodes."""
        self._received: Counter[str] = Counter()
        self._excluded: Counter[str] = Counter()
        recorder.on_answer, recorder.ledger.on_pair = self._record, self._record_shadow
        recorder.metrics.sources.append(self._metrics)

    def follow(self, assignment: Assignment) -> None:
        self._follow_spec(assignment)
        if self._pipeline:
            self._pipeline.tracking = Tracking(assignment.trackers, assignment.epoch)
        # A pod that has booted without the operator serves no variant, so its answers count on neither side.
        running = {"", *(each.name for each in assignment.experiments if each.active)}
        live = (each for each in assignment.trackers if each.experiment in running and not each.paused)
        self._tracked = {(each.scene, each.interleaved) for each in live}

    def tracked_sums(self) -> list[TrackedSums]:
        return list(self._pipeline.tracked.sums.values()) if self._pipeline else []

    def _follow_spec(self, assignment: Assignment) -> None:
        self._is_on_trial, trial = assignment.candidate is not None, assignment.candidate or assignment.elsewhere
        self._is_comparing = bool(trial or assignment.experiments)
        releases = [assignment.stable, trial.release if trial else None]
        releases += [variant for experiment in assignment.experiments for variant in experiment.variants.values()]
        counters = (each for release in releases if release for each in release.counters)
        old, new = self._spec, assignment.events and assignment.events.with_counters(counters)
        if new != old:
            self._spec, self._outcomes, self._unknown = new, {}, {}
        if self._pipeline and old and new and (old.redis, old.key_prefix) == (new.redis, new.key_prefix):
            self._pipeline.spec = self._spec or new
            return
        if self._pipeline:
            self._closing.add(closing := asyncio.create_task(self._pipeline.close()))
            closing.add_done_callback(self._closing.discard)
        self._pipeline, self._problem = None, ""
        if new:
            connect = partial(_open_store, new, self._settings.secrets, self._settings.events_file)
            try:
                self._pipeline = Pipeline(new, connect, self._items, self._count)
                self._pipeline.start()
            except RankplaneError as error:
                self._problem = f"the event store cannot be opened: {str(error).rstrip('.')}"

    def awaited(self) -> str:
        """What readiness waits for. It does not wait for a store that is down."""
        return "it is reading the counters" if self._pipeline and self._pipeline.is_loading else ""

    def report(self) -> EventsReport | None:
        if self._pipeline is None:
            return EventsReport(problem=self._problem) if self._spec else None
        unknown = sorted({name for names in self._unknown.values() for name in names})
        return self._pipeline.report().model_copy(update={"unknown_predictions": unknown})

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *([self._pipeline.close()] if self._pipeline else []))

    async def receive(self, request: EventsRequest, _: Call) -> bytes:
        if (pipeline := self._pipeline) is None:
            if self._problem:
                raise UnavailableError(self._problem)
            raise RequestError("this service takes no events. Set spec.events, with the actions that you send.")
        now, events = time.time(), request.events[:]
        self._recorder.catch_up()
        await pipeline.receive(events, now)
        self._received.update([event.type for event in events])
        if dumper := self._recorder.dumper:
            dumper.offer_events(events, now, pipeline.spec.actions)
        return b""

    async def read_counters(self, scene: CompiledScene, context: RequestContext) -> None:
        """Puts those that the scene reads into the context."""
        if not scene.blueprint.counters:
            return
        if self._pipeline is None:
            context.counters = Counters({UNANSWERED: True}, {}, self._problem or "there is no event store")
            return
        if (reader := self._readers.get(scene)) is None:
            reader = self._readers[scene] = CounterReader(scene.blueprint.counters, scene.resources.items)
        within = _COUNTERS_SHARE_OF_DEADLINE * (context.deadline - time.monotonic())
        context.counters = await self._pipeline.read(reader, context.request, within)

    async def perform(self, operation: bytes) -> bytes:
        """For a command."""
        if self._pipeline is None:
            raise UnavailableError(self._problem or "it has not been told of spec.events yet")
        return await remote.perform(self._pipeline.store, operation)

    def log_counters(self, release: LoadedRelease, scene: CompiledScene, context: RequestContext) -> None:
        """For a request that will be dumped, begins to read the counters that only `dump.fields` names."""
        dumper, pipeline = self._recorder.dumper, self._pipeline
        if not (pipeline and dumper and dumper.counters and dumper.sampled(context.request.request_id)):
            return
        unread = (each for each in release.spec.counters if each not in scene.blueprint.counters)
        if counters := [each for each in unread if each.name in dumper.counters]:
            reader = CounterReader(counters, scene.resources.items)
            context.logged_counters = asyncio.create_task(pipeline.read(reader, context.request, math.inf))

    def _record(self, request: RankRequest, provenance: Provenance, answer: Answer) -> None:
        if self._pipeline and provenance.receipt:
            outcomes, is_tracked = self._outcomes_of(answer), (answer.scene, bool(answer.sides)) in self._tracked
            entry = served_entry(
                request, provenance, answer, outcomes, self._is_on_trial, self._is_comparing, is_tracked
            )
            self._pipeline.offer("answers", entry, request.request_id)

    def _record_shadow(self, pair: ShadowPair) -> None:
        if self._pipeline:
            self._pipeline.offer("shadows", shadow_entry(pair, self._outcomes_of(pair.stable)))

    def _outcomes_of(self, answer: Answer) -> Sequence[tuple[str, str]]:
        assert self._spec
        if (key := (answer.scene, *answer.predictions)) not in self._outcomes:
            self._outcomes[key] = outcomes_of(self._spec, key[1:])
            self._unknown[answer.scene] = unknown_predictions(self._spec, key[1:])
        return self._outcomes[key]

    async def _count(self, results: Results) -> None:
        """Into the sums that Feedback also feeds. They add up over pods, so it is no matter which pod answered."""
        ledger, metrics = self._recorder.ledger, self._recorder.metrics
        self._excluded.update(results.excluded)
        async for served, _, before, after in in_turns(results.changes):
            metrics.traffic_of(Audience(served.scene, served.experiment, served.release)).observe_outcome(after, before)
        if not ledger.is_comparing:
            return
        async for served, action in in_turns(results.settled):
            ledger.record_settled(served.provenance(), action, served.rival)
        async for served, _, before, after in in_turns(results.settled_changes):
            old, new = before.outcome(served) if before else None, after.outcome(served)
            ledger.record_outcome(new, old)
            for view, outcome, sign in ((before, old, -1), (after, new, 1)):
                if view and outcome and view.rival:
                    ledger.record_paired_outcome(outcome, view.rival, view.rival_predicted, sign)

    def _metrics(self) -> Iterator[Metric]:
        if not (pipeline := self._pipeline):
            return
        received = [((kind,), self._received[kind]) for kind in pipeline.spec.types]
        yield counter("events", "Events that this pod acknowledged, repeats included.", ("type",), received)
        excluded = [((cause,), count) for cause, count in self._excluded.items()]
        yield counter("events_excluded", "Events that were not joined or not counted.", ("cause",), excluded)
        lost = [((), pipeline.lost_answers)]
        yield counter("events_answers_lost", "Answers that the event store was too long unavailable for.", (), lost)
        yield gauge("events_store_up", "1 while the event store takes all work.", (), [((), not pipeline.problem)])
        backlog = [((), pipeline.backlog_bytes)]
        yield gauge("events_backlog_bytes", "What the event store holds that no pod has worked on yet.", (), backlog)


def _open_store(spec: Events, secrets: Path | None, file: Path | None) -> EventStore:
    """`file` is the embedded store's, which only `rankplane up` has. The spec's `key_prefix` has been filled in."""
    assert spec.key_prefix
    if spec.redis:
        return ValkeyStore(spec.redis, spec.key_prefix, secrets)
    if file is None:
        raise InvalidError("events need a store that all pods share. Set spec.events.redis")
    return EmbeddedStore(file, spec.key_prefix)
