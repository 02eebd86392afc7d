"""Gathers mistakes, so that a user meets them all in one run instead of one a run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rankplane.contract.errors import InvalidError


class ProblemsError(InvalidError):
    problems: Sequence[str] = ()


class Problems:
    def __init__(self) -> None:
        self._found: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, problem: str) -> None:
        self._found[problem] = None

    @contextmanager
    def noting(self) -> Iterator[None]:
        """An InvalidError ends the block and is kept for later."""
        try:
            yield
        except InvalidError as error:
            self._found |= dict.fromkeys(error.problems if isinstance(error, ProblemsError) else [str(error)])

    def raise_any(self) -> None:
        if len(self._found) == 1:
            raise InvalidError(*self._found)
        if self._found:
            error = ProblemsError("\n- ".join([f"{len(self._found)} problems:", *self._found]))
            error.problems = list(self._found)
            raise error
