"""What each prediction is: whether it has a scale, and what messages call it."""

from collections.abc import Collection
from functools import cached_property

from rankplane.contract import evidence as kind
from rankplane_operator.rollout.gates.side import Side

SCORE, _LIGHT = "score", ".light"
# A ranking loss ignores the level, so its scores lie about zero. A regression only strays below it now and then.
_NEGATIVE_IN_A_RANKING = 0.05
_STRAYS_IN_A_PROBABILITY = 0.001


class Outputs:
    """Values are read from the baseline alone, so that no fault of the candidate's can excuse it from a gate."""

    def __init__(self, baseline: Side, candidate: Side, scored_by: Collection[str] | None = None) -> None:
        """`scored_by` names the nodes that the score reads. None stands for all."""
        self._baseline, self._candidate, self._scored_by = baseline, candidate, scored_by

    def has_scale(self, name: str) -> bool:
        if name == SCORE:
            read = (each for each in self._names if self._scored_by is None or _node(each) in self._scored_by)
            return all(map(self.has_scale, read))
        name = name.removesuffix(_LIGHT)
        declared = self._baseline.declared_kind(name)
        if "ranking" in (declared, self._candidate.declared_kind(name)):
            return False
        return bool(declared) or self._baseline.share(kind.NEGATIVE, name) < _NEGATIVE_IN_A_RANKING

    def is_probability(self, name: str) -> bool:
        declared = {side.declared_kind(name.removesuffix(_LIGHT)) for side in (self._baseline, self._candidate)}
        strays = self._baseline.share(kind.NEGATIVE, name) + self._baseline.share(kind.ABOVE_ONE, name)
        return declared <= {"", "probability"} and strays <= _STRAYS_IN_A_PROBABILITY

    def may_lack_a_scale(self, name: str) -> bool:
        """It is judged as if it had one, but nobody has said so, and it does not look like a probability."""
        if name == SCORE or any(side.declared_kind(name) for side in (self._baseline, self._candidate)):
            return False
        return not self.is_probability(name) or self._candidate.share(kind.NEGATIVE, name) > 0

    def label(self, name: str) -> str:
        """A node's only output is its score, whatever the exporter called the tensor."""
        if name == SCORE:
            return name
        output = name.removesuffix(_LIGHT)
        alone = sum(_node(each) == _node(name) for each in self._names) <= 1
        return (f"{_node(name)}.{SCORE}" if alone else output) + (_LIGHT if name != output else "")

    def title(self, name: str) -> str:
        """For a sentence."""
        if name == SCORE:
            return "the final score"
        label = self.label(name)
        return f"the light model's {label.removesuffix(_LIGHT)}" if name.endswith(_LIGHT) else label

    @cached_property
    def _names(self) -> list[str]:
        """The main models' outputs."""
        names = self._baseline.subjects(kind.SCORED) or self._candidate.subjects(kind.SCORED)
        return [name for name in names if name != SCORE and not name.endswith(_LIGHT)]


def _node(name: str) -> str:
    return name.partition(".")[0]
