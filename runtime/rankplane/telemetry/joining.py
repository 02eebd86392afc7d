"""Keeps both releases' predictions for a shadow request until its feedback comes, and then adds up their losses.

Whether a request is joined must not depend on what its user did, and clicks may well be reported sooner than their
absence. So a full store turns new requests away, before their outcome is known, and does not push out those that wait.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rankplane.columns import Array
from rankplane.contract import evidence as kind
from rankplane.contract.ranker_pb2 import Outcome
from rankplane.telemetry.pair_counts import Columns, PairCounts
from rankplane.telemetry.pairing import LIGHT, ShadowPair, first_outputs

MOST_BYTES = 64 << 20
# A request that has waited this long gives up its room to a new one.
PATIENCE_SECONDS = 3600
# Shadow work follows the reply by at most this long, so feedback that is quicker may get here first.
_SHADOW_DELAY_SECONDS = 15
_EARLY_SHARE = 1 / 8
# What Python's own objects take.
_REQUEST_BYTES, _ARRAY_BYTES = 600, 200


@dataclass(slots=True)
class _Waiting:
    counts: PairCounts
    cell: int
    served_at_unix_ms: int
    outputs: dict[str, tuple[Array | None, Array]]
    """Positions, and [2, candidates] predictions. Each leaves when it is joined, so a repeat finds nothing."""
    aliases: Mapping[str, str]
    size: int


class FeedbackJoiner:
    def __init__(self, most_bytes: int = MOST_BYTES, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._early_room = int(most_bytes * _EARLY_SHARE)
        self._room = most_bytes - self._early_room
        self._waiting: OrderedDict[int, _Waiting] = OrderedDict()
        self._early: OrderedDict[int, list[bytes]] = OrderedDict()

    def keep(self, counts: PairCounts, cell: int, pair: ShadowPair, common: Mapping[str, Columns]) -> None:
        stable = pair.stable
        key = hash((stable.request_id, stable.scene, stable.served_at_unix_ms))
        names = [name for name in common if name != "score" and not name.endswith(LIGHT)]
        if not stable.request_id:
            counts.count(cell, kind.NO_REQUEST_ID)
        if not (stable.request_id and names) or key in self._waiting:
            return
        outputs = _outputs(pair, {name: common[name] for name in names})
        arrays = {id(array): array.nbytes for output in outputs.values() for array in output if array is not None}
        size = _REQUEST_BYTES + len(outputs) * _ARRAY_BYTES + sum(arrays.values())
        if not outputs:
            return
        if not self._make_room(size):
            counts.count(cell, kind.NO_ROOM)
            return
        score = stable.predictions["score"].tobytes() if "score" in stable.predictions else None
        as_score = next((name for name in names if stable.predictions[name].tobytes() == score), "")
        aliases = _aliases(tuple(stable.predictions), as_score)
        self._waiting[key] = _Waiting(counts, cell, stable.served_at_unix_ms, outputs, aliases, size)
        self._room -= size
        counts.count(cell, kind.KEPT)
        for early in self._take_early(key):
            self.join(Outcome.FromString(early))

    def may_join(self, outcome: Outcome) -> bool:
        return _key(outcome) in self._waiting or self._may_be_early(outcome)

    def join(self, outcome: Outcome) -> None:
        """For an outcome that has been checked."""
        key = _key(outcome)
        if (waiting := self._waiting.get(key)) is None:
            if self._may_be_early(outcome):
                self._hold_early(key, outcome.SerializeToString())
            return
        name = waiting.aliases.get(outcome.prediction, outcome.prediction)
        if name not in waiting.outputs or not outcome.observed:
            return
        if not outcome.positions:
            waiting.counts.count(waiting.cell, kind.NO_POSITIONS)
            return
        _add_losses(waiting, name, *waiting.outputs.pop(name), outcome)
        if not waiting.outputs:
            self._room += self._waiting.pop(key).size

    def _make_room(self, size: int) -> bool:
        overdue = 1000 * (self._clock() - PATIENCE_SECONDS)
        while self._room < size and self._waiting and next(iter(self._waiting.values())).served_at_unix_ms < overdue:
            self._room += self._waiting.popitem(last=False)[1].size
        return self._room >= size

    def _may_be_early(self, outcome: Outcome) -> bool:
        """A request of this pod's was timed by this pod's clock."""
        return outcome.provenance.served_at_unix_ms > 1000 * (self._clock() - _SHADOW_DELAY_SECONDS)

    def _hold_early(self, key: int, outcome: bytes) -> None:
        self._early.setdefault(key, []).append(outcome)
        self._early_room -= _REQUEST_BYTES + len(outcome)
        while self._early_room < 0:
            self._take_early(next(iter(self._early)))

    def _take_early(self, key: int) -> list[bytes]:
        outcomes = self._early.pop(key, [])
        self._early_room += sum(_REQUEST_BYTES + len(outcome) for outcome in outcomes)
        return outcomes


def _outputs(pair: ShadowPair, common: Mapping[str, Columns]) -> dict[str, tuple[Array | None, Array]]:
    """Of an earlier phase, only what the caller was told is kept: the rest of its predictions were sent as 0."""
    outputs: dict[str, tuple[Array | None, Array]] = {}
    compact: dict[int, Array] = {}
    for name, columns in common.items():
        both, positions = np.array(columns, np.float32), pair.shared[name].positions
        if name in pair.stable.reached and pair.stable.positions is not None:
            positions = np.arange(both.shape[1]) if positions is None else positions
            told = np.isin(positions, pair.stable.positions)
            both, positions = both[:, told], positions[told].astype(np.int32)
        elif positions is not None:
            positions = compact.setdefault(id(positions), positions.astype(np.int32))
        if both.size:
            outputs[name] = positions, both
    return outputs


def _key(outcome: Outcome) -> int:
    """A caller's retry repeats the request id, and the time tells which of the answers was shown."""
    provenance = outcome.provenance
    return hash((outcome.request_id, provenance.scene, provenance.served_at_unix_ms))


@lru_cache(maxsize=256)
def _aliases(predictions: tuple[str, ...], as_score: str) -> dict[str, str]:
    aliases = {f"{node}.score": name for node, name in first_outputs(predictions).items()} | {"score": as_score}
    return {alias: name for alias, name in aliases.items() if alias == "score" or alias not in predictions}


def _add_losses(waiting: _Waiting, name: str, positions: Array | None, both: Array, outcome: Outcome) -> None:
    """A candidate that either release left unscored is left out."""
    shown = np.asarray(outcome.positions, np.int64)
    scored = np.arange(both.shape[1]) if positions is None else positions
    rows = np.minimum(scored.searchsorted(shown), len(scored) - 1)
    known = scored[rows] == shown
    (old, new), predicted = both[:, rows[known]], np.asarray(outcome.predicted, np.float32)[known]
    # These are the request's predictions, but those of other candidates: `positions` holds places on the page.
    if (predicted != old).any() and np.isin(predicted, both[0]).all():
        waiting.counts.count(waiting.cell, kind.WRONG_POSITIONS)
    elif len(old):
        happened = np.asarray(outcome.observed, np.float32)[known] > 0
        waiting.counts.add_losses(waiting.cell, name, waiting.served_at_unix_ms, (old, new), happened)
