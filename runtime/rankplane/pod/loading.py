"""One thing being loaded in the background. A transient fault is reported and retried; any other is final."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from rankplane.contract.errors import RankplaneError, UnavailableError
from rankplane.contract.report import LoadState

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 10.0
_AFTER_FAILURE_SECONDS = 30.0
_MAX_ERROR_LENGTH = 1000


class Loading(Generic[T]):
    """`changed` is called on the loop after each change of state, and never after `cancel`.

    A load with no `attempt` gets no retry from the operator, so it retries even a failure, every 30 seconds.
    """

    def __init__(
        self, what: str, attempt: int | None, load: Callable[[], Awaitable[T]], changed: Callable[[], None]
    ) -> None:
        self.attempt = attempt
        self.state: LoadState = "Loading"
        self.value: T | None = None
        self.error = ""
        self.failed_bundle = ""
        self._task: asyncio.Task[None] | None = asyncio.create_task(self._keep_trying(what, load, changed))

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None

    async def _keep_trying(self, what: str, load: Callable[[], Awaitable[T]], changed: Callable[[], None]) -> None:
        pause = _FIRST_RETRY_SECONDS
        while True:
            await self._try(what, load)
            changed()
            if self.state == "Warm" or (self.state == "Failed" and self.attempt is not None):
                return
            await asyncio.sleep(pause if self.state == "Retrying" else _AFTER_FAILURE_SECONDS)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    async def _try(self, what: str, load: Callable[[], Awaitable[T]]) -> None:
        try:
            self.value = await load()
        except RankplaneError as error:
            self.state = "Retrying" if isinstance(error, UnavailableError) else "Failed"
            self.error, self.failed_bundle = str(error)[:_MAX_ERROR_LENGTH], error.bundle
            log.warning("%s did not load: %s", what, self.error)
        except Exception as error:
            self.state, self.error = "Failed", f"unexpected {type(error).__name__}: {error}"[:_MAX_ERROR_LENGTH]
            log.exception("%s did not load", what)
        else:
            self.state, self.error, self.failed_bundle = "Warm", "", ""
            log.info("%s is warm", what)
