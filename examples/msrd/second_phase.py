"""The part of adding a second phase that is the same for any cross-encoder: its files, and the scores to expect."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet as pq

HERE = Path(__file__).parent
# As in reranker/features.yaml and reranker/service.yaml.
MAX_LENGTH, KEPT = 128, 20


def copy_settings(out: Path) -> None:
    for name in ("features.yaml", "model.yaml"):
        shutil.copyfile(HERE / "reranker" / name, out / "reranker" / name)
    shutil.copyfile(HERE / "reranker/service.yaml", out / "resources/service.yaml")


def contenders(first_scores: list[float | None]) -> list[int]:
    """The first phase's best, and any that tie with the last of them in float32."""
    known = {place: score for place, score in enumerate(first_scores) if score is not None}
    lowest = min(sorted(known.values(), reverse=True)[:KEPT], default=0)
    return [place for place, score in known.items() if score >= lowest - 1e-6]


def write_expected(out: Path, queries: int, score: Callable[[str, str], float]) -> int:
    """Of so many held-out queries, evenly spread. `score` takes a query and a document."""
    movies = pq.read_table(out / "movies.parquet", columns=["id", "title", "overview"]).to_pylist()
    documents = {each["id"]: " ".join(filter(None, (each["title"], each["overview"]))) for each in movies}
    held_out = (out / "held-out.jsonl").read_bytes().splitlines()
    cases = list(map(json.loads, held_out[:: max(1, len(held_out) // queries)][:queries]))
    with (out / "reranked.jsonl").open("w", encoding="utf-8") as lines:
        for case in cases:
            query, keys = case["request"]["context"]["query"]["text"], case["request"]["itemKeys"]
            case["reranked"] = [None] * len(keys)
            for place in contenders(case["offline"]):
                case["reranked"][place] = score(query, documents[keys[place]])
            print(json.dumps(case), file=lines)
    return len(cases)
