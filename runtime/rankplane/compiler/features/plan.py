"""Compiles a feature file for one model. `compile_plan` validates and explains; the plan trusts and runs."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from rankplane.columns import (
    INTS,
    Array,
    Block,
    Columns,
    Derivation,
    ItemReader,
    Layout,
    ModelInput,
    Sample,
    Scope,
    quietly,
)
from rankplane.compiler.features.binding import Source
from rankplane.compiler.features.blocks import Arrangement, BlockWriter, ItemBlock, check_inputs_are_fed, input_widths
from rankplane.compiler.features.coverage import CoverageProgram
from rankplane.compiler.features.examples import example, example_types
from rankplane.compiler.features.file import FeatureFile
from rankplane.compiler.features.fusion import FusedCrosses, RequestSide, as_fusible
from rankplane.compiler.features.lowering import Lowering
from rankplane.compiler.features.program import CandidateProgram, Results, fields_of
from rankplane.compiler.features.sequences import SideFeature
from rankplane.compiler.features.terms import in_order
from rankplane.engine.features.fields import Field, Inputs

__all__ = ["FeaturePlan", "RequestFeatures", "Source", "compile_plan"]

RequestValues = Mapping[str, Mapping[str, object]]
"""By source and field, plain Python values. What is late or absent is left out."""
CandidateValues = Mapping[str, Mapping[str, Array | Sequence[object]]]
"""By source and field, one value a row, with None for a missing one."""


class RequestFeatures(NamedTuple):
    """All that was computed once for a request. Shards share it and never change it."""

    block: Block
    results: Results
    crosses: RequestSide | None


class FeaturePlan:
    """Immutable. Any number of threads may run it at once."""

    def __init__(
        self, file: FeatureFile, lowering: Lowering, inputs: Sequence[ModelInput], sources: Mapping[str, Source]
    ) -> None:
        self._arrangement = Arrangement(file, lowering, inputs)
        self.layout: Layout = self._arrangement.layout
        request, item, candidate = map(self._arrangement.of_scope, (Scope.REQUEST, Scope.ITEM, Scope.CANDIDATE))
        terms = [*request.terms, *item.terms, *candidate.terms]

        crosses = [cross for placed in candidate.dense if (cross := as_fusible(placed))]
        fused = {cross.placed for cross in crosses}
        candidate = candidate._replace(dense=[placed for placed in candidate.dense if placed not in fused])
        self._program = CandidateProgram(
            [*request.terms, *candidate.terms, *(cross.request for cross in crosses)], [c.item for c in crosses]
        )
        places, operands = self._program.places, self._program.operands
        self._crosses = FusedCrosses(crosses, places, operands) if crosses and operands else None
        self._request_writer, self._candidate_writer = BlockWriter(request, places), BlockWriter(candidate, places)
        self._coverage = CoverageProgram(file, lowering, [each.name for each in inputs])
        self._example_types = example_types(terms)
        self._scopes = {term.step: term.scope for term in in_order(terms) if isinstance(term.step, Field)}

        self.fields: dict[str, list[str]] = {}
        """By source, the fields that are read."""
        for field in sorted(fields_of(terms), key=str):
            self.fields.setdefault(field.source, []).append(field.name)
        self.field_types: dict[str, pa.DataType | None] = {
            f"{source}.{name}": schema.field(name).type if (schema := sources[source].schema) else None
            for source, names in self.fields.items()
            for name in names
        }
        """Each field that is read, and its type in its source if that is known."""
        self.item_block: Derivation | None = ItemBlock(item) if item.widths or item.ragged else None
        self.item_operands: Derivation | None = operands
        """What `run_candidates` needs of each item."""
        self.item_coverage: Derivation | None = self._coverage.operands
        """What `coverage` needs of each item."""
        sides = [term.step for term in in_order(terms) if isinstance(term.step, SideFeature)]
        self.sequence_derivations: list[Derivation] = list(
            {side.fingerprint: side.derivation for side in sides}.values()
        )
        self.coverage_names: Sequence[str] = self._coverage.names

    def run_request(self, values: RequestValues, items: ItemReader | None) -> RequestFeatures:
        results = quietly(self._program.run_request, Inputs(values, 1, items))
        block = quietly(self._request_writer.one, results)
        return RequestFeatures(block, results, self._crosses.request_side(results) if self._crosses else None)

    def run_candidates(self, request: RequestFeatures, operands: Any, values: CandidateValues, rows: int) -> Block:
        """`operands` are the columns of `item_operands` for these rows."""
        inputs = Inputs(values, rows, request.results[0].items)
        results = quietly(self._program.run_candidates, request.results, operands, inputs)
        block = quietly(self._candidate_writer.many, results, rows)
        if self._crosses and request.crosses:
            self._crosses.write(request.crosses, operands, block[INTS])
        return block

    def coverage(self, request: RequestFeatures, items: Columns, values: CandidateValues, rows: int) -> Array:
        """For each of `coverage_names`, how many rows fell back on a default. `items` are from `item_coverage`."""
        return self._coverage.count(request.results[0], items, Inputs(values, rows, request.results[0].items))

    def named(self, sample: Sample) -> dict[str, "pa.Array[Any]"]:
        """The model's inputs with a value for each candidate. A stack is given by its parts, as `<stack>/<input>`."""
        return self._arrangement.named(sample)

    def example_values(self, rows: int, seed: int = 0) -> dict[str, dict[str, Any]]:
        """Made-up fields by source: a value for a source of request scope, and a list of `rows` for any other."""
        rng = random.Random(seed)
        values: dict[str, dict[str, Any]] = {}
        for field, type_ in self._example_types.items():
            column = [example(type_, rng) for _ in range(1 if self._scopes[field] is Scope.REQUEST else rows)]
            values.setdefault(field.source, {})[field.name] = (
                column[0] if self._scopes[field] is Scope.REQUEST else column
            )
        return values

    def example_sample(self, rows: int, seed: int = 0) -> Sample:
        """Model inputs from made-up values alone, for a trial run where there is no snapshot."""
        return self.sample(self.example_values(rows, seed), rows)

    def sample(self, values: Mapping[str, Mapping[str, Any]], rows: int, catalogue: Any = None) -> Sample:
        """From fields shaped as `example_values` gives them. Sequences read `catalogue`, an ItemReader."""
        types = {field.name: type_.arrow() for field, type_ in self._example_types.items() if field.source == "item"}
        columns = {
            name: column if isinstance(column, pa.Array) else pa.array(column, types[name])
            for name, column in values.get("item", {}).items()
        }
        items = pa.record_batch(columns)
        request = self.run_request(values, catalogue)
        operands = self.item_operands.compute(items) if self.item_operands else {}
        blocks = {
            Scope.REQUEST: request.block,
            Scope.ITEM: self.item_block.compute(items) if self.item_block else {},
            Scope.CANDIDATE: self.run_candidates(request, operands, values, rows),
        }
        return Sample(rows, blocks)


def compile_plan(file: FeatureFile, inputs: Sequence[ModelInput], sources: Mapping[str, Source]) -> FeaturePlan:
    """Raises InvalidError for a mistake in any feature that can be checked, whether the model uses it or not."""
    check_inputs_are_fed(file, inputs)
    lowering = Lowering(file, sources, input_widths(inputs))
    lowering.add(each.name for each in inputs)
    for name in file.by_name:
        if name not in lowering.terms and all(field.partition(".")[0] in sources for field in file.fields_read([name])):
            lowering.add([name])
    return FeaturePlan(file, lowering, inputs, sources)
