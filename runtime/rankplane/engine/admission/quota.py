"""Holds an experiment or a model node to its share of a pod. Only the loop calls it."""

import enum
import math

from rankplane.contract.scenes import Quota

# CPU time not used within this long is lost, which bounds a burst.
_BURST_SECONDS = 1.0
_USAGE_SECONDS = 5.0


class Standing(enum.IntEnum):
    WITHIN = 0
    OVER = 1
    """Only a light model may run."""
    FAR_OVER = 2
    """Even the light model has outrun the quota."""


class Meter:
    def __init__(self, cores: int, now: float) -> None:
        self.concurrent = 0
        self.refused = 0
        self._cores = cores
        self._debt = self._used = 0.0
        self._updated = now
        self._rate: float | None = None

    def standing(self, quota: Quota, now: float) -> Standing:
        self._rate = quota.cpu_percent and quota.cpu_percent / 100 * self._cores
        self._advance(now)
        allowance = self._rate * _BURST_SECONDS if self._rate else float("inf")
        if self._debt <= allowance and self.concurrent < (quota.max_concurrent or float("inf")):
            return Standing.WITHIN
        self.refused += 1
        return Standing.FAR_OVER if self._debt > 2 * allowance else Standing.OVER

    def charge(self, cpu_seconds: float, now: float) -> None:
        self._advance(now)
        self._used += cpu_seconds
        self._debt += cpu_seconds

    def cpu_percent(self, now: float) -> float:
        """Over about the last few seconds."""
        self._advance(now)
        return 100 * self._used / _USAGE_SECONDS / self._cores

    def _advance(self, now: float) -> None:
        elapsed, self._updated = now - self._updated, now
        self._used *= math.exp(-elapsed / _USAGE_SECONDS)
        self._debt = max(self._debt - elapsed * self._rate, 0.0) if self._rate else 0.0
