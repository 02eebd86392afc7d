"""The two releases that a replay compares, read from their files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rankplane.contract.errors import InvalidError, concerning, suggestion
from rankplane.contract.release import Release
from rankplane.contract.scenes import Node
from rankplane_operator.api.bundle import ModelBundle
from rankplane_operator.api.service import RankService
from rankplane_operator.local.files import Declared, Secret, read_files
from rankplane_operator.rollout.release.resolve import resolve
from rankplane_operator.rollout.state.record import StoredRelease


class Contenders(NamedTuple):
    service: RankService
    """The new files'. Its item table and its gates hold for both, as they would in the rollout."""
    old: StoredRelease
    new: StoredRelease
    secrets: dict[str, dict[str, bytes]]

    def offline(self) -> tuple[Release, Release]:
        """The old and the new. Their deadlines differ, so that a ranker takes them for two even when they are alike."""
        return _offline(self.old.release, "60s"), _offline(self.new.release, "61s")


def read_contenders(new_paths: Sequence[Path], old_paths: Sequence[Path], name: str | None) -> Contenders:
    new_files, old_files = _read(new_paths), _read(old_paths)
    service = _service(new_files, name, new_paths)
    olds = old_files.of_kind(RankService)
    # A copy under another name is still the one to compare with, if it is the only one.
    old_service = _service(old_files, None if len(olds) == 1 and not name else service.name, old_paths)
    with concerning(_shown(new_paths)):
        new = resolve(service.spec, new_files.of_kind(ModelBundle))
    with concerning(_shown(old_paths)):
        old = resolve(old_service.spec, old_files.of_kind(ModelBundle))
    if not {scene.name for scene in old.release.scenes} & {scene.name for scene in new.release.scenes}:
        raise InvalidError(f"{_shown(new_paths)} and {_shown(old_paths)} have no scene in common to compare.")
    secrets = old_files.of_kind(Secret) | new_files.of_kind(Secret)
    return Contenders(service, old, new, {name: secret.content() for name, secret in secrets.items()})


def _read(paths: Sequence[Path]) -> Declared:
    declared = read_files(paths)
    if declared.problems:
        raise InvalidError("\n".join(declared.problems))
    return declared


def _service(declared: Declared, name: str | None, paths: Sequence[Path]) -> RankService:
    services = declared.of_kind(RankService)
    if not services:
        raise InvalidError(f"There is no RankService in {_shown(paths)}. Subfolders must be named one by one.")
    if name and name not in services:
        raise InvalidError(f'There is no RankService "{name}" in {_shown(paths)}.{suggestion(name, services)}')
    return services[name] if name else next(iter(services.values()))


def _shown(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths))


def _offline(release: Release, deadline: str) -> Release:
    """Towers' models run in the ranker, with the same scores, and a slow machine degrades no answer."""
    scenes = [
        scene.model_copy(update={"deadline": deadline, "nodes": list(map(_in_the_ranker, scene.nodes))})
        for scene in release.scenes
    ]
    return release.model_copy(update={"scenes": scenes, "towers": []})


def _in_the_ranker(node: Node) -> Node:
    if not node.model:
        return node
    model = node.model.model_copy(update={"tower": None, "quota": None})
    return node.model_copy(update={"model": model, "budget": node.budget if model.server else None})
