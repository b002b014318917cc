"""MNIST digits reduced to a few principal components, for the bundled models."""

from .mnist import MNISTDataModule

__all__ = ["MNISTDataModule"]
