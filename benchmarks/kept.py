"""Folders that are slow to make, and so are kept between runs."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from benchmarks import machine

FOLDER = machine.CACHE_HOME / "bench"


def keep(name: str, make: Callable[[Path], object]) -> Path:
    """`make` fills an empty folder, on every core. The folder gets its name only once it is whole."""
    folder, partial = FOLDER / name, FOLDER / f".{name}"
    if not folder.exists():
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        with machine.pinned(*machine.CPUS):
            make(partial)
        partial.rename(folder)
    return folder


def fingerprint(*sources: Path) -> str:
    """For the name of what these files make, so that an edit makes it again."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(sources)))).hexdigest()[:12]
