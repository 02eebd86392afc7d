"""Which candidates each part of a scene runs on, and how many each select keeps under overload."""

from collections.abc import Iterable, Mapping, Sequence

from rankplane.contract.scenes import Node
from rankplane.contract.wiring import source_of
from rankplane.engine.context import Level
from rankplane.engine.steps.candidates import CANDIDATES

Phase = frozenset[str]
"""The candidates that all of these selects kept. With none, it is all that the request's lookup found."""


class Phases:
    def __init__(self, nodes: Sequence[Node], reads: Mapping[str, Iterable[str]], truncate_to: int | None) -> None:
        """`nodes` has each after those that it reads."""
        self._truncate_to = truncate_to
        self.of_node: dict[str, Phase] = {}
        """What a node is given: what its `candidates` kept, and reached every node that it reads."""
        self._kept: dict[str, Phase] = {}
        for node in nodes:
            phase = self.of_fields(reads[node.name]) | self._kept.get(node.candidates or "", Phase())
            self.of_node[node.name] = phase
            if node.select:
                self._kept[node.name] = phase | {node.name}
        worked_on = Phase().union(*(self.of_node[node.name] for node in nodes if not node.select))
        self._tops = {node.name: node.select.top for node in nodes if node.select and node.select.top}
        # To shrink any other select would save no work.
        self._shrinkable = worked_on & self._tops.keys()
        self._last = self._shrinkable.difference(*(self.of_node[name] for name in self._shrinkable))

    def of_fields(self, fields: Iterable[str]) -> Phase:
        return Phase().union(*(self.of_node.get(source_of(field), Phase()) for field in fields))

    def narrowest(self, phase: Phase) -> list[str]:
        """The selects that say all there is to say of a phase. Only one that joins branches has several."""
        return sorted(phase.difference(*(self.of_node[name] for name in phase)))

    def output(self, phase: Phase) -> str:
        """The step's output that holds its candidates."""
        return "&".join(self.narrowest(phase)) or CANDIDATES

    @property
    def truncates_from(self) -> Level:
        """The level at which the request's own list is truncated. Later phases shrink first."""
        return Level.LIGHT if self._shrinkable else Level.TRUNCATED

    def tops(self, select: str) -> list[int]:
        """How many it keeps at each level. Nothing if it has no `top`."""
        if (top := self._tops.get(select)) is None:
            return []
        shrinks_from = Level.TRUNCATED if select in self._last else Level.LIGHT
        shrunk = self._truncate_to if self._truncate_to and self._truncate_to < top else (top + 1) // 2
        return [shrunk if select in self._shrinkable and level >= shrinks_from else top for level in Level]

    @property
    def last_sizes(self) -> list[int]:
        """The most candidates in the last phase, at each level. Nothing if no `top` starts a phase."""
        return [max(tops) for tops in zip(*map(self.tops, self._last), strict=True)]
