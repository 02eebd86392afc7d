"""Finds items' rows and copies their stored columns. Every pass asks for memory well before the next one reads it."""

from typing import Any

import numpy as np

from rankplane.kernels.codes import INDEX_MIX, INDEX_REMIX
from rankplane.kernels.source.native import (
    argument,
    array_count,
    compiled,
    copy_bytes,
    prefetch,
    require,
    row_bytes,
    row_count,
)

_MIX, _REMIX = np.uint64(INDEX_MIX), np.uint64(INDEX_REMIX)
_LINE_BYTES = 64
_LINES_AHEAD = 32


@compiled
def _mixed(code: int) -> Any:
    mixed = np.uint64(code) * _MIX
    return (mixed ^ (mixed >> np.uint64(32))) * _REMIX


@compiled
def find_rows(call: int, bits: int) -> int:
    """(keys, multipliers, slots, codes, rows). An unknown key's row is -1. `bits` is the size of the index."""
    keys, multipliers, slots = argument(call, 0, np.int64), argument(call, 1, np.uint64), argument(call, 2, np.int32)
    codes, rows = argument(call, 3, np.int64), argument(call, 4, np.int64)
    require(len(rows) == len(keys) and 0 < bits < 32 and len(multipliers) == 1 << bits and len(slots) == 2 << bits)
    for i in range(len(keys)):
        rows[i] = _mixed(keys[i]) >> np.uint64(64 - bits)
        prefetch(multipliers, rows[i])
    for i in range(len(keys)):
        multiplier = multipliers[rows[i]]
        rows[i] = ((_mixed(keys[i]) + multiplier) * multiplier) >> np.uint64(63 - bits)
        prefetch(slots, rows[i])
    for i in range(len(keys)):
        rows[i] = slots[rows[i]]
        prefetch(codes, rows[i])
    for i in range(len(keys)):
        if not 0 <= rows[i] < len(codes) or codes[rows[i]] != keys[i]:
            rows[i] = -1
    return 0


@compiled
def take_rows(call: int, _: int) -> int:
    """(rows, and for each column: stored, updated, taken). Rows past the stored ones are rows of `updated`."""
    rows = argument(call, 0, np.int64)
    for first in range(1, array_count(call), 3):
        stored, updated = argument(call, first, np.uint8), argument(call, first + 1, np.uint8)
        taken, size, count = argument(call, first + 2, np.uint8), row_bytes(call, first), row_count(call, first)
        require(len(taken) == len(rows) * size)
        ahead = 1 + _LINES_AHEAD * _LINE_BYTES // max(size, _LINE_BYTES)
        for i in range(-ahead, len(rows)):
            if i + ahead < len(rows):
                row = rows[i + ahead]
                source, start = (stored, row * size) if row < count else (updated, (row - count) * size)
                for line in range(0, size + _LINE_BYTES - 1, _LINE_BYTES):
                    prefetch(source, start + min(line, size - 1))
            if i >= 0:
                require(0 <= rows[i] < count + row_count(call, first + 1))
                source, start = (stored, rows[i] * size) if rows[i] < count else (updated, (rows[i] - count) * size)
                require(start >= 0 and start + size <= len(source))
                copy_bytes(taken, i * size, source, start, size)
    return 0


@compiled
def _list_of(row: int, offsets: Any, spans: Any) -> tuple[int, int]:
    slot = row - (len(offsets) - 1)
    require(row >= 0 and slot < len(spans) // 2)
    return (offsets[row], offsets[row + 1]) if slot < 0 else (spans[2 * slot], spans[2 * slot + 1])


@compiled
def take_lists(call: int, _: int) -> int:
    """(rows, offsets, values, spans, pool, taken offsets, taken values). Updated lists are spans of the pool.

    Returns the number of values. If that is more than there is room for, none is copied.
    """
    rows, offsets, values = argument(call, 0, np.int64), argument(call, 1, np.int64), argument(call, 2, np.uint8)
    spans, pool = argument(call, 3, np.int64), argument(call, 4, np.uint8)
    ends, taken, size = argument(call, 5, np.int64), argument(call, 6, np.uint8), row_bytes(call, 2)
    require(len(ends) == len(rows) + 1)
    for row in rows:
        prefetch(offsets, row)
    total = ends[0] = 0
    for i in range(len(rows)):
        start, stop = _list_of(rows[i], offsets, spans)
        source = values if rows[i] < len(offsets) - 1 else pool
        require(0 <= start <= stop <= len(source) // size)
        prefetch(source, start * size)
        prefetch(source, stop * size - 1)
        total += stop - start
        ends[i + 1] = total
    if total * size <= len(taken):
        for i in range(len(rows)):
            source = values if rows[i] < len(offsets) - 1 else pool
            start = _list_of(rows[i], offsets, spans)[0]
            copy_bytes(taken, ends[i] * size, source, start * size, (ends[i + 1] - ends[i]) * size)
    return total
