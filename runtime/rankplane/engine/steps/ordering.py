"""The order of a reply: the scored candidates, then those that a `top` cut, then the rest."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from rankplane.columns import Array
from rankplane.contract.errors import RequestError
from rankplane.contract.scenes import DiversityRule
from rankplane.engine.context import RequestContext
from rankplane.engine.diversity import Kind, diversified
from rankplane.engine.schedule import Results
from rankplane.engine.steps.candidates import CANDIDATES, as_list, overlap, pick, places_in, positions_of
from rankplane.engine.steps.selecting import Selected
from rankplane.stores.items import ItemTable

_SPARE = 16
"""Beyond `top`, the first look at a rule's field takes this many candidates."""


class RuleField(NamedTuple):
    source: str
    name: str
    on: str
    """The candidates that the source has a value for."""


class Ordering:
    def __init__(
        self, selects: Sequence[str], rules: Sequence[DiversityRule], fields: Sequence[RuleField], items: ItemTable
    ) -> None:
        """`selects` has the latest first, and `fields` one for each rule."""
        self._selects, self._rules, self._fields = selects, rules, fields
        self._item_readers = {field.name: items.reader(field.name) for field in fields if field.source == "item"}

    def order(self, context: RequestContext, results: Results, scores: Array, positions: Array | None) -> list[int]:
        top, left = context.request.top, np.ones(context.candidates, bool)
        selections: list[Selected] = [results[select] for select in self._selects]
        for selected in selections:
            left[selected.failed] = False
        groups = _groups(scores, positions_of(positions, len(scores)), selections, left)
        if self._rules:
            order = list(islice(diversified(self._described(groups, results, top + _SPARE), self._rules), top))
        else:
            order = []
            while len(order) < top and (group := next(groups, None)) is not None:
                order += group[: top - len(order)].tolist()
        return order if len(order) == top else order + left.nonzero()[0][: top - len(order)].tolist()

    def _described(self, groups: Iterator[Array], results: Results, size: int) -> Iterator[tuple[int, Kind]]:
        """In growing batches, since the rules seldom need to look far."""
        for group in groups:
            while len(group):
                batch, group, size = group[:size], group[size:], 2 * size
                columns = [self._values(field, batch, results) for field in self._fields]
                yield from zip(batch.tolist(), zip(*columns, strict=True), strict=True)

    def _values(self, field: RuleField, positions: Array, results: Results) -> list[Any]:
        given = results[field.on]
        if field.source == "item":
            rows = given.rows[places_in(given.positions, positions)]
            return list(map(_comparable, self._item_readers[field.name](rows)))
        column = results[field.source].fields.get(field.name)
        if column is None and field.source == CANDIDATES:
            raise RequestError(f"candidate_fields[{field.name!r}] is missing, and the scene's diversity reads it")
        values: list[Hashable] = [None] * len(positions)
        if column is not None:
            reached, places = overlap(given.positions, positions)
            for at, value in zip(reached.nonzero()[0].tolist(), as_list(pick(column, places)), strict=True):
                values[at] = _comparable(value)
        return values


def _groups(scores: Array, positions: Array, selections: Sequence[Selected], left: Array) -> Iterator[Array]:
    """Each is sorted only once it is asked for, and is then taken out of `left`."""
    finite = np.isfinite(scores)
    for members, values in chain([(positions[finite], scores[finite])], map(Selected.cut, selections)):
        group = members[(-values).argsort(kind="stable")]
        group = group[left[group]]
        left[group] = False
        yield group


def _comparable(value: Any) -> Hashable:
    """None for a missing value. A JSON store can hold anything, so lists and objects count as their text."""
    if isinstance(value, (list, dict)):
        return str(value)
    return None if value != value or value == "" else value
