"""Moves a row that is added to an integer product into that product's node, which saves a pass over its result.

ONNX Runtime does this by itself for float products only.
"""

from collections import defaultdict

from onnx import GraphProto, NodeProto, helper

from rankplane.compiler.models.split.builder import ITEM, Builder
from rankplane.compiler.models.topology import reads


def fold_biases(builder: Builder, graph: GraphProto) -> None:
    """Only a weight or a request's tensor that enters the graph is moved, so the nodes stay in running order."""
    given = {each.name for each in graph.input} | {each.name for each in graph.initializer}
    readers: dict[str, list[NodeProto]] = defaultdict(list)
    for node in graph.node:
        for name in reads(node):
            readers[name].append(node)
    results = {each.name for each in graph.output}
    for product in [node for node in graph.node if node.op_type == "MatMulIntegerToFloat"]:
        name = product.output[0]
        shape = builder.tensors[name].shape
        while name not in results and [node.op_type for node in readers[name]] == ["Add"]:
            (addition,) = readers[name]
            other = addition.input[addition.input[0] == name]
            row = builder.tensors.get(other)
            if other in given and row and not row.scope & ITEM and row.shape == shape == shape[-1:]:
                flat, size = f"{product.output[0]}:bias", builder.constant([-1])
                if size not in given:
                    graph.initializer.append(builder.weights[size])
                    given.add(size)
                product.input.extend(["", flat])
                addition.CopyFrom(helper.make_node("Identity", [name], list(addition.output)))
                graph.node.insert(0, helper.make_node("Reshape", [other, size], [flat]))
                break
            if other == name:
                break
            name = addition.output[0]
