"""Follows the signal through the model: how well the targets can be predicted at each stage."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry.rows import Rows, input_key, output_key, side_by_side
from qmetric_lightning.inquiry.subject import Circuit
from qmetric_lightning.layers.description import LayerCircuit, Outcomes, Outputs
from qmetric_lightning.layers.edits import encoding_only, with_local_readouts
from qmetric_lightning.simulator import compile_angles, compile_states, flatten, logical_qubits
from qmetric_lightning.task import Task, classical_reference
from qmetric_lightning.task.classical_reference import kernel_reference

_MOST_ROWS, _WORK, _MOST_AMPLITUDES = 384, 2**28, 2**22
_ROUNDING, _WHOLE_QUBITS = 1e-9, 16


def signal_rows(rows: Rows, circuits: Mapping[str, Circuit]) -> Rows:
    work = sum(circuit.row_work for circuit in circuits.values())
    return rows.at_most(min(_MOST_ROWS, max(_WORK // max(work, 1), 48)))


def follow_signal(
    task: Task,
    rows: Rows,
    circuits: Mapping[str, Circuit],
    first: Sequence[str],
    last: Sequence[str],
) -> dict[str, float]:
    """Cross-validated scores by stage. `first` and `last` name the layers at the two ends."""

    def score(features: Tensor) -> float:
        return classical_reference(task, features, rows.targets).score

    stages = {
        "inputs": rows.inputs,
        "circuit_inputs": rows.joined([input_key(name) for name in first]),
        "outputs": rows.joined([output_key(name) for name in last]),
        "predictions": rows.predictions,
    }
    signal = {stage: score(values) for stage, values in stages.items() if values is not None}
    with suppress(NotMeasurableError, KeyError):
        if first:
            signal["states"] = _state_score(task, rows, {name: circuits[name] for name in first})
    with suppress(NotMeasurableError, KeyError):
        for stage, seed in (("exact_outputs", None), ("random_outputs", 0)) if last else ():
            parts = [circuits[n].run(rows.columns[input_key(n)], seed) for n in last]
            signal[stage] = score(side_by_side(parts).round(decimals=9))
    return signal


def _state_score(task: Task, rows: Rows, circuits: Mapping[str, Circuit]) -> float:
    """The best that any ansatz and readout could make of the encoded states under a linear head.

    Every output is linear in the state, so the kernel of fidelities spans them all. It needs more
    rows than we have on many qubits, where single qubits' expectation values do better.
    """
    scores = []
    for at_zero in (False, True):  # trainable gates between uploads can scramble the states
        kernel, local = torch.ones(len(rows), len(rows), dtype=torch.float64), []
        for name, circuit in circuits.items():
            inputs, part = _own_rows(circuit, rows, name), circuit.once(encoding_only)
            weights = circuit.final * (not at_zero)
            if len(rows) * 2**circuit.qubits > _MOST_AMPLITUDES:
                raise NotMeasurableError("The states are too large.")
            encode, read = circuit.once(_compile_encoding)
            states = encode(inputs, weights)
            kernel *= (states @ states.mH).abs().square()
            local.append(read(inputs, weights))
        features = torch.cat(local, dim=1)
        for each in (kernel, features @ features.T):
            scores.append(kernel_reference(task, each.nan_to_num(), rows.targets).score)
        if set(part.circuit.parameters) <= set(part.input_params):
            break
    return max(scores)


def _compile_encoding(described: LayerCircuit) -> tuple[Outputs, Outputs]:
    """The encoded states, and their single qubits' expectation values."""
    part = encoding_only(described)
    states = compile_states(part.circuit, part.input_params, part.weight_params)
    return states, with_local_readouts(part).compile_outputs()


def _compile_angles(described: LayerCircuit) -> Outputs:
    return compile_angles(described.circuit, described.input_params, described.weight_params)


def _count_entanglers(described: LayerCircuit) -> int:
    return sum(len(gate.qubits) > 1 for gate in flatten(described.circuit).data)


def _own_rows(circuit: Circuit, rows: Rows, name: str) -> Tensor:
    inputs = rows.columns[input_key(name)].reshape(len(rows), -1).double()
    if inputs.shape[1] != len(circuit.described.input_params):
        raise NotMeasurableError("The layer runs several times for each row.")
    return inputs


def circuit_clues(task: Task | None, rows: Rows, name: str, circuit: Circuit) -> dict[str, Any]:
    """What the circuit cannot do at any weights, and how it is built."""
    described, clues = circuit.described, _structure(circuit)
    if not described.input_params or input_key(name) not in rows.columns:
        return clues
    inputs = rows.columns[input_key(name)].reshape(-1, len(described.input_params)).double()
    if not inputs.isfinite().all():
        return clues
    # Not the real inputs, which a fault before the circuit may have made all alike.
    probe = 3 * torch.rand(8, inputs.shape[1], generator=torch.Generator().manual_seed(0)).double()
    outputs = torch.stack([circuit.run(probe, seed) for seed in (0, 1)])
    varies = outputs.std(1).amax(0) > _ROUNDING
    clues |= {"output_count": len(varies), "constant_outputs": int((~varies).sum())}
    if not varies.any():
        every = replace(circuit, described=with_local_readouts(described))
        qubits = every.run(probe, 0).std(0).reshape(3, -1).amax(0) > _ROUNDING
        clues["states_vary"] = bool(qubits.any())
        if not qubits.any() and clues.get("entanglers") and circuit.qubits <= _WHOLE_QUBITS:
            states = circuit.once(_compile_encoding)[0](probe, circuit.random_weights(0))
            clues["varies_jointly"] = bool((states @ states.mH).abs().min() < 1 - 1e-6)
        read = _read_qubits(described).intersection(logical_qubits(described.circuit))
        places = [logical_qubits(described.circuit).index(qubit) for qubit in read]
        clues["reads_inputs_qubits"] = bool(qubits[places].any())
    clues["distinct_outputs"] = len(outputs.flatten(0, 1).round(decimals=7).T.unique(dim=0))
    clues["ignored_inputs"] = ignored = []
    for column in range(inputs.shape[1]) if inputs.shape[1] <= 32 else ():
        moved = probe[:2].index_add(1, torch.tensor([column]), probe.new_ones(2, 1))
        if (circuit.run(moved, 0) - outputs[0, :2]).abs().max() < _ROUNDING:
            ignored.append(column)
    angles = circuit.once(_compile_angles)
    if (found := angles(inputs, circuit.final.nan_to_num())).numel():
        low, high = found.quantile(found.new_tensor([0.05, 0.95]), dim=0)
        clues["angle_spans"] = ((high - low) / math.tau).sort().values[[0, -1]].tolist()
    if task and len(inputs) == len(rows):
        if 0 < len(ignored) < inputs.shape[1]:
            seen = inputs[:, [i for i in range(inputs.shape[1]) if i not in ignored]]
            clues["score_without_ignored"] = classical_reference(task, seen, rows.targets).score
        if varies.any() and (circuit.run(-probe, 0) - outputs[0]).abs().max() < _ROUNDING:
            products = (inputs[:, :, None] * inputs[:, None, :]).flatten(1)
            even = side_by_side([inputs.abs(), products])
            clues["score_if_even"] = classical_reference(task, even, rows.targets).score
    return clues


def _read_qubits(described: LayerCircuit) -> set[int]:
    if isinstance(described.readout, Outcomes):
        columns = described.readout.columns
        return set() if columns and len(set(columns)) == 1 else set(described.readout.qubits)
    simplest = (each.simplify().paulis for each in described.readout)
    supports = (paulis.x | paulis.z for paulis in simplest)
    return {int(qubit) for support in supports for qubit in support.nonzero()[1]}


def _structure(circuit: Circuit) -> dict[str, Any]:
    described = circuit.described
    clues: dict[str, Any] = {"equal_start": len(circuit.start.unique()) == 1 < len(circuit.start)}
    with suppress(NotMeasurableError):
        clues["entanglers"] = circuit.once(_count_entanglers)
    with suppress(NotMeasurableError):
        early = circuit.once(encoding_only).circuit.parameters
        clues["weights_after_encoding"] = len(set(described.weight_params) - set(early))
    readout = described.readout
    if isinstance(readout, Outcomes):
        columns = torch.tensor(list(readout.columns or range(2 ** len(readout.qubits))))
        shares = columns.bincount()
        if shares.count_nonzero() == 2:  # a parity is a product of Z on the qubits that flip it
            outcomes = torch.arange(len(columns))
            flipped = (columns[outcomes ^ (1 << bit)] for bit in range(len(readout.qubits)))
            clues["readout_qubits"] = sum(bool((each != columns).all()) for each in flipped)
        is_lopsided = shares.max() >= 7 * shares[shares > 0].min()
        return clues | {"reads_only_z": True, "lopsided": bool(is_lopsided)}
    widths = [(each.paulis.x | each.paulis.z).sum(axis=1) for each in readout]
    return clues | {
        "reads_only_z": not any(each.paulis.x.any() for each in readout),
        "readout_size": max(float(abs(each.coeffs).sum()) for each in readout),
        "readout_qubits": int(max(each.max() for each in widths)),
    }
