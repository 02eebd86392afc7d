"""What a scene has lately cost at each level, so that a request's cost is known before it runs."""

from collections import deque

from rankplane.engine.run import Level

_REMEMBERED = 15
# The work that a request needs whatever its size is about that of this many candidates.
_OVERHEAD_CANDIDATES = 50
_STALE_SECONDS = 1.0


class Costs:
    """The loop writes and workers read, without a lock."""

    def __init__(self, truncate_to: int | None) -> None:
        self._truncate_to = truncate_to
        self._recent: list[deque[float]] = [deque(maxlen=_REMEMBERED) for _ in Level]
        self._medians = [0.0 for _ in Level]
        self._measured = [0.0 for _ in Level]

    def estimate(self, level: Level, candidates: int, now: float) -> float:
        """CPU seconds. An old median counts as unknown, which is zero, or one slow spell would bar a level forever."""
        if now - self._measured[level] > _STALE_SECONDS:
            return 0.0
        return self._medians[level] * self._weight(level, candidates)

    def observe(self, level: Level, candidates: int, seconds: float, now: float) -> None:
        recent = self._recent[level]
        recent.append(seconds / self._weight(level, candidates))
        self._medians[level], self._measured[level] = sorted(recent)[(len(recent) - 1) // 2], now

    def _weight(self, level: Level, candidates: int) -> int:
        if level and self._truncate_to:
            candidates = min(candidates, self._truncate_to)
        return candidates + _OVERHEAD_CANDIDATES
