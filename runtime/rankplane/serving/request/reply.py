"""Writes a RankResponse. A packed list of floats is an array's own bytes, which protobuf would convert one by one."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np

from rankplane.compiler.scenes.scene import CompiledScene
from rankplane.contract.ranker_pb2 import Numbers, Provenance, RankRequest, RankResponse
from rankplane.contract.scenes import Scene
from rankplane.contract.values import candidate_count
from rankplane.engine.arranging import Arranged
from rankplane.engine.context import Execution, Ranked
from rankplane.tables.columns import Array

_LENGTH_DELIMITED = 2
_HEADS_KEPT = 4096
_LOWEST_FLOAT, _LARGE_STEP = float(np.finfo(np.float32).min), 1.001
_SHORT_VARINTS = np.array([n if n < 0x80 else n & 0x7F | 0x80 | n >> 7 << 8 for n in range(1 << 14)], "<u2")
"""The numbers that take one byte or two."""
_SCORES, _PREDICTIONS, _DEFAULTED, _PROVENANCE, _REQUEST_ID, _VALUES, _MAP_KEY, _MAP_VALUE = (
    bytes([number << 3 | _LENGTH_DELIMITED])
    for number in (
        RankResponse.SCORES_FIELD_NUMBER,
        RankResponse.PREDICTIONS_FIELD_NUMBER,
        RankResponse.DEFAULTED_FIELD_NUMBER,
        RankResponse.PROVENANCE_FIELD_NUMBER,
        RankResponse.REQUEST_ID_FIELD_NUMBER,
        Numbers.VALUES_FIELD_NUMBER,
        1,
        2,
    )
)


def default_reply(
    scene: Scene, request: RankRequest, provenance: Provenance, listed: Arranged | None, predictions: Iterable[str] = ()
) -> bytes:
    count = candidate_count(request)
    zeros = dict.fromkeys(predictions, np.zeros(count, np.float32))
    scores = np.full(count, scene.default_score or 0, np.float32)
    rest = _field(_REQUEST_ID, request.request_id.encode()) + (_listing(listed) if listed else b"")
    return _encoded(scores.tobytes(), zeros, provenance) + _defaulted(np.ones(count, bool)) + rest


def reply_of(execution: Execution, scene: CompiledScene, provenance: Provenance) -> bytes:
    """Protobuf reads messages that are joined end to end as one."""
    rest = RankResponse(late_nodes=list(execution.late)).SerializeToString() if execution.late else b""
    ranked, request, count = execution.ranked, execution.context.request, execution.context.candidates
    if ranked is None:
        return default_reply(scene.spec, request, provenance, execution.unscored, scene.prediction_keys) + rest
    request_id = request.request_id.encode()
    rest += _head(_REQUEST_ID, len(request_id)) + request_id
    if ranked.order:
        rest += _listing(ranked)
    if ranked.positions is None and not ranked.reached:
        # The last byte of an infinity or a NaN is one of these, which is quicker to see than to ask numpy.
        last_bytes = (floats := ranked.scores.tobytes())[3::4]
        if 0x7F not in last_bytes and 0xFF not in last_bytes:
            return _encoded(floats, ranked.predictions, provenance) + rest
    return _with_defaults(ranked, count, scene.spec.default_score, provenance) + rest


def _listing(listed: Ranked | Arranged) -> bytes:
    response = RankResponse(order=listed.order)
    for slot, rule, propensity in listed.placements:
        response.placements.add(slot=slot, rule=rule, propensity=propensity)
    return response.SerializeToString()


def _with_defaults(ranked: Ranked, count: int, default: float | None, provenance: Provenance) -> bytes:
    """A candidate whose score is not finite gets the default, as do unknown, truncated and unselected ones."""
    finite = np.isfinite(ranked.scores)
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
    scores = ranked.scores[usable]
    scores = spread(scores, scored, _below(scores) if default is None else default)
    return _encoded(scores.tobytes(), predictions, provenance) + _defaulted(~is_scored)


def _below(scores: Array) -> float:
    """0 if that is below them all. Otherwise the lowest less 1, or less a step that a float32 so large can take."""
    lowest = float(scores.min(initial=1))
    if lowest > 0:
        return 0.0
    below = min(lowest - 1, lowest * _LARGE_STEP)
    return below if below >= _LOWEST_FLOAT else -np.inf


def _defaulted(mask: Array) -> bytes:
    """After a select it is most of the candidates. Their positions' encodings come ready-made."""
    rest = mask[len(_SHORT_VARINTS) :].nonzero()[0] + len(_SHORT_VARINTS) if len(mask) > len(_SHORT_VARINTS) else ()
    chosen = _SHORT_VARINTS[: len(mask)][mask[: len(_SHORT_VARINTS)]]
    single = np.count_nonzero(mask[:0x80])
    if not (len(chosen) or len(rest)):
        return b""
    head = _field(_DEFAULTED, chosen[:single].astype(np.uint8).tobytes() + chosen[single:].tobytes())
    return head + RankResponse(defaulted=list(rest)).SerializeToString() if len(rest) else head


def _encoded(scores: bytes, predictions: Mapping[str, Array], provenance: Provenance) -> bytes:
    """All are float32, whose bytes are the wire's on any processor that the kernels run on."""
    served, parts = provenance.SerializeToString(), [_head(_SCORES, len(scores)), scores]
    for key, column in predictions.items():
        floats = column.tobytes()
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
