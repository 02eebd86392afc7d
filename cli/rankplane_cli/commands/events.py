"""`rankplane events`: past events into the store or into training rows, and a user out of the store."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rankplane.contract.errors import InvalidError, RankplaneError, UnavailableError
from rankplane_cli.options import Context, Files, Namespace, Service, State, check_output, duration_seconds

if TYPE_CHECKING:
    from rankplane.contract.events import Events
    from rankplane.events.store import EventStore
    from rankplane.resources.service import RankService

app = typer.Typer(help="Fill counters from past events, and erase a user.", no_args_is_help=True)

_EVENTS_HELP = "A table of past events: type, item_id or item_key, time_unix_ms, and what else an event has."


@app.command()
def load(
    name: Service,
    events: Annotated[str, typer.Argument(metavar="EVENTS", help=_EVENTS_HELP)],
    state: State = None,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Give a running service's counters the events from before they began. It is safe to run again."""
    import asyncio

    from rankplane.events.admin import load_past
    from rankplane.events.past import past_events, read_facts
    from rankplane.tables.scratch import scratch
    from rankplane_cli.tables import opened_rows

    with _connected(name, state, namespace, context) as (service, store), scratch() as database:
        spec = _with_counters(service)
        with opened_rows(events) as source:
            read_facts(database, source, spec, time.time())
        loaded = asyncio.run(load_past(store, spec, *past_events(database)))
    notes = {
        f"These counters now reach further back: {', '.join(loaded.counters)}.": loaded.counters,
        f"{loaded.too_old:,} are older than their counters' windows.": loaded.too_old,
        f"{loaded.covered:,} are from a time that their counters hold already.": loaded.covered,
    }
    print(f"Loaded {loaded.events:,} events into {name}.", *filter(notes.get, notes), file=sys.stderr)


@app.command()
def backfill(
    files: Files,
    events: Annotated[str, typer.Option(help=_EVENTS_HELP)],
    rows: Annotated[str, typer.Option("--input", help="A table of training rows, each with a time, item and user.")],
    output: Annotated[str, typer.Option(help="The Parquet file to write.")],
    service_name: Annotated[str | None, typer.Option("--service", help="Default: the first in the files.")] = None,
    time_column: Annotated[
        str | None, typer.Option("--time", help="The rows' time. Default: served_at_unix_ms or time_unix_ms.")
    ] = None,
    delay: Annotated[str, typer.Option(help="An event counts this long after it arrived.")] = "0s",
) -> None:
    """Add a column events.<name> for each of a service's counters, as it stood at each row's time."""
    from rankplane.events.backfill import Backfill
    from rankplane.events.past import read_facts
    from rankplane.resources.offline import choose_service, read_sound_files
    from rankplane.storage import object_store
    from rankplane.tables.scratch import scratch, write_parquet
    from rankplane_cli.tables import opened_rows

    check_output(output, {"--input": rows, "--events": events})
    service, delay_seconds = (
        choose_service(read_sound_files(files), service_name, files),
        duration_seconds(delay, "--delay"),
    )
    spec, items = _with_counters(service), service.spec.items
    with ExitStack() as stack:
        database, source = stack.enter_context(scratch()), stack.enter_context(opened_rows(rows))
        read_facts(database, stack.enter_context(opened_rows(events)), spec, time.time())
        filler = Backfill(database, spec, (stack.enter_context(opened_rows(items.uri)), items.key) if items else None)
        write_parquet(
            file := database.folder / "rows.parquet", *filler.add_to(source, time_column, delay_seconds, time.time())
        )
        object_store.upload(file, output)
        cold = filler.cold_rows()
    print(
        f"Wrote {source.rows:,} rows with {len(spec.counters)} counters to {object_store.shown(output)}.",
        *([f"In {cold:,} of them, a counter's window begins before the first event."] if cold else []),
        file=sys.stderr,
    )


@app.command()
def erase(
    name: Service,
    users: Annotated[list[str], typer.Option("--user", help="The user's id. It can be repeated.")],
    state: State = None,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Remove a user's counters and answers from a running service's event store."""
    import asyncio

    from rankplane.events.admin import await_steps, erase_user

    async def erase_all(store: "EventStore") -> int:
        await await_steps(store)
        return sum([await erase_user(store, user) for user in users])

    if not all(users):
        raise typer.BadParameter("it is empty.", param_hint="--user")
    with _connected(name, state, namespace, context) as (service, store):
        removed = asyncio.run(erase_all(store))
    dump = " Its dump is not changed, and has the column user_id." if service.spec.dump else ""
    print(f"Removed {removed:,} record{'s' * (removed != 1)} from the event store of {name}.{dump}", file=sys.stderr)


def _with_counters(service: "RankService") -> "Events":
    if not (service.events and service.events.counters):
        raise InvalidError(f"{service.name} has no counters. Add them to spec.events.counters.")
    return service.events


@contextmanager
def _connected(
    name: str, state: Path | None, namespace: str | None, context: str | None
) -> "Iterator[tuple[RankService, EventStore]]":
    from rankplane.contract.pod import EVENT_STORE_PATH
    from rankplane.events.remote import RemoteStore
    from rankplane_cli.backend import connect
    from rankplane_cli.backend.admin import AdminCalls, ready_ranker

    backend = connect(state, namespace, context)
    service = backend.service(name)
    if service.events is None:
        raise InvalidError(f"{name} has no event store, since it has no spec.events.")
    admin = AdminCalls(backend, name, ready_ranker(service))

    def call(body: bytes) -> bytes:
        try:
            return admin.post(EVENT_STORE_PATH, body)
        except RankplaneError as error:
            raise UnavailableError(f"{str(error).rstrip('.')}. It is safe to run the command again.") from None

    with closing(admin):
        yield service, RemoteStore(call)
