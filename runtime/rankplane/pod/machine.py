"""The cores and memory that this process really has."""

import os
from pathlib import Path

from rankplane.contract.pod import PodSettings

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# The rest is left for requests in progress and for the allocator's slack.
_USABLE_SHARE = 0.9


def cpus() -> list[int]:
    """Of the main thread, which is never pinned to fewer than the process was given."""
    return sorted(os.sched_getaffinity(os.getpid()))


def is_pinned(settings: PodSettings) -> bool:
    """A kubelet always keeps a core back, so a set that spans the machine is shared whatever its size."""
    return settings.pinning != "Shared" and len(cpus()) == settings.cores < (os.cpu_count() or 0)


def resident_bytes() -> int:
    """With mapped files."""
    return _pages("self")[0] * _PAGE_BYTES


def private_bytes(pid: int) -> int:
    """What the kernel cannot take back without killing the process."""
    resident, shared = _pages(str(pid))
    return (resident - shared) * _PAGE_BYTES


def usable_bytes(settings: PodSettings) -> int:
    return int(settings.memory_bytes * _USABLE_SHARE)


def mebibytes(count: int) -> str:
    return f"{max(count, 0) >> 20:,} MiB"


def _pages(pid: str) -> tuple[int, int]:
    try:
        _, resident, shared, *_ = Path("/proc", pid, "statm").read_bytes().split()
    except (FileNotFoundError, ProcessLookupError):
        return 0, 0
    return int(resident), int(shared)
