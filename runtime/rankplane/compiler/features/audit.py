"""Recomputes features from the fields that a pod saw, and compares them with what it gave the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rankplane.columns import Array
from rankplane.compiler.features.arithmetic import in_float32
from rankplane.compiler.features.blocks import labelled_parts
from rankplane.compiler.features.file import FILE_NAME, FeatureFile
from rankplane.compiler.features.lowering import padded
from rankplane.compiler.features.offline import Catalogue, RowProgram, lowering_for_rows
from rankplane.compiler.features.operators import RaggedSide
from rankplane.compiler.features.passed_text import joined_texts
from rankplane.compiler.features.terms import Term
from rankplane.contract.errors import InvalidError
from rankplane.engine.features.column import Column, from_arrow
from rankplane.engine.features.kinds import Kind
from rankplane.engine.features.pairs import Pair
from rankplane.kernels.codes import Op


@dataclass
class Finding:
    """For one model input, or one part of a stack."""

    rows: int = 0
    different: int = 0
    example: str = ""
    problem: str = ""
    """Why it could not be recomputed."""


class Audit:
    def __init__(self, file: FeatureFile, catalogue: Catalogue | None = None) -> None:
        self._file, self._catalogue = file, catalogue
        self._lowered: dict[object, dict[str, Term]] = {}
        self._programs: dict[tuple[Term, ...], RowProgram] = {}
        self.findings: dict[str, Finding] = {}

    def add(self, rows: pa.RecordBatch, served: Mapping[str, "pa.Array[Any]"], request_ids: "pa.Array[Any]") -> None:
        """`rows` has columns named like fields, and `served` is keyed as by `FeaturePlan.named`."""
        key = tuple(rows.schema), tuple(served)
        if key not in self._lowered:
            texts = [label for label, column in served.items() if from_arrow(column[:0]).kind is Kind.TEXT]
            self._lowered[key] = self._lower(rows.schema, list(served), texts)
        given = {label: from_arrow(served[label]) for label in self._lowered[key]}
        terms = tuple(self._as_served(label, term, given[label]) for label, term in self._lowered[key].items())
        if terms not in self._programs:
            self._programs[terms] = RowProgram.of_terms(terms, self._catalogue)
        computed = self._programs[terms].columns(rows)
        for (label, online), term in zip(given.items(), terms, strict=True):
            offline = computed[term.key]
            different = _differing_rows(online, offline)
            finding = self.findings[label]
            finding.rows += rows.num_rows
            finding.different += len(different)
            if len(different) and not finding.example:
                row = int(different[0])
                was, now = (column.to_arrow()[row].as_py() for column in (online, offline))
                finding.example = f"request {request_ids[row].as_py()!r} was served {was}, and offline gives {now}"

    def _lower(self, schema: pa.Schema, labels: list[str], texts: list[str]) -> dict[str, Term]:
        lowering, terms = lowering_for_rows(self._file, schema, self._catalogue), {}
        for label in labels:
            finding = self.findings.setdefault(label, Finding())
            owners = [name for name in self._file.by_name if label == name or label.startswith(f"{name}/")]
            try:
                lowering.add(owners)
            except InvalidError as error:
                finding.problem = str(error)
                continue
            parts = {part: term for name in owners for part, term in labelled_parts(lowering, name)}
            if label in parts and (parts[label].kind is Kind.TEXT) == (label in texts):
                terms[label] = parts[label]
            else:
                finding.problem = (
                    f"It was served, and {FILE_NAME} has no such feature of {'text' if label in texts else 'numbers'}."
                )
        return terms

    def _as_served(self, label: str, term: Term, online: Column) -> Term:
        if online.kind is Kind.TEXT:
            return term if term.width else joined_texts([term], int(online.lengths().max(initial=1)))
        if isinstance(term.step, Pair):
            return term
        if term.width is None and not isinstance(self._file.by_name.get(label), RaggedSide):
            term = padded(term, int(online.lengths().max(initial=1)), 0)
        if online.kind is Kind.INTEGER:
            return term.then(Op.TO_INTEGER, Kind.INTEGER)
        return in_float32(term.then(Op.TO_FLOAT, Kind.FLOAT))


def _differing_rows(online: Column, offline: Column) -> Array:
    if online.kind is Kind.TEXT:
        rows = zip(online.to_arrow().to_pylist(), offline.to_arrow().to_pylist(), strict=True)
        return np.flatnonzero([was != now for was, now in rows])
    different = online.lengths() != offline.lengths()
    comparable = ~different[online.owners()]
    was, now = online.values[comparable], offline.values[~different[offline.owners()]]
    different[online.owners()[comparable][(was != now) & ~(np.isnan(was) & np.isnan(now))]] = True
    return np.flatnonzero(different)
