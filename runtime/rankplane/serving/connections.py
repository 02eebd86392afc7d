"""The connections that releases share: Redis, feature services, towers and inference servers."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import grpc

from rankplane.compiler.scenes.blueprint import ModelUse
from rankplane.compiler.scenes.prepare import used_stores
from rankplane.contract.base import digest
from rankplane.contract.errors import concerning
from rankplane.contract.release import Release
from rankplane.contract.scenes import ModelNode, Scene
from rankplane.contract.sources import Store
from rankplane.engine.models.remote import RemoteModel
from rankplane.pod.peers import Peers
from rankplane.stores.feature_service import FeatureService
from rankplane.stores.redis_store import RedisStore


class Connections:
    """Opened and closed on the loop. A release being compiled only looks them up."""

    def __init__(self, secrets: Path | None, peers: Peers) -> None:
        self.towers: Mapping[str, Sequence[str]] = {}
        self._secrets, self._peers = secrets, peers
        self._stores: dict[str, RedisStore] = {}
        self._services: dict[str, FeatureService] = {}

    def open(self, release: Release, scenes: Sequence[Scene]) -> None:
        for store in used_stores(release, scenes):
            if store.redis and _key(store) not in self._stores:
                with concerning(f'store "{store.name}"'):
                    self._stores[_key(store)] = RedisStore(store, self._secrets)
        for target in _call_targets(scenes) - self._services.keys():
            self._services[target] = FeatureService(target)

    async def keep_only(self, releases: Sequence[Release]) -> None:
        stores = {_key(store) for release in releases for store in release.stores}
        targets = _call_targets(scene for release in releases for scene in release.scenes)
        unused: list[RedisStore | FeatureService] = [
            *(self._stores.pop(key) for key in self._stores.keys() - stores),
            *(self._services.pop(target) for target in self._services.keys() - targets),
        ]
        for connection in unused:
            await connection.close()

    def redis(self, store: Store) -> RedisStore:
        return self._stores[_key(store)]

    def service(self, target: str) -> FeatureService:
        return self._services[target]

    def remote(self, model: ModelNode, use: ModelUse) -> RemoteModel:
        signature, layout = use.bundle.signature, use.plan.layout
        if server := model.server:
            channel = partial(self._peers.server, server.target)
            return RemoteModel(channel, server.model, server.version, signature, layout, True, server.max_rows)
        return RemoteModel(partial(self._tower, model.tower or ""), use.bundle.sha256, "1", signature, layout, False)

    def cache_counts(self) -> dict[str, tuple[int, int]]:
        """Hits and misses by store. Two releases may have different stores of one name."""
        counts: dict[str, tuple[int, int]] = {}
        for store in self._stores.values():
            if store.cache:
                hits, misses = counts.get(store.name, (0, 0))
                counts[store.name] = hits + store.cache.hits, misses + store.cache.misses
        return counts

    def _tower(self, name: str) -> grpc.aio.Channel:
        with concerning(f'tower "{name}"'):
            return self._peers.pod(self.towers.get(name, ()))


def _key(store: Store) -> str:
    return digest(store.wire())


def _call_targets(scenes: Iterable[Scene]) -> set[str]:
    return {node.call.target for scene in scenes for node in scene.nodes if node.call}
