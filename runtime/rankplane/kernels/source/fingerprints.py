"""Instructions on fingerprints. They give TensorFlow's values for to_hash_bucket_fast and sparse.cross_hashed.

TensorFlow joins fingerprints a and b as scramble(a ^ premix(b)). Keeping the two halves apart lets the premix of an
item's side be stored, so that only the scramble is left to do for each candidate.
"""

from typing import Any

import numpy as np

from rankplane.kernels.source.native import compiled
from rankplane.kernels.source.registers import Instruction, count_up_to, new_like, new_lists, new_values, read, span

_MULTIPLIER, _SHIFT = np.uint64(0xC6A4A7935BD1E995), np.uint64(47)


@compiled
def _stirred(word: int) -> Any:
    bits = np.uint64(word) * _MULTIPLIER
    return (bits ^ (bits >> _SHIFT)) * _MULTIPLIER


@compiled
def _scrambled(word: int) -> Any:
    bits = _stirred(word)
    return np.int64(bits ^ (bits >> _SHIFT))


@compiled
def premix(instruction: Instruction) -> None:
    given = read(instruction, 0)
    mixed = new_like(instruction, given, False).words
    for i in range(len(mixed)):
        mixed[i] = np.int64(_stirred(given.words[i]) ^ _MULTIPLIER)


@compiled
def _join_one(joined: Any, one: int, many: Any) -> None:
    for i in range(len(joined)):
        joined[i] = _scrambled(one ^ many[i])


@compiled
def _join_list(instruction: Instruction, listed: Any, singles: Any) -> None:
    """A list that all rows share, with each row's single value."""
    width = len(listed)
    pairs = new_lists(instruction, instruction.rows * width, False)
    for row in range(instruction.rows):
        for i in range(width):
            pairs.words[np.uint64(row * width + i)] = listed[i] ^ singles[row]
        pairs.offsets[np.uint64(row + 1)] = (row + 1) * width
    for i in range(len(pairs.words)):
        pairs.words[i] = _scrambled(pairs.words[i])


@compiled
def join(instruction: Instruction) -> None:
    """Joins each fingerprint on the left to each premixed one on the right. The constant is the most pairs a row."""
    left, right, limit = read(instruction, 0), read(instruction, 1), instruction.constants[0]
    if len(left.offsets) == 0 and len(right.offsets) == 0:
        joined = new_values(instruction, False).words
        if left.rows == right.rows:
            for i in range(len(joined)):
                joined[i] = _scrambled(left.words[i] ^ right.words[i])
        else:
            one, many = (left, right) if left.rows == 1 else (right, left)
            _join_one(joined, one.words[0], many.words)
        return
    shared, singles = (left, right) if len(left.offsets) else (right, left)
    if shared.rows == 1 and len(singles.offsets) == 0 and singles.rows == instruction.rows:
        _join_list(instruction, shared.words[: min(shared.offsets[1], limit)], singles.words)
        return
    count = 0
    for row in range(instruction.rows):
        (left_start, left_stop), (right_start, right_stop) = span(left, row), span(right, row)
        count += min((left_stop - left_start) * (right_stop - right_start), limit)
    pairs, count = new_lists(instruction, count, False), 0
    for row in range(instruction.rows):
        (at_left, left_stop), (right_start, right_stop) = span(left, row), span(right, row)
        at_right = right_start
        for _ in range(min((left_stop - at_left) * (right_stop - right_start), limit)):
            pairs.words[count] = _scrambled(left.words[at_left] ^ right.words[at_right])
            count, at_right = count + 1, at_right + 1
            if at_right == right_stop:
                at_left, at_right = at_left + 1, right_start
        pairs.offsets[row + 1] = count


@compiled
def bucket(instruction: Instruction) -> None:
    given, buckets = read(instruction, 0), instruction.constants[0]
    ids = new_like(instruction, given, False).words
    if buckets & (buckets - 1) == 0:
        for i in range(len(ids)):
            ids[i] = given.words[i] & (buckets - 1)
    else:
        for i in range(len(ids)):
            ids[i] = np.uint64(given.words[i]) % np.uint64(buckets)


@compiled
def vocabulary(instruction: Instruction) -> None:
    """The constants are the buckets for unknown values, the known fingerprints in order, and then their ids."""
    given, constants = read(instruction, 0), instruction.constants
    ids, buckets, known = new_like(instruction, given, False).words, constants[0], len(constants) // 2
    for i in range(len(ids)):
        at = count_up_to(constants, 1, known + 1, given.words[i]) - 1
        if at > 0 and constants[at] == given.words[i]:
            ids[i] = constants[known + at]
        else:
            ids[i] = known + 1 + np.int64(np.uint64(given.words[i]) % np.uint64(buckets)) if buckets else 0
