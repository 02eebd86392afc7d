"""Judges one step of a rollout: which gates apply, in which scenes, and which of them the step must wait for."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from rankplane.contract import evidence as kind
from rankplane.contract.evidence import Evidence
from rankplane.contract.release import Release
from rankplane.contract.scenes import Scene
from rankplane_operator.api.gates import Gates
from rankplane_operator.rollout.gates import health, loss, order, scores
from rankplane_operator.rollout.gates.findings import Comparison, Finding, Judgement, judgement, vetoes
from rankplane_operator.rollout.gates.formulas import is_same_formula, scored_by
from rankplane_operator.rollout.gates.outcomes import outcome_findings
from rankplane_operator.rollout.gates.queries import QueryResult, query_findings
from rankplane_operator.rollout.gates.selections import reselected
from rankplane_operator.rollout.gates.shadow import Shadow, by_scene
from rankplane_operator.rollout.gates.side import Side

# A changed scene with less than this share of the busiest changed scene's traffic can veto, but is not waited for.
QUIET_SHARE = 0.05
_STABLE = "the stable release"


class Trial(NamedTuple):
    stable: Release
    candidate: Release
    release: str
    """The candidate's id."""
    attempt: int
    step_epoch: int
    canary: float
    """0 in a shadow step. At 100 nobody is left to compare with."""
    shadowed: bool = False
    """An earlier step has compared the scores on the same requests, which no canary can better."""
    settling: bool = False


def judge_step(
    gates: Gates, evidence: Iterable[Evidence], trial: Trial, queries: Mapping[str, QueryResult] | None = None
) -> Judgement:
    of_attempt = release_evidence(evidence, trial.release, trial.attempt)
    paired = not trial.canary
    of_step = [part for part in of_attempt if part.step_epoch == trial.step_epoch and part.paired == paired]
    changed = _changed_scenes(trial.stable, trial.candidate)
    before = {scene.name: scene for scene in trial.stable.scenes}
    comparisons = {
        scene: Comparison(
            gates,
            scene,
            baseline=Side(part.baseline for part in of_step if part.scene == scene),
            candidate=Side(part.candidate for part in of_step if part.scene == scene),
            against=_STABLE,
            unit="shadow requests" if paired else "canary requests",
            paired=paired,
            settling=trial.settling,
            has_baseline=trial.canary < 100 and scene in before,
            scored_by=scored_by(before[scene]) if scene in before else None,
        )
        for scene in dict.fromkeys([*changed, *(part.scene for part in of_step)])
    }
    busiest = max(_traffic(comparisons[scene]) for scene in changed)
    awaited = [scene for scene in changed if _traffic(comparisons[scene]) >= QUIET_SHARE * busiest]
    findings = []
    for scene, sides in comparisons.items():
        found = _scene_findings(sides, trial)
        findings += found if scene in awaited else vetoes(found)
    findings += _pair_findings(gates, of_attempt, trial, changed, awaited if paired else ())
    own = query_findings(gates.prometheus, queries or {})
    # In shadow the candidate has no users, so a query about it may well have no value yet.
    findings += vetoes(own) if paired else outcome_findings(gates, of_attempt, _STABLE) + own
    return judgement(findings)


def release_evidence(evidence: Iterable[Evidence], release: str, attempt: int) -> list[Evidence]:
    return [part for part in evidence if (part.release, part.attempt, part.experiment) == (release, attempt, "")]


def _scene_findings(sides: Comparison, trial: Trial) -> list[Finding]:
    findings = [health.requests(sides)]
    if not sides.candidate.total(kind.REQUESTS):
        return findings
    findings += [scores.non_finite(sides), health.error_rate(sides)]
    if not sides.has_baseline:
        return findings
    findings.append(health.error_rate_increase(sides))
    # Lost features come first, because they would explain the scores.
    on_scores = scores.coverage(sides) + scores.empty_lists(sides)
    on_scores += scores.predictions(sides, _incomparable(sides, trial))
    if sides.paired:
        return findings + on_scores + vetoes(health.run_time(sides))
    findings += vetoes(on_scores) if trial.shadowed else on_scores
    return [*findings, *health.run_time(sides), health.missed_deadlines(sides), health.degraded_answers(sides)]


def _incomparable(sides: Comparison, trial: Trial) -> Collection[str]:
    """A shadow step compares the candidates that both kept. Without one, a changed model is judged all the same."""
    if sides.paired or all(scene.name != sides.scene for scene in trial.candidate.scenes):
        return ()
    return reselected(trial.stable, trial.candidate, sides.scene, if_unchanged=not trial.shadowed)


def _pair_findings(
    gates: Gates, of_attempt: Sequence[Evidence], trial: Trial, changed: Collection[str], awaited: Collection[str]
) -> list[Finding]:
    """Order and loss. Every step has a reading of both, if only to say that they were not judged."""
    before, after = ({scene.name: scene for scene in release.scenes} for release in (trial.stable, trial.candidate))
    shadows = [Shadow.of(scene, parts) for scene, parts in by_scene(of_attempt).items()]
    on_order, on_loss = [], []
    for shadow in shadows:
        scene = shadow.scene
        if scene not in before or scene not in after:
            continue
        ordered = order.order_findings(gates, shadow, is_same_formula(before[scene], after[scene]))
        lost = loss.loss_findings(gates, shadow)
        # A scene that has not changed agrees with itself, which says nothing for the release.
        if scene not in changed:
            ordered, lost = ([finding for finding in found if finding.verdict == "Fail"] for found in (ordered, lost))
        on_order += ordered if scene in awaited else vetoes(ordered)
        on_loss += lost
    tried = [shadow for shadow in shadows if shadow.scene in changed]
    findings = (on_order or [order.order_unjudged(gates, tried)]) if order.is_on(gates) else []
    findings += on_loss or [loss.loss_unjudged(gates, tried)]
    if gates.min_impressions and not trial.canary:
        findings.append(loss.paired_impressions(gates.min_impressions, tried))
    return findings


def _traffic(sides: Comparison) -> float:
    return sides.baseline.total(kind.REQUESTS) + sides.candidate.total(kind.REQUESTS)


def _changed_scenes(stable: Release, candidate: Release) -> list[str]:
    """A new scene has no callers yet, so it is not among them."""
    before = {scene.name: scene for scene in stable.scenes}
    shared = [scene for scene in candidate.scenes if scene.name in before]
    if len(shared) > 1 and (stable.stores, stable.towers) == (candidate.stores, candidate.towers):
        changed = [scene for scene in shared if _content(scene, candidate) != _content(before[scene.name], stable)]
        shared = changed or shared
    return [scene.name for scene in shared or candidate.scenes]


def _content(scene: Scene, release: Release) -> object:
    return scene, [release.bundles[name].sha256 for name in scene.bundle_names()]
