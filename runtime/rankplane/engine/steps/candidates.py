"""What a request itself gives: its fields, and the candidates to score with their rows in the item table."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rankplane.contract.errors import RequestError
from rankplane.contract.events import EVENTS
from rankplane.contract.limits import MAX_CANDIDATES
from rankplane.contract.ranker_pb2 import RankRequest, Value
from rankplane.engine.context import Level, RequestContext
from rankplane.engine.features.fields import UNANSWERED
from rankplane.engine.request import request_values
from rankplane.engine.schedule import Results
from rankplane.kernels.program import Frame
from rankplane.stores.index import text_codes
from rankplane.stores.items import ItemTable
from rankplane.stores.overlay import Epoch
from rankplane.tables.columns import Array, Columns, PrecomputedColumns, named

CANDIDATES = "candidate"
SEQUENCE_ITEMS = "/items"
"""Among the results of a scene with behaviour sequences, their PinnedItems."""

_EVERY_POSITION = np.arange(MAX_CANDIDATES)
_SINGLE, _DOUBLE = np.dtype("<f4"), np.dtype("<f8")


class Candidates(NamedTuple):
    rows: Array
    positions: Array | None
    """Where they stand in the request. None when they are all of its candidates."""
    truncated: bool
    epoch: Epoch
    """Keeps updates from reusing the rows."""


class FindCandidates:
    """A scene that reads no item field may score any id. Then nothing is looked up, and row 0 serves for all."""

    def __init__(self, items: ItemTable, looks_up: bool, truncate_to: int | None, truncates_from: Level) -> None:
        self._items, self.looks_up, self._has_text_keys = items, looks_up, items.table.has_text_keys
        self._truncate_to, self._truncates_from = truncate_to, truncates_from

    def read_keys(self, frame: Frame) -> tuple[Epoch, Array, Any, Array]:
        """The call-out before the look-up. It gives the candidates' positions, their keys, and those as integers."""
        context, limit = frame.context, self._truncate_to
        keys, positions = self._keys(context.request, context.candidates), _EVERY_POSITION[: context.candidates]
        if limit and context.level >= self._truncates_from and context.candidates > limit:
            keys = pick(keys, positions := _best(context.request, limit))
        return self._items.epoch, positions, keys, text_codes(keys) if type(keys) is list else keys

    def publish(self, frame: Frame, epoch: Epoch, asked: Array, rows: Array, positions: Array) -> None:
        count = frame.context.candidates
        found = rows.copy(), positions.copy() if len(rows) < count else None, len(asked) < count, epoch
        frame.results[CANDIDATES] = named(Candidates, found)

    def find(self, context: RequestContext, positions: Array | None) -> Candidates:
        """For an order that reaches beyond what the program looked up: those at the rising positions, or all."""
        epoch, keys = self._items.epoch, pick(self._keys(context.request, context.candidates), positions)
        rows, truncated = self._items.find(keys) if self.looks_up else keys, positions is not None
        if len(rows) and rows[rows.argmin()] < 0:
            known = np.flatnonzero(rows >= 0)
            rows, positions = rows[known], known if positions is None else positions[known]
        return Candidates(rows, positions, truncated, epoch)

    def _keys(self, request: RankRequest, count: int) -> Any:
        if not self.looks_up:
            return np.zeros(count, np.int64)
        if not self._has_text_keys:
            if request.item_keys:
                raise RequestError("item_keys is set, but the item table's keys are integers. Use item_ids.")
            return np.asarray(request.item_ids, np.int64)
        if request.item_ids:
            raise RequestError("item_ids is set, but the item table's keys are text. Use item_keys.")
        return request.item_keys[:]


class PinnedItems:
    """The item table for one request's behaviour sequences. The dump finds the same versions of their items again."""

    def __init__(self, items: ItemTable) -> None:
        self._items, self.epoch = items, items.epoch
        self._found: dict[tuple[Any, ...], Array] = {}

    def find(self, keys: Array | Sequence[str]) -> Array:
        if (asked := tuple(keys)) not in self._found:
            self._found[asked] = self._items.find(keys)
        return self._found[asked]

    def derived(self, derivation: PrecomputedColumns, rows: Array) -> Columns:
        return self._items.derived(derivation, rows)


def pin_items(items: ItemTable, frame: Frame) -> tuple[PinnedItems]:
    pinned = frame.results[SEQUENCE_ITEMS] = PinnedItems(items)
    return (pinned,)


class SourceReader(NamedTuple):
    """Picks some fields from the request and the results so far."""

    once: Mapping[str, Sequence[str]]
    by_row: Mapping[str, Sequence[str]] = {}
    """Both have names by source."""
    ran_on: Mapping[str, str] = {}
    """The name of each node's candidates."""
    on: str = CANDIDATES
    """That of the reader's own."""

    def values(self, context: RequestContext, results: Results) -> dict[str, Mapping[str, Any]]:
        """Those of the request's scope, by source."""
        values: dict[str, Mapping[str, Any]] = {}
        for source, names in self.once.items():
            is_sent = source == "request"
            values[source] = (
                request_values(context.request, names, context.unix_time) if is_sent else results[source].fields
            )
        return values

    def columns(
        self, context: RequestContext, results: Results, positions: Array | None
    ) -> dict[str, Mapping[str, Any]]:
        """Lists, numpy arrays or arrow arrays, with a value for each of the rising positions."""
        columns: dict[str, Mapping[str, Any]] = {}
        for source, names in self.by_row.items():
            if source in self.ran_on:
                fields, known = results[source].fields, results[self.ran_on[source]].positions
                names = (*names, UNANSWERED)
            else:
                fields, known = results[EVENTS].columns if source == EVENTS else _sent_columns(context, names), None
            is_all = positions is None or len(positions) == (context.candidates if known is None else len(known))
            places = None if positions is None or is_all else places_in(known, positions)
            if places is not None and len(places) and places[-1] - places[0] + 1 == len(places):  # as in a slice
                span = slice(int(places[0]), int(places[-1]) + 1)
                columns[source] = {name: fields[name][span] for name in names if name in fields}
            else:
                columns[source] = {name: pick(fields[name], places) for name in names if name in fields}
        return columns


def _sent_columns(context: RequestContext, names: Sequence[str]) -> Mapping[str, Any]:
    sent, converted = context.request.candidate_fields, context.sent_columns
    for name in names:
        if name not in converted and name in sent:
            converted[name] = column_of(sent[name])
    return converted


def positions_of(positions: Array | None, count: int) -> Array:
    return np.arange(count) if positions is None else positions


def places_in(positions: Array | None, some: Array) -> Array:
    """Where some of the rising positions stand among them."""
    return some if positions is None else positions.searchsorted(some)


def overlap(positions: Array | None, others: Array) -> tuple[Array, Array]:
    """Which of the others are among the rising positions, and where those stand."""
    among = np.ones(len(others), bool) if positions is None else np.isin(others, positions)
    return among, places_in(positions, others[among])


def column_of(value: Value) -> Array | Sequence[Any]:
    kind = value.WhichOneof("kind")
    if kind == "texts":
        return value.texts.values[:]
    if kind == "integers":
        return np.asarray(value.integers.values, np.int64)
    # Packed floats are an array's own bytes, after a tag and their length. Protobuf takes five times as long for one.
    floats, dtype = (value.doubles, _DOUBLE) if kind == "doubles" else (value.numbers, _SINGLE)
    size = (count := len(floats.values)) * dtype.itemsize
    return np.frombuffer(floats.SerializeToString(), dtype, count, size and 1 + (size.bit_length() + 6) // 7)


def pick(column: Any, positions: Array | None) -> Any:
    """From a list, a numpy array or an arrow array, and of the same type."""
    if positions is None:
        return column
    if isinstance(column, np.ndarray | pa.Array):
        return column.take(positions)
    return list(map(column.__getitem__, positions.tolist()))


def as_list(column: Any) -> list[Any]:
    """From a list, a numpy array or an arrow array."""
    return column if isinstance(column, list) else list(column.tolist())


def _best(request: RankRequest, count: int) -> Array:
    """Ties go to the earlier candidate, and NaN comes last."""
    if not request.prerank_scores:
        return np.arange(count)
    return np.sort(np.argsort(-np.asarray(request.prerank_scores, np.float32), kind="stable")[:count])
