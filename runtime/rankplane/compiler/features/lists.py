"""Steps on lists and maps."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from farmhash import fingerprint64

from rankplane.columns import Array
from rankplane.compiler.features.hashing import scramble_in_place
from rankplane.engine.features.column import Column, distinct, from_arrow, positions, slices
from rankplane.engine.features.reading import digests

_WORD = re.compile(r"\w+")
# Up to this many values, comparing with each is quicker than a binary search.
_FEW = 8


@dataclass(frozen=True)
class Cut:
    length: int

    def one(self, values: list[Any]) -> list[Any]:
        return values[: self.length]

    def many(self, column: Column) -> Column:
        return slices(column.values, column.bounds()[:-1], np.minimum(column.lengths(), self.length))


@dataclass(frozen=True)
class Pad:
    """Cuts or fills a list, or a single value, to one length."""

    length: int
    pad: float

    def one(self, value: Any) -> list[Any]:
        values = value[: self.length] if type(value) is list else [value]
        return values + [self.pad] * (self.length - len(values))

    def many(self, column: Column) -> Column:
        lengths = np.minimum(column.lengths(), self.length)
        places, rows = positions(lengths), len(lengths)
        padded = np.full(rows * self.length, self.pad, np.result_type(column.values, self.pad))
        offsets = np.arange(rows + 1) * self.length
        padded[np.repeat(offsets[:-1], lengths) + places] = column.values[
            np.repeat(column.bounds()[:-1], lengths) + places
        ]
        return Column(padded, offsets)


@dataclass(frozen=True)
class Stack:
    widths: tuple[int, ...]

    def one(self, *values: Any) -> list[Any]:
        return [each for value in values for each in (value if type(value) is list else [value])]

    def many(self, *columns: Column) -> Column:
        parts = [column.values.reshape(-1, width) for column, width in zip(columns, self.widths, strict=True)]
        return Column(np.hstack(parts).ravel(), np.arange(len(parts[0]) + 1) * sum(self.widths))


@dataclass(frozen=True)
class Tokenise:
    separator: str | None
    lowercase: bool

    def _split(self, text: str) -> list[str]:
        text = text.lower() if self.lowercase else text
        if self.separator is None:
            return _WORD.findall(text)
        return [token for part in text.split(self.separator) if (token := part.strip())]

    def one(self, texts: list[str]) -> list[str]:
        return [token for text in texts for token in self._split(text)]

    def many(self, column: Column) -> Column:
        texts, which = distinct(column.values)
        tokens = from_arrow(pa.array(list(map(self._split, texts)), pa.large_list(pa.large_string())).take(which))
        return Column(tokens.values, tokens.bounds()[column.bounds()])


@dataclass(frozen=True)
class Heaviest:
    """Orders a map by falling weight and then by key, so that cutting it keeps the same entries whatever stored it."""

    def one(self, entries: dict[str, float]) -> dict[str, float]:
        return dict(sorted(entries.items(), key=lambda entry: (-entry[1], entry[0])))

    def many(self, column: Column) -> Column:
        assert column.weights is not None
        entries = pa.table({"row": column.owners(), "weight": column.weights, "key": column.values})
        order = pc.sort_indices(entries, [("row", "ascending"), ("weight", "descending"), ("key", "ascending")])
        return Column(column.values.take(order), column.offsets, weights=column.weights[order.to_numpy()])


@dataclass(frozen=True)
class Keys:
    digested: bool

    def one(self, entries: dict[str, float]) -> list[Any]:
        return list(map(fingerprint64, entries)) if self.digested else list(entries)

    def many(self, column: Column) -> Column:
        return Column(digests(column.values) if self.digested else column.values, column.offsets)


@dataclass(frozen=True)
class Weights:
    def one(self, entries: dict[str, float]) -> list[float]:
        return list(entries.values())

    def many(self, column: Column) -> Column:
        return Column(column.weights, column.offsets)


@dataclass(frozen=True)
class Lookup:
    default: float

    def one(self, keys: list[int], weights: list[float], key: int) -> float:
        return weights[keys.index(key)] if key in keys else self.default

    def many(self, keys: Column, weights: Column, key: Column) -> Column:
        owners = keys.owners()
        found = np.flatnonzero(keys.values == key.values[owners])
        result = np.full(key.rows, self.default)
        result[owners[found]] = weights.values[found]
        return Column(result)


@dataclass(frozen=True)
class SortedEntries:
    """A request's map made ready for binary search. One spare entry at the end keeps every result in range."""

    def one(self, keys: list[int], weights: list[float]) -> tuple[Array, Array]:
        ordered, by_key = zip(*sorted(zip(keys, weights, strict=True)), ((1 << 64) - 1, 0.0), strict=True)
        return np.array(ordered, np.uint64), np.array(by_key, np.float64)

    many = one


@dataclass(frozen=True)
class RequestLookup:
    """Lookup of each candidate's key in one map."""

    default: float

    def many(self, entries: tuple[Array, Array], key: Column) -> Column:
        keys, weights = entries
        at = keys.searchsorted(key.values)
        found = weights.take(at)
        found[keys.take(at) != key.values] = self.default
        return Column(found)

    one = many


def _tagged(column: Column) -> tuple[Array, Array]:
    """A number that is equal only for the same value in the same row, and that row."""
    owners = column.owners()
    return column.values ^ scramble_in_place(np.arange(column.rows, dtype=np.uint64))[owners], owners


def _distinct_by_row(tags: Array, owners: Array, rows: int) -> Array:
    order = tags.argsort()
    firsts = np.ones(len(tags), bool)
    firsts[1:] = np.diff(tags[order]) != 0
    return np.bincount(owners[order[firsts]], minlength=rows)


@dataclass(frozen=True)
class CountDistinct:
    """At least 1, since it is a divisor."""

    def one(self, values: list[int]) -> int:
        return len(set(values)) or 1

    def many(self, column: Column) -> Column:
        return Column(np.maximum(_distinct_by_row(*_tagged(column), column.rows), 1))


@dataclass(frozen=True)
class CountCommon:
    def one(self, left: list[int], right: list[int]) -> int:
        return len(set(left).intersection(right))

    def many(self, left: Column, right: Column) -> Column:
        (fewer, _), (tags, owners) = map(_tagged, sorted((left, right), key=lambda column: len(column.values)))
        common = pc.is_in(pa.array(tags), pa.array(fewer)).to_numpy(zero_copy_only=False)
        return Column(_distinct_by_row(tags[common], owners[common], left.rows))


@dataclass(frozen=True)
class SortedSet:
    def one(self, values: list[int]) -> Array:
        return np.array(sorted(set(values)), np.uint64)

    many = one


@dataclass(frozen=True)
class RequestCountCommon:
    """CountCommon of one list with each candidate's."""

    def many(self, wanted: Array, column: Column) -> Column:
        rows, ends = column.rows, column.bounds()[1:]
        if len(wanted) <= _FEW:
            counts = np.zeros(rows, np.int64)
            for value in wanted:
                # A row that is picked twice still gains only one.
                owners = ends.searchsorted((column.values == value).nonzero()[0], "right")
                counts.put(owners, counts.take(owners) + 1)
            return Column(counts)
        at = wanted[:-1].searchsorted(column.values)
        found = np.flatnonzero(wanted[at] == column.values)
        pairs = np.unique(at[found] * rows + ends.searchsorted(found, "right"))
        return Column(np.bincount(pairs % rows, minlength=rows))

    one = many


@dataclass(frozen=True)
class Share:
    """Either side may be a request's single number."""

    def one(self, part: int, whole: int) -> float:
        return float(np.float32(part / whole))

    def many(self, part: Column, whole: Column | int) -> Column:
        shares = part.values / (whole.values if isinstance(whole, Column) else whole)
        return Column(shares.astype(np.float32).astype(np.float64))
