"""Every wait ends or pages: it has a deadline, a cause in the message and a warning, and a newer spec replaces it."""

import pytest

from tests.support.fleet import WITH_APPROVAL, Fleet, conditions, running

SHORT = {"stepTimeout": "30s"}
STORE_DOWN = "the object store does not answer"


def reason(resource):
    return resource.status.condition("Ready").reason


def warnings(fleet):
    return [event.reason for event in fleet.events if event.type == "Warning"]


def start_candidate(fleet):
    fleet.world.unavailable.add("ctr-v3")
    fleet.release("ctr-v3")


def start_snapshot(fleet):
    fleet.world.unavailable.add("items-2")
    fleet.edit(items={"uri": "items-2", "key": "id"})


def start_rollback(fleet):
    fleet.world.unavailable.add("ctr-v1")
    fleet.command("rollback")


def start_revert(fleet):
    fleet.world.unavailable.add("ctr-v1")
    fleet.release("ctr-v1")


def start_promote(fleet):
    start_candidate(fleet)
    fleet.ticks(1).command("promote")


LOADS = [start_candidate, start_snapshot, start_rollback, start_revert, start_promote]


@pytest.mark.parametrize("start", LOADS)
def test_a_file_that_cannot_be_fetched_pauses_and_a_newer_release_does_not_queue_behind_it(start):
    fleet = running(2, SHORT | {"onNewRelease": "Queue"}).promote("ctr-v2")
    start(fleet)
    assert fleet.ticks(10).status.phase == "Progressing"
    assert (fleet.ticks(20).status.phase, STORE_DOWN in fleet.status.message) == ("Paused", True)
    assert warnings(fleet).count(reason(fleet.service)) == 1
    fleet.release("ctr-v4")
    fleet.until(lambda: fleet.serving() == {"ctr-v4"})


@pytest.mark.parametrize("start", LOADS)
def test_told_to_roll_back_it_ends(start):
    fleet = running(2, SHORT | {"onTimeout": "Rollback"}).promote("ctr-v2")
    start(fleet)
    fleet.ticks(30)
    assert (fleet.record.rollout, fleet.serving()) == (None, {"ctr-v2"})
    assert STORE_DOWN in fleet.status.message
    assert {"RolledBack", "RollbackFailed", "SnapshotRefused"} & set(warnings(fleet))


@pytest.mark.parametrize("start", LOADS)
def test_a_paused_load_goes_on_when_the_file_arrives(start):
    fleet = running(2, SHORT).promote("ctr-v2")
    start(fleet)
    fleet.until("Paused").world.unavailable.clear()
    fleet.until(lambda: not (fleet.record.rollout or fleet.record.snapshot))
    assert fleet.status.history[0].outcome == "Promoted"


def test_a_newer_release_replaces_a_rollback_as_soon_as_that_cannot_fetch():
    fleet = running(2).promote("ctr-v2")
    start_rollback(fleet)
    fleet.ticks(3).release("ctr-v3")
    assert fleet.ticks(1).outcomes()[-1] == ("ctr-v1", "Superseded")


def test_a_newer_release_replaces_a_step_that_timed_out_even_in_a_queue():
    fleet = running(2, SHORT | {"onNewRelease": "Queue"})
    fleet.world.rate = 0
    fleet.release("ctr-v2")
    fleet.until("Paused").release("ctr-v3")
    assert fleet.ticks(1).outcomes() == [("ctr-v2", "Superseded")]


def test_an_approval_that_nobody_gives_warns_once():
    fleet = running(2, WITH_APPROVAL | SHORT)
    fleet.release("ctr-v2")
    assert (warnings(fleet.until("Paused").ticks(40)), reason(fleet.service)) == (
        ["ApprovalOverdue"],
        "AwaitingApproval",
    )


def test_a_first_release_that_cannot_be_fetched_stalls_and_keeps_trying():
    fleet = Fleet(1, rollout=SHORT | {"onTimeout": "Rollback"})
    fleet.world.unavailable.add("ctr-v1")
    assert fleet.ticks(10).status.phase == "Pending"
    assert (reason(fleet.ticks(20).service), conditions(fleet.service)["Stalled"]) == ("LoadStalled", "True")
    assert (STORE_DOWN in fleet.status.message, warnings(fleet).count("LoadStalled")) == (True, 1)
    fleet.world.unavailable.clear()
    fleet.until("Ready")


def test_a_new_service_without_replicas_never_stalls():
    assert Fleet(0).ticks(5, seconds=3600).status.phase == "Pending"


@pytest.mark.parametrize(("on_timeout", "phase"), [("Pause", "Loading"), ("Rollback", "Refused")])
def test_an_experiment_that_cannot_be_fetched_follows_on_timeout(on_timeout, phase):
    fleet = running(2, SHORT | {"onTimeout": on_timeout})
    fleet.add_bundle("lost")
    fleet.world.unavailable.add("lost")
    fleet.plan("trial", 0, 9, nodes=[{"name": "ctr", "model": {"bundle": "lost"}}])
    plan = fleet.ticks(30).plans["trial"]
    assert (plan.status.phase, conditions(plan)["Stalled"], STORE_DOWN in plan.status.message) == (phase, "True", True)
    assert (len(warnings(fleet)), fleet.status.phase) == (1, "Ready")


def reshaped(problem="", **rollout):
    """The spec has a new shape, and the one new pod never answers."""
    fleet = running(1, rollout)
    fleet.edit(memory="500Gi")
    fleet.pods[0].current = False
    new = fleet.add_pod()
    new.start(None, fleet.now)
    new.reachable, new.problem = False, problem
    return fleet


@pytest.mark.parametrize(
    "problem", ["ErrImagePull: no such tag", "Unschedulable: Insufficient memory", "OOMKilled (exit code 137)"]
)
def test_a_new_pod_that_fails_is_named_then_stalls_and_releases_stop_waiting(problem):
    fleet = reshaped(problem, **SHORT)
    fleet.release("ctr-v2")
    assert f"1/2 pods are still to be replaced. Pod shop-2: {problem}." in fleet.ticks(5).status.message
    assert (warnings(fleet), fleet.holders()) == (["PodFailing"], [])
    fleet.until(lambda: fleet.serving() == {"ctr-v2"}).ticks(3)
    assert (reason(fleet.service), conditions(fleet.service)["Stalled"]) == ("PodsStalled", "True")
    assert (warnings(fleet), problem in fleet.status.message) == (["PodFailing", "PodsStalled"], True)


def test_pods_get_ten_minutes_with_a_fault_thirty_without_and_an_edit_starts_the_time_again():
    assert [reshaped("ErrImagePull").ticks(minutes, 60).status.phase for minutes in (10, 11)] == [
        "Progressing",
        "Degraded",
    ]
    fleet = reshaped()
    assert [fleet.ticks(minutes, 60).status.phase for minutes in (30, 1)] == ["Progressing", "Degraded"]
    fleet.edit(memory="5Gi")
    assert fleet.ticks(1).status.phase == "Progressing"


def test_a_pod_that_the_kubelet_turns_away_is_the_cause():
    fleet = running(1)
    fleet.pods[0].current = False
    fleet.more["refused_pod"] = "Node a turned a pod away: SMTAlignmentError: 1 cpu is not a multiple of 2"
    assert "SMTAlignmentError" in fleet.ticks(2).said("PodFailing")[0]
