"""The gate on how far the candidate orders a request's candidates as the stable release does. It needs no feedback."""

from collections.abc import Collection

from rankplane.contract import evidence as kind
from rankplane_operator.api.gates import Gates, Verdict
from rankplane_operator.rollout.gates.findings import EARLIEST_FAILURE, Finding, pass_margin
from rankplane_operator.rollout.gates.outputs import SCORE
from rankplane_operator.rollout.gates.sequential import below
from rankplane_operator.rollout.gates.shadow import Shadow, unjudged

NAME = "orderAgreement"
# Two candidates agree by 1 or -1, so a few requests may all be alike by chance, and then show no variance.
_FEWEST_REQUESTS, _MANY_CELLS = 30, 10
# Where fewer of the requests than this have an order at all, the gate can veto but is not waited for.
_ORDERED_SHARE = 0.05


def is_on(gates: Gates) -> bool:
    return gates.min_order_agreement > -1


def order_findings(gates: Gates, shadow: Shadow, same_formula: bool) -> list[Finding]:
    """Another formula gives another order on purpose, so then only the models' outputs are judged."""
    names = shadow.pairs.subjects(kind.ORDERED)
    findings = [_agreement(gates, shadow, name) for name in names if same_formula or name != SCORE]
    if same_formula or SCORE not in names:
        return findings
    agreed = shadow.pairs.mean(f"{kind.AGREEMENT}/{SCORE}").value
    aside = f"the formula is new, so the final score's {agreed:.2f} is not judged"
    return [finding._replace(note="; ".join(filter(None, (finding.note, aside)))) for finding in findings]


def order_unjudged(gates: Gates, shadows: Collection[Shadow]) -> Finding:
    cause, note = "the stable release scored no request's candidates differently", "no request had an order"
    if any(shadow.pairs.subjects(kind.ORDERED) for shadow in shadows):
        cause, note = "the formula is new, and the releases have no model output in common", "nothing in common"
    return unjudged(NAME, _limit(gates), "its order", shadows, cause, note)


def _agreement(gates: Gates, shadow: Shadow, name: str) -> Finding:
    agreed, ordered = shadow.pairs.mean(f"{kind.AGREEMENT}/{name}"), round(shadow.pairs.total(f"{kind.ORDERED}/{name}"))
    excess = below(agreed, gates.min_order_agreement)
    verdict: Verdict = "NotEnoughEvidence"
    if ordered >= min(gates.min_requests, _FEWEST_REQUESTS):
        is_broad = agreed.cells >= _MANY_CELLS or ordered >= min(gates.min_requests, EARLIEST_FAILURE)
        if excess.at_least > 0 and is_broad:
            verdict = "Fail"
        elif shadow.requests >= gates.min_requests and excess.estimate <= 0 and excess.at_most <= pass_margin(gates):
            verdict = "Pass"
    overlap = shadow.pairs.mean(f"{kind.TOP_OVERLAP}/{name}")
    note = f"top ten overlap {overlap.value:.0%}" if overlap.samples else ""
    message = (
        f"agrees {agreed.value:.2f} with the stable release on the order of {shadow.outputs.title(name)} "
        f"in scene {shadow.scene} (allowed {_limit(gates)}; {note}{'; ' * bool(note)}{ordered:,} shadow requests)"
    )
    if verdict == "Fail":
        message += (
            ". If it is meant to rank differently, lower rollout.gates.minOrderAgreement (-1 turns it off) "
            "and run `rankplane retry`"
        )
    veto_only = ordered < _ORDERED_SHARE * shadow.requests
    # A model's output names the cause. The score that the formula makes of it only shows the effect.
    concern = -agreed.value - 0.01 * (name == SCORE)
    return Finding(NAME, verdict, agreed.value, _limit(gates), ordered, message, veto_only, concern, note)


def _limit(gates: Gates) -> str:
    return f"at least {gates.min_order_agreement:.2f}"
