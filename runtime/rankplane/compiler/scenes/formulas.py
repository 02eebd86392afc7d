"""Compiles a scene's own arithmetic, its score formula and its calibrations, to routines like those of features."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from rankplane.columns import Array, Scope
from rankplane.compiler.features.arithmetic import GivenNumbers, Multiply, calculated, interpolated, lower_formula
from rankplane.compiler.features.assembler import Outputs, assemble
from rankplane.compiler.features.binding import Source, field_term, read_by_python
from rankplane.compiler.features.programs import candidate_program
from rankplane.compiler.features.terms import Term
from rankplane.contract.errors import InvalidError, concerning
from rankplane.contract.formula import Formula
from rankplane.contract.scenes import CalibratedBundle, Calibration
from rankplane.contract.wiring import source_of
from rankplane.engine.features.column import Column
from rankplane.engine.features.fields import CALLER_SOURCES, Field
from rankplane.engine.features.kinds import DECLARABLE, Kind, ValueType, type_of_arrow
from rankplane.engine.features.program import CandidateProgram
from rankplane.engine.features.reading import Role, Use
from rankplane.engine.features.routine import Routine
from rankplane.engine.features.score_fields import SameLength, ScoreField
from rankplane.engine.steps.scoring import VALUE
from rankplane.kernels.codes import Op


def compile_formula(formula: Formula, sources: Mapping[str, Source], models: Collection[str]) -> CandidateProgram:
    with concerning(f'formula "{formula.text}"'):
        value = lower_formula(formula.tree, _SceneFields(sources, models))
    return candidate_program(Outputs(vectors={VALUE: (np.float32, value)}))


class _SceneFields:
    """A scene declares no types, so each field is read as what the formula does with it."""

    def __init__(self, sources: Mapping[str, Source], models: Collection[str]) -> None:
        self._sources, self._models = sources, models

    def number(self, name: str, nan_if_missing: bool) -> Term:
        source, _, column = name.partition(".")
        if nan_if_missing and source not in self._models:
            return self._use(name, Role.NUMBER, False, math.nan, DECLARABLE["float64"])
        step = ScoreField(source, column, source in self._models)
        return Term(step, [], Kind.FLOAT, scope=self._sources[source].scope)

    def matched(self, name: str, listed: bool, blank: int | None) -> Term:
        source = source_of(name)
        # Redis holds a list as JSON text, and a caller sends one for each candidate in that way.
        is_json = listed and (source == "candidate" or not self._sources[source].typed)
        return self._use(name, Role.MATCH, listed, blank, DECLARABLE["list<string>"] if is_json else None)

    def product(self, left: str, right: str, multiply: Multiply) -> Term:
        first, second = (self._vector(name) for name in (left, right))
        if source_of(left) not in CALLER_SOURCES and source_of(right) not in CALLER_SOURCES:
            return multiply(first, second)
        return multiply(first, second).then(
            Op.ADD, Kind.FLOAT, Term(SameLength(left, right), [first, second], Kind.FLOAT, listed=False)
        )

    def _vector(self, name: str) -> Term:
        source = self._sources[source_of(name)]
        is_json = source.schema is None and source_of(name) != "request"
        return self._use(name, Role.NUMBER, True, None, DECLARABLE["list<float32>"] if is_json else None)

    def _use(self, name: str, role: Role, listed: bool, default: float | None, declared: ValueType | None) -> Term:
        source_name, _, column = name.partition(".")
        source, stored = self._sources[source_name], None
        if source.schema is not None and column in source.schema.names:
            stored = type_of_arrow(source.schema.field(column).type)
        if stored and (cause := role.mismatch(stored, listed)):
            raise InvalidError(f"{name} {cause}")
        if stored and listed and not stored.listed:
            raise InvalidError(f"{name} is {stored}, where a list is needed")
        field = Field(source_name, column, declared)
        use = Use(role, listed, declared or stored, default, field)
        given = field_term(field, declared or stored, source.scope)
        return Term(use, read_by_python(given), role.result(given.kind), listed=listed)


def evaluate(formula: Formula, columns: Mapping[str, Array]) -> Array:
    """In float64, for code outside a pod that has a column for each of the formula's names."""
    terms = _given(formula.names)
    outputs = Outputs(vectors={VALUE: (np.float64, lower_formula(formula.tree, GivenNumbers(terms)))})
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
    if calibration.table:
        score = interpolated(score, calibration.table.inputs, calibration.table.outputs)
    if calibration.power != 1:
        score = calculated("q ** power", q=score, power=calibration.power)
    score = calculated("q * coefficient", q=score, coefficient=calibration.coefficient)
    if calibration.min is not None:
        score = calculated("max(q, lowest)", q=score, lowest=calibration.min)
    if calibration.max is not None:
        score = calculated("min(q, highest)", q=score, highest=calibration.max)
    return score
