"""What a scene's score reads, and whether a release has changed that on purpose."""

from functools import lru_cache

from rankplane.contract.formula import Formula
from rankplane.contract.scenes import Scene
from rankplane.contract.wiring import source_of


def scored_by(scene: Scene) -> frozenset[str]:
    """The nodes and other sources that the score reads."""
    return _sources(_formula(scene))


def is_same_formula(old: Scene, new: Scene) -> bool:
    """A score that is simply a model's stays the same formula when that model's node is renamed."""
    before, after = _formula(old), _formula(new)
    if before == after:
        return True
    is_plain = all(text.replace(".", "_").isidentifier() for text in (before, after))
    return is_plain and source_of(before) in old.models() and source_of(before) not in new.models()


def _formula(scene: Scene) -> str:
    return "".join((scene.score or f"{list(scene.models())[-1]}.score").split())


@lru_cache(maxsize=256)
def _sources(formula: str) -> frozenset[str]:
    return frozenset(map(source_of, Formula(formula).names))
