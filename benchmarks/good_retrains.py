"""How often the default gates reject a good retrain, in simulation: `python -m benchmarks.good_retrains [RETRAINS]`.

It asks the real gates through the default steps. It does without the rest of the operator, which costs as much again.
"""

import sys
from collections import Counter

import numpy as np

from benchmarks.simulation.crowd import Crowd, Model, pair_tally, tallies
from benchmarks.simulation.rollouts import PODS, RATES, in_shadow
from rankplane.contract.base import seconds
from rankplane.contract.evidence import Evidence
from rankplane_operator.api.rollout import RolloutSpec, Step
from rankplane_operator.rollout.gates import Judgement, Trial, judge_step
from rankplane_operator.rollout.release.steps import steps_of

MOST_REJECTED, RETRAINS_A_LINE = 0.001, 1000
POLICY = RolloutSpec()
# A false alarm needs fresh luck, which takes ever longer as the evidence grows. So the polls are spaced ever wider.
FIRST_POLL_SECONDS, POLL_GROWTH = 2, 3


def good_retrain(seed: int) -> Model:
    """Up to 0.6% worse in loss, which is what a fifth less training data costs, with a mean that is a little off."""
    random = np.random.default_rng(seed)
    return Model(
        scores=random.uniform(0.95, 1.05),
        disagreement=random.uniform(0.05, 0.3),
        agreement=random.uniform(0.75, 0.98),
        noise=0.23 * random.random(),
    )


def ending(seed: int) -> str:
    """Odd and even seeds meet different rates of traffic."""
    record, rate = in_shadow().record, RATES[seed % 2]
    assert record and record.stable and record.rollout
    crowd, stable, candidate = Crowd([seed, rate], good_retrain(seed)), record.stable, record.rollout.candidate
    earlier: list[Evidence] = []
    for number, step in enumerate(steps_of(POLICY), 1):
        trial = Trial(stable.release, candidate.release, candidate.id, 1, number, step.canary or 0, number > 1)
        judgement, evidence = _run_step(crowd, rate, step, trial, earlier, only_vetoes=number > len(POLICY.steps))
        if judgement.verdict == "Fail":
            return f"rejected by {next(each.name for each in judgement.readings if each.verdict == 'Fail')}"
        if judgement.verdict != "Pass" and number <= len(POLICY.steps):
            return "timed out"
        earlier.append(evidence)
    return "promoted"


def _run_step(
    crowd: Crowd, rate: float, step: Step, trial: Trial, earlier: list[Evidence], only_vetoes: bool
) -> tuple[Judgement, Evidence]:
    hold, shadow, elapsed = seconds(step.hold), step.shadow or 0, 0.0
    sums = pairs = np.zeros(1)
    while True:
        until = max(FIRST_POLL_SECONDS, elapsed * POLL_GROWTH)
        until = min(until, hold if elapsed < hold else hold + seconds(POLICY.step_timeout))
        requests, elapsed = rate * (until - elapsed) / (len(PODS) if step.pods else 1), until
        sums = sums + crowd.sums(requests, shadow=shadow, canary=trial.canary)
        pairs = pairs + crowd.pairs(requests, shadow) if shadow else pairs
        evidence = Evidence(
            release=trial.release,
            attempt=trial.attempt,
            scene="feed",
            step_epoch=trial.step_epoch,
            paired=shadow > 0,
            pairs=pair_tally(pairs) if shadow else None,
            **tallies(sums),
        )
        judgement = judge_step(POLICY.gates, [*earlier, evidence], trial)
        is_over = elapsed >= hold and (only_vetoes or judgement.verdict == "Pass")
        if is_over or judgement.verdict == "Fail" or elapsed >= hold + seconds(POLICY.step_timeout):
            return judgement, evidence


def main(retrains: int) -> None:
    counts: Counter[str] = Counter()
    for first in range(0, retrains, RETRAINS_A_LINE):
        counts.update(map(ending, range(first, min(first + RETRAINS_A_LINE, retrains))))
        endings = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
        print(f"Of {counts.total():,}: {endings}", flush=True)
    if retrains - counts["promoted"] > MOST_REJECTED * retrains:
        sys.exit(f"More than {MOST_REJECTED:.1%} were not promoted.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
