"""The record's copy in object storage. A ranker reads and writes it, so the operator needs no storage keys."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from dataclasses import replace

import aiohttp

from rankplane.contract.errors import InvalidError, RankplaneError, UnavailableError
from rankplane.contract.pod import BACKUP_PATH
from rankplane_operator.rollout.state.observed import BackupState, Observed, Pod, Remains
from rankplane_operator.rollout.state.record import Record

_TIMEOUT = aiohttp.ClientTimeout(total=60)
_RETRY_SECONDS = 5


class RecordBackup:
    """One service's. Each call returns at once, and the transfer goes on behind the loop."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._task: asyncio.Task[None] | None = None
        self._turns = itertools.count()
        self._retry_at = 0.0
        self._stored: tuple[str, Record | None] | None = None
        """The folder, and what it is known to hold."""
        self._problem = ""

    def state(self) -> BackupState:
        return BackupState(is_written=bool(self._stored and self._stored[1]), problem=self._problem)

    def look(self, observed: Observed, token: str) -> Remains:
        """The remains of a lost record, with its backup once that has been read."""
        if self._stored and self._stored[0] == observed.backup_folder:
            return replace(observed.remains, backup=self._stored[1], is_backup_read=True)
        self._transfer(observed, token, None)
        return replace(observed.remains, backup_problem=self._problem)

    def keep(self, observed: Observed, record: Record, token: str) -> None:
        if not (observed.backup_folder and record.stable):
            return
        durable = record.durable()
        folder, stored = self._stored or ("", None)
        if not stored or (folder, stored) != (
            observed.backup_folder,
            durable.model_copy(update={"epoch": stored.epoch}),
        ):
            self._transfer(observed, token, durable)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _transfer(self, observed: Observed, token: str, record: Record | None) -> None:
        rankers = [pod for pod in observed.pods if pod.report and not (pod.tower or pod.terminating)]
        is_busy = self._task is not None and not self._task.done()
        if observed.backup_folder and rankers and not is_busy and time.monotonic() >= self._retry_at:
            self._task = asyncio.create_task(self._exchange(self._next(rankers), observed.backup_folder, token, record))

    def _next(self, rankers: Sequence[Pod]) -> Pod:
        """In turn, so that one pod with stale keys or an old image cannot keep the copy from being made."""
        return rankers[next(self._turns) % len(rankers)]

    async def _exchange(self, pod: Pod, folder: str, token: str, record: Record | None) -> None:
        try:
            text = await self._call(pod, folder, token, record)
            self._stored = folder, record or (Record.read(text, "It") if text else None)
            self._problem = ""
        except RankplaneError as error:
            self._problem, self._retry_at = str(error), time.monotonic() + _RETRY_SECONDS

    async def _call(self, pod: Pod, folder: str, token: str, record: Record | None) -> str:
        try:
            async with self._session.request(
                "PUT" if record else "GET",
                pod.admin_url + BACKUP_PATH,
                params={"folder": folder},
                data=record and record.text(),
                headers={"Authorization": f"Bearer {token}"},
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as response:
                status, text = response.status, await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError):
            raise UnavailableError("The pod that was asked did not answer.") from None
        if status == 404:
            raise InvalidError("The pods are too old to keep a backup. Set spec.image to version 0.2 or later.")
        if status >= 300:
            raise UnavailableError(text[:500])
        return text
