"""A blueprint made runnable: its nodes become steps, bound to open stores, models and connections."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from rankplane.columns import Scope
from rankplane.compiler.scenes.blueprint import Blueprint, ModelUse
from rankplane.contract.base import seconds
from rankplane.contract.errors import RequestError, suggestion
from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.contract.scenes import Call, ModelNode, Node
from rankplane.contract.sources import Store
from rankplane.engine.combining import Combine
from rankplane.engine.engine import Graph, Step
from rankplane.engine.fetching import CandidateKeys, RedisFetch, ServiceCall, TableFetch
from rankplane.engine.keys import KeyTemplate
from rankplane.engine.models.remote import RemoteModel
from rankplane.engine.request import request_values
from rankplane.engine.run import Run
from rankplane.engine.scorer import Scorer
from rankplane.engine.scoring import BoundModel, ModelCandidates, ModelRequest, RemoteCall, RemoteInputs, UserEmbedding
from rankplane.engine.selecting import Begin, Select
from rankplane.engine.workers import Tier, Workers
from rankplane.stores.feature_service import FeatureService
from rankplane.stores.items import ItemTable
from rankplane.stores.redis_store import RedisStore
from rankplane.stores.table import MappedTable


class Remotes(Protocol):
    """The open connections."""

    def redis(self, store: Store) -> RedisStore: ...

    def service(self, call: Call) -> FeatureService: ...

    def remote(self, model: ModelNode, use: ModelUse) -> RemoteModel: ...


@dataclass(frozen=True)
class Resources:
    """What the steps of a scene work with."""

    workers: Workers
    items: ItemTable
    tables: Mapping[str, MappedTable]
    """By store name."""
    scorers: Mapping[str, Scorer]
    """By ModelUse.key."""
    remotes: Remotes


class CompiledScene:
    def __init__(self, blueprint: Blueprint, resources: Resources) -> None:
        self.blueprint, self.resources = blueprint, resources
        self.spec = blueprint.scene
        self.name = self.spec.name
        self.deadline = seconds(self.spec.deadline) if self.spec.deadline else None
        self.request_fields = blueprint.fields("request")
        self.quotas = {node: model.quota for node, model in self.spec.models().items() if model.quota}
        self.prediction_keys = [
            f"{node}.{output}" for node, use in blueprint.models.items() for output in use.bundle.signature.outputs
        ]
        self.declared_kinds = {
            f"{node}.{output.name}": output.kind
            for node, use in blueprint.models.items()
            for output in use.bundle.signature.scores
            if output.kind
        }
        self.graph = _Builder(blueprint, resources).ranking()
        self._embeddings = {
            node: _Builder(blueprint, resources).embedding(use)
            for node, use in blueprint.models.items()
            if use.local and use.bundle.signature.has_embedding
        }

    def new_run(self, request: RankRequest, arrived: float, deadline: float, tier: Tier) -> Run:
        """On the loop."""
        values: dict[str, Mapping[str, Any]] = {"request": request_values(request, self.request_fields)}
        return Run(request, arrived, deadline, tier, values, asyncio.get_running_loop().create_future())

    def embedding_graph(self, node: str) -> Graph:
        if not self._embeddings:
            raise RequestError(
                f'scene "{self.name}" has no model with an embedding that runs in the ranker. '
                "Name the user tower's tensor under `embedding` in model.yaml."
            )
        if not node and len(self._embeddings) == 1:
            return next(iter(self._embeddings.values()))
        if node not in self._embeddings:
            choices = ", ".join(self._embeddings)
            raise RequestError(f"node must be one of {choices}.{suggestion(node[:100], self._embeddings)}")
        return self._embeddings[node]


class _Builder:
    def __init__(self, blueprint: Blueprint, resources: Resources) -> None:
        self._blueprint, self._resources = blueprint, resources
        self._inputs: dict[Step, set[Step]] = {}
        self._ends: dict[str, Step] = {}
        """The step after which a node's fields are there."""

    def ranking(self) -> Graph:
        blueprint, resources = self._blueprint, self._resources
        fields = blueprint.fields("candidate")
        first = self._add(Select(resources.items, blueprint.scene.truncate_to, fields), set())
        for node in blueprint.order:
            self._add_node(node, first)
        self._add(Combine(blueprint.formula, resources.items, list(blueprint.models)), {first, *self._ends.values()})
        return Graph(self._inputs)

    def embedding(self, use: ModelUse) -> Graph:
        """Only the fetches and calls that the user tower's features read."""
        first = self._add(Begin(), set())
        wanted = set(use.plan.fields)
        for node in reversed(self._blueprint.order):
            if node.name in wanted and self._is_once(node.name):
                wanted |= self._blueprint.inputs[node.name]
        for node in self._blueprint.order:
            if node.name in wanted and self._is_once(node.name):
                self._add_node(node, first)
        self._add(UserEmbedding(use.node, self._resources.scorers[use.key]), {first, *self._ends.values()})
        return Graph(self._inputs)

    def _add_node(self, node: Node, first: Step) -> None:
        inputs = {self._ends[name] for name in self._blueprint.inputs[node.name] if name in self._ends}
        once = self._is_once(node.name)
        if node.model:
            end = self._add_model(node, node.model, inputs, first)
        elif node.call:
            call = ServiceCall(node, not once, self._resources.remotes.service(node.call))
            end = self._add(call, inputs if once else inputs | {first})
        else:
            end = self._add_fetch(node, inputs, first)
        self._ends[node.name] = end

    def _add_fetch(self, node: Node, inputs: set[Step], first: Step) -> Step:
        assert node.fetch
        resources, fields = self._resources, self._blueprint.fields(node.name)
        template: KeyTemplate | None = KeyTemplate(node.fetch.key)
        if template and not self._is_once(node.name):
            inputs, template = {self._add(CandidateKeys(node.name, template, resources.items), inputs | {first})}, None
        if node.fetch.store in resources.tables:
            fetch = TableFetch(node.name, template, resources.tables[node.fetch.store], fields)
            return self._add(fetch, inputs | {first})
        store = resources.remotes.redis(self._blueprint.stores[node.fetch.store])
        return self._add(RedisFetch(node, template, store, fields), inputs)

    def _add_model(self, node: Node, model: ModelNode, inputs: set[Step], first: Step) -> Step:
        blueprint, resources, name = self._blueprint, self._resources, node.name
        use, light = blueprint.models[name], None
        main = BoundModel(blueprint, use, model, resources.scorers[use.key])
        if model.light:
            light_use = blueprint.lights[name]
            light = BoundModel(blueprint, light_use, model.light, resources.scorers[light_use.key])
        early = {step for step in inputs if self._is_once(step.node)}
        inputs = inputs | {self._add(ModelRequest(name, main, light), early | {first})}
        if not use.local:
            remote = resources.remotes.remote(model, use)
            call = RemoteCall(name, remote, seconds(node.budget) if node.budget else None, light)
            inputs = {self._add(call, {self._add(RemoteInputs(name, remote), inputs)})}
        return self._add(ModelCandidates(name, main, light, resources.workers), inputs)

    def _add(self, step: Step, inputs: set[Step]) -> Step:
        self._inputs[step] = inputs
        return step

    def _is_once(self, node: str) -> bool:
        return self._blueprint.sources[node].scope is Scope.REQUEST
