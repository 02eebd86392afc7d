"""The life of the ConfigMaps that hold records.

They have no owner reference: a restored service has a new uid, and the garbage collector would take its restored record
for a deleted service's. So the operator deletes them itself.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from rankplane.contract.errors import InvalidError
from rankplane_operator.cluster.api_server import ApiServer, ConflictError, NotFoundError
from rankplane_operator.cluster.kinds import CONFIG_MAP, RESOURCES, SERVICE_LABEL, Document, label
from rankplane_operator.cluster.mirror import Entry, Mirror
from rankplane_operator.cluster.stored import read_record, record_name
from rankplane_operator.rollout.state.record import Record

_SERVICES = RESOURCES["RankService"]
# A restore may bring the record long before its service.
_UNCLAIMED_SECONDS = 24 * 3600

_Key = tuple[str, str]


class Records:
    def __init__(self, api: ApiServer, mirror: Mirror, clock: Callable[[], float] = time.monotonic) -> None:
        self._api, self._mirror, self._clock = api, mirror, clock
        self._seen: dict[_Key, Document] = {}
        """The last version of each, by namespace and service, even if it has been deleted since."""
        self._due: dict[_Key, float] = {}
        """When to delete each one whose service is absent."""

    def last_seen(self, namespace: str, service: str) -> Record | None:
        with suppress(KeyError, InvalidError):
            return read_record(self._seen[namespace, service])
        return None

    def notice(self, before: Entry | None, after: Entry | None) -> None:
        """Is told of every change in the mirror."""
        if before and not after and before.kind == _SERVICES:
            metadata = before.document["metadata"]
            if (key := (metadata["namespace"], metadata["name"])) in self._seen:
                self._due[key] = self._clock()
        elif after and after.kind == CONFIG_MAP:
            metadata, service = after.document["metadata"], label(after.document, SERVICE_LABEL)
            if metadata["name"] == record_name(service):
                self._seen[metadata["namespace"], service] = after.document
                if before is None:
                    self._due.pop((metadata["namespace"], service), None)

    async def sweep(self) -> None:
        """Deletes a record at once if its service was seen to go, and after a day if that was never seen."""
        for key in list(self._seen):
            namespace, service = key
            if service in self._mirror.entries(_SERVICES, namespace):
                self._due.pop(key, None)
            elif self._due.setdefault(key, self._clock() + _UNCLAIMED_SECONDS) <= self._clock():
                document = self._seen[key]
                with suppress(NotFoundError, ConflictError):
                    await self._api.delete(CONFIG_MAP, document)
                if self._seen[key] is document:
                    del self._seen[key]
                    self._due.pop(key, None)
