"""Finds the quantum layers of a model."""

from collections.abc import Sequence

from qiskit_machine_learning.connectors import TorchConnector
from torch import nn

from qmetric_lightning.layers.circuit_module import CircuitModule, CircuitModuleLayer
from qmetric_lightning.layers.declared_layer import DeclaredLayer
from qmetric_lightning.layers.layer import QuantumLayer, offers_circuit
from qmetric_lightning.layers.pennylane.torch_layer import PennyLaneLayer, is_torch_layer
from qmetric_lightning.layers.qiskit.connector_layer import ConnectorLayer


def find_quantum_layers(
    module: nn.Module, names: Sequence[str] | None = None
) -> list[QuantumLayer]:
    """The quantum layers inside `module`, each once, however many names it has.

    Args:
        module: The model. If it is itself a quantum layer, the layer takes its class's name.
        names: The layers' names, as in ``module.named_modules()``; any kind of module can be
            named. By default: every Qiskit `TorchConnector`, PennyLane `TorchLayer` and module
            with a method ``quantum_circuit()``.

    Raises:
        ValueError: A name is not that of a module.
    """
    layers: dict[int, QuantumLayer] = {}
    for name, found in _search(module, "") if names is None else _look_up(module, names):
        if id(found) not in layers:
            adapter, label = _adapter(found), name or type(found).__name__
            layers[id(found)] = (
                adapter(label, found)
                if adapter
                else DeclaredLayer(label, found, inner=find_quantum_layers(found))
            )
    return list(layers.values())


def find_nested_layers(module: nn.Module) -> list[QuantumLayer]:
    """As `find_quantum_layers`, and also those inside another quantum layer."""
    names = [name for name, found in module.named_modules() if _adapter(found)]
    return find_quantum_layers(module, names)


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> nn.Module:
    """Put `new` under each name that `old` has. Returns `model`, or `new` if that is `old`."""
    if model is old:
        return new
    for name in [name for name, m in model.named_modules(remove_duplicate=False) if m is old]:
        model.set_submodule(name, new)
    return model


def _adapter(module: nn.Module) -> type[QuantumLayer] | None:
    if isinstance(module, TorchConnector):
        return ConnectorLayer
    if isinstance(module, CircuitModule):
        return CircuitModuleLayer
    if is_torch_layer(module):
        return PennyLaneLayer
    return QuantumLayer if offers_circuit(module) else None


def _search(module: nn.Module, path: str) -> list[tuple[str, nn.Module]]:
    """The outermost quantum modules: what is inside one belongs to it."""
    if _adapter(module):
        return [(path, module)]
    return [
        found
        for name, child in module.named_children()
        for found in _search(child, f"{path}.{name}" if path else name)
    ]


def _look_up(module: nn.Module, names: Sequence[str]) -> list[tuple[str, nn.Module]]:
    modules = dict(module.named_modules(remove_duplicate=False))
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in modules:
            existing = ", ".join(repr(known) for known in modules if known) or "none"
            raise ValueError(
                f"layers names {name!r}, which is not a module of {type(module).__name__}. "
                f"Its modules are: {existing}."
            )
    return [(name, modules[name]) for name in names]
