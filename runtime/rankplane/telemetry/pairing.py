"""Lines up two releases' answers to one request: the same outputs, for the candidates that both scored."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from rankplane.columns import Array
from rankplane.telemetry.answer import Answer

T = TypeVar("T")
LIGHT = ".light"


class ShadowPair(NamedTuple):
    stable: Answer
    candidate: Answer
    """With its outputs named as stable names them."""
    positions: Array | None
    """Of the candidates that both scored, rising. None when those are all of them."""
    in_stable: Array | None
    in_candidate: Array | None
    """Where they stand in each side's predictions."""

    @classmethod
    def of(cls, stable: Answer, candidate: Answer) -> "ShadowPair":
        if names := _stable_names(stable.predictions, candidate.predictions):
            predictions, kinds = _renamed(candidate.predictions, names), _renamed(candidate.declared_kinds, names)
            candidate = replace(candidate, predictions=predictions, declared_kinds=kinds)
        if stable.positions is None and candidate.positions is None:
            return cls(stable, candidate, None, None, None)
        shared = np.intersect1d(_positions(stable), _positions(candidate), assume_unique=True, return_indices=True)
        return cls(stable, candidate, *shared)

    def common(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """Each side's predictions for those candidates."""
        return _taken(self.stable.predictions, self.in_stable), _taken(self.candidate.predictions, self.in_candidate)


def first_outputs(predictions: Iterable[str]) -> dict[str, str]:
    """The prediction that is each model node's score."""
    return {name.partition(".")[0]: name for name in reversed(list(predictions)) if "." in name}


def _stable_names(old: Mapping[str, Array], new: Mapping[str, Array]) -> dict[str, str]:
    """Trainers name a model's output as they like, and it is the node's score all the same."""
    if old.keys() == new.keys():
        return {}
    before = first_outputs(old)
    names: dict[str, str] = {}
    for node, name in first_outputs(new).items():
        if node in before and name not in old and before[node] not in new:
            names |= {name: before[node], name + LIGHT: before[node] + LIGHT}
    return names


def _renamed(values: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    return {names.get(name, name): value for name, value in values.items()}


def _positions(answer: Answer) -> Array:
    return np.arange(answer.candidates) if answer.positions is None else answer.positions


def _taken(predictions: dict[str, Array], rows: Array | None) -> dict[str, Array]:
    """A column with a NaN stays whole, so that the NaN counts wherever it is."""
    if rows is None:
        return predictions
    return {name: scores[rows] if np.isfinite(scores).all() else scores for name, scores in predictions.items()}
