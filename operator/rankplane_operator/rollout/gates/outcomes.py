"""Gates on what users did. Small effects take millions of impressions to see, so these only veto."""

from collections import defaultdict
from collections.abc import Sequence

from rankplane.contract import evidence as kind
from rankplane.contract.evidence import Evidence
from rankplane_operator.api.gates import Gates, Verdict
from rankplane_operator.rollout.gates.findings import Finding, percent
from rankplane_operator.rollout.gates.sequential import Excess, mean_excess, shortfall
from rankplane_operator.rollout.gates.side import Mean, Side

# With fewer expected outcomes than this, the cells' rates are too far from normal for their spread to mean much.
ENOUGH_OUTCOMES = 50


def outcome_findings(gates: Gates, evidence: Sequence[Evidence], against: str) -> list[Finding]:
    """`evidence` spans every step so far, since feedback comes late."""
    limits = {
        "outcomeRateDrop": gates.max_outcome_rate_drop,
        "valueDrop": gates.max_value_drop,
        "calibrationError": gates.max_calibration_error,
    }
    wanted = {name: limit for name, limit in limits.items() if limit is not None}
    if not wanted:
        return []
    findings: list[Finding] = []
    for scene, steps in _by_scene_and_step(evidence).items():
        own = Side(tally for _, candidate in steps for tally in candidate.tallies)
        for prediction in own.subjects(kind.SHOWN):
            feedback = _Feedback(scene, prediction, own, steps, against)
            findings += filter(None, (feedback.judge(name, limit) for name, limit in wanted.items()))
    waiting = "has had too little feedback to judge"
    silent = [name for name in wanted if all(finding.name != name for finding in findings)]
    return findings + [
        Finding(name, "NotEnoughEvidence", None, f"up to {percent(wanted[name])}", 0, waiting, veto_only=True)
        for name in silent
    ]


def _by_scene_and_step(evidence: Sequence[Evidence]) -> dict[str, list[tuple[Side, Side]]]:
    grouped: defaultdict[str, defaultdict[int, list[Evidence]]] = defaultdict(lambda: defaultdict(list))
    for part in evidence:
        if not part.paired:
            grouped[part.scene][part.step_epoch].append(part)
    return {
        scene: [(Side(p.baseline for p in parts), Side(p.candidate for p in parts)) for parts in steps.values()]
        for scene, steps in grouped.items()
    }


class _Feedback:
    """The outcomes of one prediction in one scene."""

    def __init__(self, scene: str, prediction: str, own: Side, steps: list[tuple[Side, Side]], against: str) -> None:
        self._scene, self._prediction, self._own, self._against = scene, prediction, own, against
        # Shares change from step to step, and rates with the hour. Weighing each step's two sides alike keeps a
        # lively hour from flattering the side that had more of it.
        shown = f"{kind.SHOWN}/{prediction}"
        pairs = [
            (baseline, candidate) for baseline, candidate in steps if baseline.total(shown) * candidate.total(shown)
        ]
        shares = [
            candidate.total(shown) / (baseline.total(shown) + candidate.total(shown)) for baseline, candidate in pairs
        ]
        self._baseline = _weighed([baseline for baseline, _ in pairs], shares)
        self._candidate = _weighed([candidate for _, candidate in pairs], [1 - share for share in shares])

    def judge(self, gate: str, limit: float) -> Finding | None:
        if gate == "calibrationError":
            return self._calibration(gate, limit)
        if gate == "valueDrop":
            return self._drop(gate, limit, kind.VALUE, "value per request")
        return self._drop(gate, limit, kind.OBSERVED, "outcome rate")

    def _mean(self, side: Side, series_kind: str) -> Mean:
        return side.mean(f"{series_kind}/{self._prediction}")

    def _drop(self, gate: str, limit: float, series_kind: str, measure: str) -> Finding | None:
        candidate, baseline = self._mean(self._candidate, series_kind), self._mean(self._baseline, series_kind)
        if baseline.value <= 0:
            return None
        drop = 1 - candidate.value / baseline.value
        expected = self._baseline.total(f"{kind.OBSERVED}/{self._prediction}")
        # Outcomes, not impressions, measure how much is known.
        excess = shortfall(candidate._replace(samples=expected), baseline, paired=False, times=1 - limit)
        verdict = _verdict(excess, expected)
        what = (
            f"has {1 - drop:.2f}× the {measure} of {self._against}, {candidate.value:.3g} against {baseline.value:.3g},"
        )
        return self._finding(gate, verdict, drop, f"a drop of {percent(limit)}", what)

    def _calibration(self, gate: str, limit: float) -> Finding | None:
        predicted, observed = self._mean(self._own, kind.PREDICTED), self._mean(self._own, kind.OBSERVED)
        if predicted.value <= 0:
            return None
        observed = observed.less(self._mean(self._own, kind.UNPREDICTED))
        over = mean_excess(predicted, observed, paired=True, times=1 + limit)
        under = shortfall(predicted, observed, paired=True, times=1 - limit)
        expected = max(predicted.value, observed.value) * observed.samples if observed.cells >= 2 else 0
        # Before the first outcome, count one, so that the ratio has a size.
        error = abs(predicted.value / max(observed.value, 1 / observed.samples) - 1)
        what = f"predicts a rate of {predicted.value:.3g} where users show {observed.value:.3g}"
        verdict = _verdict(Excess(*map(max, over, under)), expected)
        return self._finding(gate, verdict, error, f"an error of {percent(limit)}", what)

    def _finding(self, gate: str, verdict: Verdict, value: float, limit: str, what: str) -> Finding:
        requests = round(self._own.total(f"{kind.OUTCOMES}/{self._prediction}"))
        message = (
            f"{what} for {self._prediction} in scene {self._scene} (allowed {limit}; feedback on {requests:,} requests)"
        )
        return Finding(gate, verdict, value, limit, requests, message, veto_only=True, concern=value)


def _weighed(sides: list[Side], weights: list[float]) -> Side:
    each = [weight for side, weight in zip(sides, weights, strict=True) for _ in side.tallies]
    return Side((tally for side in sides for tally in side.tallies), each)


def _verdict(excess: Excess, expected_outcomes: float) -> Verdict:
    if expected_outcomes >= ENOUGH_OUTCOMES and excess.at_least > 0:
        return "Fail"
    if expected_outcomes >= ENOUGH_OUTCOMES and excess.at_most <= 0:
        return "Pass"
    return "NotEnoughEvidence"
