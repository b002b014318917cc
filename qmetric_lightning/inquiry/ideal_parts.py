"""Small networks that take the place of a part of the model, so that the rest is tested alone."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry.rerun import StandIn, Variant
from qmetric_lightning.inquiry.rows import Rows
from qmetric_lightning.inquiry.subject import DIAGONALISED_QUBITS, Subject
from qmetric_lightning.layers.description import LayerCircuit, Outcomes
from qmetric_lightning.task import Task, classical_reference
from qmetric_lightning.task.scoring import as_table

_HINTS, _HIDDEN = "hints", 24
# Turns the distance of a probability or an expectation value from its threshold into a logit.
_MARGIN_SCALE = 4


def with_hints(subject: Subject) -> Subject:
    """Add to each row what a classical model predicts for it: as much signal as there is."""
    task, training, scored = subject.task, subject.training, subject.scored
    known, asked = training.inputs, scored.inputs
    if task:
        known = asked = _hints(task, training, None)
        if scored is not training:
            asked = _hints(task, training, scored)
    centre, spread = known.mean(0), known.std(0, correction=0).clamp(min=1e-12)
    training, scored = (
        replace(rows, columns=rows.columns | {_HINTS: ((hints - centre) / spread).float()})
        for rows, hints in ((training, known), (scored, asked))
    )
    return replace(subject, training=training, scored=scored)


def _hints(task: Task, training: Rows, asked: Rows | None) -> Tensor:
    test = None if asked is None else (asked.inputs, asked.targets)
    found = classical_reference(task, training.inputs, training.targets, test)
    # Among many classes the winner's lead can be too small for a short trial to find.
    has_many = task.kind == "classes" and task.width > 2
    return torch.cat([found.estimates, found.reading], dim=1) if has_many else found.estimates


def ideal_predictions(subject: Subject) -> Variant:
    """Only the loss is the user's. It trains a line through the hints."""
    step, task, real = subject.step, subject.task, subject.scored.predictions
    if not (step and step.prediction and task and real is not None):
        raise NotMeasurableError("The predictions were not traced.")
    line = nn.Linear(subject.training.columns[_HINTS].shape[1], real.shape[1:].numel())
    for parameter in line.parameters():
        nn.init.normal_(parameter, std=0.01)
    real, targets = real.reshape(len(real), -1).double(), subject.training.targets.float()
    is_share = task.kind != "regression" and min(real.min(), targets.min()) >= 0 and real.max() <= 1
    several = real.shape[1] > 1

    def predict(rows: Rows) -> Tensor:
        free = line(rows.columns[_HINTS])
        if task.kind == "regression" or (task.width > 2 and not several):
            return targets.mean(0).flatten() + targets.std(0).flatten() * free
        if several and (real.logsumexp(1).abs() < 1e-3).all():
            return free.log_softmax(1)
        if is_share and task.threshold != 0:
            return free.softmax(1) if several and task.kind == "classes" else free.sigmoid()
        return free

    return Variant(stand_ins={step.prediction: predict}, parameters=[*line.parameters()], rate=0.1)


def usual_loss(subject: Subject) -> Variant:
    """All but the loss is the user's. Ours reads the predictions as the verdict does."""
    task, real = subject.task, subject.scored.predictions
    if not (task and real is not None) or task.outputs != "direct":
        raise NotMeasurableError("The predictions were not traced.")
    real = as_table(real)
    is_distribution = real.min() >= 0 and (real.sum(1) - 1).abs().max() < 1e-3
    spread = as_table(subject.training.targets).var().clamp(min=1e-24).float()

    def loss(predictions: Tensor, targets: Tensor) -> Tensor:
        if task.kind == "regression":
            return task.loss(predictions, targets) / spread
        if task.kind == "classes" and predictions.shape[1] == task.width:
            return task.loss(
                (predictions + 1e-6).log() if is_distribution else predictions, targets
            )
        if task.kind == "classes" and task.width > 2:
            return (predictions - as_table(targets)).square().mean()
        cut = sum(task.values or (0, 1)) / 2 if task.threshold is None else task.threshold
        logits = (predictions - cut) * (1 if task.threshold == 0 else _MARGIN_SCALE)
        return task.loss(logits if task.kind == "labels" else F.pad(logits, (1, 0)), targets)

    return Variant(own_loss=loss)


def ideal_outputs(subject: Subject) -> Variant:
    """The head and the loss are the user's. The circuits give whatever their readouts could."""
    assert subject.step is not None
    stand_ins = {}
    parameters: list[Tensor] = []
    for name, circuit in subject.circuits.items():
        nodes = [node for node in subject.step.layers if node.layer == name]
        for node in nodes:
            rows = subject.step.rows
            by_row = bool(node.parents and node.shape) and node.shape[0] % rows == 0
            if subject.task and not by_row:
                raise NotMeasurableError("A circuit's outputs are not in the order of the rows.")
            size = math.prod(node.shape) // (rows if by_row else 1)
            is_state = subject.task is None and subject.is_eigenproblem
            size = 2 * 2**circuit.qubits if is_state else size
            network = _network(subject.training.columns[_HINTS].shape[1], size)
            stand_ins[node] = _within_range(network, circuit.described, by_row, is_state)
            parameters += network.parameters()
    return Variant(stand_ins=stand_ins, parameters=parameters, rate=0.1)


def _within_range(
    network: nn.Module, circuit: LayerCircuit, by_row: bool, is_state: bool
) -> StandIn:
    readout = circuit.readout

    def free(rows: Rows) -> Tensor:
        hints = rows.columns[_HINTS]
        return 0.3 * network(hints if by_row else 0 * hints[:1])

    if isinstance(readout, Outcomes):
        width = math.prod(
            readout.shape or (max(readout.columns or [2 ** len(readout.qubits) - 1]) + 1,)
        )
        return lambda rows: free(rows).reshape(-1, width).softmax(1)
    if is_state:  # Observables that do not commute cannot all be at their lowest at once.
        matrices = torch.stack(
            [torch.tensor(each.to_matrix().astype("complex64")) for each in readout]
        )

        def expectations(rows: Rows) -> Tensor:
            parts = free(rows)
            state = torch.complex(*F.normalize(parts[0], dim=0).chunk(2))
            return (matrices @ state @ state.conj()).real.expand(len(parts), -1)

        return expectations
    ends = []
    for observable in readout:
        if len(observable) > 1 and observable.num_qubits <= DIAGONALISED_QUBITS:
            ends.append(torch.linalg.eigvalsh(torch.tensor(observable.to_matrix()))[[0, -1]])
        else:
            ends.append(abs(observable.coeffs).sum() * torch.tensor([-1.0, 1.0]))
    low, high = torch.stack([each.float() for each in ends]).T
    return lambda rows: low + (high - low) * (1 + free(rows).reshape(-1, len(low)).sin()) / 2


def own_head(subject: Subject, *, hidden: bool = False) -> nn.Module:
    """A linear head on standardised features, or one with a hidden layer, at the targets' scale."""
    assert subject.task is not None
    width, truth = subject.task.width, subject.task.encode(subject.training.targets).float()
    middle = [nn.LazyLinear(_HIDDEN), nn.Tanh()] if hidden else []
    standardise = nn.LazyBatchNorm1d(affine=False, track_running_stats=False)
    head = nn.Sequential(standardise, *middle, nn.LazyLinear(width))
    if subject.task.kind == "regression":
        centre, spread = truth.mean(0), truth.std(0)
        head.register_forward_hook(lambda module, args, output: centre + spread * output)
    return head


def _network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, outputs))
