"""Which predictions two releases make for different candidates, because their selects keep different ones."""

from collections.abc import Collection

from rankplane.contract.release import Release
from rankplane.contract.scenes import Node, Scene
from rankplane.contract.wiring import declared_inputs
from rankplane_operator.rollout.gates.formulas import is_same_formula, scored_by
from rankplane_operator.rollout.gates.outputs import SCORE


def reselected(old: Release, new: Release, scene: str, *, if_unchanged: bool) -> frozenset[str]:
    """Those model nodes, and the score if it reads one. The best 50 have a higher mean than the best 200, so on
    different requests their scale says nothing of the model. `if_unchanged` leaves out what has changed itself.
    """
    before, after = _Graph(old, scene), _Graph(new, scene)
    if not (before.selects or after.selects):
        return frozenset()
    models = before.scene.models().keys() & after.scene.models().keys()
    changed = {node for node in models if before.work(node) != after.work(node)} if if_unchanged else set()
    found = {node for node in models - changed if before.selection([node]) != after.selection([node])}
    old_read, new_read = scored_by(before.scene), scored_by(after.scene)
    has_changed = if_unchanged and (changed & new_read or not is_same_formula(before.scene, after.scene))
    if not has_changed and before.selection(old_read) != after.selection(new_read):
        found.add(SCORE)
    return frozenset(found)


class _Graph:
    def __init__(self, release: Release, scene: str) -> None:
        self._release = release
        self.scene: Scene = next(each for each in release.scenes if each.name == scene)
        self._nodes: dict[str, Node] = {node.name: node for node in self.scene.nodes}
        self.selects = {node.name for node in self.scene.nodes if node.select}

    def work(self, name: str) -> object:
        """What a node does to a candidate, whatever its bundle is called."""
        node = self._nodes[name]
        if not node.model:
            return node
        return self._release.bundles[str(node.model.bundle)].sha256, node.model.calibration, node.model.calibrations

    def selection(self, names: Collection[str]) -> dict[str, object]:
        """The selects before these nodes, and all that those go by."""
        return {name: self.work(name) for name in self._upstream(self._upstream(names) & self.selects)}

    def _upstream(self, names: Collection[str]) -> set[str]:
        found: set[str] = set()
        while names := (self._nodes.keys() & names) - found:
            found.update(names)
            names = {each for name in names for each in declared_inputs(self._nodes[name])}
        return found
