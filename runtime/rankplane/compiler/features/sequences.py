"""Behaviour sequences: for each item in a list of ids, a feature of that item, read from the item table."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rankplane.columns import Array
from rankplane.compiler.features.program import Operands, operand
from rankplane.engine.features.column import Column, flat
from rankplane.engine.features.fields import Inputs
from rankplane.engine.features.kinds import Kind


@dataclass(frozen=True)
class FindItems:
    def one(self, keys: list[Any], inputs: Inputs) -> Array:
        kind = Kind.TEXT if keys and isinstance(keys[0], str) else Kind.INTEGER
        return self._find(keys if kind is Kind.TEXT else flat(keys, kind), inputs)

    def many(self, keys: Column, inputs: Inputs) -> Column:
        return Column(
            self._find(keys.values.to_pylist() if keys.kind is Kind.TEXT else keys.values, inputs), keys.offsets
        )

    def _find(self, keys: Any, inputs: Inputs) -> Array:
        return inputs.items.find(keys) if inputs.items and len(keys) else np.full(len(keys), -1)


@dataclass(frozen=True)
class SideFeature:
    """An unknown item gives `pad`, so that sequences over the same ids stay aligned."""

    fingerprint: str
    pad: float
    kind: Kind | None
    derivation: Operands = field(repr=False)
    location: tuple[str, int | None] = field(repr=False)

    def one(self, rows: Array, inputs: Inputs) -> list[Any]:
        values: list[Any] = self._read(rows, inputs).tolist()
        return values

    def many(self, rows: Column, inputs: Inputs) -> Column:
        return Column(self._read(rows.values, inputs), rows.offsets)

    def _read(self, rows: Array, inputs: Inputs) -> Array:
        result = np.full(len(rows), self.pad, np.int64 if self.kind is Kind.INTEGER else np.float64)
        known = rows >= 0
        if inputs.items and known.any():
            result[known] = operand(inputs.items.derived(self.derivation, rows[known]), *self.location).values
        return result
