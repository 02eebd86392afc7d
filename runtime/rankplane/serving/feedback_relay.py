"""Sends feedback on to the rankers that have run the candidate in shadow, in batches that nobody waits for.

Feedback does not say which pod served its request, so each of them gets all of it and picks out its own.
"""

import asyncio
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any

import grpc
from prometheus_client.core import Metric

from rankplane.contract.pod import TlsSettings
from rankplane.contract.ranker_pb2 import FeedbackRequest, Outcome
from rankplane.pod.peers import Peers
from rankplane.serving.forwarding import SERVICE
from rankplane.telemetry.state import counter

METHOD = "SharedFeedback"
"""It takes a FeedbackRequest. Only pods call it, so the public proto leaves it out."""

_BATCH_SECONDS, _BATCH_BYTES = 0.25, 1 << 20
_CALL_SECONDS, _CLOSE_SECONDS = 5.0, 1.0
# Bounds what is held for a pod that does not answer.
_CALLS_A_TARGET = 32


class FeedbackRelay:
    """Only the loop calls it."""

    def __init__(self, tls: TlsSettings | None) -> None:
        self._tls = tls
        self._peers: dict[str, Peers] = {}
        """One for each target, so that a channel closes when its pod has gone."""
        self._calls: dict[str, set[asyncio.Task[None]]] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._batch = bytearray()
        self._timer: asyncio.TimerHandle | None = None
        self._failures = 0

    @property
    def has_targets(self) -> bool:
        return bool(self._peers)

    def follow(self, targets: Sequence[str]) -> None:
        for target in self._peers.keys() - targets:
            _start(self._peers.pop(target).close(), self._closing)
            del self._calls[target]
        for target in targets:
            if target not in self._peers:
                self._peers[target], self._calls[target] = Peers(self._tls), set()
            self._peers[target].follow_rotation()

    def share(self, outcome: Outcome) -> None:
        # Protobuf reads messages that are joined end to end as one.
        self._batch += FeedbackRequest(outcomes=[outcome]).SerializeToString()
        if len(self._batch) > _BATCH_BYTES:
            self._flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_BATCH_SECONDS, self._flush)

    def metrics(self) -> Iterator[Metric]:
        meaning = "Batches of feedback that did not reach a pod with shadow predictions."
        yield counter("feedback_relay_failures", meaning, (), [((), self._failures)])

    async def close(self) -> None:
        self._flush()
        if calls := [call for calls in self._calls.values() for call in calls]:
            await asyncio.wait(calls, timeout=_CLOSE_SECONDS)
        self.follow(())
        await asyncio.gather(*self._closing)

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        batch, self._batch, self._timer = bytes(self._batch), bytearray(), None
        for target, calls in self._calls.items() if batch else ():
            if len(calls) < _CALLS_A_TARGET:
                _start(self._send(self._peers[target].pod([target]), batch), calls)
            else:
                self._failures += 1

    async def _send(self, channel: grpc.aio.Channel, batch: bytes) -> None:
        try:
            send: Any = channel.unary_unary(f"/{SERVICE}/{METHOD}")
            await send(batch, timeout=_CALL_SECONDS, wait_for_ready=True)
        except (grpc.aio.AioRpcError, grpc.aio.UsageError):
            self._failures += 1


def _start(work: Coroutine[Any, Any, None], running: set[asyncio.Task[None]]) -> None:
    task = asyncio.create_task(work)
    running.add(task)
    task.add_done_callback(running.discard)
