"""One bundle bound to one snapshot: its feature plan, its model and the item columns that they share."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import pyarrow as pa

from rankplane.columns import Array, Columns, Derivation, Sample, Scope
from rankplane.compiler.features.plan import CandidateValues, FeaturePlan, RequestFeatures, RequestValues
from rankplane.contract.base import digest
from rankplane.engine.models.local import LocalModel, RequestState
from rankplane.stores.items import Derived, ItemTable


class ItemPart:
    """The model's item part as a Derivation, so that it is stored and kept current like any item feature."""

    def __init__(self, features: Derivation, model: LocalModel) -> None:
        self._features, self._model = features, model
        self.fingerprint = digest([features.fingerprint, model.item_fingerprint])
        self.fields: Sequence[str] = features.fields

    def compute(self, items: pa.RecordBatch) -> Columns:
        return self._model.run_items(self._features.compute(items))


def item_part(plan: FeaturePlan, model: LocalModel | None) -> ItemPart | None:
    return ItemPart(plan.item_block, model) if model and model.item_bytes and plan.item_block else None


class Started(NamedTuple):
    """What a scorer has worked out from the request alone."""

    features: RequestFeatures
    state: RequestState | None


class Scorer:
    """Safe on several threads. Without a model it only makes the inputs of a remote one.

    `stored` holds the fingerprints of the derivations that were precomputed. The rest are computed on the fly.
    """

    def __init__(self, plan: FeaturePlan, model: LocalModel | None, items: ItemTable, stored: Collection[str]) -> None:
        self.plan, self.model, self._items = plan, model, items
        self.seconds_a_row = 0.0
        """The recent cost, which decides how requests are cut into shards and slices."""
        part = item_part(plan, model)
        self._item_part = items.attach(part) if part and part.fingerprint in stored else None
        needs_block = not model or model.needs_item_block or (part is not None and self._item_part is None)
        self._item_block = self._attach(plan.item_block) if needs_block else None
        self._operands = self._attach(plan.item_operands)
        self._coverage = self._attach(plan.item_coverage)
        # Behaviour sequences find these by fingerprint, for as long as someone holds them.
        self._sequences = [items.attach(derivation) for derivation in plan.sequence_derivations]

    def start(self, values: RequestValues) -> Started:
        features = self.plan.run_request(values, self._items)
        return Started(features, self.model.run_request(features.block) if self.model else None)

    def score(self, started: Started, rows: Array, values: CandidateValues) -> list[Array]:
        assert self.model and started.state
        candidates = self.plan.run_candidates(started.features, _take(self._operands, rows), values, len(rows))
        block = _take(self._item_block, rows)
        outputs = self._item_part.take(rows) if self._item_part else self.model.run_items(block)
        return self.model.run_candidates(started.state, outputs, block, candidates, len(rows))

    def embedding(self, values: RequestValues) -> Array:
        assert self.model
        return self.model.embedding(self.plan.run_request(values, self._items).block)

    def inputs(self, features: RequestFeatures, rows: Array, values: CandidateValues) -> Sample:
        """Everything that the exported model would be fed."""
        blocks = {
            Scope.REQUEST: features.block,
            Scope.ITEM: self._items.derived(self.plan.item_block, rows) if self.plan.item_block else {},
            Scope.CANDIDATE: self.plan.run_candidates(features, _take(self._operands, rows), values, len(rows)),
        }
        return Sample(len(rows), blocks)

    def missing(self, features: RequestFeatures, rows: Array, values: CandidateValues) -> Array:
        return self.plan.coverage(features, _take(self._coverage, rows), values, len(rows))

    def _attach(self, derivation: Derivation | None) -> Derived | None:
        return self._items.attach(derivation) if derivation else None


def _take(derived: Derived | None, rows: Array) -> Columns:
    return derived.take(rows) if derived else {}
