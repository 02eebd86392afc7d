"""The prepared folder's index: which graphs there are, and where each of their inputs comes from."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field, PlainSerializer

from rankplane.contract.base import Model
from rankplane.contract.errors import InvalidError
from rankplane.engine.models.inputs import scopes_of
from rankplane.engine.models.signature import Signature, StreamedInput
from rankplane.kernels.codes import Kernel
from rankplane.tables.columns import Layout, Scope, Slot

FORMAT = 7
"""Part of the cache keys of signatures, prepared folders and items' results. Raise it when any of them would differ."""
PLAN_FILE, WEIGHTS_FILE = "plan.json", "weights.bin"

PartName = Literal["request", "item", "candidate", "embedding"]


class MatrixFeed(Model):
    """A block's INTS or FLOATS, as it is."""

    kind: Literal["matrix"] = "matrix"
    scope: Scope
    part: str


class Key(NamedTuple):
    """A column of a block's INTS, and the exported table that it reads."""

    column: int
    table: str
    size: int
    offset: int
    """The table's first row within the fused one."""


class LookupFeed(Model):
    """Fields side by side. Each is the sum of the rows that its keys pick from a fused table."""

    kind: Literal["lookup"] = "lookup"
    scope: Scope
    table: str
    fields: list[list[Key]]
    """The shortest first."""

    @property
    def keys(self) -> list[Key]:
        return [key for field in self.fields for key in field]


class ExportedFeed(Model):
    """An input of the exported model, with a row for each candidate."""

    kind: Literal["exported"] = "exported"
    input: str


class StreamFeed(Model):
    """A streaming table's vectors for some keys."""

    kind: Literal["stream"] = "stream"
    table: str
    keys: list[Slot]
    offsets: list[int]
    """Added to each key."""
    broadcast: bool


def stream_keys(layout: Layout, streamed: StreamedInput) -> list[tuple[Slot, int]]:
    """Each key's column in its block, and its offset."""
    columns = [
        slot._replace(start=start, width=1)
        for slot in layout.dense[streamed.keys]
        for start in range(slot.start, slot.start + slot.width)
    ]
    chosen = [(columns[column], offset) for column, offset in zip(streamed.columns, streamed.offsets, strict=True)]
    return chosen or [(column, 0) for column in columns]


def stream_feed(table: str, keys: Sequence[tuple[Slot, int]], broadcast: bool) -> StreamFeed:
    """Neighbouring columns are read as one slot."""
    slots: list[Slot] = []
    for slot, _ in keys:
        if slots and slot == slots[-1]._replace(start=slots[-1].start + slots[-1].width, width=1):
            slots[-1] = slots[-1]._replace(width=slots[-1].width + 1)
        else:
            slots.append(slot)
    return StreamFeed(table=table, keys=slots, offsets=[offset for _, offset in keys], broadcast=broadcast)


class RowsFeed(Model):
    """The number of rows, as int64 [1]."""

    kind: Literal["rows"] = "rows"


Feed = Annotated[MatrixFeed | LookupFeed | ExportedFeed | StreamFeed | RowsFeed, Field(discriminator="kind")]
Feeds = dict[str, Feed]


class GraphStep(Model):
    """A graph for ONNX Runtime."""

    kind: Literal["graph"] = "graph"
    file: str


def _kernel_named(name: object) -> object:
    """A plan holds a kernel's name, which outlasts its number."""
    return Kernel[name] if isinstance(name, str) else name


class KernelStep(Model):
    """One call of a kernel, whose number is the part's rows."""

    kind: Literal["kernel"] = "kernel"
    kernel: Annotated[Kernel, BeforeValidator(_kernel_named), PlainSerializer(lambda kernel: kernel.name)]
    arrays: list[str]
    """Each is one of the plan's tables or buffers, or a tensor that the part has by then."""


class Buffer(NamedTuple):
    """A matrix that a kernel fills. What it held before does not matter."""

    dtype: str
    width: int
    rows: int | None = None
    """None for a result, which has the part's rows."""


Step = Annotated[GraphStep | KernelStep, Field(discriminator="kind")]


class PartPlan(Model):
    """How a part is computed."""

    steps: list[Step]
    outputs: dict[str, str]
    """For each of the part's outputs, the tensor that holds it."""


class ItemColumn(NamedTuple):
    """An output of the item part, [rows, width]. A row fills whole words of four bytes."""

    dtype: str
    width: int

    @property
    def bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * self.width


class StoredTable(Model):
    """A fused or streaming table, or one of a kernel's, in the weights file."""

    dtype: str
    offset: int
    shape: tuple[int, int]


class Plan(Model):
    format: int = FORMAT
    signature: Signature
    layout: Layout
    parts: dict[PartName, Feeds]
    """An input with no feed is an output of the request or item part."""
    programs: dict[PartName, PartPlan]
    results: dict[str, str]
    """The candidate part's name for each of `signature.tensors`."""
    tables: dict[str, StoredTable] = {}
    buffers: dict[str, Buffer] = {}
    item_columns: dict[str, ItemColumn] = {}
    item_fingerprint: str = ""
    row_wise: bool = True

    def scopes(self, part: PartName) -> set[Scope]:
        """The blocks that a part reads."""
        return {scope for feed in self.parts[part].values() for scope in feed_scopes(self.layout, feed)}


def feed_scopes(layout: Layout, feed: Feed) -> set[Scope]:
    match feed:
        case MatrixFeed() | LookupFeed():
            return {feed.scope}
        case ExportedFeed():
            return scopes_of(layout, feed.input)
        case StreamFeed():
            return {slot.scope for slot in feed.keys}
    return set()


def read_plan(folder: Path) -> Plan:
    try:
        content = json.loads((folder / PLAN_FILE).read_bytes())
        if content["format"] != FORMAT:
            raise InvalidError(
                f"{folder} holds a model prepared in format {content['format']}, and this version of Rankplane "
                f"reads format {FORMAT}. Delete the folder, and it will be prepared again."
            )
        return Plan.model_validate(content)
    except (OSError, ValueError, KeyError):
        raise InvalidError(f"{folder} does not hold a prepared model. Delete it, and it will be made again.") from None
