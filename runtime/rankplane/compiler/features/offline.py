"""The serving features for a table whose rows are unrelated, with columns named like fields: training data."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from rankplane.columns import ItemReader, Layout, ModelInput, Sample, Scope, quietly
from rankplane.compiler.features.assembler import Outputs
from rankplane.compiler.features.binding import Source
from rankplane.compiler.features.blocks import Arrangement, check_inputs_are_fed, input_widths
from rankplane.compiler.features.file import FeatureFile
from rankplane.compiler.features.lowering import Lowering
from rankplane.compiler.features.passed_text import features_of_text
from rankplane.compiler.features.programs import Partition
from rankplane.compiler.features.terms import Term, fields_of, in_order
from rankplane.engine.features.column import Column
from rankplane.engine.features.fields import CALLER_SOURCES, Inputs
from rankplane.engine.features.kinds import DECLARABLE, Kind
from rankplane.engine.features.reading import Use
from rankplane.engine.features.routine import as_column


class Catalogue(NamedTuple):
    """The item table, for behaviour sequences."""

    schema: pa.Schema
    items: ItemReader


def lowering_for_rows(
    file: FeatureFile, schema: pa.Schema, catalogue: Catalogue | None, inputs: Sequence[ModelInput] = ()
) -> Lowering:
    """Every field has a value a row, which is to say that all have the scope of a candidate."""
    sources = {}
    for source in {field.partition(".")[0] for field in file.fields_read(file.by_name)}:
        prefix = f"{source}."
        columns = [
            field.with_name(field.name.removeprefix(prefix)) for field in schema if field.name.startswith(prefix)
        ]
        advice = f' Name its columns like fields, with "{prefix}" in front.'
        sources[source] = Source(Scope.CANDIDATE, pa.schema(columns), title="the input", advice=advice)
    items = Source(Scope.ITEM, catalogue.schema) if catalogue else None
    return Lowering(file, sources, input_widths(inputs), items, features_of_text(file, inputs) if inputs else None)


class RowProgram:
    """Runs the serving routines on rows. `as_read` are terms of Python steps, such as text, that are wanted too."""

    def __init__(self, outputs: Outputs, catalogue: Catalogue | None, as_read: Sequence[Term] = ()) -> None:
        terms = [*outputs.terms, *as_read]
        self._partition, self._items = Partition(terms), catalogue.items if catalogue else None
        self._routine, self._as_read, self._fields = self._partition.routine(outputs), as_read, fields_of(terms)

    @classmethod
    def of_terms(cls, terms: Iterable[Term], catalogue: Catalogue | None) -> "RowProgram":
        distinct = list(dict.fromkeys(terms))
        outputs = Outputs(copied={term.key: (None, term) for term in distinct if term.in_kernel})
        return cls(outputs, catalogue, [term for term in distinct if not term.in_kernel])

    def block(self, rows: pa.RecordBatch) -> dict[str, Any]:
        return self._run(rows)[0]

    def columns(self, rows: pa.RecordBatch) -> dict[str, Column]:
        """By the terms' keys."""
        outputs, results = self._run(rows)
        columns = {term.key: results[self._partition.places[term]] for term in self._as_read}
        return columns | {key: as_column(output) for key, output in outputs.items()}

    def _run(self, rows: pa.RecordBatch) -> tuple[dict[str, Any], list[Any]]:
        values: dict[str, dict[str, Any]] = {}
        for field in self._fields:
            values.setdefault(field.source, {})[field.name] = rows.column(str(field))
        results = quietly(self._partition.program.run, Inputs(values, rows.num_rows, self._items))
        return quietly(self._routine.run, results, {}, rows.num_rows), results


class OfflineFeatures:
    """A column for each feature. Floats are float32, as a model gets them."""

    def __init__(self, file: FeatureFile, schema: pa.Schema, catalogue: Catalogue | None = None) -> None:
        lowering = lowering_for_rows(file, schema, catalogue)
        lowering.add(file.by_name)
        self._terms = {name: lowering.terms[name] for name in file.by_name}
        self._program = RowProgram.of_terms(self._terms.values(), catalogue)
        self.schema = pa.schema([(name, _arrow_type(term)) for name, term in self._terms.items()])
        self.needing_declaration = {
            str(use.origin): next(name for name, each in DECLARABLE.items() if each == use.given)
            for term in in_order(self._terms.values())
            if isinstance(use := term.step, Use) and use.origin and use.origin.source in CALLER_SOURCES
            if use.origin.declared is None and use.default_depends_on_type
        }
        """With their types. A null gets that type's blank, and a pod cannot know the type of what is left out."""

    def compute(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        computed, typed = self._program.columns(rows), zip(self._terms.values(), self.schema.types, strict=True)
        columns = [computed[term.key].to_arrow().cast(type_, safe=False) for term, type_ in typed]
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)


def _arrow_type(term: Term) -> pa.DataType:
    elements: dict[Kind | None, pa.DataType] = {Kind.INTEGER: pa.int64(), Kind.TEXT: pa.string()}
    element = elements.get(term.kind, pa.float32())
    return pa.list_(element) if term.listed else element


class OfflineInputs:
    """A model's inputs. They all lie in the candidate block."""

    def __init__(
        self, file: FeatureFile, inputs: Sequence[ModelInput], schema: pa.Schema, catalogue: Catalogue | None = None
    ) -> None:
        check_inputs_are_fed(file, inputs)
        lowering = lowering_for_rows(file, schema, catalogue, inputs)
        lowering.add(each.name for each in inputs)
        arrangement = Arrangement(file, lowering, inputs)
        self.layout: Layout = arrangement.layout
        self._program = RowProgram(arrangement.of_scope(Scope.CANDIDATE), catalogue)

    def sample(self, rows: pa.RecordBatch) -> Sample:
        return Sample(rows.num_rows, {Scope.REQUEST: {}, Scope.ITEM: {}, Scope.CANDIDATE: self._program.block(rows)})
