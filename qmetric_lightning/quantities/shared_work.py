"""What depends on a circuit alone is worked out once, for all layers that have that circuit."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

from qmetric_lightning.layers.description import LayerCircuit, Outcomes

T = TypeVar("T")


class SharedWork:
    """Results about one circuit, by name. They know its parameters by position only."""

    def __init__(self, first: LayerCircuit | None = None) -> None:
        self.first = first
        """The circuit as the first layer that had it describes it."""
        self._results: dict[Hashable, Any] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self._results

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        """Work something out, or fail to, only the first time."""
        if name not in self._results:
            try:
                self._results[name] = make()
            except Exception as error:
                self._results[name] = error
        if isinstance(result := self._results[name], Exception):
            raise result.with_traceback(None)
        return result


class KnownCircuits:
    """Finds the `SharedWork` of a circuit, whatever its parameters are called."""

    def __init__(self) -> None:
        self._by_outline: dict[Hashable, list[tuple[LayerCircuit, SharedWork]]] = defaultdict(list)

    def work_on(self, layer: LayerCircuit) -> SharedWork:
        own = SharedWork(layer)
        with suppress(Exception):  # a user's instruction need not be comparable
            alike = self._by_outline[_outline(layer)]
            for other, work in alike:
                if _is_same(layer, other):
                    return work
            alike.append((layer, own))
        return own


def _outline(layer: LayerCircuit) -> Hashable:
    """What is quick to compare, and what Qiskit's equality leaves out."""
    circuit = layer.circuit
    places = {p.name: at for at, p in enumerate([*layer.input_params, *layer.weight_params])}
    return (
        (circuit.num_qubits, len(layer.input_params), len(layer.weight_params)),
        circuit.layout and tuple(circuit.layout.final_index_layout(filter_ancillas=True)),
        tuple(places[parameter.name] for parameter in circuit.parameters),
        tuple((each.name, each.label, each.qubits) for each in circuit.data),
    )


def _is_same(layer: LayerCircuit, other: LayerCircuit) -> bool:
    if _readout(layer) != _readout(other):
        return False
    return layer.circuit.assign_parameters(list(other.circuit.parameters)) == other.circuit


def _readout(layer: LayerCircuit) -> object:
    """In a form that compares exactly."""
    readout = layer.readout
    return readout if isinstance(readout, Outcomes) else [each.to_list() for each in readout]
