"""Scores a model on the user's own rows, to compare it with its trainer and to say what quantising did to it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rankplane.columns import Array, Layout, Sample
from rankplane.compiler.features.offline import OfflineInputs
from rankplane.compiler.models.whole import open_whole
from rankplane.contract.errors import InvalidError
from rankplane.stores.parquet import ParquetSource

MAX_ROWS = 200_000
_SAMPLE_ROWS = 512


class Rows(NamedTuple):
    layout: Layout
    samples: Sequence[Sample]
    outcomes: Array | None = None
    """1 or 0 for each row, for the model's first output."""
    predictions: Mapping[str, Array] = {}
    """The trainer's own, by output."""


class Quality(NamedTuple):
    auc: float
    calibration: float
    """The mean score over the outcome rate."""


def read_rows(source: ParquetSource, inputs: OfflineInputs, outcome: str | None, predicted: Mapping[str, str]) -> Rows:
    """The first MAX_ROWS. `predicted` names a column for some outputs."""
    if not source.rows:
        raise InvalidError(f"{source.name} has no rows.")
    if outcome:
        source.require(outcome, "the outcome")
    for column in predicted.values():
        source.require(column, "the trainer's predictions")
    batches, room = [], MAX_ROWS
    for batch in source.batches():
        batches.append(batch.slice(0, room))
        if not (room := room - batches[-1].num_rows):
            break
    table = pa.Table.from_batches(batches)
    samples = [inputs.sample(batch) for batch in table.to_batches(_SAMPLE_ROWS) if batch.num_rows]
    predictions = {output: _predictions(table, column, source.name) for output, column in predicted.items()}
    if not outcome:
        return Rows(inputs.layout, samples, None, predictions)
    outcomes = table.column(outcome).to_pylist()
    if not all(each in (0, 1) for each in outcomes) or len(set(outcomes)) < 2:
        raise InvalidError(f'{source.name}: the outcome "{outcome}" must hold both 0 and 1, and nothing else.')
    return Rows(inputs.layout, samples, np.array(outcomes, bool), predictions)


def _predictions(table: pa.Table, name: str, label: str) -> Array:
    column = table.column(name)
    numbers = column.to_numpy().astype(np.float64) if column.type in (pa.float32(), pa.float64(), pa.int64()) else None
    if numbers is None or not np.isfinite(numbers).all():
        raise InvalidError(f'{label}: the predictions "{name}" must be a finite number in every row.')
    return numbers


def score_rows(folder: Path, rows: Rows) -> dict[str, Array]:
    """By output."""
    model = open_whole(folder)
    pieces = zip(*(model.score(rows.layout, sample) for sample in rows.samples), strict=True)
    return dict(zip(model.signature.outputs, map(np.concatenate, pieces), strict=True))


def auc(scores: Array, outcomes: Array) -> float:
    """The chance that a positive outranks a negative. A tie counts half."""
    negatives, positives = np.sort(scores[~outcomes]), scores[outcomes]
    beaten = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))


def quality(scores: Array, outcomes: Array) -> Quality:
    return Quality(auc(scores, outcomes), float(scores.mean(dtype=np.float64) / outcomes.mean()))


def describe_effect(before: Mapping[str, Array], quantised: Path | None, rows: Rows) -> list[str]:
    """`before` are the exported model's scores."""
    after = score_rows(quantised, rows) if quantised else {}
    lines = []
    for name, scores in after.items():
        if (np.isfinite(before[name]) & ~np.isfinite(scores)).any():
            raise InvalidError(f'Quantising made some scores of "{name}" not finite. Build it without quantising.')
        moved = np.abs(scores - before[name])
        lines.append(
            f"{name} on {len(scores):,} rows: the mean score went from {before[name].mean():.5f} to "
            f"{scores.mean():.5f}. Scores moved by {moved.mean():.1e} on average, and {moved.max():.1e} at most."
        )
    if rows.outcomes is not None:
        results = [quality(next(iter(each.values())), rows.outcomes) for each in (before, after) if each]
        lines.append(f"AUC: {' → '.join(f'{each.auc:.4f}' for each in results)}")
        calibrations = " → ".join(f"{each.calibration:.4f}" for each in results)
        lines.append(f"Calibration (mean score over outcome rate): {calibrations}")
    return lines
