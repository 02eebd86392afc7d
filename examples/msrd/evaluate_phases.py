"""Sends each query and its ids to each scene, checks the reranker's scores against its library's, and gives NDCG@10.

python evaluate_phases.py OUT/reranked.jsonl --target 127.0.0.1:9000
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from second_phase import KEPT

from rankplane import Client, RankplaneError, RankResult

SCENES = ("search", "reranked", "fused")
TOLERANCE = 1e-4
DEPTH = 10
DISCOUNTS = 1 / np.log2(np.arange(DEPTH) + 2)


def ndcg(labels: list[int], order: list[int]) -> float:
    shown, best = [labels[position] for position in order], sorted(labels, reverse=True)[:DEPTH]
    return float(DISCOUNTS[: len(shown)].dot(shown) / DISCOUNTS[: len(best)].dot(best))


def rank(client: Client, scene: str, request: dict) -> RankResult:
    """A busy machine may degrade an answer, which says nothing of the model, so such a request is sent again."""
    for _ in range(4):
        context = {"query": request["context"]["query"]["text"]}
        result = client.rank(request["itemKeys"], context=context, scene=scene, top=DEPTH)
        if not result.provenance.degradation:
            return result
    sys.exit(f"The scene {scene} keeps giving degraded answers. The machine may be too busy.")


def differences(case: dict, result: RankResult) -> list[float]:
    """Exits unless the reranker scored the first phase's best, and only those."""
    scored = sorted({*range(len(result.scores))} - {*result.defaulted})
    known = sum(score is not None for score in case["offline"])
    if len(scored) != min(known, KEPT) or any(case["reranked"][position] is None for position in scored):
        sys.exit(f"The second phase did not get the first one's best {KEPT} for {case['request']['context']}.")
    return [abs(result.scores[position] - case["reranked"][position]) for position in scored]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reranked", type=Path)
    parser.add_argument("--target", default="127.0.0.1:9000")
    arguments = parser.parse_args()
    try:
        cases = list(map(json.loads, arguments.reranked.read_bytes().splitlines()))
        with Client(arguments.target, timeout=60) as client:
            results = {scene: [rank(client, scene, case["request"]) for case in cases] for scene in SCENES}
    except (OSError, RankplaneError) as error:
        sys.exit(str(error))

    apart = np.concatenate([differences(*each) for each in zip(cases, results["reranked"], strict=True)])
    # A query with no relevant movie has no NDCG.
    judged = [number for number, case in enumerate(cases) if any(case["labels"])]
    gains = {scene: [ndcg(cases[at]["labels"], results[scene][at].order) for at in judged] for scene in SCENES}
    summary = {
        "queries": len(cases),
        "pairs": len(apart),
        "largestDifference": float(apart.max()),
        "queriesWithRelevant": len(judged),
        "ndcgAt10": {scene: float(np.mean(gains[scene])) for scene in SCENES},
        "standardErrorOfChange": {
            scene: float(np.subtract(gains[scene], gains[SCENES[0]]).std() / len(judged) ** 0.5) for scene in SCENES[1:]
        },
    }
    print(json.dumps(summary, indent=2))
    if not apart.max() <= TOLERANCE:
        sys.exit("The served scores are not those of the model's own library.")


if __name__ == "__main__":
    main()
