"""The operator's side of the pods' admin API. Each pod has its own line, so one that hangs delays no other."""

import asyncio
import json
import logging
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import aiohttp
from pydantic import ValidationError

from rankplane.contract.assignment import Assignment
from rankplane.contract.errors import UnavailableError
from rankplane.contract.evidence import Evidence
from rankplane.contract.pod import ASSIGNMENT_PATH, REPORT_PATH
from rankplane.contract.report import Report
from rankplane_operator.rollout.state.observed import Pod

TIMEOUT_SECONDS = 5
# A poll waits this long for the pods that answered the last one. A later answer counts in the next pass.
PATIENCE_SECONDS = 0.5
_MAX_PAST_REPORTS = 100

log = logging.getLogger(__name__)


async def exchange(session: aiohttp.ClientSession, url: str, token: str, assignment: Assignment | None) -> Report:
    """Pushes the assignment, or with None only asks for the report. Raises UnavailableError."""
    method, path = ("PUT", ASSIGNMENT_PATH) if assignment else ("GET", REPORT_PATH)
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    body = json.dumps(assignment.wire()) if assignment else None
    timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
    try:
        async with session.request(
            method, url + path, data=body, headers=headers, timeout=timeout, allow_redirects=False
        ) as response:
            if response.status == 200:
                return Report.model_validate_json(await response.read())
            status, text = response.status, (await response.text(errors="replace"))[:300].strip()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise UnavailableError(f"it does not answer the operator ({type(error).__name__})") from None
    except ValidationError:
        raise _RefusedError("its report cannot be read. Is its image a Rankplane image?") from None
    if status == 409:
        raise UnavailableError("a newer assignment got there first")
    hint = ". Its image may be older than the operator: set spec.image" if status == 422 else ""
    raise _RefusedError(f"it refuses the operator with HTTP {status}: {text.rstrip('.')}{hint}.")


async def _boot_assignment(session: aiohttp.ClientSession, url: str, token: str) -> Assignment | None:
    headers, timeout = {"Authorization": f"Bearer {token}"}, aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
    with suppress(aiohttp.ClientError, TimeoutError, ValidationError):
        async with session.get(
            url + ASSIGNMENT_PATH, headers=headers, timeout=timeout, allow_redirects=False
        ) as answer:
            return Assignment.model_validate_json(await answer.read())
    return None


class _RefusedError(UnavailableError):
    """The pod answers, but not as it should. Status shows this."""


class Polled(NamedTuple):
    pods: list[Pod]
    """With their latest reports."""
    past_evidence: list[Evidence]
    """Of processes that are silent or gone."""


@dataclass
class _Line:
    url: str
    report: Report | None = None
    last_report: Report | None = None
    """Kept through silence, for its evidence."""
    refusal: str = ""
    holds: tuple[str, int] | None = None
    """The process that took the last push, and that push's epoch."""
    poll: asyncio.Task[None] | None = None
    push: asyncio.Task[None] | None = None
    pushing: int = 0


class AdminClient:
    """Talks to one service's pods, and remembers the evidence of processes that have gone."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._lines: dict[str, _Line] = {}
        self._has_polled = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._past: deque[list[Evidence]] = deque(maxlen=_MAX_PAST_REPORTS)

    async def poll(self, pods: Sequence[Pod], token: str) -> Polled:
        urls = {pod.name: pod.admin_url for pod in pods if pod.admin_url}
        # A new operator hears the pods out first. It could not otherwise tell that their leases have lapsed.
        patience, self._has_polled = PATIENCE_SECONDS if self._has_polled else TIMEOUT_SECONDS, True
        for name in self._lines.keys() - urls.keys():
            self._remember(self._lines.pop(name))
        awaited = []
        for name, url in urls.items():
            is_new = name not in self._lines
            line = self._lines.setdefault(name, _Line(url))
            line.url = url
            if line.poll is None or line.poll.done():
                line.poll = self._start(line, token, None)
                awaited += [line.poll] if line.report or is_new else []
        if awaited:
            await asyncio.wait(awaited, timeout=patience)
        lines = [self._lines.get(pod.name) or _Line("") for pod in pods]
        silent = (line.last_report.evidence for line in lines if line.last_report and not line.report)
        return Polled(
            [replace(pod, report=line.report, refusal=line.refusal) for pod, line in zip(pods, lines, strict=True)],
            [part for evidence in (*self._past, *silent) for part in evidence],
        )

    def push(self, assignments: Mapping[str, Assignment], token: str) -> None:
        """Returns at once. A pod that has its assignment is sent it again only to renew a lease."""
        for name, line in self._lines.items():
            assignment = assignments[name]
            leased = assignment.candidate and (assignment.candidate.shadow or assignment.candidate.canary)
            has_it = line.report and not line.refusal and line.holds == (line.report.boot, assignment.epoch)
            on_its_way = line.push and not line.push.done() and line.pushing == assignment.epoch
            if not on_its_way and (leased or not has_it):
                line.push, line.pushing = self._start(line, token, assignment), assignment.epoch

    async def boot_assignments(self, token: str) -> list[Assignment | None]:
        """What each pod that answers would restart from. Pods of version 0.1 do not say."""
        urls = [line.url for line in self._lines.values() if line.report]
        return await asyncio.gather(*(_boot_assignment(self._session, url, token) for url in urls))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, line: _Line, token: str, assignment: Assignment | None) -> asyncio.Task[None]:
        task = asyncio.create_task(self._exchange(line, token, assignment))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _exchange(self, line: _Line, token: str, assignment: Assignment | None) -> None:
        try:
            report = await exchange(self._session, line.url, token, assignment)
        except UnavailableError as error:
            log.debug("%s: %s", line.url, error)
            if isinstance(error, _RefusedError):
                line.refusal = str(error)
            if assignment is None:
                line.report = None
            return
        if assignment:
            line.holds, line.refusal = (report.boot, assignment.epoch), ""
        last = line.last_report
        if last and last.boot != report.boot:
            self._remember(line)
        elif last and last.epoch > report.epoch:
            return
        line.report = line.last_report = report

    def _remember(self, line: _Line) -> None:
        if line.last_report and line.last_report.evidence:
            self._past.append(line.last_report.evidence)
