"""What can be checked of the CUDA image without building it."""

from pathlib import Path

ROOT = Path(__file__).parents[2]


def pins(name):
    lines = (line.partition(" ;")[0] for line in (ROOT / name).read_text().splitlines())
    return {tuple(line.split("==")) for line in lines if "==" in line}


def test_the_cuda_lock_agrees_with_the_main_one():
    cuda = {(name.removesuffix("-gpu"), version) for name, version in pins("requirements-cuda.lock")}
    assert {pin for pin in cuda if not pin[0].startswith("nvidia-")} <= pins("requirements.lock"), "run make lock"
    assert dict(cuda)["nvidia-cuda-runtime"].startswith("13."), "docs/towers.md gives the driver for CUDA 13"
