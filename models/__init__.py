"""The case study's hybrid model and its classical baseline."""

from .classical import ClassicalClassifier
from .classifier import Classifier
from .hybrid import HybridClassifier

__all__ = ["ClassicalClassifier", "Classifier", "HybridClassifier"]
