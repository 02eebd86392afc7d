"""The Feedback call. Any pod may receive it, and passes it on to those that hold shadow predictions."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

from rankplane.contract.errors import concerning
from rankplane.contract.ranker_pb2 import FeedbackRequest, FeedbackResponse
from rankplane.engine.request import MAX_OUTCOMES, check_limit
from rankplane.serving.calls import Call
from rankplane.serving.feedback_relay import FeedbackRelay
from rankplane.serving.recorder import Recorder
from rankplane.telemetry.outcomes import check_outcome

T = TypeVar("T")

# Requests are served between turns. Merely looking an outcome up is far cheaper than counting it.
_OUTCOMES_A_TURN, _LOOKUPS_A_TURN = 8, 256


class Feedback:
    def __init__(self, recorder: Recorder, relay: FeedbackRelay) -> None:
        self._recorder, self._relay = recorder, relay

    async def receive(self, request: FeedbackRequest, _: Call) -> bytes:
        """All or nothing, so that a caller can correct a batch and send it again."""
        check_limit("outcomes", len(request.outcomes), MAX_OUTCOMES, "entries")
        async for number, outcome in _in_turns(enumerate(request.outcomes), 2 * _OUTCOMES_A_TURN):
            with concerning(f"outcomes[{number}]"):
                check_outcome(outcome)
        ledger, metrics, dumper = self._recorder.ledger, self._recorder.metrics, self._recorder.dumper
        dumped = []
        async for outcome in _in_turns(request.outcomes, _OUTCOMES_A_TURN):
            if ledger.record_outcome(outcome):
                metrics.observe_outcome(outcome)
            if self._relay.has_targets and outcome.positions and ledger.may_be_shadowed(outcome):
                self._relay.share(outcome)
            if dumper and dumper.wants_feedback(outcome):
                dumped.append(outcome)
        if dumper and dumped:
            dumper.offer_feedback(dumped)
        return FeedbackResponse().SerializeToString()

    async def receive_shared(self, request: FeedbackRequest, _: Call) -> bytes:
        """From another ranker, which has counted it for everything but the paired loss."""
        ledger = self._recorder.ledger
        own = [outcome async for outcome in _in_turns(request.outcomes, _LOOKUPS_A_TURN) if ledger.may_pair(outcome)]
        async for outcome in _in_turns(own, _OUTCOMES_A_TURN):
            check_outcome(outcome)
            ledger.pair_outcome(outcome)
        return FeedbackResponse().SerializeToString()


async def _in_turns(items: Iterable[T], size: int) -> AsyncIterator[T]:
    for number, item in enumerate(items, 1):
        yield item
        if number % size == 0:
            await asyncio.sleep(0)
