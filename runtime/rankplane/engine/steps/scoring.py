"""A scene's last step: its score formula, and the gathering of all that the reply needs."""

from collections.abc import Mapping, Sequence

import numpy as np

from rankplane.columns import Array
from rankplane.engine.context import Level, Ranked, RequestContext
from rankplane.engine.features.fields import Inputs
from rankplane.engine.features.program import CandidateProgram
from rankplane.engine.schedule import RANKED, ComputeStep, Results
from rankplane.engine.steps.candidates import CANDIDATES, Candidates, SourceReader
from rankplane.engine.steps.predicting import Predicted
from rankplane.stores.items import ItemTable

VALUE = "value"
"""The name of a formula's output."""


class BoundFormula:
    def __init__(self, program: CandidateProgram, reader: SourceReader, items: ItemTable) -> None:
        self._program, self._reader = program, reader
        self._operands = items.attach(program.operands) if program.operands else None

    def __call__(self, context: RequestContext, results: Results) -> Array:
        rows = results[CANDIDATES].rows
        if not len(rows):
            return np.empty(0, np.float32)
        once, by_row = (
            Inputs(self._reader.values(context, results), 1),
            Inputs(self._reader.columns(results), len(rows)),
        )
        value: Array = self._program.run(once, by_row, self._operands.take(rows) if self._operands else {})[VALUE]
        return value


class Score(ComputeStep):
    node, stage, output = "score", "formula", RANKED

    def __init__(self, formula: BoundFormula | tuple[str, str], outputs: Mapping[str, Sequence[str]]) -> None:
        """A formula that is one model output is given as its node and name. `outputs` are each model node's."""
        self._formula = formula
        self._keys = {node: [(f"{node}.{name}", name) for name in names] for node, names in outputs.items()}

    def run(self, context: RequestContext, results: Results) -> Ranked:
        formula = self._formula
        scores = results[formula[0]].fields[formula[1]] if isinstance(formula, tuple) else formula(context, results)
        candidates: Candidates = results[CANDIDATES]
        level = Level.TRUNCATED if candidates.truncated else Level.FULL
        predictions, bundles, coverage, helped = {}, {}, [], 0.0
        for node, keys in self._keys.items():
            predicted: Predicted = results[node]
            for key, name in keys:
                predictions[key] = predicted.fields[name]
            bundles[node] = predicted.begun.model.name
            level = Level.LIGHT if predicted.begun.model.is_light else level
            coverage += [predicted.coverage] if predicted.coverage else []
            helped += predicted.helped_seconds
        return Ranked(scores, candidates.positions, predictions, bundles, level, coverage, helped)
