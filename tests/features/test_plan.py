"""What the plan computes once, what it shares, and behaviour sequences over a real item table."""

import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from rankplane.compiler.features.offline import OfflineFeatures
from rankplane.compiler.features.plan import Source, compile_plan
from rankplane.tables.columns import Scope
from rankplane_cli.tables import opened_catalogue
from tests.features import plain
from tests.features.paths import feature, feature_file, model_input, served
from tests.support.tiny import write_table

ITEMS = pa.record_batch({"price": [1.0, 20.0], "brand": ["a", "b"]})
SOURCES = {
    "request": Source(Scope.REQUEST),
    "candidate": Source(Scope.CANDIDATE),
    "item": Source(Scope.ITEM, ITEMS.schema),
}


def plan_of(*features):
    return compile_plan(feature_file(list(features)), [model_input(each["name"]) for each in features], SOURCES)


def test_a_feature_has_the_scope_of_what_it_reads():
    plan = plan_of(
        feature("hash", "request.city", name="once", buckets=9),
        feature("hash", "item.brand", name="stored", buckets=9),
        feature("cross", "once", "stored", name="crossed", buckets=9),
        feature("log_int", "candidate.bid", name="sent", max=9),
    )
    scopes = {name: slots[0].scope for name, slots in plan.layout.dense.items()}
    assert scopes == {"once": Scope.REQUEST, "stored": Scope.ITEM, "crossed": Scope.CANDIDATE, "sent": Scope.CANDIDATE}
    assert plan.fields == {"candidate": ["bid"], "item": ["brand"], "request": ["city"]}


def test_stored_item_columns_are_shared_exactly_when_their_definitions_agree():
    def fingerprint(name="f", field="item.price", **options):
        return plan_of(feature("log_int", field, name=name, max=9, **options)).item_block.fingerprint

    assert fingerprint() == fingerprint(name="renamed") == fingerprint(scale=1)
    assert len({fingerprint(), fingerprint(scale=2), fingerprint(default=1)}) == 3


def test_a_warm_up_makes_up_few_values_however_many_candidates_it_has():
    plan = plan_of(*(feature("log_int", each, name=each[-3:], max=9) for each in ("item.price", "candidate.bid")))
    values = plan.example_values(50_000, with_items=False)
    assert (list(values), len(values["candidate"]["bid"])) == (["candidate"], 50_000)
    assert 1 < len(set(values["candidate"]["bid"])) < 200
    assert len(plan.example_values(3)["item"]["price"]) == 3


def test_crosses_with_one_item_field_store_it_once():
    crosses = [feature("cross", f"request.x{n}", "item.brand", name=f"f{n}", buckets=n + 1) for n in range(5)]
    assert [column.shape for column in plan_of(*crosses).candidates.operands.compute(ITEMS).values()] == [(2, 1)]


def test_a_long_list_in_a_request_is_not_repeated_for_each_candidate():
    plan = plan_of(feature("cross", "request.terms", "candidate.slot", buckets=9, maxLength=1))
    values = {"request": {"terms": list(range(10_000))}, "candidate": {"slot": np.arange(1000)}}
    # What a first call imports would count too.
    served(plan, {"request": {"terms": [1]}, "candidate": {"slot": np.arange(1)}}, ITEMS, 1)
    tracemalloc.start()
    served(plan, values, ITEMS, 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def test_no_candidates_give_empty_columns():
    plan = plan_of(
        feature("cross", "request.city", "item.brand", buckets=9),
        feature("overlap", "request.terms", "item.brand", name="shared"),
        feature("hash", "candidate.slot", name="slot", buckets=9),
    )
    values = {"request": {"city": 1, "terms": ["a"]}, "candidate": {"slot": []}}
    assert served(plan, values, ITEMS.slice(0, 0), 0)[0] == {"f": [], "shared": [], "slot": []}


def test_a_feature_file_can_be_sent_between_processes():
    file = feature_file([feature("expression", formula="item.price * 2")])
    plan = compile_plan(pickle.loads(pickle.dumps(file)), [model_input("f")], SOURCES)
    assert served(plan, {}, ITEMS, 2)[0] == {"f": [2, 40]}


@pytest.mark.parametrize("keys", [[7, 8], ["seven", "eight"]])
def test_a_sequence_reads_side_features_from_the_item_table(tmp_path, keys):
    brand = feature("hash", "item.brand", name="brand", buckets=1000)
    file = feature_file(
        [
            brand,
            feature("sequence", "request.recent", "brand", name="brands", maxLength=3, pad=-1),
            feature("sequence", "request.recent", "item.price", name="prices", maxLength=3),
        ],
        {"request.recent": {"type": "list<int64>" if keys == [7, 8] else "list<string>", "default": []}},
    )
    unknown = keys[0] * 2
    histories = [[keys[1], unknown, keys[0], keys[0]], [keys[0]], [], None]
    a, b = (plain.compute([brand], {"item.brand": name}) for name in "ab")
    expected = {
        "brands": [[b, -1, a], [a, -1, -1], [-1] * 3, [-1] * 3],
        "prices": [[20, 0, 1], [1, 0, 0], [0] * 3, [0] * 3],
    }
    table = write_table(tmp_path / "items.parquet", "id", id=keys, **ITEMS.to_pydict())
    with opened_catalogue(table["uri"], "id") as catalogue:
        rows = pa.record_batch({"request.recent": histories, "item.brand": ["a"] * 4})
        offline = OfflineFeatures(file, rows.schema, catalogue).compute(rows)
        plan = compile_plan(file, [model_input("brands", width=3), model_input("prices", np.float32, 3)], SOURCES)
        online = [served(plan, {"request": {"recent": each}}, ITEMS, 1, catalogue.items)[0] for each in histories]
    assert offline.select(list(expected)).to_pydict() == expected
    assert {name: [each[name][0] for each in online] for name in expected} == expected
