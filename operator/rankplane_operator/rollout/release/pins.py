"""Pins each table to the content that a pod first reports, and tells when its files have been overwritten since."""

from collections.abc import Iterator

from rankplane.contract.pins import Pin
from rankplane.contract.report import TableLoad
from rankplane.contract.sources import Table
from rankplane_operator.rollout.state.assignments import live_releases
from rankplane_operator.rollout.state.reasons import PhaseReason, Reason
from rankplane_operator.rollout.state.reconcile import ReconcileState
from rankplane_operator.rollout.state.record import Record


def pin_tables(state: ReconcileState) -> ReconcileState:
    """A table keeps its pin for as long as a rollback could bring it back."""
    pins = {}
    for source in sorted({table.source for table in _tables(state.record)}):
        if pin := state.record.pins.get(source) or loaded_pin(state, source):
            pins[source] = pin
    return state.with_record(pins=pins)


def loaded_pin(state: ReconcileState, source: str, content: str = "") -> Pin | None:
    pins = (load.loaded for load in _loads(state, source, ready_only=False))
    return next((pin for pin in pins if content in ("", pin.content)), None)


def stored_contents(state: ReconcileState, source: str) -> set[str]:
    """What pods have seen at the table's URI. A pod that is not ready may not have heard of the last swap."""
    return {load.stored for load in _loads(state, source, ready_only=True) if load.stored}


def overwritten_store(state: ReconcileState) -> PhaseReason | None:
    """A store belongs to the release, so its new content must take the gates."""
    stable = state.record.stable
    for store in stable.release.stores if stable else ():
        pin = state.record.pins.get(store.table.source) if store.table and store in state.spec.stores else None
        if store.table and pin and stored_contents(state, store.table.source) - {pin.content}:
            return PhaseReason(
                "Degraded",
                Reason.STORE_OVERWRITTEN,
                f'The table of store "{store.name}" was overwritten. Pods serve its earlier content, and a new pod '
                "cannot start unless it has that cached. Change the table's version to roll the new content out.",
            )
    return None


def _tables(record: Record) -> Iterator[Table]:
    if record.stable:
        yield record.items
    if record.snapshot and not record.snapshot.refusal:
        yield record.snapshot.items
    for release in (*live_releases(record), *(stored.release for stored in record.recent)):
        yield from (store.table for store in release.stores if store.table)


def _loads(state: ReconcileState, source: str, ready_only: bool) -> Iterator[TableLoad]:
    for pod in state.fleet.rankers:
        if pod.report and (pod.report.ready or not ready_only):
            yield from (load for load in pod.report.tables if load.source == source)
