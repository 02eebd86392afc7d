"""When a record's ConfigMap is deleted. e2e/test_operations.py has the rest, on a real API server."""

import itertools

from rankplane_operator.cluster.kinds import CONFIG_MAP, RESOURCES, SERVICE_LABEL
from rankplane_operator.cluster.mirror import Mirror
from rankplane_operator.cluster.records import Records
from rankplane_operator.cluster.stored import record_data
from tests.support.fleet import running

RECORD, SERVICES = running(1).record, RESOURCES["RankService"]


class Watched:
    def __init__(self):
        self.now, self.deleted, self._versions = 0, [], itertools.count(1)
        self.mirror = Mirror(lambda *change: self.records.notice(*change))
        self.records = Records(self, self.mirror, lambda: self.now)

    def add(self, kind, name, **fields):
        version = str(next(self._versions))
        metadata = {"name": name, "namespace": "ads", "uid": version, "resourceVersion": version}
        document = {"metadata": metadata | {"labels": {SERVICE_LABEL: "shop"}}, **fields}
        self.mirror.put(kind, document)
        return document

    def add_record(self):
        return self.add(CONFIG_MAP, "shop-record", binaryData=record_data(RECORD))

    async def delete(self, _, document):
        self.deleted.append(document["metadata"]["name"])

    async def deleted_after(self, hours):
        await self.records.sweep()
        self.now += hours * 3600
        await self.records.sweep()
        return self.deleted


async def test_a_record_goes_with_its_service_and_is_forgotten():
    watched = Watched()
    service = watched.add(SERVICES, "shop")
    watched.add_record()
    assert await watched.deleted_after(100) == []
    watched.mirror.delete(SERVICES, service)
    assert (await watched.deleted_after(0), watched.records.last_seen("ads", "shop")) == (["shop-record"], None)


async def test_a_restored_record_waits_a_day_for_its_service():
    watched = Watched()
    watched.add_record()
    assert await watched.deleted_after(23) == []
    assert await watched.deleted_after(1) == ["shop-record"]


async def test_one_that_the_garbage_collector_took_is_remembered():
    watched = Watched()
    watched.mirror.delete(CONFIG_MAP, watched.add_record())
    await watched.deleted_after(1)
    assert watched.records.last_seen("ads", "shop") == RECORD
