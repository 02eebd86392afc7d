"""What tells one content of a table from another: cheaply its listing, and for certain a digest of its bytes."""

import hashlib
from collections.abc import Sequence

from rankplane import storage
from rankplane.contract.base import digest


def listing_of(files: Sequence[storage.File]) -> str:
    """It changes whenever the content does, but also with a mere copy."""
    return digest(files)


def content_of(files: Sequence[storage.File]) -> str:
    sums = {}
    for file in files:
        own = hashlib.sha256()
        for chunk in storage.chunks(file.uri):
            own.update(chunk)
        sums[file.name] = own.hexdigest()
    return digest(sums)
