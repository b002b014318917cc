"""A bare circuit's parameters: their values, and their roles, which Qiskit does not record."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector

ParameterValues: TypeAlias = Mapping[Parameter | ParameterVector | str, Any] | Iterable[float]

# Qiskit's feature maps call their parameters x[0], x[1], ...; people also write x0 or input_1.
INPUT_NAME = re.compile(r"(x|in|inputs?|features?|data)(?![^\W\d_]).*", re.IGNORECASE)


@dataclass(frozen=True)
class ParameterRoles:
    """Each list is in the order of `circuit.parameters`."""

    inputs: list[Parameter]
    weights: list[Parameter]
    guessed: bool
    """Whether the names decided, because the caller gave neither list."""


def assign_roles(
    circuit: QuantumCircuit,
    input_params: Iterable[Parameter | str] | None = None,
    weight_params: Iterable[Parameter | str] | None = None,
) -> ParameterRoles:
    """Given one list, the other is the rest. Given both, any other parameter is a frozen weight.

    Given neither, inputs are the parameters whose name starts with the word x, in, input, feature
    or data. An entry is a parameter, its name, or the name of a `ParameterVector`.

    >>> from qiskit.circuit.library import real_amplitudes, z_feature_map
    >>> roles = assign_roles(z_feature_map(2).compose(real_amplitudes(2, reps=1)))
    >>> [parameter.name for parameter in roles.inputs], len(roles.weights)
    (['x[0]', 'x[1]'], 4)
    """
    everything = list(circuit.parameters)
    inputs = _find(everything, input_params, "input_params")
    weights = _find(everything, weight_params, "weight_params")
    guessed = input_params is None and weight_params is None
    if guessed:
        inputs = {parameter for parameter in everything if INPUT_NAME.fullmatch(parameter.name)}
    elif input_params is None:
        inputs = set(everything) - weights
    if weight_params is None:
        weights = set(everything) - inputs
    if shared := inputs & weights:
        raise ValueError(
            "input_params and weight_params must share no parameter; both have "
            f"{min(parameter.name for parameter in shared)}"
        )
    return ParameterRoles(
        [parameter for parameter in everything if parameter in inputs],
        [parameter for parameter in everything if parameter in weights],
        guessed,
    )


def read_values(circuit: QuantumCircuit, values: ParameterValues) -> dict[Parameter, float]:
    """The numbers given for some parameters (a mapping) or for all, in their order."""
    numbers: dict[Any, float] = {}
    try:
        if isinstance(values, Mapping):
            for key, value in values.items():
                is_vector = isinstance(key, ParameterVector)
                pairs = zip(key, value, strict=True) if is_vector else [(key, value)]
                numbers |= {parameter: float(number) for parameter, number in pairs}
        else:
            numbers = dict(zip(circuit.parameters, map(float, values), strict=True))
        if not all(map(math.isfinite, numbers.values())):
            raise ValueError("one is not finite")
        return {circuit.get_parameter(str(key)): number for key, number in numbers.items()}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            "values must map free parameters to numbers, or list a number for each of the "
            f"{circuit.num_parameters} in circuit.parameters ({error})"
        ) from error


def _find(
    parameters: list[Parameter], wanted: Iterable[Parameter | str] | None, argument: str
) -> set[Parameter]:
    by_name: dict[str, set[Parameter]] = {}
    for parameter in parameters:
        for name in (parameter.name, parameter.name.partition("[")[0]):
            by_name.setdefault(name, set()).add(parameter)
    entries = [wanted] if isinstance(wanted, str | Parameter) else wanted or ()
    found = set()
    for name in map(str, entries):
        if name not in by_name:
            raise ValueError(
                f"{argument} has {name!r}, which is not a free parameter of the circuit. Its "
                f"first ones are {[parameter.name for parameter in parameters[:8]]}."
            )
        found |= by_name[name]
    return found
