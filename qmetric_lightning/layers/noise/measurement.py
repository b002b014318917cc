"""What the circuits that a device would run for one row give: means, and outcomes' probabilities.

An observable's terms are measured in *settings*: terms that agree on each qubit's basis share one.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from qiskit.circuit import Parameter
from qiskit.quantum_info import SparsePauliOp
from torch import Tensor

from qmetric_lightning.errors import MemoryBudgetError
from qmetric_lightning.layers.description import Interpreter, LayerCircuit, Outcomes
from qmetric_lightning.layers.noise.running_circuit import RunningCircuit
from qmetric_lightning.memory import require_memory
from qmetric_lightning.simulator import compile_expectations, compile_probabilities
from qmetric_lightning.simulator.circuit.job import PauliTerm
from qmetric_lightning.simulator.circuit.observables import pauli_terms
from qmetric_lightning.simulator.circuit.parities import signs
from qmetric_lightning.simulator.program import compile_trajectories

Rng = np.random.Generator
Simulated = Callable[[Tensor, Tensor, Any], Tensor]
"""From inputs, weights and a generator, `(rows, width)`; or that for each trajectory."""

USUAL_TRAJECTORIES = 32


class Distribution(NamedTuple):
    """Some settings' outcomes, with as many for each."""

    probabilities: np.ndarray
    """`(rows, settings, outcomes)`."""
    values: np.ndarray | None
    """What each adds to the outputs, `(settings, outcomes, outputs)`. None: 1 to its own."""

    def outputs(self, shares: np.ndarray) -> np.ndarray:
        """`(rows, outputs)`, if the outcomes come in these shares."""
        return shares[:, 0] if self.values is None else np.tensordot(shares, self.values)

    def variance(self, directions: np.ndarray) -> np.ndarray:
        """For each row, that of one shot's outputs along the row's direction."""
        along = directions[:, None] if self.values is None else np.inner(directions, self.values)
        means = (self.probabilities * along).sum(2, keepdims=True)
        return (self.probabilities * (along - means) ** 2).sum((1, 2))


def measurement_settings(terms: Iterable[PauliTerm], shared: bool) -> list[list[PauliTerm]]:
    """The terms by setting. Unless `shared`, each observable has settings of its own."""
    found: list[tuple[dict[int, str], list[PauliTerm]]] = []
    for term in sorted(terms, key=lambda term: -len(term.paulis)):
        for bases, members in found:
            agrees = all(bases.get(qubit, p) == p for qubit, p in term.paulis.items())
            if agrees and (shared or members[0].observable == term.observable):
                bases.update(term.paulis)
                members.append(term)
                break
        else:
            found.append((dict(term.paulis), [term]))
    return [members for _, members in found]


def read_qubits(layer: LayerCircuit) -> list[int]:
    """The qubits that the layer measures."""
    if isinstance(layer.readout, Outcomes):
        return list(layer.readout.qubits)
    return sorted(_bases(pauli_terms(layer.readout)))


class NoisyReadout:
    """A layer's readout of a running circuit. It never changes, so copies share it.

    Attributes:
        trajectories: How many are sampled for each row, or None if the results are exact.
    """

    def __init__(
        self,
        running: RunningCircuit,
        layer: LayerCircuit,
        shares_shots: bool,
        trajectories: int | None,
        method: str | None,
        memory_budget: int,
    ) -> None:
        self.running, self.layer, self._shares_shots = running, layer, shares_shots
        self.trajectories = trajectories if running.has_noise else None
        self._options: Any = {"method": method, "memory_budget": memory_budget}
        readout = layer.readout
        self._terms = [] if isinstance(readout, Outcomes) else pauli_terms(readout)
        try:
            self.outputs = self._compile_outputs()
        except MemoryBudgetError:
            if self.trajectories or method or not running.has_noise:
                raise
            self.trajectories = USUAL_TRAJECTORIES
            self.outputs = self._compile_outputs()

    def __deepcopy__(self, copies: dict[int, Any]) -> "NoisyReadout":
        return self

    @cached_property
    def settings(self) -> list[list[PauliTerm]]:
        return measurement_settings(self._terms, self._shares_shots)

    @cached_property
    def shifted(self) -> tuple["NoisyReadout", dict[Parameter, Any]]:
        """The same with each gate's angle as a further input, and what those angles are."""
        running, angles = self.running.with_free_angles()
        old, budget = self.layer, self._options["memory_budget"]
        inputs = [*old.input_params, *angles]
        layer = LayerCircuit(old.circuit, inputs, old.weight_params, old.readout)
        return NoisyReadout(
            running, layer, self._shares_shots, self.trajectories, None, budget
        ), angles

    def means(self, inputs: Tensor, weights: Tensor, rng: Rng) -> Tensor:
        """The layer's outputs with infinitely many shots."""
        return self._mean(self.outputs(inputs, weights, rng))

    def _mean(self, results: Tensor) -> Tensor:
        return results.mean(0) if self.trajectories else results

    @torch.no_grad()
    def distributions(self, inputs: Tensor, weights: Tensor, rng: Rng) -> list[Distribution]:
        """Those of all settings, on the CPU."""
        found = []
        for simulated, values in self._setting_programs:
            results = self._mean(simulated(inputs, weights, rng)).double().numpy()
            if values is not None and values.shape[1] == 2:
                results = np.stack([1 + results, 1 - results], axis=2)
            else:
                results = results.reshape(len(results), 1, -1)
            # A row that is not finite keeps its outputs' NaN, whatever is drawn for it.
            results = np.nan_to_num(results, nan=1).clip(min=0)
            found.append(Distribution(results / results.sum(2, keepdims=True), values))
        return found

    def _compile_outputs(self) -> Simulated:
        readout = self.layer.readout
        if not isinstance(readout, Outcomes):
            return self._expectations(self._terms, len(readout))
        probabilities = self._probabilities(dict.fromkeys(readout.qubits, "Z"))
        interpret = Interpreter(readout, self._options["memory_budget"])
        return lambda *arguments: interpret(probabilities(*arguments))

    @cached_property
    def _setting_programs(self) -> list[tuple[Simulated, np.ndarray | None]]:
        if isinstance(self.layer.readout, Outcomes):
            return [(self.outputs, None)]
        width, singles = len(self.layer.readout), []
        programs: list[tuple[Simulated, np.ndarray | None]] = []
        for terms in self.settings:
            if len({frozenset(term.paulis) for term in terms if term.paulis}) > 1:
                programs.append(
                    (self._probabilities(_bases(terms)), self._values(terms, width)[None])
                )
            else:  # one string, whose expectation tells all
                singles.append(terms)
        if singles:
            strings = [PauliTerm(at, _bases(terms), 1.0) for at, terms in enumerate(singles)]
            values = np.zeros((len(singles), 2, width))
            for own, terms in zip(values, singles, strict=True):
                for observable, paulis, coefficient in terms:
                    own[:, observable] += coefficient, -coefficient if paulis else coefficient
            programs.append((self._expectations(strings, len(strings)), values))
        return programs

    def _values(self, terms: Sequence[PauliTerm], width: int) -> np.ndarray:
        """`(outcomes, width)` of a setting."""
        bits = {qubit: 1 << at for at, qubit in enumerate(_bases(terms))}
        work = f"Measuring {len(bits)} qubits at once"
        require_memory(8 * width << len(bits), self._options["memory_budget"], work)
        values = np.zeros((2 ** len(bits), width))
        for observable, paulis, coefficient in terms:
            values[:, observable] += (
                coefficient * signs(len(bits), sum(bits[q] for q in paulis))[:, 0]
            )
        return values

    def _probabilities(self, bases: dict[int, str]) -> Simulated:
        roles = self.running.measured(bases), self.layer.input_params, self.layer.weight_params
        qubits, count = [self.running.places[qubit] for qubit in bases], self.trajectories
        if count is None:
            program = compile_probabilities(*roles, qubits=qubits, **self._options)
            return lambda inputs, weights, rng: program(inputs, weights)
        sampled = compile_trajectories(
            *roles, qubits=qubits, memory_budget=self._options["memory_budget"]
        )
        return lambda inputs, weights, rng: sampled(inputs, weights, count, rng)

    def _expectations(self, terms: Sequence[PauliTerm], width: int) -> Simulated:
        groups = measurement_settings(terms, shared=True) or [[]]
        first, *others = [self._in_one_basis(group, width) for group in groups]
        if not others:
            return first
        return lambda *given: sum((part(*given) for part in others), first(*given))

    def _in_one_basis(self, terms: Sequence[PauliTerm], width: int) -> Simulated:
        if self.trajectories:
            probabilities = self._probabilities(_bases(terms))
            values = torch.from_numpy(self._values(terms, width))
            return lambda *given: (found := probabilities(*given)) @ values.to(found)
        circuit, places = self.running.measured(_bases(terms)), self.running.places
        strings: list[list[Any]] = [[] for _ in range(width)]
        for observable, paulis, coefficient in terms:
            strings[observable].append(("Z" * len(paulis), [*map(places.get, paulis)], coefficient))
        observables = [SparsePauliOp.from_sparse_list(s, circuit.num_qubits) for s in strings]
        roles = circuit, self.layer.input_params, self.layer.weight_params
        program = compile_expectations(*roles, observables=observables, **self._options)
        return lambda inputs, weights, rng: program(inputs, weights)


def _bases(terms: Iterable[PauliTerm]) -> dict[int, str]:
    return {qubit: letter for term in terms for qubit, letter in term.paulis.items()}
