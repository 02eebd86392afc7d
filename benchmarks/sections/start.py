"""From a new process to Ready, and the memory that it then holds."""

import os
import shutil
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import machine
from benchmarks.bench import Bench
from benchmarks.clients import rank_cost
from benchmarks.memory import GIB
from benchmarks.pods import run_pod
from benchmarks.workload import Workload
from rankplane.contract.release import BundleRef


class _Start(NamedTuple):
    seconds: float
    memory: int
    cpu_ms: float


class _Starter:
    """Starts rankers with kernels of their own, which only the first start compiles."""

    def __init__(self, bench: Bench, bundle: dict[str, BundleRef]) -> None:
        self._bench, self._bundle = bench, bundle
        self._cache, self._home = bench.folder(), bench.folder()

    def cold(self, workload: Workload) -> _Start:
        shutil.rmtree(self._cache)
        self._cache.mkdir()
        return self.warm(workload)

    def on_another_cpu(self, workload: Workload) -> _Start:
        """With only the portable form of the kernels, which the image has."""
        for machine_code in self._home.rglob("*.o"):
            machine_code.unlink()
        return self.cold(workload)

    def warm(self, workload: Workload) -> _Start:
        bench, home = self._bench, str(self._home)
        release, items = bench.release(self._bundle, workload=workload), bench.items(workload)
        _read_ahead(Path(items.uri))
        cpus = [machine.SERVER_CPU]
        with run_pod(bench.folder(), self._cache, cpus, XDG_CACHE_HOME=home) as pod:
            pod.serve(items=items, stable=release)
            seconds = time.monotonic() - pod.started
            cost = rank_cost(pod, workload.requests(), bench.sizes.round_seconds / 2)
            return _Start(seconds, pod.memory(), cost.cpu_ms)


def start(bench: Bench) -> None:
    """From a new process to Ready"""
    workload, current = bench.workload, _Starter(bench, bench.ads())
    first, tenth = current.cold(workload), current.cold(workload.resized(workload.items // 10))
    from_image, cold = current.on_another_cpu(workload), current.cold(workload)
    warm = statistics.median(current.warm(workload).seconds for _ in range(bench.sizes.rounds))
    for name, each in (("after `pip install`", first), ("of the image on a new CPU model", from_image)):
        note = f"{each.seconds - cold.seconds:.0f} s more than a cold start"
        bench.record(f"First start {name}", each.seconds, "s", note=note, headline=True)
    bench.record("Warm restart", warm / cold.seconds, "× cold", at_most=0.25, note=f"{warm:.2f} s", headline=True)
    for name, whole, part in zip(("Cold start", "Memory", "CPU time for a request"), cold, tenth, strict=True):
        bench.record(f"{name} with ten times the items", whole / part, "×", at_most=10)
    bench.record("Cold start", cold.seconds, "s", headline=True)
    bench.record("Memory", cold.memory / GIB, "GiB", headline=True)


def _read_ahead(path: Path) -> None:
    """So that no start pays for the disk and spares the next."""
    path.read_bytes()
    os.sync()
