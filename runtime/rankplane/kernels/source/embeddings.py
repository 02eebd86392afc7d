"""Looks ids up in a model's embedding tables, and sums each field's vectors straight into the model's input."""

from typing import Any

import numpy as np

from rankplane.kernels.source.native import (
    LANES,
    add_lanes,
    argument,
    compiled,
    item_size,
    prefetch,
    reinterpret,
    require,
    row_bytes,
    row_count,
)

# A key's record: its column of the ids, its own table's first row and size within the fused one, and its field.
_COLUMN, _OFFSET, _SIZE, _FIELD, _KEY_WORDS = range(5)
_LINE_BYTES = 64
_LINES_AHEAD = 32
_HALF_TO_SINGLE = np.float32(2.0**112)


@compiled
def _widened(half: int) -> Any:
    """A float16's value, with no instruction that an older processor lacks."""
    magnitude, sign = np.uint32((half & 0x7FFF) << 13), np.uint32((half & 0x8000) << 16)
    finite = reinterpret(reinterpret(magnitude, np.float32) * _HALF_TO_SINGLE, np.uint32)
    bits = np.uint32(magnitude | 0x7F800000) if magnitude >= 0x7C00 << 13 else finite
    return reinterpret(np.uint32(bits | sign), np.float32)


@compiled
def _first_outside(ids: Any, columns: int, keys: Any, rows: int) -> int:
    count = len(keys) // _KEY_WORDS
    for row in range(rows):
        for key in range(count):
            size = keys[key * _KEY_WORDS + _SIZE]
            if not -size <= ids[np.uint64(row * columns + keys[key * _KEY_WORDS + _COLUMN])] < size:
                return row * count + key + 1
    return 0


@compiled
def _table_row(ids: Any, first_id: int, keys: Any, record: int) -> Any:
    """As in ONNX, a negative id counts from its table's end."""
    id_ = ids[np.uint64(first_id + keys[np.uint64(record + _COLUMN)])]
    return keys[np.uint64(record + _OFFSET)] + id_ + (keys[np.uint64(record + _SIZE)] if id_ < 0 else 0)


@compiled
def gather_sums(call: int, rows: int) -> int:
    """(ids, keys, table, sums). Returns 0, or 1 + row * keys + key for the first id that is outside its table."""
    ids, keys, sums = argument(call, 0, np.int64), argument(call, 1, np.int64), argument(call, 3, np.float32)
    table, singles, halves = argument(call, 2, np.uint8), argument(call, 2, np.float32), argument(call, 2, np.uint16)
    columns, vector_bytes, is_half = row_bytes(call, 0) // 8, row_bytes(call, 2), item_size(call, 2) == 2
    width, sums_a_row = vector_bytes // (2 if is_half else 4), row_bytes(call, 3) // 4
    require(len(ids) == rows * columns and len(sums) == rows * sums_a_row and len(keys) % _KEY_WORDS == 0)
    for record in range(0, len(keys), _KEY_WORDS):
        require(0 <= keys[record + _COLUMN] < columns and 0 <= keys[record + _FIELD] < sums_a_row // width)
        require(0 <= keys[record + _OFFSET] <= row_count(call, 2) - keys[record + _SIZE])
    outside = _first_outside(ids, columns, keys, rows)
    if outside:
        return outside
    lines_a_row = len(keys) // _KEY_WORDS * (1 + (vector_bytes - 1) // _LINE_BYTES)
    ahead, in_lanes = 1 + _LINES_AHEAD // (lines_a_row + 1), 0 if is_half else width - width % LANES
    for row in range(-ahead, rows):
        if row >= 0:
            for i in range(sums_a_row):
                sums[np.uint64(row * sums_a_row + i)] = 0
        for record in range(0, len(keys), _KEY_WORDS):
            if row + ahead < rows:
                start = _table_row(ids, (row + ahead) * columns, keys, record) * vector_bytes
                for line in range(0, vector_bytes, _LINE_BYTES):
                    prefetch(table, start + line)
            if row < 0:
                continue
            first = _table_row(ids, row * columns, keys, record) * width
            at = row * sums_a_row + keys[np.uint64(record + _FIELD)] * width
            for i in range(0, in_lanes, LANES):
                add_lanes(sums, at + i, singles, first + i)
            if is_half:
                for i in range(width):
                    sums[np.uint64(at + i)] += _widened(halves[np.uint64(first + i)])
            elif in_lanes < width:
                for i in range(in_lanes, width):
                    sums[np.uint64(at + i)] += singles[np.uint64(first + i)]
    return 0
