"""Gives freed memory back to the system. glibc would keep what a burst of calls or a dropped release took."""

import asyncio
import ctypes
import gc
import os

from rankplane.pod import machine

_LOOK_SECONDS = 2.0
_GROWTH_BYTES = 32 << 20
# The burst may still be going on at the first.
_TRIMS_AFTER_GROWTH = 5


def give_back() -> None:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


async def give_back_after_growth() -> None:
    """A pod whose memory is steady pays nothing."""
    usual, trims_due = machine.private_bytes(os.getpid()), 0
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        if (held := machine.private_bytes(os.getpid())) > usual + _GROWTH_BYTES:
            trims_due = _TRIMS_AFTER_GROWTH
        usual = min(usual, held)
        if trims_due:
            await asyncio.to_thread(give_back)
            usual, trims_due = machine.private_bytes(os.getpid()), trims_due - 1
            # While trimming still frees much, the burst is not over.
            trims_due = _TRIMS_AFTER_GROWTH if held - usual > _GROWTH_BYTES // 4 else trims_due
