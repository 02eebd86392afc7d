"""Pins and urgency go only to pods that know them, since an older pod refuses a field that it does not."""

from rankplane.contract.pins import Pin
from rankplane.contract.report import TableLoad
from tests.support.fleet import running

PIN = Pin(content="first", rows=1000)


def upgrade(fleet, *pods):
    for pod in pods:
        pod.extras |= {"knows_pins": True, "tables": [TableLoad(source=fleet.record.items.source, loaded=PIN)]}
    fleet.tick()


def test_an_older_pod_meets_no_pins_in_its_assignment_or_the_boot_file():
    fleet = running(pods=2)
    old, new = fleet.pods
    upgrade(fleet, new)
    assert list(new.assignment.pins.values()) == [PIN]
    assert "pins" not in old.assignment.wire() | fleet.decision.boot.wire()
    upgrade(fleet, old)
    assert old.assignment.pins == fleet.decision.boot.pins == new.assignment.pins


def test_only_a_way_back_is_urgent_and_only_for_a_pod_that_knows_the_word():
    fleet = running(pods=2)
    old, new = fleet.pods
    upgrade(fleet, new)
    fleet.release("ctr-v2")
    fleet.until(lambda: len(fleet.holders()) == 2)
    assert not new.assignment.candidate.urgent
    fleet.until(lambda: fleet.status.phase == "Ready" and fleet.serving() == {"ctr-v2"})
    fleet.command("rollback")
    fleet.until(lambda: len(fleet.holders()) == 2)
    assert new.assignment.candidate.urgent and "urgent" not in old.assignment.candidate.wire()
