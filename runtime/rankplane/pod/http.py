"""The port on which a pod answers callers over HTTP, with the gRPC port's TLS, connection age and drain."""

import asyncio
import time
import weakref
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from rankplane.contract.errors import InvalidError
from rankplane.contract.pod import PodSettings
from rankplane.pod.tls import server_context

_IDLE_SECONDS = 75
_BACKLOG = 1024


class HttpServer:
    def __init__(self, settings: PodSettings, application: web.Application, grace_seconds: float) -> None:
        self.draining = False
        self._settings = settings
        self._first_used: weakref.WeakKeyDictionary[asyncio.Task[None], float] = weakref.WeakKeyDictionary()
        application.middlewares.insert(0, self._end_old_connections)
        self._runner = web.AppRunner(
            application,
            access_log=None,
            shutdown_timeout=grace_seconds,
            keepalive_timeout=settings.connection_seconds or _IDLE_SECONDS,
            handler_cancellation=True,  # a caller that hangs up cancels its request, as in gRPC
        )

    async def start(self) -> None:
        host, port, tls = self._settings.host, self._settings.http_port, self._settings.tls
        await self._runner.setup()
        try:
            context = server_context(tls) if tls else None
            await web.TCPSite(
                self._runner, self._settings.http_host, port, ssl_context=context, backlog=_BACKLOG
            ).start()
        except OSError as error:
            raise InvalidError(f"cannot listen on {host}:{port}: {error.strerror}") from None

    async def stop(self) -> None:
        """Finishes the requests that are in progress."""
        if self._runner.server:
            await self._runner.cleanup()

    @web.middleware
    async def _end_old_connections(self, request: web.Request, handler: Handler) -> Any:
        """A Service balances connections, so a caller finds new pods only by connecting again."""
        age = time.monotonic() - self._first_used.setdefault(request.task, time.monotonic())
        response = await handler(request)
        if self.draining or 0 < self._settings.connection_seconds < age:
            response.force_close()
        return response
