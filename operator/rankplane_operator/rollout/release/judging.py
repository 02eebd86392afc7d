"""Asks the gates about the running rollout. They are asked in every pause too."""

from rankplane.contract.base import seconds
from rankplane_operator.rollout.gates import Trial, judge_step
from rankplane_operator.rollout.release.lifecycle import fail
from rankplane_operator.rollout.release.steps import steps_of
from rankplane_operator.rollout.state.reconcile import ReconcileState


def judge_rollout(state: ReconcileState) -> ReconcileState:
    rollout, stable, policy = state.record.rollout, state.record.stable, state.spec.rollout
    if not (rollout and stable and rollout.kind == "Gated" and (rollout.shadow or rollout.canary)):
        return state
    steps = steps_of(policy)
    hold = seconds(steps[rollout.step - 1].hold) if rollout.step <= len(steps) else 0
    # A step never passes on the looser limits: they end with its hold at the latest.
    settling = state.now < rollout.shared_since + min(seconds(policy.settle), hold)
    trial = Trial(
        stable.release,
        rollout.candidate.release,
        rollout.candidate.id,
        rollout.attempt,
        rollout.step_epoch,
        rollout.canary,
        rollout.shadowed,
        settling,
    )
    judgement = judge_step(policy.gates, state.evidence, trial, state.observed.queries)
    state = state.with_judgement(judgement)
    return fail(state, "RolledBack", f"{rollout.name} {judgement.reason}") if judgement.verdict == "Fail" else state
