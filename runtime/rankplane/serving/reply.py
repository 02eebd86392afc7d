"""Writes a RankResponse. A packed list of floats is an array's own bytes, which protobuf would convert one by one."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np

from rankplane.columns import Array
from rankplane.compiler.scenes.scene import CompiledScene
from rankplane.contract.ranker_pb2 import Numbers, Provenance, RankResponse
from rankplane.contract.scenes import Scene
from rankplane.engine.context import Execution, Level, Ranked

_WIRE_FLOAT = np.dtype("<f4")
_LENGTH_DELIMITED = 2
_HEADS_KEPT = 4096
_SHORT_VARINTS = np.array([n if n < 0x80 else n & 0x7F | 0x80 | n >> 7 << 8 for n in range(1 << 14)], "<u2")
"""The numbers that take one byte or two."""
_SCORES, _PREDICTIONS, _DEFAULTED, _PROVENANCE, _VALUES, _MAP_KEY, _MAP_VALUE = (
    bytes([number << 3 | _LENGTH_DELIMITED])
    for number in (
        RankResponse.SCORES_FIELD_NUMBER,
        RankResponse.PREDICTIONS_FIELD_NUMBER,
        RankResponse.DEFAULTED_FIELD_NUMBER,
        RankResponse.PROVENANCE_FIELD_NUMBER,
        Numbers.VALUES_FIELD_NUMBER,
        1,
        2,
    )
)


def default_reply(
    scene: Scene, candidates: int, provenance: Provenance, predictions: Iterable[str] = (), top: int = 0
) -> bytes:
    provenance.degradation = Level.DEFAULT.value  # type: ignore[assignment]
    zeros = dict.fromkeys(predictions, np.zeros(candidates, np.float32))
    order = RankResponse(order=range(min(top, candidates))).SerializeToString() if top else b""
    scores = np.full(candidates, scene.default_score, np.float32)
    return _encoded(scores, zeros, provenance) + _defaulted(np.ones(candidates, bool)) + order


def reply_of(execution: Execution, scene: CompiledScene, provenance: Provenance) -> bytes:
    """Protobuf reads messages that are joined end to end as one."""
    late = RankResponse(late_nodes=list(execution.late)).SerializeToString() if execution.late else b""
    ranked, count = execution.ranked, execution.context.candidates
    if ranked is None:
        return default_reply(scene.spec, count, provenance, scene.prediction_keys, execution.context.request.top) + late
    if ranked.order:
        late += RankResponse(order=ranked.order).SerializeToString()
    if ranked.degradation:
        provenance.degradation = ranked.degradation.value  # type: ignore[assignment]
    for node, bundle in ranked.bundles.items():
        provenance.bundles[node] = bundle
    finite = np.isfinite(ranked.scores)
    if ranked.positions is None and not ranked.reached and 0 not in finite.tobytes():
        return _encoded(ranked.scores, ranked.predictions, provenance) + late
    return _with_defaults(ranked, count, finite, scene.spec.default_score, provenance) + late


def _with_defaults(ranked: Ranked, count: int, finite: Array, default: float, provenance: Provenance) -> bytes:
    """A candidate whose score is not finite gets the default, as do unknown, truncated and unselected ones."""
    usable = finite if 0 in finite.tobytes() else slice(None)
    scored = finite.nonzero()[0] if ranked.positions is None else ranked.positions[usable]

    def spread(values: Array, positions: Array | None, filler: float = 0) -> Array:
        if positions is None:
            return values
        whole = np.full(count, filler, np.float32) if filler else np.zeros(count, np.float32)
        whole[positions] = values
        return whole

    predictions = {
        key: spread(spread(column, ranked.reached[key])[scored] if key in ranked.reached else column[usable], scored)
        for key, column in ranked.predictions.items()
    }
    is_scored = np.zeros(count, bool)
    is_scored[scored] = True
    return _encoded(spread(ranked.scores[usable], scored, default), predictions, provenance) + _defaulted(~is_scored)


def _defaulted(mask: Array) -> bytes:
    """After a select it is most of the candidates. Their positions' encodings come ready-made."""
    rest = mask[len(_SHORT_VARINTS) :].nonzero()[0] + len(_SHORT_VARINTS) if len(mask) > len(_SHORT_VARINTS) else ()
    chosen = _SHORT_VARINTS[: len(mask)][mask[: len(_SHORT_VARINTS)]]
    single = np.count_nonzero(mask[:0x80])
    head = _field(_DEFAULTED, chosen[:single].astype(np.uint8).tobytes() + chosen[single:].tobytes())
    return head + RankResponse(defaulted=list(rest)).SerializeToString() if len(rest) else head


def _encoded(scores: Array, predictions: Mapping[str, Array], provenance: Provenance) -> bytes:
    size, served = scores.size * _WIRE_FLOAT.itemsize, provenance.SerializeToString()
    parts = [_head(_SCORES, size), scores.astype(_WIRE_FLOAT, copy=False).tobytes()]
    for key, column in predictions.items():
        floats = column.astype(_WIRE_FLOAT, copy=False).tobytes()
        parts += _prediction_head(key, len(floats)), floats
    parts += _head(_PROVENANCE, len(served)), served
    return b"".join(parts)


@lru_cache(_HEADS_KEPT)
def _prediction_head(key: str, size: int) -> bytes:
    """All of a map entry that comes before its floats."""
    numbers = _head(_VALUES, size)
    entry = _field(_MAP_KEY, key.encode()) + _head(_MAP_VALUE, len(numbers) + size) + numbers
    return _head(_PREDICTIONS, len(entry) + size) + entry


def _field(tag: bytes, content: bytes) -> bytes:
    return _head(tag, len(content)) + content


@lru_cache(_HEADS_KEPT)
def _head(tag: bytes, length: int) -> bytes:
    """The length goes seven bits to a byte, the lowest first."""
    head = bytearray(tag)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    head.append(length)
    return bytes(head)
