"""The public Kafka messages. An item's fields are checked against the snapshot's schema as they are parsed."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, NamedTuple, NotRequired

import pyarrow as pa
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    with_config,
)
from typing_extensions import TypedDict

from rankplane.stores.items import ItemChange
from rankplane.stores.table import MappedTable
from rankplane.tables.columns import named

MAX_MESSAGE_BYTES = 1 << 20
_FLOAT32_MAX = 3.4028234e38
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")


def _spelled_plainly(key: object) -> object:
    """Pydantic would take true, "1_0" and "007" for other items' keys."""
    if isinstance(key, bool) or (isinstance(key, str) and not _INTEGER.fullmatch(key)):
        raise ValueError("it is not an integer")
    return key


def _require_nan(number: float) -> float:
    if not math.isnan(number):
        raise ValueError("it is out of range")
    return number


_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
# As in tables, a uint64 above the signed range keeps its bits.
_Uint64 = Annotated[int, Field(ge=2**63, lt=2**64), AfterValidator(lambda number: number - 2**64)]
_Integer = Annotated[_Int64 | _Uint64, Field(union_mode="left_to_right")]
# The usual key takes the first branch, which calls no Python.
_IntegerKey = Annotated[
    Annotated[_Int64, Field(strict=True)] | Annotated[_Integer, BeforeValidator(_spelled_plainly)],
    Field(union_mode="left_to_right"),
]
# NaN is missing, as in tables. A number that would overflow its column is a bad value.
_Nan = Annotated[float, AfterValidator(_require_nan)]
_Float32 = Annotated[
    Annotated[float, Field(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)] | _Nan, Field(union_mode="left_to_right")
]
_Float64 = Annotated[Annotated[float, Field(allow_inf_nan=False)] | _Nan, Field(union_mode="left_to_right")]
_LAX = ConfigDict(coerce_numbers_to_str=True)


class EmbeddingUpdate(TypedDict):
    version: Literal[1]
    bundle: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    table: str
    key: _Integer
    vector: list[Annotated[float, Field(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX, allow_inf_nan=False)]]


EMBEDDING_UPDATE = TypeAdapter(EmbeddingUpdate)


class Parsed(NamedTuple):
    change: ItemChange
    bad_fields: Sequence[str] = ()
    """Those that did not fit their column. They are null in the change, since their old values no longer hold."""


class ItemMessages:
    def __init__(self, table: MappedTable) -> None:
        key: Any = str if table.has_text_keys else _IntegerKey
        columns = {
            field.name: Annotated[_Int64 | None, BeforeValidator(_seconds)]
            if field.name in table.times
            else _nullable(field.type)
            for field in table.schema
            if field.name != table.key
        }
        envelope = {"version": Literal[1], "op": Literal["upsert", "delete"], "key": key}
        self._key = TypeAdapter[Any](key).validator
        self._fields = TypeAdapter[Any](fields := _record(columns, total=False)).validator
        self._whole, self._envelope = (
            TypeAdapter[Any](_record({**envelope, "fields": NotRequired[kind]}, total=True)).validator
            for kind in (fields, Any)
        )

    def parse(self, key: bytes | None, value: bytes | None) -> Parsed:
        """Raises ValueError for a malformed message. Fields that the snapshot lacks are ignored."""
        if value is None:
            return Parsed(ItemChange(self._key.validate_python(key and key.decode()), None))
        check_size(value)
        try:
            message, is_whole = self._whole.validate_json(value), True
        except ValidationError:
            message, is_whole = self._envelope.validate_json(value), False
        if message["op"] == "delete":
            return Parsed(ItemChange(message["key"], None))
        if not isinstance(sent := message.get("fields"), dict):
            raise ValueError("an upsert needs fields")
        if is_whole:
            return named(Parsed, (named(ItemChange, (message["key"], sent)), ()))
        fields: dict[str, Any] = {}
        bad = []
        for name, each in sent.items():
            try:
                fields |= self._fields.validate_python({name: each})
            except ValidationError:
                fields[name] = None
                bad.append(name)
        return Parsed(ItemChange(message["key"], fields), bad)


def check_size(value: bytes) -> None:
    if len(value) > MAX_MESSAGE_BYTES:
        raise ValueError(f"it is over {MAX_MESSAGE_BYTES >> 20} MiB")


def _python_type(kind: Any) -> Any:
    if pa.types.is_map(kind):
        return dict.__class_getitem__((_python_type(kind.key_type), _nullable(kind.item_type)))
    if pa.types.is_large_list(kind):
        return Annotated[list.__class_getitem__(_nullable(kind.value_type)), Field(fail_fast=True)]
    if pa.types.is_struct(kind):
        return _record({field.name: _nullable(field.type) for field in kind}, total=False)
    scalars = {pa.int64(): _Integer, pa.float32(): _Float32, pa.float64(): _Float64, pa.large_string(): str}
    return scalars.get(kind, bytes if kind == pa.large_binary() else type(None))


def _nullable(kind: pa.DataType) -> Any:
    return _python_type(kind) | None


def _record(fields: dict[str, Any], total: bool) -> Any:
    make: Any = TypedDict
    return with_config(_LAX)(make("Record", fields, total=total))


def _seconds(value: object) -> object:
    if isinstance(value, str):
        moment = datetime.fromisoformat(value)
        value = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    return math.floor(value) if isinstance(value, float) and math.isfinite(value) else value
