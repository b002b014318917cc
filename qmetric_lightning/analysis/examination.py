"""`examine`: the metrics, the verdict and the findings of a model as it stands."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from qmetric_lightning.analysis.kernel_model import KernelModel, is_kernel_model
from qmetric_lightning.layers.isolation import isolated_rng
from qmetric_lightning.layers.pennylane.interception import route_of
from qmetric_lightning.layers.qiskit.fitted_estimator import FittedEstimator, is_estimator
from qmetric_lightning.layers.replica import Replica
from qmetric_lightning.progress_bar import progress_bar
from qmetric_lightning.quantities.settings import Settings
from qmetric_lightning.recording.layer_watcher import on_the_side
from qmetric_lightning.recording.loop import Loop
from qmetric_lightning.recording.recorder import Recorder, check_arguments
from qmetric_lightning.recording.watcher import Moment
from qmetric_lightning.report.report import Report
from qmetric_lightning.task import batch_fields, find_targets

_ROWS_AT_ONCE = 256
_MANY_BATCHES = 200
_IDEAL = " This is the ideal circuit's result: `forecast` gives it under shots and noise."

_ModelCall = tuple[list[Tensor], Tensor | None]
"""The model's arguments, and the targets."""


def examine(model: Any, inputs: Any, targets: Any = None, **settings: Any) -> Report:
    """Measure and judge a model as it stands. A copy runs, in evaluation mode, on our simulator.

    Args:
        model: A torch module, or a fitted Qiskit estimator such as `VQC`, `VQR` or `QSVC`.
        inputs: Rows for the model, best ones that it was not trained on: a tensor, an array or a
            DataFrame; a tuple of those for a model of several arguments; or a `DataLoader`.
        targets: One for each row. The verdict needs them. With a `DataLoader` they come from its
            batches, and this may name their key or index.
        settings: `QMetric`'s arguments that concern a layer, such as `layers` or `noise`.
    """
    checked = Settings(**settings)
    name = type(model).__name__
    if is_estimator(model) or is_kernel_model(model):
        kind = _Predicting if is_estimator(model) else KernelModel
        model = kind(model, checked.memory_budget)
        if targets is not None and not isinstance(inputs, DataLoader):
            targets = model.encode(targets)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module or a fitted Qiskit estimator; got {name}")
    check_arguments(model, checked)
    with isolated_rng(checked.seed), on_the_side():
        is_loader = isinstance(inputs, DataLoader)
        replica = Replica(model, val=inputs if is_loader else None)
        batches = _loaded(replica.val, targets) if is_loader else _split(inputs, targets, model)
        if (first := next(batches, None)) is None:
            raise ValueError("inputs must hold at least one row.")
        copy = _simulated(replica, first[0], checked.memory_budget).eval()
        recorder = Recorder(Loop(copy, trains=False, name=name), checked)
        recorder.start_validation()
        try:
            _run(recorder, copy, chain([first], batches), _count_batches(inputs))
        except BaseException:
            recorder.finish("failed")
            raise
        recorder.end_validation_batches()
        recorder.gather(Moment.VALIDATION_END)
        recorder.end_validation()
        if isinstance(model, KernelModel):
            recorder.note_run(kernel=model.facts(inputs, None if is_loader else targets))
        report = recorder.finish("finished")
    if isinstance(model, KernelModel):
        report.skipped.clear()  # "no quantum layer" would read as a failure to find its circuit
    if any((noise := layer.noise()).device or noise.is_sampled for layer in recorder.layers):
        report.verdict.message += _IDEAL
    return report


class _Predicting(FittedEstimator):
    """Gives a score for each class, so that no threshold is left to guess."""

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = super().forward(inputs)
        is_signed = self.classes is not None and outputs.shape[1] == 1
        return torch.cat([-outputs, outputs], dim=1) if is_signed else outputs


def _simulated(replica: Replica[nn.Module], arguments: list[Tensor], budget: int) -> nn.Module:
    """The copy with layers of its own kinds, which know their noise, but run on the simulator."""
    copy = replica.model
    modules = dict(copy.named_modules(remove_duplicate=False))
    replica.simulate(lambda model: _call(model, arguments), budget)
    for name, module in modules.items():
        if name and copy.get_submodule(name) is not module:
            copy.set_submodule(name, module)
        if hasattr(route := route_of(module), "drop_stand_ins"):
            route.drop_stand_ins()
    return copy


def _run(recorder: Recorder, model: nn.Module, batches: Iterator[_ModelCall], total: int) -> None:
    with progress_bar("Running the model", total, total > _MANY_BATCHES) as advance:
        for arguments, targets in batches:
            recorder.start_validation_batch()
            _call(model, arguments)
            batch = {f"x{position}": each for position, each in enumerate(arguments)}
            recorder.end_validation_batch(batch if targets is None else batch | {"y": targets})
            advance(1)


def _call(model: nn.Module, arguments: list[Tensor]) -> Any:
    device = next((each.device for each in model.parameters()), None)
    return model(*(each.to(device) for each in arguments))


def _count_batches(inputs: Any) -> int:
    try:
        rows = len(inputs[0] if isinstance(inputs, tuple) else inputs)
    except TypeError:  # a stream
        return 0
    return rows if isinstance(inputs, DataLoader) else -(-rows // _ROWS_AT_ONCE)


def _loaded(loader: Any, pointer: Any) -> Iterator[_ModelCall]:
    for batch in loader:
        targets = find_targets(batch, pointer)
        arguments = [each for each in batch_fields(batch).values() if each is not targets]
        yield arguments[:1] if isinstance(batch, Mapping) else arguments, targets


def _split(inputs: Any, targets: Any, model: nn.Module) -> Iterator[_ModelCall]:
    precision = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
    parts = inputs if isinstance(inputs, tuple) else (inputs,)
    arguments = [_as_tensor(part, "inputs", precision) for part in parts]
    columns = arguments if targets is None else [*arguments, _as_tensor(targets, "targets", None)]
    if len(set(lengths := [len(each) for each in columns])) > 1:
        raise ValueError(f"inputs and targets must have equally many rows; got {lengths}")
    for start in range(0, lengths[0], _ROWS_AT_ONCE):
        # Copies, since the model may change its inputs in place.
        rows = [each[start : start + _ROWS_AT_ONCE].clone() for each in columns]
        yield rows[: len(arguments)], None if targets is None else rows[-1]


def _as_tensor(values: Any, name: str, precision: torch.dtype | None) -> Tensor:
    """A tensor stays as it is. Other floats get the model's `precision`."""
    if isinstance(values, Tensor):
        return torch.atleast_1d(values.detach())
    try:
        tensor = torch.tensor(np.ascontiguousarray(values))
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be a tensor, or an array or a DataFrame of numbers; got "
            f"{type(values).__name__}. Number any text labels from 0."
        ) from None
    return tensor.to(precision) if tensor.is_floating_point() else tensor
