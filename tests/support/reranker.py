"""A cross-encoder small enough to work out with numpy, and a tokenizer.json like BERT's."""

import json

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper
from tokenizers import Tokenizer

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
BERT = {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]}
MODEL = """
<ir_version: 9, opset_import: ["" : 17]>
reranker (int64[rows, tokens] input_ids, int64[rows, tokens] attention_mask, int64[rows, tokens] token_type_ids)
    => (float[rows, 1] logits) {
    axis = Constant <value_ints = [1]> ()
    weights = Gather(by_word, input_ids)
    factors = Gather(by_type, token_type_ids)
    present = Cast <to = 1> (attention_mask)
    weighted = Mul(weights, factors)
    masked = Mul(weighted, present)
    logits = ReduceSum(masked, axis)
}
"""
BY_WORD, BY_TYPE = np.sin(np.arange(1, 65, dtype=np.float32)), np.array([1, -0.3], np.float32)


def write_tokenizer(folder, words, max_length, post_processor=BERT):
    """Of up to 60 words. Returns the library's own, set to cut at max_length and pad to the longest."""
    vocabulary = {word: id_ for id_, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "[PAD]", *words])}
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
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def write_model(folder):
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.extend(map(numpy_helper.from_array, (BY_WORD, BY_TYPE), ("by_word", "by_type")))
    onnx.save(model, folder / "model.onnx")


def by_the_library(tokenizer, query, documents):
    encoded = tokenizer.encode_batch([(query, document) for document in documents])
    return [np.array([getattr(each, name) for each in encoded]) for name in ("ids", "attention_mask", "type_ids")]


def expected_scores(tokenizer, query, documents):
    ids, mask, types = by_the_library(tokenizer, query, documents)
    return (BY_WORD[ids] * BY_TYPE[types] * mask).sum(axis=1)
