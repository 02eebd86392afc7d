"""Writes graphs whose big weights share one file, each weight once, without holding a table in memory."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from rankplane.compiler.models.exported import INLINE_BYTES, Extent, byte_size, extent, is_external, refer

_ALIGNMENT = 4096
_CHUNK_BYTES = 4 << 20
_READ_BYTES = 256 << 10  # it stays in the processor's cache


class WeightsFile:
    """Weights are told apart by name. `source` is the folder that external ones are read from."""

    def __init__(self, source: Path, path: Path) -> None:
        self._source, self._path = source, path
        self._places: dict[str, Extent] = {}
        path.write_bytes(b"")

    def stored(self, tensor: TensorProto) -> TensorProto:
        """A big tensor becomes a reference to its place in the file."""
        if not is_external(tensor) and (tensor.data_type == TensorProto.STRING or byte_size(tensor) < INLINE_BYTES):
            return tensor
        reference = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        refer(reference, self._places.get(tensor.name) or self.fuse([tensor]))
        return reference

    def fuse(self, tensors: Sequence[TensorProto]) -> Extent:
        """Stores them end to end, so that they can be read one by one or together."""
        alignment = _CHUNK_BYTES if sum(map(byte_size, tensors)) > 4 * _CHUNK_BYTES else _ALIGNMENT
        start = offset = -(-self._path.stat().st_size // alignment) * alignment
        for tensor in tensors:
            self._places[tensor.name] = Extent(self._path.name, offset, byte_size(tensor))
            offset += byte_size(tensor)
        with self._path.open("r+b") as file:
            file.seek(start)
            file.writelines(_evenly(chunk for tensor in tensors for chunk in self._chunks(tensor)))
        return Extent(self._path.name, start, offset - start)

    def save(self, model: ModelProto, path: Path) -> None:
        saved = ModelProto()
        saved.CopyFrom(model)
        for tensor in saved.graph.initializer:
            tensor.CopyFrom(self.stored(tensor))
        path.write_bytes(saved.SerializeToString())

    def digest(self, names: Iterable[str]) -> str:
        """Of the contents of those of these weights that are in the file."""
        digest = hashlib.sha256()
        with self._path.open("rb") as file:
            for name in sorted(self._places.keys() & set(names)):
                for chunk in _read(file, self._places[name]):
                    digest.update(chunk)
        return digest.hexdigest()

    def _chunks(self, tensor: TensorProto) -> Iterator[memoryview]:
        if not is_external(tensor):
            yield memoryview(tensor.raw_data or numpy_helper.to_array(tensor).tobytes())
            return
        place = extent(tensor)
        with (self._source / place.location).open("rb") as file:
            yield from _read(file, place)
            if sys.platform == "linux":  # or its page cache would hold the model twice, and charge the pod for both
                os.posix_fadvise(file.fileno(), place.offset, place.length, os.POSIX_FADV_DONTNEED)


def _read(file: BinaryIO, place: Extent) -> Iterator[memoryview]:
    """Each chunk is good until the next is asked for."""
    buffer = memoryview(bytearray(min(place.length, _READ_BYTES)))
    for start in range(0, place.length, _READ_BYTES):
        yield buffer[: os.preadv(file.fileno(), [buffer[: place.length - start]], place.offset + start)]


def _evenly(chunks: Iterable[memoryview]) -> Iterator[memoryview]:
    """Linux can cache big aligned writes in huge pages, which makes look-ups about a sixth faster."""
    buffer, held = np.empty(_CHUNK_BYTES, np.uint8).data, 0
    for chunk in chunks:
        rest = chunk
        while rest:
            count = min(len(rest), _CHUNK_BYTES - held)
            buffer[held : held + count], rest = rest[:count], rest[count:]
            if not (held := (held + count) % _CHUNK_BYTES):
                yield buffer
    yield buffer[:held]
