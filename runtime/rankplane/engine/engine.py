"""Runs a compiled graph: compute steps on workers, I/O steps on the loop, and a ready successor inline."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from rankplane.engine.run import Level, Run, Spell
from rankplane.engine.workers import Task, Tier, Workers

T = TypeVar("T")


class Step:
    """Shared by all requests, so it keeps a request's state in the Run."""

    node: str
    stage: str


class ComputeStep(Step):
    heavy = False
    """Worth waking another worker for."""

    def run(self, run: Run) -> Task | None:
        """A step that returns a Task is run in slices."""
        raise NotImplementedError


class IoStep(Step):
    async def run(self, run: Run) -> None:
        raise NotImplementedError


class Graph:
    """The first step is the only compute step without inputs. The last waits for all that it needs."""

    def __init__(self, inputs: Mapping[Step, Collection[Step]]) -> None:
        self.steps = list(inputs)
        self.counts = [len(inputs[step]) for step in self.steps]
        self.successors = [[i for i, other in enumerate(self.steps) if step in inputs[other]] for step in self.steps]
        self.io_roots = [i for i, count in enumerate(self.counts) if i and not count]
        self.last = len(self.steps) - 1


class Engine:
    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.loop = asyncio.get_running_loop()
        self._counting = threading.Lock()

    def begin(self, graph: Graph, run: Run) -> Task:
        """On the loop. Starts the I/O that needs nothing, and returns the rest for the caller to schedule."""
        run.waiting = graph.counts.copy()
        self._start_io(graph, run, graph.io_roots)
        return self._compute(graph, run, [0], run.arrived)

    async def finished(self, run: Run) -> None:
        """Returns at the run's end or its deadline. If the caller is cancelled, so is the run."""
        timer = self.loop.call_later(run.deadline - time.monotonic(), run.expire)
        try:
            await run.done
        finally:
            timer.cancel()
            run.stop()

    async def execute(self, graph: Graph, run: Run) -> Run:
        """For work that does not go through admission."""
        self.workers.submit(self.begin(graph, run), run.tier)
        await self.finished(run)
        return run

    async def call(self, function: Callable[[], T], tier: Tier) -> T:
        return await asyncio.wrap_future(self.workers.call(function, tier))

    def _compute(self, graph: Graph, run: Run, ready: list[int], ready_at: float) -> Task:
        """Runs steps until none is ready. Whoever runs the last one, or meets an error, ends the run."""
        while ready:
            index = ready.pop()
            if run.stopped or time.monotonic() > run.deadline:
                return
            try:
                if run.level is not Level.DEFAULT:
                    yield from _timed(graph.steps[index], run, ready_at)
            except Exception as error:
                run.error = error
            if index == graph.last or run.error or run.level is Level.DEFAULT:
                self.loop.call_soon_threadsafe(run.stop)
                return
            ready_at = time.monotonic()
            self._spread(graph, run, ready, self._release(graph, run, index), ready_at)
            if run.tier > Tier.MAIN:
                yield

    def _spread(self, graph: Graph, run: Run, mine: list[int], released: Iterable[int], now: float) -> None:
        io = []
        for index in released:
            step = graph.steps[index]
            if not isinstance(step, ComputeStep):
                io.append(index)
            elif step.heavy and mine and self.workers.idle:
                self._resume(graph, run, [index], now)
            else:
                mine.append(index)
        if io:
            self.loop.call_soon_threadsafe(self._start_io, graph, run, io)

    def _start_io(self, graph: Graph, run: Run, indices: Iterable[int]) -> None:
        if not run.stopped:
            run.io_tasks += [self.loop.create_task(self._io(graph, run, index)) for index in indices]

    async def _io(self, graph: Graph, run: Run, index: int) -> None:
        step, started = graph.steps[index], time.monotonic()
        assert isinstance(step, IoStep)
        try:
            await step.run(run)
        except Exception as error:
            run.error = error
            run.stop()
            return
        now = time.monotonic()
        run.spells.append(Spell(step.node, step.stage, started - run.arrived, 0.0, now - started, False))
        released = self._release(graph, run, index)
        self._start_io(graph, run, [i for i in released if isinstance(graph.steps[i], IoStep)])
        if compute := [i for i in released if isinstance(graph.steps[i], ComputeStep)]:
            self._resume(graph, run, compute, now)

    def _resume(self, graph: Graph, run: Run, ready: list[int], now: float) -> None:
        """A request that has begun goes before those that have not."""
        self.workers.submit(self._compute(graph, run, ready, now), Tier.RESUMED if run.tier is Tier.MAIN else run.tier)

    def _release(self, graph: Graph, run: Run, index: int) -> list[int]:
        released = []
        with self._counting:
            for successor in graph.successors[index]:
                run.waiting[successor] -= 1
                if not run.waiting[successor]:
                    released.append(successor)
        return released


def _timed(step: Step, run: Run, ready_at: float) -> Task:
    assert isinstance(step, ComputeStep)
    slices, more = None, True
    while more and not run.stopped:
        started, cpu = time.monotonic(), time.thread_time()
        slices = slices or step.run(run)
        more = slices is not None and next(slices, True) is None
        ran = time.thread_time() - cpu
        run.spells.append(Spell(step.node, step.stage, started - run.arrived, started - ready_at, ran, True))
        if more:
            ready_at = time.monotonic()
            yield
