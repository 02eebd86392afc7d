"""Steps on numbers. They work in float64 and round to float32 where the operator's definition says so."""

import bisect
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rankplane.columns import Array
from rankplane.compiler.features.terms import Elementwise
from rankplane.contract.formula import Formula
from rankplane.engine.features.column import Column


def _single(values: Any) -> Any:
    return np.asarray(values, np.float32).astype(np.float64)


class _Vectorised(Elementwise):
    """Runs the same numpy code on one value, since libm's results can differ from numpy's in the last place."""

    def value(self, value: float) -> float:
        return float(self.array(np.array([value]))[0])


@dataclass(frozen=True)
class Bucketize(Elementwise):
    boundaries: tuple[float, ...]
    """Rounded to float32 already."""

    @cached_property
    def _edges(self) -> Array:
        return np.array(self.boundaries, np.float32)

    def value(self, value: float) -> int:
        return bisect.bisect_right(self.boundaries, float(np.float32(value)))

    def array(self, values: Array) -> Array:
        return self._edges.searchsorted(values.astype(np.float32), "right")


@dataclass(frozen=True)
class LogInt(Elementwise):
    scale: float
    limit: int

    def value(self, value: float) -> int:
        return int(min(math.log1p(max(value, 0)) * self.scale, self.limit))

    def array(self, values: Array) -> Array:
        scaled = np.log1p(np.maximum(values, 0)) * self.scale
        result: Array = np.minimum(scaled, self.limit).astype(np.int64)
        # numpy's log1p may be one place off libm's, which only shows next to a whole number.
        for index in np.flatnonzero((np.abs(scaled - np.rint(scaled)) < 1e-12 * scaled) & (scaled < self.limit + 1)):
            result[index] = self.value(values[index])
        return result


@dataclass(frozen=True)
class Log(_Vectorised):
    offset: float

    def array(self, values: Array) -> Array:
        logs: Array = _single(np.log(np.maximum(values, 0) + self.offset))
        return logs


@dataclass(frozen=True)
class Normalise(Elementwise):
    centre: float
    spread: float
    low: float
    high: float

    def value(self, value: float) -> float:
        return float(np.float32(min(max((value - self.centre) / self.spread, self.low), self.high)))

    def array(self, values: Array) -> Array:
        scaled: Array = _single(np.minimum(np.maximum((values - self.centre) / self.spread, self.low), self.high))
        return scaled


@dataclass(frozen=True)
class Rate:
    prior: float
    weight: float

    def _rate(self, hits: Any, trials: Any) -> Any:
        return _single(np.divide(hits + self.prior * self.weight, trials + self.weight))

    def one(self, hits: float, trials: float) -> float:
        return float(self._rate(hits, trials))

    def many(self, hits: Column, trials: Column) -> Column:
        return Column(self._rate(hits.values, trials.values))


@dataclass(frozen=True)
class Expression:
    text: str
    formula: Formula = field(repr=False)

    def one(self, *values: float) -> float:
        return float(self.many(*(Column(np.array([value])) for value in values)).values[0])

    def many(self, *columns: Column) -> Column:
        values = {name: column.values for name, column in zip(self.formula.names, columns, strict=True)}
        return Column(self.formula(values))


@dataclass(frozen=True)
class Truncate(Elementwise):
    """The cast to an integer input. What has no integer to stand for it becomes 0."""

    def value(self, value: float) -> int:
        return int(value) if -(1 << 63) <= value < 1 << 63 else 0

    def array(self, values: Array) -> Array:
        if values.dtype == np.int64:
            return values
        return np.where((values >= -(1 << 63)) & (values < 1 << 63), values, 0).astype(np.int64)


@dataclass(frozen=True)
class Shift(Elementwise):
    offset: int

    def value(self, value: Any) -> Any:
        return value + self.offset

    def array(self, values: Array) -> Array:
        return values + self.offset


@dataclass(frozen=True)
class AnyFlag:
    def one(self, *flags: bool) -> bool:
        return any(flags)

    def many(self, *flags: Column) -> Column:
        return Column(np.logical_or.reduce([flag.values for flag in flags]))
