"""Computes all the crosses of a request value with an item value at once.

There are usually dozens, and one at a time they would cost far more in calls to numpy than in arithmetic.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rankplane.columns import INTS, Array, Scope
from rankplane.compiler.features import hashing, lists, numeric
from rankplane.compiler.features.blocks import Placed
from rankplane.compiler.features.program import Operands, Results
from rankplane.compiler.features.terms import Spread, Term


class FusibleCross(NamedTuple):
    placed: Placed
    request: Term
    item: Term
    buckets: int
    pad: int
    offset: int


def as_fusible(placed: Placed) -> FusibleCross | None:
    term, pad, offset = placed.term, 0, 0
    while isinstance(term.step, numeric.Shift):
        offset, term = offset + term.step.offset, term.inputs[0]
    if isinstance(term.step, lists.Pad):
        pad, term = int(term.step.pad), term.inputs[0]
    if not (isinstance(term.step, hashing.Bucket) and isinstance(join := term.inputs[0].step, hashing.Join)):
        return None
    sides = term.inputs[0].inputs
    request = [side.inputs[0] for side in sides if isinstance(side.step, Spread)]
    item = [side for side in sides if side.scope is Scope.ITEM and not side.listed]
    if not (request and item and placed.slot.part == INTS) or (request[0].listed and join.limit < placed.slot.width):
        return None
    return FusibleCross(placed, request[0], item[0], term.step.buckets, pad, offset)


class RequestSide(NamedTuple):
    """A row for each of the block's fused columns."""

    bits: Array
    padding: list[int]
    """The rows that are past the end of their list."""


class FusedCrosses:
    """Works on a matrix with a row for each column of the block, which gives numpy long inner loops."""

    def __init__(self, crosses: Sequence[FusibleCross], places: Mapping[Term, int], operands: Operands) -> None:
        crosses = sorted(crosses, key=lambda cross: cross.buckets)
        self._requests = [(places[cross.request], cross.placed.slot.width) for cross in crosses]
        self._matrix = operands.locate(crosses[0].item)[0]
        by_row = [cross for cross in crosses for _ in range(cross.placed.slot.width)]
        self._item_columns = np.array([operands.locate(cross.item)[1] for cross in by_row])
        self._pads = np.array([[cross.pad] for cross in by_row])
        self._offsets = np.array([[cross.offset] for cross in by_row]) if any(c.offset for c in crosses) else None
        buckets = [cross.buckets for cross in by_row]
        self._moduli = [(n, slice(buckets.index(n), buckets.index(n) + buckets.count(n))) for n in set(buckets)]
        columns = [cross.placed.slot.start + index for cross in crosses for index in range(cross.placed.slot.width)]
        span = range(columns[0], columns[0] + len(columns))
        self._columns = slice(span.start, span.stop) if columns == list(span) else np.array(columns)

    def request_side(self, results: Results) -> RequestSide:
        bits: list[int] = []
        padding: list[int] = []
        for place, width in self._requests:
            value = results[place]
            if width == 1 and type(value) is int:
                bits.append(value)
                continue
            end = len(bits) + width
            bits += value[:width] if type(value) is list else [value]
            padding += range(len(bits), end)
            bits += [0] * (end - len(bits))
        return RequestSide(np.array(bits, np.uint64)[:, None], padding)

    def write(self, request: RequestSide, operands: Mapping[str, Array], ints: Array) -> None:
        bits = operands[self._matrix].T.take(self._item_columns, axis=0)
        bits ^= request.bits
        hashing.scramble_in_place(bits)
        for buckets, rows in self._moduli:
            hashing.remainder(bits[rows], buckets, out=bits[rows])
        ids = bits.view(np.int64)
        if request.padding:
            padding = np.array(request.padding)
            ids[padding] = self._pads[padding]
        if self._offsets is not None:
            ids += self._offsets
        ints[:, self._columns] = ids.T
