"""A routine's registers, all of which lie in one array of words that its caller owns."""

from typing import Any, NamedTuple

import numpy as np

from rankplane.kernels.codes import COUNT, END, FIRST_REGISTER, IS_FLOAT, OFFSETS, REGISTER_WORDS, ROWS, START, TOP
from rankplane.kernels.source.native import address_of, compiled, inlined, require, view


class Instruction(NamedTuple):
    memory: Any
    register: int
    """The one to fill."""
    rows: int
    inputs: Any
    constants: Any


class Register(NamedTuple):
    words: Any
    floats: Any
    """The same memory as `words`."""
    offsets: Any
    """Empty for single values."""
    rows: int
    is_float: bool


@inlined
def as_floats(words: Any) -> Any:
    return view(address_of(words), 8 * len(words), np.float64)


@compiled
def record_of(register: int) -> int:
    return FIRST_REGISTER + register * REGISTER_WORDS


@compiled
def _register(memory: Any, register: int) -> Register:
    at = record_of(register)
    start, first_offset, rows = memory[at + START], memory[at + OFFSETS], memory[at + ROWS]
    words = memory[start : start + memory[at + COUNT]]
    offsets = memory[first_offset : first_offset + (rows + 1 if first_offset else 0)]
    return Register(words, as_floats(words), offsets, rows, memory[at + IS_FLOAT] != 0)


@compiled
def read(instruction: Instruction, number: int) -> Register:
    """One of its inputs, which has a row for each of the instruction's, or one for them all."""
    require(number < len(instruction.inputs))
    register = _register(instruction.memory, instruction.inputs[number])
    require(register.rows == instruction.rows or register.rows == 1)
    return register


@compiled
def span(register: Register, row: int) -> tuple[int, int]:
    """Where a row's values are. A single value counts as a list of one."""
    own = 0 if register.rows == 1 else row
    return (register.offsets[own], register.offsets[own + 1]) if len(register.offsets) else (own, own + 1)


@compiled
def _claim(memory: Any, words: int) -> Any:
    """When memory runs out, TOP tells the caller how much more to come back with."""
    require(words >= 0)
    memory[TOP] += words
    require(memory[TOP] <= len(memory))
    return memory[TOP] - words


@compiled
def _describe(instruction: Instruction, count: int, first_offset: int, is_float: bool) -> Register:
    memory, at = instruction.memory, record_of(instruction.register)
    memory[at + START], memory[at + COUNT], memory[at + OFFSETS] = _claim(memory, count), count, first_offset
    memory[at + ROWS], memory[at + IS_FLOAT], memory[at + END] = instruction.rows, is_float, memory[TOP]
    return _register(memory, instruction.register)


@compiled
def new_values(instruction: Instruction, is_float: bool) -> Register:
    return _describe(instruction, instruction.rows, 0, is_float)


@compiled
def new_lists(instruction: Instruction, count: int, is_float: bool) -> Register:
    """With room for `count` values. The caller writes where each row ends."""
    lists = _describe(instruction, count, _claim(instruction.memory, instruction.rows + 1), is_float)
    lists.offsets[0] = 0
    return lists


@compiled
def new_like(instruction: Instruction, like: Register, is_float: bool) -> Register:
    """With a place for each value of an input."""
    require(like.rows == instruction.rows)
    first_offset = (address_of(like.offsets) - address_of(instruction.memory)) // 8 if len(like.offsets) else 0
    return _describe(instruction, len(like.words), first_offset, is_float)


@compiled
def shorten(instruction: Instruction, count: int) -> None:
    instruction.memory[record_of(instruction.register) + COUNT] = count


@compiled
def count_up_to(ascending: Any, start: int, stop: int, value: Any) -> int:
    """The place after the last element of ascending[start:stop] that is not above the value."""
    while start < stop:
        middle = (start + stop) >> 1
        if ascending[np.uint64(middle)] <= value:
            start = middle + 1
        else:
            stop = middle
    return start
