"""Goes through a set of files: each resource by itself, then each service with its plans, bundles and tables."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rankplane.contract.errors import InvalidError, RankplaneError, UnavailableError, suggestion
from rankplane.contract.scenes import CalibratedBundle, Scene
from rankplane.resources.bundle import ModelBundle
from rankplane.resources.experiment import ExperimentPlan
from rankplane.resources.files import Declared, read_files
from rankplane.resources.kinds import AnyResource
from rankplane.resources.resolve import newest, resolve
from rankplane.resources.service import RankService
from rankplane.storage.cache import Cache
from rankplane_cli.check.contents import Contents
from rankplane_operator.rollout.experiments.admission import check_plan, variant_of
from rankplane_operator.rollout.release.checks import check_release, check_service


@dataclass
class Findings:
    """What a check found, and what it could not look at."""

    resources: int
    problems: list[str]
    unchecked: list[str]
    warnings: list[str]

    @contextmanager
    def about(self, place: str) -> Iterator[None]:
        """Notes an error raised inside, and goes on after the block."""
        try:
            yield
        except InvalidError as error:
            self.problems.append(f"{place}: {error}")
        except UnavailableError as error:
            self.unchecked.append(f"{place}: {error}")


def check_files(paths: Sequence[Path], say: Callable[[str], None], runs_models: bool = False) -> Findings:
    """`runs_models` forks, which is not safe beside gRPC's threads."""
    declared = read_files(paths)
    if not declared.resources and not declared.problems:
        raise InvalidError(f"There is no resource in {', '.join(map(str, paths))}. Subfolders need a -f of their own.")
    with tempfile.TemporaryDirectory(prefix="rankplane-") as cache:
        return _Check(declared, Contents(Cache(Path(cache)), say, runs_models)).run()


class _Check:
    def __init__(self, declared: Declared, contents: Contents) -> None:
        self._declared, self._contents = declared, contents
        self._findings = Findings(len(declared.resources), list(declared.problems), [], [])
        self._bundles, self._services = declared.of_kind(ModelBundle), declared.of_kind(RankService)

    def run(self) -> Findings:
        for bundle in self._bundles.values():
            with self._findings.about(self._place(bundle, "spec.uri")):
                self._contents.read_bundle(bundle.spec)
        sound = [name for name, service in self._services.items() if self._check_service(service)]
        plans = self._declared.of_kind(ExperimentPlan).values()
        for plan in plans:
            with self._findings.about(self._place(plan, "spec")):
                if plan.spec.service in self._services.keys() - sound:
                    raise UnavailableError(f"RankService {plan.spec.service} could not be checked first.")
                self._check_plan(plan)
        for earlier, later in itertools.combinations([plan for plan in plans if not plan.spec.suspend], 2):
            with self._findings.about(self._place(later, "spec.buckets")):
                _check_apart(earlier, later)
        return self._findings

    def _check_service(self, service: RankService) -> bool:
        """Whether it is sound enough to lay plans over."""
        spec, about = service.spec, self._findings.about
        with about(self._place(service, "spec.items")):
            self._contents.read_table(spec.item_table)
        for number, store in enumerate(spec.stores):
            if store.table:
                with about(self._place(service, f"spec.stores[{number}].table")):
                    self._contents.read_table(store.table)
        problems = len(self._findings.problems)
        with about(self._place(service, "spec")):
            check_service(spec)
        for number, scene in enumerate(spec.scenes):
            with about(place := self._place(service, f"spec.scenes[{number}]")):
                spec.check_scene(scene)
                if self._has_bundles(service, number):
                    alone = spec.model_copy(update={"scenes": [scene]})
                    warnings = self._contents.check_release(spec, resolve(alone, self._bundles).release)
                    self._findings.warnings += [f"{place}: {warning}" for warning in warnings]
        if len(self._findings.problems) > problems or not all(map(self._is_resolvable, spec.scenes)):
            return False
        with about(self._place(service, "spec")):
            check_release(spec, resolve(spec, self._bundles), None)
        return len(self._findings.problems) == problems

    def _check_plan(self, plan: ExperimentPlan) -> None:
        name = plan.spec.service
        if name not in self._services:
            raise self._absence("RankService", name, self._services)
        spec = self._services[name].spec
        check_plan(plan, spec, self._bundles)
        variant = variant_of(plan, resolve(spec, self._bundles), spec, self._bundles, [])
        warnings = self._contents.check_release(spec, variant.release)
        self._findings.warnings += [f"{self._place(plan, 'spec')}: {warning}" for warning in warnings]

    def _has_bundles(self, service: RankService, number: int) -> bool:
        scene = service.spec.scenes[number]
        for field, use in _uses(scene):
            with self._findings.about(self._place(service, f"spec.scenes[{number}].{field}")):
                if self._is_declared(use):
                    continue
                if not use.bundle:
                    # Training pipelines make the ModelBundles that selectors follow, so those need not be in Git.
                    raise UnavailableError("its selector matches no ModelBundle in the files.")
                raise self._absence("ModelBundle", use.bundle, self._bundles)
        return self._is_resolvable(scene)

    def _is_resolvable(self, scene: Scene) -> bool:
        return all(self._is_declared(use) for _, use in _uses(scene))

    def _is_declared(self, use: CalibratedBundle) -> bool:
        if use.bundle:
            return use.bundle in self._bundles
        return not use.selector or newest(use.selector, self._bundles) is not None

    def _absence(self, kind: str, name: str, known: Iterable[str]) -> RankplaneError:
        if self._declared.broken:
            return UnavailableError(f'{kind} "{name}" may be in a file that has a problem.')
        hint = suggestion(name, known) or " Add its file with another -f."
        return InvalidError(f'{kind} "{name}" is not in the files.{hint}')

    def _place(self, resource: AnyResource, field: str) -> str:
        return f"{self._declared.origins[resource.kind, resource.name]}: {resource.kind} {resource.name}: {field}"


def _uses(scene: Scene) -> Iterator[tuple[str, CalibratedBundle]]:
    for number, node in enumerate(scene.nodes):
        if node.model:
            yield f"nodes[{number}].model", node.model
            if node.model.light:
                yield f"nodes[{number}].model.light", node.model.light


def _check_apart(earlier: ExperimentPlan, later: ExperimentPlan) -> None:
    one, other = earlier.spec, later.spec
    overlap = one.buckets.first <= other.buckets.last and other.buckets.first <= one.buckets.last
    if overlap and (one.service, one.scene) == (other.service, other.scene):
        raise InvalidError(f"they overlap those of {earlier.name}, {one.buckets.first} to {one.buckets.last}.")
