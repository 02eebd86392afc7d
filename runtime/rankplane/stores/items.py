"""The item table as requests see it: a mapped snapshot, the overlay of updates, and the columns derived from both."""

import marshal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rankplane.kernels.assembler import Assembler, Handler, Value
from rankplane.kernels.codes import Op
from rankplane.kernels.program import Frame
from rankplane.storage.cache import Cache, folder_bytes
from rankplane.stores.cells import cell_reader
from rankplane.stores.overlay import Epoch, ItemVersion, Key, Overlay, patched
from rankplane.stores.precomputed import Precomputed, find_precomputed
from rankplane.stores.stored_columns import StoredColumns
from rankplane.stores.table import Keys, MappedTable
from rankplane.tables.columns import Array, Columns, PrecomputedColumns

_BACKFILL_ROWS = 1024
# Further items stop being taken a little early, so that those which have a slot can go on changing.
_SHARE_FOR_NEW_ITEMS = 0.8
_SMALL_VERSION_BYTES = 1024
_NONE, _SOME = np.empty(0, np.int32), np.ones(1, np.int32)


class ItemChange(NamedTuple):
    key: Key
    fields: dict[str, Any] | None
    """Values that fit the table's schema, or None to delete the item. Other fields keep theirs."""


class Derived:
    """A derivation attached to the table. Updates keep it current for as long as someone holds it."""

    def __init__(self, items: "ItemTable", derivation: PrecomputedColumns, precomputed: Precomputed | None) -> None:
        self.stored = precomputed is not None
        self.bytes = precomputed.bytes if precomputed else 0
        self.derivation = derivation
        self.columns = StoredColumns(precomputed.columns if precomputed else {})
        self.is_filled = False
        """Whether it has columns for the items that were updated before it was attached."""
        self._items = items
        self._precomputed = precomputed

    def take(self, rows: Array) -> Columns:
        """`rows` are those that `find` gave for this request, without any -1."""
        if self._precomputed is None:
            return self.derivation.compute(self._items.take(rows, self.derivation.fields))
        return self.columns.take(rows)


class ItemTable:
    """Reading is safe from any thread and takes no lock. Rows stay good while the reader holds `epoch`."""

    def __init__(self, table: MappedTable, cache: Cache, allowance: Callable[[], int] = lambda: sys.maxsize) -> None:
        """`allowance` gives the bytes that updates may take."""
        table.prefault()
        self.table = table
        self.schema = table.schema
        self.withheld = 0
        """Upserts that found no memory. Their items count as deleted, since what we hold of them is out of date."""
        self.revision = 0
        """Rises both before and after updates become visible."""
        self._cache, self._allowance = cache, allowance
        self.epoch = Epoch()
        """Take it before `find`."""
        self._overlay: Overlay | None = None
        self._live = [_NONE, _NONE]
        """For programs: each snapshot row's current one, and an array that has a value once keys have been added."""
        self._attached: weakref.WeakValueDictionary[str, Derived] = weakref.WeakValueDictionary()
        self._updated: weakref.WeakSet[Derived] = weakref.WeakSet()
        self._attaching = threading.Lock()
        self._writing = threading.Lock()

    @property
    def overlay_rows(self) -> int:
        return self._overlay.rows if self._overlay else 0

    @property
    def has_deleted(self) -> bool:
        return self._overlay is not None and self._overlay.has_deleted

    def find(self, keys: Keys) -> Array:
        return (self._overlay or self.table).find(keys)

    def emit_find(self, code: Assembler, keys: Value, codes: Value) -> Value:
        """`find`, as instructions. `codes` are the keys as the index holds them."""
        rows = self.table.index.emit(code, codes)
        inputs = [rows, code.live(self._live, 0), code.live(self._live, 1)]
        code.emit(Op.CURRENT_ROWS, codes, inputs, handler=Handler(self._find_added, [keys, rows]))
        return rows

    def _find_added(self, _: Frame, keys: Keys, rows: Array) -> None:
        assert self._overlay
        self._overlay.find_added(keys, rows, np.flatnonzero(rows < 0))

    def is_deleted(self, keys: Keys) -> Array:
        """For each key, whether an update has removed it. A key that was never known is not deleted."""
        return self._overlay.is_deleted(keys) if self._overlay else np.zeros(len(keys), bool)

    def take(self, rows: Array, fields: Sequence[str]) -> pa.RecordBatch:
        """Row -1 gives nulls."""
        if self._overlay is None:
            return self.table.take(rows, fields)
        bases, patches = rows.copy(), {}
        for position in (rows >= self.table.rows).nonzero()[0].tolist():
            bases[position], patches[position] = self._overlay.version(int(rows[position]))
        return patched(self.table, bases, patches, fields)

    def reader(self, field: str) -> Callable[[Array], list[Any]]:
        """Gives a function from a few known rows to their values in Python. Only an updated item needs Arrow."""
        self.table.prefault([field])
        read = cell_reader(self.table.select([field]).column(0))

        def read_rows(rows: Array) -> list[Any]:
            listed = rows.tolist()
            if max(listed, default=0) < self.table.rows:
                return list(map(read, listed))
            return self.take(rows, [field]).column(0).to_pylist()

        return read_rows

    def derived(self, derivation: PrecomputedColumns, rows: Array) -> Columns:
        return (self._attached.get(derivation.fingerprint) or Derived(self, derivation, None)).take(rows)

    def attach(self, derivation: PrecomputedColumns) -> Derived:
        """Slow: it reads the stored columns into memory, and computes them for every changed item."""
        with self._attaching:
            derived = self._attached.get(derivation.fingerprint)
            if derived and derived.stored:
                return derived
            path = find_precomputed(self.table, derivation, self._cache)
            if path and self._has_room_for(folder_bytes(path) * self.overlay_rows // self.table.rows):
                derived = Derived(self, derivation, Precomputed(path, self.table.rows))
                self._backfill(derived)
                derived.is_filled = True
            elif derived is None:
                self.table.prefault(derivation.fields)
                derived = Derived(self, derivation, None)
            self._attached[derivation.fingerprint] = derived
            return derived

    def can_apply(self, changes: int) -> bool:
        """False while slow readers hold all the spare rows."""
        with self._writing:
            return self._overlay is None or self._overlay.has_spare(changes)

    def apply(self, changes: Sequence[ItemChange]) -> None:
        """Applies the changes in order, once `can_apply` allows. If a derivation raises, nothing has changed."""
        with self._writing:
            overlay = self._overlay = self._overlay or Overlay(self.table)
            overlay.reclaim()
            keys: list[Any] = list(dict.fromkeys(change.key for change in changes))
            bases, old_rows = overlay.locate(keys)
            found = dict(zip(keys, old_rows.tolist(), strict=True))
            changed = self._merge(overlay, found, changes)
            withheld = self._withhold(overlay, found, changed)
            versions = [version for key in keys if (version := changed.get(key))]
            rows = np.where([key in changed for key in keys], -1, old_rows)
            if versions:
                untouched = self._untouched(changes) if len(versions) == len(keys) and old_rows.min() >= 0 else []
                computed = self._compute([each for each in self._updated if each not in untouched], versions)
                computed |= {each: each.take(old_rows) for each in untouched}
                slots = overlay.store(versions)
                for derived, columns in computed.items():
                    self.epoch.keeps += derived.columns.write(slots, columns)
                rows[[changed.get(key) is not None for key in keys]] = slots + self.table.rows
            moved = np.flatnonzero([key in changed for key in keys])
            self.revision += 1
            overlay.publish([keys[i] for i in moved.tolist()], bases[moved], old_rows[moved], rows[moved], self.epoch)
            self._live[0], self._live[1] = overlay.current, _SOME if overlay.added else _NONE
            self.epoch.keeps.append(following := Epoch())
            self.epoch = following
            self.revision += 1
            self.withheld += withheld

    def _untouched(self, changes: Sequence[ItemChange]) -> list[Derived]:
        """Those whose columns can be copied, for changes to items that are all there already."""
        written = [fields for _, fields in changes if fields is not None]
        touched = set[str]().union(*written)
        if len(written) < len(changes):
            return []
        return [each for each in self._updated if each.is_filled and touched.isdisjoint(each.derivation.fields)]

    def _merge(
        self, overlay: Overlay, rows: dict[Key, int], changes: Sequence[ItemChange]
    ) -> dict[Key, ItemVersion | None]:
        """Each changed item's last version, or None if it ends deleted."""
        changed: dict[Key, ItemVersion | None] = {}
        for key, fields in changes:
            if fields is None:
                changed[key] = None
                continue
            version = changed[key] if key in changed else overlay.version(rows[key])
            if version is None or (version.base < 0 and not version.patch):
                version = ItemVersion(-1, {self.table.key: key})
            version.patch.update(fields)
            changed[key] = version
        return changed

    def _withhold(self, overlay: Overlay, rows: dict[Key, int], changed: dict[Key, ItemVersion | None]) -> int:
        """Turns the versions that there is no memory for into deletes, and counts them.

        After the first, no item gets a new slot, or a partial upsert would bring a withheld one back incomplete.
        """
        held, allowed = self._bytes(), self._allowance()
        if not self.withheld and held < _SHARE_FOR_NEW_ITEMS * allowed:
            return 0
        count = 0
        for key, version in list(changed.items()):
            slot = rows[key] - self.table.rows
            if slot >= 0 and version:
                size = len(marshal.dumps(tuple(version)))
                if held < allowed or size <= min(len(overlay.packed(slot)), _SMALL_VERSION_BYTES):
                    continue
            count += version is not None
            if rows[key] < 0:
                del changed[key]  # Even a note that it is deleted would take memory.
            else:
                changed[key] = None
        return count

    def _bytes(self) -> int:
        return (self._overlay.bytes if self._overlay else 0) + sum(each.columns.bytes for each in self._updated)

    def _has_room_for(self, more: int) -> bool:
        with self._writing:
            return not more or self._bytes() + more < _SHARE_FOR_NEW_ITEMS * self._allowance()

    def _compute(self, wanted: Sequence[Derived], versions: Sequence[ItemVersion]) -> dict[Derived, Columns]:
        bases = np.array([base for base, _ in versions])
        patches = {position: patch for position, (_, patch) in enumerate(versions)}
        batch = patched(
            self.table, bases, patches, sorted({name for each in wanted for name in each.derivation.fields})
        )
        return {each: each.derivation.compute(batch.select(list(each.derivation.fields))) for each in wanted}

    def _backfill(self, derived: Derived) -> None:
        with self._writing:
            self._updated.add(derived)
            overlay = self._overlay
            if overlay is None:
                return
            used = overlay.slots
        for start in range(0, used, _BACKFILL_ROWS):
            slots = np.arange(start, min(start + _BACKFILL_ROWS, used))
            with self._writing:
                versions = [overlay.version(row) for row in (slots + self.table.rows).tolist()]
                derived.columns.write(slots, self._compute([derived], versions)[derived])
            time.sleep(0.001)  # Locks are not fair: without a pause, updates would wait for the whole backfill.
