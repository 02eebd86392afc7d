"""Scores tree ensembles on bins.

A *channel* is a column with some of its cuts, and a value's *bin* there is the number of cuts below it, or all ones if
it is missing. Bins depend on one input alone, so an item's can be stored. A node tests whether a bin is in a range,
which may wrap around to take in the missing bin, or in a set. `compiler/models/trees/tables.py` writes the tables.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from rankplane.kernels.codes import (
    CUT_GROUP,
    DENSE_BLOCK,
    LEAF_GROUP,
    SET_BYTES,
    SWEPT_TOGETHER,
    TREE_BLOCK,
    WALKED_SET,
    SweepStep,
)
from rankplane.kernels.source import processors
from rankplane.kernels.source.native import (
    argument,
    array_count,
    compiled,
    holds_floats,
    item_size,
    require,
    row_bytes,
    row_count,
)
from rankplane.kernels.source.vectors import (
    FLOATS,
    I8,
    I32,
    I64,
    WORDS,
    Floats,
    Memory,
    Vector,
    call,
    emitted,
    has_wide_vectors,
    load,
    splat,
    store,
)

_COLUMN, _FIRST_CUT, _GROUPS, _ROUNDS_INTEGERS, _CHANNEL_WORDS = range(5)
_SETTINGS, _NODES, _SETS, _TREES, _TERMS, _VALUES, _SUMS, _TOTALS, _LANES, _FIRST_BINS = range(10)
_KEEPS_LEAST, _IS_SHARED = range(2)
_NODE, _TERMS_END, _LEAVES, _TREE_WORDS = range(4)
_CHANNEL, _INSIDE, _OUTSIDE, _LOW, _SPAN, _NODE_WORDS = range(6)
_FROM, _TO, _KIND, _SHIFT, _LIMIT = range(2, 7)  # bytes of a step of a sweep
_STEP_BYTES = 8
_PIECE = 64  # bytes
_u = np.uint64  # An unsigned index spares numba's test for a negative one.

_BYTES = ir.VectorType(I8, _PIECE)
_Labels = types.UniTuple(Vector(_BYTES), TREE_BLOCK // _PIECE)


@emitted(types.int64)
def _count_below(builder: Any, cuts: Memory, first: Any, value: Any) -> Any:
    """How many of a group of cuts are below the value."""
    group = cuts.load(first, ir.VectorType(ir.DoubleType(), CUT_GROUP))
    below = builder.fcmp_ordered("<", group, splat(builder, group.type, value))
    return builder.ctpop(builder.zext(builder.bitcast(below, ir.IntType(CUT_GROUP)), I64))


@compiled
def tree_bins(call: int, rows: int) -> int:
    """(channels, cuts, bins, scratch, matrix of float32, float64 or int64). A row of bins is filled up with zeros."""
    channels, cuts = argument(call, 0, np.int64), argument(call, 1, np.float64)
    narrow, wide = argument(call, 2, np.uint8), argument(call, 2, np.uint32)
    values, found = argument(call, 3, np.float64), argument(call, 3, np.int64)[TREE_BLOCK:]
    singles, doubles, integers = (
        argument(call, 4, np.float32),
        argument(call, 4, np.float64),
        argument(call, 4, np.int64),
    )
    is_float, size, bin_size = holds_floats(call, 4), item_size(call, 4), item_size(call, 2)
    columns, width, count = row_bytes(call, 4) // size, row_bytes(call, 2) // bin_size, len(channels) // _CHANNEL_WORDS
    require((size == 8 or (size == 4 and is_float)) and (bin_size == 1 or bin_size == 4))
    require(0 <= rows <= min(row_count(call, 2), row_count(call, 4)) and len(found) >= TREE_BLOCK and count <= width)
    for i in range(rows * width * bin_size):
        narrow[_u(i)] = 0
    for first in range(0, rows, TREE_BLOCK):
        block = min(TREE_BLOCK, rows - first)
        for channel in range(count):
            record = channel * _CHANNEL_WORDS
            column, start, groups = (
                channels[record + _COLUMN],
                channels[record + _FIRST_CUT],
                channels[record + _GROUPS],
            )
            rounds = channels[record + _ROUNDS_INTEGERS]
            require(0 <= column < columns and 0 < groups <= len(cuts))
            stride = 1
            while stride * CUT_GROUP < groups:
                stride *= CUT_GROUP
            require(0 <= start <= len(cuts) - CUT_GROUP)
            for i in range(block):
                at = _u((first + i) * columns + column)
                if is_float:
                    values[_u(i)] = singles[at] if size == 4 else doubles[at]
                else:
                    values[_u(i)] = np.float32(integers[at]) if rounds else np.float64(integers[at])
                found[_u(i)] = _count_below(cuts, start, values[_u(i)])
            start += CUT_GROUP
            # All rows go down each level together, so that none waits for its own last step.
            while stride and groups > 1:
                last = (groups - 1) // stride
                require(start <= len(cuts) - (last + 1) * CUT_GROUP)
                for i in range(block):
                    group = min(found[_u(i)], last) * CUT_GROUP
                    found[_u(i)] = group + _count_below(cuts, start + group, values[_u(i)])
                start, stride = start + (last + 1) * CUT_GROUP, stride // CUT_GROUP
            for i in range(block):
                bin_ = found[_u(i)] | -np.int64(values[_u(i)] != values[_u(i)])
                if bin_size == 1:
                    narrow[_u((first + i) * width + channel)] = bin_
                else:
                    wide[_u((first + i) * width + channel)] = bin_
    return 0


@compiled
def _transpose(call: int, number: int, bins: Any, first: int, block: int, lanes: Any, row: int, copies: int) -> Any:
    """Gives each channel a row of `lanes`, and returns the next free one. A request's bins fill `copies` lanes."""
    width, is_shared = row_bytes(call, number) // bins.itemsize, argument(call, _SETTINGS, np.int64)[_IS_SHARED:]
    require(number - _FIRST_BINS < len(is_shared) and (row + width) * TREE_BLOCK <= len(lanes))
    step, count = (0, copies) if is_shared[number - _FIRST_BINS] else (width, block)
    require((first + block - 1) * step + width <= len(bins))
    for channel in range(width):
        for i in range(count):
            lanes[_u((row + channel) * TREE_BLOCK + i)] = bins[_u((first + i) * step + channel)]
    return row + width


@compiled
def _begin_block(call: int) -> Any:
    """Clears the totals, which have a row for each output, and says whether they keep the least value or the sum."""
    settings, totals = argument(call, _SETTINGS, np.int64), argument(call, _TOTALS, np.float32)
    require(len(settings) > 0 and len(totals) == row_bytes(call, _SUMS) // 4 * TREE_BLOCK)
    keeps_least = settings[_KEEPS_LEAST] != 0
    for i in range(len(totals)):
        totals[_u(i)] = np.inf if keeps_least else 0
    return keeps_least


@compiled
def _end_block(call: int, first: int, block: int, keeps_least: bool) -> None:
    sums, totals = argument(call, _SUMS, np.float32), argument(call, _TOTALS, np.float32)
    outputs = len(totals) // TREE_BLOCK
    require((first + block) * outputs <= len(sums))
    for output in range(outputs):
        for i in range(block):
            total = totals[_u(output * TREE_BLOCK + i)]
            sums[_u((first + i) * outputs + output)] = 0 if keeps_least and total == np.inf else total


@compiled
def _add_leaves(totals: Any, at: int, values: Any, table: int, leaves: Any, block: int, keeps_least: bool) -> None:
    if keeps_least:
        for i in range(block):
            totals[_u(at + i)] = min(totals[_u(at + i)], values[_u(table + leaves[_u(i)])])
    else:
        for i in range(block):
            totals[_u(at + i)] += values[_u(table + leaves[_u(i)])]


def _each_piece(builder: Any, labels: Any, change: Any) -> Any:
    for piece in range(_Labels.count):
        labels = builder.insert_value(labels, change(builder.extract_value(labels, piece), piece * _PIECE), piece)
    return labels


def _byte(builder: Any, steps: Memory, at: Any, byte: int) -> Any:
    return splat(builder, _BYTES, steps.load(at, offset=byte))


def _in_range(builder: Any, bins: Any, steps: Memory, at: Any) -> Any:
    """Bins are shifted so that a signed comparison serves, which is all that AVX2 has."""
    return builder.icmp_signed(
        "<=", builder.add(bins, _byte(builder, steps, at, _SHIFT)), _byte(builder, steps, at, _LIMIT)
    )


def _in_set(builder: Any, bins: Any, sets: Memory, start: Any) -> Any:
    """A bin's low four bits and its top bit choose a byte of the set, and the three others a bit of that."""

    def pick(table: Any, places: Any) -> Any:
        return call(builder, processors.PICK_BYTES, _BYTES, table, builder.and_(places, splat(builder, _BYTES, I8(15))))

    half = ir.VectorType(I8, SET_BYTES // 2)
    low, high = (pick(sets.load(start, half, offset), bins) for offset in (0, half.count))
    bits = pick(half([I8(1 << bit % 8) for bit in range(16)]), builder.lshr(bins, splat(builder, _BYTES, I8(4))))
    chosen = builder.select(builder.icmp_signed("<", bins, _BYTES(None)), high, low)
    return builder.icmp_signed("==", builder.and_(chosen, bits), bits)


def _step(test: Any, marks: bool) -> Any:
    def relabel(
        builder: Any, labels: Any, steps: Memory, at: Any, lanes: Memory, row: Any, table: Memory, start: Any
    ) -> Any:
        given, taken = _byte(builder, steps, at, _FROM), _byte(builder, steps, at, _TO)

        def change(own: Any, offset: int) -> Any:
            passes = test(builder, lanes.load(row, _BYTES, offset), table, start)
            if marks:
                return builder.or_(own, builder.select(passes, taken, _BYTES(None)))
            return builder.select(builder.and_(builder.icmp_signed("==", own, given), passes), taken, own)

        return _each_piece(builder, labels, change)

    return emitted(_Labels)(relabel)


_move_in_range, _move_in_set = _step(_in_range, marks=False), _step(_in_set, marks=False)
_mark_in_range, _mark_in_set = _step(_in_range, marks=True), _step(_in_set, marks=True)


@emitted(types.int64)
def _word(_: Any, steps: Memory, at: Any) -> Any:
    return steps.load(at, I64)


@emitted(types.int64)
def _row_of(builder: Any, steps: Memory, at: Any) -> Any:
    return builder.zext(steps.load(at, ir.IntType(16)), I64)


@emitted(_Labels)
def _first_labels(_: Any) -> Any:
    return ir.ArrayType(_BYTES, _Labels.count)(None)


@emitted(types.void)
def _store_labels(builder: Any, lanes: Memory, first: Any, labels: Any) -> None:
    for piece in range(_Labels.count):
        lanes.store(first, builder.extract_value(labels, piece), piece * _PIECE)


@emitted(Floats)
def _pick_leaves(builder: Any, values: Memory, table: Any, labels: Memory, at: Any) -> Any:
    """From a group of values, by the low six bits of some labels."""
    places = builder.zext(labels.load(at, ir.VectorType(I8, DENSE_BLOCK)), WORDS)
    quarters = [values.load(table, FLOATS, start) for start in range(0, LEAF_GROUP, DENSE_BLOCK)]
    low, high = (call(builder, processors.PICK_FLOATS, FLOATS, *pair, places) for pair in (quarters[:2], quarters[2:]))
    in_high = builder.icmp_signed("!=", builder.and_(places, splat(builder, WORDS, I32(LEAF_GROUP // 2))), WORDS(None))
    return builder.select(in_high, high, low)


@compiled
def _picks_leaves(leaves: int) -> Any:
    return has_wide_vectors() and leaves <= LEAF_GROUP


@compiled
def _sweep_tree(steps: Any, at: int, end: int, sets: Any, lanes: Any, into: int) -> None:
    """Leaves each candidate's leaf in that row of `lanes`. Until then the labels stay in registers."""
    labels, rows, count = _first_labels(), len(lanes) // TREE_BLOCK, len(sets) // SET_BYTES
    while True:
        # Most steps are these. Read byte by byte, their operands go straight from memory into vectors.
        while at < end and steps[_u(at + _KIND)] == SweepStep.MOVE and _row_of(steps, at) < rows:
            labels = _move_in_range(labels, steps, at, lanes, _row_of(steps, at) * TREE_BLOCK, steps, at)
            at += _STEP_BYTES
        if at >= end:
            break
        step = _word(steps, at)
        row, kind, number = (step & 0xFFFF) * TREE_BLOCK, step >> 32 & 0xFF, step >> 40 & 0xFFFFFF
        require(step & 0xFFFF < rows)
        if kind == SweepStep.JUMP:
            if np.int8(lanes[_u(row)] + number) <= np.int8(number >> 8):
                at += (step >> 16 & 0xFFFF) * _STEP_BYTES
        elif kind == SweepStep.MARK:
            labels = _mark_in_range(labels, steps, at, lanes, row, steps, at)
        else:
            require(number < count)
            if kind == SweepStep.MOVE_IN_SET:
                labels = _move_in_set(labels, steps, at, lanes, row, sets, number * SET_BYTES)
            elif kind == SweepStep.MARK_IN_SET:
                labels = _mark_in_set(labels, steps, at, lanes, row, sets, number * SET_BYTES)
            else:
                bin_ = np.int64(lanes[_u(row)])
                if sets[_u(number * SET_BYTES + (bin_ & 15) + (bin_ >> 7) * 16)] >> (bin_ >> 4 & 7) & 1:
                    at += (step >> 16 & 0xFFFF) * _STEP_BYTES
        at += _STEP_BYTES
    _store_labels(lanes, into * TREE_BLOCK, labels)


@compiled
def _add_together(totals: Any, values: Any, terms: Any, term: int, lanes: Any, block: int) -> None:
    """One term of each of the trees that were swept together, in their order, with one load and store of a total."""
    for own in range(term, term + SWEPT_TOGETHER):
        require(0 <= terms[2 * own + 1] <= len(values) - 256)
    a, b, c, d = terms[2 * term + 1], terms[2 * term + 3], terms[2 * term + 5], terms[2 * term + 7]
    for i in range(block):
        total = totals[_u(i)] + values[_u(a + lanes[_u(i)])]
        total = total + values[_u(b + lanes[_u(TREE_BLOCK + i)])]
        total = total + values[_u(c + lanes[_u(2 * TREE_BLOCK + i)])]
        totals[_u(i)] = total + values[_u(d + lanes[_u(3 * TREE_BLOCK + i)])]


@compiled
def sweep_trees(call: int, rows: int) -> int:
    """(settings, steps, sets, trees, terms, values, sums, totals, lanes, and each input's bins), in bytes.

    Each node is evaluated for a whole block of candidates, so nothing waits for a branch or a load that depends on
    one of them. `SweepStep` has the format.
    """
    steps, sets, lanes = (
        argument(call, _NODES, np.uint8),
        argument(call, _SETS, np.uint8),
        argument(call, _LANES, np.uint8),
    )
    trees, terms = argument(call, _TREES, np.int64), argument(call, _TERMS, np.int64)
    values, totals = argument(call, _VALUES, np.float32), argument(call, _TOTALS, np.float32)
    require(len(trees) % _TREE_WORDS == 0 and len(lanes) >= SWEPT_TOGETHER * TREE_BLOCK)
    for first in range(0, rows, TREE_BLOCK):
        block, keeps_least, row, at, term = min(TREE_BLOCK, rows - first), _begin_block(call), SWEPT_TOGETHER, 0, 0
        for number in range(_FIRST_BINS, array_count(call)):
            row = _transpose(call, number, argument(call, number, np.uint8), first, block, lanes, row, 1)
        for group in range(0, len(trees), SWEPT_TOGETHER * _TREE_WORDS):
            size = min(SWEPT_TOGETHER, (len(trees) - group) // _TREE_WORDS)
            is_plain = size == SWEPT_TOGETHER and len(totals) == TREE_BLOCK and not keeps_least
            for place in range(size):
                tree = group + place * _TREE_WORDS
                end, terms_end = trees[tree + _NODE], trees[tree + _TERMS_END]
                require(0 <= end <= len(steps) // _STEP_BYTES and terms_end <= len(terms) // 2)
                _sweep_tree(steps, at, end * _STEP_BYTES, sets, lanes, place)
                at = end * _STEP_BYTES
                is_plain &= terms_end == term + place + 1 and not _picks_leaves(trees[tree + _LEAVES])
            if is_plain:
                _add_together(totals, values, terms, term, lanes, block)
                term += SWEPT_TOGETHER
            for place in range(size):
                tree, labels = group + place * _TREE_WORDS, place * TREE_BLOCK
                while term < trees[tree + _TERMS_END]:
                    output, table = terms[2 * term], terms[2 * term + 1]
                    require(0 <= output < len(totals) // TREE_BLOCK and 0 <= table <= len(values) - 256)
                    own = output * TREE_BLOCK
                    if _picks_leaves(trees[tree + _LEAVES]) and not keeps_least:
                        for i in range(0, block, DENSE_BLOCK):
                            picked = _pick_leaves(values, table, lanes, labels + i)
                            store(totals, own + i, load(totals, own + i) + picked)
                    else:
                        _add_leaves(totals, own, values, table, lanes[labels:], block, keeps_least)
                    term += 1
        _end_block(call, first, block, keeps_least)
    return 0


@compiled
def _walk_tree(nodes: Any, root: int, leaves: int, sets: Any, lanes: Any, block: int) -> None:
    """Leaves each candidate's leaf in the first row of `lanes`. The second lists those that are still on their way."""
    count, rows, left, depth = len(nodes) // _NODE_WORDS, len(lanes) // TREE_BLOCK, block, 0
    require(0 <= root < leaves + count)
    for i in range(block):
        lanes[_u(i)], lanes[_u(TREE_BLOCK + i)] = root, i
    while left and root >= leaves:
        still, depth = 0, depth + 1
        require(depth <= count)
        for place in range(left):
            row = _u(lanes[_u(TREE_BLOCK + place)])
            node = np.int64(lanes[row]) - leaves
            require(_u(node) < _u(count))
            node *= _NODE_WORDS
            channel, low, span = np.int64(nodes[_u(node + _CHANNEL)]), nodes[_u(node + _LOW)], nodes[_u(node + _SPAN)]
            require(channel & ~WALKED_SET < rows)
            bin_ = lanes[_u((channel & ~WALKED_SET) * TREE_BLOCK) + row]
            is_outside = np.uint32(bin_ - low) > span
            if channel & WALKED_SET:  # Its bits begin at byte `low` with the missing bin's, and end with a zero.
                bit = np.int64(min(np.uint32(bin_ + 1), span))
                require(low + (bit >> 3) < len(sets))
                is_outside = sets[_u(low + (bit >> 3))] >> (bit & 7) & 1 == 0
            child = nodes[_u(node + _INSIDE + is_outside)]
            lanes[row], lanes[_u(TREE_BLOCK + still)] = child, row
            still += child >= leaves
        left = still


@compiled
def walk_trees(call: int, rows: int) -> int:
    """As `sweep_trees`, with nodes for steps, and in words of four bytes.

    A block of candidates goes down each tree together, a level at a time, so that their loads overlap. A child or a
    root is a leaf's number, or the count of leaves plus a node's.
    """
    nodes, sets, lanes = (
        argument(call, _NODES, np.uint32),
        argument(call, _SETS, np.uint8),
        argument(call, _LANES, np.uint32),
    )
    trees, terms = argument(call, _TREES, np.int64), argument(call, _TERMS, np.int64)
    values, totals = argument(call, _VALUES, np.float32), argument(call, _TOTALS, np.float32)
    require(len(trees) % _TREE_WORDS == 0 and len(lanes) >= 2 * TREE_BLOCK)
    for first in range(0, rows, TREE_BLOCK):
        block, keeps_least, row, term = min(TREE_BLOCK, rows - first), _begin_block(call), 2, 0
        for number in range(_FIRST_BINS, array_count(call)):
            row = _transpose(call, number, argument(call, number, np.uint32), first, block, lanes, row, block)
        for tree in range(0, len(trees), _TREE_WORDS):
            leaves, terms_end = trees[tree + _LEAVES], trees[tree + _TERMS_END]
            require(0 < leaves <= len(values) and terms_end <= len(terms) // 2)
            _walk_tree(nodes, trees[tree + _NODE], leaves, sets, lanes, block)
            while term < terms_end:
                output, table = terms[2 * term], terms[2 * term + 1]
                require(0 <= output < len(totals) // TREE_BLOCK and 0 <= table <= len(values) - leaves)
                _add_leaves(totals, output * TREE_BLOCK, values, table, lanes, block, keeps_least)
                term += 1
        _end_block(call, first, block, keeps_least)
    return 0
