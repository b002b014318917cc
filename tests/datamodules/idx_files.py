"""Small IDX files for the tests, written from the format's description."""

import gzip

import numpy as np
from qmetric_lightning.datamodules.sources import read_sample


def idx_bytes(array):
    sizes = b"".join(size.to_bytes(4, "big") for size in array.shape)
    return bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes()


def write_mnist(folder, *, gzipped=False):
    """Write 20 training and 10 test images of each digit; return the arrays by file name."""
    images, labels = read_sample()
    by_position = np.arange(5000).reshape(10, 500).T
    train, test = by_position[:20].ravel(), by_position[-10:].ravel()
    arrays = {
        "train-images-idx3-ubyte": images[train].reshape(-1, 28, 28),
        "train-labels-idx1-ubyte": labels[train],
        "t10k-images-idx3-ubyte": images[test].reshape(-1, 28, 28),
        "t10k-labels-idx1-ubyte": labels[test],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        if gzipped:
            (folder / f"{name}.gz").write_bytes(gzip.compress(idx_bytes(array), 1))
        else:
            (folder / name).write_bytes(idx_bytes(array))
    return arrays
