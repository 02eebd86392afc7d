import numpy as np
import onnx
import pytest

from rankplane.compiler.models.quantise import quantise
from rankplane.compiler.models.whole import open_whole
from rankplane.contract.errors import InvalidError
from rankplane.engine.models.inputs import select_rows
from tests.support.graphs import Graph, deepfm, layout_for, run_exported, samples_for


def quantised(folder, out, **options):
    layout = layout_for(folder)
    return quantise(folder, out, layout, samples_for(layout, *[20] * 30, seed=5), **options)


def error(result, original):
    sample = result.sample(100)
    return np.abs(result.model.score(sample)[0] - open_whole(original).score(result.layout, sample)[0]).max()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return deepfm(tmp_path_factory.mktemp("original"))


@pytest.fixture(scope="module")
def int8(prepared, original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    assert quantised(original, folder) == ["int8: 2 matrix products, with ranges from 600 rows."]
    return prepared(folder)


def test_an_int8_model_still_splits_and_multiplies_in_integers(int8, original):
    assert int8.report.item_share > 0.2
    assert int8.operators().count("MatMulIntegerToFloat") == 2
    assert 0 < error(int8, original) < 0.02


def test_an_int8_score_does_not_depend_on_its_batch(int8):
    sample = int8.sample(40)
    alone = [int8.model.score(select_rows(sample, np.array([row])))[0][0] for row in range(40)]
    np.testing.assert_allclose(int8.model.score(sample)[0], alone, atol=1e-6)


def test_an_int8_model_is_ordinary_onnx(int8):
    sample = int8.sample()
    np.testing.assert_allclose(
        int8.model.score(sample)[0], run_exported(int8.folder, int8.layout, sample)[0].ravel(), atol=5e-3
    )


def test_one_huge_column_does_not_round_the_others_away(prepared, tmp_path):
    graph = Graph()
    price = graph.Mul(graph.input("item_price", 1, dtype="f4"), 1000.0)
    joined = graph.Concat(graph.embedded("cross_a", width=40), price, axis=1)
    weights = graph.rng.standard_normal((32, 41)) / [*[6] * 40, 6000]
    graph.save(
        tmp_path / "model", ctr=graph.Sigmoid(graph.dense(graph.Relu(graph.Gemm(joined, weights, transB=1)), 32, 1))
    )
    quantised(tmp_path / "model", tmp_path / "int8")
    assert error(prepared(tmp_path / "int8"), tmp_path / "model") < 0.01


def test_fp16_halves_the_tables_but_for_streaming_ones(prepared, tmp_path):
    original = deepfm(tmp_path / "model", "streaming: [item_a.table]")
    assert quantised(original, tmp_path / "half", int8=False, fp16_tables=True)[0].startswith(
        "fp16: 11 embedding tables"
    )
    tables = [each for each in onnx.load(tmp_path / "half/model.onnx").graph.initializer if each.name.endswith("table")]
    assert [each.name for each in tables if each.data_type != onnx.TensorProto.FLOAT16] == ["item_a.table"]
    result = prepared(tmp_path / "half")
    assert result.report.lookups_after == 2
    assert 0 < error(result, original) < 1e-3


@pytest.mark.parametrize("name", ["towers-dynamo", "one-row-traced", "wide-deep-tf2onnx", "lightgbm"])
def test_a_trainers_export_survives_both_options(prepared, exports, tmp_path, name):
    quantised(exports / name, tmp_path, fp16_tables=True)
    result = prepared(tmp_path)
    assert result.report.split
    assert error(result, exports / name) < 0.01


def test_int8_needs_requests(original, tmp_path):
    with pytest.raises(InvalidError, match=r"Add warmup\.jsonl"):
        quantise(original, tmp_path, layout_for(original), [])
