"""Runs slow or risky work in a child process, so that neither its time nor its crash reaches a pod or a command."""

import asyncio
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from rankplane.contract.errors import InvalidError, RankplaneError, UnavailableError
from rankplane.pod import machine
from rankplane.storage.checksums import Stamps, remember_verified, verified

T = TypeVar("T")

_MEMORY_POLL_SECONDS = 0.05


class ChildDiedError(InvalidError):
    def __init__(self, code: int) -> None:
        self.code, self.cause = code, signal.Signals(-code).name if code < 0 else f"exit status {code}"
        super().__init__(f"the process that prepares it and tries it died of {self.cause}. See the pod's log.")


async def run_in_child(function: Callable[..., T], *arguments: Any, memory_bytes: int = 0, niceness: int = 19) -> T:
    """`function(*arguments)`. With `memory_bytes`, the child is ended if it and this process together outgrow that.

    Only our own objects cross the pipes. The child stays in our session: in one of its own, the scheduler's
    autogrouping would give it half the core whatever its niceness. It does not get SCHED_IDLE, with which it would take
    five times as long to die on a saturated core, while a rollback waits.
    """
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe)
    exchange = asyncio.ensure_future(child.communicate(pickle.dumps((function, arguments))))
    try:
        with suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, child.pid, max(niceness, os.getpriority(os.PRIO_PROCESS, 0)))
        least = machine.private_bytes(os.getpid())
        while not (await asyncio.wait([exchange], timeout=_MEMORY_POLL_SECONDS if memory_bytes else None))[0]:
            own, room = machine.private_bytes(os.getpid()), memory_bytes - machine.private_bytes(child.pid)
            if (least := min(least, own)) > room:
                raise InvalidError(
                    f"preparing it needs more than the pod's {machine.mebibytes(memory_bytes)} of usable memory. "
                    "Raise spec.memory."
                )
            if own > room:  # That is no fault of what is being prepared, so it is tried again.
                raise UnavailableError("large requests took the memory that preparing it needs")
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await exchange
    output, _ = exchange.result()
    if child.returncode:
        raise ChildDiedError(child.returncode)
    answer: tuple[T | RankplaneError, dict[Path, Stamps]] = pickle.loads(output)
    result, entries = answer
    remember_verified(entries)  # or this process would read gigabytes that the child has just read
    if isinstance(result, RankplaneError):
        raise result
    return result


def _main() -> None:
    # Libraries may print, so the answer gets a descriptor of its own.
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            result = function(*arguments)
        except RankplaneError as error:
            result = error
        pickle.dump((result, verified()), answer)
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal's Ctrl-C reaches the parent too, which ends us.
    _main()
