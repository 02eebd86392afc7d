"""Steps on fingerprints. They give TensorFlow's values for to_hash_bucket_fast and sparse.cross_hashed.

TensorFlow joins fingerprints a and b as scramble(a ^ premix(b)). Keeping the two halves apart lets the premix of an
item's side be stored, so that only the scramble is left to do for each candidate.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from rankplane.columns import Array
from rankplane.compiler.features.terms import Elementwise
from rankplane.engine.features.column import Column, offsets_of, positions
from rankplane.engine.features.reading import MASK

CROSS_SEED = 0xDECAFCAFFE
_MULTIPLIER = 0xC6A4A7935BD1E995
_MULTIPLIER_64, _SHIFT_64 = np.uint64(_MULTIPLIER), np.uint64(47)


def scramble(bits: int) -> int:
    bits = bits * _MULTIPLIER & MASK
    bits = (bits ^ bits >> 47) * _MULTIPLIER & MASK
    return bits ^ bits >> 47


def scramble_in_place(bits: Array) -> Array:
    bits *= _MULTIPLIER_64
    shifted = bits >> _SHIFT_64
    bits ^= shifted
    bits *= _MULTIPLIER_64
    bits ^= np.right_shift(bits, _SHIFT_64, out=shifted)
    return bits


def remainder(bits: Array, buckets: int, out: Array | None = None) -> Array:
    """numpy divides by a constant several times faster than it takes the remainder."""
    divisor = np.uint64(buckets)
    result: Array
    if buckets & (buckets - 1) == 0:
        result = np.bitwise_and(bits, np.uint64(buckets - 1), out=out)
    else:
        result = np.subtract(bits, bits // divisor * divisor, out=out)
    return result.view(np.int64)


@dataclass(frozen=True)
class Premix(Elementwise):
    def value(self, value: int) -> int:
        value = value * _MULTIPLIER & MASK
        return ((value ^ value >> 47) * _MULTIPLIER & MASK) ^ _MULTIPLIER

    def array(self, values: Array) -> Array:
        values = values * _MULTIPLIER_64
        mixed: Array = ((values ^ values >> _SHIFT_64) * _MULTIPLIER_64) ^ _MULTIPLIER_64
        return mixed


@dataclass(frozen=True)
class Seeded(Elementwise):
    """Joins a premixed fingerprint to the seed."""

    seed: int

    def value(self, value: int) -> int:
        return scramble(value ^ self.seed)

    def array(self, values: Array) -> Array:
        return scramble_in_place(values ^ np.uint64(self.seed))


@dataclass(frozen=True)
class Join:
    """Joins each fingerprint on the left to each premixed one on the right, and keeps the first `limit` pairs."""

    limit: int

    def one(self, left: Any, right: Any) -> Any:
        if type(left) is not list and type(right) is not list:
            return scramble(left ^ right)
        lefts, rights = (side if type(side) is list else [side] for side in (left, right))
        return list(islice((scramble(a ^ b) for a in lefts for b in rights), self.limit))

    def many(self, left: Column, right: Column) -> Column:
        if left.offsets is None and right.offsets is None:
            return Column(scramble_in_place(left.values ^ right.values))
        lengths = np.minimum(left.lengths() * right.lengths(), self.limit)
        in_left, in_right = np.divmod(positions(lengths), np.repeat(right.lengths(), lengths))
        lefts = left.values[np.repeat(left.bounds()[:-1], lengths) + in_left]
        rights = right.values[np.repeat(right.bounds()[:-1], lengths) + in_right]
        return Column(scramble_in_place(lefts ^ rights), offsets_of(lengths))


@dataclass(frozen=True)
class Bucket(Elementwise):
    buckets: int

    def one(self, value: Any) -> Any:
        buckets = self.buckets
        return [each % buckets for each in value] if type(value) is list else value % buckets

    def array(self, values: Array) -> Array:
        return remainder(values, self.buckets)


@dataclass(frozen=True)
class Vocabulary(Elementwise):
    """Known values count from 1. Any other is 0, or one of `buckets` further ids."""

    digests: tuple[int, ...]
    buckets: int

    @cached_property
    def _table(self) -> dict[int, int]:
        return {digest: index for index, digest in enumerate(self.digests, 1)}

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        digests = np.array(self.digests, np.uint64)
        order = digests.argsort()
        return digests[order], order + 1

    def value(self, value: int) -> int:
        return self._table.get(value) or (len(self.digests) + 1 + value % self.buckets if self.buckets else 0)

    def array(self, values: Array) -> Array:
        digests, ids = self._sorted
        at = digests[:-1].searchsorted(values)
        unknown = len(digests) + 1 + remainder(values, self.buckets) if self.buckets else 0
        return np.where(digests[at] == values, ids[at], unknown)
