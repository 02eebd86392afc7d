"""Writes the workload: `python -m benchmarks.ads104.generate FOLDER [ITEMS [REQUESTS]]`."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import yaml
from google.protobuf import json_format

from benchmarks.ads104.data import CANDIDATES, Sampler
from benchmarks.ads104.features import all_features, is_input
from benchmarks.ads104.model import write_deepfm
from benchmarks.ads104.reference import joined, model_inputs

ITEMS, REQUESTS = 1_000_000, 2000
_ONE_SCORED_IN = 20


def generate(folder: Path, item_count: int = ITEMS, request_count: int = REQUESTS) -> None:
    """The model and the users are the same at every size."""
    features, model = all_features(), folder / "model/model.onnx"
    model.parent.mkdir(parents=True, exist_ok=True)
    write_deepfm([feature for feature in features if is_input(feature)], model)
    with model.with_name("features.yaml").open("w") as file:
        yaml.safe_dump({"version": "ads104", "features": features}, file, default_flow_style=None, sort_keys=False)

    sampler = Sampler()
    users, items = sampler.users(), sampler.items(item_count)
    requests = sampler.requests(items, request_count)
    pq.write_table(users, folder / "users.parquet")
    pq.write_table(items, folder / "items.parquet")
    _write_lines(folder / "requests.jsonl", [json_format.MessageToDict(request) for request in requests])

    scored = requests[: max(1, request_count // _ONE_SCORED_IN)]
    inputs = model_inputs(features, joined(scored, users, items))
    scores = onnxruntime.InferenceSession(model).run(None, inputs)[0].reshape(len(scored), CANDIDATES).tolist()
    expected = [{"requestId": each.request_id, "scores": own} for each, own in zip(scored, scores, strict=True)]
    _write_lines(folder / "expected.jsonl", expected)
    by_request: dict[str, Any] = {name: ids.reshape(len(scored), CANDIDATES, -1) for name, ids in inputs.items()}
    np.savez(folder / "tensors.npz", **by_request)


def _write_lines(path: Path, documents: list[dict[str, Any]]) -> None:
    path.write_text("".join(f"{json.dumps(document)}\n" for document in documents))


if __name__ == "__main__":
    generate(Path(sys.argv[1]), *map(int, sys.argv[2:]))
