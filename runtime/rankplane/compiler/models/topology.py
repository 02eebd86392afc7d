"""Questions about an ONNX graph's wiring, and cutting out the piece that some tensors need."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, shape_inference, version_converter

from rankplane.contract.errors import InvalidError

_OPSET = 13


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, with the outer tensors that the bodies of a Loop or an If use."""
    names = [name for name in node.input if name]
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        used = [name for inner in body.node for name in reads(inner)] + [output.name for output in body.output]
        own = set(tensor_names(body))
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def tensor_names(graph: GraphProto) -> list[str]:
    given = [each.name for each in graph.input] + [each.name for each in graph.initializer]
    return given + [name for node in graph.node for name in node.output]


def declared_width(tensor: ValueInfoProto) -> int | None:
    """Its values for one row, if the export says."""
    if not tensor.type.tensor_type.HasField("shape"):
        return None
    return math.prod(max(size.dim_value, 0) for size in tensor.type.tensor_type.shape.dim[1:]) or None


def upstream(nodes: Sequence[NodeProto], wanted: Iterable[str]) -> tuple[list[NodeProto], set[str]]:
    """The nodes that the wanted tensors need, in running order, and the name of every tensor involved."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    order: dict[int, None] = {}
    entered: set[int] = set()
    names: set[str] = set()
    pending = list(wanted)[::-1]
    while pending:
        names.add(pending[-1])
        index = producers.get(pending[-1])
        if index is not None and index not in entered:
            entered.add(index)
            pending += reads(nodes[index])[::-1]
            continue
        pending.pop()
        if index is not None:
            order[index] = None
    return [nodes[index] for index in order], names


def extract(model: ModelProto, wanted: Sequence[str]) -> ModelProto:
    """A model that computes these tensors and nothing else."""
    nodes, names = upstream(model.graph.node, wanted)
    graph = helper.make_graph(
        nodes,
        "model",
        [each for each in model.graph.input if each.name in names],
        [ValueInfoProto(name=name) for name in dict.fromkeys(wanted)],
        [each for each in model.graph.initializer if each.name in names],
        sparse_initializer=[each for each in model.graph.sparse_initializer if each.values.name in names],
    )
    return ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=graph)


def opset(model: ModelProto) -> int:
    return next(each.version for each in model.opset_import if each.domain == "")


def with_opset(model: ModelProto, least: int = _OPSET) -> ModelProto:
    """The model at opset `least` or later, and never below 13, in which new nodes are written."""
    least = max(least, _OPSET)
    if opset(model) >= least:
        return model
    try:
        return version_converter.convert_version(model, least)
    except (RuntimeError, version_converter.ConvertError, shape_inference.InferenceError):
        raise InvalidError(
            f"the model's opset {opset(model)} cannot be converted. Export it with opset {least} or later."
        ) from None
