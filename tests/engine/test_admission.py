import asyncio
import threading
import time

import pytest

from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.engine.admission.costs import Costs
from rankplane.engine.admission.dispatch import Dispatcher
from rankplane.engine.context import Level, RequestContext
from rankplane.engine.executor import Executor
from rankplane.engine.schedule import ComputeStep, ScheduledScene, Stage, Unfinished
from rankplane.engine.workers import Tier, Workers


class Scripted(ComputeStep):
    node = stage = output = "model"

    def __init__(self, run):
        self.run = run


@pytest.fixture
async def dispatcher():
    workers = Workers(1)
    dispatcher = Dispatcher(Executor(workers))
    yield dispatcher
    dispatcher.close()
    workers.close()


def scene_of(run, usual_seconds):
    scene = ScheduledScene("feed", [Stage([], [], [Scripted(run)])], Costs(None), {}, ())
    scene.costs.observe(Level.FULL, 100, usual_seconds, time.monotonic() + 60)
    return scene


def serve(dispatcher, scene, candidates):
    now = time.monotonic()
    context = RequestContext(RankRequest(item_ids=range(candidates)), now, now + 60, Tier.MAIN)
    return asyncio.ensure_future(dispatcher.serve(scene, context, None))


async def test_small_requests_pass_a_huge_one_between_its_slices(dispatcher):
    began, answered = threading.Event(), threading.Event()

    def run(context, _):
        began.set()
        return Unfinished(None) if context.candidates > 100 and not answered.wait(0.001) else None

    scene = scene_of(run, usual_seconds=0.002)
    huge = serve(dispatcher, scene, 50_000)
    await asyncio.to_thread(began.wait)
    small = await serve(dispatcher, scene, 100)
    assert "model" in small.results and not huge.done()
    answered.set()
    assert "model" in (await huge).results


@pytest.mark.parametrize(("usual_seconds", "on_the_loop"), [(0.0001, True), (0.002, False)])
async def test_only_very_short_work_runs_on_the_loop(dispatcher, usual_seconds, on_the_loop):
    scene = scene_of(lambda *_: threading.current_thread(), usual_seconds)
    threads = []
    for _ in range(20):
        threads.append((await serve(dispatcher, scene, 100)).results["model"])
        await asyncio.sleep(0.005)
    assert (threading.current_thread() in threads) == on_the_loop
