"""A tower under open-loop calls from the rankers' own client, with batching on and off."""

import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import grpc
import numpy as np
import uvloop

from benchmarks import machine, variants
from benchmarks.ads104.data import CANDIDATES
from benchmarks.bench import DEADLINE_MS, UNDEGRADED_SHARE, Bench
from benchmarks.clients import one_at_a_time
from benchmarks.peers.launch import INFER
from benchmarks.pods import Pod, run_pod
from rankplane.bundles.trial import plan_without_service
from rankplane.compiler.features.file import FILE_NAME, read_features
from rankplane.compiler.models.normalise import read_signature
from rankplane.contract.errors import UnavailableError
from rankplane.contract.release import Batching, Release
from rankplane.engine.models.remote import RemoteModel

_BATCHING = {"off": Batching(max_rows=1), "on": Batching()}
_STEP = 1.25


class _Round(NamedTuple):
    rate: float
    p99_ms: float
    answered: float

    @property
    def holds(self) -> bool:
        return self.p99_ms <= DEADLINE_MS and self.answered >= UNDEGRADED_SHARE


def towers(bench: Bench) -> None:
    """A tower"""
    folder = bench.workload.model(variants.sequence)
    bundles, signature = bench.bundle("sequence", folder), read_signature(folder)
    plan = plan_without_service(read_features(folder / FILE_NAME), signature)
    samples = [plan.example_sample(CANDIDATES, seed) for seed in range(20)]
    client = partial(RemoteModel, _no_channel, bundles["sequence"].sha256, "1", signature, plan.layout)
    once, repeated = (
        [client(broadcast).encode(sample.blocks, sample.rows)[0].payload for sample in samples]
        for broadcast in (False, True)
    )
    note = f"{len(once[0]):,} bytes against {len(repeated[0]):,}"
    name = "Bytes in a call, against the sequence with every candidate"
    bench.record(name, len(once[0]) / len(repeated[0]), "×", at_most=0.1, note=note)

    scene = {"name": "search", "nodes": [{"name": "ctr", "model": {"bundle": "sequence", "tower": "din"}}]}
    with contextlib.ExitStack() as stack:
        pods = {}
        for mode, batching in _BATCHING.items():
            content = {"scenes": [scene], "bundles": bundles, "towers": [{"name": "din", "batching": batching}]}
            pods[mode] = stack.enter_context(
                run_pod(bench.folder(), bench.cache, [machine.SERVER_CPU], "din", bench.settings.device)
            )
            pods[mode].assign(
                items={"uri": "unread", "key": "id"}, stable=Release.model_validate({"format": 1} | content)
            )
            pods[mode].wait_until_warm()
        _record_throughput(bench, _climb(bench, pods, once))


def _climb(bench: Bench, pods: dict[str, Pod], payloads: Sequence[bytes]) -> dict[str, list[_Round]]:
    """Raises the rate step by step, for both towers in turn, until neither holds its p99."""
    seconds, unbatched = bench.sizes.round_seconds, pods["off"]
    rate = 400 / one_at_a_time(unbatched, INFER, payloads, seconds).median_ms
    steps: dict[str, list[_Round]] = {mode: [] for mode in pods}
    while climbing := [mode for mode in pods if not steps[mode] or steps[mode][-1].holds]:
        rounds = [
            [uvloop.run(_offer(pods[mode].target, payloads, rate, seconds)) for mode in climbing]
            for _ in range(bench.sizes.rounds)
        ]
        for mode, own in zip(climbing, zip(*rounds, strict=True), strict=True):
            steps[mode].append(_Round(*map(statistics.median, zip(*own, strict=True))))
        rate *= _STEP
    return steps


def _record_throughput(bench: Bench, steps: dict[str, list[_Round]]) -> None:
    best, device = {}, bench.settings.device
    for mode, rounds in steps.items():
        first = rounds[0]
        note = f"at {first.rate:.0f} calls a second"
        bench.record_latency(f"Batching {mode}: p99 at a low rate", first.p99_ms, "ms", first.answered, note)
        if held := [each for each in rounds if each.holds]:
            best[mode] = held[-1].rate
            name = f"Batching {mode}: most calls with p99 within {DEADLINE_MS} ms"
            bench.record(name, best[mode], "a second", note=f"p99 {held[-1].p99_ms:.1f} ms")
    if len(best) == len(steps):
        target, note = (3, "") if device == "cuda" else (None, "the target of 3 is for a GPU")
        bench.record(f"Gain from batching, on {device}", best["on"] / best["off"], "×", at_least=target, note=note)


async def _offer(target: str, payloads: Sequence[bytes], rate: float, seconds: float) -> _Round:
    async def call(payload: bytes, due: float) -> float:
        try:
            await infer(payload, timeout=1)
        except grpc.aio.AioRpcError:
            return np.inf
        return time.monotonic() - due

    async with grpc.aio.insecure_channel(target) as channel:
        await channel.channel_ready()
        infer: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(INFER)
        gaps, calls, due = random.Random(0), [], time.monotonic()
        for number in range(max(1, round(rate * seconds))):
            await asyncio.sleep(due - time.monotonic())
            calls.append(asyncio.create_task(call(payloads[number % len(payloads)], min(due, time.monotonic()))))
            due += gaps.expovariate(rate)
        latencies = np.array(await asyncio.gather(*calls))
    return _Round(rate, 1000 * np.quantile(latencies, 0.99, method="higher"), np.isfinite(latencies).mean())


def _no_channel() -> grpc.aio.Channel:
    raise UnavailableError("this client only encodes")
