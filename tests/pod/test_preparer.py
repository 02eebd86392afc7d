"""The order and the priority of loads, with real children."""

import asyncio
import os
import time

import pytest

from rankplane.contract.errors import UnavailableError
from rankplane.contract.pod import PodSettings
from rankplane.pod import preparer as module
from rankplane.pod.preparer import Preparer


@pytest.fixture
def preparer(tmp_path):
    preparer = Preparer(
        PodSettings(service="s", token_file=tmp_path, cache=tmp_path, state=tmp_path, memory_bytes=2**40)
    )
    preparer.has_traffic, preparer.background_niceness = True, 19
    yield preparer
    preparer.close()


async def load(preparer, function, *arguments, urgent=False):
    async with preparer.turn(urgent):
        return await preparer.in_child(function, *arguments)


async def test_a_rollback_ends_the_running_load_passes_the_waiting_ones_and_keeps_its_priority(preparer):
    preparer.background_niceness = 5
    running = asyncio.create_task(load(preparer, time.sleep, 600))
    waiting = asyncio.create_task(load(preparer, time.sleep, 600))
    await asyncio.sleep(0)
    assert await load(preparer, os.nice, 0, urgent=True) == os.nice(0)
    with pytest.raises(UnavailableError, match="gave way to a rollback"):
        await running
    assert not waiting.done()
    waiting.cancel()
    await asyncio.wait([waiting])


@pytest.mark.parametrize(("saturated", "niceness"), [([False], 19), ([True], 8), ([False, True], 8)])
async def test_a_load_gets_a_share_of_cores_that_requests_saturate(preparer, monkeypatch, saturated, niceness):
    """The readings are the glance before the load, and then one while its child runs."""
    readings = iter(saturated)
    monkeypatch.setattr(module._CpuMeter, "is_saturated", property(lambda _: next(readings, False)))
    monkeypatch.setattr(module, "_STARVED_SECONDS", 0)
    monkeypatch.setattr(module, "_POLL_SECONDS", 0.001)
    assert await load(preparer, os.nice, 0) == max(niceness, os.nice(0))
