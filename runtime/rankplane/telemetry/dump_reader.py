"""Reads a dump back, from its folder or from kafka://<brokers>/<topic>, with its feedback if it has any."""

import uuid
from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.parquet as pq
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition
from google.protobuf import json_format

from rankplane import storage
from rankplane.contract.errors import InvalidError, UnavailableError
from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.telemetry.dump_format import check_format, is_feedback

_KAFKA_SCHEME = "kafka://"
_KAFKA_SECONDS = 10
_BATCH_ROWS = 8192


def read_dump(uri: str, kafka_settings: Mapping[str, str] | None = None) -> Iterator[pa.RecordBatch]:
    """Each batch comes from one model node of one release."""
    return (rows for rows in read_with_feedback(uri, kafka_settings) if not is_feedback(rows.schema))


def read_with_feedback(uri: str, kafka_settings: Mapping[str, str] | None = None) -> Iterator[pa.RecordBatch]:
    """The same, and among them in any order the batches of feedback."""
    if uri.startswith(_KAFKA_SCHEME):
        return _read_topic(uri, kafka_settings or {})
    return _read_files(uri)


def read_dump_requests(uri: str) -> Iterator[RankRequest]:
    """Each request once, however many model nodes it went through."""
    seen = set()
    for rows in read_dump(uri):
        for text in map(str, rows.column("request").drop_null().to_pylist()):
            if hash(text) not in seen:
                seen.add(hash(text))
                yield json_format.Parse(text, RankRequest(), ignore_unknown_fields=True)


def _read_files(uri: str) -> Iterator[pa.RecordBatch]:
    files = [file for file in storage.list_files(uri) if file.name.endswith(".parquet") or not file.name]
    if not files:
        raise InvalidError(f"{storage.shown(uri)} holds no Parquet files. Pods write one every 30 seconds.")
    for file in files:
        label = storage.shown(file.uri)
        try:
            with pq.ParquetFile(pa.BufferReader(b"".join(storage.chunks(file.uri)))) as parquet:
                check_format(parquet.schema_arrow, label)
                yield from parquet.iter_batches(_BATCH_ROWS)
        except (pa.ArrowException, OSError) as error:
            raise InvalidError(f"{label} is not a whole Parquet file: {error}") from None


def _read_topic(uri: str, settings: Mapping[str, str]) -> Iterator[pa.RecordBatch]:
    brokers, _, topic = uri.removeprefix(_KAFKA_SCHEME).partition("/")
    if not (brokers and topic):
        raise InvalidError(f"{uri} should be written as kafka://host:port/topic.")
    try:
        for place, content in _messages({**settings, "bootstrap.servers": brokers}, topic):
            try:
                table = pa.ipc.open_stream(content).read_all()
            except (pa.ArrowException, OSError):
                raise InvalidError(f"{uri}, {place} is not part of a Rankplane dump.") from None
            check_format(table.schema, f"{uri}, {place}")
            yield from table.to_batches()
    except KafkaException as error:
        raise UnavailableError(f"Cannot read {uri}: {error.args[0].str()}.") from None


def _messages(settings: Mapping[str, str], topic: str) -> Iterator[tuple[str, bytes]]:
    """Those that were in the topic when reading began, since a live dump has no end."""
    own = {"group.id": f"rankplane-{uuid.uuid4().hex}", "enable.auto.commit": False, "enable.partition.eof": True}
    consumer = Consumer({"log_level": 0, **settings, **own})
    try:
        described = consumer.list_topics(topic, _KAFKA_SECONDS).topics[topic]
        if described.error:
            raise KafkaException(described.error)
        partitions = [TopicPartition(topic, number, OFFSET_BEGINNING) for number in described.partitions]
        ends = {each.partition: consumer.get_watermark_offsets(each, _KAFKA_SECONDS)[1] for each in partitions}
        consumer.assign(partitions)
        while ends:
            if (message := consumer.poll(_KAFKA_SECONDS)) is None:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            partition, offset, error = message.partition() or 0, message.offset() or 0, message.error()
            if error and error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)
            if error or offset >= ends.get(partition, 0):
                ends.pop(partition, None)
            else:
                yield f"partition {partition}, offset {offset}", message.value() or b""
    finally:
        consumer.close()
