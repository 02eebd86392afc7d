"""Keeps an item table current from its Kafka topic."""

import gc
import logging
import time

from confluent_kafka import Message
from pydantic import ValidationError

from rankplane.contract.report import Stream
from rankplane.contract.sources import Deltas
from rankplane.stores.items import Change, ItemTable
from rankplane.stores.messages import ItemMessages
from rankplane.stores.position import first_problem
from rankplane.stores.topic import Follower, Surroundings, age_seconds

_log = logging.getLogger(__name__)
_WARNING_SECONDS = 60
_ROOM_POLL_SECONDS = 0.05


class Skipped:
    """Counts malformed messages, and logs one now and then."""

    def __init__(self, topic: str) -> None:
        self.count = 0
        self._topic = topic
        self._next_warning = 0.0

    def add(self, message: Message, error: Exception) -> None:
        self.count += 1
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_SECONDS
            cause = first_problem(error) if isinstance(error, ValidationError) else error
            place = f'"{self._topic}" partition {message.partition()} offset {message.offset()}'
            _log.warning("Skipped the message at %s (%d so far): %s", place, self.count, cause)


class ItemUpdates:
    def __init__(self, deltas: Deltas, items: ItemTable, pod: Surroundings) -> None:
        self._items = items
        self._messages = ItemMessages(items.table)
        self._follower = Follower(deltas.kafka, pod, items.table.position, self._take)
        self._skipped = Skipped(deltas.kafka.topic)
        self._newest_ms = 0

    @property
    def caught_up(self) -> bool:
        """Stays true through a later outage, in which the pod should go on serving."""
        return self._follower.caught_up

    def start(self) -> None:
        self._follower.start()

    def stop(self) -> None:
        """Blocks."""
        self._follower.stop()

    def report(self) -> Stream:
        stream = self._follower.report("items")
        problem = stream.problem
        if not problem and self._items.dropped:
            problem = (
                f"{self._items.dropped:,} upserts were dropped, because {self._items.max_overlay_rows:,} items had "
                "already changed. Publish a newer snapshot, or raise items.deltas.maxRows."
            )
        facts = {"malformed": self._skipped.count, "rows": self._items.overlay_rows, "problem": problem}
        return stream.model_copy(update={**facts, "age_seconds": age_seconds(self._newest_ms)})

    def _take(self, messages: list[Message]) -> None:
        parsed = []
        for message in messages:
            try:
                parsed.append((message, self._messages.parse(message.key(), message.value())))
            except ValueError as error:
                self._skipped.add(message, error)
        while not self._items.can_apply(len(parsed)):
            if self._follower.stopping.wait(_ROOM_POLL_SECONDS):
                return
            gc.collect()  # A failed request's traceback may be all that still holds its rows.
        if parsed:
            self._apply(parsed)

    def _apply(self, parsed: list[tuple[Message, Change]]) -> None:
        try:
            self._items.apply([change for _, change in parsed])
            self._newest_ms = max(self._newest_ms, parsed[-1][0].timestamp()[1])
        except MemoryError:
            raise
        except Exception as error:
            # A value can have the right type and still break a feature or a model. Halving finds its message.
            if len(parsed) == 1:
                self._skipped.add(parsed[0][0], error)
            else:
                self._apply(parsed[: len(parsed) // 2])
                self._apply(parsed[len(parsed) // 2 :])
