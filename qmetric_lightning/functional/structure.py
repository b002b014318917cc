"""The two metrics that need only a circuit's gate counts."""

from torch import Tensor

from qmetric_lightning.functional.arguments import Values, as_real, require_count, scalar, undefined


def qlr(gate_widths: Values) -> Tensor:
    """Quantum locality ratio: the share of gates that act on one qubit.

    Args:
        gate_widths: Shape (gates,): the number of qubits of each gate.

    Returns:
        A scalar. NaN if there are no gates.

    >>> qlr([1, 1, 1, 2])
    tensor(0.7500, dtype=torch.float64)
    """
    widths = as_real(gate_widths, "gate_widths").double()
    if widths.ndim != 1 or not ((widths >= 1) & (widths % 1 == 0)).all():
        raise ValueError(
            "gate_widths must list each gate's number of qubits, such as [1, 1, 2]; got shape "
            f"{tuple(widths.shape)}, starting with {widths.flatten()[:5].tolist()}"
        )
    return (widths == 1).double().mean()


def qvc(n_parameters: int, n_qubits: int, depth: int) -> Tensor:
    """Quantum volume contribution: trainable parameters / (qubits × depth).

    Returns:
        A scalar. NaN for a circuit without qubits or gates.

    >>> qvc(n_parameters=12, n_qubits=3, depth=21)
    tensor(0.1905, dtype=torch.float64)
    """
    require_count(n_parameters, "n_parameters")
    require_count(n_qubits, "n_qubits")
    require_count(depth, "depth")
    return scalar(n_parameters / (n_qubits * depth)) if n_qubits and depth else undefined()
