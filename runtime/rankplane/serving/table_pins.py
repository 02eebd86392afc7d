"""The content that this pod holds each table to: the operator's word, or else what the pod first served."""

from collections.abc import Collection, Iterable

from rankplane.contract.pins import Pin, Pins
from rankplane.contract.sources import Table
from rankplane.stores.table import MappedTable


class TablePins:
    def __init__(self) -> None:
        self.served: Pins = {}
        """It outlasts a rebuild, and is saved for a restart."""
        self._assigned: Pins = {}

    def get(self, source: str) -> Pin | None:
        return self._assigned.get(source) or self.served.get(source)

    def contents(self) -> dict[str, str]:
        return {source: pin.content for source, pin in (self.served | self._assigned).items()}

    def assign(self, pins: Pins) -> None:
        self._assigned = pins or self._assigned

    def note(self, tables: Iterable[tuple[Table, MappedTable]], wanted: Collection[str]) -> None:
        """`wanted` are the sources that the pod is meant to hold."""
        kept = {source: pin for source, pin in self.served.items() if source in wanted}
        self.served = kept | {spec.source: table.pin for spec, table in tables}

    def contradicts(self, spec: Table, table: MappedTable) -> bool:
        pin = self.get(spec.source)
        return pin is not None and pin.content != table.pin.content
