"""Writes a sample of requests to Parquet or Kafka. It has its own thread, and drops rather than blocks."""

import contextlib
import logging
import math
import queue
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import farmhash
import pyarrow as pa
import pyarrow.parquet as pq
from confluent_kafka import KafkaError, KafkaException, Message, Producer

from rankplane import storage
from rankplane.contract.errors import InvalidError
from rankplane.contract.pod import read_secret
from rankplane.contract.ranker_pb2 import Outcome
from rankplane.contract.sources import Dump, Kafka
from rankplane.telemetry.dump_format import FEEDBACK_FOLDER, DumpRecord, feedback_table, to_table

_QUEUE_RECORDS = 64
# An offer refers to rows of the item table, which updates may reuse a few seconds after the request.
_STALE_SECONDS = 3
_FILE_BYTES = 16 << 20
_FILE_SECONDS = 30
# Brokers refuse a message above 1 MB by default.
_MESSAGE_BYTES = 900_000
_CLOSE_SECONDS = 5

_log = logging.getLogger(__name__)

Offer = Callable[[], Iterable[DumpRecord]]


class _Part(NamedTuple):
    folder: tuple[str, ...]
    experiment: str
    """It may have other columns, and so gets files of its own."""
    key: str
    """Of a Kafka message."""
    table: pa.Table


class Dumper:
    def __init__(self, dump: Dump, secrets: Path | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._share, self._clock = dump.percent / 100, clock
        self._records_feedback = dump.feedback
        self._queue: queue.Queue[tuple[float, Callable[[], Iterable[_Part]]]] = queue.Queue(_QUEUE_RECORDS)
        self._closed = threading.Event()
        self._warned_at = -math.inf
        self.dropped = 0
        """Offers that found the queue full, or waited too long in it."""
        self.failures = 0
        """Records, files and messages that could not be written."""
        self._sink = _Topic(dump.kafka, secrets, self._failed) if dump.kafka else _Files(str(dump.uri))
        self._thread = threading.Thread(target=self._run, name="dump", daemon=True)
        self._thread.start()

    def sampled(self, request_id: str) -> bool:
        """Feedback may reach any pod, so with it the id decides, and all pods choose alike."""
        if self._records_feedback and request_id:
            return bool(farmhash.fingerprint64(f"dump:{request_id}") < self._share * 2**64)
        return random.random() < self._share

    def offer(self, gather: Offer) -> None:
        """Never blocks. `gather` is called on the dumper's thread, so that gathering costs the caller nothing."""
        self._enqueue(self._clock(), lambda: map(_record_part, list(gather())))

    def wants_feedback(self, outcome: Outcome) -> bool:
        return self._records_feedback and bool(outcome.request_id) and self.sampled(outcome.request_id)

    def offer_feedback(self, outcomes: Sequence[Outcome]) -> None:
        """Never blocks. It refers to nothing that changes, so it never goes stale."""
        self._enqueue(math.inf, lambda: [_Part((FEEDBACK_FOLDER,), "", "", feedback_table(outcomes))])

    def _enqueue(self, offered_at: float, parts: Callable[[], Iterable[_Part]]) -> None:
        try:
            self._queue.put_nowait((offered_at, parts))
        except queue.Full:
            self.dropped += 1

    def close(self) -> None:
        """Writes what is held, and gives up after a few seconds."""
        self._closed.set()
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait((math.inf, tuple))  # Only to wake the thread.
        self._thread.join(_CLOSE_SECONDS + 1)

    def _run(self) -> None:
        while not (self._closed.is_set() and self._queue.empty()):
            self._attempt(self._write_next)
            self._attempt(self._sink.tend)
        self._attempt(self._sink.flush)

    def _write_next(self) -> None:
        try:
            offered_at, parts = self._queue.get(timeout=1)
        except queue.Empty:
            return
        if self._clock() - offered_at > _STALE_SECONDS:
            self.dropped += 1
            return
        for part in parts():
            self._sink.write(part)

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:  # Whatever went wrong with one record, the next must still be written.
            self._failed(error)

    def _failed(self, cause: object) -> None:
        self.failures += 1
        if time.monotonic() - self._warned_at > 60:
            self._warned_at = time.monotonic()
            _log.warning("Part of the dump was lost (%d failures so far): %s", self.failures, cause)


def _record_part(record: DumpRecord) -> _Part:
    served = record.provenance
    folder = served.scene, record.node, served.release
    return _Part(folder, served.experiment, record.request.request_id, to_table(record))


class _Files:
    """Gathers records into files under <scene>/<node>/<release>, since those decide the columns."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._held: dict[tuple[str, str], list[pa.Table]] = {}
        self._bytes, self._since = 0, time.monotonic()

    def write(self, part: _Part) -> None:
        folder = "/".join(quote(step, safe="") for step in part.folder)
        self._held.setdefault((folder, part.experiment), []).append(part.table)
        self._bytes += part.table.nbytes

    def tend(self) -> None:
        if self._bytes > _FILE_BYTES or time.monotonic() - self._since > _FILE_SECONDS:
            self.flush()

    def flush(self) -> None:
        held, self._held, self._bytes, self._since = self._held, {}, 0, time.monotonic()
        for (folder, _), tables in held.items():
            for table in _merged(tables):
                content = pa.BufferOutputStream()
                pq.write_table(table, content, compression="zstd")
                name = f"{folder}/{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:8]}.parquet"
                storage.upload(content.getvalue().to_pybytes(), storage.join(self._uri, name))


def _merged(tables: Iterable[pa.Table]) -> list[pa.Table]:
    """As few tables as there can be with no value changing its type, since types decide hashes."""
    groups: list[tuple[pa.Schema, list[pa.Table]]] = []
    for table in tables:
        for index, (schema, members) in enumerate(groups):
            try:
                groups[index] = pa.unify_schemas([schema, table.schema]), members
            except pa.ArrowException:
                continue
            members.append(table)
            break
        else:
            groups.append((table.schema, [table]))
    return [pa.concat_tables(members, promote_options="default") for _, members in groups]


class _Topic:
    """Each message is an Arrow IPC stream, keyed by request id."""

    def __init__(self, kafka: Kafka, secrets: Path | None, failed: Callable[[object], None]) -> None:
        self._topic, self._failed = kafka.topic, failed
        own = {"queue.buffering.max.kbytes": _FILE_BYTES >> 10, "message.timeout.ms": 30_000, "log_level": 0}
        settings = {**own, **read_secret(secrets, kafka.secret_ref), "bootstrap.servers": ",".join(kafka.brokers)}
        try:
            self._producer = Producer(settings)
        except KafkaException as error:
            raise InvalidError(f"The Kafka settings in the dump's Secret are refused: {error.args[0].str()}") from None

    def write(self, part: _Part) -> None:
        table, content = part.table, pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(content, table.schema, options=options) as writer:
            writer.write_table(table)
        message, half = content.getvalue().to_pybytes(), table.num_rows // 2
        if len(message) > _MESSAGE_BYTES and half:
            self.write(part._replace(table=table.slice(0, half)))
            self.write(part._replace(table=table.slice(half)))
        else:
            self._producer.produce(self._topic, message, part.key or None, on_delivery=self._delivered)

    def _delivered(self, error: KafkaError | None, _: Message) -> None:
        if error:
            self._failed(error.str())

    def tend(self) -> None:
        self._producer.poll(0)

    def flush(self) -> None:
        self._producer.flush(_CLOSE_SECONDS)
