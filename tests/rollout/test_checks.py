"""What holds a release back before any pod is given it."""

from datetime import datetime

import pytest

from tests.support.fleet import QUICK, Fleet, conditions, running, scenes

GIB = 1 << 30


def assert_held(fleet, phase, words):
    fleet.ticks(3)
    assert (fleet.status.phase, fleet.holders(), fleet.serving()) == (phase, [], {fleet.status.stable.name})
    assert words in fleet.status.message


def running_on(rollout=None, memory="4Gi", **facts):
    fleet = Fleet(2, rollout=QUICK | (rollout or {}), memory=memory)
    fleet.add_bundle("ctr-v1", **facts)
    return fleet.until("Ready")


def test_a_feature_version_that_upstream_lacks_waits_until_it_is_listed():
    fleet = running(featureVersions=["old"])
    fleet.release("ctr-v2", featureVersion="new")
    assert_held(fleet, "Degraded", 'ctr-v2 needs feature version "new", and featureVersions lists old')
    assert len(fleet.said("ReleaseRefused")) == 1
    fleet.edit(featureVersions=["old", "new"])
    assert fleet.until("Ready").decision.boot.feature_versions == ["old", "new"]


def test_a_later_processor_version_is_refused_even_to_promote():
    fleet = running()
    fleet.release("ctr-v2", processorVersion=99)
    fleet.ticks(1).command("promote")
    assert_held(fleet, "Degraded", "needs processor version 99")
    assert fleet.said("CommandIgnored")


def test_old_and_new_must_fit_in_memory_together():
    fleet = running_on(memoryBytes=2 * GIB)
    fleet.release("ctr-v2", memoryBytes=3 * GIB)
    assert_held(fleet, "Degraded", "ctr-v1, ctr-v2 would take 5.00Gi of memory at once, and a pod has 4Gi")
    fleet.edit(memory="5Gi")
    fleet.until("Ready")


def test_a_bundle_that_both_releases_use_counts_once():
    fleet = running_on(memoryBytes=3 * GIB)
    fleet.edit(scenes=scenes(calibration={"coefficient": 1.1}))
    assert fleet.ticks(1).holders()


FLOOR = {"offlineMetrics": [{"name": "auc", "maxDrop": 0.01}, {"name": "logloss", "maxRise": 0.1}]}
BASELINE = {"auc": 0.78, "logloss": 0.4}


@pytest.mark.parametrize(
    ("metrics", "words"),
    [({"auc": 0.76}, "auc 0.76 against ctr-v1's 0.78"), ({"logloss": 0.6}, "allows a rise of 0.1")],
)
def test_offline_metrics_below_the_floor_are_refused_unless_promoted(metrics, words):
    fleet = running_on(FLOOR, offlineMetrics=BASELINE)
    fleet.release("ctr-v2", offlineMetrics=BASELINE | metrics)
    assert_held(fleet, "Degraded", words)
    fleet.command("promote")
    assert fleet.until("Ready").serving() == {"ctr-v2"}


def test_offline_metrics_exactly_on_the_floor_pass():
    running_on(FLOOR, offlineMetrics=BASELINE).promote("ctr-v2", offlineMetrics={"auc": 0.77, "logloss": 0.5})


@pytest.mark.parametrize("steps", [{"steps": [{"canary": 10}]}, {"steps": [], "rollbackWindow": "0s"}])
@pytest.mark.parametrize(("manifest", "words"), [({"auc": 0.5}, "has auc 0.5"), ({}, "has no offline metric auc")])
def test_the_floor_is_checked_against_the_manifest_before_any_user_is_answered(steps, manifest, words):
    fleet = running_on(FLOOR | steps, offlineMetrics={"auc": 0.78})
    fleet.world.facts["ctr-v2"] = {"offline_metrics": manifest}
    fleet.release("ctr-v2")
    assert words in fleet.until("RolledBack", limit=10).status.message
    assert "No user saw it." in fleet.said("RolledBack")[0]


@pytest.mark.parametrize(
    ("hours", "time", "starts"),
    [
        ({"from": 9, "to": 17}, "2026-01-06T08:59Z", False),
        ({"from": 9, "to": 17}, "2026-01-06T09:00Z", True),
        ({"from": 9, "to": 17}, "2026-01-06T17:00Z", False),
        ({"from": 9, "to": 17, "timeZone": "Europe/Berlin"}, "2026-01-06T07:30Z", False),
        ({"from": 9, "to": 17, "timeZone": "Europe/Berlin"}, "2026-07-07T07:30Z", True),
        ({"days": ["Mon", "Fri"]}, "2026-01-09T23:59Z", True),
        ({"days": ["Mon", "Fri"]}, "2026-01-10T00:00Z", False),
        ({"from": 22, "to": 4, "days": ["Sun"]}, "2026-01-12T03:00Z", True),
        ({"from": 22, "to": 4, "days": ["Sun"]}, "2026-01-11T03:00Z", False),
    ],
)
def test_a_rollout_starts_only_within_the_hours(hours, time, starts):
    fleet = running(1, {"hours": hours})
    fleet.now = datetime.fromisoformat(time).timestamp()
    fleet.release("ctr-v2")
    fleet.tick(0)
    assert (bool(fleet.holders()), fleet.status.phase) == (starts, "Progressing" if starts else "Paused")


def test_a_release_outside_the_hours_starts_by_itself_and_a_revert_is_never_held():
    fleet = running(rollout={"hours": {"from": 13, "to": 14}})
    fleet.release("ctr-v2")
    assert_held(fleet, "Paused", "waits for the release hours, 13:00 to 14:00 UTC")
    assert conditions(fleet.service)["Reconciling"] == "True"
    fleet.now += 3600
    fleet.until("Ready").now += 3600
    fleet.edit(scenes=scenes("ctr-v1"))
    assert fleet.until("Ready").serving() == {"ctr-v1"}


def test_the_daily_cap_holds_a_release_until_an_earlier_start_is_a_day_old():
    fleet = running(1, {"maxPerDay": 2})
    first = fleet.now + 2
    fleet.promote("ctr-v2").promote("ctr-v3").release("ctr-v4")
    assert_held(fleet, "Paused", "ctr-v4 waits until 2026-01-06T12:00")
    fleet.now = first + 24 * 3600 - 3
    assert not fleet.ticks(1).holders()
    assert fleet.ticks(1).holders()


def test_promote_is_not_offered_for_a_release_that_waits_while_it_would_act_on_another():
    fleet = running(rollout={"maxPerDay": 1})
    fleet.release("ctr-v2")
    fleet.reach(1).release("ctr-v3")
    assert "ctr-v3 waits until" in fleet.ticks(1).status.message
    assert "promote" not in fleet.status.message


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"scenes": scenes() * 2}, '"feed" appears twice among scenes'),
        ({"scenes": [scenes()[0] | {"score": "crt.score"}]}, "Did you mean ctr?"),
        ({"scenes": scenes(tower="gpu")}, "not among the towers"),
        ({"scenes": scenes("ctr-v11")}, "Did you mean ctr-v1?"),
        ({"groups": [{"name": "heavy", "scenes": ["fead"]}]}, "Did you mean feed?"),
        ({"rollout": {"lease": "1s"}}, "Make it at least 3s"),
        ({"rollout": {"hours": {"timeZone": "Europe"}}}, '"Europe" is not a time zone'),
    ],
)
def test_a_mistake_in_the_spec_is_named_while_the_stable_release_serves(edit, words):
    fleet = running()
    boot = fleet.decision.boot
    fleet.edit(**edit)
    assert_held(fleet, "Degraded", words)
    assert (fleet.decision.boot.model_copy(update={"epoch": boot.epoch}), len(fleet.events)) == (boot, 1)
