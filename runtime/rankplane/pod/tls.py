"""Credentials from a mounted TLS Secret, read again when it is rotated."""

import ssl
from contextlib import suppress

import grpc

from rankplane.contract.errors import UnavailableError
from rankplane.contract.pod import TlsSettings

_KEY, _CERTIFICATE, _AUTHORITY = "tls.key", "tls.crt", "ca.crt"


def server_credentials(tls: TlsSettings) -> grpc.ServerCredentials:
    def configuration() -> grpc.ServerCertificateConfiguration:
        authority = _read(tls, _AUTHORITY) if tls.mutual else None
        return grpc.ssl_server_certificate_configuration([(_read(tls, _KEY), _read(tls, _CERTIFICATE))], authority)

    loaded = revision(tls)

    def if_rotated() -> grpc.ServerCertificateConfiguration | None:
        nonlocal loaded
        before, loaded = loaded, revision(tls)
        return configuration() if loaded != before else None

    return grpc.dynamic_ssl_server_credentials(configuration(), if_rotated, tls.mutual)  # type: ignore[arg-type]


def server_context(tls: TlsSettings) -> ssl.SSLContext:
    """The same for HTTP."""

    def load() -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls.folder / _CERTIFICATE, tls.folder / _KEY)
        # A resumed session would outlive a rotation of the authority.
        context.num_tickets = 0
        context.options |= ssl.OP_NO_TICKET
        if tls.mutual:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(tls.folder / _AUTHORITY)
        return context

    loaded, current = revision(tls), load()

    def use_the_latest(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        nonlocal loaded, current
        with suppress(OSError):  # A Secret that is half written is read at a later handshake.
            if (now := revision(tls)) != loaded:
                loaded, current = now, load()
        connection.context = current

    current.sni_callback = use_the_latest
    return current


def client_credentials(tls: TlsSettings) -> grpc.ChannelCredentials:
    """For calls to the service's other pods, which hold the same certificate."""
    authority = _read(tls, _AUTHORITY) if (tls.folder / _AUTHORITY).exists() else None
    return grpc.ssl_channel_credentials(authority, _read(tls, _KEY), _read(tls, _CERTIFICATE))


def revision(tls: TlsSettings) -> list[int]:
    """Changes when the Secret does."""
    return [file.stat().st_mtime_ns for file in sorted(tls.folder.glob("[!.]*"))]


def _read(tls: TlsSettings, name: str) -> bytes:
    try:
        return (tls.folder / name).read_bytes()
    except OSError as error:
        raise UnavailableError(f"the TLS Secret's {name} cannot be read: {error.strerror}") from None
