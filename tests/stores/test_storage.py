import socket
import threading
from contextlib import contextmanager, suppress
from datetime import timedelta

import obstore
import pytest
from obstore.store import S3Store

from rankplane.contract.errors import InvalidError, UnavailableError
from rankplane.storage import object_store
from tests.support.minio import ACCESS_KEY, BUCKET


def check_round_trip(root, tmp_path):
    large = tmp_path / "large"
    large.write_bytes(bytes(range(256)) * 50_000)
    names = ["day=2026-12-25 10%3A00/part é#1.bin", "small"]
    object_store.upload(large, object_store.join(root, f"folder/{names[0]}"))
    object_store.upload(b"hello", object_store.join(root, "folder/small"))
    object_store.upload(b"other", object_store.join(root, "folder-2/small"))

    files = object_store.list_files(object_store.join(root, "folder"))
    assert [(file.name, file.size) for file in files] == [(names[0], 12_800_000), (names[1], 5)]
    assert object_store.list_files(object_store.join(root, "folder/")) == files
    assert [file.name for file in object_store.list_files(files[1].uri)] == [""]
    assert object_store.read(files[1].uri) == b"hello"
    object_store.download(files[0].uri, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == large.read_bytes()
    with pytest.raises(InvalidError, match="larger than the 100 bytes"):
        object_store.read(files[0].uri, limit=100)
    for call in (object_store.read, object_store.list_files):
        with pytest.raises(object_store.MissingError, match="absent: it does not exist"):
            call(object_store.join(root, "absent"))


@pytest.mark.parametrize("as_uri", [str, lambda path: path.as_uri()])
def test_files_go_to_a_folder_and_come_back(tmp_path, as_uri):
    check_round_trip(as_uri(tmp_path / "my store"), tmp_path)


def test_files_go_to_s3_and_come_back(minio, tmp_path):
    check_round_trip(minio.uri, tmp_path)


def test_failures_name_the_cause_and_keep_secrets(minio, monkeypatch):
    uri = f"{minio.uri}/file"
    object_store.upload(b"hello", uri)
    signed = obstore.sign(S3Store(BUCKET, client_options={"allow_http": True}), "GET", "file", timedelta(hours=1))
    assert object_store.read(signed) == b"hello"
    assert object_store.list_files(signed)[0].size == 5

    def failure(uri):
        with pytest.raises(UnavailableError) as caught:
            object_store.read(uri)
        message = str(caught.value)
        assert "/file" in message
        assert not any(secret in message for secret in ("X-Amz", ACCESS_KEY, "wrong-secret"))
        return message

    assert "SignatureDoesNotMatch" in failure(signed + "0")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    assert "SignatureDoesNotMatch" in failure(uri)
    minio.stop()
    assert "connection refused" in failure(uri)
    assert "connection refused" in failure(signed)


def test_an_unknown_scheme_is_refused():
    with pytest.raises(InvalidError, match="hdfs://models/a: unknown scheme"):
        object_store.read("hdfs://me:password@models/a")


@contextmanager
def cutting_proxy(server, after):
    """Hangs up on each connection once it has passed on `after` bytes. Gives its URL and each connection's bytes."""
    passed = []

    def copy(source, target, place=None):
        with suppress(OSError):
            while (block := source.recv(1 << 16)) and (place is None or passed[place] < after):
                target.sendall(block)
                if place is not None:
                    passed[place] += len(block)
            target.shutdown(socket.SHUT_RDWR)

    def serve(caller, place):
        with caller, socket.create_connection((server.host, server.port)) as store:
            threading.Thread(target=copy, args=(caller, store), daemon=True).start()
            copy(store, caller, place)

    def accept():
        with suppress(OSError):
            while True:
                caller, _ = listener.accept()
                passed.append(0)
                threading.Thread(target=serve, args=(caller, len(passed) - 1), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", passed
        listener.shutdown(socket.SHUT_RDWR)


def test_files_share_a_connection_and_a_cut_download_resumes(minio, monkeypatch):
    # The library resumes by itself only in a download's first seconds.
    monkeypatch.setitem(object_store._RETRY, "retry_timeout", timedelta(0))
    content, large, small = bytes(range(251)) * 80_000, f"{minio.uri}/large", f"{minio.uri}/small"
    object_store.upload(content, large)
    object_store.upload(b"hello", small)
    with cutting_proxy(minio, after=8 << 20) as (url, passed):
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        assert [object_store.read(small) for _ in range(5)] == [b"hello"] * 5
        assert len(passed) <= 2  # A read may begin before the last one's connection is back in the pool.
        assert b"".join(object_store.chunks(large)) == content
        assert len(passed) >= 3 and sum(passed) < 1.3 * len(content)

        download = object_store.chunks(large)
        next(download)
        monkeypatch.setenv("AWS_ENDPOINT_URL", minio.environment["AWS_ENDPOINT_URL"])
        object_store.upload(content[::-1], large)
        with pytest.raises(UnavailableError, match="changed during the download"):
            list(download)
