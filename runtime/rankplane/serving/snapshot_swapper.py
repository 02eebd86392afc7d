"""Swaps snapshots in place. The next one must carry every release that is warm on the serving one, or it is refused."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rankplane.contract.report import SnapshotLoad
from rankplane.contract.sources import Items
from rankplane.pod.loading import Loading
from rankplane.serving.desired import DesiredRelease
from rankplane.serving.loader import LoadedRelease, Loader
from rankplane.serving.snapshot import Snapshot
from rankplane.serving.snapshot_generation import SnapshotGeneration

_IN_USE_POLL_SECONDS = 0.02


class SnapshotSwapper:
    """Only the loop calls it."""

    def __init__(self, loader: Loader, changed: Callable[[], None]) -> None:
        self.serving: SnapshotGeneration | None = None
        self._next: SnapshotGeneration | None = None
        self._refused: SnapshotLoad | None = None
        self._previous_id = ""
        self._attempt = 0
        self._loader, self._changed = loader, changed
        self._freeing: set[asyncio.Task[None]] = set()

    def follow(self, spec: Items, attempt: int, wanted: Mapping[str, DesiredRelease]) -> None:
        self._attempt = attempt
        self._start_generations(spec, attempt)
        assert self.serving
        self._free(self.serving.hold(wanted))
        if self._next:
            self._free(self._next.hold({key: wanted[key] for key in self.serving.all_warm()}))
            self._swap_or_refuse(self.serving, self._next)
            self._free(self.serving.hold(wanted))

    def report(self) -> tuple[SnapshotLoad | None, SnapshotLoad | None]:
        """The snapshot that serves, and the one that should."""
        if self.serving is None:
            return None, None
        if self.serving.snapshot is None:
            return None, self.serving.report(self._attempt)
        coming = self._next.report(self._attempt) if self._next else None
        if coming and coming.state == "Warm":
            coming = coming.model_copy(update={"state": "Loading"})
        return self.serving.report(self._attempt), coming or self._refused

    async def close(self) -> None:
        for generation in (self.serving, self._next):
            if generation:
                generation.clear()
                if generation.snapshot:
                    await asyncio.to_thread(generation.snapshot.stop)

    def _start_generations(self, spec: Items, attempt: int) -> None:
        if self._next and (self._next.spec, self._next.loading.attempt) != (spec, attempt):
            self._drop_next()
        if self._refused and (self._refused.id, self._refused.attempt) != (spec.id, attempt):
            self._refused = None
        if self.serving and self.serving.spec != spec and not self.serving.all_warm():
            self._drop_next()
            self._discard(self.serving)
            self.serving = self._refused = None
        if self.serving is None:
            self.serving = SnapshotGeneration(
                spec, None, partial(self._loader.snapshot, spec), self._loader, self._changed
            )
        elif self.serving.spec != spec and not (self._next or self._refused):
            self._next = SnapshotGeneration(
                spec, attempt, partial(self._load_checked, spec), self._loader, self._changed
            )

    async def _load_checked(self, spec: Items) -> Snapshot:
        snapshot = await self._loader.snapshot(spec)
        # Going back, after another pod refused what this one accepted, is never refused.
        if self.serving and self.serving.snapshot and spec.id != self._previous_id:
            scenes = [scene for release in self.serving.all_warm().values() for scene in release.scenes.values()]
            columns = {column for scene in scenes for column in scene.blueprint.fields("item")}
            snapshot.check_against(self.serving.snapshot.table, columns)
        return snapshot

    def _swap_or_refuse(self, serving: SnapshotGeneration, coming: SnapshotGeneration) -> None:
        loadings: list[Loading[Any]] = [coming.loading, *coming.releases.values()]
        failures = [each.error for each in loadings if each.state == "Failed"]
        if failures:
            self._refused = SnapshotLoad(id=coming.id, state="Failed", attempt=self._attempt, error=failures[0])
            self._drop_next()
        elif coming.is_current and coming.all_warm().keys() >= serving.all_warm().keys():
            self.serving, self._next, self._previous_id = coming, None, serving.id
            self._discard(serving)

    def _drop_next(self) -> None:
        if self._next:
            self._discard(self._next)
        self._next = None

    def _discard(self, generation: SnapshotGeneration) -> None:
        self._free(generation.clear(), generation.snapshot)

    def _free(self, releases: list[LoadedRelease], snapshot: Snapshot | None = None) -> None:
        if releases or snapshot:
            task = asyncio.create_task(self._free_when_unused([*releases], [snapshot] if snapshot else []))
            self._freeing.add(task)
            task.add_done_callback(self._freeing.discard)

    async def _free_when_unused(self, releases: list[Any], snapshots: list[Snapshot]) -> None:
        while any(release.in_flight for release in releases):
            await asyncio.sleep(_IN_USE_POLL_SECONDS)
        if snapshots:
            await asyncio.to_thread(snapshots[0].stop)
            releases.append(snapshots.pop())
        await self._loader.free(releases)
