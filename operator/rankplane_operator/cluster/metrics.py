"""The operator's own metrics."""

import logging

from prometheus_client import Counter, Gauge

API_REQUESTS = Counter(
    "rankplane_operator_api_requests", "Calls to the API server, without watches", ["kind", "method", "code"]
)
ERRORS = Counter("rankplane_operator_errors", "Warnings and errors in the operator's log, such as a pass that failed")
PASSES = Counter("rankplane_operator_passes", "Passes of the services' loops")
NOTIFICATIONS = Counter(
    "rankplane_operator_notifications", "Notifications sent or dropped, and tries that failed", ["webhook", "result"]
)
LEADER = Gauge("rankplane_operator_leader", "1 on the replica that holds the Lease")
LOOP_AGE = Gauge("rankplane_operator_loop_age_seconds", "The longest that any service has gone without a pass")


class ErrorCount(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        ERRORS.inc()
