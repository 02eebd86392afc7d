"""The steps of a model node: its request part, the call to a remote model if it has one, and its candidates."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from rankplane.columns import Array, Scope
from rankplane.compiler.features.plan import CandidateValues
from rankplane.compiler.scenes.blueprint import Blueprint, ModelUse
from rankplane.contract.errors import UnavailableError
from rankplane.contract.scenes import CalibratedBundle
from rankplane.engine.calibration import calibrate
from rankplane.engine.engine import ComputeStep, IoStep
from rankplane.engine.models.remote import Part, RemoteModel
from rankplane.engine.run import Level, Run
from rankplane.engine.scorer import Scorer, Started
from rankplane.engine.workers import Task, Tier, Workers
from rankplane.telemetry.answer import Coverage

# Below this much work, a shard costs more in wake-ups and contention for the interpreter than it saves.
_SHARD_SECONDS = 0.001
# How long background work may keep a request of the main traffic waiting.
_SLICE_SECONDS = 0.0015
_FEWEST_ROWS = 16
# More at once would push a shard's intermediate tensors out of the processor's cache.
_MOST_ROWS = 4096
# Kept from a remote model's time, for the light model and the reply.
_RESERVE_SECONDS = 0.002


class NoScoresError(UnavailableError):
    """A remote model gave nothing and there is no light one. The answer is degraded, by no fault of the release."""


class BoundModel:
    """A scorer with the calibration that one node gives it."""

    def __init__(self, blueprint: Blueprint, use: ModelUse, settings: CalibratedBundle, scorer: Scorer) -> None:
        self.name, self.scorer = use.name, scorer
        self.outputs = use.bundle.signature.outputs
        self.calibrations = [settings.calibrations.get(output) for output in self.outputs]
        self.calibrations[0] = self.calibrations[0] or settings.calibration
        self._sources = [name for name in use.plan.fields if blueprint.sources[name].scope is Scope.CANDIDATE]

    def values(self, run: Run, start: int = 0, stop: int | None = None) -> CandidateValues:
        return {
            source: {name: column[start:stop] for name, column in run.columns[source].items()}
            for source in self._sources
        }


@dataclass(slots=True)
class Scoring:
    """A model node's slot in the run."""

    model: BoundModel
    started: Started
    encoded: list[Part] | None = None
    outputs: list[Array] | None = None


class ModelRequest(ComputeStep):
    stage = "request"

    def __init__(self, node: str, main: BoundModel, light: BoundModel | None) -> None:
        self.node, self._main, self._light = node, main, light

    def run(self, run: Run) -> None:
        if self._light and (run.level >= Level.LIGHT or self.node in run.light_nodes):
            run.slots[self.node] = _start_light(run, self._light)
        else:
            run.slots[self.node] = Scoring(self._main, self._main.scorer.start(run.values))


class RemoteInputs(ComputeStep):
    stage = "encode"

    def __init__(self, node: str, remote: RemoteModel) -> None:
        self.node, self._remote = node, remote

    def run(self, run: Run) -> None:
        scoring: Scoring = run.slots[self.node]
        if scoring.model.scorer.model is None and len(run.rows):
            sample = scoring.model.scorer.inputs(scoring.started.features, run.rows, scoring.model.values(run))
            scoring.encoded = self._remote.encode(sample.blocks, sample.rows)


class RemoteCall(IoStep):
    stage = "remote"

    def __init__(self, node: str, remote: RemoteModel, budget: float | None, light: BoundModel | None) -> None:
        self.node, self._remote, self._budget, self._light = node, remote, budget, light

    async def run(self, run: Run) -> None:
        scoring: Scoring = run.slots[self.node]
        if scoring.encoded is None:
            return
        timeout = run.deadline - time.monotonic()
        if self._light:
            reserve = 2 * self._light.scorer.seconds_a_row * len(run.rows) + _RESERVE_SECONDS
            timeout = min(timeout - reserve, 0.8 * timeout)
        if self._budget and run.stand_ins is None:
            timeout = min(timeout, self._budget)
        try:
            scoring.outputs = await self._remote.infer(scoring.encoded, max(timeout, 0))
        except UnavailableError as error:
            run.late[self.node] = str(error)


class ModelCandidates(ComputeStep):
    stage, heavy = "candidates", True

    def __init__(self, node: str, main: BoundModel, light: BoundModel | None, workers: Workers) -> None:
        self.node, self._light, self._workers = node, light, workers
        self._keys = {output: f"{node}.{output}" for output in main.outputs}
        self._first = main.outputs[0]

    def run(self, run: Run) -> Task:
        scoring: Scoring = run.slots[self.node]
        if not len(run.rows):
            scoring.outputs = [np.empty(0, np.float32) for _ in scoring.model.outputs]
        elif scoring.outputs is None:
            if scoring.model.scorer.model is None:
                if self._light is None:
                    raise NoScoresError(run.late[self.node])
                scoring = run.slots[self.node] = _start_light(run, self._light)
            yield from self._score(run, scoring)
        self._publish(run, scoring)

    def _score(self, run: Run, scoring: Scoring) -> Task:
        scorer, count = scoring.model.scorer, len(run.rows)
        assert scorer.model
        shards = min(self._workers.idle + 1, int(scorer.seconds_a_row * count / _SHARD_SECONDS), count)
        in_background = run.tier > Tier.MAIN
        if not scorer.model.row_wise or (shards <= 1 and count <= _MOST_ROWS and not in_background):
            scoring.outputs = _scores(run, scoring, 0, count)
            return
        outputs = np.empty((len(scoring.model.outputs), count), np.float32)
        fill = partial(_fill, run, scoring, outputs)
        if in_background:
            yield from _in_slices(fill, scorer, count)
        elif shards > 1:
            bounds = itertools.pairwise(count * shard // shards for shard in range(shards + 1))
            run.helped_seconds += self._workers.share([partial(_in_batches, fill, *each) for each in bounds])
        else:
            _in_batches(fill, 0, count)
        scoring.outputs = list(outputs)

    def _publish(self, run: Run, scoring: Scoring) -> None:
        assert scoring.outputs is not None
        model, fields = scoring.model, {}
        for output, calibration, raw in zip(model.outputs, model.calibrations, scoring.outputs, strict=True):
            if output in self._keys:
                fields[f"{output}.raw"] = raw
                fields[output] = run.predictions[self._keys[output]] = calibrate(raw, calibration)
        run.columns[self.node] = {"score": fields[self._first], "score.raw": fields[f"{self._first}.raw"], **fields}
        if run.measure_coverage and len(run.rows) and model is not self._light:
            missing = model.scorer.missing(scoring.started.features, run.rows, model.values(run))
            run.coverage.append(Coverage(self.node, model.scorer.plan.coverage_names, missing, len(run.rows)))


class UserEmbedding(ComputeStep):
    stage = "embedding"

    def __init__(self, node: str, scorer: Scorer) -> None:
        self.node, self._scorer = node, scorer

    def run(self, run: Run) -> None:
        run.result = self._scorer.embedding(run.values)


def _start_light(run: Run, light: BoundModel) -> Scoring:
    run.degrade(Level.LIGHT)
    return Scoring(light, light.scorer.start(run.values))


def _scores(run: Run, scoring: Scoring, start: int, stop: int) -> list[Array]:
    model, began = scoring.model, time.thread_time()
    scores = model.scorer.score(scoring.started, run.rows[start:stop], model.values(run, start, stop))
    cost, known = (time.thread_time() - began) / (stop - start), model.scorer.seconds_a_row
    model.scorer.seconds_a_row = 0.75 * known + 0.25 * cost if known else cost
    return scores


def _fill(run: Run, scoring: Scoring, outputs: Array, start: int, stop: int) -> None:
    outputs[:, start:stop] = _scores(run, scoring, start, stop)


def _in_batches(fill: Callable[[int, int], None], start: int, stop: int) -> None:
    for first in range(start, stop, _MOST_ROWS):
        fill(first, min(first + _MOST_ROWS, stop))


def _in_slices(fill: Callable[[int, int], None], scorer: Scorer, count: int) -> Task:
    start = 0
    while start < count:
        if start:
            yield
        rows = int(_SLICE_SECONDS / scorer.seconds_a_row) if scorer.seconds_a_row else 0
        stop = min(start + max(rows, _FEWEST_ROWS), count)
        fill(start, stop)
        start = stop
