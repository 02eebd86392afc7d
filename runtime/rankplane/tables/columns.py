"""The shapes in which data passes between stores, features and models, none of which imports another."""

import contextvars
import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]
T = TypeVar("T")

named = tuple.__new__
"""Makes a NamedTuple of all its values. The class's own constructor is a call of Python, which a request can spare."""

_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


def quietly(function: Callable[..., T], *arguments: Any) -> T:
    """Calls it without numpy's floating-point warnings, for far less than `np.errstate` costs."""
    return _QUIET.copy().run(function, *arguments)


class Scope(enum.Enum):
    """What a value depends on, and so how often it is computed."""

    REQUEST = "request"
    ITEM = "item"
    CANDIDATE = "candidate"

    __hash__ = object.__hash__  # Enum's own is written in Python, and blocks are looked up by scope in every request.


class Ragged(NamedTuple):
    """Row i is values[offsets[i]:offsets[i + 1]]."""

    offsets: Array
    values: Array


Columns = Mapping[str, Array | Ragged]
"""Arrays have rows first."""

INTS, FLOATS, DOUBLES = "ints", "floats", "doubles"

Block = Columns
"""The model inputs of one scope: INTS, FLOATS and DOUBLES are int64, float32 and float64 [rows, k]. Others are ragged.

A part that would be empty is left out. A request's block has one row.
"""


class Slot(NamedTuple):
    """Columns start to start + width of INTS, FLOATS or DOUBLES in one scope's block."""

    scope: Scope
    part: str
    start: int
    width: int


class RaggedSlot(NamedTuple):
    """One side of a ragged part. As a model input, offsets has one entry a row: where that row starts.

    `padded` is a matrix of the lists, filled up with `pad` to the longest of those that the model gets together.
    """

    scope: Scope
    part: str
    side: Literal["offsets", "values", "padded"]
    pad: int = 0


TEXT_END = b"\xff"
"""No UTF-8 holds this byte."""


class TextSlot(NamedTuple):
    """A ragged part with `width` texts a row, as the bytes of each one's UTF-8 and then TEXT_END."""

    scope: Scope
    part: str
    width: int


@dataclass(frozen=True)
class Layout:
    """Where each model input lies in the blocks. A stack of mixed scopes is several slots, joined in order."""

    dense: Mapping[str, Sequence[Slot]]
    ragged: Mapping[str, RaggedSlot] = field(default_factory=dict)
    texts: Mapping[str, Sequence[TextSlot]] = field(default_factory=dict)

    @property
    def padded(self) -> list[RaggedSlot]:
        return [slot for slot in self.ragged.values() if slot.side == "padded"]


class Sample(NamedTuple):
    """All the model inputs of one request."""

    rows: int
    blocks: Mapping[Scope, Block]


class ModelInput(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """With the rows first, and None for a size that the model leaves open."""

    @property
    def is_text(self) -> bool:
        return self.dtype.kind == "O"


class PrecomputedColumns(Protocol):
    """Columns that depend on an item alone, so that they can be computed once and stored beside the snapshot."""

    @property
    def fingerprint(self) -> str:
        """Equal fingerprints mean equal results for equal items."""

    @property
    def fields(self) -> Sequence[str]:
        """The item columns that it reads, without the `item.` prefix."""

    def compute(self, items: pa.RecordBatch) -> Columns:
        """Safe to call from several threads, and with no rows."""


class ItemReader(Protocol):
    """The item table, as behaviour sequences see it."""

    @property
    def epoch(self) -> object:
        """Rows that are found stay good while it is held."""

    def find(self, keys: Array | Sequence[str]) -> Array:
        """A row for each key, or -1."""

    def derived(self, derivation: PrecomputedColumns, rows: Array) -> Columns:
        """The derivation's columns for rows that exist: stored ones if there are any, else computed now."""
