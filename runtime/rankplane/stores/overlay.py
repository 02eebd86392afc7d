"""What changed since the snapshot, kept in slots that are written once and then published.

Slot s is row `snapshot rows + s`. An update takes a fresh slot, so a request that has found its rows reads one
version of each item from start to end, and takes no lock. A replaced slot is used again only once every
reader that could have found it has finished. One thread at a time may write.
"""

import marshal
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import compress, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rankplane.stores.table import Keys, MappedTable
from rankplane.tables.columns import Array, named

Key = int | str

# For replaced versions that slow requests still read. At 20,000 updates a second they last for 12 s.
SPARE_SLOTS = 240_000
# What Python takes beside the content, for a slot and for a key that the snapshot lacks.
_SLOT_BYTES, _KEY_BYTES = 64, 160
_BLOCK_SLOTS = 4096
_VACANT = marshal.dumps((0, {}))


class Epoch:
    """Readers hold the epoch in which they began. Each batch of updates ends one."""

    def __init__(self) -> None:
        self.keeps: list[object] = []
        """What its readers may still be using: outgrown arrays, and the next epoch with all that it keeps."""


class ItemVersion(NamedTuple):
    """An item as a row of the snapshot, or -1 for none, and the fields that differ from it."""

    base: int
    patch: dict[str, Any]


class Overlay:
    def __init__(self, table: MappedTable) -> None:
        self.bytes = 0
        self.has_deleted = False
        self.rows = 0
        """How many items have a slot."""
        self.slots = 0
        """How many have ever been written."""
        self._blocks: list[Array] = []
        """Each slot's version, as bytes. A full garbage collection would walk a list of them, and hold up requests for
        50 ms a million. It does not look inside arrays, and small ones never have to be copied."""
        self._table = table
        # The current row of each snapshot row. The extra entry is where an unknown key's -1 points.
        self.current = np.append(np.arange(table.rows, dtype=np.int32), np.int32(-1))
        self.added: dict[str, int] = {}
        """The rows of keys that the snapshot lacks, with -1 for a deleted one."""
        self._free: list[int] = []
        self._resting: deque[tuple[weakref.ref[Epoch], Array]] = deque()

    def find(self, keys: Keys) -> Array:
        return self.locate(keys)[1]

    def locate(self, keys: Keys) -> tuple[Array, Array]:
        """Each key's row in the snapshot, and its current row."""
        bases = self._table.find(keys)
        rows = self.current.take(bases).astype(np.int64)
        if self.added:
            self.find_added(keys, rows, np.flatnonzero(bases < 0))
        return bases, rows

    def find_added(self, keys: Keys, rows: Array, places: Array) -> None:
        """Fills in the rows at those places."""
        rows[places] = [self.added.get(name, -1) for name in _names(keys, places)]

    def is_deleted(self, keys: Keys) -> Array:
        bases = self._table.find(keys)
        deleted: Array = self.current.take(bases) < 0
        unknown = np.flatnonzero(bases < 0)
        deleted[unknown] = [self.added.get(name, 0) < 0 for name in _names(keys, unknown)]
        return deleted

    def version(self, row: int) -> ItemVersion:
        slot = row - self._table.rows
        return named(ItemVersion, (row, {}) if slot < 0 else marshal.loads(self.packed(slot)))

    def packed(self, slot: int) -> bytes:
        version: bytes = self._blocks[slot // _BLOCK_SLOTS][slot % _BLOCK_SLOTS]
        return version

    def reclaim(self) -> None:
        while self._resting and self._resting[0][0]() is None:
            for slot in self._resting.popleft()[1].tolist():
                self.bytes -= len(self.packed(slot)) - len(_VACANT)
                self._blocks[slot // _BLOCK_SLOTS][slot % _BLOCK_SLOTS] = _VACANT
                self._free.append(slot)

    def has_spare(self, count: int) -> bool:
        """Whether that many more replaced versions may wait for their readers."""
        self.reclaim()
        return self.slots - len(self._free) - self.rows + count <= SPARE_SLOTS

    def store(self, versions: Sequence[ItemVersion]) -> Array:
        """Gives the slots, which no reader can find until they are published."""
        packed = [marshal.dumps((base, patch)) for base, patch in versions]
        slots = [self._free.pop() for _ in range(min(len(packed), len(self._free)))]
        fresh = range(self.slots, self.slots + len(packed) - len(slots))
        self.bytes += sum(map(len, packed)) - len(_VACANT) * len(slots) + _SLOT_BYTES * len(fresh)
        while len(self._blocks) * _BLOCK_SLOTS < fresh.stop:
            self._blocks.append(np.empty(_BLOCK_SLOTS, object))
        slots += fresh
        for slot, version in zip(slots, packed, strict=True):
            self._blocks[slot // _BLOCK_SLOTS][slot % _BLOCK_SLOTS] = version
        self.slots = fresh.stop
        return np.array(slots, np.int64)

    def publish(self, keys: Sequence[Key], bases: Array, old_rows: Array, rows: Array, ending: Epoch) -> None:
        """Row -1 deletes. The old rows wait for the readers of `ending` and of the epochs before it."""
        known = bases >= 0
        self.has_deleted = self.has_deleted or bool((rows < 0).any())
        self.current[bases[known]] = rows[known]
        for i in np.flatnonzero(~known).tolist():
            if (name := str(keys[i])) not in self.added:
                self.bytes += _KEY_BYTES + len(name)
            self.added[name] = int(rows[i])
        replaced = old_rows[old_rows >= self._table.rows] - self._table.rows
        self._resting.append((weakref.ref(ending), replaced))
        self.rows += int((rows >= self._table.rows).sum()) - len(replaced)


def _names(keys: Keys, positions: Array) -> list[str]:
    picked = keys[positions].tolist() if isinstance(keys, np.ndarray) else [keys[i] for i in positions.tolist()]
    return list(map(str, picked))


def patched(
    table: MappedTable, bases: Array, patches: dict[int, dict[str, Any]], fields: Sequence[str]
) -> pa.RecordBatch:
    """The snapshot's rows as a batch, with patches laid over some positions."""
    batch = table.take(bases, fields)
    touched = set[str]().union(*patches.values())
    if touched.isdisjoint(fields):
        return batch
    columns = batch.columns
    for number, name in enumerate(fields):
        if name in touched:
            has_it = list(map(dict.__contains__, patches.values(), repeat(name)))
            column = pa.array(list(map(itemgetter(name), compress(patches.values(), has_it))), columns[number].type)
            if len(column) < len(bases):
                positions = list(compress(patches, has_it))
                column = pa.concat_arrays([columns[number], column]).take(_replacing(len(bases), positions))
            columns[number] = column
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def _replacing(rows: int, positions: list[int]) -> Array:
    """The order that puts rows appended after the first `rows` in the place of those at `positions`."""
    order = np.arange(rows)
    order[positions] = np.arange(rows, rows + len(positions))
    return order
