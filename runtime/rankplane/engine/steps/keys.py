"""A fetch node's key template. Users' values are joined into it as text, never formatted or evaluated."""

from collections.abc import Iterable, Mapping
from typing import Any

from rankplane.contract.errors import RequestError
from rankplane.contract.wiring import split_key


class KeyTemplate:
    def __init__(self, text: str) -> None:
        pieces = split_key(text)
        self._literals: list[str] = pieces[::2]
        self.fields: list[tuple[str, str]] = [
            (field.partition(".")[0], field.partition(".")[2]) for field in pieces[1::2]
        ]

    def of_request(self, values: Mapping[str, Mapping[str, Any]]) -> str | None:
        return self.render([values[source].get(name) for source, name in self.fields])

    def render(self, values: Iterable[Any]) -> str | None:
        """None when a value is missing, since there is then nothing to fetch."""
        key = self._literals[0]
        for (source, name), value, literal in zip(self.fields, values, self._literals[1:], strict=True):
            if isinstance(value, list | dict) and source == "request":
                raise RequestError(f"context[{name!r}] is part of a key, so it must be one value and not a list")
            if value is None:
                return None
            key += f"{value}{literal}"
        return key
