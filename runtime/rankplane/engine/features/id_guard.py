"""Keeps an id that is outside its table, or its input's type, from the model, so that only its own row is lost."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rankplane.columns import Array, Block, Columns, Derivation, Ragged, Scope
from rankplane.contract.base import digest

log = logging.getLogger(__name__)

OUTSIDE = "outside"
"""A block's extra column, int64 [rows, 1]: the number of a check that the row fails, from 1, or else 0."""

candidates_lost: Counter[str] = Counter()
"""By feature, for the whole process."""


class IdCheck(NamedTuple):
    feature: str
    scope: Scope
    part: str
    columns: tuple[int, int] | None
    """The first, and the one after the last. None for a ragged part."""
    least: int
    most: int


class _Bounds(NamedTuple):
    """All the checks of one part, to be made at once."""

    columns: Array
    least: Array
    most: Array

    def hold(self, part: Array | Ragged) -> bool:
        ids = part.values if isinstance(part, Ragged) else part.take(self.columns, axis=1)
        return 0 not in ((ids >= self.least) & (ids <= self.most)).tobytes()


def _bounds_by_part(checks: Sequence[IdCheck]) -> dict[str, _Bounds]:
    parts: defaultdict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
    for check in checks:
        for column in range(*check.columns or (0, 1)):
            least, most = parts[check.part].get(column, (check.least, check.most))
            parts[check.part][column] = max(least, check.least), min(most, check.most)
    return {
        part: _Bounds(np.array(list(own)), *np.array(list(own.values()), np.int64).T) for part, own in parts.items()
    }


class IdGuard:
    def __init__(self, checks: Sequence[IdCheck]) -> None:
        self._checks = checks
        self.scopes = {
            scope: own
            for scope in Scope
            if (own := [(number, check) for number, check in enumerate(checks, 1) if check.scope is scope])
        }
        self._bounds = {scope: _bounds_by_part([each for each in checks if each.scope is scope]) for scope in Scope}

    def clean(self, scope: Scope, block: Block) -> Block:
        """The block itself if it is sound. Otherwise a copy with harmless ids in place of the bad, and OUTSIDE."""
        for part, bounds in self._bounds[scope].items():
            if not bounds.hold(block[part]):
                return self._marked(scope, block)
        return block

    def _marked(self, scope: Scope, block: Block) -> Block:
        for number, check in self.scopes[scope]:
            column = block[check.part]
            span = slice(*check.columns) if check.columns else slice(None)
            ids = column.values if isinstance(column, Ragged) else column[:, span]
            bad = ~((ids >= check.least) & (ids <= check.most))
            harmless = np.where(bad, max(check.least, 0), ids).astype(ids.dtype)
            if isinstance(column, Ragged):
                failing = np.diff(np.concatenate([[0], bad.cumsum()])[column.offsets]) > 0
                column = Ragged(column.offsets, harmless)
            else:
                failing, column = bad.sum(axis=1) > 0, column.copy()
                column[:, span] = harmless
            earlier: Any = block.get(OUTSIDE, 0)
            block = {**block, check.part: column, OUTSIDE: np.where(failing[:, None], number, earlier)}
        return block

    def spoil(self, outputs: list[Array], marks: Sequence[Any]) -> list[Array]:
        """NaN for the rows that any of the OUTSIDE columns marks, so that they get the default score."""
        for mark in marks:
            if mark is not None and mark.tobytes().strip(b"\0"):
                numbers = np.broadcast_to(mark.ravel(), outputs[0].shape)
                outputs = [np.where(numbers, np.float32("nan"), output) for output in outputs]
                for number, rows in Counter(numbers[numbers > 0].tolist()).items():
                    self._count(self._checks[number - 1], rows)
        return outputs

    def _count(self, check: IdCheck, rows: int) -> None:
        if check.feature not in candidates_lost:
            message = 'feature "%s" gave an id outside %d to %d, so its candidate gets the default score'
            log.warning(message, check.feature, check.least, check.most)
        candidates_lost[check.feature] += rows


class GuardedItems:
    """An item block with its OUTSIDE column, so that an item is checked once and not in every request."""

    def __init__(self, block: Derivation, guard: IdGuard) -> None:
        self._block, self._guard = block, guard
        self.fingerprint = digest([block.fingerprint, repr(guard.scopes[Scope.ITEM])])
        self.fields = block.fields

    def compute(self, items: pa.RecordBatch) -> Columns:
        block = self._guard.clean(Scope.ITEM, self._block.compute(items))
        return {**block, OUTSIDE: block.get(OUTSIDE, np.zeros((items.num_rows, 1), np.int64))}


def unmarked(columns: Columns) -> Mapping[str, Array | Ragged]:
    return {name: column for name, column in columns.items() if name != OUTSIDE}
