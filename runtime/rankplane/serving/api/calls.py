"""What every gRPC call has in common: its deadline, its memory, and the status that each kind of error gets."""

import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from rankplane.contract.errors import RankplaneError, RequestError, TooLargeError, UnavailableError
from rankplane.contract.message_size import SMALL_MESSAGE_BYTES, SMALL_MESSAGE_TIMES, footprint, small_footprint
from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.engine.request import WITHIN_LIMITS_BYTES, check_sizes
from rankplane.pod.memory import NO_ROOM, RequestMemory, Reservation
from rankplane.serving.api.direct_call import DirectCall

Call = grpc.aio.ServicerContext[Any, Any]
Request = TypeVar("Request", bound=Message)

# Without any deadline a frozen store would hold requests, and their memory, forever.
LONGEST_SECONDS = 10.0
# The reply has to reach the caller before its own deadline, so a share of that time is kept back.
_REPLY_SHARE, _REPLY_LEAST_SECONDS, _REPLY_MOST_SECONDS = 0.2, 0.002, 0.1
_TRACE_HEADERS = ("traceparent", "tracestate")
# A Rank with no room to be scored is still answered if it is this small, or if it could be parsed this many times over.
_ALWAYS_ANSWERED_BYTES, _ROOM_TO_SPARE = 128 << 10, 3
_SENDABLE = re.compile(r"[ -~]{1,512}")


def deadline_of(arrived: float, scene_seconds: float | None, call: Call | None) -> float:
    deadline = arrived + (LONGEST_SECONDS if scene_seconds is None else scene_seconds)
    remaining = call.time_remaining() if call else None
    if remaining is None:
        return deadline
    kept = min(max(remaining * _REPLY_SHARE, _REPLY_LEAST_SECONDS), _REPLY_MOST_SECONDS)
    return min(deadline, time.monotonic() + remaining - kept)


def trace_context(call: Call | None) -> tuple[tuple[str, str], ...]:
    """Without values that gRPC would refuse to send, as an HTTP header's may be."""
    received: Any = (call and call.invocation_metadata()) or ()
    own = ((name, value) for name, value in received if name in _TRACE_HEADERS)
    return tuple((name, value) for name, value in own if _SENDABLE.fullmatch(value))


def status_of(error: RankplaneError) -> grpc.StatusCode:
    if isinstance(error, TooLargeError):
        return grpc.StatusCode.RESOURCE_EXHAUSTED
    return grpc.StatusCode.INVALID_ARGUMENT if isinstance(error, RequestError) else grpc.StatusCode.UNAVAILABLE


def unary(
    kind: type[Request],
    handle: Callable[[Request, Any], Awaitable[bytes]],
    refused: Callable[[grpc.StatusCode], None],
    memory: RequestMemory,
) -> Any:
    """It parses the bytes itself, since gRPC would do so with no memory free, and answer UNKNOWN if that failed."""

    def parse(payload: bytes) -> Request:
        request = kind.FromString(payload)
        if len(payload) > WITHIN_LIMITS_BYTES and isinstance(request, RankRequest):
            check_sizes(request)
        return request

    async def answer(payload: bytes, call: Call) -> bytes:
        try:
            if (length := len(payload)) > SMALL_MESSAGE_BYTES:
                needs, request = footprint(kind.DESCRIPTOR, payload), None
                size, parsed, held = needs.total, needs.parsed, length
            else:
                request = parse(payload)
                count = len(request.item_ids) or len(request.item_keys) if isinstance(request, RankRequest) else 0
                size, parsed, held = small_footprint(payload, count), 0, SMALL_MESSAGE_TIMES * length
            if (reservation := await memory.reserve(size, held, call.time_remaining)) is None:
                is_cheap = length <= _ALWAYS_ANSWERED_BYTES or memory.has_room(_ROOM_TO_SPARE * parsed)
                if not (kind is RankRequest and is_cheap):
                    raise UnavailableError(NO_ROOM)
                # With no time left it gets default scores at once, which take no more memory.
                return await handle(request or parse(payload), _direct_call(call, 0, None))
            try:
                request = request or parse(payload)
                if not reservation.is_large:
                    return await handle(request, call)
                reservation.size -= parsed  # which is now among the memory that is measured
                return await handle(request, _direct_call(call, call.time_remaining(), reservation))
            finally:
                memory.release(reservation)
        except DecodeError:
            code, message = grpc.StatusCode.INVALID_ARGUMENT, f"the request is not a valid {kind.__name__}"
        except RankplaneError as error:
            code, message = status_of(error), str(error)
        refused(code)
        # gRPC keeps the refusal's traceback, and so this frame, until the next garbage collection.
        payload, request, reservation = b"", None, None
        return await call.abort(code, message[:2000])

    return grpc.unary_unary_rpc_method_handler(answer)


def _direct_call(call: Call, seconds_left: float | None, reservation: Reservation | None) -> DirectCall:
    received: Any = call.invocation_metadata() or ()
    return DirectCall(None if seconds_left is None else time.monotonic() + seconds_left, received, reservation)
