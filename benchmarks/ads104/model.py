"""A DeepFM in the form that trainers export: a table and a Gather for each feature."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.ads104.features import Feature, table_rows
from benchmarks.graphs import Graph

_WIDTH = 8
# The size of each hidden layer, and a gain that keeps its outputs near 1, so that an error in a feature shows.
_HIDDEN = ((256, 20.0), (128, 1.4))
_LOGIT_BIAS = -3


def write_deepfm(inputs: Sequence[Feature], path: Path) -> None:
    graph = Graph()
    embedded = graph.node("Concat", *(_embedding(graph, feature) for feature in inputs), axis=1)
    graph.save(graph.node("Add", _pairwise(graph, embedded), _deep(graph, embedded, len(inputs) * _WIDTH)), path)


def _embedding(graph: Graph, feature: Feature) -> str:
    table = graph.normal(0.03, table_rows(feature), _WIDTH)
    if "pad" not in feature:
        return graph.gather(feature, table)
    table[feature["pad"]] = 0
    return graph.total(graph.gather(feature, table), keep=True)


def _pairwise(graph: Graph, embedded: str) -> str:
    """The dot products of all pairs of fields: half of the square of the sum, less the sum of the squares."""
    summed, summed_squares = graph.total(embedded), graph.total(graph.node("Mul", embedded, embedded))
    twice = graph.total(graph.node("Sub", graph.node("Mul", summed, summed), summed_squares), keep=True)
    return graph.node("Mul", twice, graph.constant(np.array(0.5, np.float32)))


def _deep(graph: Graph, embedded: str, size: int) -> str:
    hidden = graph.node("Reshape", embedded, graph.constant(np.array([0, -1])))
    for outputs, gain in _HIDDEN:
        weights, bias = graph.normal(gain * size**-0.5, size, outputs), graph.normal(0.05, outputs)
        hidden = graph.node("Relu", graph.node("Gemm", hidden, graph.constant(weights), graph.constant(bias)))
        size = outputs
    weights, bias = graph.normal(size**-0.5, size, 1), np.full(1, _LOGIT_BIAS, np.float32)
    return graph.node("Gemm", hidden, graph.constant(weights), graph.constant(bias))
