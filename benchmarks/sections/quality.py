"""What int8 costs on real clicks."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import yaml
from google.protobuf import json_format

from benchmarks.bench import Bench
from benchmarks.clients import rank
from benchmarks.kept import fingerprint, keep
from benchmarks.results import NotRunError
from rankplane.bundles.evaluation import auc
from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.contract.release import Release
from rankplane.contract.sources import Items

_RECIPE = Path(__file__).parents[2] / "examples/kuairand"


def quality(bench: Bench) -> None:
    """int8 on KuaiRand"""
    data = bench.settings.kuairand
    if data is None:
        raise NotRunError("give the folder of KuaiRand-Pure as --kuairand.")

    def train(folder: Path) -> None:
        subprocess.run([sys.executable, "-B", _RECIPE / "train.py", data, folder], check=True)

    recipe = fingerprint(*_RECIPE.glob("*.py"), _RECIPE / "features.yaml")
    trained = keep(f"kuairand-{recipe}", train)
    cases = list(map(json.loads, (trained / "held-out.jsonl").read_text().splitlines()))[: 10 * bench.sizes.requests]
    requests = [json_format.ParseDict(case["request"], RankRequest()) for case in cases]
    labels = np.concatenate([case["labels"] for case in cases]).astype(bool)
    spec = yaml.safe_load((_RECIPE / "service.yaml").read_text().replace("../", f"{trained}/"))["spec"]
    served = []
    for name, options in {"kuairand": [], "kuairand-int8": ["--int8", "--data", trained / "rows.parquet"]}.items():
        bundle = bench.bundle(name, trained / "model", *options)
        spec["scenes"][0]["nodes"][-1]["model"] = {"bundle": name}
        content = {"format": 1, "scenes": spec["scenes"], "stores": spec["stores"], "bundles": bundle}
        with bench.ranker(Release.model_validate(content), Items.model_validate(spec["items"])) as pod:
            served.append(auc(np.concatenate([answer.scores for answer in rank(pod, requests)]), labels))
    note = f"on {len(labels):,} held-out impressions, scored through gRPC"
    bench.record("Change in AUC from int8", abs(served[1] - served[0]), at_most=0.002, note=note)
