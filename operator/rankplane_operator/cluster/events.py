"""A service's Kubernetes events. Those of a rollout replace their like of the one before, so `describe` stays short."""

import secrets
from collections import Counter, defaultdict
from dataclasses import dataclass

from rankplane.resources.meta import API_VERSION, timestamp
from rankplane_operator.cluster import kinds
from rankplane_operator.cluster.kinds import Document
from rankplane_operator.rollout.state.decision import StatusEvent
from rankplane_operator.rollout.state.reasons import Reason

# `rankplane history` and the operator's log keep what these said of earlier rollouts.
_OF_EVERY_ROLLOUT = {
    *(Reason.ROLLOUT_STARTED, Reason.STEP_STARTED, Reason.AWAITING_APPROVAL, Reason.STEERED, Reason.PROMOTED),
    *(Reason.ROLLED_BACK, Reason.FAILED, Reason.ABORTED, Reason.SUPERSEDED, Reason.REVERTED),
}


@dataclass
class _Series:
    """One Event object."""

    name: str
    first_at: float
    count: int = 0


class EventSeries:
    def __init__(self) -> None:
        self._series: defaultdict[tuple[str, str], list[_Series]] = defaultdict(list)
        """By the service's uid and the reason, in the order in which a rollout uses them."""
        self._used: Counter[str] = Counter()

    def manifest(self, event: StatusEvent, now: float) -> Document:
        about = event.about
        series = _Series(f"{about.name[:200]}.{secrets.token_hex(8)}", now)
        if about.kind == "RankService" and event.reason in _OF_EVERY_ROLLOUT:
            if event.reason == Reason.ROLLOUT_STARTED:
                self._used.clear()
            earlier, place = self._series[about.metadata.uid, event.reason], self._used[event.reason]
            if place >= len(earlier):
                earlier.append(series)
            series = earlier[min(place, len(earlier) - 1)]
            self._used[event.reason] += 1
        series.count += 1
        namespace = {"namespace": about.metadata.namespace}
        involved = {"apiVersion": API_VERSION, "kind": about.kind, "name": about.name, "uid": about.metadata.uid}
        return kinds.EVENT.document(
            {"name": series.name, **namespace},
            involvedObject=involved | namespace,
            type=event.type,
            reason=event.reason,
            message=event.message,
            source={"component": "rankplane"},
            firstTimestamp=timestamp(series.first_at),
            lastTimestamp=timestamp(now),
            count=series.count,
        )
