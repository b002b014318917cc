"""Noisy circuits that are too wide for a density matrix, as samples of pure states.

In each *trajectory* every channel applies one of its Kraus operators, drawn whatever the state is.
The state's norm then weighs the trajectory, so the gradient needs no term for the draws.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.memory import require_memory
from qmetric_lightning.simulator.circuit.channel import kraus_operators
from qmetric_lightning.simulator.circuit.gates import Amplitudes, Noise, Phase
from qmetric_lightning.simulator.circuit.job import RowExpressions

_BLOCK_QUBITS = 4
_USUAL_AMPLITUDES = 2**19  # at a time, so that they stay in the cache


class Trajectories:
    """The probabilities of the outcomes on `qubits`, after `gates`."""

    def __init__(
        self, gates: Sequence[Any], roles: Sequence[Any], qubits: Sequence[int], memory_budget: int
    ) -> None:
        if any(isinstance(gate, Amplitudes) for gate in gates):
            raise UnsupportedCircuitError(
                "Noise after an amplitude encoding needs a density matrix, and not trajectories: "
                "at most 11 qubits, and the memory for them."
            )
        self._read, self._memory_budget, self._blocks = qubits, memory_budget, _as_blocks(gates)
        self._qubits = list(dict.fromkeys([*qubits, *(q for gate in gates for q in gate.qubits)]))
        varying = [gate for gate in gates if isinstance(gate, Phase) and gate.angle is not None]
        self._angles = RowExpressions([gate.angle for gate in varying], *roles)
        self._columns = {gate: at for at, gate in enumerate(varying)}
        channels = {gate: gate.transfer.tobytes() for gate in gates if isinstance(gate, Noise)}
        known = {key: gate for gate, key in channels.items()}
        operators = {key: kraus_operators(gate.transfer) for key, gate in known.items()}
        self._channels = {gate: operators[key] for gate, key in channels.items()}
        self._states_at_once(torch.float32, keeps=False)

    def __call__(
        self, inputs: Tensor, weights: Tensor, count: int, rng: np.random.Generator
    ) -> Tensor:
        """`(count, rows, outcomes)`, whose mean over the trajectories adds up to 1."""
        real = torch.float64 if torch.float64 in (inputs.dtype, weights.dtype) else torch.float32
        with torch.autocast("cpu", enabled=False):
            angles = self._angles.values(inputs, weights, torch.float64).repeat(count, 1)
            parts = []
            for own in angles.split(self._states_at_once(real, angles.requires_grad)):
                # Each part is simulated again in the backward pass, so memory holds one at a time.
                given = own, int(rng.integers(2**63)), real.to_complex()
                keeps = angles.requires_grad and len(own) < len(angles)
                parts.append(
                    checkpoint(self._run, *given, use_reentrant=False)
                    if keeps
                    else self._run(*given)
                )
        found = torch.cat(parts).unflatten(0, (count, len(inputs)))
        return found / found.sum(2, keepdim=True).mean(0)

    def _states_at_once(self, real: torch.dtype, keeps: bool) -> int:
        size = 2 ** len(self._qubits)
        needed = 2 * real.itemsize * (size + 2**11) * (4 + 2 * len(self._blocks) * keeps)
        require_memory(needed, self._memory_budget, f"A noisy state of {len(self._qubits)} qubits")
        return max(1, min(self._memory_budget // needed, _USUAL_AMPLITUDES // max(size, 2**8)))

    def _run(self, angles: Tensor, seed: int, dtype: torch.dtype) -> Tensor:
        rng, count = np.random.default_rng(seed), len(angles)
        state, legs = torch.ones(count, 1, 1, dtype=dtype), list[int]()
        for qubits, gates in self._blocks:
            matrix, order = torch.eye(2 ** len(qubits), dtype=dtype)[None], qubits
            for gate in gates:
                own = self._matrices(gate, angles, rng).to(dtype)
                matrix, order = _applied(own, gate.qubits, matrix, order)
            state, legs = _applied(_fronted(matrix, order, qubits)[0], qubits, state, legs)
        for qubit in set(self._read).difference(legs):
            state, legs = _applied(torch.eye(2, dtype=dtype)[None], [qubit], state, legs)
        state = _fronted(state, legs, self._read)[0]
        return torch.view_as_real(state).square().sum((2, 3))

    def _matrices(self, gate: Any, angles: Tensor, rng: np.random.Generator) -> Tensor:
        if isinstance(gate, Noise):
            shares, operators = self._channels[gate]
            return torch.from_numpy(operators[rng.choice(len(shares), len(angles), p=shares)])
        if gate not in self._columns:
            return torch.tensor(gate.matrix, dtype=torch.complex128)[None]
        angle = angles[:, self._columns[gate], None]
        return torch.diag_embed(torch.exp(1j * angle * torch.tensor(gate.generator)))


def _as_blocks(gates: Sequence[Any]) -> list[tuple[list[int], list[Any]]]:
    """Each gate joins the earliest block that it may, if that stays narrow."""
    blocks: list[tuple[list[int], list[Any]]] = []
    last: dict[int, int] = {}
    for gate in gates:
        first = max(last.get(qubit, 0) for qubit in gate.qubits)
        fitting = (
            at
            for at in range(first, len(blocks))
            if len({*blocks[at][0], *gate.qubits}) <= _BLOCK_QUBITS
        )
        if (at := next(fitting, len(blocks))) == len(blocks):
            blocks.append(([], []))
        blocks[at][0].extend(set(gate.qubits).difference(blocks[at][0]))
        blocks[at][1].append(gate)
        last.update(dict.fromkeys(gate.qubits, at))
    return blocks


def _fronted(array: Tensor, legs: Sequence[int], qubits: Sequence[int]) -> tuple[Tensor, list[int]]:
    """`(count, 2**qubits, rest)`, and the other legs. The first qubit is the lowest bit."""
    rest = [leg for leg in legs if leg not in qubits]
    axes = [len(legs) - legs.index(leg) for leg in (*qubits[::-1], *rest[::-1])]
    spread = array.reshape(len(array), *[2] * len(legs), array.shape[2])
    moved = spread.permute(0, *axes, len(legs) + 1)
    return moved.reshape(len(array), 2 ** len(qubits), 2 ** len(rest) * array.shape[2]), rest


def _applied(
    matrices: Tensor, qubits: Sequence[int], array: Tensor, legs: Sequence[int]
) -> tuple[Tensor, list[int]]:
    """`array` is `(count, 2**legs, columns)`. A qubit that has no leg yet is in |0⟩."""
    if fresh := sum(1 << at for at, qubit in enumerate(qubits) if qubit not in legs):
        matrices = matrices[..., [at for at in range(2 ** len(qubits)) if not at & fresh]]
    front, rest = _fronted(array, legs, [qubit for qubit in qubits if qubit in legs])
    legs = [*rest, *qubits]
    product = matrices @ front
    return product.reshape(len(product), 2 ** len(legs), array.shape[2]), legs
