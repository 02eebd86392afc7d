"""Tells the rankers which of them hold shadow predictions, since feedback may reach any pod."""

from urllib.parse import urlsplit

from rankplane_operator.rollout.state.observed import Pod
from rankplane_operator.rollout.state.reconcile import ReconcileState


def route_feedback(state: ReconcileState) -> ReconcileState:
    """A pod stays listed while it is silent, and through the later steps, in which late feedback still counts."""
    rollout = state.record.rollout
    if not (rollout and (rollout.shadow or rollout.feedback_targets)):
        return state
    rankers = state.fleet.rankers
    able = {pod.name: target for pod in rankers if (target := _target(pod))}
    present = {pod.name for pod in rankers}
    targets = {name: target for name, target in rollout.feedback_targets.items() if name in present}
    if rollout.shadow:
        targets |= {name: target for name, target in able.items() if name in rollout.holders}
    senders = sorted(present.intersection([*rollout.feedback_senders, *able]))
    return state.with_rollout(feedback_targets=targets, feedback_senders=senders)


def _target(pod: Pod) -> str:
    host = urlsplit(pod.admin_url).hostname if pod.report and pod.report.feedback_port else None
    if not (host and pod.report):
        return ""
    return f"[{host}]:{pod.report.feedback_port}" if ":" in host else f"{host}:{pod.report.feedback_port}"
