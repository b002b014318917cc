"""Runs and trains a traced step again, with some of its parts replaced."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry.operation_trace import Node, ancestry, run_operation
from qmetric_lightning.inquiry.rows import Rows, field_key, full_batches, input_key
from qmetric_lightning.inquiry.subject import Circuit, Subject

USUAL_RATE = 0.05
# A prime, so that a reshape which holds the batch's size fails and does not mix rows.
_ROWS = 61
# On a circuit that costs so much a row, more steps on fewer rows get further.
_FEW_ROWS, _COSTLY_ROW = 13, 2**20
# In the simulator's unit of about a nanosecond.
_STEP_WORK, _OPERATION_WORK, _LAYER_WORK = 300_000, 25_000, 200_000
# A front with more weights is not trained again; the circuit gets the inputs that it had.
_LARGEST_FRONT = 2**18

StandIn = Callable[[Rows], Tensor]


@dataclass
class Variant:
    """How a rerun differs from the user's model. As it is, not at all."""

    circuits: Mapping[str, Circuit] = field(default_factory=dict)
    stand_ins: Mapping[Node, StandIn] = field(default_factory=dict)
    """What gives these nodes their values in place of the model."""
    own_head: nn.Module | None = None
    """Takes the place of all that follows the `features`, with a usual loss."""
    features: list[Node] = field(default_factory=list)
    own_loss: Callable[[Tensor, Tensor], Tensor] | None = None
    """Takes the place of the user's, on the predictions and the targets."""
    parameters: list[Tensor] = field(default_factory=list)
    """Those of the stand-ins."""
    weights: Literal["start", "final"] = "start"
    thaw: bool = False
    """Whether frozen weights train too."""
    dropout: bool = True
    noise: bool = True
    batch_statistics: bool = True
    """Whether BatchNorm takes them, or its running ones."""
    penalty: bool = True
    rate: float = USUAL_RATE


class Rerun:
    """Holds copies of all weights. Make and use it with the global generator forked."""

    def __init__(self, subject: Subject, variant: Variant, most_work: float = math.inf) -> None:
        assert subject.step is not None
        self._task, self._step, self._variant = subject.task, subject.step, variant
        step = subject.step
        self._given = {node: field_key(path) for node, path in step.fields.items()}
        for layer in step.layers:
            front = ancestry(layer.parents)
            size = sum(math.prod(node.shape) for node in front if node.is_parameter)
            if step.stale.intersection(front) or size > _LARGEST_FRONT:
                if step.runs_again(layer):
                    raise NotMeasurableError("The layers before the circuit cannot be run again.")
                self._given[layer.parents[0]] = input_key(str(layer.layer))
        stops = {*self._given, *variant.stand_ins}
        ends = variant.features or [step.prediction or step.loss]
        self._model = ancestry(ends, stops)
        after = [] if variant.features else ancestry([step.loss], stops)
        self._after = [node for node in after if node not in self._model]
        nodes = [node for node in (*self._model, *self._after) if node not in stops]
        if step.stale.intersection(nodes) or not (variant.features or step.reaches_model):
            raise NotMeasurableError("Part of the step runs outside torch.")
        self.layers = [node.layer for node in nodes if node.layer is not None]
        self._circuits = {n: variant.circuits.get(n) or subject.circuits[n] for n in self.layers}
        self._weights = {
            name: getattr(each, variant.weights).float().requires_grad_(each.trains or variant.thaw)
            for name, each in self._circuits.items()
        }
        self._held = {node: self._copy(node) for node in nodes if node.tensor is not None}
        # A penalty may take a circuit's weights too.
        self._places: dict[int, tuple[str, int]] = {}
        for name in self._weights:
            own = subject.circuits[name].parameters
            starts = accumulate((each.numel() for each in own), initial=0)
            self._places |= {id(each): (name, at) for each, at in zip(own, starts, strict=False)}
        self._size = len(nodes)
        is_costly = sum(each.row_work for each in self._circuits.values()) > _COSTLY_ROW
        wanted = _FEW_ROWS if is_costly else _ROWS
        self.rows = min(wanted, step.rows)
        if self.step_work > most_work:
            return  # It will not be trained, so it need not be compiled and tried.
        self.rows = wanted
        try:
            self.loss(subject.training[torch.arange(self.rows) % len(subject.training)])
        except (RuntimeError, IndexError, ValueError):
            self.rows = step.rows

    @property
    def step_work(self) -> float:
        """What one training step costs."""
        circuits = sum(each.row_work for each in self._circuits.values())
        classical = sum(tensor.numel() for tensor in self._held.values())
        fixed = _STEP_WORK + _OPERATION_WORK * self._size + _LAYER_WORK * len(self.layers)
        return fixed + self.rows * (circuits + classical)

    def train(self, rows: Rows, steps: int) -> None:
        """Adam, at a rate that suits each tensor and falls at the end."""
        own = self._variant.own_head.parameters() if self._variant.own_head else ()
        tensors = *self._weights.values(), *self._held.values(), *self._variant.parameters, *own
        rates = {
            tensor: self._variant.rate * min(1, 3 / math.sqrt(tensor.shape[1:].numel() or 1))
            for tensor in tensors
            if tensor.requires_grad
        }
        if not rates:
            return
        groups = [
            {"params": [t for t in rates if rates[t] == rate], "lr": rate, "full": rate}
            for rate in dict.fromkeys(rates.values())
        ]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        for step in range(steps):
            with torch.enable_grad():
                loss = self.loss(rows[torch.randint(len(rows), (self.rows,))])
            if not (loss.requires_grad and loss.isfinite()):
                return
            for group in optimizer.param_groups:
                group["lr"] = group["full"] * min(1, 3 * (1 - step / steps))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def loss(self, rows: Rows) -> Tensor:
        values = self._run(self._model, rows, {}, self._variant.dropout)
        prediction = self._prediction(values, rows)
        if self._variant.own_head and self._task:
            return self._task.loss(prediction, rows.targets)
        if self._variant.own_loss:
            return self._variant.own_loss(prediction.reshape(len(rows), -1), rows.targets)
        if not self._variant.penalty:
            values |= {node: tensor.detach() for node, tensor in self._held.items()}
        return self._run(self._after, rows, values, self._variant.dropout)[self._step.loss].mean()

    def predict(self, rows: Rows) -> Tensor:
        """The predictions for all rows; without targets, the loss of each batch of them."""
        # A loss that is a sum must be over as many rows as the user's.
        size = self.rows if self._task else self._step.rows
        batches = (rows[chosen] for chosen in full_batches(len(rows), size))
        parts = [self._prediction(self.values(batch), batch) for batch in batches]
        if self._task:
            return torch.cat(parts)[: len(rows)]
        return torch.stack(parts) * self._step.factor

    def gather(self, rows: Rows, nodes: list[Node]) -> dict[Node, Tensor]:
        """For all rows, the values of some nodes of the model or its targets."""
        needed = ancestry(nodes, self._given)
        batches = (rows[chosen] for chosen in full_batches(len(rows), self.rows))
        found = [self._run(needed, batch, {}, False) for batch in batches]
        parts = {n: torch.cat([each[n].detach() for each in found]) for n in nodes}
        by_row = len(found) * self.rows, -1  # A layer may take several patches of each.
        return {n: part.unflatten(0, by_row).squeeze(1)[: len(rows)] for n, part in parts.items()}

    def values(self, rows: Rows) -> dict[Node, Tensor]:
        """Of each node of the model, for one batch and without dropout."""
        return self._run(self._model, rows, {}, False)

    def _prediction(self, values: dict[Node, Tensor], rows: Rows) -> Tensor:
        variant, step = self._variant, self._step
        if variant.own_head:
            parts = [values[node].float() for node in variant.features]
            if len(parts) == len(rows) and all(len(part) == 1 for part in parts):
                parts = [torch.cat(parts)]  # The step calls the layer for each row.
            return variant.own_head(torch.cat([p.reshape(len(rows), -1) for p in parts], dim=1))
        if step.prediction and len(values[step.prediction]) != len(rows):
            raise ValueError("The step holds its batch's size.")
        return values[step.prediction or step.loss]

    def _run(
        self, nodes: list[Node], rows: Rows, values: dict[Node, Tensor], dropout: bool
    ) -> dict[Node, Tensor]:
        for node in nodes:
            if node in values:
                continue
            if node in self._variant.stand_ins:
                value = _shaped(self._variant.stand_ins[node](rows), node)
            elif node in self._given:
                value = rows.columns[self._given[node]]
                value = value if node in self._step.fields else _shaped(value, node)
            elif node.layer is not None:
                value = self._run_layer(node, values)
            elif node.function:
                noise, batch = self._variant.noise, self._variant.batch_statistics
                value = run_operation(
                    node, values, dropout=dropout, noise=noise, batch_statistics=batch
                )
            elif id(node.tensor) in self._places:
                name, start = self._places[id(node.tensor)]
                value = self._weights[name][start:][: math.prod(node.shape)].reshape(node.shape)
            else:
                value = self._held[node]
            is_ours = node.layer is not None or node in self._variant.stand_ins
            values[node] = value.to(node.dtype) if is_ours else value
        return values

    def _run_layer(self, node: Node, values: dict[Node, Tensor]) -> Tensor:
        name, inputs = str(node.layer), values[node.parents[0]] if node.parents else None
        outputs = self._circuits[name].outputs(inputs, self._weights[name])
        return outputs if node in self._variant.features else _shaped(outputs, node)

    def _copy(self, node: Node) -> Tensor:
        assert node.tensor is not None
        is_start = self._variant.weights == "start" and node.start is not None
        copy = (node.start if is_start else node.tensor).detach().to("cpu", copy=True)  # type: ignore[union-attr]
        trains = node.is_parameter and (node.tensor.requires_grad or self._variant.thaw)
        return copy.requires_grad_(trains and copy.is_floating_point())


def _shaped(values: Tensor, node: Node) -> Tensor:
    """In the node's shape, but for the number of rows."""
    is_same = values.numel() == math.prod(node.shape)
    return values.reshape(node.shape if is_same else (-1, *node.shape[1:]))
