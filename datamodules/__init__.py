"""Data for the bundled models: MNIST digits, or a table of the user's own."""

from .mnist import MNISTDataModule
from .table import TableDataModule

__all__ = ["MNISTDataModule", "TableDataModule"]
