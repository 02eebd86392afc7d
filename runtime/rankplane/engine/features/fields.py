"""Hands a run's fields to its program, each as its declared type. The program checks and encodes them."""

import marshal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, compress
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rankplane.contract.errors import RequestError
from rankplane.engine.features.column import Column, from_arrow
from rankplane.engine.features.kinds import (
    LARGEST_EXACT,
    TAGS,
    Kind,
    ValueType,
    WrongLengthError,
    coerce,
    type_of_arrow,
    type_of_value,
)
from rankplane.kernels.program import Frame
from rankplane.stores.bad_values import BAD_VALUES
from rankplane.tables.columns import Array, quietly

Sources = Mapping[str, Mapping[str, Any]]
"""By source and field: plain values once a request, or a list or an array by row. What is absent is left out."""

Conversions = dict[Any, Any]
"""What a field's values have become in the earlier batches of a run. Values often repeat."""

CALLER_SOURCES = ("request", "candidate")
UNANSWERED = "/unanswered"
"""A field of a fetch or call that could not tell what there is: True, or a mask of candidates. Others lack it."""

_SENT_AS = {"request": "context", "candidate": "candidate_fields"}
_NOTHING: Mapping[str, Any] = {}
_KINDS: dict[type, Kind] = {int: Kind.INTEGER, float: Kind.FLOAT, str: Kind.TEXT}
_CONVERSIONS_KEPT, _TYPINGS_KEPT = 1024, 256
_BYTE = np.dtype(np.uint8)
_LOWEST, _BEYOND = -(1 << 63), 1 << 63


@dataclass(frozen=True)
class Field:
    """A field as its declared type, or as it arrives."""

    source: str
    name: str
    declared: ValueType | None = None
    strict: bool = False
    """A gap stays a gap, whatever type the field is brought to."""
    as_floats: bool = False
    """For whole decimals, which versions 1 and 2 of the processor read as floats."""
    as_text: tuple[tuple[Any, str], ...] = ()
    """Each value of a partition column that those versions read as its folder's name, and that name."""

    def __str__(self) -> str:
        return f"{self.source}.{self.name}"

    @cached_property
    def plain(self) -> frozenset[type]:
        """The types whose values `read` leaves as they are, but for a list with gaps and an integer beyond int64."""
        if self.as_floats or self.as_text:
            return frozenset()
        if self.declared:
            return frozenset([NoneType, *(each for each in _KINDS if ValueType(_KINDS[each]) == self.declared)])
        return frozenset([NoneType, bool, int, float, str, list])

    @cached_property
    def plain_columns(self) -> Mapping[Any, tuple[int, Any]]:
        """The dtypes that `read` only widens, each with its tag and its wide form."""
        to, plain = self.declared, {}
        for dtype, kind in ((np.float32, Kind.FLOAT), (np.float64, Kind.FLOAT), (np.int64, Kind.INTEGER)):
            if not to or (to.kind is kind and not (to.listed or to.length or (to.single and dtype is np.float64))):
                plain[np.dtype(dtype)] = int(TAGS[kind]), np.dtype(np.float64 if kind is Kind.FLOAT else np.int64)
        return plain if self.plain or to else {}

    def read(self, fields: Mapping[str, Any], rows: int | None, seen: Conversions | None = None) -> Any:
        """For FIELD: None if it is missing, the request's value without `rows`, and else a list or a Column."""
        if (given := fields.get(self.name)) is None or rows is None:
            return self._value(given)
        if len(given) != rows:
            return self.refuse(f"has {len(given)} values for {rows} candidates")
        if isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind in "if":
            if self.strict and self.declared and self.declared.kind is Kind.INTEGER and given.dtype == np.float32:
                self._refuse_rounded(given)
            return self._typed(Column(np.ascontiguousarray(given, np.float64 if given.dtype.kind == "f" else np.int64)))
        if isinstance(given, pa.Array):
            if self.as_floats:
                given = given.cast(ValueType(Kind.FLOAT, pa.types.is_nested(given.type)).arrow(), safe=False)
            if self.as_text:
                given = pa.array(map(dict(self.as_text).get, given.to_pylist()), pa.large_string())
            return self._typed(from_arrow(given)) if type_of_arrow(given.type) else None
        values = given.tolist() if isinstance(given, np.ndarray) else given if type(given) is list else list(given)
        if not rows or (values[0] is None and values.count(None) == rows):
            return None
        # Before version 3 a column's gaps took the type of its other values, if those had one.
        if not self.strict and (shared := _shared_type([value for value in values if value is not None])):
            with suppress(pa.ArrowException, OverflowError, UnicodeError):
                return self._typed(from_arrow(pa.array(values, shared.arrow())))
        return self._values(values, {} if seen is None else seen)

    def refuse(self, cause: str, count: int = 1) -> None:
        """A caller is told of its mistake. A store's bad value must not fail the request, and is taken as missing."""
        if self.source in CALLER_SOURCES:
            raise RequestError(f"{self} {cause}")
        BAD_VALUES.add(self.source, f"{self} {cause}", count)

    def _values(self, values: list[Any], seen: Conversions) -> list[Any]:
        types = set(map(type, values))
        if types <= self.plain - {int, list}:
            return values
        if types <= {str, NoneType} or types <= {int, NoneType}:
            if len(seen) > _CONVERSIONS_KEPT:
                seen.clear()
            seen |= {value: self._value(value) for value in set(values).difference(seen)}
            return list(map(seen.__getitem__, values))
        return list(map(self._value, values))

    def _value(self, value: Any) -> Any:
        if self.as_floats:
            value = coerce(value, ValueType(Kind.FLOAT, listed=type(value) is list))
        if self.as_text:
            value = dict(self.as_text).get(value)
        if self.declared:
            # A caller's NaN says that it has no value, which is not to forget the field.
            return value if self.strict and value != value else self._coerce(value, self.declared)
        if type(value) is list and None in value:
            is_all_gaps = self.strict and value.count(None) == len(value)
            return value if is_all_gaps else self._coerce(value, type_of_value(value))
        if type(value) is dict and str in map(type, value.values()):
            with suppress(TypeError, ValueError, OverflowError):
                return {key: float(weight) for key, weight in value.items() if weight is not None}
        if type(value) is int and self.strict and not _LOWEST <= value < 1 << 64:
            return self.refuse("is an integer beyond 64 bits")
        return value

    def _coerce(self, value: Any, to: ValueType) -> Any:
        try:
            return coerce(value, to, self.strict)
        except WrongLengthError as error:
            self._refuse_length(error.args[0], to)
        except ValueError:
            self.refuse(f"is {type_of_value(value)} that cannot be read as its declared type, {to}")
        return None

    def _refuse_rounded(self, singles: Array) -> None:
        if (np.abs(singles) > LARGEST_EXACT[4]).any():
            self.refuse(
                f"is declared as integers, and `numbers` rounds those above {LARGEST_EXACT[4]:,}. Use `doubles`"
            )

    def _refuse_length(self, length: int, to: ValueType) -> None:
        self.refuse(f"has {length} value{'s' * (length > 1)}, and is declared as {to}")

    def _typed(self, column: Column) -> Column | list[Any]:
        """Numbers become floats all at once. Any other conversion is made a value at a time."""
        if not self.strict and column.gaps is not None:
            column = column._replace(gaps=None)
        if not (to := self.declared):
            return column
        if column.weights is not None:
            if to.kind is Kind.MAP:
                return column._replace(weights=_rounded(column.weights, to))
            self.refuse(f"is a map that cannot be read as its declared type, {to}")
            return [None] * column.rows
        is_number = to.kind is Kind.FLOAT and column.kind is Kind.INTEGER
        if to.listed != (column.offsets is not None) or not (is_number or to.kind is column.kind):
            return self._values(column.to_list(), {})
        if to.kind is Kind.FLOAT:
            floats = _rounded(column.values, to)
            column = column._replace(
                values=floats if column.gaps is None else np.where(column.gaps, np.nan, floats), gaps=None
            )
        if to.length and (unfit := column.lengths() != to.length).any():
            if longest := int(column.lengths()[unfit].max()):
                self._refuse_length(longest, to)
            return column._replace(nulls=unfit)
        return column


def _shared_type(values: list[Any]) -> ValueType | None:
    """Arrow is never left to infer a type: one row's would decide another's, and some mixtures abort the process."""
    types = set(map(type, values))
    if listed := types == {list}:
        types = set(map(type, chain.from_iterable(values))) - {NoneType} or {str}
    kind = _KINDS.get(types.pop()) if len(types) == 1 else None
    return ValueType(kind, listed) if kind else None


def _rounded(numbers: Array, to: ValueType) -> Array:
    numbers = numbers.astype(np.float64, copy=False)
    return numbers.astype(np.float32).astype(np.float64) if to.single else numbers


@dataclass(frozen=True)
class ScoreField(Field):
    """A number in a scene's formula. The caller's is required. One that a store lacks, or holds as other text, is 0."""

    plain = frozenset([int, float])

    def read(self, fields: Mapping[str, Any], rows: int | None, seen: Conversions | None = None) -> Any:
        value = fields.get(self.name)
        if self.source in _SENT_AS and not isinstance(value, np.ndarray | int | float):
            Required(self.source, self.name).read(fields, rows)
            raise RequestError(f"{_SENT_AS[self.source]}[{self.name!r}] is not a number, as a scene's formula needs")
        if rows is None:
            return _number(value)
        return list(map(_number, value)) if isinstance(value, list) else super().read(fields, rows)


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


@dataclass(frozen=True)
class Required(Field):
    """Gives nothing, but refuses a request that lacks the field."""

    plain = frozenset()

    def read(self, fields: Mapping[str, Any], rows: int | None, seen: Conversions | None = None) -> None:
        if fields.get(self.name) is None:
            raise RequestError(
                f"{_SENT_AS[self.source]}[{self.name!r}] is missing, and a scene's formula reads it. "
                "Send it, or allow for its absence with coalesce."
            )


@dataclass(frozen=True)
class MayHaveList(Field):
    """0 where a store answered and has no list, which is then an empty one and not an unknown one. Otherwise 1."""

    plain = frozenset()

    def read(self, fields: Mapping[str, Any], rows: int | None, seen: Conversions | None = None) -> Any:
        stored = fields.get(self.name)
        if rows is None:
            return stored is not None or UNANSWERED in fields
        is_there = [each is not None for each in stored] if isinstance(stored, list) else False
        return (np.zeros(rows, bool) | is_there | fields.get(UNANSWERED, False)).tolist()


class _Doubts(NamedTuple):
    """For values of some types: the places that `read` must see, and masks of the integers and the lists."""

    places: list[int]
    integers: list[bool]
    lists: list[bool]


class FieldReader:
    """The call-out that fills in some fields, all in one array of bytes."""

    def __init__(self, sources: Callable[..., Sources], is_once: bool) -> None:
        """`sources` takes the context, the results and the call-out's arguments. The last has a value for each row."""
        self._sources, self._is_once = sources, is_once
        self._fields: list[Field] = []
        self._names: list[tuple[str, str]] = []
        self._doubts = lru_cache(_TYPINGS_KEPT)(partial(_doubts, self._fields))

    def add(self, field: Field) -> int:
        """Returns its place."""
        self._fields.append(field)
        self._names.append((field.source, field.name))
        return len(self._fields) - 1

    def __call__(self, frame: Frame, *arguments: Any) -> tuple[Array]:
        sources = self._sources(frame.context, frame.results, *arguments)
        values: list[Any] = []
        for source, name in self._names:
            values.append(sources[source].get(name) if source in sources else None)
        places: Sequence[int] = range(len(values))
        if self._is_once:  # A step of Python for each field would cost more than all that the program does with it.
            doubtful, integers, lists = self._doubts(*map(type, values))
            fits = max(map(int.bit_length, compress(values, integers)), default=0) < 64
            places = doubtful if fits and None not in chain.from_iterable(compress(values, lists)) else places
        if places:
            quietly(self._read, frame, sources, None if self._is_once else len(arguments[-1]), values, places)
        return (np.frombuffer(marshal.dumps(values, 2), _BYTE),)

    def _read(self, frame: Frame, sources: Sources, rows: int | None, values: list[Any], places: Sequence[int]) -> None:
        for place in places:
            field, value = self._fields[place], values[place]
            if type(value) is np.ndarray and value.shape == (rows,) and value.dtype in field.plain_columns:
                tag, wide = field.plain_columns[value.dtype]
                values[place] = tag, np.ascontiguousarray(value, wide), None, None, None, None, None
                continue
            try:
                value = field.read(sources.get(field.source, _NOTHING), rows, frame.memos.setdefault(id(field), {}))
            except RequestError as error:  # The program raises it if it comes to need the field.
                value = (str(error),)
            values[place] = value.packed() if type(value) is Column else value


def _doubts(fields: Sequence[Field], *types: type) -> _Doubts:
    places = [place for place, field in enumerate(fields) if types[place] not in field.plain]
    return _Doubts(places, [each is int for each in types], [each is list for each in types])


def packed(values: list[Any]) -> Array:
    return np.frombuffer(marshal.dumps(values, 2), np.uint8)


def repacked(_: Frame, fields: Array) -> tuple[Array]:
    """For UNPACK's fault. An integer beyond int64 is spelt out in each form, and broken Unicode becomes bytes."""

    def mended(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(mended, value))
        if isinstance(value, dict):
            return {
                mended(key if isinstance(key, str) else str(key)): mended(
                    float(each) if type(each) is int and abs(each) < 1 << 1023 else each
                )
                for key, each in value.items()
            }
        if isinstance(value, int) and not _LOWEST <= value < _BEYOND:
            return str(value), (value - _LOWEST) % (1 << 64) + _LOWEST, float(value) if abs(value) < 1 << 1023 else b""
        return b"" if isinstance(value, str) and value.encode(errors="replace").decode() != value else value

    return (packed(mended(marshal.loads(fields.data))),)
