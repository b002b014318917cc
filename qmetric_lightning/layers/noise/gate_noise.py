"""Which noise acts on a circuit's gates, and on which gates and qubits it has errors."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from qiskit.providers import BackendV2
from qiskit.transpiler import Target
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_aer.noise.device import basic_device_readout_errors

from qmetric_lightning.layers.noise.placed_gates import PlacedGate

DEFAULT_DEPOLARIZING = {1: 0.001, 2: 0.01}
"""Aer's depolarizing parameter after a gate, by the gate's number of qubits."""

Errors = dict[tuple[str, tuple[int, ...] | None], float]
"""About how often each of a model's errors strikes, by gate name and qubits (None for any)."""


class GateNoise:
    """A noise model, a backend or, for None, the default depolarizing noise, in one form.

    Attributes:
        backend: The device to transpile for, if one was given.
        given_model: The model, unless it is to be made from the defaults or from a calibration.
        is_own: Whether it is a primitive's. That runs the gates as written, with no translation.
    """

    def __init__(self, noise: NoiseModel | BackendV2 | None, *, is_own: bool = False) -> None:
        self.is_own = is_own
        self.backend = noise if isinstance(noise, BackendV2) else None
        self.given_model = noise if isinstance(noise, NoiseModel) else None
        if isinstance(noise, AerSimulator):
            self.given_model = noise.options.noise_model or NoiseModel()
            if noise.coupling_map is None:
                self.backend = None

    @classmethod
    def none(cls) -> "GateNoise":
        """For a circuit that holds its channels itself."""
        return cls(NoiseModel())

    @cached_property
    def given_errors(self) -> Errors:
        """The given model's errors. Listing a large device's takes seconds."""
        return {} if self.given_model is None else _listed_errors(self.given_model)

    def model_and_count(self, circuits: Sequence[Sequence[PlacedGate]]) -> tuple[NoiseModel, int]:
        """The model under which to run the circuits, and the most noisy gates that one has."""
        model = self.model([gate for gates in circuits for gate in gates])
        errors = self.given_errors if model is self.given_model else _listed_errors(model)
        return model, max(
            sum(name == "kraus" or has_error(errors, name, qubits) for _, qubits, name in gates)
            for gates in circuits
        )

    @property
    def basis(self) -> list[str]:
        """The names of the gates that the noise is defined on."""
        if self.backend is not None:
            return list(self.backend.target.operation_names)
        return [] if self.given_model is None else self.given_model.basis_gates

    def model(self, gates: Sequence[PlacedGate]) -> NoiseModel:
        """One that has the errors of these gates and measurements."""
        if self.given_model is not None:
            return self.given_model
        if self.backend is None:
            model = NoiseModel()
            for width, strength in DEFAULT_DEPOLARIZING.items():
                model.add_all_qubit_quantum_error(depolarizing_error(strength, width), f"{width}q")
            return model
        # Modelling every gate of a large device takes seconds; a circuit uses a handful.
        device = self.backend.target
        if not (size := device.num_qubits):  # an ideal simulator of any width
            return NoiseModel()
        places = {(name, qubits) for _, qubits, name in gates if max(qubits) < size}
        used = Target(
            num_qubits=device.num_qubits, dt=device.dt, qubit_properties=device.qubit_properties
        )
        for name in device.operation_names & {name for name, _ in places}:
            properties = {qubits: device[name].get(qubits) for at, qubits in places if at == name}
            used.add_instruction(device.operation_from_name(name), properties, name=name)
        # When a fake backend runs, it misreads a 1 more often than a 0. Its target has the mean.
        is_uneven = self.is_own and hasattr(self.backend, "properties")
        model = NoiseModel.from_backend(AerSimulator(target=used), readout_error=not is_uneven)
        if is_uneven:
            for qubits, error in basic_device_readout_errors(self.backend.properties()):
                model.add_readout_error(error, qubits)
        return model


def has_error(errors: Errors, name: str, qubits: tuple[int, ...]) -> bool:
    """Whether one of the errors applies to a gate of this name on these qubits."""
    return (name, qubits) in errors or (name, None) in errors


def _listed_errors(model: NoiseModel) -> Errors:
    return {
        (name, qubits and tuple(qubits)): _error_rate(error)
        for error in model.to_dict()["errors"]
        if error["type"] == "qerror"
        for name in error["operations"]
        for qubits in error.get("gate_qubits", [None])
    }


def _error_rate(error: Mapping[str, Any]) -> float:
    """Good enough to spot a broken gate, and far quicker than a channel's fidelity."""
    outcomes = zip(error["probabilities"], error["instructions"], strict=True)
    return max(0.0, 1 - sum(share * math.prod(map(_survival, steps)) for share, steps in outcomes))


def _survival(instruction: Mapping[str, Any]) -> float:
    name, params = instruction["name"], instruction.get("params", ())
    if name in ("kraus", "unitary"):
        return float(sum(abs(np.trace(matrix) / len(matrix)) ** 2 for matrix in params))
    return float(name == "id" or (name == "pauli" and set(params[0]) == {"I"}))
