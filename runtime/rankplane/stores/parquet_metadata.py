"""What pandas and Polars keep in a Parquet file's metadata, and Arrow's reader passes over or cannot read."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

_MAGIC = b"PAR1"
_TAIL_BYTES = 8


def range_index(metadata: Mapping[bytes, bytes], rows: int) -> dict[str, range]:
    """pandas writes no column for a named index of evenly spaced integers, but only its bounds."""
    try:
        indexes = json.loads(metadata.get(b"pandas", b"{}")).get("index_columns", ())
        ranges = {
            index["name"]: range(index["start"], index["stop"], index["step"])
            for index in indexes
            if isinstance(index, dict) and isinstance(index["name"], str)
        }
    except (ValueError, AttributeError, KeyError, TypeError):
        return {}
    # A tool that filters rows may copy the metadata, which is then wrong.
    return {name: values for name, values in ranges.items() if len(values) == rows}


def int128_columns(path: Path) -> list[str]:
    """Arrow will not open such a file at all, unless its own schema is hidden from it."""
    with path.open("rb") as file:
        file.seek(-_TAIL_BYTES, os.SEEK_END)
        file.seek(-_TAIL_BYTES - int.from_bytes(file.read(4), "little"), os.SEEK_END)
        footer = file.read().replace(b"ARROW:schema", b"other:schema")
    schema = pq.read_schema(pa.BufferReader(_MAGIC + footer))
    return [field.name for field in schema if "fixed_size_binary[16]" in str(field.type)]
