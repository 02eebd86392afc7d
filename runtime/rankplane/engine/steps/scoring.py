"""A scene's last call-out. It gathers all that the reply needs, and orders the candidates if there is a `top`."""

from collections.abc import Iterator, Mapping, Sequence

from rankplane.engine.context import Level, Ranked
from rankplane.engine.schedule import RANKED
from rankplane.engine.steps.candidates import CANDIDATES
from rankplane.engine.steps.ordering import Ordering
from rankplane.engine.steps.predicting import COVERAGE
from rankplane.kernels.program import Frame
from rankplane.tables.columns import Array, named


class Score:
    def __init__(
        self, outputs: Mapping[str, Sequence[str]], ordering: Ordering, on: Mapping[str, str], selects: Sequence[str]
    ) -> None:
        """`outputs` are each model node's. `on` names the candidates of each, and under RANKED those of the score."""
        self._ordering, self._on, self._narrowing = ordering, on[RANKED], [CANDIDATES, *selects]
        self._keys = {node: [(f"{node}.{name}", name) for name in names] for node, names in outputs.items()}
        self._apart = {key: on[node] for node, keys in self._keys.items() if on[node] != self._on for key, _ in keys}

    def __call__(self, frame: Frame, scores: Array) -> Iterator[None] | None:
        results, level, emptied = frame.results, Level.FULL, False
        for name in self._narrowing:
            level = Level.TRUNCATED if results[name].truncated else level
            emptied |= not len(results[name].rows) and len(results[CANDIDATES].rows) > 0
        predictions, bundles, reached = {}, {}, {}
        for node, keys in self._keys.items():
            fields, model = results[node]
            for key, name in keys:
                predictions[key] = fields[name]
            bundles[node], level = model.name, Level.LIGHT if model.is_light else level
        for key, on in self._apart.items():
            reached[key] = results[on].positions
        positions, coverage, helped = results[self._on].positions, results.get(COVERAGE, []), frame.helped_seconds
        scored = scores.copy(), positions, predictions, bundles, level, coverage, helped, reached
        ranked = named(Ranked, (*scored, None, emptied, (), {}))
        if frame.context.request.top:
            return self._order(frame, ranked)
        results[RANKED] = ranked
        return None

    def _order(self, frame: Frame, ranked: Ranked) -> Iterator[None]:
        frame.results[RANKED] = yield from self._ordering.order(frame.context, frame.results, ranked)
