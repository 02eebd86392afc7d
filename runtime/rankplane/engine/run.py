"""The state of one request on its way through one graph. Steps on several threads fill separate parts of it."""

import asyncio
import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rankplane.columns import Array
from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.engine.workers import Tier
from rankplane.telemetry.answer import Coverage

_NO_ROWS = np.empty(0, np.int64)


class Level(enum.IntEnum):
    """The ladder, numbered as the proto's Degradation. The light model scores the truncated candidates."""

    FULL = 0
    TRUNCATED = 1
    LIGHT = 2
    DEFAULT = 3


class Spell(NamedTuple):
    """A stretch of one step: CPU time on a worker, or the wait for I/O."""

    node: str
    stage: str
    started: float
    queued: float
    ran: float
    on_cpu: bool


@dataclass(slots=True, eq=False)
class Run:
    request: RankRequest
    arrived: float
    deadline: float
    """Both by time.monotonic."""
    tier: Tier
    values: dict[str, Mapping[str, Any]]
    """The fields of request scope, by source."""
    done: "asyncio.Future[None]"
    level: Level = Level.FULL
    """What is asked for. It may rise until the first step begins."""
    light_nodes: Collection[str] = ()
    """Nodes that use their light model whatever the level."""
    stand_ins: Mapping[str, Mapping[str, Any]] | None = None
    """For a warm-up: every fetch and call is soft, and one that finds nothing gives these fields, by node."""
    measure_coverage: bool = False

    candidates: int = field(init=False)
    stopped: bool = False
    waiting: list[int] = field(default_factory=list)
    """For each step, the inputs that are not yet done."""
    io_tasks: list["asyncio.Task[None]"] = field(default_factory=list)
    slots: dict[str, Any] = field(default_factory=dict)
    """What one step of a node hands to the next."""
    columns: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """The fields with a value for each of `rows`, by source: lists, numpy arrays or arrow arrays."""
    rows: Array = field(default_factory=lambda: _NO_ROWS)
    """The item table's rows of the candidates being scored."""
    positions: Array | None = None
    """Where those candidates stand in the request. None when they are all of them."""

    degradation: Level = Level.FULL
    """What really happened."""
    error: Exception | None = None
    missed_deadline: bool = False
    late: dict[str, str] = field(default_factory=dict)
    """The cause, by node."""
    predictions: dict[str, Array] = field(default_factory=dict)
    result: Array | None = None
    """A score for each of `rows`, or an embedding."""
    coverage: list[Coverage] = field(default_factory=list)
    spells: list[Spell] = field(default_factory=list)
    helped_seconds: float = 0.0
    """The CPU time of shards on other workers."""

    def __post_init__(self) -> None:
        self.candidates = len(self.request.item_ids) or len(self.request.item_keys)

    @property
    def cpu_seconds(self) -> float:
        return self.helped_seconds + sum([spell.ran for spell in self.spells if spell.on_cpu])

    def cpu_seconds_of(self, node: str) -> float:
        return sum(spell.ran for spell in self.spells if spell.on_cpu and spell.node == node)

    def degrade(self, level: Level) -> None:
        self.degradation = max(self.degradation, level)

    def stop(self) -> None:
        """On the loop. Work in progress ends at its next node or slice, and whoever waits for the run goes on."""
        self.stopped = True
        while self.io_tasks:
            self.io_tasks.pop().cancel()
        if not self.done.done():
            self.done.set_result(None)

    def expire(self) -> None:
        if not self.done.done():
            self.missed_deadline = True
            self.stop()
