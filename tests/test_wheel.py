"""The sdist and the wheel built from it, with the installed setuptools and no network."""

import shutil
import subprocess
import sys
import tarfile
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
def source(tmp_path_factory):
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
    return source


@pytest.fixture
def wheel(source):
    (path,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.slow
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


@pytest.mark.slow
def test_sdist_holds_the_code_the_manual_and_the_tests(source):
    (path,) = (source / "dist").glob("*.tar.gz")
    with tarfile.open(path) as archive:
        packaged = {member.name.partition("/")[2] for member in archive if member.isfile()}
    folders = (*INSTALLED_AS, "benchmarks", "docs", "examples", "scripts", "tests")
    assert packaged >= {"CHANGELOG.md", "LICENSE", "README.md"} | {
        file.relative_to(source).as_posix()
        for folder in folders
        for file in (source / folder).rglob("*")
        if file.is_file()
    }
