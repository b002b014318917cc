"""The part of a report that describes the run rather than measuring it."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from qmetric_lightning.callbacks.checkpoint import State
from qmetric_lightning.callbacks.ledger import Ledger
from qmetric_lightning.callbacks.settings import Settings
from qmetric_lightning.layers.layer import QuantumLayer
from qmetric_lightning.report.record import LayerRecord, Run
from qmetric_lightning.report.report import Report
from qmetric_lightning.report.storage import library_versions

# A longer list is data, not a setting.
_LONGEST_LIST = 64


def open_ledger(
    trainer: Trainer, layers: Sequence[QuantumLayer], settings: Settings, state: State | None
) -> Ledger:
    """A ledger that goes on from `state`, or a new one."""
    module = trainer.lightning_module
    report = Report.model_validate_json(state.report) if state else Report()
    run = report.run = report.run or Run(model=type(module).__name__)
    run.status = "running"
    run.trainable_parameters = count_trainable(module)
    seed = os.environ.get("PL_GLOBAL_SEED", "")
    run.seed = int(seed) if seed.isdecimal() else None
    run.hyperparameters, run.data_hyperparameters = hyperparameters(trainer)
    report.layers = {layer.name: report.layers.get(layer.name, LayerRecord()) for layer in layers}
    report.settings, report.versions = settings.plain(), library_versions()
    return Ledger(report, state.epoch if state else 0)


def count_trainable(module: nn.Module) -> int:
    ready = (p for p in module.parameters() if not nn.parameter.is_lazy(p))
    return sum(parameter.numel() for parameter in ready if parameter.requires_grad)


def hyperparameters(trainer: Trainer) -> tuple[dict[str, Any], dict[str, Any]]:
    """The plain values among the module's and the DataModule's `hparams`."""
    datamodule = trainer.datamodule  # type: ignore[attr-defined]
    return _plain_items(trainer.lightning_module.hparams), _plain_items(
        getattr(datamodule, "hparams", {})
    )


def _plain_items(values: Any) -> dict[str, Any]:
    items = {}
    for key in values if isinstance(values, Mapping) else ():
        if isinstance(key, str) and not key.startswith("_"):
            # A circuit or a tensor is no plain value, and a lazy config may raise anything.
            with suppress(Exception):
                items[key] = _plain(values[key])
    return items


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        # A file name that is not UTF-8 could not be written as JSON.
        return str(value).encode(errors="replace").decode()
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return _plain_items(value)
    if isinstance(value, Sequence) and len(value) <= _LONGEST_LIST:
        return [_plain(item) for item in value]
    raise TypeError(type(value).__name__)
