"""The RankService's status."""

from typing import Literal

from rankplane_operator.api.gates import GateReading
from rankplane_operator.api.meta import Time, clipped, timestamp
from rankplane_operator.api.service_status import (
    MAX_HISTORY,
    MAX_PODS,
    KeptRelease,
    RankServiceStatus,
    RolloutStatus,
    SnapshotStatus,
    StepStatus,
)
from rankplane_operator.rollout.release.annotations import steering_value
from rankplane_operator.rollout.release.steps import step_name, steps_of
from rankplane_operator.rollout.state.fleet import is_ready, is_warm, release_load
from rankplane_operator.rollout.state.names import name_of
from rankplane_operator.rollout.state.reasons import PhaseReason, Reason
from rankplane_operator.rollout.state.reconcile import ReconcileState
from rankplane_operator.rollout.state.record import Rollout, StoredRelease
from rankplane_operator.rollout.status.conditions import conditions_of, is_fresh, readiness
from rankplane_operator.rollout.status.findings import Findings
from rankplane_operator.rollout.status.phase import phase_of
from rankplane_operator.rollout.status.pods import pinning_fact, pod_status, serving_fact, stream_facts

READING_SECONDS = 5


def service_status(state: ReconcileState, findings: Findings) -> RankServiceStatus:
    record, service = state.record, state.observed.service
    rollout = _running(state, record.rollout) if record.rollout else _rejected(state, findings)
    leading = phase_of(state, findings, rollout)
    facts = [*readiness(_kstatus(leading), leading.reason, leading.message), serving_fact(state), pinning_fact(state)]
    main = [pod for pod in state.fleet.rankers if not pod.group]
    return RankServiceStatus(
        phase=leading.phase,
        message=clipped(leading.message),
        observed_generation=service.metadata.generation,
        conditions=conditions_of(facts + stream_facts(state), service.status, service.metadata.generation, state.now),
        replicas=len(main),
        ready_replicas=sum(map(is_ready, main)),
        selector=state.observed.selector,
        stable=record.stable and _kept(record.stable, None, len(state.fleet.serving(record.stable.id))),
        rollout=rollout,
        steering=steering_value(record),
        snapshot=_snapshot(state),
        pods=[pod_status(state, pod) for pod in state.fleet.pods[:MAX_PODS]],
        recent=[_kept(stored, record.stable) for stored in record.recent],
        history=[past.entry for past in record.history[:MAX_HISTORY]],
    )


def _kstatus(leading: PhaseReason) -> Literal["Ready", "Reconciling", "Stalled"]:
    """Stalled says that only a person can help. A missing bundle may be the next thing that is applied."""
    if leading.phase in ("RolledBack", "Degraded") and leading.reason != Reason.BUNDLE_MISSING:
        return "Stalled"
    return "Ready" if leading.phase == "Ready" else "Reconciling"


def _running(state: ReconcileState, rollout: Rollout) -> RolloutStatus:
    holders = [pod for pod in state.fleet.rankers if pod.name in rollout.holders]
    warm = [pod.report for pod in holders if pod.report and is_warm(release_load(pod, rollout.candidate.id))]
    readings, read_at = _readings(state, rollout)
    return RolloutStatus(
        release=rollout.candidate.id,
        name=rollout.name,
        bundles=rollout.candidate.bundles,
        attempt=rollout.attempt,
        step=rollout.step,
        steps=_steps(state, rollout.step, "Running") if rollout.kind == "Gated" else [],
        started_at=timestamp(rollout.started_at),
        shadow=max((report.shadow for report in warm), default=0),
        canary=max((report.canary for report in warm), default=0),
        pods=len(warm),
        gates=readings,
        read_at=read_at,
    )


def _readings(state: ReconcileState, rollout: Rollout) -> tuple[list[GateReading], Time | None]:
    readings = state.judgement.readings if state.judgement else []
    old = state.observed.service.status.rollout
    same_step = old is not None and (old.attempt, old.step) == (rollout.attempt, rollout.step)
    since = state.now - READING_SECONDS
    if old and same_step and (old.gates == readings or is_fresh(old.gates, readings, old.read_at, since)):
        return old.gates, old.read_at
    return readings, timestamp(state.now) if readings else None


def _rejected(state: ReconcileState, findings: Findings) -> RolloutStatus | None:
    wanted, held = findings.wanted, findings.held
    if not (wanted and held and held.reason in (Reason.REJECTED, Reason.RELEASE_FAILED)):
        return None
    if not (entry := next((past.entry for past in state.record.history if past.entry.release == wanted.id), None)):
        return None
    return RolloutStatus(
        release=entry.release,
        name=entry.name,
        bundles=entry.bundles,
        attempt=entry.attempt,
        step=entry.step,
        steps=_steps(state, entry.step, "Stopped") if state.record.stable else [],
        started_at=entry.started_at,
        gates=entry.gates,
        read_at=entry.finished_at,
    )


def _steps(state: ReconcileState, current: int, at_current: Literal["Running", "Stopped"]) -> list[StepStatus]:
    policy = state.spec.rollout
    return [
        StepStatus(
            name=step_name(policy, number),
            state="Done" if number < current else at_current if number == current else "Waiting",
        )
        for number in range(1, len(steps_of(policy)) + 1)
    ]


def _kept(stored: StoredRelease, beside: StoredRelease | None, pods: int = 0) -> KeptRelease:
    return KeptRelease(
        release=stored.id,
        name=name_of(stored, beside),
        bundles=stored.bundles,
        since=timestamp(stored.since),
        pods=pods,
        taken_back=not stored.trusted,
    )


def _snapshot(state: ReconcileState) -> SnapshotStatus | None:
    items = state.record.items
    loads = [pod.report.snapshot for pod in state.fleet.rankers if pod.report and pod.report.snapshot]
    serving = items.id if loads else ""
    if not (rows := [load.rows for load in loads if load.id == serving]):
        return None
    return SnapshotStatus(uri=items.uri.partition("?")[0], version=items.version, rows=max(rows))
