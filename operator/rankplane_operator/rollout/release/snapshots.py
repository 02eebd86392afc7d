"""A new item snapshot is swapped in a few pods at a time. If one pod refuses it, all keep the old one."""

from rankplane.contract.report import SnapshotLoad
from rankplane.contract.sources import NO_ITEMS, Items
from rankplane_operator.api.meta import clipped
from rankplane_operator.rollout.release.pins import loaded_pin, stored_contents
from rankplane_operator.rollout.state.deadlines import missed_limit, placed
from rankplane_operator.rollout.state.names import sentence
from rankplane_operator.rollout.state.observed import Pod
from rankplane_operator.rollout.state.ordering import is_reshaping
from rankplane_operator.rollout.state.reasons import PhaseReason, Reason
from rankplane_operator.rollout.state.reconcile import ReconcileState, changed
from rankplane_operator.rollout.state.record import SnapshotChange


def change_snapshot(state: ReconcileState) -> tuple[ReconcileState, PhaseReason | None]:
    """Also gives why the spec's snapshot is not the one that serves."""
    items, content = state.spec.item_table, _new_content(state)
    if (items == state.record.items and not content) or state.record.stable is None:
        return state.with_record(items=items, snapshot=None), None
    name = f"{'The overwritten snapshot' if content else 'Snapshot'} {_name(items)}"
    if not state.record.snapshot or (state.record.snapshot.items, state.record.snapshot.content) != (items, content):
        state = retry_snapshot(state)
        state = state.with_event("Normal", Reason.SNAPSHOT_STARTED, f"{name} is being checked and swapped in.")
    change = state.record.snapshot
    assert change is not None
    if change.refusal:
        return state, _refused(state, change.refusal)
    if cause := _failure(state, change):
        return _refuse(state, change, name, cause)
    return _swap(state, change, name)


def retry_snapshot(state: ReconcileState) -> ReconcileState:
    attempt = state.record.snapshot_attempt + 1
    change = SnapshotChange(items=state.spec.item_table, content=_new_content(state))
    return state.with_record(snapshot=change, snapshot_attempt=attempt)


def _new_content(state: ReconcileState) -> str:
    """What has overwritten the spec's table since it was pinned, if anything has."""
    items, change = state.spec.item_table, state.record.snapshot
    known = change.content if change and change.items == items else ""
    pin, seen = state.record.pins.get(items.source), stored_contents(state, items.source)
    if pin is None or not seen or known in seen:
        return known
    return min(seen - {pin.content}, default="")


def _refuse(state: ReconcileState, change: SnapshotChange, name: str, cause: str) -> tuple[ReconcileState, PhaseReason]:
    refusal = clipped(f"{name} was refused: {sentence(cause)}", 800) + " The old one still serves."
    state = state.with_record(snapshot=SnapshotChange(items=change.items, content=change.content, refusal=refusal))
    return state.with_event("Warning", Reason.SNAPSHOT_REFUSED, refusal), _refused(state, refusal)


def _refused(state: ReconcileState, refusal: str) -> PhaseReason:
    way_out = f"Fix the table and change items.version, or run {state.command('retry')}."
    return PhaseReason("Degraded", Reason.SNAPSHOT_REFUSED, f"{refusal} {way_out}")


def _load_of(state: ReconcileState, change: SnapshotChange, pod: Pod) -> SnapshotLoad | None:
    loads = (pod.report.snapshot, pod.report.next_snapshot) if pod.report else ()
    own = (load for load in loads if load and load.id == change.items.id)
    own = (load for load in own if not change.content or load.content in ("", change.content))
    return next((load for load in own if load.state == "Warm" or load.attempt == state.record.snapshot_attempt), None)


def _failure(state: ReconcileState, change: SnapshotChange) -> str:
    for pod in state.fleet.holding(change.holders):
        load = _load_of(state, change, pod)
        if pod in state.fleet.crashed or (load and load.state == "Failed"):
            return load.error if load and load.error else f"pod {pod.name} crashed with it"
    return ""


def _swap(state: ReconcileState, change: SnapshotChange, name: str) -> tuple[ReconcileState, PhaseReason | None]:
    if not change.holders and is_reshaping(state):
        return state, PhaseReason("Progressing", Reason.WAITING_ITS_TURN, f"{name} waits for the pods to be replaced.")
    placement = state.fleet.place(
        change.holders,
        lambda pod: _load_of(state, change, pod),
        groups=[group for group in state.groups if not group or state.fleet.members(group)],
        batch=state.spec.rollout.batch,
    )
    if not placement.awaited:
        source = change.items.source
        pin = loaded_pin(state, source, change.content) if change.content else None
        state = state.with_record(
            items=change.items, snapshot=None, pins=state.record.pins | ({source: pin} if pin else {})
        )
        return state.with_event("Normal", Reason.SNAPSHOT_SWAPPED, f"{name} serves on every pod."), None
    change = placed(change, placement, state.now)
    if missed := missed_limit(change, state.spec.rollout, state.now):
        return _time_out(state, change, name, f"after {missed} it is {sentence(placement.awaited)}")
    reason = Reason.LOAD_RETRYING if placement.retrying else Reason.SWAPPING_SNAPSHOT
    state = state.with_record(snapshot=changed(change, stalled=False))
    return state, PhaseReason("Progressing", reason, f"{name} is loading: {placement.awaited}.")


def _time_out(
    state: ReconcileState, change: SnapshotChange, name: str, cause: str
) -> tuple[ReconcileState, PhaseReason]:
    if state.spec.rollout.on_timeout == "Rollback":
        return _refuse(state, change, name, cause)
    message = f"{name} has stalled: {cause} The old one still serves. Fix that, or change items."
    if not change.stalled:
        state = state.with_event("Warning", Reason.SNAPSHOT_STALLED, message)
    state = state.with_record(snapshot=changed(change, stalled=True))
    return state, PhaseReason("Paused", Reason.SNAPSHOT_STALLED, message)


def _name(items: Items) -> str:
    """A URI's query may be a signature."""
    if items == NO_ITEMS:
        return "(no item table)"
    return items.uri.partition("?")[0] + (f" (version {items.version})" if items.version else "")
