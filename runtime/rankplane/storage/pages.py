"""Gets the files that requests read into memory beforehand, and into huge pages.

With small pages, nearly every row of a large table misses the TLB. A kernel that has none for files just refuses.
"""

import ctypes
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE_BYTES = 2 << 20
_MADV_COLLAPSE = 25
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


class PageWriter:
    """Appends arrays to a new file, which is whole only once it is closed. It keeps no descriptor open.

    The page cache keeps a file in pieces no larger than the writes that first reach them. So each huge page is
    written whole, as zeros, before it is filled.
    """

    def __init__(self, path: Path) -> None:
        self._path, self.size = path, 0

    def append(self, content: NDArray[Any]) -> None:
        end = self.size + content.nbytes
        last_page = end - end % _HUGE_PAGE_BYTES
        with self._path.open("r+b" if self.size else "wb") as file:
            if self.size <= last_page < end and last_page:  # A small file stays small.
                file.seek(last_page)
                file.write(bytes(_HUGE_PAGE_BYTES))
            file.seek(self.size)
            file.write(np.ascontiguousarray(content).data)
        self.size = end

    def close(self) -> None:
        if self.size:
            os.truncate(self._path, self.size)


def prefault(buffer: Any) -> None:
    """Reads a byte of every page, so that no request waits for the disk."""
    content = np.frombuffer(buffer, np.uint8)
    start = content.ctypes.data
    if len(content) >= _HUGE_PAGE_BYTES:  # What is no longer in the page cache is then read back as huge pages.
        _madvise(start - start % mmap.PAGESIZE, len(content), mmap.MADV_HUGEPAGE)
    content[:: mmap.PAGESIZE].sum()
    # One at a time, since each call holds locks that a request's own page fault may need.
    for page in range(start + -start % _HUGE_PAGE_BYTES, start + len(content) - _HUGE_PAGE_BYTES + 1, _HUGE_PAGE_BYTES):
        _madvise(page, _HUGE_PAGE_BYTES, _MADV_COLLAPSE)
