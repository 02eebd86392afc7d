"""From a model's output to the score that callers see."""

import numpy as np

from rankplane.columns import Array
from rankplane.contract.scenes import Calibration


def calibrate(raw: Array, calibration: Calibration | None) -> Array:
    """NaN stays NaN, so that a clip cannot hide a broken model from the gates."""
    if calibration is None:
        return raw
    score = raw.astype(np.float64)
    with np.errstate(all="ignore"):
        if calibration.downsampling != 1:
            score /= score + (1 - score) / calibration.downsampling
        if calibration.power != 1:
            score **= calibration.power
        score *= calibration.coefficient
        if calibration.min is not None:
            np.maximum(score, calibration.min, out=score)
        if calibration.max is not None:
            np.minimum(score, calibration.max, out=score)
        return score.astype(np.float32)
