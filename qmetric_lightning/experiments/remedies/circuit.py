"""Remedies inside a quantum layer: its encoding, its trainable gates, their start, its shots."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from lightning.pytorch import LightningModule
from torch import nn

from qmetric_lightning.experiments.remedies.anatomy import Anatomy, ModuleCall, site_of
from qmetric_lightning.experiments.remedies.change import IN_INIT, Change, Edit, statement
from qmetric_lightning.experiments.remedies.circuit_lines import Text, Writer
from qmetric_lightning.layers import edits
from qmetric_lightning.layers.circuit_module import CircuitModule
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.layers.layer import flat_copy
from qmetric_lightning.report.views.formatting import count_of
from qmetric_lightning.simulator import logical_qubits

_UPLOADS = 3


def changes(anatomy: Anatomy) -> Iterator[Change]:
    for call in anatomy.quantum:
        if isinstance(call.module, CircuitModule):
            yield from _gates(anatomy, call)
            if not call.module.convention.input_gradients and call.given.requires_grad:
                sign = f"{call.site} passes no gradient to the trainable layers before it."
                action, edit = "switch its input gradients on", input_gradients(call)
                yield Change("gradient_blocked", "front", action, [edit], 1, (), sign, call.name)
    for call in anatomy.quantum:
        if call.has_weights:
            yield from _starts(anatomy, call)


def input_gradients(call: ModuleCall) -> Edit:
    """Only Qiskit's layers can have them off."""

    def apply(model: LightningModule) -> None:
        module = _layer(model, call)
        module.convention = replace(module.convention, input_gradients=True)

    return Edit(IN_INIT, f"{call.site}.neural_network.input_gradients = True", apply)


def local_readouts(anatomy: Anatomy, call: ModuleCall, bases: str) -> tuple[Edit, int]:
    """The edit that measures each of `bases` on each qubit, and how many outputs that gives."""
    writer = _writer(anatomy, call)
    variant = partial(edits.with_local_readouts, bases=bases)
    return _edit(call, writer.readouts(bases), variant), len(bases) * len(writer.qubits)


def _layer(model: nn.Module, call: ModuleCall) -> CircuitModule:
    return model.get_submodule(call.name)  # type: ignore[return-value]


def _writer(anatomy: Anatomy, call: ModuleCall) -> Writer:
    layer = _layer(anatomy.model, call).quantum_circuit()
    wires = anatomy.bench.wires.get(call.name)
    qubits = list(wires or logical_qubits(layer.circuit))
    return Writer(call.label, qubits, len(layer.input_params), in_pennylane=wires is not None)


def _edit(call: ModuleCall, text: Text, variant_of: Callable[[LayerCircuit], LayerCircuit]) -> Edit:
    def apply(model: LightningModule) -> None:
        module = _layer(model, call)
        old, named = module.quantum_circuit(), dict(module.named_parameters(remove_duplicate=False))
        variant, first = variant_of(old), next(iter(named.values()), None)
        if list(variant.weight_params) == list(old.weight_params):
            module.set_circuit(variant)
            return
        flat = flat_copy(module.parameters())
        places = {weight: place for place, weight in enumerate(old.weight_params)}
        kept = flat[[places[weight] for weight in variant.weight_params if weight in places]]
        values = edits.padded_weights(variant, kept, torch.default_generator)
        weight = nn.Parameter(values, first is None or first.requires_grad)
        # The user's code may name the old parameters, so each name stays.
        renamed = {n: weight if p is first else nn.Parameter(values[:0]) for n, p in named.items()}
        module.set_circuit(variant, renamed or {"weight": weight})

    return Edit(*text, apply)


def _gates(anatomy: Anatomy, call: ModuleCall) -> Iterator[Change]:
    writer, site = _writer(anatomy, call), call.label
    change = partial(Change, layer=call.name)
    if writer.inputs:
        edit = _edit(call, writer.angle_encoding(), edits.with_angle_encoding)
        action = f"encode each input of {site} as the angle of one rotation"
        slots = [f"encoding of {call.name}"]
        yield change("weak_encoding", "encoding", action, [edit], 3.0, slots, last_resort=True)
    for blocks, size in ((1, 3.6), (2, 4)):
        edit = _edit(call, writer.new_ansatz(blocks), partial(_with_new_ansatz, blocks=blocks))
        action = f"replace the trainable gates of {site} by a shallow, general ansatz"
        slots = [f"gates of {call.name}", f"start of {call.name}"]
        yield change(
            "unfit_ansatz", "circuit", action, [edit], size, slots, last_resort=blocks == 2
        )
    yield from _fewer_entanglers(anatomy, call)
    # A state or a distribution is the circuit's work alone, and may take far more depth.
    for blocks in (2,) if anatomy.task else (2, 6):
        edit = _edit(call, writer.more_depth(blocks), partial(edits.with_more_depth, blocks=blocks))
        action = f"add {blocks} blocks of rotations and entangling gates at the end of {site}"
        size = 3.2 + blocks / 40
        yield change("too_shallow", "circuit", action, [edit], size, [f"gates of {call.name}"])
    if writer.inputs and call.has_weights:
        for uploads in (_UPLOADS, 2 * _UPLOADS):
            variant = partial(edits.with_reuploading, uploads=uploads)
            edit = _edit(call, writer.reuploading(uploads), variant)
            action = (
                f"run the circuit of {site} {uploads} times in a row, to upload its inputs again"
            )
            slots = [f"uploads of {call.name}"]
            yield change("few_frequencies", "encoding", action, [edit], 3.2 + uploads / 20, slots)


def _fewer_entanglers(anatomy: Anatomy, call: ModuleCall) -> Iterator[Change]:
    """On a noisy device most errors come from the gates on two qubits."""
    module, writer = _layer(anatomy.model, call), _writer(anatomy, call)
    if not module.engine.simulated(module.own_noise).device:
        return
    layer, slots = module.quantum_circuit(), [f"gates of {call.name}", f"start of {call.name}"]
    removable = edits.entangling_gates(layer) - edits.entangling_gates(edits.without_ansatz(layer))
    chain = list(pairwise(range(len(writer.qubits))))
    for rank, pairs in enumerate(dict.fromkeys(map(tuple, (chain, chain[::2], ())))):
        if len(pairs) < removable:
            variant = partial(edits.with_lean_ansatz, pairs=pairs)
            place, lines = writer.lean_ansatz(pairs)
            if not pairs and call.name in anatomy.bench.accelerated:
                lines += "\n# If your noise then touches no gate, leave it out of accelerate."
            action = (
                f"replace the trainable gates of {call.label} by rotations and "
                f"{count_of(len(pairs), 'CNOT')}, which gather less noise"
            )
            edit, size = _edit(call, (place, lines), variant), 3.3 + rank / 10
            yield Change("too_many_gates", "device", action, [edit], size, slots, layer=call.name)


def _with_new_ansatz(layer: LayerCircuit, blocks: int) -> LayerCircuit:
    return edits.with_more_depth(edits.without_ansatz(layer), blocks)


def _starts(anatomy: Anatomy, call: ModuleCall) -> Iterator[Change]:
    values = flat_copy(call.module.parameters())
    is_level = len(values) > 1 and values.std() < 1e-3
    loop, own = "for weight in {}:\n    weight.data.{}", f"{call.site}.parameters()"
    held = set(call.module.parameters())
    sites = [site_of(anatomy.model, n) for n, p in anatomy.model.named_parameters() if p in held]
    shown = f"[{', '.join(sites)}]" if call.is_bare else own
    for draw, words, size in (
        ("normal_(0, 0.1)", "near zero", 1.7),
        (f"uniform_(-{math.pi:.2f}, {math.pi:.2f})", "at random angles", 1.7 if is_level else 2.9),
    ):
        yield Change(
            "starting_weights",
            "circuit",
            f"start the weights of {call.label} {words}",
            [replace(statement(loop.format(own, draw)), lines=loop.format(shown, draw))],
            size,
            [f"start of {call.name}"],
            f"All weights of {call.label} start at {values[0]:.3g}." if is_level else None,
            call.name,
        )
