"""`rankplane up`."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from rankplane_cli.options import Files


def run(
    files: Files,
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="Where the first service's first replica listens.")
    ] = 9000,
    http_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Where it also answers in JSON over HTTP. Off unless given.")
    ] = None,
    state: Annotated[Path, typer.Option(file_okay=False, help="Keeps status, history and logs.")] = Path(".rankplane"),
) -> None:
    """Run the resources in YAML files on this machine, and follow edits to them."""
    import asyncio
    import logging

    from rankplane_operator.local.state import StateFolder
    from rankplane_operator.local.up import run_up

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    asyncio.run(run_up(files, port, StateFolder(state), _say, http_port))


def _say(line: str) -> None:
    # Serving goes on when nobody reads any more.
    with suppress(OSError):
        print(time.strftime("%H:%M:%S"), line, flush=True)
