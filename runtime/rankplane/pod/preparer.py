"""Prepares one thing at a time in a child, within the pod's memory and behind its traffic."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from rankplane.cache import Cache
from rankplane.contract.pod import PodSettings
from rankplane.pod import machine
from rankplane.pod.child import run_in_child

T = TypeVar("T")


class Preparer:
    def __init__(self, settings: PodSettings, niceness: int) -> None:
        self.cache = Cache(settings.cache)
        self.usable_bytes = machine.usable_bytes(settings)
        self.niceness = niceness
        self.has_traffic = False
        """Until the pod has traffic to protect, loading takes all the CPU that it can get."""
        self.one_at_a_time = asyncio.Lock()
        """Held from measuring the free memory until the load has taken its share."""

    async def in_child(self, function: Callable[..., T], *arguments: Any) -> T:
        niceness = self.niceness if self.has_traffic else 0
        return await run_in_child(function, *arguments, memory_bytes=self.usable_bytes, niceness=niceness)
