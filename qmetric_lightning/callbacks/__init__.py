"""Lightning callbacks: when to measure and where to log.

A batch's path: `monitor` gets Lightning's hooks and tells the `session`, which calls the probes
(`gradients`, `wiring`, `dynamics`, `layer_probe`). They enter values in the `ledger`'s report,
from which the `publisher` feeds the loggers and `views` the terminal, TensorBoard and the files.
"""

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
