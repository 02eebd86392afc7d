"""From a new process to Ready, and the memory that it then holds, beside the last release."""

import os
import shutil
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import machine
from benchmarks.bench import Bench
from benchmarks.clients import rank_cost
from benchmarks.installs import CURRENT, Install, last_release
from benchmarks.memory import GIB
from benchmarks.pods import run_pod
from benchmarks.workload import Workload
from rankplane.contract.release import BundleRef


class _Start(NamedTuple):
    seconds: float
    memory: int
    cpu_ms: float


class _Starter:
    """Starts one installation's rankers. It has kernels of its own, which only the first start compiles."""

    def __init__(self, bench: Bench, install: Install, bundle: dict[str, BundleRef]) -> None:
        self._bench, self._install, self._bundle = bench, install, bundle
        self._cache, self._home = bench.folder(), bench.folder()

    def cold(self, workload: Workload) -> _Start:
        shutil.rmtree(self._cache)
        self._cache.mkdir()
        return self.warm(workload)

    def warm(self, workload: Workload) -> _Start:
        bench, home = self._bench, str(self._home)
        release, items = bench.release(self._bundle, workload=workload), bench.items(workload)
        _read_ahead(Path(items.uri))
        cpus = [machine.SERVER_CPU]
        with run_pod(bench.folder(), self._cache, cpus, install=self._install, XDG_CACHE_HOME=home) as pod:
            pod.serve(items=items, stable=release)
            seconds = time.monotonic() - pod.started
            cost = rank_cost(pod, workload.requests(), bench.sizes.round_seconds / 2)
            return _Start(seconds, pod.memory(), cost.cpu_ms)


def start(bench: Bench) -> None:
    """From a new process to Ready"""
    workload, current = bench.workload, _Starter(bench, CURRENT, bench.ads())
    first, tenth = current.cold(workload), current.cold(workload.resized(workload.items // 10))
    cold, warm = current.cold(workload), current.warm(workload)
    note = f"{first.seconds - cold.seconds:.0f} s more than a cold start"
    bench.record("First start on a new CPU model", first.seconds, "s", note=note, headline=True)
    bench.record("Warm restart", warm.seconds / cold.seconds, "× cold", at_most=0.25)
    for name, whole, part in zip(("Cold start", "Memory", "CPU time for a request"), cold, tenth, strict=True):
        bench.record(f"{name} with ten times the items", whole / part, "×", at_most=10)

    earlier = _Starter(bench, last_release(), bench.built_by_last_release("ads104"))
    earlier.cold(workload.resized(bench.sizes.small_items))  # so that Python has compiled its modules too
    earlier_cold = earlier.cold(workload)
    restarts = [(current.warm(workload), earlier.warm(workload)) for _ in range(bench.sizes.rounds)]
    warm_now, warm_then = (statistics.median(each.seconds for each in own) for own in zip(*restarts, strict=True))
    for name, now, then, unit in (
        ("Cold start", cold.seconds, earlier_cold.seconds, "s"),
        ("Warm restart", warm_now, warm_then, "s"),
        ("Memory", cold.memory / GIB, earlier_cold.memory / GIB, "GiB"),
    ):
        note = f"{now:.3g} {unit} against {then:.3g} {unit}"
        bench.record(name, now / then, "× last release", at_most=1.25, note=note, headline=True)


def _read_ahead(path: Path) -> None:
    """So that no start pays for the disk and spares the next."""
    path.read_bytes()
    os.sync()
