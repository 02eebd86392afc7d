import asyncio
import threading
import time

import pytest

from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.engine.engine import ComputeStep, Engine, Graph, IoStep
from rankplane.engine.run import Run
from rankplane.engine.workers import Tier, Workers


class Compute(ComputeStep):
    def __init__(self, node, action=lambda run: None):
        self.node = self.stage = node
        self.run = action


class Io(IoStep):
    def __init__(self, node, action):
        self.node = self.stage = node
        self.run = action


@pytest.fixture
async def engine():
    workers = Workers(1)
    yield Engine(workers)
    workers.close()


def new_run(tier=Tier.MAIN, seconds=60):
    now = time.monotonic()
    return Run(RankRequest(), now, now + seconds, tier, {}, asyncio.get_running_loop().create_future())


def chain(*steps):
    return Graph({step: steps[index - 1 : index] for index, step in enumerate(steps)})


async def test_waiting_for_io_holds_no_worker(engine):
    answered = asyncio.Event()
    waiting = asyncio.ensure_future(
        engine.execute(chain(Compute("a"), Io("b", lambda _: answered.wait()), Compute("c")), new_run())
    )
    await engine.execute(chain(Compute("other")), new_run())
    assert not waiting.done()
    answered.set()
    assert [spell.node for spell in (await waiting).spells] == ["a", "b", "c"]


async def test_a_cancelled_request_stops_at_the_next_node(engine):
    began, go_on, run = threading.Event(), threading.Event(), new_run()
    slow = Compute("slow", lambda _: began.set() or (go_on.wait() and None))
    request = asyncio.ensure_future(engine.execute(chain(slow, Compute("never")), run))
    await asyncio.to_thread(began.wait)
    request.cancel()
    await asyncio.wait([request])
    go_on.set()
    await engine.execute(chain(Compute("other")), new_run())
    assert [spell.node for spell in run.spells] == ["slow"]


async def test_the_deadline_ends_a_run_and_cancels_its_io(engine):
    cancelled = asyncio.Event()

    async def frozen(_):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    first, fetch = Compute("a"), Io("frozen", frozen)
    run = await engine.execute(Graph({first: [], fetch: [], Compute("c"): [first, fetch]}), new_run(seconds=0.05))
    assert run.missed_deadline and await cancelled.wait()


async def test_background_work_gives_way_between_slices(engine):
    order = []

    def heavy(_):
        for number in range(3):
            order.append(f"slice {number}")
            if number == 0:
                engine.workers.call(lambda: order.append("shadow"), Tier.SHADOW)
                engine.workers.call(lambda: order.append("main"), Tier.MAIN)
            yield

    await engine.execute(chain(Compute("heavy", heavy)), new_run(Tier.EXPERIMENT))
    await engine.call(list, Tier.SHADOW)
    assert order == ["slice 0", "main", "slice 1", "slice 2", "shadow"]


async def test_a_failing_step_ends_the_run_with_its_error(engine):
    run = await engine.execute(chain(Compute("a", lambda _: 1 / 0), Compute("never")), new_run())
    assert isinstance(run.error, ZeroDivisionError) and not run.spells


def test_shards_run_on_idle_workers_at_once():
    workers, both = Workers(2), threading.Barrier(2)
    try:
        workers.call(lambda: workers.share([lambda: both.wait(60)] * 2), Tier.MAIN).result(90)
    finally:
        workers.close()
    assert not both.broken
