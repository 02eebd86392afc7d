"""Finds the scalars that YAML reads as something other than what was typed, such as 01067, 12:30 and NO."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import yaml

from rankplane.contract.errors import InvalidError

Expected = Literal["text", "number", "either"]
ExpectedAt = Callable[[str, Mapping[str, str]], Expected]
"""From a key, and the scalars of its mapping as they were typed, to what its value is meant to hold."""

_INTEGER, _FLOAT, _BOOLEAN = (f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool"))
_LEADING_ZERO = re.compile(r"[-+]?0[0-9_]+")


def refuse_misread(content: bytes, label: str, expected_at: ExpectedAt) -> None:
    """`content` is YAML that has been read already, and so is within the limits."""
    constructor = yaml.constructor.SafeConstructor()
    for document in yaml.compose_all(content, yaml.CSafeLoader):
        for node, expected in _scalars(document, "number", expected_at):
            if node.tag in (_INTEGER, _FLOAT, _BOOLEAN):
                value = constructor.construct_object(node)
                if _is_misread(node.value, value, expected):
                    read = "a truth value" if isinstance(value, bool) else value
                    raise InvalidError(
                        f"{label}, line {node.start_mark.line + 1}: YAML reads {node.value} as {read}. "
                        f'Put it in quotes if it is text, as in "{node.value}", or else write a plain number.'
                    )


def _is_misread(typed: str, value: float, expected: Expected) -> bool:
    if isinstance(value, bool):
        return expected == "text" or (expected == "either" and typed.lower() not in ("true", "false"))
    if ":" in typed:
        return True
    if isinstance(value, float):
        return False
    if expected == "number":
        return bool(_LEADING_ZERO.fullmatch(typed)) and int(typed.replace("_", "")) != value
    return typed != str(value)


def _scalars(node: yaml.Node, expected: Expected, expected_at: ExpectedAt) -> Iterator[tuple[yaml.Node, Expected]]:
    if isinstance(node, yaml.SequenceNode):
        for element in node.value:
            yield from _scalars(element, expected, expected_at)
    elif isinstance(node, yaml.MappingNode):
        typed = {key.value: value.value for key, value in node.value if isinstance(value, yaml.ScalarNode)}
        for key, value in node.value:
            yield key, "text"
            yield from _scalars(value, expected_at(key.value, typed), expected_at)
    else:
        yield node, expected
