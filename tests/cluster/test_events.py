"""Which Event objects a service's events go into."""

from rankplane_operator.cluster.events import EventSeries
from tests.support.fleet import running


def described(events):
    """What the API server would hold, by name."""
    series = EventSeries()
    manifests = [series.manifest(event, now) for now, event in enumerate(events)]
    return {each["metadata"]["name"]: each for each in manifests}.values()


def test_ten_rollouts_leave_the_events_of_the_last_and_all_that_are_not_of_rollouts():
    fleet = running(2)
    for attempt in range(2, 11):
        first = len(fleet.events)
        fleet.world.scales[f"ctr-v{attempt}"] = 2 if attempt % 2 else 1
        fleet.release(f"ctr-v{attempt}")
        fleet.until(lambda: fleet.record.attempt == attempt and not fleet.record.rollout).ticks(3)  # noqa: B023
    kept = described(fleet.events)
    assert {event.message for event in fleet.events[first:]} <= {each["message"] for each in kept}
    assert sum(each["count"] for each in kept) == len(fleet.events) > 3 * len(kept)
    (rolled_back,) = (each for each in kept if each["reason"] == "RolledBack")
    assert rolled_back["count"] == 4 and rolled_back["message"].startswith("ctr-v9 ")
    assert rolled_back["firstTimestamp"] < rolled_back["lastTimestamp"]
