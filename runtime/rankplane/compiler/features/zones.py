"""A time zone as a table that a kernel can read."""

from bisect import bisect_left
from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo

_END_OF_2099 = 4_102_444_800
# Since 1970, no zone has changed its clocks twice within this time.
_STEP_SECONDS = 4 * 86_400


@cache
def utc_offsets(name: str) -> tuple[list[int], list[float]]:
    """Unix times and their offsets in seconds, from 1970 to 2099. Each change of the clocks is there twice."""
    zone = ZoneInfo(name)

    def offset_at(time: int) -> float:
        offset = datetime.fromtimestamp(time, zone).utcoffset()
        return offset.total_seconds() if offset else 0.0

    times, offsets = [0], [offset_at(0)]
    for start in range(0, _END_OF_2099, _STEP_SECONDS):
        if offset_at(start + _STEP_SECONDS) != offsets[-1]:
            span = range(start, start + _STEP_SECONDS + 1)
            change = span[bisect_left(span, True, key=lambda time: offset_at(time) != offsets[-1])]
            times += change, change
            offsets += offsets[-1], offset_at(change)
    return times, offsets
