"""Builds ONNX click models with random weights, whose inputs are features."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from benchmarks.ads104.features import Feature


class Graph:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self.axis_1 = self.constant(np.array([1]))

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op, inputs, [f"t{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def constant(self, values: NDArray[Any], name: str = "") -> str:
        self._weights.append(numpy_helper.from_array(values, name or f"w{len(self._weights)}"))
        return self._weights[-1].name

    def normal(self, deviation: float, *shape: int) -> NDArray[np.float32]:
        values = self._random.standard_normal(shape, np.float32)
        values *= deviation
        return values

    def gather(self, feature: Feature, table: NDArray[np.float32]) -> str:
        """[rows, length, width]"""
        name, shape = feature["name"], ["batch", feature.get("maxLength", 1)]
        self._inputs.append(helper.make_tensor_value_info(name, TensorProto.INT64, shape))
        return self.node("Gather", self.constant(table, f"{name}.table"), name)

    def total(self, tensor: str, keep: bool = False) -> str:
        """Over the axis after the rows."""
        return self.node("ReduceSum", tensor, self.axis_1, keepdims=int(keep))

    def save(self, logit: str, path: Path) -> None:
        self._nodes.append(helper.make_node("Sigmoid", [logit], ["ctr"]))
        output = helper.make_tensor_value_info("ctr", TensorProto.FLOAT, ["batch", 1])
        graph = helper.make_graph(self._nodes, "clicks", self._inputs, [output], self._weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
