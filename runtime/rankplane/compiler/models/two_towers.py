"""Joins a user tower and an item tower that were exported apart, into the one graph that the splitter expects."""

from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, compose, helper, numpy_helper

from rankplane.compiler.models.exported import MODEL_FILE
from rankplane.compiler.models.topology import declared_width, opset, tensor_names, with_opset
from rankplane.contract.errors import InvalidError
from rankplane.engine.models.signature import SETTINGS_FILE, Settings

SCORE, USER_VECTOR = "score", "user_vector"
LONE_TOWER_ADVICE = (
    f"If it is the user tower of two, put the other beside it, and write `itemTower: item.onnx` in {SETTINGS_FILE}. "
    "If the items' vectors are a column of the item table, name the feature that reads it under `itemVector`."
)


def join_towers(user: ModelProto, item: ModelProto | None, settings: Settings) -> ModelProto:
    """Its outputs are SCORE and USER_VECTOR. Without an item tower, the item's vector is an input."""
    user_vector = _vector(user.graph, MODEL_FILE)
    width = declared_width(user_vector)
    if item is None:
        given = helper.make_tensor_value_info(settings.item_vector, TensorProto.FLOAT, ["rows", width])
        item = helper.make_model(
            helper.make_graph([helper.make_node("Identity", [given.name], ["vector"])], "item", [given], []),
            opset_imports=user.opset_import,
            ir_version=user.ir_version,
        )
        item.graph.output.add(name="vector")
    item_width = declared_width(_vector(item.graph, settings.item_tower))
    if width and item_width and width != item_width:
        raise InvalidError(
            f"{MODEL_FILE} gives {width} values a row, and {settings.item_tower} gives {item_width}. "
            "Export both towers from the same model."
        )
    version = max(opset(user), opset(item))
    joined, item = (with_opset(each, version) for each in (user, _renamed(item, set(tensor_names(user.graph)))))
    graph = joined.graph
    vectors = [user_vector.name, item.graph.output[0].name]
    graph.node.extend(item.graph.node)
    graph.input.extend(item.graph.input)
    graph.initializer.extend(item.graph.initializer)
    domains = {each.domain for each in joined.opset_import}
    joined.opset_import.extend(each for each in item.opset_import if each.domain not in domains)
    joined.ir_version = max(joined.ir_version, item.ir_version)
    _add_score(graph, vectors, settings)
    return joined


def _vector(graph: GraphProto, file: str) -> ValueInfoProto:
    if len(graph.output) != 1:
        names = ", ".join(each.name for each in graph.output)
        raise InvalidError(f"{Path(file).name} has several outputs ({names}). Export a tower with its vector alone.")
    return graph.output[0]


def _renamed(item: ModelProto, taken: set[str]) -> ModelProto:
    """Exporters give both towers the same inner names. An input keeps its own, unless the user tower has it too."""
    original = [each.name for each in item.graph.input]
    item = compose.add_prefix(item, "item/")
    for given, name in zip(item.graph.input, original, strict=True):
        inner, given.name = given.name, f"item_{name}" if name in taken else name
        for node in item.graph.node:
            node.input[:] = [given.name if each == inner else each for each in node.input]
        item.graph.node.insert(0, helper.make_node("Identity", [given.name], [inner]))  # for the bodies of loops
    return item


def _add_score(graph: GraphProto, vectors: list[str], settings: Settings) -> None:
    def add(op: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        graph.node.append(helper.make_node(op, inputs, [name or f"similarity/{len(graph.node)}"], **attributes))
        return graph.node[-1].output[0]

    def constant(name: str, value: np.ndarray[Any, Any]) -> str:
        graph.initializer.append(numpy_helper.from_array(value, f"similarity/{name}"))
        return graph.initializer[-1].name

    _free_names(graph, vectors)
    user, item = (add("Flatten", each, axis=1) for each in vectors)
    if settings.similarity == "cosine":
        user, item = (add("LpNormalization", each, axis=1, p=2) for each in (user, item))
    add("Identity", user, name=USER_VECTOR)
    total = add("ReduceSum", add("Mul", user, item), constant("axes", np.array([1])), keepdims=0)
    add("Div", total, constant("temperature", np.array(settings.temperature, np.float32)), name=SCORE)
    del graph.output[:]
    graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (SCORE, USER_VECTOR))


def _free_names(graph: GraphProto, vectors: list[str]) -> None:
    """The user tower may call its own output by one of the joined graph's names."""
    names = {name: f"user/{name}" for node in graph.node for name in node.output if name in (SCORE, USER_VECTOR)}
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    vectors[:] = [names.get(name, name) for name in vectors]
