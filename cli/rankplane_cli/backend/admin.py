"""Calls the admin API of one of a service's rankers."""

import time
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

from rankplane.contract.errors import RankplaneError, UnavailableError
from rankplane.resources.service import RankService
from rankplane_cli.backend import Backend

# A forwarded port that was left idle may have been closed.
_IDLE_SECONDS = 10


def ready_ranker(service: RankService, group: str | None = None) -> str:
    """Of that group, or else of any."""
    for pod in service.status.pods:
        if pod.ready and not pod.tower and group in (None, pod.group or ""):
            return pod.name
    raise UnavailableError(f"No ranker of {service.name} is ready. {service.status.message}")


class AdminCalls:
    """They share a connection, which is opened by the first."""

    def __init__(self, backend: Backend, service: str, pod: str) -> None:
        self._backend, self._service, self._pod = backend, service, pod
        self._opened: tuple[HTTPConnection, str] | None = None
        self._used_at = 0.0

    def post(self, path: str, body: bytes) -> bytes:
        """Raises UnavailableError if the pod does not answer, and RankplaneError if it refuses."""
        try:
            if time.monotonic() - self._used_at > _IDLE_SECONDS:
                self.close()
            connection, token = self._opened = self._opened or self._backend.admin(self._service, self._pod)
            connection.request("POST", path, body, {"Authorization": f"Bearer {token}"})
            answer = connection.getresponse()
            content, self._used_at = answer.read(), time.monotonic()
        except (OSError, HTTPException) as error:
            raise UnavailableError(f"Pod {self._pod} did not answer: {error}") from None
        if answer.status != HTTPStatus.OK:
            raise RankplaneError(f"Pod {self._pod} refused the request: {content.decode(errors='replace')}")
        return content

    def close(self) -> None:
        if self._opened:
            self._opened[0].close()
        self._opened = None
