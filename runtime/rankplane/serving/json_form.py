"""Requests and responses in protobuf's JSON form, in which a Value may also be written as plain JSON."""

import json
from typing import Any, TypeVar

import numpy as np
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from rankplane.contract.errors import RequestError, suggestion
from rankplane.contract.ranker_pb2 import RankResponse, Value
from rankplane.contract.values import plain_value
from rankplane.engine.request import MAX_CANDIDATES, MAX_FIELDS, MAX_OUTCOMES, check_limit

M = TypeVar("M", bound=Message)

_EXPECTED = {
    FieldDescriptor.CPPTYPE_STRING: "text",
    FieldDescriptor.CPPTYPE_INT64: "a 64-bit integer",
    FieldDescriptor.CPPTYPE_UINT32: "a 32-bit integer of 0 or more",
    FieldDescriptor.CPPTYPE_UINT64: "an integer of 0 or more",
    FieldDescriptor.CPPTYPE_FLOAT: "a number",
    FieldDescriptor.CPPTYPE_DOUBLE: "a number",
}
# Lists of these go into a message in one call, where json_format takes microseconds for each value.
_TAKEN_AS_THEY_ARE: dict[int, set[type]] = {
    FieldDescriptor.CPPTYPE_STRING: {str},
    FieldDescriptor.CPPTYPE_INT64: {int},
    FieldDescriptor.CPPTYPE_FLOAT: {int, float},
}
_VALUE_KINDS = {field.name for field in Value.DESCRIPTOR.fields}
_UNFIT = (json_format.ParseError, ValueError, TypeError, OverflowError)


def parse_request(kind: type[M], body: bytes) -> M:
    """Raises a RequestError that names the field at fault."""
    try:
        content = json.loads(body)
    except ValueError as error:
        raise RequestError(f"the body is not JSON: {error}") from None
    except RecursionError:
        raise RequestError("the body is nested too deeply") from None
    request = kind()
    _fill(request, content, "")
    return request


def render_response(response: Message) -> bytes:
    """Empty fields are written too, so that a caller can index without looking first. It empties `response`."""
    floats: dict[str, Any] = {}
    if isinstance(response, RankResponse):
        floats["scores"] = _shortest(response.scores)
        floats["predictions"] = {
            name: {"values": _shortest(each.values)} for name, each in response.predictions.items()
        }
        response.ClearField("scores")
        response.ClearField("predictions")
    rest = json_format.MessageToDict(response, always_print_fields_with_no_presence=True)
    return json.dumps(floats | {name: value for name, value in rest.items() if name not in floats}).encode() + b"\n"


def _shortest(values: Any) -> list[float | str]:
    """Doubles that print as the shortest decimals of these float32s."""
    array = np.asarray(values, np.float32)
    numbers: list[Any] = list(map(float, array.astype(str).tolist()))
    for place in np.flatnonzero(~np.isfinite(array)):
        numbers[place] = json.dumps(numbers[place])  # "NaN" or "Infinity", in quotes
    return numbers


def _fill(message: Message, content: Any, place: str) -> None:
    fields: dict[str, Any] = {name: each for each in message.DESCRIPTOR.fields for name in (each.json_name, each.name)}
    for name, value in _shaped(content, dict, place or "the body").items():
        here = f"{place}.{name[:100]}".lstrip(".")
        if name not in fields:
            known = [each.json_name for each in message.DESCRIPTOR.fields]
            hint = suggestion(name[:100], known) or f" The fields are {', '.join(known)}."
            raise RequestError(f"{here} is not a field of {message.DESCRIPTOR.name}.{hint}")
        if value is not None:
            _set(message, fields[name], value, here)


def _set(message: Message, field: Any, value: Any, place: str) -> None:
    target, inner = getattr(message, field.name), field.message_type
    if inner and inner.GetOptions().map_entry:
        check_limit(place, len(_shaped(value, dict, place)), MAX_FIELDS, "fields")
        if inner.fields_by_name["value"].message_type is None:
            _set_scalars(message, field, value, place, "an object of texts")
        else:
            _set_values(target, value, place)
    elif inner and field.is_repeated:
        check_limit(place, len(_shaped(value, list, place)), MAX_OUTCOMES, "entries")
        for number, each in enumerate(value):
            _fill(target.add(), each, f"{place}[{number}]")
    elif inner:
        target.SetInParent()
        _fill(target, value, place)
    else:
        expected = _EXPECTED.get(field.cpp_type, "one of its enum's names")
        if field.is_repeated:
            check_limit(place, len(_shaped(value, list, place)), MAX_CANDIDATES, "values")
            expected = f"a list in which each value is {expected}"
        elif type(value) is int and field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
            value = str(value)  # a numeric user id
        _set_scalars(message, field, value, place, expected)


def _set_scalars(message: Message, field: Any, value: Any, place: str, expected: str) -> None:
    try:
        if isinstance(value, list) and field.is_repeated and _needs_no_conversion(field, value):
            getattr(message, field.name)[:] = value
        else:
            json_format.ParseDict({field.name: value}, message)
    except _UNFIT:
        raise RequestError(f"{place} must be {expected}") from None


def _needs_no_conversion(field: Any, values: list[Any]) -> bool:
    return set(map(type, values)) <= _TAKEN_AS_THEY_ARE.get(field.cpp_type, set())


def _set_values(target: Any, values: dict[str, Any], place: str) -> None:
    for name, value in values.items():
        here = f"{place}[{name[:100]!r}]"
        try:
            name.encode()
        except UnicodeEncodeError:
            raise RequestError(f"{here} has a name that is not valid Unicode") from None
        if isinstance(value, list):
            check_limit(here, len(value), MAX_CANDIDATES, "values")
        if isinstance(value, dict) and len(value) <= 1 and value.keys() <= _VALUE_KINDS:
            _fill(target[name], value, here)
        elif value is not None:
            target[name].CopyFrom(plain_value(value, here))


def _shaped(value: Any, shape: type, place: str) -> Any:
    if not isinstance(value, shape):
        raise RequestError(f"{place} must be a JSON {'object' if shape is dict else 'array'}")
    return value
