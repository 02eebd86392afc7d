"""The first step of a graph: which candidates get scored, and where they stand in the item table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rankplane.columns import Array
from rankplane.contract.errors import RequestError
from rankplane.contract.ranker_pb2 import RankRequest, Value
from rankplane.engine.engine import ComputeStep
from rankplane.engine.run import Level, Run
from rankplane.stores.items import ItemTable


class Begin(ComputeStep):
    """Stands first in a graph without candidates."""

    node = stage = "request"

    def run(self, run: Run) -> None:
        pass


class Select(ComputeStep):
    node, stage = "item", "lookup"

    def __init__(self, items: ItemTable, truncate_to: int | None, candidate_fields: Sequence[str]) -> None:
        self._items, self._truncate_to, self._fields = items, truncate_to, candidate_fields

    def run(self, run: Run) -> None:
        request, positions = run.request, None
        keys = self._keys(request)
        if run.level > Level.FULL and self._truncate_to and len(keys) > self._truncate_to:
            positions = _best(request, self._truncate_to)
            keys = pick(keys, positions)
            run.degrade(Level.TRUNCATED)
        rows = self._items.find(keys)
        if len(rows) and rows[rows.argmin()] < 0:
            known = np.flatnonzero(rows >= 0)
            rows, positions = rows[known], known if positions is None else positions[known]
        run.rows, run.positions = rows, positions
        columns = run.columns["candidate"] = {}
        for name in self._fields:
            if name in request.candidate_fields:
                columns[name] = pick(column_of(request.candidate_fields[name]), positions)

    def _keys(self, request: RankRequest) -> Any:
        if not self._items.table.has_text_keys:
            if request.item_keys:
                raise RequestError("item_keys is set, but the item table's keys are integers. Use item_ids.")
            return np.asarray(request.item_ids, np.int64)
        if request.item_ids:
            raise RequestError("item_ids is set, but the item table's keys are text. Use item_keys.")
        return request.item_keys[:]


def column_of(value: Value) -> Array | Sequence[Any]:
    if value.WhichOneof("kind") == "texts":
        return value.texts.values[:]
    if value.WhichOneof("kind") == "integers":
        return np.asarray(value.integers.values, np.int64)
    return np.asarray(value.numbers.values, np.float32)


def pick(column: Array | Sequence[Any], positions: Array | None) -> Array | Sequence[Any]:
    if positions is None:
        return column
    return column[positions] if isinstance(column, np.ndarray) else [column[at] for at in positions.tolist()]


def as_list(column: Any) -> list[Any]:
    """From a list, a numpy array or an arrow array."""
    return column if isinstance(column, list) else list(column.tolist())


def _best(request: RankRequest, count: int) -> Array:
    """Ties go to the earlier candidate, and NaN comes last."""
    if not request.prerank_scores:
        return np.arange(count)
    return np.sort(np.argsort(-np.asarray(request.prerank_scores, np.float32), kind="stable")[:count])
