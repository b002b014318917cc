"""Where the models and checkpoints that version 0.1 pickled look for their layer's class."""

from qmetric_lightning.layers.qiskit.accelerated_connector import AcceleratedConnector

__all__ = ["AcceleratedConnector"]
