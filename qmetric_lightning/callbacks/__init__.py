"""Lightning's side of a run: its hooks go to a recorder, and values come back to its loggers."""

from qmetric_lightning.callbacks.monitors import (
    CircuitMonitor,
    FeatureSpaceMonitor,
    GradientMonitor,
    TrainingDynamicsMonitor,
)
from qmetric_lightning.callbacks.qmetric import QMetric

__all__ = [
    "CircuitMonitor",
    "FeatureSpaceMonitor",
    "GradientMonitor",
    "QMetric",
    "TrainingDynamicsMonitor",
]
