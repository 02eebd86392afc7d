"""A blueprint made runnable: its nodes become steps, bound to open stores, models and connections."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from rankplane.columns import Scope
from rankplane.compiler.scenes.blueprint import Blueprint, ModelUse
from rankplane.compiler.scenes.formulas import compile_calibration
from rankplane.compiler.scenes.staging import schedule_of
from rankplane.contract.base import seconds
from rankplane.contract.errors import RequestError, suggestion
from rankplane.contract.scenes import CalibratedBundle, Call, ModelNode, Node
from rankplane.contract.sources import Store
from rankplane.engine.admission.costs import Costs
from rankplane.engine.models.remote import RemoteModel
from rankplane.engine.predictor import Predictor
from rankplane.engine.schedule import Schedule, ScheduledScene, Step
from rankplane.engine.steps.candidates import FindCandidates, SourceReader
from rankplane.engine.steps.fetching import CandidateKeys, RedisFetch, RequestKey, ServiceCall, TableFetch
from rankplane.engine.steps.keys import KeyTemplate
from rankplane.engine.steps.predicting import (
    BoundModel,
    ModelCandidates,
    ModelRequest,
    RemoteCall,
    RemoteInputs,
    UserEmbedding,
)
from rankplane.engine.steps.scoring import BoundFormula, Score
from rankplane.engine.workers import Workers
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
    predictors: Mapping[str, Predictor]
    """By ModelUse.key."""
    remotes: Remotes


class CompiledScene(ScheduledScene):
    def __init__(self, blueprint: Blueprint, resources: Resources) -> None:
        self.blueprint, self.resources, self.spec = blueprint, resources, blueprint.scene
        quotas = {node: model.quota for node, model in self.spec.models().items() if model.quota}
        schedule = _Builder(blueprint, resources).ranking()
        super().__init__(self.spec.name, schedule, Costs(self.spec.truncate_to), quotas, set(blueprint.lights))
        self.deadline = seconds(self.spec.deadline) if self.spec.deadline else None
        self.calls_out = bool(self.spec.remotes()) or any(not use.local for use in blueprint.uses)
        self.prediction_keys = [
            f"{node}.{output}" for node, use in blueprint.models.items() for output in use.bundle.signature.outputs
        ]
        self.declared_kinds = {
            f"{node}.{output.name}": output.kind
            for node, use in blueprint.models.items()
            for output in use.bundle.signature.scores
            if output.kind
        }
        self._embeddings = {
            node: _Builder(blueprint, resources).embedding(use)
            for node, use in blueprint.models.items()
            if use.local and use.bundle.signature.has_embedding
        }

    def embedding(self, node: str) -> tuple[str, Schedule]:
        """The node that is meant, and what gives its embedding."""
        if not self._embeddings:
            raise RequestError(
                f'scene "{self.name}" has no model with an embedding that runs in the ranker. '
                "Name the user tower's tensor under `embedding` in model.yaml."
            )
        if not node and len(self._embeddings) == 1:
            return next(iter(self._embeddings.items()))
        if node not in self._embeddings:
            choices = ", ".join(self._embeddings)
            raise RequestError(f"node must be one of {choices}.{suggestion(node[:100], self._embeddings)}")
        return node, self._embeddings[node]


class _Builder:
    def __init__(self, blueprint: Blueprint, resources: Resources) -> None:
        self._blueprint, self._resources = blueprint, resources
        self._needs: dict[Step, set[Step]] = {}
        self._ends: dict[str, Step] = {}
        """The step that gives a source's fields."""

    def ranking(self) -> Schedule:
        blueprint, items = self._blueprint, self._resources.items
        find = FindCandidates(items, blueprint.scene.truncate_to, blueprint.fields("candidate"))
        self._ends["candidate"] = self._add(find, set())
        for node in blueprint.order:
            self._add_node(node)
        node_name, _, output = str(blueprint.formula.tree).partition(".")
        formula: BoundFormula | tuple[str, str] = node_name, output
        if not (isinstance(blueprint.formula.tree, str) and node_name in blueprint.models):
            formula = BoundFormula(blueprint.score, reader_of(blueprint, blueprint.formula.names), items)
        outputs = {node: use.bundle.signature.outputs for node, use in blueprint.models.items()}
        self._add(Score(formula, outputs), set(self._ends.values()))
        return schedule_of(self._needs)

    def embedding(self, use: ModelUse) -> Schedule:
        """Only the fetches and calls that the user tower's features read."""
        wanted = set(use.plan.fields)
        for node in reversed(self._blueprint.order):
            if node.name in wanted and self._is_once(node.name):
                wanted |= self._blueprint.inputs[node.name]
        for node in self._blueprint.order:
            if node.name in wanted and self._is_once(node.name):
                self._add_node(node)
        predictor, reader = self._resources.predictors[use.key], reader_of(self._blueprint, use.plan.field_types)
        self._add(UserEmbedding(use.node, predictor, reader), set(self._ends.values()))
        return schedule_of(self._needs)

    def _add_node(self, node: Node) -> None:
        once = self._is_once(node.name)
        sources = self._blueprint.inputs[node.name] | (set() if once else {"candidate"})
        inputs = {self._ends[name] for name in sources if name in self._ends}
        if node.model:
            end = self._add_model(node, node.model, inputs)
        elif node.call:
            end = self._add(ServiceCall(node, not once, self._resources.remotes.service(node.call)), inputs)
        else:
            end = self._add_fetch(node, inputs)
        self._ends[node.name] = end

    def _add_fetch(self, node: Node, inputs: set[Step]) -> Step:
        assert node.fetch
        blueprint, resources, fields = self._blueprint, self._resources, self._blueprint.fields(node.name)
        template, reader = KeyTemplate(node.fetch.key), reader_of(blueprint, blueprint.reads[node.name])
        key: RequestKey | CandidateKeys = RequestKey(template, reader)
        if not self._is_once(node.name):
            key = CandidateKeys(node.name, template, reader, resources.items)
            inputs = {self._add(key, inputs)}
        if node.fetch.store in resources.tables:
            return self._add(TableFetch(node.name, key, resources.tables[node.fetch.store], fields), inputs)
        store = resources.remotes.redis(blueprint.stores[node.fetch.store])
        return self._add(RedisFetch(node, key, store, fields), inputs)

    def _add_model(self, node: Node, model: ModelNode, inputs: set[Step]) -> Step:
        use, call = self._blueprint.models[node.name], None
        light = self._bound(self._blueprint.lights[node.name], model.light, is_light=True) if model.light else None
        request = ModelRequest(node.name, self._bound(use, model, is_light=False), light)
        inputs = inputs | {self._add(request, {step for step in inputs if self._is_once(step.output)})}
        if not use.local:
            remote = self._resources.remotes.remote(model, use)
            encoding = RemoteInputs(request, remote)
            call = RemoteCall(encoding, remote, seconds(node.budget) if node.budget else None, light)
            inputs = {self._add(call, {self._add(encoding, inputs)})}
        return self._add(ModelCandidates(request, call, use.bundle.signature.outputs, self._resources.workers), inputs)

    def _bound(self, use: ModelUse, settings: CalibratedBundle, is_light: bool) -> BoundModel:
        outputs, reader = use.bundle.signature.outputs, reader_of(self._blueprint, use.plan.field_types)
        calibration = compile_calibration(settings, outputs)
        return BoundModel(use.name, self._resources.predictors[use.key], reader, outputs, calibration, is_light)

    def _add(self, step: Step, inputs: set[Step]) -> Step:
        self._needs[step] = inputs
        return step

    def _is_once(self, source: str) -> bool:
        return self._blueprint.sources[source].scope is Scope.REQUEST


def reader_of(blueprint: Blueprint, fields: Iterable[str]) -> SourceReader:
    by_scope: dict[Scope, dict[str, list[str]]] = {scope: {} for scope in Scope}
    for source, _, name in (field.partition(".") for field in sorted(fields)):
        by_scope[blueprint.sources[source].scope].setdefault(source, []).append(name)
    return SourceReader(by_scope[Scope.REQUEST], list(by_scope[Scope.CANDIDATE]))
