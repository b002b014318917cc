"""Reads the noise of a PennyLane layer. Importing this module does not import PennyLane."""

import math
from collections.abc import Iterable
from typing import Any

from qmetric_lightning.layers.output_noise import PARAMETER_SHIFT_GAIN, OutputNoise

_EXACT_DEVICES = {
    *("default.mixed", "default.qubit", "default.tensor", "reference.qubit"),
    *("lightning.gpu", "lightning.kokkos", "lightning.qubit"),
}
NOISE_TRANSFORMS = {"add_noise", "insert", "mitigate_with_zne"}
TRANSFORMS_THAT_KEEP_OUTPUTS = {
    *("batch_input", "broadcast_expand", "cancel_inverses", "combine_global_phases", "compile"),
    *("commute_controlled", "decompose", "defer_measurements", "diagonalize_measurements"),
    *("merge_amplitude_embedding", "merge_rotations", "remove_barrier", "single_qubit_fusion"),
    *("split_non_commuting", "split_to_single_terms", "undo_swaps", "unitary_to_rot"),
}


def qnode_noise(qnode: Any, has_channels: bool | None = None) -> OutputNoise:
    """The sampling and device noise of a QNode.

    Args:
        qnode: The QNode.
        has_channels: Whether its quantum function applies channels; None if it was not read.
    """
    name = getattr(qnode.device, "short_name", qnode.device.name)
    is_hardware, shots = name not in _EXACT_DEVICES, qnode.shots.total_shots
    bias = f"it runs on the device {name}" if is_hardware else _bias(qnode, has_channels)
    parts = 0.0, shots, bias, None, 0.0, shots, _gain(qnode)
    return OutputNoise(*parts, is_hardware=is_hardware, shares_shots=True)


def transform_names(qnode: Any) -> set[str]:
    """The transforms that the QNode applies to its function."""
    return _names(qnode.compile_pipeline)


def _names(transforms: Iterable[Any]) -> set[str]:
    return {getattr(each.tape_transform, "__name__", str(each)) for each in transforms}


def _bias(qnode: Any, has_channels: bool | None) -> str | None:
    if has_channels or NOISE_TRANSFORMS & transform_names(qnode):
        return "its circuit has noise channels"
    # A transformed device keeps the name of the original.
    device = qnode.device
    transforms: list[Any] = []
    while hasattr(device, "original_device"):
        device, transforms = device.original_device, [*transforms, device.transform]
    if changing := _names(transforms) - TRANSFORMS_THAT_KEEP_OUTPUTS:
        return f"its device has the transform {min(changing)}"
    if getattr(device, "readout_err", None):
        return "its device has a readout error"
    if device.name == "default.mixed" and has_channels is None:
        return "its device simulates noise"
    return None


def _gain(qnode: Any) -> float:
    """With PennyLane's default steps, by which a difference of two runs is divided."""
    options = qnode.gradient_kwargs
    if qnode.diff_method == "finite-diff":
        steps = 2 if options.get("strategy") == "center" else 1
        return math.sqrt(2) / (steps * options.get("h", 1e-7))
    if qnode.diff_method == "spsa":
        directions = options.get("num_directions", 1)
        return PARAMETER_SHIFT_GAIN / options.get("h", 1e-5) / math.sqrt(directions)
    return 1.0 if "hadamard" in str(qnode.diff_method) else PARAMETER_SHIFT_GAIN
