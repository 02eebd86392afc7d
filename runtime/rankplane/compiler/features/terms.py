"""The graph that features are compiled to. Equal computations have equal keys, which is how they come to be shared."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rankplane.columns import Array, Scope
from rankplane.contract.base import digest
from rankplane.engine.features.column import Column, repeated
from rankplane.engine.features.fields import Inputs, RunInputs
from rankplane.engine.features.kinds import Kind


class Step(Protocol):
    """One computation in two forms that agree. Its repr must say everything that decides its result."""

    @property
    def one(self) -> Callable[..., Any]:
        """On plain Python values, for what is computed once a request."""

    @property
    def many(self) -> Callable[..., Any]:
        """On Columns."""


class Elementwise:
    """A step that maps each value by itself, in a list or not."""

    def value(self, value: Any) -> Any:
        raise NotImplementedError

    def array(self, values: Array) -> Array:
        raise NotImplementedError

    def one(self, value: Any) -> Any:
        return list(map(self.value, value)) if type(value) is list else self.value(value)

    def many(self, column: Column) -> Column:
        return Column(self.array(column.values), column.offsets)


class Term:
    """A step and its inputs. A term without inputs is given the run's Inputs."""

    def __init__(
        self,
        step: Step,
        inputs: Sequence["Term"],
        kind: Kind | None,
        *,
        listed: bool | None = None,
        width: int | None = None,
        scope: Scope | None = None,
    ) -> None:
        self.step = step
        self.inputs = tuple(inputs)
        self.kind = kind
        """None when the type arrives with the value."""
        self.listed: bool = any(term.listed for term in inputs) if listed is None else listed
        self.width = width if self.listed else 1
        """None for lists of differing lengths."""
        self.scope = scope or joint_scope(inputs)
        self.key: str = digest([repr(step), self.scope.value, *(term.key for term in inputs)])

    def then(self, step: Step, kind: Kind | None) -> "Term":
        """A step that keeps this term's shape."""
        return Term(step, [self], kind, width=self.width)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.key == other.key


def joint_scope(terms: Iterable[Term]) -> Scope:
    scopes = {term.scope for term in terms}
    return scopes.pop() if len(scopes) == 1 else Scope.CANDIDATE if scopes else Scope.REQUEST


def combine(
    step: Step, inputs: Sequence[Term], kind: Kind | None, *, listed: bool | None = None, width: int | None = None
) -> Term:
    """A term whose columnar form gets only Columns, with request values repeated for each candidate."""
    if joint_scope(inputs) is Scope.CANDIDATE:
        inputs = [_spread(term) if term.scope is Scope.REQUEST else term for term in inputs]
    return Term(step, inputs, kind, listed=listed, width=width)


def in_order(outputs: Iterable[Term], descend: Callable[[Term], bool] = lambda _: True) -> list[Term]:
    """Each term that the outputs need, once, after its inputs."""
    ordered: dict[Term, None] = {}
    pending = list(outputs)[::-1]
    while pending:
        term = pending[-1]
        waiting = [each for each in term.inputs if each not in ordered] if descend(term) else []
        if waiting:
            pending += waiting[::-1]
        else:
            ordered[pending.pop()] = None
    return list(ordered)


@dataclass(frozen=True)
class Spread:
    kind: Kind | None

    def many(self, value: Any, inputs: Inputs) -> Column:
        return repeated(value, self.kind, inputs.rows)

    one = many


def run_inputs(scope: Scope) -> Term:
    return Term(RunInputs(), [], None, scope=scope)


def _spread(term: Term) -> Term:
    return Term(Spread(term.kind), [term, run_inputs(Scope.CANDIDATE)], term.kind, width=term.width)
