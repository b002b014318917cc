"""Reads the noise of a PennyLane QNode. Importing this module does not import PennyLane."""

from typing import Any

from qmetric_lightning.layers.output_noise import OutputNoise

_EXACT_DEVICES = {
    *("default.mixed", "default.qubit", "default.tensor", "reference.qubit"),
    *("lightning.gpu", "lightning.kokkos", "lightning.qubit"),
}
NOISE_TRANSFORMS = {"add_noise", "insert", "mitigate_with_zne"}


def qnode_noise(qnode: Any, has_channels: bool | None) -> OutputNoise:
    """The sampling and device noise of a QNode."""
    return OutputNoise(shots=qnode.shots.total_shots, device=_bias(qnode, has_channels))


def _bias(qnode: Any, has_channels: bool | None) -> str | None:
    device = qnode.device
    name = getattr(device, "short_name", device.name)
    if name not in _EXACT_DEVICES:
        return f"it runs on the device {name}"
    if has_channels or NOISE_TRANSFORMS & transform_names(qnode):
        return "its circuit has noise channels"
    if getattr(device, "readout_err", None):
        return "its device has a readout error"
    if name == "default.mixed" and has_channels is None:
        return "its device simulates noise"
    return None


def transform_names(qnode: Any) -> set[str]:
    """The transforms that the QNode applies to its function."""
    return {
        getattr(transform.tape_transform, "__name__", str(transform))
        for transform in qnode.compile_pipeline
    }
