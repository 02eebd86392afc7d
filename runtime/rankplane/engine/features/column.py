"""Many rows of one field, and the ways in and out of Arrow."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from rankplane.engine.features.kinds import TAGS, Kind
from rankplane.tables.columns import Array
from rankplane.tables.types import flattened, normalised

# These need none of Arrow's kernels, whose fixed cost would be most of the work on a small batch of item updates.
_PLAIN_NUMBERS: dict[pa.DataType, tuple[Any, Any, float]] = {
    pa.int64(): (np.int64, np.int64, 0),
    pa.int32(): (np.int32, np.int64, 0),
    pa.float64(): (np.float64, np.float64, np.nan),
    pa.float32(): (np.float32, np.float64, np.nan),
}
"""As it is stored, as it is read, and in place of a null."""


class Column(NamedTuple):
    values: Any
    """Flat. A numpy array, or for text an Arrow array without nulls."""
    offsets: Array | None = None
    """For lists: row i is values[offsets[i]:offsets[i + 1]], and offsets[0] is 0."""
    nulls: Array | None = None
    """Only a field has them. Such a row holds a blank value or an empty list."""
    weights: Array | None = None
    """For maps, whose keys are the values."""
    gaps: Array | None = None
    """For a field's lists of integers: which values are null, and hold 0."""

    @property
    def rows(self) -> int:
        return len(self.values) if self.offsets is None else len(self.offsets) - 1

    @property
    def kind(self) -> Kind:
        if self.weights is not None:
            return Kind.MAP
        if not isinstance(self.values, np.ndarray):
            return Kind.TEXT
        return Kind.FLOAT if self.values.dtype.kind == "f" else Kind.INTEGER

    def bounds(self) -> Array:
        """The offsets, with a single value taken as a list of one."""
        return np.arange(len(self.values) + 1) if self.offsets is None else self.offsets

    def lengths(self) -> Array:
        bounds = self.bounds()
        lengths: Array = bounds[1:] - bounds[:-1]
        return lengths

    def owners(self) -> Array:
        """The row of each value."""
        return np.repeat(np.arange(self.rows), self.lengths())

    def to_arrow(self) -> "pa.Array[Any]":
        values: Any = pa.array(self.values, mask=self.gaps) if isinstance(self.values, np.ndarray) else self.values
        if self.offsets is not None:
            values = pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), values)
        return cast("pa.Array[Any]", values)

    def to_list(self) -> list[Any]:
        """With None for a null."""
        rows: list[Any] = self.to_arrow().to_pylist()
        for row in np.flatnonzero(self.nulls) if self.nulls is not None else ():
            rows[row] = None
        return rows

    def packed(self) -> tuple[Any, ...]:
        """As the FIELD instruction reads it."""
        values, text_offsets, tag = self.values, None, TAGS[Kind.TEXT if self.weights is not None else self.kind]
        if not isinstance(values, np.ndarray):
            _, offsets, content = values.buffers()
            ends = (
                np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset) if len(values) else offsets_of([])
            )
            values, text_offsets = memoryview(content or b"")[ends[0] : ends[-1]], ends - ends[0]
        return int(tag), values, text_offsets, self.offsets, self.nulls, self.gaps, self.weights


def offsets_of(lengths: Array | Sequence[int]) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    return offsets.cumsum()


def from_arrow(array: Any) -> Column:
    """The array's type must be one that `type_of_arrow` knows."""
    if (plain := _PLAIN_NUMBERS.get(array.type)) and len(array):
        (stored, wide, blank), (valid, content), end = plain, array.buffers(), array.offset + len(array)
        numbers = np.frombuffer(content, stored, end)[array.offset :]
        if not array.null_count:
            return Column(numbers.astype(wide, copy=False))
        is_null = np.unpackbits(np.frombuffer(valid, np.uint8), count=end, bitorder="little")[array.offset :] == 0
        return Column(np.where(is_null, wide(blank), numbers), nulls=is_null)
    array = normalised(array)
    nulls = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
    if not pa.types.is_nested(array.type):
        return Column(_filled(array), nulls=nulls)
    offsets, elements = flattened(array)
    if not pa.types.is_map(array.type):
        has_gaps = elements.null_count and pa.types.is_integer(elements.type)
        gaps = elements.is_null().to_numpy(zero_copy_only=False) if has_gaps else None
        return Column(_filled(elements), offsets, nulls, gaps=gaps)
    keys, weights = elements.flatten()
    return Column(keys.cast(pa.large_string()), offsets, nulls, _filled(weights.cast(pa.float64(), safe=False)))


def _filled(array: Any) -> Any:
    if pa.types.is_floating(array.type):
        return array.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
    is_text = array.type == pa.large_string()
    if array.null_count:
        array = array.fill_null("" if is_text else 0)
    return array if is_text else array.to_numpy()
