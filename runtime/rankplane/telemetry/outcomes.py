"""Checks a caller's feedback before anything counts it."""

from rankplane.contract.buckets import EXPERIMENT_BUCKETS
from rankplane.contract.errors import RequestError
from rankplane.contract.ranker_pb2 import Outcome
from rankplane.telemetry.counts import LARGEST_TERM

MAX_PREDICTION_NAME = 190
MAX_SHOWN = 10_000


def check_outcome(outcome: Outcome) -> None:
    """Raises a RequestError that names the field at fault. The lists are short, so numpy would only slow it down."""
    provenance = outcome.provenance
    if not provenance.release or not provenance.scene:
        raise RequestError("provenance lacks its release or scene. Send back the response's provenance unchanged.")
    if provenance.bucket >= EXPERIMENT_BUCKETS:
        raise RequestError(f"provenance.bucket is {provenance.bucket}. Send back the response's provenance unchanged.")
    if not 0 < len(outcome.prediction) <= MAX_PREDICTION_NAME:
        raise RequestError("prediction must be a key of the response's predictions, such as ctr.score.")
    if len(outcome.predicted) != len(outcome.observed):
        raise RequestError(
            f"predicted has {len(outcome.predicted)} entries and observed has {len(outcome.observed)}. "
            "Send one of each for every candidate that was shown."
        )
    if len(outcome.positions) not in (0, len(outcome.observed)):
        raise RequestError(
            f"positions has {len(outcome.positions)} entries and observed has {len(outcome.observed)}. "
            "Send the position in the request of every candidate that was shown."
        )
    if len(outcome.predicted) > MAX_SHOWN:
        raise RequestError(f"predicted has over {MAX_SHOWN:,} entries. Send one outcome for each request.")
    if not sum(map(abs, outcome.predicted[:])) < LARGEST_TERM:
        raise RequestError("predicted holds a value that is not finite. Send the response's predictions unchanged.")
    if not set(outcome.observed[:]) <= {0, 1}:
        raise RequestError("observed holds a value other than 0 or 1. Put what an outcome was worth in value.")
    if not abs(outcome.value) < LARGEST_TERM:
        raise RequestError(f"value is {outcome.value}. Send a finite amount, or leave it out.")
