"""The example shop's program, and how little Python a request to it runs."""

import asyncio
import sys
from pathlib import Path

import pytest

from rankplane import Scorer
from rankplane.contract.ranker_pb2 import RankRequest, RankResponse
from rankplane.contract.request_json import parse_request

EXAMPLES = Path(__file__).parents[2] / "examples"


class GrpcContext:
    """gRPC's own is compiled, so asking it is no call of Python."""

    time_remaining = type(None)


@pytest.fixture(scope="module")
def shop():
    with Scorer(EXAMPLES / "shop.yaml", EXAMPLES / "bundles.yaml") as scorer:
        yield scorer._call.__self__


def test_the_program_names_each_step_and_where_python_comes_in(shop):
    lines = str(shop._ranker.reconciler.routes.stable.scenes["feed"].schedule.program).splitlines()
    steps = [line for line in lines if not line.startswith(" ")]
    assert steps == ["user: fetch", "item: lookup", "ctr: request", "ctr: candidates", "score: formula"]
    assert any("kernel find_rows" in line for line in lines) and "call-out rank" in lines[-1]


def test_a_request_makes_at_most_fifty_calls_of_python(shop):
    request = parse_request(RankRequest, (EXAMPLES / "shop/requests.jsonl").read_bytes().splitlines()[0])
    handler, payload = shop._ranker.methods["Rank"].unary_unary, request.SerializeToString()

    async def calls_of_a_request():
        """Until one is answered without a wait, as on an idle pod, but not the first or one sampled for coverage."""
        for _ in range(500):
            await asyncio.sleep(0.002)
            reply = RankResponse.FromString(await counted(handler(payload, GrpcContext()), calls := []))
            assert not reply.provenance.degradation and len(reply.scores) == len(request.item_ids)
            if "Score.__call__" in calls and not {"publish_coverage", "_Spares.__init__", "_doubts"} & set(calls):
                break
        return calls

    calls = shop._wait_for(calls_of_a_request())
    assert "Score.__call__" in calls and len(calls) <= 50, " ".join(calls)


async def counted(answer, calls):
    def count(frame, event, _):
        if event == "call" and "/asyncio/" not in frame.f_code.co_filename:  # A pod's loop is compiled, as gRPC is.
            calls.append(frame.f_code.co_qualname)

    sys.setprofile(count)
    try:
        return await answer
    finally:
        sys.setprofile(None)
