"""The frequencies that a layer's encoding allows, read from its gates with no simulation.

Each output of a circuit is a sum of waves c · exp(i ω·z). The *variables* z are the inputs, and
then each angle that is not linear in them, such as the ZZ feature map's (π − x₀)(π − x₁).
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from qiskit.circuit import Operation, Parameter, ParameterExpression, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate
from torch import Tensor

from qmetric_lightning.errors import NO_INPUTS, NotMeasurableError
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.simulator.circuit.expressions import ONE, TermTable
from qmetric_lightning.simulator.circuit.gates import Amplitudes, Phase, lower
from qmetric_lightning.simulator.circuit.instructions import is_gate, walk
from qmetric_lightning.simulator.circuit.job import RowExpressions

MOST_FREQUENCIES = 100_000
"""For one variable. Each encoding gate with a factor of its own triples their number."""

_DECIMALS = 9
_MOST_SUMS = 2**24


class AllowedFrequencies:
    """The frequencies of `layer` at its flat `weights`, which matter where they scale an input.

    >>> from qiskit.circuit.library import zz_feature_map
    >>> encoding = zz_feature_map(2, reps=2)
    >>> allowed = AllowedFrequencies(LayerCircuit(encoding, encoding.parameters, [], []), [])
    >>> allowed.by_variable
    [[0.0, 2.0, 4.0], [0.0, 2.0, 4.0], [0.0, 1.0, 2.0]]

    Raises:
        NotMeasurableError: The layer has no inputs, or encodes them as amplitudes.
    """

    def __init__(self, layer: LayerCircuit, weights: Tensor | list[float]) -> None:
        self._inputs = inputs = list(layer.input_params)
        if not inputs:
            raise NotMeasurableError(NO_INPUTS)
        self._weights = torch.as_tensor(weights, dtype=torch.float64).detach().cpu()
        if self._weights.shape != (len(layer.weight_params),) or not self._weights.isfinite().all():
            raise ValueError(
                f"weights must be {len(layer.weight_params)} finite numbers, one for each of the "
                f"circuit's weights; got shape {tuple(self._weights.shape)}."
            )
        gates = lower(layer.circuit, set(inputs))
        if any(isinstance(gate, Amplitudes) for gate in gates):
            raise NotMeasurableError(
                "The inputs are encoded as amplitudes, so the outputs are quadratic in the "
                "normalised inputs and have no frequencies."
            )
        self._values = dict(zip(layer.weight_params, self._weights.tolist(), strict=True))
        self._angles: dict[str, tuple[Parameter, ParameterExpression]] = {}
        self.trainable = False
        """Whether weights scale the inputs, so that training moves the frequencies."""
        self.layer = layer
        """The same layer with the variables as its inputs."""
        encoding = [gate for gate in gates if isinstance(gate, Phase) and gate.per_row]
        if not all([self._is_linear(gate.angle) for gate in encoding if gate.qubits]):  # noqa: C419
            circuit = self._in_variables(layer.circuit)
            inputs = inputs + [variable for variable, _ in self._angles.values()]
            self.layer = LayerCircuit(circuit, inputs, layer.weight_params, layer.readout)
            gates = lower(circuit, set(inputs))
        self.variables = [variable.name for variable in inputs]
        """The names of the inputs, then the angles that are not linear in them."""
        self._steps = list(self._steps_of(gates, TermTable(inputs)))

    @cached_property
    def by_variable(self) -> list[list[float]]:
        """For each variable, the non-negative frequencies in rising order.

        Raises:
            NotMeasurableError: One has more than `MOST_FREQUENCIES`.
        """
        found = []
        for at, name in enumerate(self.variables):
            sums = _sums([steps[:, [at]] for steps in self._steps], 1, 2 * MOST_FREQUENCIES)
            if sums is None:
                raise NotMeasurableError(
                    f"The encoding allows more than {MOST_FREQUENCIES:,} frequencies for {name}, "
                    f"up to {self.highest[at]:.4g}. That is too many to list."
                )
            # Only short decimals are tidied: it takes every digit to tell two close waves apart.
            short = (exact := sums[len(sums) // 2 :, 0]).round(_DECIMALS)
            found.append(np.where(abs(exact - short) < 1e-12, short, exact).tolist())
        return found

    @property
    def highest(self) -> list[float]:
        """Each variable's highest frequency. This has no size limit."""
        return sum((steps.max(0) for steps in self._steps), np.zeros(len(self.variables))).tolist()

    def vectors(self, most: int, seed: int = 0) -> Tensor:
        """The ω other than 0, one of each pair ±ω, as `(at most most, variables)` in float64.

        If there are more, they are drawn gate by gate: as often as the circuit can make each.
        """
        found = _sums(self._steps, len(self.variables), 2 * most + 1)
        if found is not None:
            return torch.from_numpy(found[len(found) // 2 + 1 :].copy())
        random = np.random.default_rng(seed)
        drawn = np.zeros((8 * most, len(self.variables)))
        for steps in self._steps:
            drawn += random.choice(steps, len(drawn))
        drawn = drawn.round(_DECIMALS)
        drawn = drawn[drawn.any(1)]
        drawn *= np.sign(drawn[np.arange(len(drawn)), (drawn != 0).argmax(1)])[:, None]
        first = np.sort(np.unique(drawn + 0.0, axis=0, return_index=True)[1])
        return torch.from_numpy(drawn[first[:most]])

    def lowest_vectors(self, most: int) -> Tensor:
        """Like `vectors`, but those with the least sum of absolute values, in rising order."""
        sums = np.zeros((1, len(self.variables)))
        for steps in self._steps:
            sums = _distinct((sums[:, None] + steps).reshape(-1, sums.shape[1]))
            order = np.lexsort((*np.abs(sums).T, np.abs(sums).sum(1).round(_DECIMALS)))
            sums = sums[order[: 4 * most]]
        leading = sums[np.arange(len(sums)), (sums != 0).argmax(1)]
        return torch.from_numpy(sums[leading > 0][:most])

    def values(self, inputs: Tensor) -> Tensor:
        """The variables `(rows, variables)` of inputs `(rows, inputs)`. Differentiable."""
        if not self._angles:
            return inputs
        return self._expressions.values(inputs, inputs.new_zeros(0), inputs.dtype)

    @cached_property
    def _expressions(self) -> RowExpressions:
        angles = [angle for _, angle in self._angles.values()]
        return RowExpressions([*self._inputs, *angles], self._inputs, [])

    def _bound(self, angle: ParameterExpression) -> ParameterExpression:
        own = {p: self._values[p] for p in angle.parameters if p in self._values}
        return angle.bind(own) if own else angle

    def _is_linear(self, angle: ParameterExpression) -> bool:
        """In the inputs. This also notes whether a weight is in a slope."""
        try:
            slopes = [angle.gradient(p) for p in angle.parameters if p not in self._values]
        except RuntimeError:  # Qiskit has no derivative of sign()
            return False
        within = {p for slope in slopes for p in getattr(slope, "parameters", ())}
        self.trainable |= not within.isdisjoint(self._values)
        return within <= self._values.keys()

    def _in_variables(self, circuit: QuantumCircuit) -> QuantumCircuit:
        """The circuit with a parameter of its own in the place of each nonlinear angle."""

        def variable(angle: ParameterExpression) -> ParameterExpression:
            parameters = set(getattr(angle, "parameters", ()))
            if parameters <= self._values.keys() or self._is_linear(angle):
                return angle
            bound = self._bound(angle)
            if (key := str(bound)) not in self._angles:
                name = str(bound.sympify().evalf(4))
                name += "′" * sum(known.name.startswith(name) for known, _ in self._angles.values())
                self._angles[key] = Parameter(name), bound
            return self._angles[key][0]

        rewritten = QuantumCircuit(circuit.num_qubits)
        for instruction, qubits in walk(circuit, lambda op: isinstance(op, PauliEvolutionGate)):
            gate: Operation = instruction.operation
            if isinstance(gate, PauliEvolutionGate):
                gate = PauliEvolutionGate(gate.operator, variable(gate.time))
            elif qubits and instruction.is_parameterized():
                gate = gate.base_class(*map(variable, gate.params))
            if qubits and is_gate(gate):
                rewritten.append(gate, qubits)
        return rewritten

    def _steps_of(self, gates: list, table: TermTable) -> Iterator[np.ndarray]:
        """For each encoding gate, what it can add to ω: its eigenvalues' gaps times its slopes."""
        for gate in gates:
            if isinstance(gate, Phase) and gate.per_row and gate.qubits:
                slopes = np.zeros(len(self.variables))
                for term, slope in table.form(self._bound(gate.angle)).items():
                    if term != ONE:
                        slopes[term] = slope
                levels = _distinct(gate.generator[:, None])[:, 0]
                yield np.outer(_distinct((levels[:, None] - levels).reshape(-1, 1)), slopes)


def _sums(steps: list[np.ndarray], width: int, most: int) -> np.ndarray | None:
    """All sums of one row from each of `steps`, sorted. None if there are more than `most`."""
    sums = np.zeros((1, width))
    for step in filter(np.any, steps):
        if sums.size * len(step) > _MOST_SUMS:
            return None
        sums = _distinct((sums[:, None] + step).reshape(-1, width))
        if len(sums) > most:
            return None
    return sums


def _distinct(rows: np.ndarray) -> np.ndarray:
    """Sorted, and with those that differ only by rounding taken as one."""
    rows = np.where(np.abs(rows) < 10.0**-_DECIMALS, 0.0, rows)
    order = rows.argsort(0)
    is_new = np.diff(np.take_along_axis(rows, order, 0), axis=0, prepend=-np.inf) > 10.0**-_DECIMALS
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, is_new.cumsum(0), 0)
    order = np.lexsort(ranks.T[::-1])
    return rows[order[np.diff(ranks[order], axis=0, prepend=-1).any(1)]]
