"""The demo, from a wheel and away from the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from rankplane.contract.errors import RankplaneError
from rankplane_cli import demo
from tests.support.up import EXAMPLES, rankplane


def test_the_demo_tells_its_story_from_a_wheel(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=EXAMPLES.parent, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (scratch := tmp_path / "scratch").mkdir()
    outside = {"cwd": scratch, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site"), "TMPDIR": str(scratch)}}
    where = [sys.executable, "-c", "import rankplane; print(rankplane.__file__)"]
    assert subprocess.check_output(where, text=True, **outside).startswith(str(tmp_path))

    story = rankplane("demo", **outside).stdout

    assert story.index("Promoted: ") < story.index("RolledBack: ") < story.index("none of them by ctr-doubled")
    assert "RolledBack: ctr-backwards agrees -0." in story
    assert not list(scratch.iterdir())


def test_the_demo_fails_when_its_story_does_not_happen(monkeypatch):
    monkeypatch.setattr(demo, "_SERVICE", demo._SERVICE.replace("scenes:", "scenery:"))
    with pytest.raises(RankplaneError, match=r"(?s)failed while waiting for ctr-v1 to serve.*scenery"):
        demo.tell_the_story()
