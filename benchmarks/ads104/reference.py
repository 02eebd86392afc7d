"""The model's inputs, computed with none of Rankplane's feature code, so that its scores can be checked."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import farmhash
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from benchmarks.ads104.features import Feature, is_input
from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.contract.values import python_values

# Of TensorFlow's crosses.
_CROSS_SEED, _MULTIPLIER = np.uint64(0xDECAFCAFFE), np.uint64(0xC6A4A7935BD1E995)


def joined(requests: Sequence[RankRequest], users: pa.Table, items: pa.Table) -> pa.Table:
    """A row for each candidate, with every field, as a training pipeline would have logged it."""
    owners = np.repeat(np.arange(len(requests)), [len(request.item_ids) for request in requests])
    user_ids = pa.array([request.user_id for request in requests]).take(owners)
    item_ids = pa.array([item for request in requests for item in request.item_ids])
    sources = {
        "request": pa.Table.from_pylist([python_values(request.context) for request in requests]).take(owners),
        "user": users.take(pc.index_in(user_ids, users["user_id"])),
        "item": items.take(pc.index_in(item_ids, items["item_id"])),
    }
    return pa.table({f"{source}.{name}": rows[name] for source, rows in sources.items() for name in rows.schema.names})


def model_inputs(features: Sequence[Feature], rows: pa.Table) -> dict[str, NDArray[np.int64]]:
    """Each as [rows, length]."""
    columns: dict[str, Any] = rows.to_pydict()
    for feature in features:
        names = feature.get("inputs") or [feature["input"]]
        columns[feature["name"]] = _compute(feature, [columns[name] for name in names])
    return {
        each["name"]: columns[each["name"]].astype(np.int64).reshape(len(rows), -1)
        for each in features
        if is_input(each)
    }


def _compute(feature: Feature, columns: list[Any]) -> NDArray[Any]:
    match feature["op"], columns:
        case "hash", [values]:
            return _bucketed(feature, *_codes(feature, values, as_text=True))
        case "cross", [values, item_ids]:
            codes, present = _codes(feature, values, as_text=False)
            crossed = _combine(_combine(_CROSS_SEED, codes), np.array(item_ids, np.uint64)[:, None])
            return _bucketed(feature, crossed, present)
        case "bucketize", [values]:
            return np.digitize(np.array(values, np.float32), np.array(feature["boundaries"], np.float32))
        case "log_int", [values]:
            return np.asarray(feature["scale"] * np.log1p(values)).clip(max=feature["max"]).astype(np.int64)
        case "rate", [clicks, views]:
            weight = feature["weight"]
            return np.asarray((np.array(clicks) + feature["prior"] * weight) / (np.array(views) + weight))
        case "lookup", [maps, keys]:
            return np.array(
                [dict(pairs).get(str(key), feature["default"]) for pairs, key in zip(maps, keys, strict=True)]
            )
        case "overlap", [queries, titles]:
            pairs = zip(map(set, queries), titles, strict=True)
            return np.array([len(terms.intersection(title)) / len(terms) for terms, title in pairs])
    raise ValueError(f"ads104 has no feature like {feature}")


def _codes(feature: Feature, values: list[Any], as_text: bool) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
    """Each row's first values as 64 bits, and which places they fill. A cross takes an integer as it is."""
    length = feature.get("maxLength", 1)
    lists = [value[:length] if isinstance(value, list) else [value] for value in values]
    present = np.arange(length) < np.array([len(each) for each in lists])[:, None]
    codes = np.zeros(present.shape, np.uint64)
    flat = [_fingerprint(value) if as_text or isinstance(value, str) else value for each in lists for value in each]
    codes[present] = np.array(flat, np.uint64)
    return codes, present


@cache
def _fingerprint(value: str | int) -> int:
    return int(farmhash.fingerprint64(str(value)))


def _combine(left: Any, right: NDArray[np.uint64]) -> Any:
    """TensorFlow's FingerprintCat64. The products wrap."""

    def folded(bits: Any) -> Any:
        return bits ^ bits >> 47

    mixed = (left ^ _MULTIPLIER ^ folded(right * _MULTIPLIER) * _MULTIPLIER) * _MULTIPLIER
    return folded(folded(mixed) * _MULTIPLIER)


def _bucketed(feature: Feature, codes: NDArray[np.uint64], present: NDArray[np.bool_]) -> NDArray[np.uint64]:
    ids: NDArray[np.uint64] = codes % feature["buckets"]
    ids[~present] = feature.get("pad", 0)
    return ids
