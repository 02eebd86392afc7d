"""Models from real trainers: a request beside the bare model and an empty call."""

import contextlib
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from benchmarks import machine
from benchmarks.bench import Bench, bare_session, cpu_ms_of, median_ratio
from benchmarks.clients import RANK, one_at_a_time, rank, rank_cost
from benchmarks.peers import serve_nothing
from benchmarks.peers.launch import Peer
from benchmarks.results import NotRunError
from benchmarks.zoo import Family, families
from rankplane.compiler.models.trees.ensemble import OPERATORS
from rankplane.contract.errors import InvalidError, UnavailableError

_SMALL_MODEL, _SMALL_CANDIDATES = "rechub-deepfm", 20
_CANDIDATES, _BARE_REQUESTS, _EMPTY_CALLS = 200, 20, 1.5
_ALLOWANCE = f"× (bare + {_EMPTY_CALLS} empty calls)"


def small(bench: Bench) -> None:
    """A small request against an empty call"""
    family = next((each for each in _families(bench) if each.folder / _SMALL_MODEL in each.models), None)
    if family is None:
        raise NotRunError(f"the zoo has no {_SMALL_MODEL}.")
    bundle = bench.bundle(_SMALL_MODEL, family.folder / _SMALL_MODEL)[_SMALL_MODEL]
    requests, seconds = family.requests(_SMALL_CANDIDATES), bench.sizes.round_seconds / 2
    payloads = [request.SerializeToString() for request in requests]
    with bench.ranker(family.release(_SMALL_MODEL, bundle), family.items) as pod, _empty_server() as empty:
        if any(answer.defaulted for answer in rank(pod, requests)):
            raise InvalidError(f"{_SMALL_MODEL} gave default scores.")
        rounds = [
            (rank_cost(pod, requests, seconds).cpu_ms, one_at_a_time(empty, RANK, payloads, seconds).cpu_ms)
            for _ in range(bench.sizes.rounds + 2)
        ]
    own, floor = zip(*rounds, strict=True)
    name = f"CPU time for `{_SMALL_MODEL}` with {_SMALL_CANDIDATES} candidates"
    note = f"{statistics.median(own):.3f} ms against {statistics.median(floor):.3f} ms"
    bench.record(name, median_ratio(own, floor), "× an empty grpcio call", at_most=2, note=note, headline=True)


def zoo(bench: Bench) -> None:
    """Neural models from public trainers"""
    ratios, refused = {}, []
    with _empty_server() as empty:
        for family in _families(bench):
            for model in filter(_is_neural, family.models):
                try:  # The build comes first, since it refuses a model on which ONNX Runtime would crash.
                    bench.bundle(model.name, model)
                except InvalidError:
                    refused.append(f"`{model.name}`")
                else:
                    ratios[model.name] = _against_bare(bench, family, model, empty)
    if refused:
        bench.record("Models that `bundle build` refuses", len(refused), note=", ".join(refused))
    if ratios:
        name, worst = max(ratios.items(), key=lambda each: each[1])
        label = f"CPU time for the dearest of {len(ratios)} trainers' neural models"
        bench.record(label, worst, _ALLOWANCE, at_most=1, note=f"`{name}`", headline=True)


def _is_neural(model: Path) -> bool:
    return not any(
        node.op_type in OPERATORS for node in onnx.load(model / "model.onnx", load_external_data=False).graph.node
    )


def _against_bare(bench: Bench, family: Family, model: Path, empty: Peer) -> float:
    bundle, requests = bench.bundle(model.name, model)[model.name], family.requests(_CANDIDATES)
    payloads, seconds = [request.SerializeToString() for request in requests], bench.sizes.round_seconds / 5
    with bench.ranker(family.release(model.name, bundle), family.items) as pod:
        answers = rank(pod, requests)
        session = bare_session(model / "model.onnx")
        tensors = family.tensors(model, session.get_inputs(), requests[:_BARE_REQUESTS], bench.folder())
        # A model that takes the mean of an empty history gives NaN by itself.
        for answer, feeds in zip(answers, tensors, strict=False):
            if answer.defaulted and np.isfinite(session.run(None, feeds)[0]).all():
                raise InvalidError(f"{model.name} gave default scores.")
        rounds = [
            (
                rank_cost(pod, requests, seconds).cpu_ms,
                cpu_ms_of(lambda feeds: session.run(None, feeds), tensors, seconds),
                one_at_a_time(empty, RANK, payloads, seconds).cpu_ms,
            )
            for _ in range(bench.sizes.rounds + 2)
        ]
    ratio = statistics.median(own / (bare + _EMPTY_CALLS * floor) for own, bare, floor in rounds)
    note = "{:.2f} ms; bare {:.2f} ms, an empty call {:.2f} ms".format(
        *map(statistics.median, zip(*rounds, strict=True))
    )
    bench.record(f"`{model.name}`", ratio, _ALLOWANCE, at_most=1, note=note)
    return ratio


def _families(bench: Bench) -> list[Family]:
    if bench.settings.zoo is None:
        raise NotRunError("give a folder of models as --zoo.")
    return families(bench.settings.zoo)


@contextlib.contextmanager
def _empty_server() -> Iterator[Peer]:
    port = machine.free_port()
    with machine.pinned(machine.SERVER_CPU):
        process = subprocess.Popen([sys.executable, serve_nothing.__file__, str(port)], stdout=subprocess.PIPE)
    with process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise UnavailableError("the empty grpcio server did not start.")
            yield Peer(f"127.0.0.1:{port}", process.pid)
        finally:
            process.kill()
