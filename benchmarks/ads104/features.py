"""The fields of ads104, and its features: 18 of the request, 55 of the item and 31 of both."""

from collections.abc import Iterator
from itertools import product
from typing import Any

Feature = dict[str, Any]

# How many values each id field can take.
ITEM_IDS = {
    "goods": 500_000,
    "mall": 50_000,
    "brand": 10_000,
    "cat1": 30,
    "cat2": 300,
    "cat3": 2000,
    "campaign": 100_000,
    "region": 35,
    "promotion": 8,
    "creative": 12,
}
USER_IDS = {
    "gender": 3,
    "age_band": 8,
    "city": 400,
    "level": 10,
    "device": 200,
    "network": 5,
    "price_band": 10,
    "top_cat": ITEM_IDS["cat3"],
    "top_brand": ITEM_IDS["brand"],
    "last_mall": ITEM_IDS["mall"],
}
REQUEST_IDS = {"hour": 24, "slot": 10, "query_cat": ITEM_IDS["cat3"]}
AMOUNTS = ["price", "discount", "stock", "age_days"]


def _by_window(*names: str) -> dict[str, int]:
    return {f"{name}_{days}d": days for name, days in product(names, (1, 3, 7, 15, 30))}


# Each with the days that it covers. A click rate is two columns, `_clicks` and `_views`.
COUNTERS = _by_window("sales", "carts", "reviews")
CLICK_RATES = _by_window("ad", "goods", "mall", "brand", "cat")

_MOST_BUCKETS = 1 << 16


def all_features() -> list[Feature]:
    return [*_of_request(), *_of_item(), *_of_both()]


def is_input(feature: Feature) -> bool:
    """The others are steps on the way to one."""
    return not feature["name"].startswith("_")


def table_rows(feature: Feature) -> int:
    """Of the embedding table that an input indexes. A list's padding is the last."""
    return 1 + int(feature.get("buckets") or feature.get("max") or len(feature["boundaries"]))


def _of_request() -> Iterator[Feature]:
    yield from _hashed_ids("user", USER_IDS)
    yield _magnitude("user", "orders")
    yield _feature("user_recent", "hash", "user.recent_goods") | _list_of(20)
    yield from _hashed_ids("request", {"query": _MOST_BUCKETS} | REQUEST_IDS)
    yield _feature("query_terms", "hash", "request.terms") | _list_of(4)
    yield _rate_bucket("query_ctr", "request.query_ctr")


def _of_item() -> Iterator[Feature]:
    yield from _hashed_ids("item", ITEM_IDS)
    yield from (_magnitude("item", column) for column in [*AMOUNTS, *COUNTERS])
    yield _feature("item_title", "hash", "item.title_terms") | _list_of(12)
    for name in CLICK_RATES:
        yield _feature(f"_{name}", "rate", f"item.{name}_clicks", f"item.{name}_views") | {"prior": 0.03, "weight": 100}
        yield _rate_bucket(f"ctr_{name}", f"_{name}")


def _of_both() -> Iterator[Feature]:
    fields = ["user.age_band", "user.city", "user.price_band", "request.query", "request.query_cat"]
    for field, column in product(fields, ["goods", "mall", "brand", "cat2", "cat3"]):
        name = f"{field.partition('.')[2]}_x_{column}"
        yield _feature(name, "cross", field, f"item.{column}") | {"buckets": _MOST_BUCKETS}
    for column in ["goods", "mall", "brand", "cat3"]:
        yield _feature(f"terms_x_{column}", "cross", "request.terms", f"item.{column}") | _list_of(4)
    shares: list[Feature] = [
        _feature("_affinity", "lookup", "user.cat_affinity", "item.cat2") | {"default": 0.0},
        _feature("_relevance", "overlap", "request.terms", "item.title_terms"),
    ]
    for share in shares:
        yield share
        yield _feature(share["name"][1:], "bucketize", share["name"]) | {"boundaries": [0.1, 0.3, 0.6, 0.9]}


def _feature(name: str, op: str, *fields: str) -> Feature:
    return {"name": name, "op": op} | ({"inputs": list(fields)} if fields[1:] else {"input": fields[0]})


def _hashed_ids(source: str, counts: dict[str, int]) -> Iterator[Feature]:
    for name, count in counts.items():
        yield _feature(f"{source}_{name}", "hash", f"{source}.{name}") | {"buckets": min(2 * count, _MOST_BUCKETS)}


def _magnitude(source: str, name: str) -> Feature:
    return _feature(f"{source}_{name}", "log_int", f"{source}.{name}") | {"scale": 3, "max": 40}


def _rate_bucket(name: str, field: str) -> Feature:
    return _feature(name, "bucketize", field) | {"boundaries": [round(0.005 * 1.2**step, 5) for step in range(20)]}


def _list_of(length: int) -> Feature:
    return {"buckets": _MOST_BUCKETS, "maxLength": length, "pad": _MOST_BUCKETS}
