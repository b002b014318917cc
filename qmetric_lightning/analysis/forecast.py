"""Will a trained model work on a device? Its score by shots and noise, and the cost."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.functional.arguments import as_tensor, require_count
from qmetric_lightning.layers.circuit_module import CircuitModule
from qmetric_lightning.layers.description import Outputs
from qmetric_lightning.layers.discovery import find_nested_layers
from qmetric_lightning.layers.isolation import isolated_rng
from qmetric_lightning.layers.output_noise import Noise, require_noise
from qmetric_lightning.layers.qiskit.fitted_estimator import FittedEstimator, is_estimator
from qmetric_lightning.layers.qiskit.networks import misreading
from qmetric_lightning.layers.replica import Replica
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET
from qmetric_lightning.progress_bar import progress_bar
from qmetric_lightning.quantities.noise.device_layer import DeviceLayer
from qmetric_lightning.quantities.noise.device_scores import (
    NOISY,
    USUAL_SHOTS,
    DeviceScores,
    with_fixed_threshold,
)
from qmetric_lightning.report.outlook import POINT, Outlook
from qmetric_lightning.report.result import Result
from qmetric_lightning.task import Task

_ROWS_AT_ONCE = 512
_TUNING_STEPS, _TUNING_ROWS, _TUNING_RATE = 60, 32, 0.03


class Forecast(Outlook, Result):
    """What `forecast` gives. `Outlook` has its fields."""

    title: ClassVar[str] = "Forecast"
    __str__ = Result.__str__


def forecast(
    model: Any,
    inputs: Any,
    targets: Any,
    backend: Noise = None,
    shots: int | Sequence[int] = USUAL_SHOTS,
    *,
    train: tuple[Any, Any] | None = None,
    fine_tune: bool = True,
    threshold: float | None = None,
    max_rows: int = 2000,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> Forecast:
    """Simulate a copy of a trained model as a device would run it. No job is sent anywhere.

    Args:
        model: A torch module that maps inputs to predictions, or a fitted Qiskit estimator.
        inputs: Validation rows.
        targets: Their classes or values.
        backend: A Qiskit backend or an Aer `NoiseModel`. By default each layer's own noise, if any.
        shots: For each circuit. Of several numbers, the largest is the one that is summed up.
        train: Training inputs and targets, for the fine-tuning and for the size of an epoch.
            Without them each half of `inputs` is scored by a copy that was tuned on the other.
        fine_tune: Whether to try that, if noise and shots cost more than a point.
        threshold: Where a single output changes class. By default 0, or midway between the labels.
        max_rows: Of more rows, so many are drawn.
        seed: Of all that is drawn. No global generator is used.
        memory_budget: In bytes.
    """
    require_noise(backend)
    shots = np.asarray(shots).tolist()
    for count in np.ravel(shots).tolist() or [shots]:
        require_count(count, "shots", 1)
    require_count(max_rows, "max_rows", 2)
    faults = set()
    if is_estimator(model):
        faults.add((fault := misreading(model.neural_network)) and f"SamplerQNN gives {fault}")
        model = FittedEstimator(model, memory_budget)
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch module or a fitted estimator; got {type(model).__name__}."
        )
    with isolated_rng(seed), torch.inference_mode(False):
        data = _as_data(model, inputs, targets, "inputs and targets")
        training = data if train is None else _as_data(model, *train, "train")
        rows = torch.randperm(len(data[0]), generator=torch.Generator().manual_seed(seed))
        x, y = (part[rows[:max_rows]] for part in data)
        copy = _Copy(model, x, memory_budget)
        with torch.no_grad():
            task = _read_task(copy.predict(x, {}), y, threshold)
        layers = {
            name: DeviceLayer(each.quantum_circuit(), copy.noises[name], backend, memory_budget)
            for name, each in copy.layers.items()
        }
        scores = DeviceScores(layers, partial(copy.predict, x), task, y, seed)
        result = Forecast(**dict(scores.outlook(shots, len(training[0]))))
        faults.update(layer.misreading() for layer in find_nested_layers(model))
        result.notes += [f"{each}. The forecast is for the circuit." for each in faults if each]
        if fine_tune and result.noisy and result.loss > POINT:
            noisy, half = scores.layers_under(NOISY), len(x) // 2
            for layer in noisy.values():
                layer.shots = result.shots
            folds = [((x[half:], y[half:]), x[:half]), ((x[:half], y[:half]), x[half:])]
            parts = [
                copy.tuned_outputs(noisy, task, *fold, scores.runs)
                for fold in (folds if train is None else [(training, x)])
            ]
            scores.add_fine_tuned(result, torch.cat(parts, dim=1))
    return result


class _Copy:
    """The model on the CPU, with layers whose outputs can be exchanged."""

    def __init__(self, model: nn.Module, inputs: Tensor, memory_budget: int) -> None:
        replica = Replica(model)
        replica.model.cpu()
        for name, reason in replica.simulate(
            lambda m: m(inputs[:2].clone()), memory_budget
        ).items():
            raise NotMeasurableError(f"Layer {name!r} cannot be simulated. {reason}")
        self.model = replica.model.eval()
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            self.model.requires_grad_()  # it was frozen for inference
        modules = {
            type(model).__name__ if layer.module is self.model else name: layer.module
            for name, layer in replica.layers.items()
        }
        self.layers = {name: m for name, m in modules.items() if isinstance(m, CircuitModule)}
        if not self.layers:
            raise NotMeasurableError(f"{type(model).__name__} has no quantum layer to forecast.")
        self.noises = {
            name: m.own_noise if m.engine.noise is None else m.engine.simulated(m.own_noise)
            for name, m in self.layers.items()
        }

    def predict(self, inputs: Tensor, layers: Mapping[str, Outputs]) -> Tensor:
        for name, outputs in layers.items():
            self.layers[name].use_outputs(outputs)
        # The model may change its inputs in place.
        parts = [(self.model(part.clone()), len(part)) for part in inputs.split(_ROWS_AT_ONCE)]
        if not all(isinstance(part, Tensor) and part.numel() % rows == 0 for part, rows in parts):
            raise NotMeasurableError("The model must return one tensor, with a row for each input.")
        return torch.cat([part.to_dense().reshape(rows, -1) for part, rows in parts])

    def tuned_outputs(
        self, layers: Mapping[str, Outputs], task: Task, data: Any, scored: Tensor, runs: int
    ) -> Tensor:
        """`(runs, rows, outputs)` on `scored` after training on `data`, which is then undone."""
        (x, y), trained = data, [p for p in self.model.parameters() if p.requires_grad]
        before = [parameter.detach().clone() for parameter in trained]
        # A wide classical layer takes smaller steps.
        groups = [
            {"params": p, "lr": _TUNING_RATE * min(1, 4 / p.shape[1:].numel())} for p in trained
        ]
        optimizer = torch.optim.Adam(groups or [torch.zeros(1)])
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _TUNING_STEPS)
        with torch.no_grad():
            first = self.predict(x[:_ROWS_AT_ONCE], layers)
        are_probabilities = bool(first.min() >= 0 and first.max() <= 1)
        with torch.enable_grad(), progress_bar("Fine-tuning", _TUNING_STEPS) as advance:
            for _ in range(_TUNING_STEPS):
                rows = torch.randperm(len(x))[:_TUNING_ROWS]
                loss = _loss(task, self.predict(x[rows], layers), y[rows], are_probabilities)
                if loss.requires_grad and loss.isfinite():
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    schedule.step()
                advance(1)
        with torch.no_grad():
            outputs = torch.stack([self.predict(scored, layers) for _ in range(runs)])
            for parameter, values in zip(trained, before, strict=True):
                parameter.copy_(values)
        return outputs


def _loss(task: Task, outputs: Tensor, targets: Tensor, are_probabilities: bool) -> Tensor:
    if task.kind == "regression":
        return task.loss(outputs, targets)
    if task.threshold is None and outputs.shape[1] == 1:  # the class as a number
        return (outputs.flatten() - targets.flatten()).square().mean()
    if task.threshold is None:
        return task.loss((outputs + 1e-6).log() if are_probabilities else outputs, targets)
    logits = outputs.logit(1e-6) if are_probabilities else outputs - task.threshold
    return task.loss(
        logits if task.kind == "labels" else nn.functional.pad(logits, (1, 0)), targets
    )


def _read_task(outputs: Tensor, targets: Tensor, threshold: float | None) -> Task:
    if not (outputs.isfinite().all() and targets.isfinite().all()):
        raise NotMeasurableError(
            "The targets, or the model's outputs for the inputs, are not finite."
        )
    if (targets == targets[0]).all():
        raise ValueError("targets are the same in all rows, so they give no score.")
    return with_fixed_threshold(
        replace(Task.of(targets, outputs), threshold=threshold), outputs, targets
    )


def _as_data(model: nn.Module, inputs: Any, targets: Any, name: str) -> tuple[Tensor, Tensor]:
    x = as_tensor(inputs, "inputs").cpu()
    targets = model.encode(targets) if isinstance(model, FittedEstimator) else targets
    y = as_tensor(targets, "targets").cpu()
    if not x.ndim or x.shape[:1] != y.shape[:1] or len(x) < 2:
        raise ValueError(
            f"{name} must have the same number of rows, and at least 2; got shapes "
            f"{tuple(x.shape)} and {tuple(y.shape)}."
        )
    return (x.to(next(model.parameters(), x).dtype) if x.is_floating_point() else x), y
