"""The steps of fetch and call nodes. When a node has nothing, its fields are absent, so features use defaults.

A filter must tell "there is none" from "nobody knows", so a node that could not find out also gives UNANSWERED.
"""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rankplane.contract.base import seconds
from rankplane.contract.errors import UnavailableError
from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.contract.scenes import Node
from rankplane.engine.context import RequestContext
from rankplane.engine.features.fields import UNANSWERED
from rankplane.engine.schedule import IoStep, Results
from rankplane.engine.steps.candidates import CANDIDATES, SourceReader, as_list, pick
from rankplane.engine.steps.keys import KeyTemplate
from rankplane.kernels.program import Frame
from rankplane.stores.feature_service import FeatureService
from rankplane.stores.items import ItemTable
from rankplane.stores.redis_store import RedisStore
from rankplane.stores.table import MappedTable
from rankplane.tables.columns import Array, named

Keys = list[str | None]

_WARMUP_BUDGET_SECONDS = 0.5
_NO_ANSWER: Mapping[str, Any] = {UNANSWERED: True}
_UNREADABLE = "what it gave could not be read"


class Fetched(NamedTuple):
    fields: Mapping[str, Any]
    late: str = ""
    others: Callable[[Sequence[str]], Mapping[str, Any]] | None = None
    """Gives further fields of the same rows, for the dump. It does no I/O."""


class RequestKey(NamedTuple):
    """For a key that reads only fields of the request's scope."""

    template: KeyTemplate
    reader: SourceReader

    def without_key(self, context: RequestContext, results: Results) -> Mapping[str, Any]:
        """An anonymous user has nothing stored, nor has one whose earlier fetch found no key. Other gaps hide it."""
        values = self.reader.values(context, results)
        lacking = [(source, name) for source, name in self.template.fields if values[source].get(name) is None]
        is_known = all(
            name == "user_id" if source == "request" else UNANSWERED not in values[source] for source, name in lacking
        )
        return {} if is_known else _NO_ANSWER


class CandidateKeys:
    """The call-out for a key that reads an item or candidate field: one key for each row."""

    def __init__(self, node: str, template: KeyTemplate, reader: SourceReader, items: ItemTable) -> None:
        self.output, self.on = f"{node}/keys", reader.on
        self._template, self._reader, self._items = template, reader, items
        self._item_fields = sorted({name for source, name in template.fields if source == "item"})

    def __call__(self, frame: Frame) -> None:
        context, results = frame.context, frame.results
        rows, positions = results[self.on][:2]
        once, by_row = self._reader.values(context, results), self._reader.columns(context, results, positions)
        by_row["item"] = self._items.take(rows, self._item_fields).to_pydict() if self._item_fields else {}
        columns = [
            [once[source].get(name)] * len(rows)
            if name in self._reader.once.get(source, ())
            else as_list(by_row[source].get(name, [None] * len(rows)))
            for source, name in self._template.fields
        ]
        results[self.output] = [self._template.render({}, values) for values in zip(*columns, strict=True)]


class TableFetch:
    """A call-out."""

    def __init__(self, node: str, key: RequestKey | CandidateKeys, table: MappedTable, fields: Sequence[str]) -> None:
        self._node, self._table = node, table
        self._key, self._read, self._read_many = key, table.reader(fields), table.batch_reader(fields)

    def __call__(self, frame: Frame) -> None:
        context, results = frame.context, frame.results
        if isinstance(self._key, RequestKey):
            key = self._key.template.render(self._key.reader.values(context, results))
            row = self._key.without_key(context, results) if key is None else self._read(key)
            row = _or_defaults(row, context, self._node) if context.defaults else row
            results[self._node] = named(Fetched, (row, "", partial(self._other_values, key)))
            return
        keys: Keys = results[self._key.output]
        fields = _table_columns(self._read_many, keys) | (_unanswered(keys) if None in keys else {})
        results[self._node] = Fetched(fields, "", partial(self._other_columns, keys))

    def _other_columns(self, keys: Keys, names: Sequence[str]) -> dict[str, Any]:
        table, known = self._table, [name for name in names if name in self._table.schema.names]
        return _table_columns(lambda distinct: table.take(table.find(distinct), known), keys) if known else {}

    def _other_values(self, key: str | None, names: Sequence[str]) -> dict[str, Any]:
        return {name: column[0].as_py() for name, column in self._other_columns([key], names).items()}


def _table_columns(read: Callable[[list[str]], pa.RecordBatch], keys: Keys) -> dict[str, Any]:
    distinct = _distinct(keys)
    places: dict[str | None, int] = {key: place for place, key in enumerate(distinct)}
    found = read(distinct).take(pa.array([places.get(key) for key in keys], pa.int64()))
    return dict(zip(found.schema.names, found.columns, strict=True))


class _Remote(IoStep):
    """With a budget the node is soft: late or failing, it gives nothing. Without one, its failure is the request's."""

    def __init__(self, node: Node, on: str | None) -> None:
        """`on` names the candidates, if it gives a value for each."""
        self.node = self.output = node.name
        self._on = on
        self._budget = seconds(node.budget) if node.budget else None

    async def run(self, context: RequestContext, results: Results) -> Fetched:
        budget = self._budget if context.defaults is None else _WARMUP_BUDGET_SECONDS
        try:
            async with asyncio.timeout(budget):
                timeout = min(budget or float("inf"), context.deadline - time.monotonic())
                fields, late, others = Fetched({}) if context.offline else await self._ask(context, results, timeout)
        except (TimeoutError, UnavailableError) as error:
            if budget is None:
                raise UnavailableError(f'node "{self.node}" failed: {error}') from None
            fields, late, others = {}, str(error) or "it missed its budget", None
        if self._on is None:
            fields = _or_defaults(fields, context, self.node)
            return Fetched({**fields, **_NO_ANSWER} if late else fields, late)
        count = len(results[self._on].rows)
        fields = {**fields, **{name: column[:count] for name, column in _defaults_of(context, self.node).items()}}
        return Fetched(fields | {UNANSWERED: np.ones(count, bool)} if late else fields, late, others)

    async def _ask(self, context: RequestContext, results: Results, timeout: float) -> Fetched:
        raise NotImplementedError


class RedisFetch(_Remote):
    stage = "fetch"

    def __init__(self, node: Node, key: RequestKey | CandidateKeys, store: RedisStore, fields: Sequence[str]) -> None:
        super().__init__(node, key.on if isinstance(key, CandidateKeys) else None)
        self._key, self._store, self._fields = key, store, fields

    async def _ask(self, context: RequestContext, results: Results, timeout: float) -> Fetched:
        if isinstance(self._key, RequestKey):
            key = self._key.template.render(self._key.reader.values(context, results))
            if key is None:
                return Fetched(self._key.without_key(context, results))
            (row,) = await self._store.fetch([key], timeout)
            return Fetched({}, _UNREADABLE) if row is None else Fetched(row)
        keys: Keys = results[self._key.output]
        distinct = _distinct(keys)
        found = await self._store.fetch(distinct, timeout)
        if found and all(row is None for row in found):
            return Fetched({}, _UNREADABLE)
        columns = partial(_by_row, keys, dict(zip(distinct, found, strict=True)))
        return Fetched(columns(self._fields), "", columns)


class ServiceCall(_Remote):
    stage = "call"

    def __init__(self, node: Node, on: str | None, service: FeatureService, fields: Sequence[str]) -> None:
        super().__init__(node, on)
        self._service, self._fields = service, fields

    async def _ask(self, context: RequestContext, results: Results, timeout: float) -> Fetched:
        request = context.request
        kept: Any = results[self._on].positions if self._on else None
        if self._on not in (None, CANDIDATES):
            if not len(kept):
                return Fetched({})
            request, kept = _narrowed(request, kept), None
        answer = await self._service.call(request, self.node, timeout, context.trace)
        late = "" if answer.unreadable.isdisjoint(self._fields) else _UNREADABLE
        if self._on is None:
            return Fetched(answer.fields, late)
        return Fetched({name: pick(column, kept) for name, column in answer.candidate_fields.items()}, late)


def _narrowed(request: RankRequest, positions: Array) -> RankRequest:
    """As if the caller had sent only these candidates."""
    narrowed, places = RankRequest(), positions.tolist()
    narrowed.CopyFrom(request)
    sent = [each.values for value in narrowed.candidate_fields.values() for _, each in value.ListFields()]
    columns: list[Any] = [narrowed.item_ids, narrowed.item_keys, narrowed.prerank_scores, *sent]
    for column in filter(None, columns):
        column[:] = [column[at] for at in places]
    return narrowed


def _defaults_of(context: RequestContext, node: str) -> Mapping[str, Any]:
    return context.defaults.get(node, {}) if context.defaults else {}


def _or_defaults(fields: Mapping[str, Any], context: RequestContext, node: str) -> Mapping[str, Any]:
    return fields if fields and fields is not _NO_ANSWER else _defaults_of(context, node) or fields


def _distinct(keys: Keys) -> list[str]:
    return [key for key in dict.fromkeys(keys) if key is not None]


def _by_row(keys: Keys, found: Mapping[Any, Mapping[str, Any] | None], fields: Sequence[str]) -> dict[str, Any]:
    """A row is None if it could not be read."""
    rows = list(map(found.get, keys))
    columns: dict[str, Any] = {name: [row.get(name) if row else None for row in rows] for name in fields}
    return columns | _unanswered(rows) if None in rows else columns


def _unanswered(given: Sequence[object]) -> dict[str, Array]:
    return {UNANSWERED: np.array([each is None for each in given])}
