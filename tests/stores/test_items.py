import gc
import sys
import threading
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankplane.contract.sources import Table
from rankplane.stores import overlay
from rankplane.stores.items import ItemChange, ItemTable
from rankplane.stores.precomputed import precompute, precomputed_bytes
from rankplane.stores.table import MappedTable, prepare_table
from rankplane.tables.columns import Ragged

ROWS = 10_000


class Doubled:
    fields = ("price", "tags")

    def __init__(self, fingerprint="doubled"):
        self.fingerprint = fingerprint
        self.rows_computed = 0

    def compute(self, items):
        self.rows_computed += items.num_rows
        prices = np.array([price or 0 for price in items["price"].to_pylist()], np.float32)
        if (prices < 0).any():
            raise ValueError("a negative price")
        tags = [row or [] for row in items["tags"].to_pylist()]
        values = np.array([tag for row in tags for tag in row], np.int64)
        return {"floats": np.stack([prices, prices * 2], 1), "tags": Ragged(np.cumsum([0, *map(len, tags)]), values)}


def snapshot_item(i):
    return {"id": i, "price": float(i), "tags": [i] * (i % 3)}


@pytest.fixture
def table(tmp_path, cache):
    pq.write_table(pa.Table.from_pylist([snapshot_item(i) for i in range(ROWS)]), tmp_path / "items.parquet")
    table = MappedTable(prepare_table(Table(uri=str(tmp_path / "items.parquet"), key="id"), cache))
    precompute(table, Doubled(), cache)
    return table


def plain(columns):
    return columns["floats"].tolist(), columns["tags"].offsets.tolist(), columns["tags"].values.tolist()


def test_stored_columns_equal_those_computed_on_the_fly(table, cache):
    items, derivation = ItemTable(table, cache), Doubled()
    stored, unstored = items.attach(derivation), items.attach(Doubled("other"))
    assert (stored.stored, unstored.stored) == (True, False)
    for keys in ([9999, 8191, 8192, 0, 5, 5], []):
        rows = items.find(keys)
        assert plain(stored.take(rows)) == plain(unstored.take(rows)) == plain(items.derived(derivation, rows))
    assert derivation.rows_computed == 0
    assert precomputed_bytes(table, derivation) == pytest.approx(stored.bytes, rel=0.4)


def test_a_reader_of_one_field_sees_updates(table, cache):
    items = ItemTable(table, cache)
    read = items.reader("price")
    assert read(items.find([7, 1])) == [7, 1]
    items.apply([ItemChange(1, {"price": 5.0})])
    assert read(items.find([7, 1])) == [7, 5]


def test_releases_share_a_derivation_and_the_last_one_frees_it(table, cache):
    items = ItemTable(table, cache)
    first, second = items.attach(Doubled()), items.attach(Doubled())
    items.apply([ItemChange(1, {"price": 5.0})])
    assert first is second
    cache.limit_bytes = 1  # so that nothing is spared for a rollback
    assert not cache.prune(keep=0, grace_seconds=0)
    alive = weakref.ref(first)
    del first, second
    assert alive() is None
    assert len(cache.prune(keep=0, grace_seconds=0)) == 1


KEYS = [0, 1, 2, 4, ROWS - 1, ROWS + 1, -5]
FIELDS = {"price": st.none() | st.integers(0, 99).map(float), "tags": st.none() | st.lists(st.integers(0, 9))}
CHANGES = st.builds(ItemChange, st.sampled_from(KEYS), st.none() | st.fixed_dictionaries({}, optional=FIELDS))


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck), database=None)
@given(st.lists(st.lists(CHANGES, min_size=1), min_size=1))
def test_the_overlay_behaves_like_a_dict(table, cache, batches):
    precompute(table, Doubled("late"), cache)
    items = ItemTable(table, cache)
    attached = [items.attach(Doubled()), items.attach(Doubled("unstored"))]
    expected, held = {key: snapshot_item(key) for key in KEYS if 0 <= key < ROWS}, set()
    for batch in batches:
        assert items.can_apply(len(batch))
        items.apply(batch)
        for key, fields in batch:
            if fields is None:
                expected.pop(key, None)
                held.discard(key)
            else:
                expected.setdefault(key, {"id": key, "price": None, "tags": None}).update(fields)
                held.add(key)
    rows = items.find(np.array(KEYS))
    assert (rows >= 0).tolist() == [key in expected for key in KEYS]
    assert items.overlay_rows == len(held)
    changed = {key for batch in batches for key, _ in batch}
    assert items.is_deleted(KEYS).tolist() == [key in changed and key not in expected for key in KEYS]
    batch = items.take(rows[rows >= 0], ["id", "price", "tags"])
    assert batch.to_pylist() == [expected[key] for key in KEYS if key in expected]
    for derived in [*attached, items.attach(Doubled("late"))]:
        assert plain(derived.take(rows[rows >= 0])) == plain(Doubled().compute(batch))


def test_a_request_keeps_the_version_it_found_and_slots_are_reused_after_it(table, cache, monkeypatch):
    monkeypatch.setattr(overlay, "SPARE_SLOTS", 3)
    items = ItemTable(table, cache)
    derived = items.attach(Doubled())
    for _ in range(20):
        assert items.can_apply(1)
        items.apply([ItemChange(1, {"price": 100.0})])
        epoch, rows = items.epoch, items.find([1])
        while items.can_apply(1):
            items.apply([ItemChange(1, {"price": 7.0})])
        assert derived.take(rows)["floats"].tolist() == [[100, 200]]
        assert items.take(rows, ["price"]).to_pylist() == [{"price": 100}]
        assert derived.take(items.find([1]))["floats"].tolist() == [[7, 14]]
        del epoch
    assert (items.overlay_rows, items.withheld) == (1, 0)


def test_changed_items_give_the_garbage_collector_nothing_to_walk(table, cache):
    def references():
        gc.collect()
        return len(gc.get_referents(*gc.get_objects()))

    items, keys = ItemTable(table, cache), range(ROWS, ROWS + 10_000)
    items.apply([ItemChange(1, {"price": 1.0})])
    before = references()
    items.apply([ItemChange(key, {"price": float(key)}) for key in keys])
    added_keys = 2 * len(keys) * gc.is_tracked({})  # Python 3.14 walks even a dict of plain values.
    assert references() - before < added_keys + len(keys) / 2
    assert items.take(items.find(list(keys)), ["price"])["price"].to_pylist() == list(keys)


def test_without_memory_a_changed_item_is_left_out_and_never_served_as_it_was(table, cache):
    items = ItemTable(table, cache, lambda: 20_000)
    derived, keys = items.attach(Doubled()), np.arange(1000)
    for start in range(0, 1000, 10):
        items.apply([ItemChange(key, {"price": 0.5}) for key in range(start, start + 10)])
    held = items.overlay_rows
    assert 50 < held < 500 and items.withheld == 1000 - held
    items.apply(
        [
            ItemChange(0, {"price": 2.0}),
            ItemChange(1, None),
            ItemChange(999, {"tags": []}),
            ItemChange(-1, {"price": 1.0}),
        ]
    )
    assert items.is_deleted(keys).tolist() == [key == 1 or key >= held for key in keys]
    rows = items.find(keys)
    assert derived.take(rows[rows >= 0])["floats"][:, 0].tolist() == [2] + [0.5] * (held - 2)
    for key in range(2, held):
        items.apply([ItemChange(key, {"tags": [1] * 1000})])
    assert items.overlay_rows < 5


def test_an_update_to_other_fields_computes_nothing_again(table, cache):
    items, derivation = ItemTable(table, cache), Doubled()
    derived = items.attach(derivation)
    items.apply([ItemChange(2, {"price": 5.0})])
    items.apply([ItemChange(2, {}), ItemChange(4, {})])
    assert plain(derived.take(items.find([2, 4]))) == ([[5, 10], [4, 8]], [0, 2, 3], [2, 2, 4])
    assert derivation.rows_computed == 1


def test_a_failing_derivation_changes_nothing(table, cache):
    items = ItemTable(table, cache)
    derived = items.attach(Doubled())
    with pytest.raises(ValueError, match="negative"):
        items.apply([ItemChange(1, None), ItemChange(2, {"price": -1.0})])
    assert derived.take(items.find([1, 2]))["floats"].tolist() == [[1, 2], [2, 4]]


def test_readers_never_see_a_torn_row(table, cache):
    items = ItemTable(table, cache)
    derived = items.attach(Doubled())

    def update():
        for price in range(300):
            items.apply([ItemChange(key, {"price": float(price), "tags": [price]}) for key in (1, 4, 7)])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    writer = threading.Thread(target=update)
    writer.start()
    try:
        while writer.is_alive():
            _epoch, rows = items.epoch, items.find([1, 4, 7])
            floats, _, tags = plain(derived.take(rows))
            assert [price for price, _ in floats] == tags == items.take(rows, ["price"])["price"].to_pylist()
    finally:
        writer.join()
        sys.setswitchinterval(interval)
    assert plain(derived.take(items.find([7])))[2] == [299]


def test_an_update_while_a_derivation_is_being_attached_keeps_its_columns(table, cache, monkeypatch):
    items = ItemTable(table, cache)
    items.apply([ItemChange(key, {"price": key + 0.5}) for key in range(3000)])
    pending = [[ItemChange(2999, {})]]
    monkeypatch.setattr("rankplane.stores.items.time.sleep", lambda _: pending and items.apply(pending.pop()))
    derived = items.attach(Doubled())
    assert not pending
    assert derived.take(items.find([2999]))["floats"].tolist() == [[2999.5, 5999]]
