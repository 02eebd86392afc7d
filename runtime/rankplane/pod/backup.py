"""Reads and writes the copy of the service's record for the operator, which holds no storage keys."""

import asyncio

from aiohttp import web

from rankplane import storage
from rankplane.contract.errors import RankplaneError
from rankplane.contract.pod import PodSettings


async def transfer_backup(settings: PodSettings, request: web.Request) -> web.Response:
    """GET answers 204 when there is no copy. The pod names the file, so that the token opens no other."""
    if not (folder := request.query.get("folder")):
        raise web.HTTPBadRequest(text="the folder is missing")
    try:
        uri = storage.join(folder, f"{settings.service}.record.json")
        if request.method == "PUT":
            await asyncio.to_thread(storage.upload, await request.read(), uri)
            return web.Response(status=204)
        return web.Response(body=await asyncio.to_thread(storage.read, uri), content_type="application/json")
    except RankplaneError as error:
        if request.method == "GET" and isinstance(error, storage.MissingError):
            return web.Response(status=204)
        raise web.HTTPServiceUnavailable(text=str(error)) from None
