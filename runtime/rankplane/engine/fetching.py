"""The steps of fetch and call nodes. When a node has nothing, its fields are absent, so features use defaults."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from rankplane.contract.base import seconds
from rankplane.contract.errors import UnavailableError
from rankplane.contract.scenes import Node
from rankplane.engine.engine import ComputeStep, IoStep
from rankplane.engine.keys import KeyTemplate
from rankplane.engine.run import Run
from rankplane.engine.selecting import as_list, pick
from rankplane.stores.feature_service import FeatureService
from rankplane.stores.items import ItemTable
from rankplane.stores.redis_store import RedisStore
from rankplane.stores.table import MappedTable

Keys = list[str | None]

_WARMUP_BUDGET_SECONDS = 0.5


class CandidateKeys(ComputeStep):
    """For a key that reads an item or candidate field: one key for each row."""

    stage = "keys"

    def __init__(self, node: str, template: KeyTemplate, items: ItemTable) -> None:
        self.node, self._template, self._items = node, template, items
        self._item_fields = sorted({name for source, name in template.fields if source == "item"})

    def run(self, run: Run) -> None:
        count = len(run.rows)
        items = self._items.take(run.rows, self._item_fields).to_pydict() if self._item_fields else {}
        columns: list[Sequence[Any]] = []
        for source, name in self._template.fields:
            if source in run.values:
                column: Any = [run.values[source].get(name)] * count
            else:
                column = (items if source == "item" else run.columns[source]).get(name, [None] * count)
            columns.append(as_list(column))
        run.slots[self.node] = [self._template.render(values) for values in zip(*columns, strict=True)]


class TableFetch(ComputeStep):
    """`template` is None when CandidateKeys has made the keys."""

    stage = "fetch"

    def __init__(self, node: str, template: KeyTemplate | None, table: MappedTable, fields: Sequence[str]) -> None:
        self.node, self._template = node, template
        self._read, self._read_many = table.reader(fields), table.batch_reader(fields)

    def run(self, run: Run) -> None:
        if self._template:
            key = self._template.of_request(run.values)
            run.values[self.node] = (None if key is None else self._read(key)) or _stand_in(run, self.node)
        else:
            keys: Keys = run.slots[self.node]
            distinct = _distinct(keys)
            places: dict[str | None, int] = {key: place for place, key in enumerate(distinct)}
            found = self._read_many(distinct).take(pa.array([places.get(key) for key in keys], pa.int64()))
            run.columns[self.node] = dict(zip(found.schema.names, found.columns, strict=True))


class _Remote(IoStep):
    """With a budget the node is soft: late or failing, it gives nothing. Without one, its failure is the request's."""

    def __init__(self, node: Node, per_candidate: bool) -> None:
        self.node, self._per_candidate = node.name, per_candidate
        self._budget = seconds(node.budget) if node.budget else None

    async def run(self, run: Run) -> None:
        budget = self._budget if run.stand_ins is None else _WARMUP_BUDGET_SECONDS
        fields: Mapping[str, Any] = {}
        try:
            async with asyncio.timeout(budget):
                fields = await self._ask(run, min(budget or float("inf"), run.deadline - time.monotonic()))
        except (TimeoutError, UnavailableError) as error:
            if budget is None:
                raise UnavailableError(f'node "{self.node}" failed: {error}') from None
            run.late[self.node] = str(error) or "it missed its budget"
        if self._per_candidate:
            stand_in = {name: column[: len(run.rows)] for name, column in _stand_in(run, self.node).items()}
            run.columns[self.node] = {**fields, **stand_in}
        else:
            run.values[self.node] = fields or _stand_in(run, self.node)

    async def _ask(self, run: Run, timeout: float) -> Mapping[str, Any]:
        raise NotImplementedError


class RedisFetch(_Remote):
    stage = "fetch"

    def __init__(self, node: Node, template: KeyTemplate | None, store: RedisStore, fields: Sequence[str]) -> None:
        super().__init__(node, per_candidate=template is None)
        self._template, self._store, self._fields = template, store, fields

    async def _ask(self, run: Run, timeout: float) -> Mapping[str, Any]:
        if self._template:
            key = self._template.of_request(run.values)
            return {} if key is None else (await self._store.fetch([key], timeout))[0]
        keys: Keys = run.slots[self.node]
        distinct = _distinct(keys)
        found = await self._store.fetch(distinct, timeout)
        return _by_row(keys, dict(zip(distinct, found, strict=True)), self._fields)


class ServiceCall(_Remote):
    stage = "call"

    def __init__(self, node: Node, per_candidate: bool, service: FeatureService) -> None:
        super().__init__(node, per_candidate)
        self._service = service

    async def _ask(self, run: Run, timeout: float) -> Mapping[str, Any]:
        answer = await self._service.call(run.request, self.node, timeout)
        if self._per_candidate:
            return {name: pick(column, run.positions) for name, column in answer.candidate_fields.items()}
        return answer.fields


def _stand_in(run: Run, node: str) -> Mapping[str, Any]:
    return run.stand_ins.get(node, {}) if run.stand_ins else {}


def _distinct(keys: Keys) -> list[str]:
    return [key for key in dict.fromkeys(keys) if key is not None]


def _by_row(keys: Keys, found: Mapping[Any, Mapping[str, Any]], fields: Sequence[str]) -> dict[str, list[Any]]:
    rows = [found.get(key, {}) for key in keys]
    return {name: [row.get(name) for row in rows] for name in fields}
