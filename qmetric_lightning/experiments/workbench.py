"""Trains and scores copies of a user's LightningModule, with no effect on the original."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.experiments.feed import BATCH_HOOKS, Feed, fresh, loaders
from qmetric_lightning.experiments.fitting import fit, quietly
from qmetric_lightning.experiments.predictions import (
    ObservedStep,
    Predictions,
    Rows,
    outside_a_fit,
    watch_step,
)
from qmetric_lightning.experiments.starts import default_modules, redraw
from qmetric_lightning.experiments.unlisted import all_listed
from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.layers.isolation import evaluating, isolated_copy, isolated_rng
from qmetric_lightning.layers.noise.draws import Draws
from qmetric_lightning.layers.pennylane.torch_layer import PennyLaneLayer
from qmetric_lightning.layers.replica import Replica
from qmetric_lightning.recording.batches import batch_size
from qmetric_lightning.task import TargetPointer, Task, find_targets, split_batch

Split = Literal["train", "val"]

TRAINER_OPTIONS = (
    *("gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches", "precision"),
    *("max_steps", "limit_train_batches"),
)
"""The Trainer's arguments that shape the training."""

_SCORED_ROWS = {"train": 512, "val": 4096}


class Workbench:
    """A module and its data. It can be pickled, to run seeds in other processes.

    ``bench.score(bench.fit(bench.start(seed).model, seed))`` is one trial; edit the replica that
    `start` gives to make it a variant. Trials of one seed share starting weights and batches.

    Args:
        module: A LightningModule. Its present weights are the start of seed 0.
        train: A loader, or a DataModule. By default the module's own loaders.
        val: A loader. Without one, scores are of training rows.
        max_epochs: The length of a trial.
        targets: Where a batch holds its targets, as for `QMetric`.
        noisy: Whether the simulated layers keep their shots and noise. By default they are ideal.
        **trainer_options: Those of `TRAINER_OPTIONS` that the user's run has.
    """

    def __init__(
        self,
        module: LightningModule,
        train: Any = None,
        val: Iterable[Any] | None = None,
        *,
        max_epochs: int,
        targets: TargetPointer = None,
        noisy: bool = False,
        **trainer_options: Any,
    ) -> None:
        require_count(max_epochs, "max_epochs", 1)
        if unfit := trainer_options.keys() - TRAINER_OPTIONS:
            raise TypeError(
                f"{min(unfit)} is no argument that a trial takes. Of the Trainer's it takes "
                f"max_epochs, {', '.join(TRAINER_OPTIONS)}."
            )
        self.max_epochs, self._pointer, self.trainer_options = max_epochs, targets, trainer_options
        replica = Replica(module, train, val)
        with isolated_rng(0), quietly():
            self.train, self._val = loaders(replica.model.cpu(), replica.train, replica.val)
            self.has_validation = self._val is not None
            self._feeds: dict[int, Feed] = {}
            self.batches: dict[Split, list[Any]] = {
                "train": _first_rows(self.train, "train"),
                "val": _first_rows(self.train if self._val is None else self._val, "val"),
            }
            own = replica.layers
            with all_listed(replica.model):
                self.unsimulated = replica.simulate(
                    lambda m: self.step(m, self.batches["train"][0])
                )
                """Why a layer runs as it is, and not on the simulator; by name."""
                self.noiseless = replica.restore_noise() if noisy else {}
                """Why a layer runs without its device's noise; by name."""
        self.bare = [name for name in replica.layers if name not in own]
        """The layers that stand for a QNode which is no module."""
        self.wires: dict[str, list[Any]] = {name: [] for name in self.bare} | {
            name: list(layer.module.qnode.device.wires or ())
            for name, layer in own.items()
            if isinstance(layer, PennyLaneLayer)
        }
        """The layers that were written in PennyLane, with their devices' wires, if any."""
        self.accelerated = [name for name, layer in own.items() if hasattr(layer.module, "engine")]
        self.model = replica.model
        """The module with its circuits on the simulator. Copy it with `start`."""
        self.default_modules = default_modules(self.model)
        self.scored_step = self._step_to_score()
        """The method whose predictions are scored."""
        self.task = _task_of(self.predict(self.model, "train"), self.predict(self.model))
        """None if the loss compares no predictions with targets."""

    @property
    def metric(self) -> str:
        """What `score` gives."""
        return self.task.metric if self.task else "negative loss"

    def start(self, seed: int = 0) -> Replica[LightningModule]:
        """An untrained copy: with the user's own weights for seed 0, else with new ones."""
        replica = Replica(self.model)
        if seed:
            with isolated_rng(seed):
                redraw(replica.model, self.default_modules)
            for module in replica.model.modules():
                if isinstance(module, Draws):
                    module.seed = [seed, *module.seed[1:]]
        return replica

    def feed(self, seed: int) -> Feed:
        """The training batches of this seed, from the first epoch on."""
        if seed not in self._feeds:
            self._feeds = dict(list(self._feeds.items())[-3:]) | {seed: Feed(self.train, seed)}
        return self._feeds[seed].rewind()

    def fit(
        self,
        model: LightningModule,
        seed: int = 0,
        train: Iterable[Any] | None = None,
        **options: Any,
    ) -> LightningModule:
        """A trained copy of `model`. `options`, such as ``max_epochs``, are the Trainer's."""
        options = {"max_epochs": self.max_epochs, **isolated_copy(self.trainer_options), **options}
        val = Feed(self.batches["val"], 0) if self.has_validation else None
        with isolated_rng(seed):
            return fit(
                model, self.feed(seed) if train is None else Feed(train, seed), val, **options
            )

    def targets_of(self, batch: Any) -> Tensor | None:
        return find_targets(batch, self._pointer)

    def received(self, model: LightningModule, batch: Any) -> Any:
        """A copy of one of `batches`, as the model's steps get it."""
        batch = fresh(batch)
        with outside_a_fit(model, self.max_epochs):
            for name in BATCH_HOOKS:
                batch = getattr(model, name)(batch, 0)
        return batch

    def step(
        self, model: LightningModule, batch: Any, method: str = "training_step"
    ) -> ObservedStep:
        """The model's step on one of `batches`, without the update."""
        batch = self.received(model, batch)
        return watch_step(model, batch, self.targets_of(batch), self.max_epochs, method)

    def _step_to_score(self) -> str:
        """Validation's, if it compares other things: training may augment, or be at fault."""
        steps = []
        with suppress(Exception):  # it may need a running Trainer, or other batches
            for method in ("training_step", "validation_step"):
                with observing(model := isolated_copy(self.model)), torch.no_grad():
                    steps.append(self.step(model, self.batches["train"][0], method))
            if steps[1].comparison and not steps[1].compares_as(steps[0]):
                found = (self.predict(model, split, method) for split in self.batches)
                return method if _task_of(*found) else "training_step"
        return "training_step"

    def predict(
        self, model: LightningModule, split: Split = "val", method: str = ""
    ) -> Predictions:
        """Outputs in evaluation mode, on the first 4096 validation or 512 training rows."""
        batches = self.batches[split]
        with observing(model), torch.no_grad():
            steps = [self.step(model, batch, method or self.scored_step) for batch in batches]
        losses = [
            (float(step.loss.detach().mean()), batch_size(batch))
            for step, batch in zip(steps, batches, strict=True)
            if isinstance(step.loss, Tensor)
        ]
        total = sum(rows for _, rows in losses)
        loss = sum(value * rows for value, rows in losses) / total if total else math.nan
        return Predictions.of(steps, map(batch_size, batches), loss)

    def table(self, split: Split) -> tuple[Tensor, Tensor]:
        """The inputs, and the targets in the form in which the module's loss gets them."""
        predictions = self.predict(self.model, split)
        parts = [split_batch(batch, self._pointer)[0] for batch in self.batches[split]]
        found = [part for part in parts if part is not None]
        targets, known = predictions.compared()[1], predictions.known
        if (
            known is None
            or sum(map(len, found)) != len(known)
            or len({part.shape[1] for part in found}) > 1
        ):
            raise NotMeasurableError(
                "The batches hold no table of inputs with a row for each target."
            )
        return torch.cat(found)[known], targets

    def score(self, model: LightningModule | Predictions, rows: Rows = slice(None)) -> float:
        """`metric`, of which more is better, on these validation `rows`."""
        found = model if isinstance(model, Predictions) else self.predict(model)
        if self.task is None:
            return -math.inf if math.isnan(found.loss) else -found.loss
        return found.as_read(self.task).score(*found.compared(rows))


def _task_of(train: Predictions, val: Predictions) -> Task | None:
    if train.outputs is None or train.targets is None or val.targets is None:
        return None
    task = Task.of(torch.cat([train.targets, val.targets]), train.outputs)
    try:
        task.read(train.outputs, train.targets)
    except NotMeasurableError:
        return None
    return task


@contextmanager
def observing(model: torch.nn.Module) -> Iterator[None]:
    """A context to run a model just to see what it does: silently, and the same each time."""
    with isolated_rng(0), quietly(), evaluating(model):
        yield


def _first_rows(loader: Iterable[Any], split: Split) -> list[Any]:
    batches, rows = [], 0
    for batch in Feed(loader, 0):
        batches.append(batch)
        if (rows := rows + batch_size(batch)) >= _SCORED_ROWS[split]:
            break
    if not batches:
        raise ValueError(f"The {split} loader gave no batch.")
    return batches
