"""What a scene has lately cost at each level, so that a request's cost is known before it runs."""

import math
from collections import deque
from collections.abc import Sequence
from functools import lru_cache, partial

from rankplane.engine.context import Level

_REMEMBERED, _WEIGHTS_KEPT = 15, 1024
# The work that a request needs whatever its size is about that of this many candidates.
_OVERHEAD_CANDIDATES = 50
# A candidate of the last phase is taken to cost as much as this many of the first.
_LAST_PHASE_WEIGHT = 10
_STALE_SECONDS = 1.0
# A request is outsized if it is this many times the usual one, unless it is known to be quick all the same.
_OUTSIZED_TIMES, _QUICK_SECONDS = 8, 0.005


class Costs:
    """The loop writes and workers read, without a lock."""

    def __init__(self, truncate_to: int | None, last_phase: Sequence[int] = ()) -> None:
        """`last_phase` has its most candidates at each level, if the scene has phases."""
        self._recent: list[deque[float]] = [deque(maxlen=_REMEMBERED) for _ in Level]
        self._medians = [0.0 for _ in Level]
        self._measured = [0.0 for _ in Level]
        self._limits: deque[int] = deque(maxlen=_REMEMBERED)
        self.usual_limit = math.inf
        """No request of fewer candidates is outsized."""
        self._weight = lru_cache(_WEIGHTS_KEPT)(partial(_weight, truncate_to, last_phase))

    def estimate(self, level: Level, candidates: int, now: float) -> float:
        """CPU seconds. An old median counts as unknown, which is zero, or one slow spell would bar a level forever."""
        if now - self._measured[level] > _STALE_SECONDS:
            return 0.0
        return self._medians[level] * self._weight(level, candidates)

    def is_outsized(self, candidates: int, now: float) -> bool:
        return candidates >= self.usual_limit and not 0 < self.estimate(Level.FULL, candidates, now) < _QUICK_SECONDS

    def observe(self, level: Level, candidates: int, seconds: float, now: float) -> None:
        limits, recent, limit = self._limits, self._recent[level], _OUTSIZED_TIMES * (candidates + _OVERHEAD_CANDIDATES)
        limits.append(limit)
        if limit != self.usual_limit:  # One more of the median's size leaves it where it is.
            self.usual_limit = sorted(limits)[(len(limits) - 1) // 2]
        recent.append(seconds / self._weight(level, candidates))
        self._medians[level], self._measured[level] = sorted(recent)[(len(recent) - 1) // 2], now


def _weight(truncate_to: int | None, last_phase: Sequence[int], level: Level, candidates: int) -> int:
    if last_phase:
        first = min(candidates, truncate_to or candidates) if level >= Level.LIGHT else candidates
        candidates = first // _LAST_PHASE_WEIGHT + min(first, last_phase[level])
    elif level and truncate_to:
        candidates = min(candidates, truncate_to)
    return candidates + _OVERHEAD_CANDIDATES
