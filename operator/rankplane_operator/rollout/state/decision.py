"""What one decision asks of the platform."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rankplane.contract.assignment import Assignment
from rankplane_operator.api.experiment import ExperimentPlan
from rankplane_operator.api.meta import clipped
from rankplane_operator.api.resources import AnyResource
from rankplane_operator.api.service import RankService
from rankplane_operator.api.service_status import RankServiceStatus
from rankplane_operator.rollout.state.record import Record

_MAX_EVENT = 1024

EventType = Literal["Normal", "Warning"]


@dataclass(frozen=True, slots=True)
class Event:
    about: RankService | ExperimentPlan
    type: EventType
    reason: str
    message: str


def event_about(about: RankService | ExperimentPlan, type: EventType, reason: str, message: str) -> Event:
    return Event(about, type, str(reason), clipped(message, _MAX_EVENT))


@dataclass(frozen=True, slots=True)
class Decision:
    record: Record
    """The observed record itself when nothing changed. Any other must be saved before anything is pushed."""
    assignments: Mapping[str, Assignment]
    """By pod name."""
    boot: Assignment
    """For the boot file. It holds no candidate and no experiment, and has no stable release before the first."""
    towers: frozenset[str]
    """Towers that a live release still calls. Their pods must stay even if the spec has dropped them."""
    status: RankServiceStatus
    updates: Sequence[AnyResource]
    """The resources whose status has changed, each with its new status. Empty while idle."""
    events: Sequence[Event]
