"""Compiles a scene's own arithmetic, its score formula and its calibrations, to routines like those of features."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from rankplane.columns import Array, Scope
from rankplane.compiler.features.arithmetic import calculated, lower_formula
from rankplane.compiler.features.assembler import Outputs, assemble
from rankplane.compiler.features.binding import Source
from rankplane.compiler.features.programs import candidate_program
from rankplane.compiler.features.terms import Term
from rankplane.contract.formula import Formula
from rankplane.contract.scenes import CalibratedBundle, Calibration
from rankplane.engine.features.column import Column
from rankplane.engine.features.kinds import Kind
from rankplane.engine.features.program import CandidateProgram
from rankplane.engine.features.routine import Routine
from rankplane.engine.features.score_fields import ScoreField
from rankplane.engine.steps.scoring import VALUE


def compile_formula(formula: Formula, sources: Mapping[str, Source], models: Collection[str]) -> CandidateProgram:
    fields = {}
    for field in formula.names:
        source, _, name = field.partition(".")
        fields[field] = Term(ScoreField(source, name, source in models), [], Kind.FLOAT, scope=sources[source].scope)
    return candidate_program(Outputs(vectors={VALUE: (np.float32, lower_formula(formula.tree, fields))}))


def evaluate(formula: Formula, columns: Mapping[str, Array]) -> Array:
    """In float64, for code outside a pod that has a column for each of the formula's names."""
    terms = _given(formula.names)
    outputs = Outputs(vectors={VALUE: (np.float64, lower_formula(formula.tree, terms))})
    routine = assemble(outputs, {term: place for place, term in enumerate(terms.values())}, {})
    given = [Column(np.asarray(columns[name], np.float64)) for name in terms]
    value: Array = routine.run(given, {}, given[0].rows if given else 1)[VALUE]
    return value


def compile_calibration(settings: CalibratedBundle, outputs: Sequence[str]) -> Routine:
    raw = list(_given(outputs).values())
    calibrations = [settings.calibrations.get(name) for name in outputs]
    calibrations[0] = calibrations[0] or settings.calibration
    vectors = {
        name: (np.float32, _calibrated(term, calibration))
        for name, term, calibration in zip(outputs, raw, calibrations, strict=True)
        if calibration
    }
    return assemble(Outputs(vectors=vectors), {term: place for place, term in enumerate(raw)}, {})


def _given(names: Sequence[str]) -> dict[str, Term]:
    """Columns of floats that the routine's caller passes in."""
    return {name: Term(ScoreField("", name, True), [], Kind.FLOAT, scope=Scope.CANDIDATE) for name in names}


def _calibrated(score: Term, calibration: Calibration) -> Term:
    if calibration.downsampling != 1:
        score = calculated("p / (p + (1 - p) / kept)", p=score, kept=calibration.downsampling)
    if calibration.power != 1:
        score = calculated("q ** power", q=score, power=calibration.power)
    score = calculated("q * coefficient", q=score, coefficient=calibration.coefficient)
    if calibration.min is not None:
        score = calculated("max(q, lowest)", q=score, lowest=calibration.min)
    if calibration.max is not None:
        score = calculated("min(q, highest)", q=score, highest=calibration.max)
    return score
