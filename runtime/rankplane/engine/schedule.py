"""A scene as the engine runs it: a list of stages, each of which is one hand-off from the loop to a worker."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from rankplane.contract.scenes import Quota
from rankplane.engine.admission.costs import Costs
from rankplane.engine.context import RequestContext

Results = Mapping[str, Any]
"""What the steps so far gave, by their `output`. A source's result has the attribute `fields`."""

RANKED = "/ranked"
"""The output of a scene's last step."""


class Step:
    """Shared by all requests. It reads earlier results and returns its own."""

    node: str
    stage: str
    output: str


class ComputeStep(Step):
    heavy = False
    """Worth a stage of its own while I/O is awaited."""

    def run(self, context: RequestContext, results: Results) -> Any:
        raise NotImplementedError


class Unfinished(NamedTuple):
    """What a step returns after a slice of its work. It is run again, and finds this as its own result."""

    progress: Any


class Awaited(Protocol):
    @property
    def late(self) -> str:
        """Why nothing came, if that is so."""


class IoStep(Step):
    async def run(self, context: RequestContext, results: Results) -> Awaited:
        raise NotImplementedError


class Stage(NamedTuple):
    starts: Sequence[tuple[IoStep, Sequence[IoStep]]]
    """I/O to set going, each after the other I/O that it reads."""
    awaits: Sequence[IoStep]
    computes: Sequence[ComputeStep]


Schedule = Sequence[Stage]


@dataclass(eq=False)
class ScheduledScene:
    name: str
    schedule: Schedule
    costs: Costs
    quotas: Mapping[str, Quota]
    """By node."""
    light_nodes: Collection[str]
    """Those that have a light model."""
