"""What a check found, and what it could not look at."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rankplane.contract.errors import InvalidError, UnavailableError


@dataclass
class Findings:
    resources: int
    problems: list[str]
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def about(self, place: str) -> Iterator[None]:
        """Notes an error raised inside, and goes on after the block."""
        try:
            yield
        except InvalidError as error:
            self.problems.append(f"{place}: {error}")
        except UnavailableError as error:
            self.unchecked.append(f"{place}: {error}")
