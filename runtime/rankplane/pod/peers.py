"""Channels to the service's other pods, and to users' inference servers."""

import itertools
from collections.abc import Iterator, Sequence

import grpc

from rankplane.contract.errors import UnavailableError
from rankplane.contract.pod import TlsSettings
from rankplane.pod.tls import client_credentials, revision

_OPTIONS = [
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.max_receive_message_length", -1),
    # gRPC's defaults would leave a restarted peer unused for up to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 1000),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.enable_http_proxy", 0),
]


class Peers:
    """Used on the event loop only."""

    def __init__(self, tls: TlsSettings | None) -> None:
        self._tls = tls
        self._revision = revision(tls) if tls else []
        self._channels: dict[tuple[str, bool], grpc.aio.Channel] = {}
        self._turns: dict[tuple[str, ...], Iterator[str]] = {}

    def pod(self, targets: Sequence[str]) -> grpc.aio.Channel:
        """Each target in turn, passing over those that are known to be down."""
        if not targets:
            raise UnavailableError("it has no pods")
        turns = self._turns.get(tuple(targets)) or self._turns.setdefault(tuple(targets), itertools.cycle(targets))
        for target in itertools.islice(turns, len(targets)):
            channel = self._channel(target, own=True)
            if channel.get_state(try_to_connect=True) != grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                break
        return channel

    def server(self, target: str) -> grpc.aio.Channel:
        return self._channel(target, own=False)

    def follow_rotation(self) -> None:
        """Calls in progress keep their old channel, which closes when the last one lets go of it."""
        if self._tls and (current := revision(self._tls)) != self._revision:
            self._revision = current
            self._channels.clear()

    async def close(self) -> None:
        for channel in list(self._channels.values()):
            await channel.close()

    def _channel(self, target: str, own: bool) -> grpc.aio.Channel:
        if (target, own) not in self._channels:
            if own and self._tls:
                named = [("grpc.ssl_target_name_override", self._tls.server_name)] if self._tls.server_name else []
                channel = grpc.aio.secure_channel(target, client_credentials(self._tls), [*_OPTIONS, *named])
            else:
                channel = grpc.aio.insecure_channel(target, _OPTIONS)
            self._channels[target, own] = channel
        return self._channels[target, own]
