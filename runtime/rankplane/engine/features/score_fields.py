"""How a scene's formula reads a field."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rankplane.columns import Array
from rankplane.contract.errors import RequestError
from rankplane.engine.features.column import Column
from rankplane.engine.features.fields import Inputs

_SENT_AS = {"request": "context", "candidate": "candidate_fields"}


@dataclass(frozen=True)
class ScoreField:
    """A number that the caller must send is required. One that a store lacks, or holds as other text, counts as 0."""

    source: str
    name: str
    is_prediction: bool

    def one(self, inputs: Inputs) -> float:
        value = inputs.values[self.source].get(self.name)
        return float(self._sent(value)) if self.source in _SENT_AS else _number(value)

    def many(self, inputs: Inputs) -> Column:
        value = inputs.values[self.source].get(self.name)
        if self.is_prediction:
            return Column(value)
        if self.source in _SENT_AS:
            return Column(self._sent(value).astype(np.float64))
        if value is None:
            return Column(np.zeros(inputs.rows))
        if isinstance(value, pa.Array):
            value = value.to_numpy(zero_copy_only=False)
        if isinstance(value, np.ndarray) and value.dtype != object:
            return Column(np.where(value == value, value, 0).astype(np.float64))
        return Column(np.array([_number(each) for each in value], np.float64))

    def _sent(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray | int | float):
            problem = "is missing" if value is None else "is not a number"
            raise RequestError(f"{_SENT_AS[self.source]}[{self.name!r}] {problem}, and the scene's score reads it")
        return value


def _number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        return 0.0
    return number if number == number else 0.0


@dataclass(frozen=True)
class SameLength:
    """Gives 0, or refuses a caller's vector that is not as long as those it is multiplied by."""

    sent: str
    other: str

    def one(self, sent: list[float], other: list[float]) -> float:
        self._check(np.array([len(sent)]), np.array([len(other)]))
        return 0.0

    def many(self, sent: list[float] | Column, other: list[float] | Column) -> Column:
        lengths = [each.lengths() if isinstance(each, Column) else np.array([len(each)]) for each in (sent, other)]
        return Column(np.zeros(self._check(*lengths)))

    def _check(self, sent: Array, other: Array) -> int:
        sent, other = np.broadcast_arrays(sent, other)
        present = (sent > 0) & (other > 0)
        # One item whose stored vector is wrong is not the caller's mistake.
        if present.any() and not (sent == other)[present].any():
            raise RequestError(f"{self.sent} has {sent[present][0]} values, and {self.other} has {other[present][0]}")
        return len(sent)
