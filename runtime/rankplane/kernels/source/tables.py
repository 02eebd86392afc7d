"""Finds items' rows and copies their columns. Every pass asks for memory well before the next one reads it."""

from typing import Any

import numpy as np

from rankplane.kernels.codes import (
    ADDRESS,
    COUNT,
    EVERY_ROW,
    HINT,
    INDEX_MIX,
    INDEX_REMIX,
    OFFSETS,
    ROWS,
    TYPE,
    WIDTH,
    Fault,
)
from rankplane.kernels.source.native import argument, compiled, copy_bytes, get, inlined, prefetch, require, view
from rankplane.kernels.source.registers import Instruction, alias, claim, fault, input_record, new_array, read

_MIX, _REMIX = np.uint64(INDEX_MIX), np.uint64(INDEX_REMIX)
_LINE_BYTES = 64
_LINES_AHEAD, _PAGES_AHEAD = 96, 64


@compiled
def _mixed(code: int) -> Any:
    mixed = np.uint64(code) * _MIX
    return (mixed ^ (mixed >> np.uint64(32))) * _REMIX


@compiled
def find_rows(call: int) -> int:
    """(keys, multipliers, slots, codes, rows). An unknown key's row is -1."""
    keys, multipliers, slots = argument(call, 0, np.int64), argument(call, 1, np.uint64), argument(call, 2, np.int32)
    codes, rows = argument(call, 3, np.int64), argument(call, 4, np.int64)
    bits = 1
    while 1 << bits < len(multipliers):
        bits += 1
    require(len(rows) == len(keys) and bits < 32 and len(multipliers) == 1 << bits and len(slots) == 2 << bits)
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
def current_rows(instruction: Instruction) -> None:
    """Moves the snapshot's rows to where updates have put them. The third input is not empty once keys were added."""
    rows, record = read(instruction, 0).words, input_record(instruction, 1)
    current = view(get(record, ADDRESS), get(record, COUNT) * (get(record, TYPE) & 0xFF), np.int32)
    for i in range(len(rows) if len(current) else 0):
        if rows[i] >= 0:
            require(rows[i] < len(current))
            rows[i] = current[rows[i]]
        elif get(input_record(instruction, 2), COUNT):
            fault(instruction, Fault.OTHER.value, 0, 0)


@inlined
def _bytes_of(record: int) -> Any:
    return view(get(record, ADDRESS), get(record, COUNT) * (get(record, TYPE) & 0xFF), np.uint8)


@compiled
def _row_bytes(record: int) -> Any:
    return max(get(record, WIDTH), 1) * (get(record, TYPE) & 0xFF)


@compiled
def gather(instruction: Instruction) -> None:
    """(source, places), and then the rows that follow the source's: a matrix, or for lists a pool and spans of it."""
    source, rows, has_more = input_record(instruction, 0), read(instruction, 1).words, len(instruction.inputs) > 2
    more, size, count = input_record(instruction, 2 if has_more else 0), _row_bytes(source), get(source, ROWS)
    require(len(rows) == instruction.rows)
    if get(input_record(instruction, 1), HINT) == EVERY_ROW and len(rows) == count:
        alias(instruction, source)
        return
    if get(source, OFFSETS):
        _gather_lists(instruction, source, rows, more, input_record(instruction, 3) if has_more else 0)
        return
    stored, updated, width = _bytes_of(source), _bytes_of(more), get(source, WIDTH)
    new_array(instruction, len(rows) * max(width, 1), 0, get(source, TYPE), width)
    taken, last = _bytes_of(instruction.record), count + (get(more, ROWS) if has_more else 0)
    ahead = 1 + _LINES_AHEAD * _LINE_BYTES // max(size, _LINE_BYTES)
    for i in range(-ahead, len(rows)):
        # A long row's lines all wait for one address translation. Asking for many rows' first lines overlaps those.
        if size > _LINE_BYTES and (i + ahead) % _PAGES_AHEAD == 0:
            for row in rows[i + ahead : i + ahead + _PAGES_AHEAD]:
                prefetch(stored, min(row, count - 1) * size)
        if i + ahead < len(rows):
            row = rows[i + ahead]
            column, start = (stored, row * size) if row < count else (updated, (row - count) * size)
            for line in range(0, size + _LINE_BYTES - 1, _LINE_BYTES):
                prefetch(column, start + min(line, size - 1))
        if i >= 0:
            require(0 <= rows[i] < last)
            column, start = (stored, rows[i] * size) if rows[i] < count else (updated, (rows[i] - count) * size)
            require(start >= 0 and start + size <= len(column))
            if size == 8:  # A known size needs no call.
                copy_bytes(taken, i * 8, column, start, 8)
            else:
                copy_bytes(taken, i * size, column, start, size)


@compiled
def _list_of(row: int, offsets: Any, spans: Any) -> tuple[int, int]:
    slot = row - (len(offsets) - 1)
    require(row >= 0 and slot < len(spans) // 2)
    return (offsets[row], offsets[row + 1]) if slot < 0 else (spans[2 * slot], spans[2 * slot + 1])


@compiled
def _gather_lists(instruction: Instruction, source: int, rows: Any, more: int, spans_record: int) -> None:
    offsets, size = view(get(source, OFFSETS), 8 * (get(source, ROWS) + 1), np.int64), _row_bytes(source)
    spans = view(get(spans_record, ADDRESS), 8 * get(spans_record, COUNT), np.int64) if spans_record else offsets[:0]
    values, pool, first_end = _bytes_of(source), _bytes_of(more), claim(instruction, 8 * (len(rows) + 1))
    ends = view(first_end, 8 * (len(rows) + 1), np.int64)
    for row in rows:
        prefetch(offsets, row)
    total = ends[0] = 0
    for i in range(len(rows)):
        start, stop = _list_of(rows[i], offsets, spans)
        column = values if rows[i] < len(offsets) - 1 else pool
        require(0 <= start <= stop <= len(column) // size)
        prefetch(column, start * size)
        prefetch(column, stop * size - 1)
        total += stop - start
        ends[i + 1] = total
    new_array(instruction, total * max(get(source, WIDTH), 1), first_end, get(source, TYPE), get(source, WIDTH))
    taken = _bytes_of(instruction.record)
    for i in range(len(rows)):
        column = values if rows[i] < len(offsets) - 1 else pool
        start = _list_of(rows[i], offsets, spans)[0]
        copy_bytes(taken, ends[i] * size, column, start * size, (ends[i + 1] - ends[i]) * size)


@compiled
def scatter(instruction: Instruction) -> None:
    """(source, places, target). The target's rows at those places become the source's."""
    source, places, target = input_record(instruction, 0), read(instruction, 1).words, input_record(instruction, 2)
    given, whole, size = _bytes_of(source), _bytes_of(target), _row_bytes(target)
    require(get(source, TYPE) == get(target, TYPE) and len(given) == len(places) * size)
    if get(input_record(instruction, 1), HINT) == EVERY_ROW and len(given) == len(whole):
        copy_bytes(whole, 0, given, 0, len(given))
        return
    for i in range(len(places)):
        require(0 <= places[i] < get(target, ROWS))
        copy_bytes(whole, places[i] * size, given, i * size, size)
