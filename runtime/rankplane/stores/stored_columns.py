"""Precomputed columns as requests read them: the snapshot's rows, and after those the overlay's slots."""

import math
from functools import cached_property

import numpy as np

from rankplane.kernels.assembler import Assembler, Value
from rankplane.kernels.program import Program
from rankplane.tables.columns import Array, Columns, Ragged

_GROWTH, _MOST_ROOM_BYTES = 5, 512 << 20


class StoredColumns:
    """Any thread may take rows while one writes slots that nobody reads. Memory is taken as slots are first written."""

    def __init__(self, precomputed: Columns) -> None:
        self._stored = precomputed
        self._updated = {
            name: _Lists(each) if isinstance(each, Ragged) else _Rows(each) for name, each in precomputed.items()
        }
        self._slots = 0

    @property
    def bytes(self) -> int:
        """Of the overlay's slots."""
        return sum(each.bytes for each in self._updated.values())

    def emit(self, code: Assembler, rows: Value) -> dict[str, Value]:
        """Instructions that gather each column's rows."""
        gathered = {}
        for name, stored in self._stored.items():
            arrays = self._updated[name].arrays
            gathered[name] = code.gather(
                code.constant(stored), rows, *(code.live(arrays, at) for at in range(len(arrays)))
            )
        return gathered

    def take(self, rows: Array) -> dict[str, Array | Ragged]:
        return dict(zip(self._stored, self._taking.evaluate(np.ascontiguousarray(rows, np.int64)), strict=True))

    def write(self, slots: Array, columns: Columns) -> list[Array]:
        """Returns the arrays that were outgrown. Requests in progress may still be reading them."""
        self._slots, outgrown = max(self._slots, int(slots.max()) + 1), []
        for name, column in columns.items():
            updated = self._updated[name]
            before = updated.arrays.copy()
            updated.write(slots, column, self._slots)  # type: ignore[arg-type]
            outgrown += [old for old, new in zip(before, updated.arrays, strict=True) if old is not new]
        return outgrown

    @cached_property
    def _taking(self) -> Program:
        code = Assembler()
        return code.returns(list(self.emit(code, code.input("int64")).values()))


class _Rows:
    def __init__(self, stored: Array) -> None:
        self.arrays, self.bytes = [stored[:0]], 0

    def write(self, slots: Array, column: Array, count: int) -> None:
        self.arrays[0] = matrix = _grown(self.arrays[0], count)
        matrix[slots], self.bytes = column, matrix[:count].nbytes


class _Lists:
    """An updated list is a span of one pool. A slot keeps its room there, and gets more when a list outgrows it."""

    def __init__(self, stored: Ragged) -> None:
        self.arrays = [stored.values[:0], np.zeros((0, 2), np.int64)]
        """The pool and the spans."""
        self._room, self._used, self.bytes = np.zeros(0, np.int64), 0, 0

    def write(self, slots: Array, column: Ragged, count: int) -> None:
        spans, self._room = _grown(self.arrays[1], count), _grown(self._room, count)
        lengths, first, last = np.diff(column.offsets), column.offsets[0], column.offsets[-1]
        is_outgrown = lengths > self._room[slots]
        moved, rooms = slots[is_outgrown], 2 * lengths[is_outgrown]
        spans[moved, 0], self._room[moved] = self._used + rooms.cumsum() - rooms, rooms
        self._used += int(rooms.sum())
        pool, starts = _grown(self.arrays[0], self._used + 1), spans[slots, 0]
        pool[np.repeat(starts - column.offsets[:-1], lengths) + np.arange(first, last)] = column.values[first:last]
        spans[slots, 1] = starts + lengths
        self.arrays[0], self.arrays[1] = pool, spans
        self.bytes = pool[: self._used].nbytes + spans[:count].nbytes + self._room[:count].nbytes


def _grown(array: Array, rows: int) -> Array:
    """A reader may go on with the old array, which holds every slot that it can have found.

    Room takes no memory until it is written, and copying into fresh pages is dear, so it grows in few large steps.
    """
    if len(array) >= rows:
        return array
    row_bytes = array.itemsize * math.prod(array.shape[1:])
    room = min(_GROWTH * rows, max(rows // 2, _MOST_ROOM_BYTES // max(row_bytes, 1)))
    grown = np.zeros((rows + room, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown
