"""This machine: its cores and ports, the time that a process and its children use, and what the hypervisor takes."""

import contextlib
import os
import platform
import re
import socket
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

_TICKS = os.sysconf("SC_CLK_TCK")
GONE = (FileNotFoundError, ProcessLookupError)

CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rankplane"
CPUS = sorted(os.sched_getaffinity(0))
SERVER_CPU, CLIENT_CPU = CPUS[-1], CPUS[0]


def describe() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {len(CPUS)} cores, Python {platform.python_version()}, "
        f"ONNX Runtime {version('onnxruntime')}, grpcio {version('grpcio')}"
    )


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def ticks() -> tuple[int, int]:
    """The machine's stolen time and total time so far."""
    counts = [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]
    return counts[7], sum(counts)


def idle_seconds(cpu: int) -> float:
    (line,) = re.findall(rf"^cpu{cpu} (.*)", Path("/proc/stat").read_text(), re.MULTILINE)
    return sum(map(int, line.split()[3:5])) / _TICKS


@contextlib.contextmanager
def pinned(*cpus: int) -> Iterator[None]:
    """Moves the calling thread, and so whatever it starts."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def family(pid: int) -> dict[int, list[str]]:
    """The process and all its descendants, each with the fields of its stat file that follow the name."""
    stats = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(*GONE):
            stats[int(folder.name)] = (folder / "stat").read_text().rpartition(")")[2].split()
    members = [pid] if pid in stats else []
    for parent in members:
        members += [child for child, fields in stats.items() if int(fields[1]) == parent]
    return {member: stats[member] for member in members}


def cpu_seconds(pid: int) -> float:
    """User and system time of every thread and child, ended ones included."""
    seconds = 0.0
    for member, fields in family(pid).items():
        with contextlib.suppress(OSError):
            # The id that clock_getcpuclockid(3) gives. The stat file counts only in hundredths of a second.
            seconds += time.clock_gettime(~member << 3 | 2) + (int(fields[13]) + int(fields[14])) / _TICKS
    return seconds


def thread_seconds(pid: int) -> dict[int, float]:
    """The CPU time of each living thread."""
    seconds = {}
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(*GONE):
            seconds[int(task.name)] = int((task / "schedstat").read_text().split()[0]) / 1e9
    return seconds
