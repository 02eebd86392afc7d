"""Makes a prepared graph's inputs out of blocks, while serving."""

import itertools
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rankplane.columns import INTS, Array, Scope
from rankplane.contract.errors import InvalidError
from rankplane.engine.models.inputs import Blocks, dense, joined, model_feeds
from rankplane.engine.models.plan import (
    WEIGHTS_FILE,
    ExportedFeed,
    Key,
    LookupFeed,
    MatrixFeed,
    PartName,
    Plan,
    RowsFeed,
    StreamFeed,
)
from rankplane.engine.models.streaming import StreamingTable

Reader = Callable[[Blocks, int], Mapping[str, Array]]
"""Some of a graph's inputs, from the blocks and the number of rows."""


class Readers:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self._plan, self._path = plan, folder / WEIGHTS_FILE
        self._tables = {
            name: np.asarray(np.memmap(self._path, table.dtype, "r", table.offset, table.shape))
            for name, table in plan.tables.items()
        }
        self.streaming = {name: StreamingTable(self._tables[name]) for name in plan.signature.streaming}

    def prefault(self) -> None:
        """The weights that ONNX Runtime maps by itself follow the tables. They are brought as far as the page cache."""
        end = max((self._plan.tables[name].offset + table.nbytes for name, table in self._tables.items()), default=0)
        others = [np.memmap(self._path, np.uint8, "r", end)] if end < self._path.stat().st_size else []
        for weights in (*self._tables.values(), *others):
            weights.ravel().view(np.uint8)[:: mmap.PAGESIZE].sum()

    def of(self, part: PartName) -> list[Reader]:
        readers = []
        lookups: dict[Scope, dict[str, LookupFeed]] = defaultdict(dict)
        for name, feed in self._plan.parts[part].items():
            if isinstance(feed, LookupFeed):
                lookups[feed.scope][name] = feed
            else:
                readers.append(self._reader(name, feed))
        return [*readers, *(_Lookups(scope, feeds, self._tables) for scope, feeds in lookups.items())]

    def _reader(self, name: str, feed: MatrixFeed | ExportedFeed | StreamFeed | RowsFeed) -> Reader:
        layout = self._plan.layout
        match feed:
            case MatrixFeed(scope=scope, part=part):
                return lambda blocks, _: {name: dense(blocks[scope], part)}
            case ExportedFeed(input=exported):
                inputs = [each for each in self._plan.signature.inputs if each.name == exported]
                return lambda blocks, rows: {name: model_feeds(inputs, layout, blocks, rows)[exported]}
            case StreamFeed(keys=slots, broadcast=broadcast):
                table, offsets = self.streaming[feed.table], np.array(feed.offsets)
                return lambda blocks, rows: {name: table.lookup(joined(slots, blocks, rows, broadcast) + offsets)}
            case RowsFeed():
                return lambda _, rows: {name: np.array([rows], np.int64)}


class _Lists(NamedTuple):
    """Fields of one length, and where their further keys are: the second ones, then the third ones, and so on."""

    fields: slice
    rest: slice
    layers: int


class _Read(NamedTuple):
    name: str
    table: Array
    first: slice
    """Where each field's first key is."""
    lists: list[_Lists]


class _Lookups:
    """One block's look-ups in fused tables. numpy's `take` is several times as fast as ONNX Runtime's Gather.

    An id past the end of its own table would silently read the next table, so ids are checked first.
    """

    def __init__(self, scope: Scope, feeds: Mapping[str, LookupFeed], tables: Mapping[str, Array]) -> None:
        self._scope = scope
        self._keys: list[Key] = []
        self._reads = [self._read(name, feed, tables[feed.table]) for name, feed in feeds.items()]
        self._columns = np.array([key.column for key in self._keys])
        self._offsets = np.array([key.offset for key in self._keys])
        self._sizes = np.array([key.size for key in self._keys])
        self._unsigned_sizes = self._sizes.astype(np.uint64)

    def __call__(self, blocks: Blocks, _: int) -> dict[str, Array]:
        ids = dense(blocks[self._scope], INTS).take(self._columns, axis=1, mode="clip")  # the fastest mode
        if 1 in (ids.view(np.uint64) >= self._unsigned_sizes).tobytes():
            ids = self._counted_from_start(ids)
        ids += self._offsets
        rows, found = len(ids), {}
        for name, table, first, lists in self._reads:
            vectors = table.take(ids[:, first], axis=0, mode="clip")
            if lists:
                vectors = vectors.astype(np.float32, copy=False)
            for fields, rest, layers in lists:
                layered = table.take(ids[:, rest].reshape(rows, layers, -1).swapaxes(0, 1), axis=0, mode="clip")
                vectors[:, fields] += np.add.reduce(layered, axis=0, dtype=np.float32)
            found[name] = vectors.reshape(rows, -1)
        return found

    def _read(self, name: str, feed: LookupFeed, table: Array) -> _Read:
        first, lists, start = self._claim(field[0] for field in feed.fields), [], 0
        for length, equally_long in itertools.groupby(feed.fields, len):
            fields = list(equally_long)
            if length > 1:
                rest = self._claim(field[layer] for layer in range(1, length) for field in fields)
                lists.append(_Lists(slice(start, start + len(fields)), rest, length - 1))
            start += len(fields)
        return _Read(name, table, first, lists)

    def _claim(self, keys: Iterable[Key]) -> slice:
        start = len(self._keys)
        self._keys += keys
        return slice(start, len(self._keys))

    def _counted_from_start(self, ids: Array) -> Array:
        """As in ONNX, a negative id counts from its table's end."""
        outside = np.argwhere((ids >= self._sizes) | (ids < -self._sizes))
        if len(outside):
            row, place = outside[0]
            key = self._keys[place]
            raise InvalidError(
                f'the model failed on its inputs: id {ids[row, place]} is outside the table "{key.table}", '
                f"which has {key.size} rows"
            )
        return np.where(ids < 0, ids + self._sizes, ids)
