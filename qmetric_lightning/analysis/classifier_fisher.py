"""The Fisher information of a torch classifier's predicted distribution."""

from collections.abc import Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor, nn

from qmetric_lightning.analysis.linearized import in_double
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.functional.arguments import Values, as_tensor
from qmetric_lightning.memory import require_memory

OutputKind = Literal["logits", "probabilities", "expectation"]

_ROUNDING = 1e-3
# Batched gradients cost the square of the rows, which pays only while a backward pass is small.
_MOST_ROWS = 128
_BATCHED_DERIVATIVES = 2**14


class ClassifierFisher:
    """A model's Fisher information on some inputs, at whichever weights are loaded."""

    def __init__(self, model: nn.Module, inputs: Values) -> None:
        self._model = model
        self._parameters = [p for p in model.parameters() if p.requires_grad and p.numel()]
        self.size = sum(parameter.numel() for parameter in self._parameters)
        if not self.size:
            raise NotMeasurableError("The model has no trainable parameters.")
        inputs, first = as_tensor(inputs, "inputs"), self._parameters[0]
        if inputs.ndim < 2 or not len(inputs):
            raise ValueError(f"inputs must have shape (rows, ...); got {tuple(inputs.shape)}.")
        self.inputs = inputs.to(first if inputs.is_floating_point() else first.device)
        self._is_batchable = True

    def load(self, point: Tensor) -> None:
        """Set the trainable parameters from a flat vector."""
        parts = point.split([parameter.numel() for parameter in self._parameters])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.data = part.to(parameter, copy=True).reshape(parameter.shape)

    def trial_outputs(self, points: Iterable[Tensor]) -> Tensor:
        """The outputs for the first inputs at each of these weights, one below the other."""
        results = []
        for point in points:
            self.load(point)
            results.append(self._call(self.inputs[:_MOST_ROWS]).detach())
        return torch.cat(results)

    def fisher_eigenvalues(self, outputs: OutputKind, classes: int, memory_budget: int) -> Tensor:
        """(size,), largest first, at the loaded weights."""
        scores = len(self.inputs) * classes
        needed = 24 * self.size * min(self.size + _MOST_ROWS * classes, scores)
        require_memory(needed, memory_budget, f"The Fisher information of {self.size} weights")
        eigenvalues = _eigenvalues(self._scores(outputs, classes), is_tall=scores > self.size)
        return nn.functional.pad(eigenvalues, (0, self.size - len(eigenvalues))) / len(self.inputs)

    def _scores(self, outputs: OutputKind, classes: int) -> Iterator[Tensor]:
        """Blocks of rows ∇p / √p, one for each input and class. Their Gram matrix is Fisher's."""
        rows = min(_MOST_ROWS, max(1, _BATCHED_DERIVATIVES // (self.size * classes)))
        for chunk in self.inputs.split(rows if self._is_batchable else 1):
            yield self._jacobian(2 * _root_probabilities(self._call(chunk), outputs).flatten())

    def _call(self, inputs: Tensor) -> Tensor:
        result = self._model(inputs.clone())
        if not isinstance(result, Tensor) or result.shape[:1] != inputs.shape[:1]:
            raise ValueError("The model must return a tensor with one row for each row of inputs.")
        return in_double(result.reshape(len(inputs), -1))

    def _jacobian(self, values: Tensor) -> Tensor:
        if not values.requires_grad:
            return values.new_zeros(len(values), self.size)
        basis = torch.eye(len(values)).to(values)
        if self._is_batchable:
            try:
                return self._gradients(values, basis)
            except RuntimeError:  # a backward pass that leaves torch cannot be batched
                self._is_batchable = False
        return torch.cat([self._gradients(values, direction) for direction in basis])

    def _gradients(self, values: Tensor, directions: Tensor) -> Tensor:
        is_batched = directions.ndim == 2
        gradients = torch.autograd.grad(
            values,
            self._parameters,
            directions,
            retain_graph=True,
            allow_unused=True,
            is_grads_batched=is_batched,
        )
        rows = len(directions) if is_batched else 1
        columns = [
            p.new_zeros(rows, p.numel()) if g is None else g.to_dense().reshape(rows, -1)
            for p, g in zip(self._parameters, gradients, strict=True)
        ]
        return torch.cat([column.to(values.device) for column in columns], 1).double()


def _are_probabilities(values: Tensor) -> bool:
    is_within = ((values - 0.5).abs() <= 0.5 + _ROUNDING).all()
    sums_to_one = values.shape[1] == 1 or ((values.sum(1) - 1).abs() <= _ROUNDING).all()
    return bool(is_within and sums_to_one)


def tell_outputs(values: Tensor) -> OutputKind:
    """What kind of outputs these are, unless they could be of two kinds."""
    if _are_probabilities(values):
        return "probabilities"
    if (values.abs() <= 1 + _ROUNDING).all():
        raise ValueError(
            "The model's outputs all lie in [-1, 1], so they may be logits or an expectation "
            'value. Pass outputs="logits" or outputs="expectation".'
        )
    return "logits"


def _root_probabilities(values: Tensor, outputs: OutputKind) -> Tensor:
    if not values.isfinite().all():
        raise NotMeasurableError("The model's outputs are not finite. Check the inputs for NaN.")
    is_binary = values.shape[1] == 1
    if outputs == "logits":
        logits = torch.cat([torch.zeros_like(values), values], 1) if is_binary else values
        return (logits.log_softmax(1) / 2).exp()
    shares = (1 + values) / 2 if outputs == "expectation" else values
    if not _are_probabilities(shares) or (outputs == "expectation" and not is_binary):
        raise ValueError(
            f"The model's outputs, from {values.min():.3g} to {values.max():.3g} in "
            f'{values.shape[1]} column(s), do not fit outputs="{outputs}". Pass outputs="logits" '
            "if they are logits."
        )
    shares = torch.cat([1 - shares, shares], 1) if is_binary else shares
    # An impossible class carries no information, and the root has no derivative there.
    return shares.clamp(min=torch.finfo(shares.dtype).tiny).sqrt()


def _eigenvalues(blocks: Iterator[Tensor], is_tall: bool) -> Tensor:
    """Those of GᵀG, largest first, for G given in blocks of rows. G Gᵀ has the same ones."""
    if is_tall:
        first = next(blocks)
        gram = sum((block.T @ block for block in blocks), first.T @ first)
    else:
        scores = torch.cat(list(blocks))
        gram = scores @ scores.T
    if not gram.isfinite().all():
        raise NotMeasurableError("The model's gradients are not finite at some of the weights.")
    return torch.linalg.eigvalsh(gram).flip(0).clamp(min=0).cpu()
