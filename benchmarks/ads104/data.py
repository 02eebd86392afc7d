"""Random items, users and requests."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from benchmarks.ads104.features import AMOUNTS, CLICK_RATES, COUNTERS, ITEM_IDS, REQUEST_IDS, USER_IDS
from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.contract.values import wire_value

CANDIDATES = 200
_USERS, _WORDS = 20_000, 20_000
_CLICK_RATE_BETA = (2, 50)


class Sampler:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._words = pa.array([f"w{number}" for number in range(_WORDS)])

    def items(self, count: int) -> pa.Table:
        random = self._random
        columns: dict[str, Any] = {"item_id": random.choice(2**40, count, replace=False)}
        for name, values in ITEM_IDS.items():
            columns[name] = self._popular(values, count)
        for name in AMOUNTS:
            columns[name] = self._long_tailed(3, count).astype(np.float32)
        for name, days in COUNTERS.items():
            columns[name] = (days * self._long_tailed(1, count)).astype(np.int32)
        for name, days in CLICK_RATES.items():
            views = columns[f"{name}_views"] = (days * self._long_tailed(5, count)).astype(np.int32)
            columns[f"{name}_clicks"] = (random.beta(*_CLICK_RATE_BETA, count) * views).astype(np.int32)
        columns["title_terms"] = self._lists(4, 14, count, self._some_words)
        return pa.table(columns)

    def users(self) -> pa.Table:
        columns: dict[str, Any] = {"user_id": [f"u{number}" for number in range(_USERS)]}
        for name, values in USER_IDS.items():
            columns[name] = self._popular(values, _USERS)
        columns["orders"] = self._random.geometric(0.05, _USERS)
        columns["recent_goods"] = self._lists(0, 24, _USERS, partial(self._popular, ITEM_IDS["goods"]))
        liked = (sorted(set(self._popular(ITEM_IDS["cat2"], 12))) for _ in range(_USERS))
        affinities = [{str(category): self._random.random() for category in each} for each in liked]
        columns["cat_affinity"] = pa.array(affinities, pa.map_(pa.string(), pa.float32()))
        return pa.table(columns)

    def requests(self, items: pa.Table, count: int) -> list[RankRequest]:
        # Shuffled, or the popular items would be neighbours in the table.
        most_popular_first = self._random.permutation(items["item_id"].to_numpy())
        return [self._request(f"r{number}", most_popular_first) for number in range(count)]

    def _request(self, request_id: str, item_ids: NDArray[np.int64]) -> RankRequest:
        distinct = dict.fromkeys(item_ids[self._popular(len(item_ids), 2 * CANDIDATES)].tolist())
        terms = self._some_words(int(self._random.integers(1, 5))).to_pylist()
        context = {
            "query": " ".join(terms),
            "terms": terms,
            "query_ctr": self._random.beta(*_CLICK_RATE_BETA),
            **{name: int(self._random.integers(values)) for name, values in REQUEST_IDS.items()},
        }
        return RankRequest(
            request_id=request_id,
            user_id=f"u{self._random.integers(_USERS)}",
            item_ids=list(distinct)[:CANDIDATES],
            context={name: wire_value(value) for name, value in context.items()},
        )

    def _popular(self, values: int, count: int) -> NDArray[np.int64]:
        """Below `values`, with half of them in the lowest eighth."""
        return (self._random.random(count) ** 3 * values).astype(np.int64)

    def _long_tailed(self, log_median: float, count: int) -> NDArray[np.float64]:
        return self._random.lognormal(log_median, 1.5, count)

    def _some_words(self, count: int) -> Any:
        return self._words.take(self._popular(_WORDS, count))

    def _lists(self, shortest: int, longest: int, count: int, draw: Callable[[int], Any]) -> Any:
        lengths = self._random.integers(shortest, longest, count, endpoint=True)
        offsets: Any = np.cumulative_sum(lengths, dtype=np.int32, include_initial=True)
        return pa.ListArray.from_arrays(offsets, draw(offsets[-1]))
