"""Giving the candidate to pods, and telling when enough of them have warmed it."""

from rankplane.contract.report import ReleaseLoad
from rankplane_operator.api.rollout import PodCount
from rankplane_operator.rollout.release.lifecycle import commit
from rankplane_operator.rollout.state.fleet import is_warm, release_load, set_name
from rankplane_operator.rollout.state.names import sentence
from rankplane_operator.rollout.state.observed import Pod
from rankplane_operator.rollout.state.ordering import load_error
from rankplane_operator.rollout.state.reasons import PhaseReason, Reason
from rankplane_operator.rollout.state.reconcile import ReconcileState


def candidate_load(state: ReconcileState, pod: Pod) -> ReleaseLoad | None:
    return release_load(pod, state.rollout.candidate.id, state.rollout.attempt)


def load_candidate(state: ReconcileState, limit: PodCount | None) -> tuple[ReconcileState, PhaseReason | None]:
    """Gives it to more pods as needed. There is no reason to wait once it is warm on enough of them."""
    rollout, stable = state.rollout, state.record.stable
    assert stable is not None
    if state.record.retiring:
        return state, PhaseReason("Progressing", Reason.LOADING, "waiting for the towers to drop the last release")
    # An urgent change does not wait for a group that has lost all its pods.
    groups = [group for group in state.groups if rollout.kind == "Gated" or not group or state.fleet.members(group)]
    towers = [tower.name for tower in rollout.candidate.release.towers]
    placement = state.fleet.place(
        rollout.holders,
        lambda pod: candidate_load(state, pod),
        groups=groups,
        towers=towers,
        batch=state.spec.rollout.batch,
        limit=limit,
        patient=not state.record.is_going_back,
        # A pod that is still leaving an older release would hold three.
        may_join=lambda pod: pod.report is not None and pod.report.stable in ("", stable.id, rollout.candidate.id),
    )
    holders = placement.holders
    if rollout.shadow or rollout.canary:
        # Rankers call any tower pod that is ready, so a new one must have the candidate in its very first assignment.
        holders = sorted({*holders, *(pod.name for pod in state.fleet.pods if pod.tower in towers)})
    stands_still = placement.awaited and placement.holders == rollout.holders
    state = state.with_rollout(
        holders=holders,
        loading_since=(rollout.loading_since or state.now) if stands_still else None,
        retrying_since=(rollout.retrying_since or state.now) if placement.retrying else None,
    )
    reason = Reason.LOAD_RETRYING if placement.retrying else Reason.LOADING
    return state, PhaseReason("Progressing", reason, placement.awaited) if placement.awaited else None


def load_first_release(state: ReconcileState) -> tuple[ReconcileState, PhaseReason | None]:
    """With nothing to protect, every pod loads at once, and one warm pod of each kind is enough."""
    rollout, fleet = state.rollout, state.fleet
    towers = [("", tower.name) for tower in rollout.candidate.release.towers]
    sets = [*towers, *((group, "") for group in state.groups)]
    cold = [each for each in sets if not any(is_warm(candidate_load(state, pod)) for pod in fleet.members(*each))]
    if not cold:
        return commit(state), None
    loading = [pod for pod in fleet.pods if pod.tower or cold[0] not in towers]
    state = state.with_rollout(holders=[pod.name for pod in loading if pod.report or pod.name in rollout.holders])
    troubles = (_first_trouble(state, pod) for pod in fleet.pods if (pod.group, pod.tower) == cold[0])
    waiting = PhaseReason("Pending", Reason.LOADING, f"waiting for a pod of {set_name(*cold[0])} to warm it")
    return state, next(filter(None, troubles), waiting)


def _first_trouble(state: ReconcileState, pod: Pod) -> PhaseReason | None:
    if error := load_error(pod, state.rollout.candidate.id):
        snapshot, message = pod.report and pod.report.next_snapshot, f"pod {pod.name}: {sentence(error)}"
        if snapshot and snapshot.state == "Failed":
            return PhaseReason("Degraded", Reason.NO_SNAPSHOT, message)
        return PhaseReason("Pending", Reason.LOAD_RETRYING, message)
    if trouble := pod.refusal or pod.problem:
        return PhaseReason("Pending", Reason.NO_PODS, f"pod {pod.name}: {sentence(trouble)}")
    return None
