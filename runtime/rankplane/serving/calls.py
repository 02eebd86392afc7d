"""What every gRPC call has in common: its deadline, and the status that each kind of error gets."""

import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from rankplane.contract.errors import RankplaneError, RequestError

Call = grpc.aio.ServicerContext[Any, Any]
Request = TypeVar("Request", bound=Message)

# Without any deadline a frozen store would hold requests, and their memory, forever.
LONGEST_SECONDS = 10.0
# The reply has to reach the caller before its own deadline, so a share of that time is kept back.
_REPLY_SHARE, _REPLY_LEAST_SECONDS, _REPLY_MOST_SECONDS = 0.2, 0.002, 0.1
_TRACE_HEADERS = ("traceparent", "tracestate")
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


def unary(
    kind: type[Request],
    handle: Callable[[Request, Call], Awaitable[bytes]],
    refused: Callable[[grpc.StatusCode], None],
) -> Any:
    """It parses the bytes itself, since gRPC would answer UNKNOWN to a request that does not parse."""

    async def answer(payload: bytes, call: Call) -> bytes:
        try:
            return await handle(kind.FromString(payload), call)
        except DecodeError:
            code, message = grpc.StatusCode.INVALID_ARGUMENT, f"the request is not a valid {kind.__name__}"
        except RankplaneError as error:
            is_callers = isinstance(error, RequestError)
            code, message = grpc.StatusCode.INVALID_ARGUMENT if is_callers else grpc.StatusCode.UNAVAILABLE, str(error)
        refused(code)
        return await call.abort(code, message[:2000])

    return grpc.unary_unary_rpc_method_handler(answer)
