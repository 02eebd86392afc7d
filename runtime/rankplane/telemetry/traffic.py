"""The metrics of answered requests. They are plain numbers until a scrape, which is many times cheaper to update."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, compress
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from prometheus_client.core import HistogramMetricFamily, Metric, SummaryMetricFamily

from rankplane.tables.columns import Array
from rankplane.telemetry.answer import Answer
from rankplane.telemetry.state import Samples, counter

T = TypeVar("T")
Labels = Sequence[str]

DEGRADATIONS = ("none", "truncated", "light_model", "default_scores")
SECONDS = (0.0005, 0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.5)
PREDICTIONS = (0.0001, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 10, 100, 1000)
# The predictions of one request in this many go into their histogram, and of a long list only some, evenly spread.
PREDICTION_SAMPLING, _MOST_PREDICTIONS = 8, 256
_FOLDED_REQUESTS, _MOST_NOTED = 32 * PREDICTION_SAMPLING, 2048
_FEEDBACK = {
    "requests": "Requests that got feedback.",
    "shown": "Scored candidates that were shown.",
    "predicted": "The sum of what was predicted for them.",
    "observed": "The sum of their outcomes.",
    "value": "What the outcomes were worth.",
}


class ObservedOutcome(Protocol):
    """An Outcome, or what events have told of an answer."""

    @property
    def prediction(self) -> str: ...
    @property
    def predicted(self) -> Sequence[float]: ...
    @property
    def observed(self) -> Sequence[float]: ...
    @property
    def value(self) -> float: ...


class Audience(NamedTuple):
    """The labels that every traffic metric has."""

    scene: str
    experiment: str
    release: str


class Histogram:
    """Values are only noted at first. Sorting hundreds into buckets takes no longer than a few would."""

    def __init__(self, bounds: Sequence[float] = SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0
        self._noted = array("d")
        self.observe = self._noted.append

    def observe_all(self, values: Array) -> None:
        self._noted.frombytes(values.astype(np.float64).tobytes())
        if len(self._noted) > _MOST_NOTED:
            self.fold()

    def fold(self) -> None:
        if not self._noted:
            return
        values = np.array(self._noted)
        del self._noted[:]
        finite = values[np.isfinite(values)]
        counts = np.bincount(np.searchsorted(self.bounds, finite), minlength=len(self.counts))
        self.counts = (counts + self.counts).tolist()
        self.sum += float(finite.sum(dtype=np.float64))

    def buckets(self) -> list[tuple[str, int]]:
        bounds = [*(str(float(bound)) for bound in self.bounds), "+Inf"]
        return list(zip(bounds, accumulate(self.counts), strict=True))


class Traffic:
    """What one audience has been served."""

    def __init__(self, audience: Audience) -> None:
        self._audience = audience
        self.candidates = self.errors = self.missed = 0
        self.by_degradation = [0] * len(DEGRADATIONS)
        self.total, self.run, self.queue = Histogram(), Histogram(), Histogram()
        self.node_run: defaultdict[str, Histogram] = defaultdict(Histogram)
        self.node_queue: defaultdict[str, float] = defaultdict(float)
        self.late: Counter[str] = Counter()
        self.skipped_pins: Counter[tuple[str, str]] = Counter()
        self.predictions: defaultdict[str, Histogram] = defaultdict(lambda: Histogram(PREDICTIONS))
        self.measured_rows: Counter[str] = Counter()
        self.missing: dict[str, tuple[Sequence[str], Array]] = {}
        self.feedback: defaultdict[str, Array] = defaultdict(lambda: np.zeros(len(_FEEDBACK)))

    def observe(self, answer: Answer, queued: float) -> None:
        if (answered := self.by_degradation[answer.degradation]) % PREDICTION_SAMPLING == 0:
            if answered % _FOLDED_REQUESTS == 0:
                self._fold()
            for name, scores in answer.predictions.items():
                self.predictions[name].observe_all(scores[:: 1 + len(scores) // _MOST_PREDICTIONS])
        self.by_degradation[answer.degradation] += 1
        self.candidates += answer.candidates
        self.errors += answer.error
        self.missed += answer.missed_deadline
        self.total.observe(answer.total_seconds)
        self.run.observe(answer.run_seconds)
        self.queue.observe(queued)
        for node, _, waited, ran in answer.nodes:
            self.node_run[node].observe(ran)
            self.node_queue[node] += waited
        for node in answer.late_nodes:
            self.late[node] += 1
        if answer.skipped_pins:
            self.skipped_pins.update(answer.skipped_pins)
        for node, features, missing, rows in answer.coverage:
            self.measured_rows[node] += rows
            earlier, counts = self.missing.get(node, ((), missing))
            # An edited experiment keeps its labels, and may read other features.
            self.missing[node] = features, counts + missing if earlier == features else missing.astype(np.float64)

    def observe_outcome(self, outcome: ObservedOutcome, before: ObservedOutcome | None) -> None:
        sums = self.feedback[outcome.prediction]
        sums += _feedback_terms(outcome)
        if before:
            sums -= _feedback_terms(before)

    def families(self) -> Iterator[Metric]:
        audience = self._audience
        self._fold()
        for name, meaning, labels, samples in self._counters():
            labelled = [((*audience, *values), amount) for values, amount in samples]
            yield counter(name, meaning, (*Audience._fields, *labels), labelled)
        for name, meaning, labels, histograms in self._histograms():
            family = HistogramMetricFamily(f"rankplane_{name}", meaning, labels=(*Audience._fields, *labels))
            for values, histogram in histograms:
                family.add_metric((*audience, *values), histogram.buckets(), histogram.sum)
            yield family
        waits = SummaryMetricFamily(
            "rankplane_node_queue_seconds", "A node's wait for a worker.", labels=(*Audience._fields, "node")
        )
        for node, seconds in self.node_queue.items():
            waits.add_metric((*audience, node), sum(self.node_run[node].counts), seconds)
        yield waits

    def _fold(self) -> None:
        for histogram in (self.total, self.run, self.queue, *self.node_run.values(), *self.predictions.values()):
            histogram.fold()

    def _counters(self) -> Iterator[tuple[str, str, Labels, Samples]]:
        levels = dict(zip(DEGRADATIONS, self.by_degradation, strict=True))
        yield "requests", "Answered requests.", ("degradation",), _by_key(levels)
        yield "candidates", "Candidates in the answered requests.", (), [((), self.candidates)]
        yield "errors", "Well-formed requests on which the release failed.", (), [((), self.errors)]
        yield "missed_deadlines", "Requests whose deadline passed before they were scored.", (), [((), self.missed)]
        yield "late_nodes", "Times that a soft node missed its budget.", ("node",), _by_key(self.late)
        skipped = list(self.skipped_pins.items())
        yield "pins_skipped", "Pinned ids that were not candidates, or were filtered out.", ("rule", "cause"), skipped
        yield "feature_rows", "Rows on which feature coverage was measured.", ("node",), _by_key(self.measured_rows)
        missing = [
            ((node, feature), count)
            for node, (features, counts) in self.missing.items()
            for feature, count in zip(features, counts.tolist(), strict=True)
            # Dozens of experiments times a hundred complete features would be most of the scrape.
            if count or not self._audience.experiment
        ]
        yield "feature_missing", "Measured rows on which a feature took its default.", ("node", "feature"), missing
        for index, (name, meaning) in enumerate(_FEEDBACK.items()):
            sums = {prediction: float(terms[index]) for prediction, terms in self.feedback.items()}
            yield f"feedback_{name}", meaning, ("prediction",), _by_key(sums)

    def _histograms(self) -> Iterator[tuple[str, str, Labels, list[tuple[Labels, Histogram]]]]:
        yield "request_seconds", "From a request's arrival to its reply.", (), [((), self.total)]
        yield "run_seconds", "A request's own work and I/O, without the queue.", (), [((), self.run)]
        yield "queue_seconds", "A request's waits for a worker.", (), [((), self.queue)]
        yield "node_run_seconds", "A node's own work or I/O.", ("node",), _by_key(self.node_run)
        yield (
            "predictions",
            "The finite predictions of a sample of requests.",
            ("prediction",),
            _by_key(self.predictions),
        )


def _feedback_terms(outcome: ObservedOutcome) -> tuple[float, ...]:
    predicted = outcome.predicted[:]
    observed = list(compress(outcome.observed[:], predicted))  # without the candidates that nothing scored
    return 1, len(observed), sum(predicted), sum(observed), outcome.value


def _by_key(values: Mapping[str, T]) -> list[tuple[Labels, T]]:
    return [((key,), value) for key, value in values.items()]
