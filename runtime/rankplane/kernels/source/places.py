"""Instructions that place a value among those of all rows. NaN has no place, and stays NaN."""

import math

import numpy as np

from rankplane.kernels.source.lists import sort_places
from rankplane.kernels.source.native import compiled, require
from rankplane.kernels.source.registers import Instruction, new_values, read


@compiled
def rank(instruction: Instruction) -> None:
    """The highest is 1, and equal values share the best of their places."""
    given = read(instruction, 0)
    require(given.is_float and len(given.offsets) == 0)
    rows, count = new_values(instruction, False).words, 0
    ranks = new_values(instruction, True).floats
    for row in range(len(ranks)):
        value = given.floats[row if given.rows > 1 else 0]
        ranks[row] = 1.0 if value == value else value
        if value == value and given.rows > 1:
            rows[count] = row
            count += 1
    sort_places(rows[:count], given.floats)
    for at in range(count - 2, -1, -1):
        row, above = rows[at], rows[at + 1]
        ranks[row] = ranks[above] if given.floats[row] == given.floats[above] else np.float64(count - at)


@compiled
def min_max(instruction: Instruction) -> None:
    """From 0 for the lowest finite value to 1 for the highest, and a half when those are equal."""
    given, results = read(instruction, 0), new_values(instruction, True).floats
    require(given.is_float and len(given.offsets) == 0)
    low, high = np.inf, -np.inf
    for row in range(given.rows):
        if math.isfinite(given.floats[row]):
            low, high = min(low, given.floats[row]), max(high, given.floats[row])
    for row in range(len(results)):
        value = given.floats[row if given.rows > 1 else 0]
        if math.isfinite(value):
            results[row] = (value - low) / (high - low) if high > low else 0.5
        else:
            results[row] = np.float64(value > 0) if value == value else value
