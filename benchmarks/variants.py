"""Other models over the features of ads104. Their weights are random, as its own are: only their cost matters."""

import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import yaml
from onnx import TensorProto, numpy_helper

from benchmarks.ads104.features import Feature, is_input, table_rows
from benchmarks.graphs import Graph


class _Variant(Graph):
    def look_up(self, feature: Feature, width: int) -> str:
        return self.gather(feature, self.normal(0.1, table_rows(feature), width))

    def embed(self, features: list[Feature], width: int) -> str:
        """[rows, len(features) * width]"""
        return self.node("Concat", *(self.total(self.look_up(feature, width)) for feature in features), axis=1)

    def dense(self, tensor: str, *sizes: int) -> str:
        for layer, (before, after) in enumerate(pairwise(sizes)):
            tensor = self.node("Relu", tensor) if layer else tensor
            tensor = self.node("MatMul", tensor, self.constant(self.normal(1.4 / before**0.5, before, after)))
        return tensor

    def write(self, logit: str, source: Path, folder: Path) -> None:
        self.save(logit, folder / "model.onnx")
        shutil.copy(source / "features.yaml", folder)


def retrained(source: Path, folder: Path, factor: float = 1.001) -> None:
    """The same graph with other weights, so that nothing precomputed from the model can be reused."""
    model = onnx.load(source / "model.onnx")
    for weight in model.graph.initializer:
        if weight.data_type == TensorProto.FLOAT and weight.dims:
            weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(factor), weight.name))
    onnx.save(model, folder / "model.onnx")
    shutil.copy(source / "features.yaml", folder)


def light(source: Path, folder: Path) -> None:
    """Logistic regression on the request and item features, with no crosses."""
    graph, features = _Variant(), _inputs(source, ("user_", "request_", "item_", "ctr_"))
    graph.write(graph.total(graph.embed(features, 1), keep=True), source, folder)


def two_tower(source: Path, folder: Path) -> None:
    graph = _Variant()
    sides = _inputs(source, ("user_", "request_")), _inputs(source, ("item_", "ctr_"))
    vectors = [graph.dense(graph.embed(side, 8), 8 * len(side), 128, 64) for side in sides]
    graph.write(graph.total(graph.node("Mul", *vectors), keep=True), source, folder)


def heavy(source: Path, folder: Path) -> None:
    """Wide layers that nothing can hoist, for an experiment that costs about twenty times its control."""
    graph, features = _Variant(), _inputs(source, ("",))
    graph.write(graph.dense(graph.embed(features, 8), 8 * len(features), 256, *[1024] * 5, 1), source, folder)


def large(source: Path, folder: Path, size: int) -> None:
    """Embedding tables of the crosses, made wide enough to fill `size` bytes."""
    graph, features = _Variant(), [feature for feature in _inputs(source, ("",)) if feature["op"] == "cross"]
    width = size // (4 * sum(feature["buckets"] for feature in features))
    graph.write(graph.dense(graph.embed(features, width), width * len(features), 16, 1), source, folder)


def sequence(source: Path, folder: Path, length: int = 100, width: int = 8) -> None:
    """DIN: each candidate attends over the user's recent goods, padded to `length`."""
    (recent,), (goods,) = _inputs(source, ("user_recent",)), _inputs(source, ("item_goods",))
    recent["maxLength"] = length
    graph = _Variant()
    history, target = graph.look_up(recent, width), graph.look_up(goods, width)
    pairs = graph.node("Concat", history, graph.node("Mul", history, target), axis=2)
    attention = graph.node("Softmax", graph.dense(pairs, 2 * width, 16, 1), axis=1)
    interest = graph.total(graph.node("Mul", history, attention))
    joined = graph.node("Concat", interest, graph.total(target), axis=1)
    graph.write(graph.dense(joined, 2 * width, 64, 1), source, folder)
    (folder / "features.yaml").write_text(yaml.safe_dump({"version": "ads104", "features": [recent, goods]}))


def _inputs(source: Path, prefixes: tuple[str, ...]) -> list[Feature]:
    features = yaml.safe_load((source / "features.yaml").read_text())["features"]
    return [each for each in features if each["name"].startswith(prefixes) and is_input(each)]
