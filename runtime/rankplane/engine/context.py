"""What a schedule is asked to do for one request, and what came of it."""

import asyncio
import enum
import time
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple

from rankplane.contract.events import EVENTS
from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.engine.arranging import Arranged
from rankplane.engine.workers import Tier
from rankplane.tables.columns import Array, named
from rankplane.telemetry.answer import Answer, Coverage, Placement


class Level(enum.IntEnum):
    """The ladder, numbered as the proto's Degradation. The light model scores the truncated candidates."""

    FULL = 0
    TRUNCATED = 1
    LIGHT = 2
    DEFAULT = 3


class Counters(NamedTuple):
    """The source `events`, which is read before the scene runs."""

    fields: Mapping[str, Any]
    """Those with one value for the request: a number, or a list of item keys."""
    columns: Mapping[str, Array]
    """Those with a number for each of the request's candidates."""
    late: str = ""
    """Why some are absent, and so unknown."""
    stale: str = ""
    """Why some may lack recent events."""


class RequestContext:
    """Admission may change it until the first stage begins. Call-outs only read it."""

    light_nodes: Collection[str] = ()
    """Nodes that use their light model whatever the level."""
    defaults: Mapping[str, Mapping[str, Any]] | None = None
    """For a warm-up: every fetch and call is soft, and one that finds nothing gives these fields, by node."""
    offline: bool = False
    """Nothing outside the pod is asked, so that the same request always gives the same scores."""
    trace: tuple[tuple[str, str], ...] = ()
    """The caller's trace context, as gRPC metadata to pass on."""
    counters: Counters | None = None
    """For a scene that reads any."""
    logged_counters: "asyncio.Task[Counters] | None" = None
    """Those that only the dump wants. The request does not wait for them."""
    measure_coverage: bool = False
    reservation: object = None
    """A large request's share of the pod's memory, which stays reserved while this context lives."""

    def __init__(
        self,
        request: RankRequest,
        arrived: float,
        deadline: float,
        tier: Tier,
        level: Level = Level.FULL,
        unix_time: float | None = None,
    ) -> None:
        """`arrived` and `deadline` are by time.monotonic."""
        self.request, self.arrived, self.deadline, self.tier, self.level = request, arrived, deadline, tier, level
        self.unix_time = time.time() if unix_time is None else unix_time
        """Read once, so that every step and the dump see the same time."""
        self.candidates = len(request.item_ids) or len(request.item_keys)
        self.sent_columns: dict[str, Any] = {}
        """The candidate fields that have been read so far, each converted once."""


class StepTiming(NamedTuple):
    """A stretch of one step: CPU time on a worker, or the wait for I/O."""

    node: str
    stage: str
    started: float
    queued: float
    ran: float
    on_cpu: bool


Stretch = tuple[Sequence[tuple[str, str]], Array, int, int, float, float, float, float]
"""A turn on a worker: the program's steps and when each began, the turn's first and last step, when it was ready, began
and ended, and its CPU time. It is a plain tuple since every request makes one, and few are looked at soon."""


class Ranked(NamedTuple):
    """What a scene's last step gives."""

    scores: Array
    positions: Array | None
    """Where the scored candidates stand in the request. None when they are all of them."""
    predictions: dict[str, Array]
    bundles: dict[str, str]
    """The name of the bundle that answered, by node."""
    degradation: Level
    coverage: list[Coverage]
    helped_seconds: float
    """The CPU time of shards on other workers."""
    reached: Mapping[str, Array | None] = {}
    """The positions of each prediction that was made for other candidates than the score, in another phase."""
    order: list[int] | None = None
    emptied: bool = False
    """There were known candidates, and a select kept none."""
    placements: Sequence[Placement] = ()
    skipped_pins: Mapping[tuple[str, str], int] = {}


class Interleaved(NamedTuple):
    """What came of a request in an interleaving test. The fields are an Answer's."""

    sides: bytes
    rival: str
    not_interleaved: str
    variant: Answer | None


class Execution:
    """The record of one run of a schedule. Only the loop writes it."""

    ranked: Ranked | None = None
    unscored: Arranged | None = None
    """The order of an answer that got no scores."""
    interleaved: Interleaved | None = None
    results: Mapping[str, Any] = MappingProxyType({})
    """What I/O and call-outs gave. It is empty if a worker may still be busy with the request."""
    partial_results = results
    """What they have given so far. A worker may still add to it."""
    cpu_seconds = 0.0
    error: Exception | None = None
    missed_deadline = False

    def __init__(self, context: RequestContext) -> None:
        self.context = context
        self.stretches: list[Stretch] = []
        self.waits: list[StepTiming] = []
        """For I/O."""
        self.late: dict[str, str] = {}
        """The cause, by node."""
        if (counters := context.counters) and (cause := counters.late or counters.stale):
            self.late[EVENTS] = cause

    @property
    def timings(self) -> list[StepTiming]:
        """In the order of their starts. The steps of a turn share its CPU time as they shared its duration."""
        timings, arrived = self.waits.copy(), self.context.arrived
        for steps, ticks, first, last, ready_at, began, ended, cpu in self.stretches:
            starts, share, queued = ticks.tolist()[first : last + 1], cpu / (ended - began or 1e-9), began - ready_at
            _, *ends = *filter(None, starts), ended
            for (node, stage), end in zip(compress(steps[first : last + 1], starts), ends, strict=True):
                until = began if end < began else end if end < ended else ended
                timings.append(named(StepTiming, (node, stage, began - arrived, queued, share * (until - began), True)))
                began, queued = until, 0.0
        return sorted(timings, key=attrgetter("started")) if self.waits else timings

    def cpu_seconds_of(self, node: str) -> float:
        return sum(timing.ran for timing in self.timings if timing.on_cpu and timing.node == node)
