"""Compiles a feature file for one model. It validates and explains, so that the engine can trust the result."""

import random
import time
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any, Self

import pyarrow as pa

from rankplane.compiler.features.binding import Source
from rankplane.compiler.features.blocks import Arrangement, check_inputs_are_fed, input_widths
from rankplane.compiler.features.coverage import compile_coverage
from rankplane.compiler.features.emitter import Computation, IdCheck, ItemColumns, Take
from rankplane.compiler.features.encoders import InputEncoder
from rankplane.compiler.features.examples import blank, example, example_types
from rankplane.compiler.features.file import FeatureFile
from rankplane.compiler.features.ids import id_checks
from rankplane.compiler.features.ir import IrNode, fields_of, in_order
from rankplane.compiler.features.lowering import Lowering
from rankplane.compiler.features.passed_text import features_of_text
from rankplane.contract.formula import TIME_IN_CONTEXT
from rankplane.engine.features.fields import Field, Sources
from rankplane.engine.features.text import SideFeature
from rankplane.engine.models.signature import Signature
from rankplane.tables.columns import Array, ItemReader, Layout, ModelInput, Sample, Scope

__all__ = ["FeaturePlan", "Source", "compile_plan"]

# Further rows repeat these, since requests wait while a warm-up makes its values up.
_DISTINCT_EXAMPLES = 128


class FeaturePlan:
    """A model's features: what to compute once, for each item and for each candidate, and how to describe it."""

    def __init__(
        self, file: FeatureFile, lowering: Lowering, inputs: Sequence[ModelInput], sources: Mapping[str, Source]
    ) -> None:
        self._arrangement = Arrangement(file, lowering, inputs)
        self.layout: Layout = self._arrangement.layout
        self.coverage = compile_coverage(file, lowering, inputs)
        self.checked: list[str] = []
        """The feature of each check of ids."""
        nodes = self._arrange([])
        sides = [node.step for node in in_order(nodes) if isinstance(node.step, SideFeature)]
        self.sequence_derivations = list({side.fingerprint: side.derivation for side in sides}.values())
        self._example_types = example_types(nodes)
        self._scopes = {node.step: node.scope for node in in_order(nodes) if isinstance(node.step, Field)}

        self.fields: dict[str, list[str]] = {}
        """By source, the fields that are read."""
        for field in sorted(fields_of(nodes), key=str):
            self.fields.setdefault(field.source, []).append(field.name)
        uses = (node.step for node in in_order(nodes) if isinstance(node.step, InputEncoder))
        self._required = {use.origin for use in uses if use.is_required and use.origin}
        self.field_types: dict[str, pa.DataType | None] = {
            f"{source}.{name}": schema.field(name).type if (schema := sources[source].schema) else None
            for source, names in self.fields.items()
            for name in names
        }
        """Each field that is read, and its type in its source if that is known."""

    def guard_ids(self, file: FeatureFile, signature: Signature) -> Self:
        """For serving. Call it once, before the plan is shared."""
        checks = id_checks(file, self._arrangement, signature)
        self.checked = [check.feature for _, check in checks]
        self._arrange(checks)
        return self

    def _arrange(self, checks: Sequence[tuple[Scope, IdCheck]]) -> list[IrNode]:
        request, item, candidate = (
            self._arrangement.of_scope(scope)._replace(checks=[check for own, check in checks if own is scope])
            for scope in Scope
        )
        self.request, self.candidates = Computation(request), Computation(candidate)
        self.item_block = ItemColumns(item) if item.nodes else None
        return [*request.nodes, *item.nodes, *candidate.nodes]

    def inputs(self, once: Sources, by_row: Sources, rows: Array, items: ItemReader) -> Sample:
        """Everything that the exported model would be fed, for these rows of the item table."""
        return self._blocks(once, by_row, len(rows), lambda columns: items.derived(columns, rows), items)

    def _blocks(self, once: Sources, by_row: Sources, rows: int, take: Take, items: ItemReader | None) -> Sample:
        blocks = {
            Scope.REQUEST: self.request.run(once, {}, 1, take, items),
            Scope.ITEM: take(self.item_block) if self.item_block else {},
            Scope.CANDIDATE: self.candidates.run(once, by_row, rows, take, items),
        }
        return Sample(rows, blocks)

    def named(self, sample: Sample) -> dict[str, "pa.Array[Any]"]:
        """The model's inputs with a value for each candidate. A stack is given by its parts, as `<stack>/<input>`."""
        return self._arrangement.named(sample)

    def example_values(self, rows: int, seed: int = 0, with_items: bool = True) -> dict[str, dict[str, Any]]:
        """Made-up fields by source: a value for a source of request scope, and a list of `rows` for any other."""
        rng = random.Random(seed)
        values: dict[str, dict[str, Any]] = {}
        for field, type_ in self._example_types.items():
            if self._scopes[field] is Scope.REQUEST:
                values.setdefault(field.source, {})[field.name] = example(type_, rng)
            elif with_items or field.source != "item":
                column = [example(type_, rng) for _ in range(min(rows, _DISTINCT_EXAMPLES))]
                values.setdefault(field.source, {})[field.name] = list(islice(cycle(column), rows))
        if TIME_IN_CONTEXT in values.get("request", ()):
            # At a made-up time, real items would have a negative age.
            values["request"][TIME_IN_CONTEXT] = int(time.time())
        return values

    def blank_values(self, rows: int) -> dict[str, dict[str, Any]]:
        """The least that a caller may send, shaped as `example_values`: its required fields, empty or 0."""
        values: dict[str, dict[str, Any]] = {source: {} for source in self.fields}
        for field in self._required:
            value = blank(self._example_types[field])
            values[field.source][field.name] = value if self._scopes[field] is Scope.REQUEST else [value] * rows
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
        return self._blocks(values, values, rows, lambda derivation: derivation.compute(items), catalogue)


def compile_plan(file: FeatureFile, inputs: Sequence[ModelInput], sources: Mapping[str, Source]) -> FeaturePlan:
    """Raises InvalidError for a mistake in any feature that can be checked, whether the model uses it or not."""
    check_inputs_are_fed(file, inputs)
    lowering = Lowering(file, sources, input_widths(inputs), texts=features_of_text(file, inputs))
    lowering.add(each.name for each in inputs)
    used = {feature.name for feature in file.needed(each.name for each in inputs)}
    for name in file.by_name:
        if name not in used and all(field.partition(".")[0] in sources for field in file.fields_read([name])):
            lowering.add([name])
    return FeaturePlan(file, lowering, inputs, sources)
