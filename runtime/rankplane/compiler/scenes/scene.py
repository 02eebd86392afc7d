"""A blueprint made runnable: one program and the I/O around it, bound to open stores, models and connections."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from rankplane.compiler.features.emitter import Computation, on_inputs
from rankplane.compiler.scenes.blueprint import Blueprint, ModelUse
from rankplane.compiler.scenes.formulas import VALUE
from rankplane.compiler.scenes.phases import Phase
from rankplane.compiler.scenes.predictor import Predictor, emit_take
from rankplane.compiler.scenes.staging import ComputeStep, Step, schedule_of
from rankplane.compiler.scenes.writer import SceneWriter
from rankplane.contract.base import seconds
from rankplane.contract.errors import RequestError, suggestion
from rankplane.contract.events import EVENTS
from rankplane.contract.formula import ACROSS_CANDIDATES, Formula
from rankplane.contract.scenes import Call, ModelNode, Node
from rankplane.contract.sources import Store
from rankplane.contract.wiring import BUILT_IN_SOURCES, source_of
from rankplane.engine.admission.costs import Costs
from rankplane.engine.context import RequestContext
from rankplane.engine.models.remote import RemoteModel
from rankplane.engine.schedule import RANKED, Results, Schedule, ScheduledScene
from rankplane.engine.steps.candidates import CANDIDATES, FindCandidates, SourceReader
from rankplane.engine.steps.fetching import CandidateKeys, RedisFetch, RequestKey, ServiceCall, TableFetch
from rankplane.engine.steps.keys import KeyTemplate
from rankplane.engine.steps.ordering import Ordering, Rulebook, RuleColumns
from rankplane.engine.steps.predicting import BoundModel, ModelChoice, RemoteCall
from rankplane.engine.steps.scoring import Score
from rankplane.engine.steps.screening import Filter, Screen
from rankplane.engine.steps.selecting import Evaluate
from rankplane.engine.workers import Workers
from rankplane.kernels.assembler import Assembler
from rankplane.stores.feature_service import FeatureService
from rankplane.stores.items import ItemTable
from rankplane.stores.redis_store import RedisStore
from rankplane.stores.table import MappedTable
from rankplane.tables.columns import Array, Scope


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
        schedule, self.ordering = _Builder(blueprint, resources).ranking()
        costs = Costs(self.spec.truncate_to, blueprint.phases.last_sizes)
        super().__init__(self.spec.name, schedule, costs, quotas, set(blueprint.lights))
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
            node: ScheduledScene(self.name, _Builder(blueprint, resources).embedding(use), Costs(None), {}, ())
            for node, use in blueprint.models.items()
            if use.local and use.bundle.signature.has_embedding
        }

    def embedding(self, node: str) -> tuple[str, ScheduledScene]:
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


class _BoundFormula:
    """A program of its own, for filters and rules on the candidates that an order turns out to need."""

    def __init__(self, computation: Computation, reader: SourceReader, items: ItemTable) -> None:
        self._reader, self._columns, code = reader, computation.outputs.columns, Assembler()
        once, by_row, rows = code.input(), code.input(), code.input("int64")
        take = partial(emit_take, code, items, code.register(rows))
        made = on_inputs(code, once, by_row, code.python(None), rows, take).compute(computation)
        self._program = code.returns([made[name] for name in self._columns])

    def __call__(self, context: RequestContext, results: Results) -> Array:
        return self.outputs(context, results)[VALUE]

    def outputs(self, context: RequestContext, results: Results) -> dict[str, Array]:
        rows, positions = results[self._reader.on][:2]
        if not len(rows):
            return {name: np.empty(0, dtype) for name, (dtype, _) in self._columns.items()}
        once, by_row = self._reader.values(context, results), self._reader.columns(context, results, positions)
        return dict(zip(self._columns, self._program.evaluate(once, by_row, rows), strict=True))


class _Builder:
    """Works out which steps each step needs. Once they are in stages, the writer gives them their instructions."""

    def __init__(self, blueprint: Blueprint, resources: Resources) -> None:
        self._blueprint, self._resources, self._phases = blueprint, resources, blueprint.phases
        self._writer = SceneWriter(blueprint, resources.items, resources.predictors, resources.workers)
        self._needs: dict[Step, set[Step]] = {}
        self._ends: dict[str, Step] = {}
        """The step that gives a source's fields, or a phase's candidates."""
        self._fetches_behind: defaultdict[str, set[str]] = defaultdict(set)
        """The fetch and call nodes that give a source's fields, directly or through keys and features."""
        self._counters = {EVENTS} if blueprint.counters else set()
        self._fetches_behind.update(dict.fromkeys(self._counters, self._counters))

    def ranking(self) -> tuple[Schedule, Ordering]:
        blueprint, items = self._blueprint, self._resources.items
        find = FindCandidates(
            items, not blueprint.scores_any_id, blueprint.scene.truncate_to, self._phases.truncates_from
        )
        self._ends[CANDIDATES] = self._add(ComputeStep("item", "lookup", partial(self._writer.look_up, find)), set())
        for node in blueprint.order:
            self._add_node(node)
        screen = Screen(items, [self._filter(*each) for each in blueprint.filters.items()], find)
        latest_first = sorted(blueprint.selects, key=lambda select: len(self._phases.of_node[select]))[::-1]
        ordering = Ordering(screen, latest_first, self._rulebook(find))
        self._add(self._score(ordering), set(self._ends.values()))
        return schedule_of(self._needs, self._writer.code, self._writer.publish), ordering

    def embedding(self, use: ModelUse) -> Schedule:
        """Only the fetches and calls that the user tower's features read."""
        wanted = set(use.plan.fields)
        for node in reversed(self._blueprint.order):
            if node.name in wanted and self._is_once(node.name):
                wanted |= self._blueprint.inputs[node.name]
        for node in self._blueprint.order:
            if node.name in wanted and self._is_once(node.name):
                self._add_node(node)
        self._add(ComputeStep(use.node, "embedding", partial(self._writer.embedding, use)), set(self._ends.values()))
        return schedule_of(self._needs, self._writer.code)

    def _filter(self, select: str, where: Formula) -> Filter:
        nodes = set(map(source_of, where.names)).difference(BUILT_IN_SOURCES, self._counters)
        stands_alone = all(map(self._is_once, nodes)) and where.functions.isdisjoint(ACROSS_CANDIDATES)
        return Filter(select, self._formula(where) if stands_alone else None, nodes)

    def _rulebook(self, finder: FindCandidates) -> Rulebook | None:
        blueprint, scene, items = self._blueprint, self._blueprint.scene, self._resources.items
        if not (scene.diversity or scene.rules):
            return None
        columns = []
        for program, fields, nodes, rule in blueprint.rule_programs:
            on = self._add_phase(phase := self._phases.of_fields(fields))
            bound = _BoundFormula(program, self._reader_in(phase, fields), items)
            columns.append(RuleColumns(bound.outputs, on, nodes, rule))
        whens = {rule: self._formula(when) for rule, when in blueprint.whens.items()}
        binding = [cap.field for cap in scene.diversity if cap.hard]
        binding += [field for rule in scene.rules for field in rule.fields()]
        return Rulebook(scene, columns, whens, blueprint.inputs.keys() & map(source_of, binding), finder)

    def _score(self, ordering: Ordering) -> ComputeStep:
        blueprint, writer = self._blueprint, self._writer
        outputs = {node: use.bundle.signature.outputs for node, use in blueprint.models.items()}
        on = self._add_phase(self._phases.of_fields(blueprint.formula.names))
        score = Score(outputs, ordering, writer.ran_on | {RANKED: on}, list(blueprint.selects))
        return ComputeStep(
            "score", "formula", lambda: writer.call("rank", score, [writer.formula(blueprint.formula, on)])
        )

    def _formula(self, formula: Formula) -> Evaluate:
        reader = self._reader_in(Phase(), formula.names)
        return _BoundFormula(self._blueprint.programs[formula], reader, self._resources.items)

    def _add_phase(self, phase: Phase) -> str:
        """Returns the name of its candidates. Only a phase that joins branches needs a step of its own."""
        on = self._phases.output(phase)
        if on not in self._ends:
            selects = self._phases.narrowest(phase)
            step = ComputeStep(selects[-1], "join", partial(self._writer.join, on, selects))
            self._ends[on] = self._add(step, {self._ends[select] for select in selects})
        return on

    def _add_node(self, node: Node) -> None:
        phase = self._phases.of_node[node.name]
        on = None if self._is_once(node.name) else self._add_phase(phase)
        sources = self._blueprint.inputs[node.name] | ({on} if on else set())
        inputs = {self._ends[name] for name in sources if name in self._ends}
        behind = [self._fetches_behind[source_of(field)] for field in self._blueprint.reads[node.name]]
        self._fetches_behind[node.name] = set([node.name] if node.fetch or node.call else []).union(*behind)
        if node.model:
            end = self._add_model(node, node.model, inputs)
        elif node.call:
            service = self._resources.remotes.service(node.call)
            end = self._add(ServiceCall(node, on, service, self._blueprint.fields(node.name)), inputs)
        elif node.select:
            where = self._blueprint.filters.get(node.name)
            read = map(source_of, where.names if where else ())
            fetches = {source: nodes for source in read if (nodes := self._fetches_behind[source])}
            end = self._add(ComputeStep(node.name, "select", partial(self._writer.select, node.name, fetches)), inputs)
        else:
            end = self._add_fetch(node, inputs)
        self._ends[node.name] = end

    def _add_fetch(self, node: Node, inputs: set[Step]) -> Step:
        assert node.fetch
        blueprint, resources, fields = self._blueprint, self._resources, self._blueprint.fields(node.name)
        template, reader = KeyTemplate(node.fetch.key), self._reader(blueprint.reads[node.name], node.name)
        key: RequestKey | CandidateKeys = RequestKey(template, reader)
        if not self._is_once(node.name):
            key = CandidateKeys(node.name, template, reader, resources.items)
            inputs = {self._add(ComputeStep(node.name, "keys", partial(self._writer.call, "keys", key)), inputs)}
        if node.fetch.store in resources.tables:
            fetch = TableFetch(node.name, key, resources.tables[node.fetch.store], fields)
            emit = partial(self._writer.code.call, f"fetch from {node.fetch.store}", fetch)
            return self._add(ComputeStep(node.name, "fetch", emit, is_early=self._is_once(node.name)), inputs)
        store = resources.remotes.redis(blueprint.stores[node.fetch.store])
        return self._add(RedisFetch(node, key, store, fields), inputs)

    def _add_model(self, node: Node, model: ModelNode, inputs: set[Step]) -> Step:
        use, light, call = self._blueprint.models[node.name], self._blueprint.lights.get(node.name), None
        choice = ModelChoice(node.name, self._bound(use, False), self._bound(light, True) if light else None)
        if not use.local:
            call = RemoteCall(
                choice, self._resources.remotes.remote(model, use), seconds(node.budget) if node.budget else None
            )
            encoding = ComputeStep(node.name, "encode", partial(self._writer.remote_inputs, choice, call))
            inputs = {self._add(call, {self._add(encoding, inputs)})}
        stage = "request" if use.local else "candidates"
        return self._add(ComputeStep(node.name, stage, partial(self._writer.model, choice, call), heavy=True), inputs)

    def _bound(self, use: ModelUse, is_light: bool) -> BoundModel:
        reader = self._reader(use.plan.field_types, use.node)
        return BoundModel(use.name, reader, self._resources.predictors[use.key].cost, is_light)

    def _add(self, step: Step, inputs: set[Step]) -> Step:
        self._needs[step] = inputs
        return step

    def _is_once(self, source: str) -> bool:
        return source in self._blueprint.sources and self._blueprint.sources[source].scope is Scope.REQUEST

    def _reader(self, fields: Iterable[str], node: str) -> SourceReader:
        return self._reader_in(self._phases.of_node[node], fields)

    def _reader_in(self, phase: Phase, fields: Iterable[str]) -> SourceReader:
        by_scope: dict[Scope, dict[str, list[str]]] = {scope: {} for scope in Scope}
        for source, _, name in (field.partition(".") for field in sorted(fields)):
            by_scope[self._blueprint.sources[source].scope_of(name)].setdefault(source, []).append(name)
        return SourceReader(
            by_scope[Scope.REQUEST], by_scope[Scope.CANDIDATE], self._writer.ran_on, self._phases.output(phase)
        )
