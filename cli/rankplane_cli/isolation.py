"""Runs work that loads a user's model in a process of its own, so that a crash in ONNX Runtime ends in a message."""

import multiprocessing
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from rankplane.contract.errors import InvalidError, RankplaneError

T = TypeVar("T")


def run_isolated(work: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """`work` also gets `say`, whose lines are printed on standard error as they come."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    with reader, tempfile.TemporaryDirectory(prefix="rankplane-") as scratch:
        child = context.Process(target=_work, args=(writer, scratch, work, arguments, options))
        child.start()
        writer.close()
        try:
            while isinstance(message := reader.recv(), str):
                print(message, file=sys.stderr, flush=True)
        except EOFError:
            child.join()
            raise InvalidError(_describe_end(child.exitcode or 0)) from None
        finally:
            child.kill()
            child.join()
    if isinstance(message, BaseException):
        raise message
    result: T = message[0]
    return result


def _work(parent: Connection, scratch: str, work: Callable[..., Any], arguments: Any, options: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this process.
    tempfile.tempdir = scratch
    try:
        parent.send([work(*arguments, say=parent.send, **options)])
    except (RankplaneError, OSError) as error:
        parent.send(error)
    except Exception as error:
        bug = RuntimeError(repr(error))
        bug.add_note(traceback.format_exc())
        parent.send(bug)


def _describe_end(code: int) -> str:
    if code == -signal.SIGKILL:
        return "the process that tries the model was killed, most likely for lack of memory."
    cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
    return (
        f"the model crashed ONNX Runtime ({cause}) while it was opened, or run on a part of a request. It would kill a "
        "pod too. Run it in ONNX Runtime on a single row to find the cause, or export it with another opset."
    )
