"""A derivation's columns for every row of a snapshot, stored row by row so that one gather reads a column."""

import math
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from rankplane.contract.base import Model, digest
from rankplane.storage.cache import Cache, Lease
from rankplane.storage.pages import PageWriter, prefault
from rankplane.stores.column_files import map_file
from rankplane.stores.table import MappedTable
from rankplane.tables.columns import Array, Columns, PrecomputedColumns, Ragged

_KIND = "precomputed-v1"
_SHAPES = "columns.json"
_BATCH_ROWS = 8192
_SAMPLE_ROWS = 256


class _Shape(Model):
    dtype: str
    each: tuple[int, ...]
    """The shape of one row, or of one value of a ragged column."""
    ragged: bool


_SHAPES_BY_NAME = TypeAdapter(dict[str, _Shape])


def precompute(table: MappedTable, derivation: PrecomputedColumns, cache: Cache) -> Path:
    def build(folder: Path) -> None:
        cache.make_room(precomputed_bytes(table, derivation))
        _write(table, derivation, folder)

    return cache.entry(_KIND, _key(table, derivation), build)


def find_precomputed(table: MappedTable, derivation: PrecomputedColumns, cache: Cache) -> Path | None:
    return cache.find(_KIND, _key(table, derivation))


def precomputed_bytes(table: MappedTable, derivation: PrecomputedColumns) -> int:
    """What `precompute` would store, judged by a few rows."""
    rows = table.sample_rows(_SAMPLE_ROWS)
    columns = derivation.compute(table.take(rows, derivation.fields)).values()
    arrays = (array for column in columns for array in (column if isinstance(column, Ragged) else [column]))
    return sum(array.nbytes for array in arrays) * table.rows // len(rows)


class Precomputed:
    def __init__(self, path: Path, rows: int) -> None:
        self._lease = Lease(path)
        self.columns: dict[str, Array | Ragged] = {}
        self.bytes = 0
        for number, (name, shape) in enumerate(_SHAPES_BY_NAME.validate_json((path / _SHAPES).read_bytes()).items()):
            values = self._map(path / f"{number}.values", shape.dtype)
            if shape.ragged:
                offsets = self._map(path / f"{number}.offsets", "int64")
                self.columns[name] = Ragged(offsets, values.reshape(len(values) // math.prod(shape.each), *shape.each))
            else:
                self.columns[name] = values.reshape(rows, *shape.each)

    def _map(self, path: Path, dtype: str) -> Array:
        buffer = map_file(path)
        prefault(buffer)
        self.bytes += buffer.size
        return np.frombuffer(buffer, dtype)


def _key(table: MappedTable, derivation: PrecomputedColumns) -> str:
    return f"{table.fingerprint}-{digest(derivation.fingerprint)}"


def _write(table: MappedTable, derivation: PrecomputedColumns, folder: Path) -> None:
    items = table.select(derivation.fields)
    shapes: dict[str, _Shape] = {}
    ends: dict[str, int] = {}
    writers: dict[str, PageWriter] = {}

    def append(name: str, content: Array) -> None:
        writers.setdefault(name, PageWriter(folder / name)).append(content)

    for start in range(0, table.rows, _BATCH_ROWS):
        columns = derivation.compute(items.slice(start, min(_BATCH_ROWS, table.rows - start)))
        shapes = shapes or _shapes(columns)
        for number, (name, shape) in enumerate(shapes.items()):
            column = columns[name]
            if isinstance(column, Ragged):
                offsets = column.offsets.astype(np.int64) - column.offsets[0] + ends.get(name, 0)
                append(f"{number}.offsets", offsets[1:] if start else offsets)
                ends[name] = int(offsets[-1])
                column = column.values[column.offsets[0] : column.offsets[-1]]
            append(f"{number}.values", column.astype(shape.dtype, casting="safe", copy=False))
    for writer in writers.values():
        writer.close()
    (folder / _SHAPES).write_bytes(_SHAPES_BY_NAME.dump_json(shapes))


def _shapes(columns: Columns) -> dict[str, _Shape]:
    shapes = {}
    for name, column in columns.items():
        values = column.values if isinstance(column, Ragged) else column
        shapes[name] = _Shape(dtype=values.dtype.name, each=values.shape[1:], ragged=isinstance(column, Ragged))
    return shapes
