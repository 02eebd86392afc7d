"""A program, and the one executor that runs it: for requests, precomputing, updates, training data and the dump.

Native code runs instruction after instruction without the GIL. It returns to Python only for a call-out, such as ONNX
Runtime or work on text, and when an instruction has a fault to report. `assembler.py` writes programs.
"""

import ctypes
import math
import struct
import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np

from rankplane.kernels import codes, library
from rankplane.kernels.codes import ARENA, FAULT, REGISTERS, TICKED, TICKS, Fault, Kernel
from rankplane.tables.columns import Array, Ragged

_FIRST_WORDS, _MOST_WORDS_KEPT = 1 << 15, 1 << 21
# A call-out may run a program of its own.
_ARENAS_A_THREAD = 2
_SETTINGS, _RECORD = struct.Struct("6qd"), struct.Struct("6q")
_FIRST_RECORD, _RECORD_BYTES = 8 * codes.HEADER_WORDS, 8 * codes.RECORD_WORDS
_RUN, _INT64 = int(Kernel.RUN_PROGRAM), np.dtype(np.int64)
# A register's values may lie anywhere, so views of them are cut from one buffer that spans all addresses.
_FIRST_ADDRESS = 64
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(_FIRST_ADDRESS))


def type_code(dtype: Any) -> int:
    return ord(np.dtype(dtype).kind) << 8 | int(np.dtype(dtype).itemsize)


_DTYPES = {type_code(letter): np.dtype(letter) for letter in "?bhilBHILefd"}


class CallOut(NamedTuple):
    function: Callable[..., Any]
    """Takes the frame and the arguments. It returns a sequence for its slots or None, or a generator of pauses."""
    arguments: Sequence[int]
    """A register, or a slot with its bits inverted. A register comes as a view, which is good only during the call."""
    first_slot: int
    step: int
    then: int
    """The instruction to go on with."""


@dataclass(eq=False)
class Loop:
    """A body that runs on some of the rows at a time."""

    slot: int
    start: int = 0
    stop: int = 0


@dataclass(eq=False)
class Program:
    """Never changed, so any number of threads may run it at once."""

    slots: list[Any]
    """What each frame's slots begin as."""
    call_outs: Sequence[CallOut | None]
    """By instruction."""
    handlers: Mapping[int, CallOut]
    """For the faults of instructions."""
    rescues: Mapping[int, tuple[type[Exception], Loop]]
    """For the instructions whose error their loop deals with, by running again on fewer rows."""
    inputs: Sequence[int]
    steps: Sequence[tuple[str, str]]
    """The node and stage of each stretch that is timed by itself."""
    listing: str
    constants: object
    """Keeps alive what the code has the addresses of."""

    def __post_init__(self) -> None:
        self.register_words = codes.HEADER_WORDS + codes.RECORD_WORDS * len(self.call_outs)
        self.slots[TICKS] = np.zeros(len(self.steps))

    def __str__(self) -> str:
        return self.listing

    def evaluate(self, *inputs: Any) -> list[Any]:
        """Runs it from start to end. Gives copies of the values that `Assembler.returns` was told."""
        frame = Frame(self, None, {})
        for slot, value in zip(self.inputs, inputs, strict=True):
            frame.slots[slot] = value
        deque(frame.run(0, len(self.call_outs)), 0)
        outputs: list[Any] = frame.results[None]
        return outputs


class _Spares(threading.local):
    def __init__(self) -> None:
        self.memory: list[tuple[Array, Array]] = []
        """Registers and an arena. A worker uses the same for one request after another."""


_spares = _Spares()


class Frame:
    """One run of a program. One thread at a time has it."""

    __slots__ = ("context", "deadline", "helped_seconds", "memos", "program", "results", "slots", "words")

    def __init__(
        self,
        program: Program,
        context: Any,
        results: dict[Any, Any],
        settings: tuple[int, bool, bool, bool] = (0, False, False, False),
        piece_seconds: float = math.inf,
    ) -> None:
        """`settings` are the header's first words. A loop's rows run together if they should take `piece_seconds`."""
        self.program, self.context, self.results = program, context, results
        self.deadline, self.helped_seconds = math.inf, 0.0
        self.memos: dict[Any, Any] = {}
        """What call-outs keep from one batch for the next."""
        spare, size = _spares.memory, program.register_words
        registers, arena = spare.pop() if spare else (np.empty(size, np.int64), np.empty(_FIRST_WORDS, np.int64))
        if len(registers) < size:
            registers = np.empty(size, np.int64)
        self.words: Any = registers.data
        _SETTINGS.pack_into(self.words, 0, *settings, 0, -1, piece_seconds)
        self.slots = slots = program.slots.copy()
        slots[REGISTERS], slots[ARENA], slots[TICKS] = registers, arena, slots[TICKS].copy()

    @property
    def fault(self) -> list[int]:
        """For a handler: the code, two numbers, and how many faults the instruction had."""
        return list(self.words[FAULT : FAULT + 4])

    def run(self, pc: int, stop: int) -> Generator[None, None, None]:
        """It pauses between the slices of long work, and before each stretch once the deadline has passed."""
        program, slots, words, enter = self.program, self.slots, self.words, (library.loaded or library.load())[0]
        call_outs, rescue = program.call_outs, None
        while pc < stop:
            if (now := monotonic()) > self.deadline:
                yield
            if (call_out := rescue or call_outs[pc]) is None:
                pc = enter(_RUN, slots, pc | stop << 32)
                if pc < 0:
                    pc = self._grow()
                    continue
                if not words[FAULT]:
                    continue
                if (call_out := program.handlers.get(pc)) is None:
                    pc += 1
                    continue
            function, arguments, first_slot, step, then = call_out
            if step > words[TICKED]:
                words[TICKED], slots[TICKS][step] = step, now
            given, rescue = [], None
            for place in arguments:
                if place < 0:
                    given.append(slots[~place])
                    continue
                at, count, offsets, rows, type_, width = _RECORD.unpack_from(
                    words, _FIRST_RECORD + place * _RECORD_BYTES
                )
                view: Any = np.ndarray(
                    (count // width, width) if width else count, _DTYPES[type_], _MEMORY, at - _FIRST_ADDRESS
                )
                given.append(
                    Ragged(np.ndarray(rows + 1, _INT64, _MEMORY, offsets - _FIRST_ADDRESS), view) if offsets else view
                )
            try:
                outputs = function(self, *given)
            except Exception as error:
                caught, loop = program.rescues.get(pc, ((), None))
                if not (loop and isinstance(error, caught) and slots[loop.slot] is None):
                    raise
                pc, rescue = loop.start, program.handlers[loop.start]
                continue
            if type(outputs) is GeneratorType:
                yield from outputs
            elif outputs:
                slots[first_slot : first_slot + len(outputs)] = outputs
            pc = then
        if stop == len(call_outs) and len(slots[ARENA]) <= _MOST_WORDS_KEPT and len(_spares.memory) < _ARENAS_A_THREAD:
            _spares.memory.append((slots[REGISTERS], slots[ARENA]))

    def run_batch(self, loop: Loop, places: Array) -> None:
        """Runs a loop's body on these of its rows, of which there is at least one."""
        self.slots[loop.slot] = places
        try:
            deque(self.run(loop.start, loop.stop), 0)
        finally:
            self.slots[loop.slot] = None

    def run_shard(self, loop: Loop, batches: Sequence[Array]) -> None:
        """Safe on several threads at once, while the frame itself waits. Each works in an arena of its own."""
        shard = Frame(self.program, self.context, self.results)
        registers, arena, size = (
            shard.slots[REGISTERS],
            shard.slots[ARENA],
            codes.HEADER_WORDS + codes.RECORD_WORDS * loop.start,
        )
        registers[:size], registers[codes.TOP] = self.slots[REGISTERS][:size], 0
        shard.slots = [registers, arena, *self.slots[ARENA + 1 :]]
        for places in batches:
            shard.run_batch(loop, places)
        deque(shard.run(len(self.program.call_outs), len(self.program.call_outs)), 0)  # which gives its arena back

    def keep(self, value: object) -> None:
        """Until the run is over."""
        self.slots.append(value)

    def _grow(self) -> int:
        """Returns the instruction that found no room. What the old arena holds stays where it is."""
        code, wanted, *_ = self.fault
        pc: int = self.words[codes.PC]
        if code != Fault.ARENA_FULL:
            line = next(line for line in self.program.listing.splitlines() if line.split()[0] == str(pc))
            raise library.KernelError(f"an instruction was given values that do not fit: {line.strip()}")
        self.keep(self.slots[ARENA])
        self.slots[ARENA], self.words[codes.TOP] = np.empty(2 * max(len(self.slots[ARENA]), wanted // 8), np.int64), 0
        return pc


def copied(value: Any) -> Any:
    """Of a register's view, to outlast the call-out."""
    if type(value) is Ragged:
        return Ragged(value.offsets.copy(), value.values.copy())
    return value.copy() if type(value) is np.ndarray else value
