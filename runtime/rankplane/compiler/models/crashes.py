"""Finds the requests on which a model kills ONNX Runtime, and the inputs to blame, by running it in forks.

Call it only in a process that was made for the purpose: a fork is not safe beside gRPC's threads.
"""

import os
import resource
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from rankplane.columns import Array, Layout, Sample
from rankplane.compiler.models.whole import WholeModel, open_whole
from rankplane.engine.models.inputs import model_feeds

Feeds = Mapping[str, Array]
_SHOWN_INPUTS, _SHOWN_VALUES = 4, 12


def find_crashes(folder: Path, layout: Layout, samples: Sequence[Sample]) -> Iterator[tuple[int, str]]:
    """The place of each sample that is fatal, and what it did, in words."""
    model = open_whole(folder)
    requests = [model_feeds(model.signature.inputs, layout, each.blocks, each.rows) for each in samples]
    if not _fatal_signal(model, requests):
        return
    for place, feeds in enumerate(requests):
        if name := _fatal_signal(model, [feeds]):
            yield place, f"{name}, {_blame(model, layout, feeds)}"


def _blame(model: WholeModel, layout: Layout, feeds: Feeds) -> str:
    """Sets the inputs to ones, one after another, and keeps as they were only those that the crash needs."""
    harmless = {name: np.ones_like(values) for name, values in feeds.items() if name in layout.dense}
    if _fatal_signal(model, [{**feeds, **harmless}]):
        return f"whatever its numbers are. Its inputs have the shapes {_shapes(feeds)}"
    needed = dict(feeds)
    for name, ones in harmless.items():
        if _fatal_signal(model, [needed | {name: ones}]):
            needed[name] = ones
    culprits = [name for name in harmless if needed[name] is feeds[name]]
    return "because " + " and ".join(
        f'the input "{name}" is {_shown(feeds[name])}' for name in culprits[:_SHOWN_INPUTS]
    )


def _shapes(feeds: Feeds) -> str:
    return ", ".join(f"{name} {list(values.shape)}" for name, values in feeds.items())


def _shown(values: Array) -> str:
    if not values.any():
        return "all zeros, as an empty or unknown list is padded" if values[0].size > 1 else "0"
    row = np.array2string(values[0].ravel(), threshold=_SHOWN_VALUES, separator=", ", max_line_width=1000)
    return f"{row} in its first row"


def _fatal_signal(model: WholeModel, requests: Sequence[Feeds]) -> str:
    child = os.fork()
    if not child:
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # its last words would only puzzle
            for feeds in requests:
                with suppress(Exception):  # a failure that is not fatal is reported by the trial proper
                    model.run(feeds)
        finally:
            os._exit(0)
    status = os.waitpid(child, 0)[1]
    return signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else ""
