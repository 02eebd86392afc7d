import pytest

from tests.support.pod import one_model, traffic
from tests.support.tiny import write_items, write_table
from tests.support.waiting import eventually


def test_a_new_snapshot_swaps_in_under_load(pod, bundles, items, tmp_path):
    before = pod.serve(one_model(bundles, "v1"), items=items)
    dearer = write_items(tmp_path / "dearer.parquet", price=[50.0] * 100)
    with traffic(lambda _: round(pod.rank(item_ids=[10]).scores[0], 4)) as scores:
        after = pod.settle(items=dearer)
        eventually(lambda: scores[-1] == 0.05, "the new prices")
    assert set(scores) == {0.01, 0.05}
    assert after.boot == before.boot and after.snapshot.id != before.snapshot.id and after.next_snapshot is None


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"item_id": range(10), "price": [1.0] * 10}, "it has 10 rows, and the serving snapshot has 100"),
        ({"item_id": range(100), "price": [1.0, None] * 50}, "item.price is null in 50%"),
        ({"item_id": range(100), "prices": [1.0] * 100}, "item.price, which the snapshot lacks"),
        ({"item_id": [1] * 100, "price": [1.0] * 100}, "duplicates"),
    ],
)
def test_a_snapshot_that_fails_its_checks_is_refused_and_the_old_one_stays(
    pod, bundles, items, tmp_path, columns, cause
):
    serving = pod.serve(one_model(bundles, "v1"), items=items).snapshot
    report = pod.settle(items=write_table(tmp_path / "bad.parquet", "item_id", **columns))
    assert report.next_snapshot.state == "Failed" and cause in report.next_snapshot.error
    assert report.ready and report.snapshot.id == serving.id
    assert pod.rank(item_ids=[10]).scores == pytest.approx([0.01])


def test_a_snapshot_waits_for_its_streams_secret_and_says_so(pod, bundles, items):
    pod.serve(one_model(bundles, "v1"), items=items)
    kafka = {"brokers": ["127.0.0.1:1"], "topic": "items", "secretRef": {"name": "absent"}}
    report = pod.settle(items=items | {"deltas": {"kafka": kafka}})
    assert report.ready and report.next_snapshot.state == "Retrying"
    assert 'Secret "absent" does not exist' in report.next_snapshot.error
