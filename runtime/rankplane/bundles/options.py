"""The options of `rankplane bundle build`, which describes them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from rankplane.bundles.predictions import DEFAULT_TOLERANCE
from rankplane.bundles.resource import check_labels
from rankplane.contract.problems import Problems


@dataclass(frozen=True)
class Options:
    version: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict)
    trained_at: datetime | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    items: str | None = None
    item_key: str | None = None
    users: str | None = None
    user_key: str | None = None
    per_candidate: Collection[str] = ()
    warmup_from: str | None = None
    int8: bool = False
    fp16_tables: bool = False
    data: str | None = None
    outcome: str | None = None
    predictions: Mapping[str, str] = field(default_factory=dict)
    """Columns of `data` by output, with "" for the first output."""
    tolerance: float = DEFAULT_TOLERANCE
    screen: bool = False
    """Run the model in forks first, to explain a crash. Only for a process that does nothing but build."""

    def note_problems(self, problems: Problems) -> None:
        with problems.noting():
            check_labels(self.labels)
        if self.int8 and not self.data:
            problems.add("--int8 takes its ranges from real rows. Give some with --data.")
        for option, given in (("--outcome", self.outcome), ("--predictions", self.predictions)):
            if given and not self.data:
                problems.add(f"{option} names a column of --data, which is not given.")
        if bool(self.users) != bool(self.user_key):
            problems.add("--users and --user-key go together. Give both.")
