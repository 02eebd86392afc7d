"""The last step of a graph: the scene's score formula."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rankplane.columns import Array
from rankplane.contract.errors import RequestError
from rankplane.contract.formula import Formula
from rankplane.engine.engine import ComputeStep
from rankplane.engine.run import Run
from rankplane.stores.items import ItemTable

_SENT_AS = {"request": "context", "candidate": "candidate_fields"}


class Combine(ComputeStep):
    """A number that the caller must send is required. One that a store lacks, or holds as other text, counts as 0."""

    node, stage = "score", "formula"

    def __init__(self, formula: Formula, items: ItemTable, models: Sequence[str]) -> None:
        self._formula, self._items, self._models = formula, items, models
        self._fields = [(field, field.partition(".")[0], field.partition(".")[2]) for field in formula.names]
        self._item_fields = [name for _, source, name in self._fields if source == "item"]
        outputs = {field: (source, name) for field, source, name in self._fields if source in models}
        self._only_output = outputs.get(formula.text)

    def run(self, run: Run) -> None:
        if self._only_output:
            node, output = self._only_output
            run.result = run.columns[node][output]
            return
        count = len(run.rows)
        if not count:
            run.result = np.empty(0, np.float32)
            return
        if self._item_fields:
            batch = self._items.take(run.rows, self._item_fields)
            run.columns["item"] = {name: batch[name] for name in self._item_fields}
        score = self._formula({field: self._read(run, source, name) for field, source, name in self._fields})
        result = np.empty(count, np.float32)
        with np.errstate(over="ignore"):
            result[:] = score
        run.result = result

    def _read(self, run: Run, source: str, name: str) -> Array | float:
        value = (run.values[source] if source in run.values else run.columns[source]).get(name)
        if source in self._models:
            return np.asarray(value, np.float64)
        if source in _SENT_AS:
            if not isinstance(value, np.ndarray | int | float):
                problem = "is missing" if value is None else "is not a number"
                raise RequestError(f"{_SENT_AS[source]}[{name!r}] {problem}, and the scene's score reads it")
            return np.asarray(value, np.float64)
        if source in run.values or value is None:
            return _number(value)
        if isinstance(value, pa.Array):
            value = value.to_numpy(zero_copy_only=False)
        if isinstance(value, np.ndarray) and value.dtype != object:
            return np.nan_to_num(value.astype(np.float64), posinf=np.inf, neginf=-np.inf)
        return np.array([_number(each) for each in value])


def _number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        return 0.0
    return number if number == number else 0.0
