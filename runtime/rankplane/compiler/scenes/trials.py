"""The requests that a scene is tried and warmed with: recorded ones, else recent live ones, else made-up ones."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankplane.bundles.warmup import read_warmup
from rankplane.compiler.scenes.blueprint import Blueprint, ModelUse
from rankplane.contract.errors import RequestError, concerning
from rankplane.contract.formula import TIME_IN_CONTEXT
from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.contract.sources import NO_ITEMS
from rankplane.contract.values import candidate_count, python_values, wire_value
from rankplane.engine.context import Counters
from rankplane.engine.request import check_request, request_values
from rankplane.engine.steps.keys import KeyTemplate
from rankplane.stores.items import ItemTable
from rankplane.stores.table import MappedTable
from rankplane.tables.columns import Array, Sample, Scope

_MADE_UP_REQUESTS, _MADE_UP_CANDIDATES = 16, 100
_SAMPLES = 8


class TrialRequest(NamedTuple):
    request: RankRequest
    defaults: Mapping[str, Mapping[str, Any]]
    """Made-up fields by source, for whatever the request and the stores do not give."""
    counters: Counters | None


class Trials:
    def __init__(self, blueprint: Blueprint, items: ItemTable, tables: Mapping[str, MappedTable]) -> None:
        self._blueprint, self._items, self._tables = blueprint, items, tables

    def batches(self, recent: Sequence[RankRequest] = ()) -> Iterator[tuple[str, Iterator[TrialRequest]]]:
        """Named batches, best first. The caller goes on to the next when none of a batch's requests suits."""
        for name, requests in (("recorded", self._recorded), ("recent", lambda: recent), ("made-up", self._made_up)):
            yield name, (self._completed(each, seed) for seed, each in enumerate(requests()) if self._suits(each))

    def with_candidates(self, keys: Sequence[Any], seed: int) -> TrialRequest:
        """A made-up request, which the same arguments make alike but for its time."""
        users = self._real_users() or ["warmup"]
        request = RankRequest(user_id=users[seed % len(users)])
        candidates: Any = request.item_keys if self._items.table.has_text_keys else request.item_ids
        candidates.extend(keys)
        return self._completed(request, seed)

    def samples(self, use: ModelUse) -> list[Sample]:
        """Model inputs for a few requests. What Redis, a service or another model would give is made up."""
        samples: list[Sample] = []
        for _, trials in self.batches():
            for trial in trials:
                try:
                    samples.append(self._sample(use, trial))
                except RequestError:
                    continue
                if len(samples) == _SAMPLES:
                    break
            if samples:
                break
        return samples

    def _sample(self, use: ModelUse, trial: TrialRequest) -> Sample:
        blueprint, request = self._blueprint, trial.request
        rows = self._rows(request)
        known = np.flatnonzero(rows >= 0).tolist()
        values = {**trial.defaults, "request": request_values(request, blueprint.fields("request"))}
        values["candidate"] = python_values(request.candidate_fields)
        for node in blueprint.order:
            values.setdefault(node.name, {})
            if node.fetch and node.fetch.store in self._tables and blueprint.sources[node.name].scope is Scope.REQUEST:
                read = self._tables[node.fetch.store].reader(blueprint.fields(node.name))
                values[node.name] = read(KeyTemplate(node.fetch.key).render(values) or "") or values[node.name]
        columns: dict[str, dict[str, Any]] = {source: {} for source in values}
        for source, fields in values.items():
            for name, column in fields.items():
                if blueprint.sources[source].scope_of(name) is Scope.CANDIDATE:
                    columns[source][name] = [column[at] for at in known]
        return use.plan.inputs(values, columns, rows[known], self._items)

    def _recorded(self) -> Iterator[RankRequest]:
        for use in self._blueprint.uses:
            with concerning(f'bundle "{use.name}"', use.name):
                requests = read_warmup(use.bundle.folder)
            yield from requests

    def _made_up(self) -> Iterator[RankRequest]:
        keys = self._items.table.sample_keys(_MADE_UP_REQUESTS * _MADE_UP_CANDIDATES)
        if self._items.table.key == NO_ITEMS.key:
            keys = list(range(_MADE_UP_CANDIDATES))
        users = self._real_users() or ["warmup"]
        for number in range(_MADE_UP_REQUESTS):
            request = RankRequest(user_id=users[number % len(users)])
            start = number * _MADE_UP_CANDIDATES % len(keys)
            candidates: Any = request.item_keys if self._items.table.has_text_keys else request.item_ids
            candidates.extend(keys[start : start + _MADE_UP_CANDIDATES])
            yield request

    def _real_users(self) -> list[str]:
        for node in self._blueprint.order:
            if node.fetch and node.fetch.key == "{request.user_id}" and node.fetch.store in self._tables:
                return [str(key) for key in self._tables[node.fetch.store].sample_keys(_MADE_UP_REQUESTS)]
        return []

    def _suits(self, request: RankRequest) -> bool:
        try:
            check_request(request)
        except RequestError:
            return False
        return bool((self._rows(request) >= 0).any())

    def _rows(self, request: RankRequest) -> Array:
        if self._blueprint.scores_any_id:
            return np.zeros(candidate_count(request), np.int64)
        keys = request.item_keys[:] if self._items.table.has_text_keys else request.item_ids[:]
        return self._items.find(keys) if keys else np.empty(0, np.int64)

    def _completed(self, given: RankRequest, seed: int) -> TrialRequest:
        request = RankRequest()
        request.CopyFrom(given)
        request.scene = self._blueprint.scene.name
        defaults = self._examples(candidate_count(request), seed)
        for source, sent in (("request", request.context), ("candidate", request.candidate_fields)):
            for name, value in defaults.pop(source, {}).items():
                if name not in sent and (source, name) != ("request", "user_id"):
                    sent[name].CopyFrom(wire_value(_sendable(value)))
        return TrialRequest(request, defaults, self._counters(request))

    def _counters(self, request: RankRequest) -> Counters | None:
        """As they stand once each candidate has had one event."""
        counters, keys = self._blueprint.counters, request.item_keys[:] or request.item_ids[:]
        fields = {each.name: keys[: each.last] if each.last else 1.0 for each in counters if not each.is_by_candidate}
        columns = {each.name: np.ones(candidate_count(request)) for each in counters if each.is_by_candidate}
        return Counters(fields, columns) if counters else None

    def _examples(self, rows: int, seed: int) -> dict[str, dict[str, Any]]:
        examples: dict[str, dict[str, Any]] = {"request": {}, "candidate": {}}
        for use in self._blueprint.uses:
            for source, fields in use.plan.example_values(rows, seed, with_items=False).items():
                examples.setdefault(source, {}).update(fields)
        for source, _, name in (field.partition(".") for each in self._blueprint.formulas for field in each.numbers):
            one = 1 if source == "request" else [1] * rows
            if source in ("request", "candidate") and not _is_numeric(examples[source].get(name)):
                examples[source][name] = one
        for formula in self._blueprint.formulas:
            for source, _, name in (field.partition(".") for field in formula.names):
                # An empty vector goes with one of any length, and 1 can be matched as a value or as a list.
                is_vector = f"{source}.{name}" in formula.vectors
                if source == "request":
                    examples[source].setdefault(name, [] if is_vector else 1)
                elif source == "candidate":
                    examples[source].setdefault(name, ["" if is_vector else "1"] * rows)
        for source, _, name in (rule.field.partition(".") for rule in self._blueprint.scene.diversity):
            if source == "candidate":
                examples[source].setdefault(name, list(range(rows)))
        if TIME_IN_CONTEXT in self._blueprint.fields("request"):
            # Sent with the request, so that it scores alike whenever it is run.
            examples["request"][TIME_IN_CONTEXT] = int(time.time())
        return examples


def _is_numeric(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) else value, int | float)


def _sendable(value: Any) -> Any:
    """A Value holds no map and no nested list, so those travel as JSON text."""
    if isinstance(value, list):
        return [json.dumps(each) if isinstance(each, list | dict) else each for each in value]
    return json.dumps(value) if isinstance(value, dict) else value
