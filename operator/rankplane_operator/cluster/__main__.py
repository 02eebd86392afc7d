"""The operator's process, as the chart starts it."""

import asyncio
import logging
import os
import sys

from aiohttp import web
from kubernetes.aio import client, config
from prometheus_client import REGISTRY
from prometheus_client.aiohttp import make_aiohttp_handler

from rankplane.contract.logs import configure_logs
from rankplane.contract.pod import LIVE_PATH
from rankplane_operator.cluster.api_server import ApiServer
from rankplane_operator.cluster.controller import Controller
from rankplane_operator.cluster.handlers import watch
from rankplane_operator.cluster.metrics import LOOP_AGE, ErrorCount
from rankplane_operator.cluster.service_metrics import ServiceMetrics
from rankplane_operator.cluster.settings import SETTINGS_VARIABLE, OperatorSettings

# Every call in a pass has a time limit, so a pass that takes this long will never end.
_STUCK_SECONDS = 600


async def operate(settings: OperatorSettings) -> None:
    configuration = client.Configuration()
    config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
    async with client.ApiClient(configuration) as connection, asyncio.TaskGroup() as tasks:
        controller = Controller(ApiServer(connection), settings, os.environ["POD_ID"])
        server = await _serve_metrics(controller, settings.port)
        running = tasks.create_task(controller.run())

        async def stop() -> None:
            running.cancel()
            await asyncio.wait([running])
            await server.cleanup()

        await watch(controller.mirror, settings.watch_namespaces, stop)


async def _serve_metrics(controller: Controller, port: int) -> web.AppRunner:
    async def liveness(_: web.Request) -> web.Response:
        return web.Response(status=500 if controller.loop_age() > _STUCK_SECONDS else 200)

    LOOP_AGE.set_function(controller.loop_age)
    REGISTRY.register(ServiceMetrics(controller.resources))
    application = web.Application()
    application.add_routes([web.get("/metrics", make_aiohttp_handler()), web.get(LIVE_PATH, liveness)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, port=port).start()
    return runner


if __name__ == "__main__":
    if SETTINGS_VARIABLE not in os.environ:
        sys.exit(f"{SETTINGS_VARIABLE} is not set. The Helm chart starts this process.")
    configure_logs()
    logging.getLogger("rankplane_operator").setLevel(logging.INFO)
    logging.getLogger().addHandler(ErrorCount())
    asyncio.run(operate(OperatorSettings.model_validate_json(os.environ[SETTINGS_VARIABLE])))
