"""A stored perfect hash from 64-bit keys to rows. A look-up is three gathers, with no probing loop.

A key's hash picks a bucket, and the bucket's multiplier sends it to a slot. Building tries multipliers until all
the keys of a bucket land on free slots, as in hash-and-displace schemes.
"""

from collections.abc import Iterable
from pathlib import Path

import farmhash
import numpy as np

from rankplane.kernels.assembler import Assembler, Value
from rankplane.kernels.codes import INDEX_MIX, INDEX_REMIX, Kernel
from rankplane.kernels.library import call
from rankplane.storage.pages import prefault
from rankplane.stores.column_files import map_file
from rankplane.tables.columns import Array

_WORD = 2**64 - 1
_FILES = ("index.multipliers", "index.slots", "index.keys")


def text_codes(keys: Iterable[str]) -> Array:
    """Text keys are indexed by their fingerprints."""
    return np.fromiter(map(farmhash.fingerprint64, keys), np.uint64).view(np.int64)


def build_index(codes: Array, folder: Path) -> None:
    """`codes` are distinct int64s, one a row."""
    bits = max(len(codes) - 1, 1).bit_length()
    multipliers, slots = np.zeros(1 << bits, np.uint64), np.full(2 << bits, -1, np.int32)
    hashes, rows = _mixed(codes), np.arange(len(codes), dtype=np.int32)
    failed = np.zeros(len(multipliers), bool)
    random = np.random.default_rng(0)
    while len(rows):
        multiplier = random.integers(2**64, dtype=np.uint64) | np.uint64(1)
        buckets = (hashes >> (64 - bits)).view(np.int64)
        # Without the addition, a hash of zero could only ever go to slot zero.
        wanted = ((hashes + multiplier) * multiplier >> (63 - bits)).view(np.int64)
        free = slots[wanted] < 0
        slots[wanted[free]] = rows[free]
        won = slots[wanted] == rows
        failed[buckets[~won]] = True
        again = failed[buckets]
        slots[wanted[won & again]] = -1
        multipliers[buckets] = multiplier
        failed[buckets] = False
        hashes, rows = hashes[again], rows[again]
    for name, content in zip(_FILES, (multipliers, slots.clip(0), codes), strict=True):
        (folder / name).write_bytes(content.data)


class Index:
    def __init__(self, folder: Path) -> None:
        self._multipliers, self._slots, self._codes = (
            np.frombuffer(map_file(folder / name), dtype)
            for name, dtype in zip(_FILES, (np.uint64, np.int32, np.int64), strict=True)
        )
        self._views = self._multipliers.data, self._slots.data, self._codes.data
        self._shift = 65 - len(self._multipliers).bit_length()

    def find(self, codes: Array) -> Array:
        """The int64 row of each int64 code, or -1."""
        rows = np.empty(len(codes), np.int64)
        arrays = np.ascontiguousarray(codes), self._multipliers, self._slots, self._codes, rows
        call(Kernel.FIND_ROWS, arrays)
        return rows

    def emit(self, code: Assembler, codes: Value) -> Value:
        """`find`, as instructions."""
        rows, tables = code.allocate(codes, np.int64), map(code.constant, (self._multipliers, self._slots, self._codes))
        code.kernel(Kernel.FIND_ROWS, codes, [codes, *tables, rows])
        return rows

    def find_one(self, code: int) -> int:
        """`find` without the cost of making arrays. The code may be signed or not."""
        multipliers, slots, codes = self._views
        mixed = code * INDEX_MIX & _WORD
        mixed = (mixed ^ mixed >> 32) * INDEX_REMIX & _WORD
        multiplier = multipliers[mixed >> self._shift]
        row = slots[((mixed + multiplier) * multiplier & _WORD) >> self._shift - 1]
        return row if codes[row] in (code, code - 2**64) else -1

    def prefault(self) -> None:
        for view in self._views:
            prefault(view)


def _mixed(codes: Array) -> Array:
    """One to one, so that distinct keys can always be told apart."""
    hashes: Array = codes.view(np.uint64) * np.uint64(INDEX_MIX)
    hashes ^= hashes >> np.uint64(32)
    hashes *= np.uint64(INDEX_REMIX)
    return hashes
