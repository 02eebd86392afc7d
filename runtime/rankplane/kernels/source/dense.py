"""Runs a model's layers for a block of candidates at a time, one in each lane of a vector.

Each number that the model computes for a candidate has a *slot*, which is one such vector. An instruction lists the
slots of its results and of their operands, so reshaping, slicing and joining cost nothing, and a narrow layer uses the
vectors as fully as a wide one. A block stays in the cache from the first layer to the last.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rankplane.kernels.codes import DENSE_BLOCK, DENSE_MEMORY, DENSE_PANEL, DenseOp
from rankplane.kernels.source import processors
from rankplane.kernels.source.native import argument, compiled, holds_floats, item_size, require, row_bytes, row_count
from rankplane.kernels.source.vectors import (
    FLOATS,
    I32,
    I64,
    WORDS,
    Floats,
    Memory,
    call,
    emitted,
    has_wide_vectors,
    multiply_add,
    shuffle,
    splat,
    spread,
    where_above,
)

_OP, _ONCE, _RESULTS, _COUNT, _ARITY, _ARRAY, _OFFSET, _STRIDE, _WORDS = range(9)
_COLUMNS = 8  # that are transposed together
# A panel's sums fill AVX2's registers, and three panels' those of AVX-512. Integers need registers for two more steps.
_WIDE_COLUMNS, _INTEGER_COLUMNS = 3 * DENSE_PANEL, DENSE_PANEL // 2
# Adding this rounds a small number to a whole one, which then lies in the sum's low bits.
_ROUNDER = 1.5 * 2**23
_u = np.uint64  # An unsigned index spares numba's test for a negative one.


def _slot(builder: Any, slots: Memory, at: Any, offset: int = 0) -> Any:
    return builder.mul(builder.zext(slots.load(at, offset=offset), I64), I64(DENSE_BLOCK))


@emitted(Floats)
def _read(builder: Any, memory: Memory, slots: Memory, at: Any) -> Any:
    return memory.load(_slot(builder, slots, at), FLOATS)


@emitted(types.void)
def _write(builder: Any, memory: Memory, slots: Memory, at: Any, vector: Any) -> None:
    memory.store(_slot(builder, slots, at), vector)


@emitted(Floats)
def _square_root(builder: Any, vector: Any) -> Any:
    return call(builder, f"llvm.sqrt.v{DENSE_BLOCK}f32", FLOATS, vector)


@emitted(Floats)
def _power_of_two(builder: Any, rounded: Any) -> Any:
    """Of n + _ROUNDER. It is 0 for n = -127, and infinite for n = 128."""
    exponent = builder.add(builder.bitcast(rounded, WORDS), splat(builder, WORDS, I32(127)))
    return builder.bitcast(builder.shl(exponent, splat(builder, WORDS, I32(23))), FLOATS)


@emitted(Floats)
def _with_top_byte(builder: Any, packed: Any, rounded: Any) -> Any:
    """Moves each lane's bytes down by one, and puts n of n + _ROUNDER above them."""
    bits = (builder.bitcast(each, WORDS) for each in (rounded, packed))
    moved = call(builder, f"llvm.fshr.v{DENSE_BLOCK}i32", WORDS, *bits, splat(builder, WORDS, I32(8)))
    return builder.bitcast(moved, FLOATS)


@emitted(types.void)
def _transpose(
    builder: Any, memory: Memory, slots: Memory, at: Any, matrix: Memory, first: Any, width: Any, last: Any
) -> None:
    """_COLUMNS columns of a block of rows into slots. Rows that would begin past `last` repeat the one there."""
    rows = []
    for row in range(DENSE_BLOCK):
        start = builder.add(first, builder.mul(width, I64(row)))
        start = builder.select(builder.icmp_signed("<", start, last), start, last)
        rows.append(matrix.load(start, ir.VectorType(FLOATS.element, _COLUMNS)))
    lanes = range(DENSE_BLOCK)
    vectors = [shuffle(builder, rows[row], rows[row + _COLUMNS], lanes) for row in range(_COLUMNS)]
    for bit in (1, 2, 4):  # Each round exchanges one bit of the row with the same bit of the column.
        for low in (row for row in range(_COLUMNS) if not row & bit):
            pair = vectors[low], vectors[low + bit]
            vectors[low] = shuffle(builder, *pair, (DENSE_BLOCK + n - bit if n & bit else n for n in lanes))
            vectors[low + bit] = shuffle(builder, *pair, (DENSE_BLOCK + n if n & bit else n + bit for n in lanes))
    for column, vector in enumerate(vectors):
        memory.store(_slot(builder, slots, at, column), vector)


def _panel(columns: int, of_integers: bool, lanes: int = DENSE_BLOCK) -> Any:
    """Multiplies `depth` operands by so many columns of weights, with every sum in a register.

    Integers come four to a word. Their weights have a row of starting sums above them, and a row of scales below.
    """
    held = WORDS if of_integers else ir.VectorType(FLOATS.element, lanes)

    def multiply(
        builder: Any,
        memory: Memory,
        slots: Memory,
        results: Any,
        operands: Any,
        depth: Any,
        weights: Memory,
        first: Any,
        stride: Any,
        panel_step: Any,
    ) -> None:
        def row_of(row: Any, kind: Any) -> Any:
            for panel, column in (divmod(each, DENSE_PANEL) for each in range(columns)):
                start = builder.add(builder.add(first, builder.mul(panel_step, I64(panel))), builder.mul(row, stride))
                yield splat(builder, kind, weights.load(start, kind.element, column))

        starts = row_of(I64(0), WORDS) if of_integers else [held(None)] * columns
        sums = [cgutils.alloca_once_value(builder, start) for start in starts]
        with cgutils.for_range(builder, depth) as loop:
            operand = memory.load(_slot(builder, slots, builder.add(operands, loop.index)), held)
            for total, weight in zip(sums, row_of(builder.add(loop.index, I64(int(of_integers))), held), strict=True):
                if of_integers:
                    added = call(builder, processors.DOT_BYTES, WORDS, builder.load(total), operand, weight)
                else:
                    added = call(builder, f"llvm.fmuladd.v{lanes}f32", held, operand, weight, builder.load(total))
                builder.store(added, total)
        totals: Any = map(builder.load, sums)
        if of_integers:
            scales = row_of(builder.add(depth, I64(1)), FLOATS)
            totals = map(builder.fmul, (builder.sitofp(total, FLOATS) for total in totals), scales)
        for column, total in enumerate(totals):
            # Half a block is stored twice, since what the slot held before might be slow to compute with.
            whole = shuffle(builder, total, total, range(DENSE_BLOCK))
            memory.store(_slot(builder, slots, results, column), whole)

    return emitted(types.void)(multiply)


def _product(of_integers: bool) -> Any:
    few = _INTEGER_COLUMNS if of_integers else DENSE_PANEL
    wide, narrow, single = (_panel(columns, of_integers) for columns in (_WIDE_COLUMNS, few, 1))
    # With AVX2 a block takes two registers, so half of one leaves room for twice the columns.
    half = _panel(2 * DENSE_PANEL, False, DENSE_BLOCK // 2)

    def product(
        memory: Any, slots: Any, results: int, count: int, depth: int, weights: Any, at: int, row: int, block: int
    ) -> None:
        is_half = not of_integers and 2 * block <= DENSE_BLOCK
        rows, operands, done = depth + 2 * of_integers, results + count, 0
        step = DENSE_PANEL * rows if row == DENSE_PANEL else DENSE_PANEL
        last = (count - 1) // DENSE_PANEL * step + (count - 1) % DENSE_PANEL
        require(0 <= at <= len(weights) and 0 <= row <= len(weights) and at + (rows - 1) * row + last < len(weights))
        while done < count:
            first = at + done // DENSE_PANEL * step + done % DENSE_PANEL
            if has_wide_vectors() and count - done >= _WIDE_COLUMNS:
                wide(memory, slots, results + done, operands, depth, weights, first, row, step)
                done += _WIDE_COLUMNS
            elif is_half and count - done >= 2 * DENSE_PANEL:
                half(memory, slots, results + done, operands, depth, weights, first, row, step)
                done += 2 * DENSE_PANEL
            elif count - done >= few:
                narrow(memory, slots, results + done, operands, depth, weights, first, row, step)
                done += few
            else:
                single(memory, slots, results + done, operands, depth, weights, first, row, step)
                done += 1

    return compiled(product)


_float_product, _integer_product = _product(of_integers=False), _product(of_integers=True)


@compiled
def _exponential(x: Any, lowest: float, highest: float) -> Any:
    """e ** x as (2 ** n, e ** r - 1), where x = n ln 2 + r. It keeps NaN."""
    x = where_above(spread(lowest), x, spread(lowest), x)
    x = where_above(x, spread(highest), spread(highest), x)
    rounded = multiply_add(x, spread(1.4426950408889634), spread(_ROUNDER))
    n = rounded - spread(_ROUNDER)
    # ln 2 in two parts, of which the first multiplies exactly.
    r = multiply_add(n, spread(2.12194440e-4), multiply_add(n, spread(-0.693359375), x))
    series = multiply_add(multiply_add(spread(1 / 5040), r, spread(1 / 720)), r, spread(1 / 120))
    series = multiply_add(multiply_add(multiply_add(series, r, spread(1 / 24)), r, spread(1 / 6)), r, spread(0.5))
    return _power_of_two(rounded), multiply_add(series, r * r, r)


@compiled
def _map(op: int, memory: Any, slots: Any, results: int, count: int) -> None:
    one = spread(1.0)
    for result in range(results, results + count):
        x = _read(memory, slots, result + count)
        if op == DenseOp.SQRT:
            x = _square_root(x)
        elif op == DenseOp.TANH:
            power, excess = _exponential(x + x, -40.0, 40.0)
            less_one = multiply_add(power, excess, power - one)
            x = less_one / (less_one + spread(2.0))
        else:
            power, excess = _exponential(x if op == DenseOp.EXP else spread(0.0) - x, -88.0, 89.0)
            x = power * (one + excess)
            if op == DenseOp.SIGMOID:
                x = one / (one + x)
        _write(memory, slots, result, x)


@compiled
def _combine(op: int, memory: Any, slots: Any, results: int, count: int) -> None:
    """Each operation has a loop of its own, since a test costs as much as the work."""
    left = results + count
    if op == DenseOp.ADD:
        for i in range(count):
            x, y = _read(memory, slots, left + 2 * i), _read(memory, slots, left + 2 * i + 1)
            _write(memory, slots, results + i, x + y)
    elif op == DenseOp.MULTIPLY:
        for i in range(count):
            x, y = _read(memory, slots, left + 2 * i), _read(memory, slots, left + 2 * i + 1)
            _write(memory, slots, results + i, x * y)
    elif op == DenseOp.AT_LEAST:
        for i in range(count):
            x, y = _read(memory, slots, left + 2 * i), _read(memory, slots, left + 2 * i + 1)
            _write(memory, slots, results + i, where_above(y, x, y, x))
    else:
        for i in range(count):
            x, y = _read(memory, slots, left + 2 * i), _read(memory, slots, left + 2 * i + 1)
            z = x - y if op == DenseOp.SUBTRACT else x / y if op == DenseOp.DIVIDE else where_above(x, y, y, x)
            _write(memory, slots, results + i, z)


@compiled
def _reduce(op: int, memory: Any, slots: Any, results: int, count: int, arity: int) -> None:
    """The operations on more than two operands."""
    require(op == DenseOp.SUM or arity % 2 == 0 if op <= DenseOp.DOT else arity == (3 if op == DenseOp.CHOOSE else 8))
    for i in range(count):
        first, total = results + count + i * arity, spread(0.0)
        if op == DenseOp.SUM:
            for at in range(first, first + arity):
                total = total + _read(memory, slots, at)
        elif op == DenseOp.DOT:
            for pair in range(arity // 2):
                at = first + 2 * pair
                total = multiply_add(_read(memory, slots, at), _read(memory, slots, at + 1), total)
        elif op == DenseOp.CHOOSE:
            chosen, otherwise = _read(memory, slots, first + 1), _read(memory, slots, first + 2)
            total = where_above(_read(memory, slots, first), total, chosen, otherwise)
        else:
            factor, zero = _read(memory, slots, first + 4), _read(memory, slots, first + 5)
            low, high = _read(memory, slots, first + 6), _read(memory, slots, first + 7)
            for at in range(first, first + 4):
                x = _read(memory, slots, at) * factor
                x = where_above(x, low, x, low)  # as in ONNX Runtime, NaN becomes the lowest value
                total = _with_top_byte(total, where_above(x, high, high, x) + spread(_ROUNDER) + zero)
        _write(memory, slots, results + i, total)


@compiled
def _load(call: int, code: Any, at: int, memory: Any, slots: Any, first: int, block: int) -> None:
    """From float32, int64 or bool. What is loaded once is the same for every candidate, and has one row."""
    number, results, count, column = code[at + _ARRAY], code[at + _RESULTS], code[at + _COUNT], code[at + _OFFSET]
    singles, integers = argument(call, number, np.float32), argument(call, number, np.int64)
    flags, size, step = argument(call, number, np.uint8), item_size(call, number), 1 - code[at + _ONCE]
    width, done = row_bytes(call, number) // size, 0
    require(size == 4 if holds_floats(call, number) else size == 8 or size == 1)
    require(0 <= column <= width - count and (first + block - 1) * step < row_count(call, number))
    start, last = first * width * step + column, (first + block - 1) * width * step + column
    if size == 4 and not step:
        for done in range(count):
            _write(memory, slots, results + done, spread(singles[_u(start + done)]))
    elif size == 4 and count >= _COLUMNS:
        for group in range(0, count, _COLUMNS):
            done = min(group, count - _COLUMNS)
            _transpose(memory, slots, results + done, singles, start + done, width, last + done)
    else:
        for done in range(count):
            slot = np.int64(slots[_u(results + done)]) * DENSE_BLOCK
            for lane in range(DENSE_BLOCK):
                i = _u(min(start + lane * width, last) + done)
                memory[_u(slot + lane)] = (
                    singles[i] if size == 4 else np.float32(integers[i] if size == 8 else flags[i])
                )


@compiled
def _store(call: int, number: int, memory: Any, slots: Any, operands: int, width: int, first: int, block: int) -> None:
    matrix = argument(call, number, np.float32)
    require(row_bytes(call, number) == 4 * width and first + block <= row_count(call, number))
    for column in range(width):
        slot = np.int64(slots[_u(operands + column)]) * DENSE_BLOCK
        for lane in range(block):
            matrix[_u((first + lane) * width + column)] = memory[_u(slot + lane)]


@compiled
def run_dense(call: int, rows: int) -> int:
    """(instructions, slots, weights, memory, and the matrices that instructions name). `DenseOp` has the format."""
    code, slots = argument(call, 0, np.int64), argument(call, 1, np.uint16)
    memory, highest = argument(call, DENSE_MEMORY, np.float32), np.uint16(0)
    for slot in range(len(slots)):
        highest = max(highest, slots[_u(slot)])
    require(highest < len(memory) // DENSE_BLOCK and len(code) % _WORDS == 0)
    for first in range(0, rows, DENSE_BLOCK):
        block = min(DENSE_BLOCK, rows - first)
        for at in range(0, len(code), _WORDS):
            op, results, count, arity = code[at + _OP], code[at + _RESULTS], code[at + _COUNT], code[at + _ARITY]
            if first and code[at + _ONCE]:
                continue
            operands = arity if op <= DenseOp.INTEGER_PRODUCT else arity * count
            require(_u(results | count | arity) < _u(1 << 31) and _u(code[at + _ONCE]) < _u(2))
            require(results + count + operands <= len(slots))
            if op == DenseOp.LOAD:
                _load(call, code, at, memory, slots, first, block)
            elif op == DenseOp.STORE:
                _store(call, code[at + _ARRAY], memory, slots, results + count, arity, first, block)
            elif op <= DenseOp.INTEGER_PRODUCT:
                weights, offset, stride = (
                    argument(call, code[at + _ARRAY], np.float32),
                    code[at + _OFFSET],
                    code[at + _STRIDE],
                )
                if op == DenseOp.PRODUCT:
                    _float_product(memory, slots, results, count, arity, weights, offset, stride, block)
                else:
                    _integer_product(memory, slots, results, count, arity, weights, offset, stride, block)
            elif op <= DenseOp.QUANTISE:
                _reduce(op, memory, slots, results, count, arity)
            elif op <= DenseOp.AT_MOST:
                require(arity == 2)
                _combine(op, memory, slots, results, count)
            else:
                require(arity == 1)
                _map(op, memory, slots, results, count)
    return 0
