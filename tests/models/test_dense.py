"""The dense kernel against ONNX Runtime: each rule, what it leaves to ONNX Runtime, and values that are not finite."""

import numpy as np
import pytest
from onnx import TensorProto

from rankplane.compiler.models.dense.instructions import DenseProgram
from rankplane.engine.models.inputs import select_rows
from rankplane.kernels.codes import DenseOp
from rankplane.kernels.library import KernelError
from rankplane.tables.columns import FLOATS, Scope
from tests.support.graphs import Graph, deepfm, layout_for, run_exported, samples_for

# Each takes the graph and a tensor [rows, 3, 7] of all three scopes.
LAYERS = {
    "activations": lambda g, x: g.Sum(g.Tanh(x), g.Sigmoid(x), g.Exp(x), g.Abs(x), g.LeakyRelu(x, alpha=0.3)),
    "prelu": lambda g, x: g.PRelu(x, g.weight(7)),
    "bounds": lambda g, x: g.Sum(g.Clip(x, -0.5, 0.4), g.Clip(x, "", 0.1), g.Max(x, 0.2), g.Min(x, g.weight(7))),
    "roots": lambda g, x: g.Div(x, g.Reciprocal(g.Sqrt(g.Add(g.Mul(x, x), 1.0)))),
    "softmax": lambda g, x: g.Add(g.Softmax(g.Mul(x, 50.0)), g.Softmax(x, axis=1)),
    "layer norm": lambda g, x: g.LayerNormalization(x, g.weight(3, 7), g.weight(3, 7), axis=1),
    "length": lambda g, x: g.Div(x, g.ReduceL2(x, axes=[-1])),
    "weights on the left": lambda g, x: g.MatMul(g.weight(21, 3), x),
    "pairs": lambda g, x: g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])),
    "the rows move": lambda g, x: g.Transpose(g.GatherND(g.Transpose(g.Tanh(x), perm=[1, 2, 0]), [[0, 1], [2, 6]])),
    "outer product": lambda g, x: g.Einsum(x, g.Tanh(x), equation="bhd,bmd->bhmd"),
    "einsum": lambda g, x: g.Einsum(x, g.Tanh(x), equation="bhd,bmd->bmh"),
    "convolution": lambda g, x: g.Conv(x, g.weight(5, 3, 1), g.weight(5)),
    "integers": lambda g, x: g.Mul(g.Tanh(x), g.Cast(g.input("cross_n", 3, 7), to=TensorProto.FLOAT)),
    "mask": lambda g, x: g.Softmax(g.Where(g.Less(g.input("user_n", 1, 7), 15), x, -1e9)),
}


def model(folder, layer):
    graph = Graph()
    given = graph.Tanh(graph.Add(graph.input("x", 3, 7, dtype="f4"), graph.input("cross_y", 3, 7, dtype="f4")))
    flat = graph.Flatten(layer(graph, graph.Mul(given, 3.0)))
    probe = graph.save(folder, "outputs: [{name: y, column: 0}]", y=flat)
    layout = layout_for(probe)
    width = run_exported(probe, layout, samples_for(layout, 2)[0])[0].shape[1]
    (folder / "model.yaml").unlink()
    return graph.save(folder, y=graph.dense(flat, width, 1))


def assert_same_scores(result):
    assert result.report.split, result.report.blocked
    for rows in (1, 16, 53):
        sample = result.sample(rows, seed=rows)
        if rows > 1:
            sample.blocks[Scope.CANDIDATE][FLOATS][3, :] = np.nan
        expected = run_exported(result.folder, result.layout, sample)[0].ravel()
        np.testing.assert_allclose(result.model.score(sample)[0], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_runs_in_the_kernel_with_onnx_runtimes_scores(prepared, tmp_path, name):
    result = prepared(model(tmp_path, LAYERS[name]))
    assert not result.left_to_onnx_runtime()
    assert_same_scores(result)


def test_onnx_runtime_keeps_a_node_with_no_rule_and_only_what_comes_before_it(prepared, tmp_path):
    result = prepared(model(tmp_path, lambda g, x: g.Add(g.Sigmoid(g.Sin(x)), x)))
    assert {"Tanh", "Sin"} <= result.left_to_onnx_runtime() and not {
        "Sigmoid",
        "MatMul",
    } & result.left_to_onnx_runtime()
    assert_same_scores(result)


def test_onnx_runtime_keeps_a_product_whose_weights_would_not_stay_in_the_cache(prepared, tmp_path):
    result = prepared(
        model(tmp_path, lambda g, x: g.Sigmoid(g.dense(g.Relu(g.dense(g.Flatten(x), 21, 600)), 600, 500)))
    )
    assert {"MatMul", "Relu"} <= result.left_to_onnx_runtime() and "Sigmoid" not in result.left_to_onnx_runtime()
    assert_same_scores(result)


def test_onnx_runtime_keeps_a_model_whose_rows_affect_each_other(prepared, tmp_path):
    result = prepared(model(tmp_path, lambda g, x: g.Softmax(x, axis=0)))
    assert "Softmax" in result.left_to_onnx_runtime()
    assert_same_scores(result)


def test_arithmetic_in_float64_is_not_narrowed(prepared, tmp_path):
    def cancelling(g, x):
        large = g.Cast(g.constant(1e9), to=TensorProto.DOUBLE)
        return g.Cast(g.Sub(g.Add(g.Cast(x, to=TensorProto.DOUBLE), large), large), to=TensorProto.FLOAT)

    assert_same_scores(prepared(model(tmp_path, cancelling)))


def test_a_score_is_the_same_to_the_last_bit_in_any_batch(prepared, tmp_path):
    result = prepared(deepfm(tmp_path))
    assert not list(result.out.glob("*.onnx"))
    sample = result.sample(40)
    alone = [result.model.score(select_rows(sample, np.array([row])))[0][0] for row in range(40)]
    np.testing.assert_array_equal(result.model.score(sample)[0], alone)


def run(write, *matrices):
    program = DenseProgram(has_one_row=False)
    inputs = [program.load(str(number), each.shape[1], is_shared=False) for number, each in enumerate(matrices)]
    call, names = program.finish([write(program, *inputs)])
    return call.run([matrices[int(name)] for name in names], len(matrices[0]))[0]


@pytest.mark.parametrize(
    ("op", "exact"),
    [(DenseOp.EXP, np.exp), (DenseOp.TANH, np.tanh), (DenseOp.SIGMOID, lambda x: np.exp(-np.logaddexp(0, -x)))],
)
def test_functions_are_right_to_a_few_units_of_the_last_place(op, exact):
    sizes = np.concatenate([np.geomspace(1e-30, 86, 5000), [0, 100, 1e30, np.inf, np.nan]])
    x = np.stack([sizes, -sizes], 1).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run(lambda program, ids: program.apply(op, ids), x), expected, rtol=5e-7, atol=1e-37)


@pytest.mark.parametrize(("depth", "width"), [(1, 1), (7, 3), (8, 4), (9, 6), (9, 7), (33, 16), (250, 39)])
def test_products_of_any_shape_and_integer_ones_exactly(depth, width):
    random = np.random.default_rng(depth)
    # Halves lie on the ties of the rounding, and some are beyond both ends of its range.
    x = (random.integers(-400, 400, (37, depth)) / 2).astype(np.float32)
    weights = random.choice(np.array([-64, 64, 63, 5, -17], np.int8), (depth, width))
    scales = random.random(width, np.float32)
    np.testing.assert_array_equal(run(lambda program, ids: program.product(ids, weights), x), x @ weights)
    rounded = run(lambda program, ids: program.integer_product(ids, 1, 77, weights, scales), x)
    np.testing.assert_array_equal(rounded, (x.round().clip(-77, 255 - 77) @ weights) * scales)


@pytest.mark.parametrize("columns", [slice(0, 1), slice(5, 7), slice(8, 23), slice(24, 25)])
def test_a_product_of_which_only_some_columns_are_read(columns):
    random = np.random.default_rng(0)
    x, weights = random.integers(0, 9, (20, 10)).astype(np.float32), random.integers(-9, 9, (10, 25), np.int8)
    for product in (
        lambda program, ids: program.product(ids, weights)[columns],
        lambda program, ids: program.integer_product(ids, 1, 0, weights, np.float32(1))[columns],
    ):
        np.testing.assert_array_equal(run(product, x), (x @ weights)[:, columns])


def test_a_program_that_does_not_fit_its_arrays_is_refused():
    program = DenseProgram(has_one_row=False)
    call, _ = program.finish([program.product(program.load("x", 9, is_shared=False), np.ones((9, 5)))])
    (code, slots, weights), x = call.tables, np.ones((20, 9), np.float32)
    assert (call.run([x], 20)[0] == 9).all()
    for tables in ([code, slots + 1, weights], [code, slots[:-1], weights], [code, slots, weights[:, :44].copy()]):
        with pytest.raises(KernelError):
            call._replace(tables=tables).run([x], 20)
    for given in ([x[:19]], [x[:, :8]], [x.astype(np.float64)], []):
        with pytest.raises(KernelError):
            call.run(given, 20)
