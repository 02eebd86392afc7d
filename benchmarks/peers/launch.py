"""Runs a peer on loopback, serving one ONNX file as the model "model", version "1"."""

import contextlib
import os
import signal
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import grpc

from benchmarks.machine import CACHE_HOME, free_port
from rankplane.contract.errors import UnavailableError
from rankplane.contract.inference_pb2 import ModelReadyRequest, ModelReadyResponse

PEERS = ("mlserver", "pytriton")
MODEL, VERSION = "model", "1"
INFER = "/inference.GRPCInferenceService/ModelInfer"
ENVIRONMENTS = CACHE_HOME / "peers"
_START_SECONDS = 240


class Peer(NamedTuple):
    target: str
    pid: int


def is_installed(name: str) -> bool:
    return (ENVIRONMENTS / name / "installed").exists()


@contextlib.contextmanager
def run_peer(name: str, model: Path, max_rows: int, cpus: Sequence[int] = ()) -> Iterator[Peer]:
    if not is_installed(name):
        raise UnavailableError(f"{name} is not installed. Run `make peers`.")
    port = free_port()
    pinning = ["taskset", "--cpu-list", ",".join(map(str, cpus))] if cpus else []
    script = Path(__file__).with_name(f"serve_{name}.py")
    command = [
        *pinning,
        f"{ENVIRONMENTS}/{name}/bin/python",
        str(script),
        str(model.resolve()),
        str(port),
        str(max_rows),
    ]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        environment = os.environ | {
            # Triton starts an embedded interpreter, which must find libpython and the environment's packages.
            "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
            "PATH": f"{ENVIRONMENTS / name / 'bin'}:{os.environ['PATH']}",
            "PYTRITON_HOME": folder,
        }
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            if not _becomes_ready(f"127.0.0.1:{port}", process):
                raise UnavailableError(f"{name} did not start:\n{Path(log.name).read_text()[-3000:]}")
            yield Peer(f"127.0.0.1:{port}", process.pid)
        finally:
            _stop(process)


def _becomes_ready(target: str, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    with grpc.insecure_channel(target, [("grpc.max_reconnect_backoff_ms", 200)]) as channel:
        ask = channel.unary_unary(
            "/inference.GRPCInferenceService/ModelReady",
            ModelReadyRequest.SerializeToString,
            ModelReadyResponse.FromString,
        )
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(grpc.RpcError):
                if ask(ModelReadyRequest(name=MODEL, version=VERSION), timeout=5).ready:
                    return True
            time.sleep(0.1)
    return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Triton frees its shared memory only when asked to stop, and leaves children behind when it is not."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(20)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
