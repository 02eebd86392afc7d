"""The call-outs of a model node: the choice of its light model, the call to a remote one, and what it leaves."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankplane.contract.errors import InvalidError, UnavailableError
from rankplane.engine.context import Level, RequestContext
from rankplane.engine.models.local import as_blocks
from rankplane.engine.models.remote import PreparedCall, RemoteModel
from rankplane.engine.schedule import IoStep, Results
from rankplane.engine.steps.batching import RowCost
from rankplane.engine.steps.candidates import SourceReader
from rankplane.kernels.program import Frame
from rankplane.tables.columns import Array, Scope, named
from rankplane.telemetry.answer import Coverage

EMBEDDING, COVERAGE = "/embedding", "/coverage"

# Kept from a remote model's time, for the light model and the reply.
_RESERVE_SECONDS = 0.002
_FLAGS = np.zeros(1, np.int64), np.ones(1, np.int64)


class NoScoresError(UnavailableError):
    """A remote model gave nothing and there is no light one. The answer is degraded, by no fault of the release."""


class BoundModel(NamedTuple):
    """A bundle in its place in one node."""

    name: str
    reader: SourceReader
    cost: RowCost
    is_light: bool


class Predicted(NamedTuple):
    fields: Mapping[str, Array]
    model: BoundModel


class RemoteScores(NamedTuple):
    outputs: list[Array] | None
    late: str = ""


class ModelChoice:
    """Which of a node's models answers."""

    def __init__(self, node: str, main: BoundModel, light: BoundModel | None) -> None:
        self.node, self._main, self.light = node, main, light
        self.key = f"{node}/light"
        """It is among the results if the light one does."""

    def choose(self, frame: Frame) -> tuple[Array]:
        context = frame.context
        if context.level >= Level.LIGHT or self.node in context.light_nodes:
            frame.results[self.key] = True
        return (_FLAGS[self.key in frame.results],)

    def publish(self, places: Mapping[str, int], frame: Frame, *vectors: Array) -> None:
        """`places` has the vector of each of the node's fields."""
        copies, fields = tuple(map(np.ndarray.copy, vectors)), {}
        for name, place in places.items():
            fields[name] = copies[place]
        model = self.light if self.light and self.key in frame.results else self._main
        frame.results[self.node] = named(Predicted, (fields, model))


class RemoteCall(IoStep):
    stage = "remote"

    def __init__(self, choice: ModelChoice, remote: RemoteModel, budget: float | None) -> None:
        self.node, self.output, self._inputs = choice.node, f"{choice.node}/remote", f"{choice.node}/inputs"
        self._choice, self._remote, self._budget = choice, remote, budget

    def encode(self, parts: Sequence[tuple[Scope, str]], frame: Frame, rows: Array, *columns: Any) -> None:
        frame.results[self._inputs] = self._remote.encode(as_blocks(parts, columns), len(rows))

    async def run(self, context: RequestContext, results: Results) -> RemoteScores:
        encoded: list[PreparedCall] = results.get(self._inputs, [])
        if not encoded or context.offline:
            return RemoteScores(None)
        timeout = context.deadline - time.monotonic()
        if light := self._choice.light:
            reserve = 2 * light.cost.seconds * sum(part.rows for part in encoded) + _RESERVE_SECONDS
            timeout = min(timeout - reserve, 0.8 * timeout)
        if self._budget and context.defaults is None:
            timeout = min(timeout, self._budget)
        try:
            return RemoteScores(await self._remote.infer(encoded, max(timeout, 0), context.trace))
        except UnavailableError as error:
            return RemoteScores(None, str(error))

    def receive(self, frame: Frame, *vectors: Array) -> tuple[Array]:
        """Adds the scores to the vectors, which hold 0, or NaN for a bad id. Gives whether the light model must run."""
        results = frame.results
        if self._inputs in results:
            outputs, late = results[self.output]
            if outputs is None and self._choice.light is None:
                raise NoScoresError(late)
            if outputs is None:
                results[self._choice.key] = True
            for vector, scores in zip(vectors, outputs or (), strict=False):
                vector += scores
        return (_FLAGS[self._choice.key in results],)


def publish_coverage(
    node: str, names: Sequence[str], count: Callable[..., Array], frame: Frame, rows: Array, *missing: Array
) -> None:
    frame.results.setdefault(COVERAGE, []).append(Coverage(node, names, count(*missing), len(rows)))


def publish_embedding(frame: Frame, vector: Array, outside: Array | None = None) -> None:
    if outside is not None and outside.any():
        raise InvalidError("one of the request's ids is outside its table")
    frame.results[EMBEDDING] = vector.astype(np.float32).ravel()
