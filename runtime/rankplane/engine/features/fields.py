"""How a field is picked from a run's inputs and given its declared type."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rankplane.columns import Array, ItemReader
from rankplane.contract.errors import RequestError
from rankplane.engine.features.column import Column, distinct, from_arrow
from rankplane.engine.features.kinds import Kind, ValueType, WrongLengthError, coerce, type_of_arrow, type_of_value

CALLER_SOURCES = ("request", "candidate")
_NOTHING: Mapping[str, Any] = {}


class Inputs(NamedTuple):
    """What one run reads."""

    values: Mapping[str, Mapping[str, Any]]
    rows: int
    items: ItemReader | None = None


@dataclass(frozen=True)
class Field:
    """A field as its declared type, or as it arrives. None stands for a missing value, or a column of them."""

    source: str
    name: str
    declared: ValueType | None

    def __str__(self) -> str:
        return f"{self.source}.{self.name}"

    def one(self, inputs: Inputs) -> Any:
        value = inputs.values.get(self.source, _NOTHING).get(self.name)
        if self.declared:
            return self._coerce(value, self.declared)
        if type(value) is list and None in value:
            return self._coerce(value, type_of_value(value))
        return value

    def many(self, inputs: Inputs) -> Column | None:
        given = inputs.values.get(self.source, _NOTHING).get(self.name)
        if given is None:
            return None
        if len(given) != inputs.rows:
            self.refuse(f"has {len(given)} values for {inputs.rows} candidates")
            return None
        column = self._column(given)
        if not (column and self.declared):
            return column
        column = self._convert(column, self.declared)
        return self._vectors(column, self.declared) if self.declared.length else column

    def refuse(self, cause: str) -> None:
        """A caller is told of its mistake. A store's bad value must not fail the request, and is taken as missing."""
        if self.source in CALLER_SOURCES:
            raise RequestError(f"{self} {cause}")

    def _coerce(self, value: Any, to: ValueType) -> Any:
        try:
            return coerce(value, to)
        except WrongLengthError as error:
            self._refuse_length(error.args[0], to)
        except ValueError:
            self.refuse(f"is {type_of_value(value)} that cannot be read as its declared type, {to}")
        return None

    def _refuse_length(self, length: int, to: ValueType) -> None:
        self.refuse(f"has {length} value{'s' * (length > 1)}, and is declared as {to}")

    def _vectors(self, column: Column, to: ValueType) -> Column:
        lengths = column.lengths()
        unfit = lengths != to.length
        if not unfit.any():
            return column
        if longest := int(lengths[unfit].max()):
            self._refuse_length(longest, to)
        return column._replace(nulls=unfit)

    def _column(self, given: Any) -> Column | None:
        if isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind in "if":
            return Column(given.astype(np.float64 if given.dtype.kind == "f" else np.int64, copy=False))
        if isinstance(given, pa.Array):
            return from_arrow(given) if type_of_arrow(given.type) else None
        values = given.tolist() if isinstance(given, np.ndarray) else given
        first = next((value for value in values if value not in (None, [])), None)
        if first is None and all(value is None for value in values):
            return None
        arrived = type_of_value([] if first is None else first)
        try:
            array = pa.array(values, arrived.arrow() if first is None or arrived.kind is Kind.MAP else None)
        except (pa.ArrowException, OverflowError, TypeError):
            return self._from_values(values, self.declared or arrived)
        return from_arrow(array) if type_of_arrow(array.type) else self._from_values(values, self.declared or arrived)

    def _from_values(self, values: Any, to: ValueType) -> Column:
        return from_arrow(pa.array([self._coerce(value, to) for value in values], to.arrow()))

    def _convert(self, column: Column, to: ValueType) -> Column:
        if to.kind is Kind.MAP and column.weights is not None:
            return column._replace(weights=_rounded(column.weights, to))
        if to.listed == (column.offsets is not None):
            if to.kind is Kind.FLOAT and column.kind in (Kind.INTEGER, Kind.FLOAT):
                return column._replace(values=_rounded(column.values, to))
            if to.kind is column.kind:
                return column
        if column.offsets is not None:
            lists = column.to_arrow().to_pylist()
            for row in np.flatnonzero(column.nulls) if column.nulls is not None else ():
                lists[row] = None
            return self._from_values(lists, to)
        different, which = distinct(column.values)
        present = np.ones(len(which), bool) if column.nulls is None else ~column.nulls
        used = np.bincount(which[present], minlength=len(different))
        coerced = [self._coerce(value, to) if count else None for value, count in zip(different, used, strict=True)]
        picks: Any = pa.array(which, mask=~present)
        return from_arrow(pa.array(coerced, to.arrow()).take(picks))


def _rounded(numbers: Array, to: ValueType) -> Array:
    numbers = numbers.astype(np.float64, copy=False)
    return numbers.astype(np.float32).astype(np.float64) if to.single else numbers


@dataclass(frozen=True)
class RunInputs:
    """Hands a step the run's Inputs."""

    def one(self, inputs: Inputs) -> Inputs:
        return inputs

    many = one
