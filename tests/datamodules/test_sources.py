import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from qmetric_lightning.datamodules import MNISTDataModule, sources

from tests.datamodules.idx_files import idx_bytes, write_mnist

REAL = Path(__file__).parents[3] / "shared" / "data" / "mnist"
needs_real_files = pytest.mark.skipif(not REAL.is_dir(), reason="needs MNIST's IDX files")
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def test_sample_has_500_of_each_digit():
    images, labels = sources.read_sample()
    assert images.shape == (5000, 784)
    assert np.bincount(labels).tolist() == [500] * 10


@needs_real_files
def test_sample_is_the_start_of_the_real_training_set():
    sample, real = sources.read_sample(), sources.read_folder(REAL, "train")
    for digit in range(10):
        expected = real.images[real.labels == digit][:500]
        assert len(expected) > 300
        assert np.array_equal(sample.images[sample.labels == digit][: len(expected)], expected)


@pytest.mark.slow
@needs_real_files
def test_real_test_set_has_the_listed_checksums_and_2115_zeros_and_ones():
    for name in ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"):
        assert hashlib.md5((REAL / f"{name}.gz").read_bytes()).hexdigest() == sources.MD5[name]
    data = MNISTDataModule(data_dir=REAL)
    data.setup()
    assert sum(len(classes) for _, classes in data.test_dataloader()) == 2115


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("inner", ["", "raw", "MNIST/raw"])
def test_reads_each_layout(tmp_path, inner, gzipped):
    written = write_mnist(tmp_path / inner, gzipped=gzipped)
    images, labels = sources.read_folder(tmp_path, "train")
    assert np.array_equal(images, written[IMAGES].reshape(-1, 784))
    assert np.array_equal(labels, written[LABELS])


def test_reads_names_as_archive_tools_unpack_them(tmp_path):
    write_mnist(tmp_path)
    (tmp_path / IMAGES).rename(tmp_path / "train-images.idx3-ubyte")
    assert len(sources.read_folder(tmp_path, "train").images) == 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (IMAGES, lambda data: data[:-1], "cut short"),
        (IMAGES, lambda data: b"", "cut short"),
        (IMAGES, lambda data: data + b"\0", "holds more"),
        (IMAGES, lambda data: b"<html>Not found</html>", "header"),
        (IMAGES, lambda data: idx_bytes(np.zeros(200)), "header"),
        (IMAGES, lambda data: idx_bytes(np.zeros((200, 32, 32))), "header"),
        (IMAGES, lambda data: data[:4] + b"\xff" * 4 + data[8:], "limit"),
        (LABELS, lambda data: data[:-1] + b"\x1a", "label 26"),
        (LABELS, lambda data: idx_bytes(np.zeros(199)), "199 labels"),
        (f"{IMAGES}.gz", lambda data: data[:500], "cut short"),
        (f"{IMAGES}.gz", gzip.decompress, "does not unpack"),
        (f"{IMAGES}.gz", lambda data: data[:-8] + bytes(4) + data[-4:], "does not unpack"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, damage, cause):
    write_mnist(tmp_path, gzipped=name.endswith(".gz"))
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        sources.read_folder(tmp_path, "train")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=f"{IMAGES}.*download"):
        sources.read_folder(tmp_path, "train")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The folder and the address of a server on loopback, whose checksums are the expected ones."""
    folder = tmp_path / "served"
    for name in write_mnist(folder, gzipped=True):
        checksum = hashlib.md5((folder / f"{name}.gz").read_bytes()).hexdigest()
        monkeypatch.setitem(sources.MD5, name, checksum)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_downloads_once_with_a_progress_bar(tmp_path, mirror, capsys):
    data = MNISTDataModule(counts=20, data_dir=tmp_path / "new", download=True, mirror=mirror[1])
    data.prepare_data()
    assert "100%" in capsys.readouterr().err
    data.prepare_data()
    assert "GET" not in capsys.readouterr().err
    data.setup()
    assert len(data.test_dataloader().dataset) == 20


def test_a_download_with_a_wrong_checksum_is_not_kept(tmp_path, mirror):
    served, address = mirror
    (served / f"{IMAGES}.gz").write_bytes(b"something else")
    with pytest.raises(ValueError, match=IMAGES):
        sources.download_missing(tmp_path / "new", address)
    assert not list((tmp_path / "new").iterdir())


def test_a_failed_download_names_the_address(tmp_path, mirror):
    with pytest.raises(OSError, match=f"Could not download .*/absent/{IMAGES}.gz"):
        sources.download_missing(tmp_path / "new", f"{mirror[1]}/absent")
