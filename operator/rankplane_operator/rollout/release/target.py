"""What the spec asks for, and the parts of it that need no rollout."""

from typing import NamedTuple

from rankplane.contract.assignment import Group
from rankplane.contract.base import seconds
from rankplane.contract.errors import InvalidError
from rankplane_operator.rollout.release.checks import check_service
from rankplane_operator.rollout.release.resolve import MissingBundleError, resolve
from rankplane_operator.rollout.state.fleet import is_ready
from rankplane_operator.rollout.state.names import sentence
from rankplane_operator.rollout.state.reasons import PhaseReason, Reason
from rankplane_operator.rollout.state.reconcile import ReconcileState, changed
from rankplane_operator.rollout.state.record import Settings, StoredRelease


class Target(NamedTuple):
    """The spec's release, or why it has none."""

    release: StoredRelease | None
    problem: PhaseReason | None = None


def read_target(state: ReconcileState) -> Target:
    stable, rollout = state.record.stable, state.record.rollout
    known = [stored for stored in (rollout and rollout.candidate, stable, *state.record.recent) if stored]
    try:
        check_service(state.spec)
        return Target(resolve(state.spec, state.observed.bundles, known))
    except MissingBundleError as error:
        problem = PhaseReason("Degraded" if stable else "Pending", Reason.BUNDLE_MISSING, sentence(str(error)))
    except InvalidError as error:
        problem = PhaseReason("Degraded", Reason.INVALID_SPEC, sentence(str(error)))
    return Target(None, problem)


def follow_spec(state: ReconcileState, target: Target) -> ReconcileState:
    """An invalid spec leaves everything as it was."""
    if target.problem and target.problem.reason == Reason.INVALID_SPEC:
        return state
    state = state.with_record(settings=_settings(state))
    return _follow_locations(state, target.release) if target.release else state


def _follow_locations(state: ReconcileState, wanted: StoredRelease) -> ReconcileState:
    """The same id with other content means that only locations or names moved. Pods reload that by themselves."""
    stable, rollout = state.record.stable, state.record.rollout
    content = {"release": wanted.release, "bundles": wanted.bundles, "declared": wanted.declared}
    if stable and stable.id == wanted.id:
        return state.with_record(stable=changed(stable, **content))
    if rollout and rollout.candidate.id == wanted.id:
        return state.with_rollout(candidate=changed(rollout.candidate, **content))
    return state


def _settings(state: ReconcileState) -> Settings:
    spec, observed, settings = state.spec, state.observed, state.record.settings
    claims = [("", [], []), *((each.name, each.scenes, each.experiments) for each in spec.groups)]
    groups = [
        Group(name=name, targets=observed.group_targets.get(name, []), scenes=scenes, experiments=experiments)
        for name, scenes, experiments in claims
        if spec.groups
    ]
    started = {group.name for group in settings.groups} - set(settings.starting_groups)
    started |= {pod.group for pod in state.fleet.rankers if is_ready(pod)}
    return changed(
        settings,
        groups=groups,
        starting_groups=[group.name for group in spec.groups if state.record.stable and group.name not in started],
        towers=dict(observed.tower_targets),
        feature_versions=spec.feature_versions,
        embedding_updates=spec.embedding_updates,
        dump=spec.dump,
        lease_seconds=seconds(spec.rollout.lease),
    )
