"""Makes an export take any number of rows, as its author meant it to."""

import numpy as np
from onnx import GraphProto, ModelProto, helper, numpy_helper, shape_inference

from rankplane.compiler.models.exported import MODEL_FILE
from rankplane.compiler.models.topology import opset
from rankplane.contract.errors import InvalidError

_AXES_AS_AN_INPUT = 13
_SEVERAL_ROWS = 7


def fixed_batch_error(cause: str) -> InvalidError:
    return InvalidError(
        f"{MODEL_FILE} has a fixed batch size: {cause}. Export it with an open first axis: dynamic_shapes or "
        "dynamic_axes in PyTorch, or None as the first size in tf2onnx, skl2onnx and onnxmltools."
    )


def open_sizes_of_zero(graph: GraphProto) -> None:
    """Some converters write an open size as 0 or -1, and ONNX Runtime would insist on exactly 0."""
    for given in graph.input:
        for size in given.type.tensor_type.shape.dim:
            if size.HasField("dim_value") and size.dim_value <= 0:
                size.ClearField("dim_value")


def has_batch_of_one(graph: GraphProto) -> bool:
    return any(each.type.tensor_type.shape.dim[0].dim_value == 1 for each in graph.input)


def lift_batch_of_one(graph: GraphProto) -> None:
    """Tracing writes the batch size into the inputs and into each Reshape's target."""
    for given in graph.input:
        given.type.tensor_type.shape.dim[0].dim_param = "rows"
    weights = {each.name: each for each in graph.initializer}
    for node in graph.node:
        if node.op_type != "Reshape" or node.input[1] not in weights:
            continue
        target = numpy_helper.to_array(weights[node.input[1]]).copy()
        if target.size and target[0] == 1:
            target[0] = 0 if -1 in target else -1
            node.input[1] = f"{node.output[0]}:target"
            node.ClearField("attribute")  # allowzero
            graph.initializer.append(numpy_helper.from_array(target, node.input[1]))


def pin_squeezes(model: ModelProto) -> None:
    """A bare `squeeze()` would also drop the rows' axis when there is one candidate, so its axes are spelt out."""
    bare = [node for node in model.graph.node if node.op_type == "Squeeze" and not node.attribute]
    bare = [node for node in bare if not any(node.input[1:])]
    if not bare:
        return
    sized = ModelProto()
    sized.CopyFrom(model)
    for given in sized.graph.input:
        for axis, size in enumerate(given.type.tensor_type.shape.dim):
            size.dim_value = size.dim_value if axis and size.dim_value > 0 else _SEVERAL_ROWS
    inferred = shape_inference.infer_shapes(sized, data_prop=True).graph
    shapes = {each.name: each.type.tensor_type.shape.dim for each in (*inferred.input, *inferred.value_info)}
    for node in bare:
        sizes = [size.dim_value for size in shapes.get(node.input[0], ())]
        if not sizes or not all(sizes):
            continue
        axes = [axis for axis, size in enumerate(sizes) if size == 1]
        del node.input[1:]
        if not axes:
            node.op_type = "Identity"
        elif opset(model) < _AXES_AS_AN_INPUT:
            node.attribute.append(helper.make_attribute("axes", axes))
        else:
            node.input.append(f"{node.output[0]}:axes")
            model.graph.initializer.append(numpy_helper.from_array(np.array(axes, np.int64), node.input[1]))
