"""Runs terms. Compiling numbers them, so that a run fills a list and looks nothing up by name."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rankplane.columns import Array, Columns, Ragged, Scope
from rankplane.compiler.features.terms import Term, in_order
from rankplane.contract.base import PROCESSOR_VERSION, digest
from rankplane.engine.features.column import DTYPES, Column
from rankplane.engine.features.fields import Field, Inputs

Results = list[Any]
"""A place for each term of a program. The first holds the run's Inputs."""

_Instruction = tuple[int, Callable[..., Any], int, tuple[int, ...]]


class Program:
    """What some terms need, in order and by scope. Immutable, so any number of threads can run it."""

    def __init__(self, outputs: Iterable[Term], *, stored_items: bool = False) -> None:
        """With `stored_items`, item terms are not computed: the caller puts in those that `stored` lists."""
        terms = in_order(outputs, lambda term: not (stored_items and term.scope is Scope.ITEM))
        self.places = {term: place for place, term in enumerate(terms, 1)}
        self.stored = [term for term in terms if stored_items and term.scope is Scope.ITEM]
        self._once = [self._instruction(term, term.step.one) for term in terms if term.scope is Scope.REQUEST]
        self._columnar = [
            self._instruction(term, term.step.many)
            for term in terms
            if term.scope is Scope.CANDIDATE or (term.scope is Scope.ITEM and not stored_items)
        ]

    def _instruction(self, term: Term, function: Callable[..., Any]) -> _Instruction:
        first, *rest = [self.places[each] for each in term.inputs] or [0]
        return self.places[term], function, first, tuple(rest)

    def run_once(self, inputs: Inputs) -> Results:
        return _run(self._once, [inputs] + [None] * len(self.places))

    def run_columnar(self, results: Results) -> Results:
        return _run(self._columnar, results)

    def run(self, inputs: Inputs) -> Results:
        with np.errstate(all="ignore"):
            return self.run_columnar(self.run_once(inputs))


def _run(instructions: Sequence[_Instruction], results: Results) -> Results:
    for place, function, first, rest in instructions:
        if rest:
            results[place] = function(results[first], *[results[each] for each in rest])
        else:
            results[place] = function(results[first])
    return results


def fields_of(terms: Iterable[Term]) -> list[Field]:
    return [term.step for term in in_order(terms) if isinstance(term.step, Field)]


class ItemProgram:
    """Item terms as a Derivation. A subclass says how their columns are laid out."""

    def __init__(self, terms: Sequence[Term], layout: object) -> None:
        self._program = Program(terms)
        self.fingerprint = digest([PROCESSOR_VERSION, repr(layout), *(term.key for term in terms)])
        self.fields = sorted({field.name for field in fields_of(terms)})

    def _run(self, items: pa.RecordBatch) -> Results:
        names = set(items.schema.names)
        present = {name: items.column(name) for name in self.fields if name in names}
        return self._program.run(Inputs({"item": present}, items.num_rows))


class Operands(ItemProgram):
    """The item terms that other scopes read. Single values of one kind share a matrix, which is one read an item."""

    def __init__(self, terms: Sequence[Term]) -> None:
        super().__init__(terms, "operands")
        self._matrices: dict[str, list[Term]] = {}
        self._separate: dict[str, Term] = {}
        for term in terms:
            if term.kind in DTYPES and term.kind and not term.listed:
                self._matrices.setdefault(term.kind.value, []).append(term)
            else:
                self._separate[f"operand{len(self._separate)}"] = term

    def compute(self, items: pa.RecordBatch) -> Columns:
        results, places = self._run(items), self._program.places
        columns: dict[str, Array | Ragged] = {
            name: np.stack([results[places[term]].values for term in terms], axis=1)
            for name, terms in self._matrices.items()
        }
        for name, term in self._separate.items():
            values, offsets, *_ = results[places[term]]
            columns[name] = values if offsets is None else Ragged(offsets, values)
        return columns

    def locate(self, term: Term) -> tuple[str, int | None]:
        """The term's column, and its index there if that is a matrix."""
        for name, terms in self._matrices.items():
            if term in terms:
                return name, terms.index(term)
        return next(name for name, each in self._separate.items() if each == term), None


def operand(columns: Any, name: str, index: int | None) -> Column:
    """The Column at a place that `Operands.locate` gave."""
    stored = columns[name]
    if index is not None:
        return Column(stored[:, index])
    if not isinstance(stored, Ragged):
        return Column(stored)
    offsets, values = stored
    return Column(values[offsets[0] : offsets[-1]], offsets - offsets[0] if offsets[0] else offsets)


class CandidateProgram:
    """A program over all three scopes, whose item terms come from a Derivation."""

    def __init__(self, outputs: Sequence[Term], also_stored: Sequence[Term] = ()) -> None:
        self._program = Program(outputs, stored_items=True)
        self.places = self._program.places
        stored = list(dict.fromkeys([*also_stored, *self._program.stored]))
        self.operands = Operands(stored) if stored else None
        self._loads = [
            (self.places[term], *self.operands.locate(term)) for term in self._program.stored if self.operands
        ]

    def run_request(self, inputs: Inputs) -> Results:
        return self._program.run_once(inputs)

    def run_candidates(self, request: Results, operands: Columns, inputs: Inputs) -> Results:
        results = request.copy()
        results[0] = inputs
        for place, name, index in self._loads:
            results[place] = operand(operands, name, index)
        return self._program.run_columnar(results)
