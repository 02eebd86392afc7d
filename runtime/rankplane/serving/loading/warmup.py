"""Runs a scene on real or realistic requests before any user meets it."""

import asyncio
import enum
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from rankplane.compiler.scenes.scene import CompiledScene
from rankplane.compiler.scenes.trials import TrialRequest, Trials
from rankplane.contract.errors import InvalidError, RankplaneError, RequestError, UnavailableError
from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.engine.context import Execution, Level, RequestContext
from rankplane.engine.executor import Executor
from rankplane.engine.steps.predicting import NoScoresError
from rankplane.engine.workers import Tier

_MOST_REQUESTS, _URGENT_REQUESTS = 32, 4
_ENOUGH_SECONDS, _PATIENCE_SECONDS = 2.0, 4.0
_REQUEST_SECONDS = 30.0
_RECENT_BYTES_A_SCENE = 2 << 20
# Copying takes a while, so one in a second is enough for large requests, and for any once there are all that are kept.
_QUICK_COPY_BYTES, _COPY_EVERY_SECONDS = 32 << 10, 1.0


class Pace(enum.Enum):
    STARTING = "there are no requests yet"
    IDLE = "in the time that requests leave or, if they leave none, in turn with them"
    URGENT = "briefly, and in turn with requests"


class RecentRequests:
    """Each scene's last live requests. They are kept serialised, since a parsed one may take many times its size."""

    def __init__(self) -> None:
        self._kept: defaultdict[str, deque[bytes]] = defaultdict(lambda: deque(maxlen=_MOST_REQUESTS))
        self._resume_at: dict[str, float] = {}

    def offer(self, scene: str, request: RankRequest) -> None:
        if (now := time.monotonic()) < self._resume_at.get(scene, 0):
            return
        kept, copy = self._kept[scene], request.SerializeToString()
        if len(copy) > _QUICK_COPY_BYTES or len(kept) == _MOST_REQUESTS:
            self._resume_at[scene] = now + _COPY_EVERY_SECONDS
        if len(copy) <= _RECENT_BYTES_A_SCENE:
            kept.append(copy)
        while sum(map(len, kept)) > _RECENT_BYTES_A_SCENE:
            kept.popleft()

    def of(self, scene: str) -> list[RankRequest]:
        return [RankRequest.FromString(each) for each in list(self._kept.get(scene, ()))]


async def warm_up(
    scene: CompiledScene, executor: Executor, recent: Sequence[RankRequest], pace: Pace, strict: bool
) -> None:
    """With `strict`, the scene must give finite scores, and its remote models must answer."""
    if pace is Pace.IDLE:
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await _warm_up(scene, executor, recent, Tier.SHADOW, _MOST_REQUESTS, strict)
                return
    most = _URGENT_REQUESTS if pace is Pace.URGENT else _MOST_REQUESTS
    await _warm_up(scene, executor, recent, Tier.MAIN, most, strict)


async def _warm_up(
    scene: CompiledScene, executor: Executor, recent: Sequence[RankRequest], tier: Tier, most: int, strict: bool
) -> None:
    trials = Trials(scene.blueprint, scene.resources.items, scene.resources.tables)
    refusal = ""
    for kind, batch in trials.batches(recent):
        runs = await _run_batch(scene, executor, islice(batch, most), tier)
        if suited := [run for run in runs if not isinstance(run.error, RequestError)]:
            _check(scene, suited, kind, strict)
            return
        refusal = f": {runs[0].error}" if runs else refusal
    if strict:
        raise InvalidError(f"no request could warm it up{refusal}. Add warmup.jsonl to the model folder.")


async def _run_batch(
    scene: CompiledScene, executor: Executor, batch: Iterator[TrialRequest], tier: Tier
) -> list[Execution]:
    levels = [Level.FULL, Level.LIGHT] if scene.blueprint.lights else [Level.FULL]
    runs: list[Execution] = []
    began = time.monotonic()
    while not runs or time.monotonic() - began < _ENOUGH_SECONDS:
        trial = await executor.call(lambda: next(batch, None), tier)
        if trial is None:
            break
        for level in levels:
            now = time.monotonic()
            context = RequestContext(trial.request, now, now + _REQUEST_SECONDS, tier, level)
            context.defaults, context.measure_coverage = trial.defaults, not runs
            context.counters = trial.counters
            runs.append(await executor.execute(scene.schedule, context))
    return runs


def _check(scene: CompiledScene, runs: Sequence[Execution], kind: str, strict: bool) -> None:
    for run in runs:
        if run.error and not isinstance(run.error, NoScoresError):
            cause = run.error if isinstance(run.error, RankplaneError) else repr(run.error)
            raise InvalidError(f"it failed on a {kind} warm-up request: {cause}")
    if not strict:
        return
    if all(run.missed_deadline for run in runs):
        raise UnavailableError(f"no warm-up request finished within {_REQUEST_SECONDS:g} s")
    for node, use in scene.blueprint.models.items():
        full = [run for run in runs if run.context.level is Level.FULL]
        if full and all(node in run.late for run in full):
            raise UnavailableError(f'node "{node}" is waiting for its remote model: {full[-1].late[node]}')
        scores = [run.results[node].fields["score"] for run in full if run.ranked]
        if any(map(len, scores)) and not any(np.isfinite(each).any() for each in scores):
            error = InvalidError(
                f'bundle "{use.name}" gave only non-finite scores (NaN or infinity) on the {kind} warm-up requests. '
                "Check its weights, that its ids fit their tables, and that float features that can be missing have a "
                "default."
            )
            error.bundle = use.name
            raise error
    results = [run.ranked.scores for run in runs if run.ranked and len(run.ranked.scores)]
    if results and not any(np.isfinite(result).any() for result in results):
        raise InvalidError(f"its score gave only non-finite values (NaN or infinity) on the {kind} warm-up requests")
