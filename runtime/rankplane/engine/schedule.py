"""A scene as the engine runs it: one program, cut into stages. Each stage is one hand-off from the loop to a worker."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from rankplane.contract.scenes import Quota
from rankplane.engine.admission.costs import Costs
from rankplane.engine.context import RequestContext
from rankplane.kernels.program import Program

Results = Mapping[str, Any]
"""What I/O and call-outs have given so far, by name. A source's result has the attribute `fields`."""

RANKED = "/ranked"
"""The result of a scene's last call-out."""


class Awaited(Protocol):
    @property
    def late(self) -> str:
        """Why nothing came, if that is so."""


class IoStep:
    """Shared by all requests. It runs on the loop, reads earlier results and returns its own."""

    node: str
    stage: str
    output: str

    async def run(self, context: RequestContext, results: Results) -> Awaited:
        raise NotImplementedError


class Stage(NamedTuple):
    starts: Sequence[tuple[IoStep, Sequence[IoStep]]]
    """I/O to set going, each after the other I/O that it reads."""
    awaits: Sequence[IoStep]
    start: int
    stop: int
    """Its instructions."""


class Schedule(NamedTuple):
    program: Program
    stages: Sequence[Stage]


@dataclass(eq=False)
class ScheduledScene:
    name: str
    schedule: Schedule
    costs: Costs
    quotas: Mapping[str, Quota]
    """By node."""
    light_nodes: Collection[str]
    """Those that have a light model."""
