"""An Arrow column as flat files, written a batch at a time and mapped back as one array.

Arrow's own file format would give one chunk a batch, and gathering rows from chunks copies the whole column.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rankplane.contract.errors import InvalidError
from rankplane.storage.pages import PageWriter
from rankplane.tables.columns import Array
from rankplane.tables.types import Column, all_null, flattened

_BYTES = (pa.large_string(), pa.large_binary())


class ColumnWriter:
    """Takes normalised columns of one type."""

    def __init__(self, stem: Path, kind: pa.DataType) -> None:
        self._stem = stem
        self._kind = kind
        self._children = [ColumnWriter(_part(stem, str(i)), kind.field(i).type) for i in range(kind.num_fields)]
        self._parts = {name: PageWriter(_part(stem, name)) for name in ("valid", "offsets", "values")}
        self._spare_bits = np.zeros(0, bool)
        self._elements = 0
        self.nulls = 0

    def append(self, column: Any) -> None:
        self.nulls += column.null_count
        bits = np.concatenate([self._spare_bits, column.is_valid().to_numpy(zero_copy_only=False)])
        whole = len(bits) & ~7
        self._parts["valid"].append(np.packbits(bits[:whole], bitorder="little"))
        self._spare_bits = bits[whole:]
        if not len(column) or pa.types.is_null(self._kind):
            return
        if pa.types.is_struct(self._kind):
            for writer, child in zip(self._children, column.flatten(), strict=True):
                writer.append(child)
        elif self._children:
            offsets, elements = flattened(column)
            self._write_offsets(offsets)
            self._children[0].append(elements)
        elif self._kind in _BYTES:
            _, offset_buffer, content = column.buffers()
            offsets = np.frombuffer(offset_buffer, np.int64, len(column) + 1, column.offset * 8)
            self._write_offsets(offsets - offsets[0])
            self._parts["values"].append(np.frombuffer(content or b"", np.uint8)[offsets[0] : offsets[-1]])
        else:
            self._parts["values"].append((column.fill_null(0) if column.null_count else column).to_numpy())

    def close(self) -> None:
        self._parts["valid"].append(np.packbits(self._spare_bits, bitorder="little"))
        for part in self._parts.values():
            part.close()
        if not self.nulls:
            _part(self._stem, "valid").unlink()
        for child in self._children:
            child.close()

    def _write_offsets(self, offsets: Array) -> None:
        ends = offsets[bool(self._parts["offsets"].size) :] + self._elements
        self._elements += int(offsets[-1])
        if pa.types.is_map(self._kind):
            if self._elements >= 2**31:
                raise InvalidError("A map column has more than the 2,147,483,647 entries that Arrow allows.")
            ends = ends.astype(np.int32)
        self._parts["offsets"].append(ends)


def map_column(stem: Path, kind: pa.DataType, rows: int) -> Column:
    if not rows or pa.types.is_null(kind):
        return all_null(rows, kind)
    buffers: list[Any] = [map_file(valid) if (valid := _part(stem, "valid")).exists() else None]
    child_rows = rows
    if (offsets := _part(stem, "offsets")).exists():
        buffers.append(map_file(offsets))
        child_rows = int(np.frombuffer(buffers[1], np.int32 if pa.types.is_map(kind) else np.int64)[-1])
    if not kind.num_fields:
        buffers.append(map_file(_part(stem, "values")))
    children: Any = [map_column(_part(stem, str(i)), kind.field(i).type, child_rows) for i in range(kind.num_fields)]
    return pa.Array.from_buffers(kind, rows, buffers, children=children or None)


def map_file(path: Path) -> Any:
    """A read-only buffer that keeps its mapping, and no file descriptor."""
    with pa.memory_map(str(path)) as file:
        return file.read_buffer() or pa.py_buffer(b"")  # Arrow takes an empty mapping for no buffer at all.


def _part(stem: Path, name: str) -> Path:
    return stem.with_name(f"{stem.name}.{name}")
