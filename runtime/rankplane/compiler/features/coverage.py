"""Counts how often each feature falls back on a default. It is a program of its own, so only sampled requests pay."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from rankplane.columns import Array, Columns, Scope
from rankplane.compiler.features import operators
from rankplane.compiler.features.file import FeatureFile
from rankplane.compiler.features.lowering import Lowering
from rankplane.compiler.features.numeric import AnyFlag
from rankplane.compiler.features.program import CandidateProgram
from rankplane.compiler.features.terms import Term, combine
from rankplane.engine.features.fields import Inputs
from rankplane.engine.features.kinds import Kind


class CoverageProgram:
    """Covers the features that feed the model. A stack is covered input by input, or one gap would hide the rest."""

    def __init__(self, file: FeatureFile, lowering: Lowering, inputs: Sequence[str]) -> None:
        absences: dict[str, list[Term]] = {}
        pending = list(inputs)[::-1]
        while pending:
            feature = file.by_name[pending.pop()]
            if not isinstance(feature, operators.Stack):
                absences[feature.name] = lowering.absences[feature.name]
                continue
            pending += [name for name in feature.reads if file.is_feature(name, feature)][::-1]
            for absence in lowering.absences[feature.name]:
                if (field := str(absence.inputs[0].step)) in feature.reads:
                    absences.setdefault(field, [absence])
        self.names = list(absences)
        # A feature lacks an input on every row if the request lacks one, and otherwise on the rows that its flag marks.
        once = [[flag for flag in flags if flag.scope is Scope.REQUEST] for flags in absences.values()]
        by_row = [[flag for flag in flags if flag.scope is not Scope.REQUEST] for flags in absences.values()]
        marks = {feature: _any_of(flags) for feature, flags in enumerate(by_row) if flags}
        stored = {feature: flag for feature, flag in marks.items() if flag.scope is Scope.ITEM}
        computed = {feature: flag for feature, flag in marks.items() if feature not in stored}
        self._program = CandidateProgram([*chain(*once), *computed.values()], list(stored.values()))
        places, self.operands = self._program.places, self._program.operands
        self._once: dict[int, list[int]] = {}
        for number, flags in enumerate(once):
            for flag in flags:
                self._once.setdefault(places[flag], []).append(number)
        self._computed = [(feature, places[flag]) for feature, flag in computed.items()]
        self._stored = np.array(list(stored), np.intp)
        self._columns = np.array([self.operands.locate(flag)[1] for flag in stored.values() if self.operands], np.intp)

    def count(self, request: Inputs, items: Columns, candidates: Inputs) -> Array:
        with np.errstate(all="ignore"):
            results = self._program.run_candidates(self._program.run_request(request), items, candidates)
        counts = np.zeros(len(self.names), np.int64)
        if len(self._stored) and (flags := np.asarray(items[Kind.FLAG.value])).any():
            counts[self._stored] = flags.sum(axis=0)[self._columns]
        for feature, place in self._computed:
            counts[feature] = np.count_nonzero(results[place].values)
        for place, features in self._once.items():
            if results[place]:
                counts[features] = candidates.rows
        return counts


def _any_of(flags: Sequence[Term]) -> Term:
    distinct = list(dict.fromkeys(flags))
    return distinct[0] if len(distinct) == 1 else combine(AnyFlag(), distinct, Kind.FLAG)
