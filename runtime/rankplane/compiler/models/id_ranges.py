"""Finds which values of a model's inputs pick a row of an embedding table, by trying the nodes in between."""

import math
from pathlib import Path

import numpy as np
from onnx import ModelProto

from rankplane.columns import Array, ModelInput
from rankplane.compiler.models.topology import attributes, extract, upstream
from rankplane.contract.errors import InvalidError
from rankplane.engine.models.sessions import Session
from rankplane.engine.models.signature import IdRange

# They move and shift ids, and cannot crash on any value.
_PLAIN = {
    *("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand", "Shape", "Constant"),
    *("Slice", "Gather", "Split", "Concat", "Add", "Sub", "Mul", "Less", "Not", "Where"),
}
# Both are exact in float32, as ids may be.
_FAR = 1 << 22


def id_ranges(folder: Path, model: ModelProto, inputs: list[ModelInput]) -> list[IdRange]:
    """Ids that the model clips, hashes or remaps are its own business, and have no range."""
    sizes = _table_sizes(model, {each.name for each in inputs})
    if not sizes:
        return []
    shapes = {each.name: (1, *(size or 1 for size in each.shape[1:])) for each in inputs}
    columns = [(each, column) for each in inputs for column in range(math.prod(shapes[each.name]))]
    numbers = np.arange(1, len(columns) + 1)
    try:
        session = Session(extract(model, list(sizes)).SerializeToString(), folder, optimise=False)
        zero, numbered, far, negative = (
            _run(session, inputs, shapes, values) for values in (0 * numbers, numbers, numbers + _FAR, -numbers)
        )
    except InvalidError:
        return []
    ranges = set()
    for name, size in sizes.items():
        if not zero[name].shape == numbered[name].shape == far[name].shape == negative[name].shape:
            continue
        for offset, own, beyond, below in np.stack(
            [each[name] for each in (zero, numbered, far, negative)], 1
        ).tolist():
            number = own - offset
            if 0 < number <= len(columns) and beyond == own + _FAR:
                given, column = columns[number - 1]
                # A model that adds 1 keeps its first row for -1. A larger offset begins one field of a shared table.
                least = 0 if offset > 1 else -offset
                is_unguarded = below in (offset - number, offset - number + size)
                ranges.add(
                    IdRange(
                        input=given.name,
                        column=None if None in given.shape[1:] else column,
                        least=least if is_unguarded else None,
                        most=size - offset - 1,
                    )
                )
    return sorted(ranges, key=str)


def _table_sizes(model: ModelProto, inputs: set[str]) -> dict[str, int]:
    """By each tensor of ids that comes plainly from the inputs, the rows of the smallest table that it reads."""
    rows = {each.name: each.dims[0] for each in model.graph.initializer if len(each.dims) > 1}
    look_ups = [node for node in model.graph.node if node.op_type == "Gather" and node.input[0] in rows]
    plain = [node for node in model.graph.node if node.op_type in _PLAIN and rows.keys().isdisjoint(node.input[:1])]
    opaque = {name for node in model.graph.node for name in node.output} - {n for node in plain for n in node.output}
    sizes: dict[str, int] = {}
    for node in (node for node in look_ups if not attributes(node).get("axis")):
        table, ids = node.input
        _, names = upstream(plain, [ids])
        if names & inputs and not names & opaque:
            sizes[ids] = min(sizes.get(ids, rows[table]), rows[table])
    return sizes


def _run(
    session: Session, inputs: list[ModelInput], shapes: dict[str, tuple[int, ...]], values: Array
) -> dict[str, Array]:
    pieces = np.split(values, np.cumsum([math.prod(shape) for shape in shapes.values()]))
    feeds = {
        each.name: piece.reshape(shapes[each.name]).astype(each.dtype)
        for each, piece in zip(inputs, pieces, strict=False)
        if each.name in session.inputs
    }
    return {name: ids.ravel().astype(np.int64) for name, ids in session.run(feeds).items()}
