"""The calls that wait for one model, and the rules for when a batch of them runs. The caller passes the time in."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from rankplane.contract.base import seconds
from rankplane.contract.release import Batching

T = TypeVar("T")

# Sending the answer takes time too, and run times vary.
_MARGIN_SECONDS = 0.001
_SMOOTHING = 0.2


@dataclass(frozen=True, eq=False)
class Waiting(Generic[T]):
    call: T
    rows: int
    form: object
    """Only calls of equal form share a batch."""
    arrived: float
    deadline: float


class BatchQueue(Generic[T]):
    """Not thread-safe."""

    def __init__(self, batching: Batching) -> None:
        self.batching = batching
        self.waiting: list[Waiting[T]] = []
        """The oldest first."""
        self._seconds_per_row = 0.0

    def due(self) -> float:
        """When the next batch must start: once it is full, a call has waited enough, or a deadline draws near."""
        rows = sum(each.rows for each in self.waiting)
        if rows >= self.batching.max_rows:
            return self.waiting[0].arrived
        last_start = min(each.deadline for each in self.waiting) - rows * self._seconds_per_row - _MARGIN_SECONDS
        return min(self.waiting[0].arrived + seconds(self.batching.max_wait), last_start)

    def expire(self, now: float) -> list[Waiting[T]]:
        expired = [each for each in self.waiting if each.deadline <= now]
        self.waiting = [each for each in self.waiting if each.deadline > now]
        return expired

    def take(self, now: float) -> list[Waiting[T]]:
        """The newest call, and as many others as fit the rows and the deadlines.

        Taking the oldest first would make every call late under overload. A call is never cut up.
        """
        newest, *older = reversed(self.waiting)
        batch, left, rows, deadline = [newest], [], newest.rows, newest.deadline
        for each in older:
            in_time = now + (rows + each.rows) * self._seconds_per_row <= min(deadline, each.deadline)
            if each.form == newest.form and rows + each.rows <= self.batching.max_rows and in_time:
                batch.append(each)
                rows, deadline = rows + each.rows, min(deadline, each.deadline)
            else:
                left.append(each)
        self.waiting = left[::-1]
        return batch

    def record(self, rows: int, run_seconds: float) -> None:
        weight = _SMOOTHING if self._seconds_per_row else 1
        self._seconds_per_row += weight * (run_seconds / rows - self._seconds_per_row)
