"""Instructions that bring values into registers, and write them to the caller's matrices."""

import numpy as np

from rankplane.kernels.codes import TAPE_BITS, TAPE_INTEGERS, TAPE_NUMBERS
from rankplane.kernels.source.native import argument, compiled, holds_floats, item_size, require, row_bytes
from rankplane.kernels.source.numbers import truncated
from rankplane.kernels.source.registers import Instruction, new_lists, new_values, read


@compiled
def constant(instruction: Instruction) -> None:
    """The constants are its bits, and whether those are a float's."""
    new_values(instruction, instruction.constants[1] != 0).words[0] = instruction.constants[0]


@compiled
def load_value(instruction: Instruction, call: int, tape: int) -> None:
    """A request's single value, from the place on a tape that the constant gives."""
    words, at = argument(call, tape, np.int64), instruction.constants[0]
    require(at < len(words))
    new_values(instruction, tape == TAPE_NUMBERS).words[0] = words[at]


@compiled
def load_any(instruction: Instruction, call: int) -> None:
    """A request's list, or a value whose type came with it. The integer tape says on which tape it is, and where."""
    headers, at, listed = argument(call, TAPE_INTEGERS, np.int64), instruction.constants[0], instruction.constants[1]
    require(at + 3 <= len(headers))
    tape, start, count = headers[at], headers[at + 1], headers[at + 2]
    words = argument(call, tape, np.int64)
    require(TAPE_BITS <= tape <= TAPE_INTEGERS and 0 <= start <= len(words) - count and (listed != 0 or count == 1))
    if listed:
        loaded = new_lists(instruction, count, tape == TAPE_NUMBERS)
        loaded.offsets[1] = count
    else:
        loaded = new_values(instruction, tape == TAPE_NUMBERS)
    for i in range(count):
        loaded.words[i] = words[start + i]


@compiled
def load_column(instruction: Instruction, call: int) -> None:
    """The constants are the array, the column within it, and whether the next array holds the offsets of lists."""
    number, first, rows = instruction.constants[0], instruction.constants[1], instruction.rows
    size, is_float = item_size(call, number), holds_floats(call, number)
    words, singles, flags = (
        argument(call, number, np.int64),
        argument(call, number, np.float32),
        argument(call, number, np.uint8),
    )
    require(size == 8 or size == (4 if is_float else 1))
    step = row_bytes(call, number) // size
    if instruction.constants[2]:
        offsets = argument(call, number + 1, np.int64)
        require(len(offsets) == rows + 1 and step == 1 and 0 <= offsets[0] <= offsets[rows] <= len(flags) // size)
        first = offsets[0]
        loaded = new_lists(instruction, offsets[rows] - first, is_float)
        for row in range(rows):
            require(offsets[row] <= offsets[row + 1])
            loaded.offsets[row + 1] = offsets[row + 1] - first
    else:
        require(first < step and len(flags) == rows * step * size)
        loaded = new_values(instruction, is_float)
    for i in range(len(loaded.words)):
        at = np.uint64(first + i * step)
        if size == 8:
            loaded.words[i] = words[at]
        elif is_float:
            loaded.floats[i] = singles[at]
        else:
            loaded.words[i] = flags[at]


@compiled
def store(instruction: Instruction, call: int) -> None:
    """The constants are the matrix, the first column and the width. Values take the matrix's type."""
    given, number, first, width = (
        read(instruction, 0),
        instruction.constants[0],
        instruction.constants[1],
        instruction.constants[2],
    )
    size, wants_floats = item_size(call, number), holds_floats(call, number)
    words, doubles = argument(call, number, np.int64), argument(call, number, np.float64)
    singles, flags = argument(call, number, np.float32), argument(call, number, np.uint8)
    columns, step = row_bytes(call, number) // size, width if given.rows > 1 else 0
    require(size == 8 or size == (4 if wants_floats else 1))
    require(first + width <= columns and len(flags) == instruction.rows * columns * size)
    require(len(given.words) == given.rows * width)
    if size == 8 and not (wants_floats or given.is_float):  # Ids, which are most of what is stored.
        for column in range(width):
            for row in range(instruction.rows):
                words[np.uint64(row * columns + first + column)] = given.words[np.uint64(row * step + column)]
        return
    for column in range(width):
        for row in range(instruction.rows):
            at, own = np.uint64(row * columns + first + column), np.uint64(row * step + column)
            if size == 8 and not wants_floats:
                words[at] = truncated(given.floats[own])
            elif size == 8:
                doubles[at] = given.floats[own] if given.is_float else np.float64(given.words[own])
            elif wants_floats:
                singles[at] = np.float32(given.floats[own]) if given.is_float else np.float32(given.words[own])
            else:
                flags[at] = given.words[own] != 0
