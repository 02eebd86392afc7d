"""Rankplane's Python API: the names in `__all__`. The modules beneath are the ranking runtime, and are internal."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# It must be set before ONNX Runtime loads, and every entry point imports this package first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from rankplane.client.clients import AsyncClient, Client
    from rankplane.client.messages import EmbeddingResult, RankResult
    from rankplane.contract.errors import InvalidError, RankplaneError, RequestError, UnavailableError
    from rankplane.scorer import Scorer

__all__ = [
    "AsyncClient",
    "Client",
    "EmbeddingResult",
    "InvalidError",
    "RankResult",
    "RankplaneError",
    "RequestError",
    "Scorer",
    "UnavailableError",
]

_HOMES = {
    "Scorer": "rankplane.scorer",
    **dict.fromkeys(("AsyncClient", "Client"), "rankplane.client.clients"),
    **dict.fromkeys(("EmbeddingResult", "RankResult"), "rankplane.client.messages"),
    **dict.fromkeys(
        ("InvalidError", "RankplaneError", "RequestError", "UnavailableError"), "rankplane.contract.errors"
    ),
}


def __getattr__(name: str) -> Any:
    """Each is imported on first use, so that a client loads neither numpy nor ONNX Runtime."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
