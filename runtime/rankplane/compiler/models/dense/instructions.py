"""A program for the dense kernel. Each number that it computes for a row has an id, and at the end gets a slot."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankplane.compiler.models.calls import KernelCall
from rankplane.engine.models.plan import Buffer
from rankplane.kernels.codes import DENSE_BLOCK, DENSE_PANEL, DENSE_WEIGHTS, FIRST_DENSE_MATRIX, DenseOp, Kernel
from rankplane.tables.columns import Array

# The kernel reads all weights again for each block of candidates, which is quick only while they stay in the cache.
_MOST_WEIGHT_BYTES = 1 << 20
_MOST_SLOTS = 8192
_MOST_OPERANDS = 400_000
# A request's own part fills one lane of the vectors, so ONNX Runtime is faster past this many of their operations.
_MOST_OPERATIONS_ALONE = 100_000


class UnsuitedError(Exception):
    """ONNX Runtime keeps the node, because the kernel cannot run it or would be slower."""


class _Instruction(NamedTuple):
    op: DenseOp
    results: Array
    operands: Array
    """A row for each result, or for a product one row for all."""
    once: bool
    source: str | Array = ""
    """The input that it reads, or its own weights."""
    offset: int = 0
    stride: int = 0


class DenseProgram:
    def __init__(self, has_one_row: bool) -> None:
        self._instructions: list[_Instruction] = []
        self._is_shared = np.zeros(0, bool)
        """By id: whether it is the same for every row."""
        self._has_one_row = has_one_row
        self._spent = np.zeros(3, np.int64)

    def load(self, name: str, size: int, is_shared: bool) -> Array:
        return self._add(DenseOp.LOAD, size, np.zeros((size, 0), np.int64), is_shared, name)

    def constant(self, values: Array | float) -> Array:
        bits, places = np.unique(np.asarray(values, np.float32).view(np.int32), return_inverse=True)
        ids = self._add(DenseOp.LOAD, len(bits), np.zeros((len(bits), 0), np.int64), True, bits.view(np.float32))
        return np.asarray(ids[places]).reshape(np.shape(values))

    def apply(self, op: DenseOp, *operands: Array) -> Array:
        """Element by element, with broadcasting."""
        return self.reduce(op, np.stack(np.broadcast_arrays(*operands), axis=-1))

    def reduce(self, op: DenseOp, operands: Array) -> Array:
        """The last axis holds each result's operands."""
        self._spend(operands=operands.size, operations=operands.size)
        rows = operands.reshape(-1, operands.shape[-1])
        return self._add(op, len(rows), rows, self._is_shared[rows].all()).reshape(operands.shape[:-1])

    def dot(self, left: Array, right: Array) -> Array:
        """Along the last axis, with broadcasting."""
        if np.broadcast(left, right).size > _MOST_OPERANDS:
            raise UnsuitedError
        pairs = np.stack(np.broadcast_arrays(left, right), axis=-1)
        return self.reduce(DenseOp.DOT, pairs.reshape(*pairs.shape[:-2], -1))

    def product(self, left: Array, weights: Array) -> Array:
        """Ids [..., k] times the constant [k, n]."""
        self._spend(weights.size * 4, left.size, left.size * weights.shape[1])
        return self._in_panels(DenseOp.PRODUCT, left, weights.astype(np.float32))

    def integer_product(self, left: Array, scale: float, zero: int, weights: Array, scales: Array) -> Array:
        """As `product`, with the left side rounded to uint8, and int8 weights that have a scale for each column."""
        self._spend(weights.size, left.size, left.size * weights.shape[1] // 4)
        width, padding = weights.shape[1], -len(weights) % 4
        fours = np.pad(left, [(0, 0)] * (left.ndim - 1) + [(0, padding)], "edge").reshape(*left.shape[:-1], -1, 4)
        settings = self.constant(np.array([1 / scale, zero, -zero, 255 - zero]))
        words = self.apply(DenseOp.QUANTISE, *np.moveaxis(fours, -1, 0), *settings)
        packed = np.pad(weights, [(0, padding), (0, 0)]).reshape(-1, 4, width).mT.copy().view(np.int32)[..., 0]
        starts = (-zero * weights.sum(axis=0, dtype=np.int64)).astype(np.int32)
        scaled = np.broadcast_to(np.float32(scale) * scales, width).astype(np.float32).view(np.int32)
        return self._in_panels(DenseOp.INTEGER_PRODUCT, words, np.vstack([starts, packed, scaled]).view(np.float32))

    def product_with_input(self, left: Array, right: Array, floats: Sequence[str]) -> Array | None:
        """Ids [..., k] times ids [k, n], if those lie in that order in one of the request's inputs among `floats`."""
        for each in self._instructions:
            if each.op is DenseOp.LOAD and each.once and isinstance(each.source, str) and each.source in floats:
                offset = int(right[0, 0] - each.results[0])
                if offset >= 0 and np.array_equal(each.results[offset : offset + right.size], right.ravel()):
                    self._spend(operands=left.size, operations=left.size * right.shape[1])
                    return self._products(DenseOp.PRODUCT, left, right.shape[1], each.source, offset, right.shape[1])
        return None

    def _in_panels(self, op: DenseOp, left: Array, weights: Array) -> Array:
        """The last panel is filled up, which is quicker than two or more columns by themselves."""
        width, padding = weights.shape[1], -weights.shape[1] % DENSE_PANEL
        panels = np.pad(weights, [(0, 0), (0, padding)]).reshape(len(weights), -1, DENSE_PANEL).swapaxes(0, 1)
        computed = width if width % DENSE_PANEL == 1 else width + padding
        return self._products(op, left, computed, panels.ravel(), 0, DENSE_PANEL)[..., :width]

    def _products(self, op: DenseOp, left: Array, width: int, source: str | Array, *place: int) -> Array:
        rows = left.reshape(-1, 1, left.shape[-1])
        results = [self._add(op, width, row, self._is_shared[row].all(), source, *place) for row in rows]
        return np.reshape(results, (*left.shape[:-1], width))

    def _spend(self, weight_bytes: int = 0, operands: int = 0, operations: int = 0) -> None:
        spent = self._spent + np.array([weight_bytes, operands, operations * self._has_one_row])
        if not operands or (spent > (_MOST_WEIGHT_BYTES, _MOST_OPERANDS, _MOST_OPERATIONS_ALONE)).any():
            raise UnsuitedError
        self._spent = spent

    def _add(
        self, op: DenseOp, count: int, operands: Array, once: object, source: str | Array = "", *place: int
    ) -> Array:
        results = len(self._is_shared) + np.arange(count)
        self._is_shared = np.append(self._is_shared, np.full(count, bool(once)))
        self._instructions.append(_Instruction(op, results, operands, bool(once), source, *place))
        return results

    def finish(self, outputs: Sequence[Array]) -> tuple[KernelCall, list[str]]:
        """The call that stores these ids, and the names of its inputs."""
        stores = [_Instruction(DenseOp.STORE, np.zeros(0, np.int64), ids.reshape(1, -1), False) for ids in outputs]
        kept = sorted(self._needed(outputs), key=lambda each: not each.once) + stores
        slot_of, slot_count = self._assign_slots(kept)
        inputs = list(dict.fromkeys(each.source for each in kept if isinstance(each.source, str) and each.source))
        code, slots, weights, places = [], [], [], dict[int, int]()
        first, stored, next_output = 0, 0, FIRST_DENSE_MATRIX
        for op, results, operands, once, source, offset, stride in kept:
            if op is DenseOp.STORE:
                array, next_output = next_output, next_output + 1
            elif isinstance(source, str):
                array = FIRST_DENSE_MATRIX + len(outputs) + inputs.index(source) if source else 0
            else:
                if id(source) not in places:  # The same weights serve every step of a sequence.
                    places[id(source)] = stored
                    weights.append(source.view(np.int32))
                    stored += len(weights[-1])
                array, offset = DENSE_WEIGHTS, offset + places[id(source)]
            code.append((op, once, first, len(results), operands.shape[1], array, offset, stride))
            slots += [slot_of[results], slot_of[operands].ravel()]
            first += results.size + operands.size
        table = np.concatenate([*weights, np.zeros(1, np.int32)]).view(np.float32)[None]
        buffers = [Buffer("float32", DENSE_BLOCK, rows=slot_count), *(Buffer("float32", ids.size) for ids in outputs)]
        tables: list[Array] = [np.array(code, np.int64), np.concatenate(slots).astype(np.uint16), table]
        return KernelCall(Kernel.RUN_DENSE, tables, buffers), inputs

    def _needed(self, outputs: Sequence[Array]) -> list[_Instruction]:
        """The instructions, without the results that no output depends on."""
        is_read, kept = np.zeros(len(self._is_shared), bool), []
        for ids in outputs:
            is_read[ids] = True
        for each in reversed(self._instructions):
            (wanted,) = np.nonzero(is_read[each.results])
            if not len(wanted):
                continue
            if each.op > DenseOp.INTEGER_PRODUCT:
                kept.append(each._replace(results=each.results[wanted], operands=each.operands[wanted]))
            else:
                kept.append(_with_columns(each, int(wanted[0]), int(wanted[-1]) + 1))
            is_read[kept[-1].operands] = True
        return kept[::-1]

    def _assign_slots(self, instructions: Sequence[_Instruction]) -> tuple[Array, int]:
        """A slot is used again after its last reader, so that few are needed and they stay in the cache."""
        slot_of, last_reader = np.zeros((2, len(self._is_shared)), np.int64)
        for number, each in enumerate(instructions):
            last_reader[each.results] = last_reader[each.operands] = number
            if not each.once:  # what was computed once must last for the next block
                last_reader[each.operands[self._is_shared[each.operands]]] = -1
        free: list[int] = []
        count = 0
        for number, each in enumerate(instructions):
            lacking = max(0, len(each.results) - len(free))
            free[:0], count = range(count + lacking - 1, count - 1, -1), count + lacking
            slot_of[each.results] = [free.pop() for _ in each.results]
            touched = np.union1d(each.results, each.operands)
            free += slot_of[touched[last_reader[touched] == number]].tolist()[::-1]
        if count > _MOST_SLOTS:
            raise UnsuitedError
        return slot_of, count


def _with_columns(whole: _Instruction, start: int, stop: int) -> _Instruction:
    """A load or a product for only these neighbouring columns, or for the panels that have them."""
    step = 1
    if whole.stride == DENSE_PANEL:
        start, stop = start - start % DENSE_PANEL, stop + -stop % DENSE_PANEL
        step = whole.operands.shape[1] + 2 * (whole.op is DenseOp.INTEGER_PRODUCT)
    return whole._replace(results=whole.results[start:stop], offset=whole.offset + start * step)
