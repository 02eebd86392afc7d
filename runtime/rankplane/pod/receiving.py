"""Bounds the messages that gRPC is receiving. Left alone, it takes in every call's at once, however many there are.

A message's size is unknown until it has all come. So calls take turns, each of which may bring the largest message,
and flow control keeps the others' bytes with their senders. An ordinary call's turn lasts one round of the loop.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError, Message

from rankplane.pod.memory import RequestMemory

Call = grpc.aio.ServicerContext[Any, Any]

# What a caller may send of a message before its turn.
_WINDOW_BYTES = 64 << 10
# gRPC cancels the calls past this many that the loop has yet to accept. Its default of 1,000 is one short stall.
_MOST_CALLS_INSIDE_GRPC = 10_000
# While calls wait and no turn ends for this long, senders have stalled, and lose their turns.
_STALL_SECONDS = 0.25
_SLOW_SECONDS, _LONGEST_SECONDS = 1.0, 10.0
# Health checks and reflection have turns of their own, so that a flood of requests cannot fail a liveness probe.
_QUERY_TURNS, _LARGEST_QUERY_BYTES = 2, 4096


class Receiver:
    """Only the loop calls it."""

    def __init__(self, memory: RequestMemory, refused: Callable[[grpc.StatusCode], None]) -> None:
        self._memory, self._refused = memory, refused
        self._receiving: dict[Call, float] = {}
        """When each one's turn began, the oldest first."""
        self._waiting: dict[Call, asyncio.Future[bool]] = {}
        self._queries: set[Call] = set()
        self._most_waiting = memory.total_bytes // 16 // _WINDOW_BYTES
        self._turn_ended = 0.0
        self._watch: asyncio.TimerHandle | None = None
        self._interrupted: dict[Call, asyncio.Task[Exception]] = {}

    def server_options(self) -> list[tuple[str, int]]:
        unaccepted = min(self._memory.total_bytes // 4 // _WINDOW_BYTES, _MOST_CALLS_INSIDE_GRPC)
        return [
            ("grpc.max_receive_message_length", self._memory.max_message_bytes),
            ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
            ("grpc.http2.bdp_probe", 0),  # which would widen the window to megabytes
            ("grpc.server.max_pending_requests", unaccepted),
            ("grpc.server.max_pending_requests_hard_limit", unaccepted),
        ]

    def in_turns(self, method: Any) -> Any:
        """A unary method as a streaming one, which is the same on the wire and reads its message when it chooses."""

        parse = method.request_deserializer or bytes

        async def answer(_: Any, call: Call) -> Any:
            if (message := await self._receive(call)) is grpc.aio.EOF:
                await _refuse_empty(call)
            answering, message = method.unary_unary(parse(message), call), None  # It may let go of a large one.
            return await answering

        return grpc.stream_unary_rpc_method_handler(answer, None, method.response_serializer)

    async def query(self, kind: type[Message], call: Call) -> Any:
        """The one message of a health check."""
        if (message := await anext(self.queries(kind, call), None)) is None:
            await _refuse_empty(call)
        return message

    async def queries(self, kind: type[Message], call: Call) -> AsyncIterator[Any]:
        while (payload := await self._receive(call, is_query=True)) is not grpc.aio.EOF:
            try:
                query = kind.FromString(payload) if len(payload) <= _LARGEST_QUERY_BYTES else None
            except DecodeError:
                query = None
            del payload  # The refusal's traceback would keep it.
            if query is None:
                await call.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the request is not a short {kind.__name__}")
            yield query

    async def _receive(self, call: Call, is_query: bool = False) -> Any:
        if is_query and len(self._queries) < _QUERY_TURNS:
            self._queries.add(call)
        try:
            if self._receiving and call not in self._queries and not self._has_a_turn():
                await self._wait(call)
            else:
                self._begin(call)
            message = await call.read()
            if call in self._interrupted:
                raise await self._interrupted[call]
            self._memory.count_received(len(message) if message else 0)
            return message
        finally:
            self._interrupted.pop(call, None)
            self._queries.discard(call)
            self._waiting.pop(call, None)
            self._end(call)

    def _has_a_turn(self) -> bool:
        return self._memory.can_receive(len(self._receiving) + 1)

    def _begin(self, call: Call) -> None:
        self._receiving[call] = time.monotonic()
        self._memory.receiving = len(self._receiving)
        if self._watch is None:
            self._watch = asyncio.get_running_loop().call_later(_STALL_SECONDS, self._end_stalled_turns)

    def _end(self, call: Call) -> None:
        """The newest goes next, so that ordinary calls do not queue behind a burst of large ones."""
        if self._receiving.pop(call, None) is None:
            return
        self._memory.receiving, self._turn_ended = len(self._receiving), time.monotonic()
        while self._waiting and self._has_a_turn():
            newest, turn = self._waiting.popitem()
            if not turn.done():
                self._begin(newest)
                turn.set_result(True)

    async def _wait(self, call: Call) -> None:
        self._waiting[call] = turn = asyncio.get_running_loop().create_future()
        if len(self._waiting) > self._most_waiting:
            oldest = self._waiting.pop(next(iter(self._waiting)))
            if not oldest.done():
                oldest.set_result(False)
        if not await turn:
            await self._refuse(call, "this pod is receiving too many large messages. Try another.")

    def _end_stalled_turns(self) -> None:
        self._watch, now = None, time.monotonic()
        is_stuck = bool(self._waiting) and now - self._turn_ended > _STALL_SECONDS
        for place, (call, began) in enumerate(list(self._receiving.items())):
            # The oldest goes first, and alone unless others are slow too.
            allowed = (_SLOW_SECONDS if place else _STALL_SECONDS) if is_stuck else _LONGEST_SECONDS
            if now - began > allowed:
                self._end(call)
                self._interrupted[call] = asyncio.create_task(self._interrupt(call))
        if self._receiving and self._watch is None:
            self._watch = asyncio.get_running_loop().call_later(_STALL_SECONDS, self._end_stalled_turns)

    async def _interrupt(self, call: Call) -> Exception:
        """That ends the read in the call's own task, and gRPC wants that task to raise this very error."""
        try:
            await self._refuse(call, "the message was too slow to arrive. Try again.")
        except Exception as refusal:
            return refusal

    async def _refuse(self, call: Call, message: str) -> NoReturn:
        self._refused(grpc.StatusCode.UNAVAILABLE)
        await call.abort(grpc.StatusCode.UNAVAILABLE, message)


async def _refuse_empty(call: Call) -> NoReturn:
    await call.abort(grpc.StatusCode.INTERNAL, "the call brought no message")
