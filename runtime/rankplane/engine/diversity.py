"""Moves candidates down a list, so that no stretch of it has too many of a kind."""

import heapq
from collections import deque
from collections.abc import Hashable, Iterator, Sequence

from rankplane.contract.scenes import DiversityRule

Kind = tuple[Hashable, ...]
"""A candidate's value for each rule's field. None is like no other."""
_Value = tuple[int, Hashable]
"""A rule's number, and a value of its field."""


def diversified(ranked: Iterator[tuple[int, Kind]], rules: Sequence[DiversityRule]) -> Iterator[int]:
    """Each place goes to the best candidate left that breaks no rule or, if they all do, to the best.

    It takes positions with their kinds, the best first, and reads no more of them than it must.
    """
    window, waiting, fresh = _Window(rules), _Waiting(), enumerate(ranked)
    while True:
        chosen = waiting.first_allowed(window) if waiting.queues else None
        while chosen is None and (upcoming := next(fresh, None)):
            rank, (position, kind) = upcoming
            if blocker := window.blocker(kind):
                waiting.add(blocker, rank, position, kind)
            else:
                chosen = position, kind
        if not (chosen := chosen or waiting.first()):
            return
        window.add(chosen[1])
        yield chosen[0]


class _Window:
    """Which values the next place may not have."""

    def __init__(self, rules: Sequence[DiversityRule]) -> None:
        self._rules = [(rule.max, rule.window) for rule in rules]
        self._next = 0
        self._places: dict[_Value, list[int]] = {}
        self._free_from: dict[_Value, int] = {}

    def allows(self, value: _Value) -> bool:
        return self._free_from.get(value, 0) <= self._next

    def blocker(self, kind: Kind) -> _Value | None:
        for value in enumerate(kind):
            if self._free_from.get(value, 0) > self._next:
                return value
        return None

    def add(self, kind: Kind) -> None:
        for value in enumerate(kind):
            if value[1] is not None:
                most, window = self._rules[value[0]]
                places = self._places.setdefault(value, [])
                places.append(self._next)
                if len(places) >= most:
                    self._free_from[value] = places[-most] + window
        self._next += 1


class _Waiting:
    """Those that were passed over. Each kind waits behind a value that blocked it, so no place looks at them all."""

    def __init__(self) -> None:
        self.queues: dict[Kind, deque[tuple[int, int]]] = {}
        self._behind: dict[_Value, list[tuple[int, Kind]]] = {}
        """Heaps, by the rank of each kind's best."""

    def add(self, blocker: _Value, rank: int, position: int, kind: Kind) -> None:
        if kind not in self.queues:
            self.queues[kind] = deque()
            self._hold(blocker, rank, kind)
        self.queues[kind].append((rank, position))

    def first_allowed(self, window: _Window) -> tuple[int, Kind] | None:
        while freed := [(heap[0][0], value) for value, heap in self._behind.items() if window.allows(value)]:
            value = min(freed)[1]
            if (blocker := window.blocker(self._behind[value][0][1])) is None:
                return self._take(value)
            self._hold(blocker, *self._release(value))
        return None

    def first(self) -> tuple[int, Kind] | None:
        heads = [(heap[0][0], value) for value, heap in self._behind.items()]
        return self._take(min(heads)[1]) if heads else None

    def _take(self, value: _Value) -> tuple[int, Kind]:
        _, kind = self._release(value)
        queue = self.queues[kind]
        _, position = queue.popleft()
        if queue:
            self._hold(value, queue[0][0], kind)
        else:
            del self.queues[kind]
        return position, kind

    def _hold(self, value: _Value, rank: int, kind: Kind) -> None:
        heapq.heappush(self._behind.setdefault(value, []), (rank, kind))

    def _release(self, value: _Value) -> tuple[int, Kind]:
        best = heapq.heappop(self._behind[value])
        if not self._behind[value]:
            del self._behind[value]
        return best
