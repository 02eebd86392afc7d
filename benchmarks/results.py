"""What a run found, as stored in JSON. The tables and plots are made from this alone."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from rankplane.contract.errors import InvalidError, RankplaneError

Point = dict[str, float]


class NotRunError(RankplaneError):
    """The rest of a section needs something that this repository does not hold. That is no failure."""


class Figure(BaseModel):
    name: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None
    note: str = ""
    counts: bool = True
    """False when the run broke a condition of the measurement, which the note then names. That misses a target."""
    headline: bool = False
    """It goes in the first table, and not in its section's."""

    @property
    def measured(self) -> str:
        return f"{_number(self.value)} {self.unit}".strip()

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"≤ {_number(self.at_most)}"
        return "" if self.at_least is None else f"≥ {_number(self.at_least)}"

    @property
    def verdict(self) -> str:
        if not self.target:
            return "" if self.counts else "does not count"
        too_high = self.at_most is not None and not self.value <= self.at_most
        too_low = self.at_least is not None and not self.value >= self.at_least
        return "missed" if too_high or too_low or not self.counts else "met"


class Section(BaseModel):
    machine: str
    date: str
    seconds: float = 0
    steal_percent: float = 0
    figures: list[Figure] = []
    curve: list[Point] = []
    error: str = ""
    """Why it stopped early. The figures before that stand."""
    not_run: str = ""
    """What the rest of it lacked."""


class Results(BaseModel):
    format: Literal[1] = 1
    sections: dict[str, Section] = {}

    @classmethod
    def read(cls, path: Path) -> "Results":
        content = json.loads(path.read_bytes()) if path.exists() else {}
        if content.get("format", 1) != 1:
            raise InvalidError(f"{path} has format {content['format']}, and these benchmarks read format 1.")
        return cls.model_validate(content)

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.model_dump_json(indent=1, exclude_none=True) + "\n", encoding="utf-8")


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}" if abs(value) >= 10 else f"{value:.3g}"
