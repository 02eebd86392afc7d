"""Text rerankers: pairs as the tokenizers library builds them, and a small model from its folder to its scores."""

import json
import random
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from onnx import numpy_helper
from tokenizers import Tokenizer

from rankplane import Scorer
from rankplane.bundles.build import build_bundle
from rankplane.columns import ModelInput, Scope
from rankplane.compiler.features.audit import Audit
from rankplane.compiler.features.file import read_features
from rankplane.compiler.features.plan import Source, compile_plan
from rankplane.contract.errors import InvalidError
from rankplane.engine.models.inputs import model_feeds

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "a", "b", "red", "shoe", "##s", "hat", "cafe", ","]
BERT = {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]}
ROBERTA = BERT | {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
NAMES = ("ids", "mask", "types")
MODEL = """
<ir_version: 9, opset_import: ["" : 17]>
reranker (int64[rows, tokens] ids, int64[rows, tokens] mask, int64[rows, tokens] types) => (float[rows] score) {
    axis = Constant <value_ints = [1]> ()
    weights = Gather(by_word, ids)
    factors = Gather(by_type, types)
    present = Cast <to = 1> (mask)
    weighted = Mul(weights, factors)
    masked = Mul(weighted, present)
    score = ReduceSum <keepdims = 0> (masked, axis)
}
"""
BY_WORD, BY_TYPE = np.sqrt(np.arange(1, len(WORDS) + 1, dtype=np.float32)), np.array([1, -0.3], np.float32)


def write_folder(folder, max_length, post_processor=BERT):
    """Returns the library's own tokenizer, set to do the same."""
    vocabulary = {word: id_ for id_, word in enumerate(WORDS)}
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 99}
    normalizer = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    definition = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": max_length, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": "BatchLongest", "direction": "Right", "pad_to_multiple_of": None}
        | {"pad_id": 3, "pad_type_id": 0, "pad_token": "[PAD]"},
        "added_tokens": [],
        "normalizer": {"type": "BertNormalizer", **normalizer},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": post_processor,
        "decoder": None,
        "model": {"type": "WordPiece", "vocab": vocabulary, **model},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    features = [
        {"name": "ids", "op": "text_pair", "inputs": ["request.q", "item.title", "item.body"], "maxLength": max_length},
        {"name": "mask", "op": "token_mask", "input": "ids"},
        {"name": "types", "op": "token_types", "input": "ids"},
    ]
    (folder / "features.yaml").write_text(yaml.safe_dump({"version": "1", "features": features}))
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def text(rng, most):
    return " ".join(rng.choices(["Red", "shoes", "hat,", "Café", "other"], k=rng.randrange(most)))


def catalogue(rng, rows):
    titles, bodies = ([text(rng, most) or None for _ in range(rows)] for most in (4, 12))
    documents = [" ".join(filter(None, parts)) for parts in zip(titles, bodies, strict=True)]
    return pa.table({"id": range(rows), "title": titles, "body": bodies}), documents


def by_the_library(tokenizer, query, documents):
    encoded = tokenizer.encode_batch([(query, document) for document in documents])
    return [np.array([getattr(each, name) for each in encoded]) for name in ("ids", "attention_mask", "type_ids")]


@pytest.mark.parametrize(("max_length", "post_processor"), [(12, BERT), (13, BERT), (64, BERT), (13, ROBERTA)])
def test_pairs_are_the_librarys_own(tmp_path, max_length, post_processor):
    tokenizer, rng = write_folder(tmp_path, max_length, post_processor), random.Random(0)
    (items, documents), file = catalogue(rng, 30), read_features(tmp_path / "features.yaml")
    inputs = [ModelInput(name, np.dtype(np.int64), (None, None)) for name in NAMES]
    plan = compile_plan(file, inputs, {"request": Source(Scope.REQUEST), "item": Source(Scope.ITEM, items.schema)})
    assert plan.item_operands.fields == ["body", "title"]
    columns, audit = {name: items[name].combine_chunks() for name in ("title", "body")}, Audit(file)
    for query in (text(rng, 12) for _ in range(20)):
        sample = plan.sample({"request": {"q": query}, "item": columns}, 30)
        feeds = model_feeds(inputs, plan.layout, sample.blocks, 30)
        for name, expected in zip(NAMES, by_the_library(tokenizer, query, documents), strict=True):
            np.testing.assert_array_equal(feeds[name], expected, name)
        rows = pa.record_batch({"request.q": [query] * 30} | {f"item.{name}": each for name, each in columns.items()})
        audit.add(rows, plan.named(sample), rows["request.q"])
    assert [(each.rows, each.different) for each in audit.findings.values()] == [(600, 0)] * 3


def test_a_reranker_scores_from_a_query_and_ids(tmp_path):
    (folder := tmp_path / "model").mkdir()
    tokenizer, (items, documents) = write_folder(folder, 24), catalogue(random.Random(1), 200)
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.extend(map(numpy_helper.from_array, (BY_WORD, BY_TYPE), ("by_word", "by_type")))
    onnx.save(model, folder / "model.onnx")
    pq.write_table(items, tmp_path / "items.parquet")
    built = build_bundle(folder, "reranker", tmp_path / "bundle")
    assert built.manifest.processor_version == 2 and "tokenizer.json" in built.manifest.files

    nodes = [{"name": "text", "model": {"bundle": "reranker"}}]
    scenes = [{"name": "text", "nodes": nodes}, {"name": "time", "nodes": nodes, "score": "age(0) > 1.7e9"}]
    spec = {"items": {"uri": "items.parquet", "key": "id"}, "scenes": scenes}
    service = {"apiVersion": "rankplane.dev/v1alpha1", "kind": "RankService", "metadata": {"name": "s"}, "spec": spec}
    (tmp_path / "service.yaml").write_text(yaml.safe_dump_all([built.resource, service]))
    with Scorer(tmp_path / "service.yaml") as scorer:
        scores = scorer.rank(range(200), context={"q": "red shoes"}).scores
        assert list(scorer.rank([0], scene="time").scores) == [1]
        assert list(scorer.rank([0], scene="time", context={"_time": 5}).scores) == [0]
    ids, mask, types = by_the_library(tokenizer, "red shoes", documents)
    np.testing.assert_allclose(scores, (BY_WORD[ids] * BY_TYPE[types] * mask).sum(axis=1), atol=1e-5)


def test_mistakes_are_named(tmp_path):
    write_folder(tmp_path, 12)
    sources = {"request": Source(Scope.REQUEST), "item": Source(Scope.ITEM)}
    with pytest.raises(InvalidError, match=r"up to 12 tokens a row, and the model's input has the shape \[any, 8\]"):
        narrow = ModelInput("ids", np.dtype(np.int64), (None, 8))
        compile_plan(read_features(tmp_path / "features.yaml"), [narrow], sources)
    write_folder(tmp_path, 4)
    with pytest.raises(InvalidError, match="must be at least 5"):
        read_features(tmp_path / "features.yaml")
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(InvalidError, match=r"tokenizer\.json is not a usable"):
        read_features(tmp_path / "features.yaml")
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(InvalidError, match=r"tokenizer\.json cannot be read"):
        read_features(tmp_path / "features.yaml")


def test_the_library_is_imported_only_for_a_bundle_that_needs_it():
    code = "import sys, rankplane.compiler.features.plan; sys.exit('tokenizers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
