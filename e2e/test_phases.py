"""The example with two phases gives a caller in the cluster the order that its scorer gives in process."""

import json

from e2e.cluster import EXAMPLES, NAMESPACE, SMALL, Service, example, until
from e2e.traffic import CALLER
from rankplane import Scorer

ITEMS, TOP = 3000, 20
SCRIPT = f"""
from rankplane import Client
with Client("phases-headless.{NAMESPACE}.svc:9000", timeout=30) as client:
    result = client.rank(range({ITEMS}), user_id="u3", top={TOP})
print([result.provenance.degradation, len(result.defaulted), result.top])
"""


def test_one_call_filters_ranks_and_orders(cluster):
    cluster.kubectl("apply", "-f", EXAMPLES / "phases/bundles.yaml")
    cluster.apply(example("phases/service.yaml", **SMALL))
    with Scorer(EXAMPLES / "phases") as scorer:
        expected = scorer.rank(range(ITEMS), user_id="u3", top=TOP).top
    Service(cluster, "phases").wait_until_settled()

    def full_answer():
        degradation, *answer = json.loads(
            cluster.kubectl("exec", CALLER, "--", "python", "-c", SCRIPT, check=False).stdout or "[1]"
        )
        return not degradation and answer

    assert until(full_answer, "a full answer") == [ITEMS - 200, expected]
    assert len(expected) == TOP
