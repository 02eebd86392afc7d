"""A snapshot and the releases loaded against it. A new snapshot loads as a second generation beside it."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial

from rankplane.contract.report import SnapshotLoad
from rankplane.contract.sources import Items
from rankplane.pod.loading import Loading
from rankplane.serving.desired import DesiredRelease
from rankplane.serving.loader import LoadedRelease, Loader
from rankplane.serving.snapshot import Snapshot


class SnapshotGeneration:
    def __init__(
        self,
        spec: Items,
        attempt: int | None,
        load: Callable[[], Awaitable[Snapshot]],
        loader: Loader,
        changed: Callable[[], None],
    ) -> None:
        self.spec, self.id = spec, spec.id
        self.loading = Loading(f"snapshot {self.id}", attempt, load, changed)
        self.releases: dict[str, Loading[LoadedRelease]] = {}
        """By DesiredRelease.key."""
        self._catching_up: Loading[None] | None = None
        self._loader, self._changed = loader, changed

    @property
    def snapshot(self) -> Snapshot | None:
        return self.loading.value

    @property
    def is_current(self) -> bool:
        """Whether the snapshot is open and has caught up with its updates."""
        return self._catching_up is not None and self._catching_up.state == "Warm"

    def warm(self, key: str) -> LoadedRelease | None:
        return self.releases[key].value if key in self.releases else None

    def all_warm(self) -> dict[str, LoadedRelease]:
        return {key: loading.value for key, loading in self.releases.items() if loading.value}

    def hold(self, wanted: Mapping[str, DesiredRelease]) -> list[LoadedRelease]:
        """Starts loading what is wanted. Returns what no longer is, for the caller to free."""
        dropped = [self.releases.pop(key) for key in self.releases.keys() - wanted.keys()]
        if snapshot := self.snapshot:
            self._catching_up = self._catching_up or Loading("the item table", None, snapshot.catch_up, self._changed)
            for key, each in wanted.items():
                held = self.releases.get(key)
                if held and held.state != "Warm" and held.attempt != each.attempt:
                    dropped.append(self.releases.pop(key))
                if key not in self.releases:
                    load = partial(self._loader.release, each, snapshot)
                    self.releases[key] = Loading(f"release {each.id}", each.attempt, load, self._changed)
        return _cancelled(dropped)

    def clear(self) -> list[LoadedRelease]:
        self.loading.cancel()
        if self._catching_up:
            self._catching_up.cancel()
        return _cancelled([self.releases.pop(key) for key in list(self.releases)])

    def report(self, attempt: int) -> SnapshotLoad:
        loading, rows = self.loading, self.snapshot.table.rows if self.snapshot else 0
        return SnapshotLoad(id=self.id, state=loading.state, attempt=attempt, error=loading.error, rows=rows)


def _cancelled(loadings: Iterable[Loading[LoadedRelease]]) -> list[LoadedRelease]:
    releases = []
    for loading in loadings:
        loading.cancel()
        releases += [loading.value] if loading.value else []
    return releases
