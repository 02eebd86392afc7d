"""Lays an ensemble's trees out for a kernel: to be swept if each is small, and else to be walked."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rankplane.compiler.models.calls import KernelCall
from rankplane.compiler.models.trees.bins import CHANNEL_STRIDE, FeatureMatrix, Tests, as_tests, binners, channel_count
from rankplane.compiler.models.trees.ensemble import Ensemble
from rankplane.engine.models.plan import Buffer
from rankplane.kernels.codes import SWEPT_TOGETHER, TREE_BLOCK, WALKED_SET, Kernel, SweepStep
from rankplane.tables.columns import Array

_LABELS = 256
_MISSING, _MISSING_WORD = 0xFF, 0xFFFFFFFF
# Past either of these, a walk is faster.
_MOST_CHANNELS, _MOST_STEPS_A_TREE = 1024, 1024


class Forest(NamedTuple):
    binners: list[KernelCall]
    """One for each source."""
    trees: KernelCall
    """From their bins to float32 [rows, outputs]: the trees' sum, or their least value, negated for MAX."""

    def run(self, matrices: Sequence[Array], rows: int) -> Array:
        bins = [each.run([matrix], len(matrix))[0] for each, matrix in zip(self.binners, matrices, strict=True)]
        return self.trees.run(bins, rows)[0]


class _Layout(NamedTuple):
    nodes: Array
    sets: Array
    trees: list[tuple[int, int, int]]
    """Where its steps end, or its root; where its terms end; and its leaves, which for a walk are the forest's."""
    terms: list[tuple[int, int]]
    """An output, and where the values that a tree's leaves give it begin."""
    values: Array


class _TooLargeError(Exception):
    """For a sweep."""


def lay_out(ensemble: Ensemble, sources: Sequence[FeatureMatrix]) -> Forest:
    tests, values = as_tests(ensemble), _leaf_values(ensemble)
    try:
        kernel, dtype, own_rows = Kernel.SWEEP_TREES, "uint8", SWEPT_TOGETHER
        calls, channels = binners(tests, sources, np.dtype(dtype), ensemble.rounds_integers)
        shared = {feature for source in sources if source.is_shared for feature in source.columns}
        layout = _swept(ensemble, tests, {feature: own_rows + at for feature, at in channels.items()}, shared, values)
    except _TooLargeError:
        kernel, dtype, own_rows = Kernel.WALK_TREES, "uint32", 2
        calls, channels = binners(tests, sources, np.dtype(dtype), ensemble.rounds_integers)
        layout = _walked(ensemble, tests, {feature: own_rows + at for feature, at in channels.items()}, values)
    settings = np.array([ensemble.keeps_least, *(source.is_shared for source in sources)], np.int64)
    trees, terms = (np.array(each, np.int64) for each in (layout.trees, layout.terms))
    buffers = (
        Buffer("float32", ensemble.outputs),
        Buffer("float32", TREE_BLOCK, rows=ensemble.outputs),
        Buffer(dtype, TREE_BLOCK, rows=own_rows + sum(each.buffers[0].width for each in calls)),
    )
    return Forest(
        calls, KernelCall(kernel, [settings, layout.nodes, layout.sets, trees, terms, layout.values], buffers)
    )


def _leaf_values(ensemble: Ensemble) -> Array:
    """[outputs, leaves]. A leaf that says nothing of an output has 0, or infinity where the least value is kept."""
    places, weights = (ensemble.weight_outputs, ensemble.weight_leaves), ensemble.weights.astype(np.float32)
    values = np.full((ensemble.outputs, ensemble.leaves), np.inf if ensemble.keeps_least else 0, np.float32)
    if ensemble.keeps_least:
        np.minimum.at(values, places, weights if ensemble.aggregate == "MIN" else -weights)
    else:
        np.add.at(values, places, weights)
    return values


def _changed_outputs(ensemble: Ensemble, values: Array) -> list[int]:
    return [*np.flatnonzero((values != (np.inf if ensemble.keeps_least else 0)).any(axis=1))]


def _walked(ensemble: Ensemble, tests: Tests, rows: Mapping[int, int], values: Array) -> _Layout:
    """A node is its row of bins, its children, and a range of bins as its start and its length less one."""

    def numbered(children: Array) -> Array:
        return np.where(children < 0, ~children, ensemble.leaves + children)

    row = np.array([rows.get(feature, 0) for feature in range(max(rows) + 1)])[tests.feature]
    low, span = np.where(tests.missing_is_inside, _MISSING_WORD, 0), tests.last_bin + tests.missing_is_inside
    sets = bytearray()
    for node, bins in tests.sets.items():
        bits = np.zeros(bins.max(initial=0) + 3, bool)
        bits[0], bits[bins + 1] = tests.missing_is_inside[node], True
        row[node], low[node], span[node] = row[node] | WALKED_SET, len(sets), len(bits) - 1
        sets += np.packbits(bits, bitorder="little").tobytes()
    inside = np.where(span < 0, tests.outside, tests.inside)
    nodes = np.stack([row, numbered(inside), numbered(tests.outside), low, span.clip(0)], 1).astype(np.uint32)
    outputs = _changed_outputs(ensemble, values) or [0]
    trees = [(root, len(outputs) * (n + 1), ensemble.leaves) for n, root in enumerate(numbered(ensemble.roots))]
    terms = [(output, ensemble.leaves * n) for n, output in enumerate(outputs)] * len(trees)
    return _Layout(nodes, np.frombuffer(sets, np.uint8), trees, terms, values[outputs].ravel())


def _swept(ensemble: Ensemble, tests: Tests, rows: Mapping[int, int], shared: set[int], values: Array) -> _Layout:
    if ensemble.leaves > _LABELS * len(ensemble.roots) or max(rows.values()) > _MOST_CHANNELS:
        raise _TooLargeError
    sweep, trees, terms, tables, start = _Sweep(tests, rows, shared), [], [], [], 0
    for root in ensemble.roots.tolist():
        own = values[:, sweep.add_tree(root)]
        for output in _changed_outputs(ensemble, own):
            terms.append((output, start))
            tables.append(own[output])
            start += own.shape[1]
        trees.append((len(sweep.steps), len(terms), own.shape[1]))
    padded = np.concatenate([*tables, np.zeros(_LABELS, np.float32)])  # so that any label can be looked up
    steps, sets = np.array(sweep.steps, np.uint64), np.frombuffer(b"".join(sweep.sets), np.uint8)
    return _Layout(steps, sets, trees, terms, padded)


def _in_range(row: int, low: int, span: int) -> int:
    """A step's row and test, for the bins from `low` to `low + span`, which wrap around."""
    return row | (128 - low) % 256 << 40 | (span - 128) % 256 << 48


_ALWAYS = _in_range(0, 0, 255)


def _step(kind: SweepStep, test: int, operand: int) -> int:
    """A test of a set has 1 as its kind, and so turns a kind into its IN_SET form."""
    return test + (kind << 32) + (operand << 16)


class _Sweep:
    """Writes the steps that `SweepStep` describes.

    The candidates at a node share a label. Those that pass its test move to a new one, and the rest keep theirs.
    """

    def __init__(self, tests: Tests, rows: Mapping[int, int], shared: set[int]) -> None:
        self.steps: list[int] = []
        self.sets: dict[bytes, int] = {}
        self._inside, self._outside = tests.inside.tolist(), tests.outside.tolist()
        self._is_shared = np.isin(tests.feature, list(shared)).tolist()
        self._tests: list[list[int]] = []
        """For each node: it passes if any of these does."""
        columns = (column.tolist() for column in (tests.feature, tests.last_bin, tests.missing_is_inside))
        for node, (feature, last_bin, takes_missing) in enumerate(zip(*columns, strict=True)):
            if len(tests.sets.get(node, ())):
                self._tests.append(self._in_sets(rows[feature], tests.sets[node], takes_missing))
            elif last_bin < 0:
                self._tests.append([_in_range(rows[feature], _MISSING, 0)] if takes_missing else [])
            else:
                channel = min(last_bin // CHANNEL_STRIDE, channel_count(tests.cuts[feature]) - 1)
                span = last_bin - channel * CHANNEL_STRIDE + takes_missing
                self._tests.append([_in_range(rows[feature] + channel, _MISSING if takes_missing else 0, span)])

    def add_tree(self, root: int) -> list[int]:
        """Returns the leaf that each label stands for."""
        start, leaves = len(self.steps), self._add_symmetric(root)
        if not leaves:
            del self.steps[start:]
            self._add_subtree(root, 0, leaves := [0])
        if len(self.steps) - start > _MOST_STEPS_A_TREE:
            raise _TooLargeError
        return leaves

    def _in_sets(self, first_row: int, bins: Array, takes_missing: bool) -> list[int]:
        """One test for each channel that holds some of the bins."""
        channels, tests = (bins - 1) // CHANNEL_STRIDE, list[int]()
        for channel in np.unique(channels).tolist():
            bits = np.zeros(256, bool)
            bits[bins[channels == channel] - channel * CHANNEL_STRIDE], bits[_MISSING] = True, takes_missing
            # The kernel finds a byte by a bin's top bit and its low four, and a bit of that by the three others.
            packed = np.packbits(bits.reshape(2, 8, 16), axis=1, bitorder="little").tobytes()
            tests.append(first_row + channel | 1 << 32 | self.sets.setdefault(packed, len(self.sets)) << 40)
        return tests

    def _add_symmetric(self, root: int) -> list[int]:
        """For a tree whose nodes at each depth have one test, as CatBoost's do. For any other, no leaves."""
        level = [root]
        while min(level) >= 0 and len(level) < _LABELS:
            tests, bit = self._tests[level[0]], len(level) << 8
            if any(self._tests[node] != tests for node in level):
                return []
            inside, outside = ([side[node] for node in level] for side in (self._inside, self._outside))
            if self._is_shared[level[0]]:
                self.steps += [_step(SweepStep.JUMP, test, len(tests) - n) for n, test in enumerate(tests)]
                self.steps.append(_step(SweepStep.MARK, _ALWAYS, bit))
                level = inside + outside
            else:
                self.steps += [_step(SweepStep.MARK, test, bit) for test in tests]
                level = outside + inside
        return [~leaf for leaf in level] if max(level) < 0 else []

    def _add_subtree(self, node: int, label: int, leaves: list[int]) -> None:
        if node < 0:
            leaves[label] = ~node
            return
        steps, tests, moved = self.steps, self._tests[node], len(leaves)
        if moved == _LABELS:
            raise _TooLargeError
        leaves.append(0)
        if not self._is_shared[node]:
            steps += [_step(SweepStep.MOVE, test, label | moved << 8) for test in tests]
            self._add_subtree(self._outside[node], label, leaves)
            self._add_subtree(self._inside[node], moved, leaves)
            return
        # The request decides for all candidates, so only one side runs.
        first = len(steps)
        steps += [_step(SweepStep.JUMP, test, 0) for test in tests]
        self._add_subtree(self._outside[node], label, leaves)
        middle = len(steps)
        steps += [_step(SweepStep.JUMP, _ALWAYS, 0), _step(SweepStep.MOVE, _ALWAYS, label | moved << 8)]
        self._add_subtree(self._inside[node], moved, leaves)
        for jump in range(first, first + len(tests)):
            steps[jump] += middle - jump << 16
        steps[middle] += len(steps) - 1 - middle << 16
