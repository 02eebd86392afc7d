"""A rejected release, and the bundle that failed in it, stay rejected until someone retries."""

from collections.abc import Iterator
from typing import Any

from rankplane.contract.base import digest
from rankplane_operator.rollout.state.reconcile import ReconcileState
from rankplane_operator.rollout.state.record import Record, Rejection, StoredRelease

MAX_REJECTIONS = 50


def rejections_of(record: Record, release: StoredRelease) -> list[Rejection]:
    """Newest first."""
    if not record.rejections:
        return []
    new = set(_new_uses(release, record.stable))
    blamed = new | {(sha256, "") for sha256, _ in new}
    return [
        each for each in record.rejections if each.release == release.id or (each.bundle, each.calibration) in blamed
    ]


def reject(
    state: ReconcileState, release: StoredRelease, message: str, *, failed_bundle: str = "", blame: bool = True
) -> ReconcileState:
    """A bundle that did not load is at fault wherever it goes. Other faults are its own only if nothing else is new.

    They are also tied to its calibration, since the right one is the usual cure for scores that are off.
    """
    stable, bundle, calibration = state.record.stable, "", ""
    if failed_bundle in release.release.bundles:
        bundle = release.release.bundles[failed_bundle].sha256
    elif blame and stable and len(new := set(_new_uses(release, stable))) == 1 and _rest(release) == _rest(stable):
        bundle, calibration = new.pop()
    generation = state.observed.service.metadata.generation
    rejection = Rejection(
        release=release.id, message=message, generation=generation, bundle=bundle, calibration=calibration
    )
    return state.with_record(rejections=[rejection, *state.record.rejections][:MAX_REJECTIONS])


def clear_rejections(state: ReconcileState, release: StoredRelease) -> ReconcileState:
    lifted = rejections_of(state.record, release)
    return state.with_record(rejections=[rejection for rejection in state.record.rejections if rejection not in lifted])


def _new_uses(release: StoredRelease, stable: StoredRelease | None) -> Iterator[tuple[str, str]]:
    """The digest of each bundle that the stable release lacks, with a digest of how it is calibrated."""
    old = {bundle.sha256 for bundle in stable.bundles} if stable else set()
    for scene in release.release.scenes:
        for use in (use for model in scene.models().values() for use in (model, model.light)):
            if use and use.bundle and (sha256 := release.release.bundles[use.bundle].sha256) not in old:
                yield sha256, digest(use.model_dump(include={"calibration", "calibrations"}, exclude_defaults=True))


def _rest(release: StoredRelease) -> object:
    """Everything but the choice of bundles and their calibration."""
    choice: dict[str, Any] = {"bundle": True, "calibration": True, "calibrations": True}
    in_scene: dict[str, Any] = {"nodes": {"__all__": {"model": {**choice, "light": choice}}}}
    return release.release.model_dump(exclude={"bundles": True, "scenes": {"__all__": in_scene}})
