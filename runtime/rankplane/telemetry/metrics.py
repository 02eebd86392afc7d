"""A ranker's Prometheus metrics. Only the event loop calls it, so it takes no lock.

Every label's value comes from the configuration, never from a caller, and series go when their release does.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import NamedTuple

import grpc
from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import Metric

from rankplane.contract.ranker_pb2 import Outcome
from rankplane.contract.report import Report
from rankplane.tables.columns import named
from rankplane.telemetry.answer import Answer
from rankplane.telemetry.state import counter, gauge, state_families
from rankplane.telemetry.traffic import Audience, Traffic

# Series are dropped at a scrape. This bounds them on a pod that nobody scrapes.
MAX_AUDIENCES = 1024
RECENT_SECONDS = 30
_SAMPLES_A_PART = 32
_queued = attrgetter("queued")

CacheCounts = Callable[[], Mapping[str, tuple[int, int]]]
"""Hits and misses so far, by store."""


class _RecentMean:
    """The mean over about the last RECENT_SECONDS, however often it is read. An autoscaler cannot take a rate."""

    def __init__(self) -> None:
        self.sum, self.count = 0.0, 0
        self._marks = deque([(0.0, 0.0, 0)], maxlen=RECENT_SECONDS + 2)

    def read(self, now: float) -> float:
        if now - self._marks[-1][0] >= 1:
            self._marks.append((now, self.sum, self.count))
        while len(self._marks) > 1 and now - self._marks[1][0] >= RECENT_SECONDS:
            self._marks.popleft()
        _, earlier_sum, earlier_count = self._marks[0]
        return (self.sum - earlier_sum) / max(self.count - earlier_count, 1)


class _Part(NamedTuple):
    """One family, as a collector."""

    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


class Metrics:
    def __init__(
        self, report: Callable[[], Report], caches: CacheCounts = dict, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._report, self._caches, self._clock = report, caches, clock
        self._traffic: dict[Audience, Traffic] = {}
        self._refusals: Counter[str] = Counter()
        self._queue_delay = _RecentMean()
        self._node_latency: defaultdict[tuple[str, str], _RecentMean] = defaultdict(_RecentMean)
        process = ProcessCollector(namespace="rankplane", registry=None)
        self.sources: list[Callable[[], Iterable[Metric]]] = [process.collect]
        """Other parts of the pod add their own metrics here."""

    def observe(self, answer: Answer) -> None:
        traffic = self.traffic_of(named(Audience, (answer.scene, answer.experiment, answer.release)))
        # A request that was shed ran no node, and spent all its time waiting.
        queued = sum(map(_queued, answer.nodes)) if answer.nodes else answer.total_seconds
        traffic.observe(answer, queued)
        # Experiments wait behind the main traffic on purpose, which is no reason to add pods.
        if not answer.experiment:
            self._queue_delay.sum += queued
            self._queue_delay.count += 1
            for node, _, waited, ran in answer.nodes:
                latency = self._node_latency[answer.scene, node]
                latency.sum += waited + ran
                latency.count += 1

    def observe_outcome(self, outcome: Outcome, before: Outcome | None = None) -> None:
        """All that is known of one real answer. It replaces `before`, which some pod has observed."""
        served = outcome.provenance
        self.traffic_of(Audience(served.scene, served.experiment, served.release)).observe_outcome(outcome, before)

    def count_refusal(self, code: grpc.StatusCode) -> None:
        self._refusals[code.name] += 1

    def render_parts(self) -> Iterator[bytes]:
        """The text in parts, many of them empty, so that a server can answer requests in between."""
        # Each audience has its own samples of a family, but the format wants them together under one heading.
        texts: dict[str, list[bytes]] = {}
        for family in self._families():
            samples = family.samples
            for first in range(0, len(samples), _SAMPLES_A_PART):
                family.samples = samples[first : first + _SAMPLES_A_PART]
                meaning, kind, lines = generate_latest(_Part(family)).split(b"\n", 2)
                texts.setdefault(family.name, [meaning + b"\n" + kind + b"\n"]).append(lines)
                yield b""
        yield from map(b"".join, texts.values())

    def traffic_of(self, audience: Audience) -> Traffic:
        if audience not in self._traffic:
            if len(self._traffic) >= MAX_AUDIENCES:
                del self._traffic[next(iter(self._traffic))]
            self._traffic[audience] = Traffic(audience)
        return self._traffic[audience]

    def _families(self) -> Iterator[Metric]:
        report, now, caches = self._report(), self._clock(), self._caches().items()
        self._forget_all_but(report)
        for source in self.sources:
            yield from source()
        yield from state_families(report)
        for traffic in list(self._traffic.values()):
            yield from traffic.families()
        refusals = [((code,), count) for code, count in self._refusals.items()]
        yield counter("refusals", "Calls that ended in a gRPC error.", ("code",), refusals)
        hits = [((store,), count) for store, (count, _) in caches]
        yield counter("store_cache_hits", "Keys found in a store's local cache.", ("store",), hits)
        misses = [((store,), count) for store, (_, count) in caches]
        yield counter("store_cache_misses", "Keys that had to be fetched.", ("store",), misses)
        delay = [((), self._queue_delay.read(now))]
        yield gauge("queue_delay_seconds", "The recent mean wait for a worker, for autoscaling.", (), delay)
        latencies = [(node, mean.read(now)) for node, mean in self._node_latency.items()]
        yield gauge("node_latency_seconds", "A node's recent mean wait and run.", ("scene", "node"), latencies)

    def _forget_all_but(self, report: Report) -> None:
        releases = {report.stable, *(load.id for load in (*report.releases, *report.experiments))}
        experiments = {"", *(load.name for load in report.experiments)}
        for audience in list(self._traffic):
            if audience.release not in releases or audience.experiment not in experiments:
                del self._traffic[audience]
        nodes = {(audience.scene, node) for audience, traffic in self._traffic.items() for node in traffic.node_run}
        for node in self._node_latency.keys() - nodes:
            del self._node_latency[node]
