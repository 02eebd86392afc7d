"""A small DIN: each candidate attends over the user's history."""

import numpy as np
import onnx
from onnx import numpy_helper

from rankplane.bundles.trial import plan_without_service
from rankplane.compiler.features.file import read_features
from rankplane.compiler.models.normalise import read_signature

BUCKETS, LENGTH = 64, 50

_FEATURES = f"""
version: din-1
features:
  - {{name: history, op: hash, input: request.history, buckets: {BUCKETS}, maxLength: {LENGTH}}}
  - {{name: target, op: hash, input: item.item_id, buckets: {BUCKETS}}}
  - {{name: bid, op: identity, input: candidate.bid}}
"""
_GRAPH = f"""
<ir_version: 9, opset_import: ["": 17]>
din (int64[N, {LENGTH}] history, int64[N, 1] target, float[N, 1] bid) => (float[N, 1] ctr) <int64[1] one = {{1}}> {{
    seen = Gather(table, history)
    offered = Gather(table, target)
    product = Mul(seen, offered)
    affinity = MatMul(product, attention)
    weights = Softmax<axis = 1>(affinity)
    weighted = Mul(product, weights)
    interest = ReduceSum<keepdims = 0>(weighted, one)
    taste = MatMul(interest, head)
    logit = Add(taste, bid)
    ctr = LAST(logit)
}}
"""


def write_din(folder, seed=0, last="Sigmoid"):
    """`last="Softmax<axis = 0>"` makes each score depend on the other candidates."""
    random = np.random.default_rng(seed)
    model = onnx.parser.parse_model(_GRAPH.replace("LAST", last))
    for name, shape in {"table": (BUCKETS, 8), "attention": (8, 1), "head": (8, 1)}.items():
        model.graph.initializer.append(numpy_helper.from_array(random.normal(0, 0.6, shape).astype("f4"), name))
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    (folder / "features.yaml").write_text(_FEATURES)
    return folder


def read_plan(folder):
    """The signature and the feature plan."""
    signature = read_signature(folder)
    return signature, plan_without_service(read_features(folder / "features.yaml"), signature)
