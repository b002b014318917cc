"""The wheel that users get: built from the sdist, with the installed setuptools and no network."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = "qmetric_lightning"
INSTALLED_AS = {
    PACKAGE: PACKAGE,
    "models": f"{PACKAGE}/models",
    "datamodules": f"{PACKAGE}/datamodules",
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # A copy without build products, because an old egg-info's file list would hide an omission.
    source = tmp_path_factory.mktemp("wheel") / "source"
    products = (".*", "__pycache__", "*.egg-info", "build", "dist", "lightning_logs")
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(*products))
    done = subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation"],
        cwd=source,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (path,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_wheel_adds_one_package_with_every_file_and_the_command(wheel):
    packaged = {name for name in wheel if ".dist-info/" not in name}
    assert packaged == {
        f"{target}/{file.relative_to(ROOT / folder).as_posix()}"
        for folder, target in INSTALLED_AS.items()
        for file in (ROOT / folder).rglob("*")
        if file.is_file() and file.suffix != ".pyc" and not file.name.startswith(".")
    }
    data = ("py.typed", "datamodules/mnist_sample.npz", "datamodules/MNIST.md")
    assert {f"{PACKAGE}/{name}" for name in (*data, "report/templates/report.html")} <= packaged
    (entry_points,) = (text for name, text in wheel.items() if name.endswith("entry_points.txt"))
    assert entry_points.decode().split() == [
        "[console_scripts]",
        "qmetric",
        "=",
        "qmetric_lightning.cli.main:main",
    ]
