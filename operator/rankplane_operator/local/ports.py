"""Loopback ports for local pods."""

import socket

from rankplane.contract.errors import InvalidError

HOST = "127.0.0.1"
_LAST_PORT = 65535
# Left free above --port, so that the first service can scale.
_ROOM = 100


def check_free(port: int, option: str = "--port") -> None:
    """gRPC would share a taken port with its owner and say nothing."""
    if port > _LAST_PORT:
        raise InvalidError(f"There is no port {port}. Choose a lower {option}.")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            raise InvalidError(f"Port {port} cannot be used: {error.strerror}. Choose another {option}.") from None


class Ports:
    """Never hands one out twice, since its pod may not have bound it yet."""

    def __init__(self, *firsts: int | None) -> None:
        self._given = {port for first in firsts if first for port in range(first, first + _ROOM)}

    def pick(self) -> int:
        while True:
            with socket.socket() as probe:
                probe.bind((HOST, 0))
                port: int = probe.getsockname()[1]
            if port not in self._given:
                self._given.add(port)
                return port
