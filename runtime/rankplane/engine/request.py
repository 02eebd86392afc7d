"""The checks on a request that need no release. They count and never convert, so they are quick."""

from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any

from rankplane.contract.errors import RequestError
from rankplane.contract.formula import TIME_IN_CONTEXT
from rankplane.contract.limits import (
    MAX_CANDIDATES,
    MAX_FIELDS,
    MAX_ID_LENGTH,
    MAX_LIST_LENGTH,
    MAX_TEXT_LENGTH,
    check_limit,
)
from rankplane.contract.ranker_pb2 import RankRequest, Value
from rankplane.contract.values import LIST_KINDS

_IDS = ("request_id", "user_id", "bucket_key", "scene")
_ids_of = attrgetter(*_IDS)
WITHIN_LIMITS_BYTES = 4 * MAX_FIELDS
"""A message of this size cannot fail `check_sizes`, since a field takes more than four bytes, and a value one."""


def check_request(request: RankRequest) -> None:
    check_sizes(request)
    check_shape(request)


def check_sizes(request: RankRequest) -> None:
    for keys in ("item_ids", "item_keys"):
        check_limit(keys, len(getattr(request, keys)), MAX_CANDIDATES, "candidates")
    for fields in ("context", "candidate_fields"):
        check_limit(fields, len(getattr(request, fields)), MAX_FIELDS, "fields")
    for name in (context := request.context):
        value = context[name]
        if (kind := value.WhichOneof("kind")) in LIST_KINDS and len(getattr(value, kind).values) > MAX_LIST_LENGTH:
            check_limit(_place("context", name), len(getattr(value, kind).values), MAX_LIST_LENGTH, "values")
        elif kind == "text" and len(value.text) > MAX_TEXT_LENGTH:
            check_limit(_place("context", name), len(value.text), MAX_TEXT_LENGTH, "characters")


def check_shape(request: RankRequest) -> None:
    numbered, named = len(request.item_ids), len(request.item_keys)
    if numbered and named:
        raise RequestError("item_ids and item_keys are both set. Set the one that matches the item table's key.")
    count = numbered + named
    if len(request.prerank_scores) not in (0, count):
        raise RequestError(f"prerank_scores has {len(request.prerank_scores)} values for {count} candidates")
    if max(map(len, _ids_of(request))) > MAX_ID_LENGTH:
        for name in _IDS:
            check_limit(name, len(getattr(request, name)), MAX_ID_LENGTH, "characters")
    for name in (sent := request.candidate_fields) or ():
        value = sent[name]
        if (kind := value.WhichOneof("kind")) not in LIST_KINDS:
            raise RequestError(f"{_place('candidate_fields', name)} must be a list with one value a candidate")
        if (length := len(getattr(value, kind).values)) != count:
            raise RequestError(f"{_place('candidate_fields', name)} has {length} values for {count} candidates")


def request_values(request: RankRequest, names: Collection[str], unix_time: float = 0.0) -> dict[str, Any]:
    """The named `request.` fields that the caller sent, and the request's time."""
    context: Mapping[str, Value] = request.context
    values: dict[str, Any] = {}
    for name in names:
        if (value := context.get(name)) and (kind := value.WhichOneof("kind")):
            values[name] = getattr(value, kind).values[:] if kind in LIST_KINDS else getattr(value, kind)
    if user := request.user_id:
        values["user_id"] = user
    if TIME_IN_CONTEXT in names and values.get(TIME_IN_CONTEXT) is None:
        values[TIME_IN_CONTEXT] = int(unix_time)
    return values


def _place(field: str, name: str) -> str:
    return f"{field}[{name[:100]!r}]"
