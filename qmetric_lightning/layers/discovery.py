"""Finds the quantum layers of a model."""

from collections.abc import Sequence
from typing import Any

from qiskit_machine_learning.connectors import TorchConnector
from torch import nn

from qmetric_lightning.layers.circuit_module import CircuitModule, CircuitModuleLayer
from qmetric_lightning.layers.declared_layer import DeclaredLayer
from qmetric_lightning.layers.layer import QuantumLayer, offers_circuit
from qmetric_lightning.layers.pennylane.bare_qnode import BareQNodeLayer
from qmetric_lightning.layers.pennylane.interception import route_of
from qmetric_lightning.layers.pennylane.qnode_search import qnodes_of
from qmetric_lightning.layers.pennylane.torch_layer import PennyLaneLayer, is_torch_layer
from qmetric_lightning.layers.qiskit.connector_layer import ConnectorLayer

_Found = tuple[str, nn.Module | QuantumLayer]


def find_quantum_layers(
    module: nn.Module, names: Sequence[str] | None = None
) -> list[QuantumLayer]:
    """The quantum layers inside `module`, each once, however many names it has.

    Args:
        module: The model. If it is itself a quantum layer, the layer takes its class's name.
        names: The layers' names, as in ``module.named_modules()`` or ``named_parameters()``; any
            kind of module can be named. By default: every Qiskit `TorchConnector`, PennyLane
            `TorchLayer`, module with a method ``quantum_circuit()`` and QNode that a module calls.

    Raises:
        ValueError: A name is not that of a module, a parameter or a QNode's layer.
    """
    layers: dict[int, QuantumLayer] = {}
    for name, found in _search(module, "") if names is None else _look_up(module, names):
        if id(found) not in layers:
            layers[id(found)] = found if isinstance(found, QuantumLayer) else _layer(name, found)
    return list(layers.values())


def find_bare_qnodes(module: nn.Module) -> list[BareQNodeLayer]:
    """Those of `find_quantum_layers` that are no module, but a QNode that one calls."""
    return [layer for layer in find_quantum_layers(module) if isinstance(layer, BareQNodeLayer)]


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


def _layer(name: str, module: nn.Module) -> QuantumLayer:
    name = name or type(module).__name__
    if adapter := _adapter(module):
        return adapter(name, module)
    inner = [each for each in find_quantum_layers(module) if not isinstance(each, BareQNodeLayer)]
    return DeclaredLayer(name, module, inner)


def _search(module: nn.Module, path: str, seen: set[int] | None = None) -> list[_Found]:
    """The outermost quantum modules, since what is inside one belongs to it, and bare QNodes."""
    seen = set() if seen is None else seen
    if id(module) in seen:
        return []
    seen.add(id(module))
    if _adapter(module):
        return [(path, module)]
    prefix, qnodes = f"{path}." if path else "", qnodes_of(module)
    replaced = getattr(route_of(module), "stand_ins", ())
    found: list[_Found] = [
        (
            prefix + name,
            BareQNodeLayer(prefix + name, module, qnode, [*filter(None, qnodes.values())]),
        )
        for name, qnode in qnodes.items()
        if name not in replaced
    ]
    for name, child in module.named_children():
        found += _search(child, prefix + name, seen)
    return found


def _look_up(module: nn.Module, names: Sequence[str]) -> list[_Found]:
    known: dict[str, Any] = dict(module.named_modules(remove_duplicate=False))
    names = [names] if isinstance(names, str) else names
    if not known.keys() >= set(names):
        known = known | dict(_search(module, "")) | known
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for name in names:
        if name in parameters:
            known[name] = _layer_of_parameter(module, name, parameters[name])
        elif name not in known:
            existing = ", ".join(repr(each) for each in known if each) or "none"
            raise ValueError(
                f"layers names {name!r}, which is not a module of {type(module).__name__}, nor a "
                f"parameter. Its modules are: {existing}."
            )
    return [(name, known[name]) for name in names]


def _layer_of_parameter(model: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    """The quantum module that holds it, or else the calls of a QNode that it reaches."""
    holder = model.get_submodule(name.rpartition(".")[0])
    return holder if _adapter(holder) else BareQNodeLayer(name, model, parameter=parameter)
