"""One version of the item table, open in this process, with the updates that keep it current."""

import asyncio
import weakref
from collections.abc import Iterable
from pathlib import Path

from rankplane.cache import Cache
from rankplane.contract.errors import InvalidError, concerning
from rankplane.contract.pins import Pin
from rankplane.contract.sources import Items
from rankplane.engine.predictor import Predictor
from rankplane.storage import shown
from rankplane.stores.items import ItemTable
from rankplane.stores.table import MappedTable
from rankplane.stores.topic import Surroundings
from rankplane.stores.updates import ItemUpdates

_CATCH_UP_POLL_SECONDS = 0.05


class Snapshot:
    def __init__(self, spec: Items, path: Path, cache: Cache, pod: Surroundings) -> None:
        self.spec = spec
        self.table = MappedTable(path)
        self.replaces: Pin | None = None
        """On a starting pod, the pin that it must stand comparison with, as there is no serving snapshot."""
        self.items = ItemTable(self.table, cache, spec.deltas.max_rows if spec.deltas else 0)
        self.updates = ItemUpdates(spec.deltas, self.items, pod) if spec.deltas else None
        self.predictors: weakref.WeakValueDictionary[str, Predictor] = weakref.WeakValueDictionary()
        """By ModelUse.key, for as long as a release holds them."""

    async def catch_up(self) -> None:
        if self.updates:
            self.updates.start()
            while not self.updates.caught_up:
                await asyncio.sleep(_CATCH_UP_POLL_SECONDS)

    def stop(self) -> None:
        """Blocks."""
        if self.updates:
            self.updates.stop()

    def check_against(self, serving: Pin, columns: Iterable[str]) -> None:
        """Catches a half-written or emptied export. `columns` are those that live releases read."""
        table, spec = self.table, self.spec
        if table.rows < serving.rows * (1 - spec.max_row_drop_percent / 100):
            raise InvalidError(
                f"it has {table.rows:,} rows, and the serving snapshot has {serving.rows:,}. "
                f"If that is meant, raise items.maxRowDropPercent from {spec.max_row_drop_percent:g}."
            )
        for column in sorted(set(columns) & set(table.schema.names)):
            before, after = serving.nulls.get(column, 0), table.pin.nulls.get(column, 0)
            if after - before > spec.max_coverage_drop:
                raise InvalidError(
                    f"item.{column} is null in {after:.0%} of its rows, and in {before:.0%} of the serving snapshot's. "
                    f"If that is meant, raise items.maxCoverageDrop from {spec.max_coverage_drop:g}."
                )

    def check_as_replacement(self, columns: Iterable[str] = ()) -> None:
        if self.replaces:
            with concerning(f"{shown(self.spec.uri)} has been overwritten"):
                self.check_against(self.replaces, columns)
