"""A first release has no baseline: it is stable once a pod has warmed it, and until then any edit replaces it."""

from tests.support.fleet import Fleet, conditions, scenes


def test_it_becomes_stable_once_one_pod_has_warmed_it():
    fleet = Fleet(3)
    for pod in fleet.pods[1:]:
        pod.slowness = 100
    fleet.until(lambda: fleet.record.stable).ticks(2)
    assert (fleet.status.phase, fleet.status.stable.pods, conditions(fleet.service)["Serving"]) == (
        "Progressing",
        1,
        "True",
    )
    fleet.until("Ready")
    assert fleet.status.stable.pods == fleet.status.ready_replicas == 3


def test_a_service_needs_no_item_table_and_can_gain_one():
    fleet = Fleet(items=None).until("Ready")
    assert (fleet.serving(), fleet.status.snapshot) == ({"ctr-v1"}, None)
    fleet.edit(items={"uri": "items-1", "key": "id"})
    assert fleet.ticks(1).until("Ready").status.snapshot.uri == "items-1"


def test_the_service_may_be_applied_before_its_bundle():
    fleet = Fleet(scenes=scenes("ctr-v2")).ticks(3)
    assert (fleet.status.phase, conditions(fleet.service)["Reconciling"]) == ("Pending", "True")
    assert 'ModelBundle "ctr-v2", which does not exist' in fleet.status.message
    fleet.add_bundle("ctr-v2")
    assert fleet.until("Ready").serving() == {"ctr-v2"}


def test_an_edit_replaces_it_even_under_queue():
    fleet = Fleet(rollout={"onNewRelease": "Queue"})
    fleet.world.unavailable.add("ctr-v1")
    fleet.ticks(5)
    assert fleet.status.phase == "Pending"
    assert "the object store does not answer" in fleet.status.message
    fleet.release("ctr-v2")
    assert fleet.until("Ready").serving() == {"ctr-v2"}


def test_one_that_fails_is_tried_again_after_any_edit():
    fleet = Fleet()
    fleet.world.errors["ctr-v1"] = "it needs more memory"
    fleet.until("Degraded")
    assert "it needs more memory" in fleet.status.message
    fleet.world.errors.clear()
    assert fleet.ticks(5).status.phase == "Degraded"
    fleet.edit(memory="8Gi")
    fleet.until("Ready")


def test_one_that_crashes_its_pods_does_so_once():
    fleet = Fleet()
    fleet.world.crashing.add("ctr-v1")
    fleet.until("Degraded").ticks(10)
    assert [pod.restarts for pod in fleet.pods] == [1] * 4


def test_a_first_snapshot_that_is_broken_is_named_and_can_be_replaced():
    fleet = Fleet()
    fleet.world.errors["items-1"] = "items-1 is not Parquet"
    assert "items-1 is not Parquet" in fleet.until("Degraded").status.message
    fleet.edit(items={"uri": "items-2", "key": "id"})
    assert fleet.until("Ready").status.snapshot.uri == "items-2"


def test_a_pod_that_cannot_start_is_named():
    fleet = Fleet(1)
    fleet.pods[0].reachable, fleet.pods[0].problem = False, "Unschedulable: Insufficient cpu"
    assert "pod shop-1: Unschedulable: Insufficient cpu" in fleet.ticks(3).status.message
    assert len(fleet.said("NoPods")) == 1
