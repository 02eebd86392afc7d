"""The ```sh run blocks of each page are run in order, as a reader would, in a folder that holds examples/.

The lines of a ```text block right after one must appear in its output, with `...` for any text. A block that ends in a
command that keeps running has a terminal of its own: it is left once that output has come. A block marked `again` is
repeated until it gives that output, where the page tells its reader to wait.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from tests.support.pages import PAGES, ROOT, blocks
from tests.support.up import free_ports
from tests.support.waiting import eventually

TOURS = {page.name: tour for page in PAGES if (tour := [each for each in blocks(page, "sh") if "run" in each.marks])}
KEEPS_RUNNING = re.compile(r"(rankplane (up|load|.*--watch)|visitors\.py)\b.*\n\Z")


@pytest.fixture
def checkout():
    return Path(sys.executable).parent


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Only what the README installs, in an environment of its own."""
    folder, lock = tmp_path_factory.mktemp("wheel"), ROOT / "requirements.lock"
    uv = partial(subprocess.run, check=True, cwd=folder)
    uv(["uv", "build", "--quiet", "--wheel", "--build-constraints", lock, "--out-dir", folder, ROOT])
    uv(["uv", "venv", "--quiet", "--python", sys.executable, "venv"])
    (built,) = folder.glob("*.whl")
    uv(["uv", "pip", "install", "--quiet", "--python", "venv/bin/python", "--constraint", lock, f"{built}[train]"])
    return folder / "venv/bin"


@contextmanager
def terminal(script, folder, log):
    with log.open("w") as output:
        shell = subprocess.Popen(["bash", "-euc", script], cwd=folder, stdout=output, stderr=output, process_group=0)
    try:
        yield shell
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)
        shell.wait()
        print(script, log.read_text(), sep="\n")


def shows(output, expected):
    patterns = (".*".join(re.escape(part.strip()) for part in line.split("...")) for line in expected.splitlines())
    return all(re.search(pattern, output) for pattern in patterns)


def follow(shell, log, script, expected):
    def has_shown():
        assert shell.poll() in (None, 0)
        return shows(log.read_text(), expected)

    if KEEPS_RUNNING.search(script.replace("\\\n", " ")):
        eventually(has_shown, expected, timeout=240)
    else:
        assert shell.wait() == 0
        assert has_shown(), expected
    assert "Traceback" not in log.read_text()


def succeeds(script, folder, log, expected):
    with terminal(script, folder, log) as shell:
        return shell.wait() == 0 and shows(log.read_text(), expected)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("page", "installed"),
    [
        ("README.md", "checkout"),
        *(pytest.param(page, "checkout", marks=pytest.mark.long) for page in [*TOURS][1:]),
        *(pytest.param(page, "wheel", marks=pytest.mark.long) for page in ("README.md", "quickstart.md")),
    ],
)
def test_a_reader_can_follow_the_page(page, installed, tmp_path, request, monkeypatch):
    monkeypatch.setenv("PATH", str(request.getfixturevalue(installed)), prepend=os.pathsep)
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT / "examples", folder / "examples")
    shown_ports = {port for block in TOURS[page] for port in re.findall(r"-port (\d+)", block.text)}
    ports = {port: str(free_ports()) for port in shown_ports}

    def on_free_ports(text):
        return re.sub(r"(?<=-port )\d+|(?<=127\.0\.0\.1:)\d+", lambda port: ports.get(port[0], port[0]), text)

    with ExitStack() as terminals:
        for block in TOURS[page]:
            script, log = on_free_ports(block.text), tmp_path / block.place
            if "again" in block.marks:
                eventually(partial(succeeds, script, folder, log, block.output), block.output, timeout=240)
                continue
            shell = terminals.enter_context(terminal(script, folder, log))
            follow(shell, log, script, on_free_ports(block.output))
            if "--watch" in script:
                os.killpg(shell.pid, signal.SIGTERM)
