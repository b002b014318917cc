"""Where MNIST's images come from: the bundled sample, IDX files on disk, or a download."""

import gzip
import math
import struct
import zlib
from importlib.resources import files
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

PIXELS = 28 * 28
MAX_IMAGES = 1_000_000
"""Files that announce more are refused unread. MNIST has 60,000."""

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MD5 = {
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}
"""The checksum of each gzipped file."""

_FOLDERS = ("", "raw", "MNIST/raw")  # the last two are torchvision's layout
_UNSIGNED_BYTES = 0x0800


class Digits(NamedTuple):
    """`images` (N, 784) and `labels` (N,), both uint8."""

    images: np.ndarray
    labels: np.ndarray


def read_sample() -> Digits:
    """The first 500 training images of each digit, which ship with the package."""
    with (files(__package__) / "mnist_sample.npz").open("rb") as file, np.load(file) as arrays:
        return Digits(arrays["images"], arrays["labels"])


def read_folder(folder: Path, part: Literal["train", "t10k"]) -> Digits:
    """The training or the test set, from the IDX files in `folder`."""
    images_path = _require(folder, f"{part}-images-idx3-ubyte")
    labels_path = _require(folder, f"{part}-labels-idx1-ubyte")
    images, labels = _read_idx(images_path, (28, 28)), _read_idx(labels_path, ())
    if len(images) != len(labels):
        raise ValueError(
            f"{images_path} holds {len(images)} images, but {labels_path} holds {len(labels)} "
            "labels. Use two files of the same set."
        )
    if labels.max(initial=0) > 9:
        raise _damaged(labels_path, f"it holds the label {labels.max()}, which is no digit")
    return Digits(images.reshape(-1, PIXELS), labels)


def has_test_set(folder: Path) -> bool:
    """Whether `folder` holds any file of the test set."""
    return any(_find(folder, name) for name in MD5 if name.startswith("t10k"))


def download_missing(folder: Path, mirror: str) -> None:
    """Fetch the files that `folder` lacks. One that fails its checksum is not kept."""
    import pooch

    for name, checksum in MD5.items():
        if _find(folder, name):
            continue
        url = f"{mirror.rstrip('/')}/{name}.gz"
        try:
            pooch.retrieve(url, f"md5:{checksum}", f"{name}.gz", folder, progressbar=True)
        except OSError as error:
            raise OSError(
                f"Could not download {url} ({error}). Put the file into {folder} yourself, or "
                "set another mirror."
            ) from error


def _find(folder: Path, name: str) -> Path | None:
    # Some archive tools unpack train-images-idx3-ubyte.gz as train-images.idx3-ubyte.
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))
    paths = (folder / inner / spelling for inner in _FOLDERS for spelling in spellings)
    return next((path for path in paths if path.is_file()), None)


def _require(folder: Path, name: str) -> Path:
    if path := _find(folder, name):
        return path
    raise FileNotFoundError(
        f"Found neither {name} nor {name}.gz in {folder} or in its MNIST/raw folder. Correct "
        "data_dir, set download to true, or leave data_dir out to use the bundled sample."
    )


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    header = struct.Struct(f">{2 + len(item_shape)}I")
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, count, *shape = header.unpack(file.read(header.size))
            if magic != _UNSIGNED_BYTES + 1 + len(item_shape) or tuple(shape) != item_shape:
                content = "28 × 28 images" if item_shape else "labels"
                raise _damaged(path, f"its header is not that of an IDX file of {content}")
            if count > MAX_IMAGES:
                raise _damaged(path, f"it announces {count:,} items; the limit is {MAX_IMAGES:,}")
            size = count * math.prod(item_shape)
            # Asking for one byte more finds trailing data, and makes gzip verify its checksum.
            data = file.read(size + 1)
    except (struct.error, EOFError) as error:
        raise _damaged(path, "it is cut short") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise _damaged(path, f"it does not unpack ({error})") from error
    if len(data) != size:
        fault = "is cut short of" if len(data) < size else "holds more than"
        raise _damaged(path, f"it {fault} the {count:,} items that it announces")
    return np.frombuffer(data, np.uint8).reshape(count, *item_shape)


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"Cannot read {path} as MNIST: {cause}. Replace it with a fresh copy.")
