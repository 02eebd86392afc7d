"""Pod shape, then snapshot, then release."""

from rankplane_operator.rollout.state.assignments import secrets_in_use
from tests.support.fleet import conditions, running, scenes

ITEMS = {"uri": "items-2", "key": "id"}


def snapshots(fleet):
    return [pod.snapshot.uri for pod in fleet.pods]


def reshape(fleet):
    for pod in fleet.pods:
        pod.current = False


def test_one_edit_of_all_three_is_carried_out_in_order():
    fleet = running(2)
    reshape(fleet)
    fleet.edit(items=ITEMS)
    fleet.release("ctr-v2")
    fleet.ticks(5)
    assert (snapshots(fleet), fleet.holders()) == (["items-1"] * 2, [])
    assert "waits for the pods to be replaced" in fleet.status.message
    fleet.pods.clear()
    fleet.add_pod()
    fleet.add_pod()
    fleet.until(fleet.holders)
    assert snapshots(fleet) == ["items-2"] * 2
    assert fleet.until("Ready").serving() == {"ctr-v2"}


def test_a_running_rollout_takes_no_new_step_while_pods_are_replaced():
    fleet = running()
    fleet.release("ctr-v2")
    fleet.reach(2).pods[0].current = False
    assert fleet.ticks(20).shares() == [(0, 10)] * 4
    assert "waiting for the pods to be replaced" in fleet.status.message


def test_a_secret_stays_mounted_until_no_live_release_reads_its_store():
    store = {"name": "users", "redis": {"url": "redis://users:6379", "secretRef": {"name": "password"}}}
    (scene,) = scenes()
    scene["nodes"].append({"name": "user", "fetch": {"store": "users", "key": "{request.user_id}"}})
    fleet = running(1, stores=[store], scenes=[scene])
    assert secrets_in_use(fleet.service.spec, None) == {"password"}
    fleet.edit(stores=[], scenes=scenes())
    assert secrets_in_use(fleet.service.spec, fleet.reach(3).record) == {"password"}
    assert secrets_in_use(fleet.service.spec, fleet.until("Ready").record) == set()


def test_a_rollback_does_not_wait_its_turn():
    fleet = running().promote("ctr-v2")
    reshape(fleet)
    fleet.command("rollback")
    assert fleet.ticks(6).serving() == {"ctr-v1"}


def test_a_snapshot_is_swapped_on_one_pod_and_then_in_batches():
    fleet = running(5, {"batch": 2})
    fleet.edit(items=ITEMS)
    assert [snapshots(fleet.ticks(1)).count("items-2") for _ in range(4)] == [0, 1, 3, 5]
    assert (fleet.status.phase, fleet.status.snapshot.uri, fleet.decision.boot.items.uri) == ("Ready", *["items-2"] * 2)
    assert fleet.reasons() == ["SnapshotStarted", "SnapshotSwapped"]


def test_a_snapshot_that_one_pod_refuses_leaves_all_on_the_old_one_until_a_retry():
    fleet = running()
    fleet.edit(items=ITEMS)
    fleet.ticks(2).world.errors["items-2"] = "it has 90% fewer rows"
    fleet.until("Degraded").ticks(3)
    assert (snapshots(fleet), conditions(fleet.service)["Stalled"]) == (["items-1"] * 4, "True")
    assert "Snapshot items-2 was refused: it has 90% fewer rows. The old one still serves." in fleet.status.message
    fleet.world.errors.clear()
    fleet.command("retry")
    assert snapshots(fleet.until("Ready")) == ["items-2"] * 4


def test_a_snapshot_that_crashes_a_pod_is_refused():
    fleet = running()
    fleet.world.crashing.add("items-2")
    fleet.edit(items=ITEMS)
    assert "pod shop-1 crashed with it" in fleet.until("Degraded").ticks(10).status.message
    assert sum(pod.restarts for pod in fleet.pods) == 1


def test_a_snapshot_refused_for_the_old_release_is_tried_again_after_the_new_one():
    fleet = running()
    fleet.world.errors["items-2"] = "ctr-v1 reads item.price, which the snapshot lacks"
    fleet.edit(items=ITEMS)
    fleet.release("ctr-v2")
    fleet.reach(3).world.errors.clear()
    assert (snapshots(fleet.until("Ready")), fleet.serving()) == (["items-2"] * 4, {"ctr-v2"})


def test_the_service_is_not_ready_while_a_pod_has_a_snapshot_that_was_called_off():
    fleet = running()
    fleet.edit(items=ITEMS)
    fleet.ticks(2).edit(items={"uri": "items-1", "key": "id"})
    assert "Pod shop-1 has not taken the snapshot yet" in fleet.ticks(1).status.message
    assert snapshots(fleet.until("Ready")) == ["items-1"] * 4


def test_new_pods_that_cannot_load_the_old_snapshot_do_not_block_its_replacement():
    fleet = running(2)
    reshape(fleet)
    fleet.world.errors["items-1"] = "items-1 does not exist"
    pod = fleet.add_pod()
    fleet.edit(items=ITEMS)
    fleet.until(lambda: pod.was_ready, limit=20)
    assert snapshots(fleet) == ["items-2"] * 3


def test_the_signature_of_a_snapshot_reaches_neither_status_nor_events():
    fleet = running()
    fleet.edit(items={"uri": "https://data/items.parquet?signature=hunter2", "key": "id"})
    fleet.until(lambda: "hunter2" in fleet.status.model_dump_json() or fleet.status.phase == "Ready")
    assert "hunter2" not in fleet.status.model_dump_json() + "".join(event.message for event in fleet.events)
