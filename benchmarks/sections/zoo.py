"""Models from real trainers: a small request beside an empty call, and every model beside the last release."""

import contextlib
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import machine
from benchmarks.ads104.data import CANDIDATES
from benchmarks.bench import Bench, median_ratio
from benchmarks.clients import RANK, one_at_a_time, rank, rank_cost
from benchmarks.installs import CURRENT, LAST_RELEASE, Install, kept_bundle, last_release
from benchmarks.kept import fingerprint
from benchmarks.peers import serve_nothing
from benchmarks.peers.launch import Peer
from benchmarks.pods import Pod, run_pod
from benchmarks.results import NotRunError
from benchmarks.sections.cost import SCORE_TOLERANCE
from benchmarks.zoo import Family, families
from rankplane.contract.errors import InvalidError, RankplaneError, UnavailableError
from rankplane.contract.ranker_pb2 import RankRequest, RankResponse
from rankplane.contract.release import Release

_SMALL_MODEL, _SMALL_CANDIDATES = "rechub-deepfm", 20
_COMPARED_REQUESTS = 50
# Where the model is most of the cost the two are close, so they take many short turns, and a disturbance meets both.
_TURNS = 5


class _Comparison(NamedTuple):
    ratio: float
    difference: float
    """The largest, in any score or prediction."""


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
    """Public trainers' models against the last release"""
    compared: dict[str, _Comparison] = {}
    left_out = []
    for family in _families(bench):
        requests, earlier = family.requests(CANDIDATES), last_release()
        with _pod(bench, CURRENT) as now, _pod(bench, earlier) as then:
            for model in family.models:
                try:
                    release = _serve_as_before(family, model, earlier, then, requests)
                except RankplaneError as error:
                    print(f"  {model.name} does not serve at {LAST_RELEASE}: {str(error).splitlines()[0][:120]}")
                    left_out.append(f"`{model.name}`")
                    continue
                now.serve(items=family.items, stable=release)
                compared[model.name] = _compare(bench, model.name, now, then, requests)
    bench.record("Models that the last release does not serve", len(left_out), note=", ".join(left_out))
    if not compared:
        raise InvalidError(f"no model in {bench.settings.zoo} serves at {LAST_RELEASE}.")
    slowest = max(compared, key=lambda name: compared[name].ratio)
    difference = float(np.max([each.difference for each in compared.values()]))
    name = f"CPU time for the least improved of {len(compared)} trainers' models"
    note = f"`{slowest}`; all scores within {difference:.1e}"
    details = {"at_most": 1, "counts": difference <= SCORE_TOLERANCE, "headline": True}
    bench.record(name, compared[slowest].ratio, "× last release", note=note, **details)


def _serve_as_before(family: Family, model: Path, earlier: Install, pod: Pod, requests: list[RankRequest]) -> Release:
    """Raises if the last release cannot. Its bundle is then served by both, as it would be after an upgrade."""
    files = fingerprint(*filter(Path.is_file, model.iterdir()))
    release = family.release(model.name, kept_bundle(f"bundle-{LAST_RELEASE}-{files}", earlier, model, model.name))
    pod.serve(items=family.items, stable=release)
    if any(answer.defaulted for answer in rank(pod, requests[:_COMPARED_REQUESTS])):
        raise InvalidError("it gives default scores.")
    return release


def _compare(bench: Bench, name: str, now: Pod, then: Pod, requests: list[RankRequest]) -> _Comparison:
    new, old = (np.concatenate([*map(_values, rank(pod, requests[:_COMPARED_REQUESTS]))]) for pod in (now, then))
    difference, seconds = float(np.abs(new - old).max()), bench.sizes.round_seconds / 12
    turns = range(_TURNS * bench.sizes.rounds)
    rounds = [[rank_cost(pod, requests, seconds).cpu_ms for pod in (now, then)] for _ in turns]
    own, earlier = zip(*rounds, strict=True)
    ratio = median_ratio(own, earlier)
    note = f"{statistics.median(own):.2f} ms against {statistics.median(earlier):.2f} ms"
    bench.record(f"`{name}`", ratio, "× last release", at_most=1, note=note, counts=difference <= SCORE_TOLERANCE)
    return _Comparison(ratio, difference)


def _values(answer: RankResponse) -> list[float]:
    return [
        *answer.scores,
        *(value for name in sorted(answer.predictions) for value in answer.predictions[name].values),
    ]


def _families(bench: Bench) -> list[Family]:
    if bench.settings.zoo is None:
        raise NotRunError("give a folder of models as --zoo.")
    return families(bench.settings.zoo)


def _pod(bench: Bench, install: Install) -> contextlib.AbstractContextManager[Pod]:
    return run_pod(bench.folder(), bench.folder(), [machine.SERVER_CPU], install=install)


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
