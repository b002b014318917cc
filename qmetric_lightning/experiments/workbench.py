"""Trains and scores copies of a user's LightningModule, with no effect on the original."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile, zip_longest
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.experiments.feed import BATCH_HOOKS, Feed, fresh, loaders
from qmetric_lightning.experiments.fitting import fit, quietly
from qmetric_lightning.experiments.observed_step import (
    ObservedStep,
    outside_a_fit,
    same,
    watch_step,
)
from qmetric_lightning.experiments.predictions import Chosen, Predictions, task_of, weakest
from qmetric_lightning.experiments.starts import default_modules, redraw
from qmetric_lightning.experiments.unlisted import all_listed
from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.layers.isolation import evaluating, isolated_copy, isolated_rng
from qmetric_lightning.layers.noise.draws import Draws
from qmetric_lightning.layers.pennylane.torch_layer import PennyLaneLayer
from qmetric_lightning.layers.replica import Replica
from qmetric_lightning.recording.batches import batch_size
from qmetric_lightning.task import TargetPointer, Task, find_targets

Split = Literal["train", "val"]

TRAINER_OPTIONS = (
    *("gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches", "precision"),
    *("max_steps", "limit_train_batches"),
)
"""The Trainer's arguments that shape the training."""

_TRAINING, _VALIDATION = "training_step", "validation_step"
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
        replica, self._head = Replica(module, train, val), 0
        with isolated_rng(0), quietly():
            self.train, val = loaders(replica.model.cpu(), replica.train, replica.val)
            self.has_validation = val is not None
            self._feeds: dict[int, Feed] = {}
            self.batches: dict[Split, list[Any]] = {
                "train": _first_rows(self.train, "train"),
                "val": _first_rows(self.train if val is None else val, "val"),
            }
            self._val = self.batches["val"] if self.has_validation else None
            own = replica.layers
            with all_listed(replica.model):
                first = self.batches["train"][0]
                self.unsimulated = replica.simulate(lambda model: self.step(model, first))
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
        self.methods = self._steps_to_score()
        """The method whose predictions are scored."""
        found = zip_longest(*(self.predict_all(self.model, split) for split in self.batches))
        self.tasks = list(filter(None, takewhile(bool, (task_of(*pair) for pair in found))))
        """One for each target that the loss compares with predictions."""
        self.target = 0
        """Which of them is scored."""

    @property
    def task(self) -> Task | None:
        return self.tasks[self.target] if self.tasks else None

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
        val = Feed(self._val, 0) if self._val else None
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

    def step(self, model: LightningModule, batch: Any) -> ObservedStep:
        """The model's training step on one of `batches`, without the update."""
        heads = self._heads(model, batch, _TRAINING)
        return heads[min(self._head, len(heads) - 1)]

    def _heads(self, model: LightningModule, batch: Any, method: str) -> list[ObservedStep]:
        batch = self.received(model, batch)
        # A loss may hold derivatives by the inputs.
        with outside_a_fit(model, self.max_epochs), torch.set_grad_enabled(method == _TRAINING):
            return watch_step(model, batch, self._pointer, method)

    def _steps_to_score(self) -> dict[Split, str]:
        """Validation's, if it compares other things: training may augment, or be at fault."""

        def seen(split: Split, method: str) -> list[ObservedStep]:
            # It may need a running Trainer, or other batches.
            with suppress(Exception), observing(model := isolated_copy(self.model)):
                return self._heads(model, self.batches[split][0], method)
            return []

        own, check = seen("train", _TRAINING), seen("train", _VALIDATION)
        has_one_target = all(same(head.targets, own[0].targets) for head in own[1:])
        is_other = check and check[0].comparison and not any(map(check[0].compares_as, own))
        if is_other and has_one_target:
            with suppress(Exception):
                found = (self.predict_all(self.model, s, _VALIDATION)[0] for s in self.batches)
                if task_of(*found):
                    return {"train": _VALIDATION, "val": _VALIDATION}
        own = seen("val", _TRAINING)
        if all(head.targets is None for head in own):
            if any(head.comparison for head in seen("val", _VALIDATION)):
                return {"train": _TRAINING, "val": _VALIDATION}
            if not own:
                self.batches["val"], self.has_validation = self.batches["train"], False
        return {"train": _TRAINING, "val": _TRAINING}

    def predict_all(
        self, model: LightningModule, split: Split = "val", method: str = ""
    ) -> list[Predictions]:
        """By target, in evaluation mode, on the first 4096 validation or 512 training rows."""
        steps: list[list[ObservedStep]] = []
        with observing(model):
            for batch in self.batches[split]:
                heads = self._heads(model, batch, method or self.methods[split])
                steps.append([head.without_graph(keeps_trace=not steps) for head in heads])
        return Predictions.of(steps, list(map(batch_size, self.batches[split])))

    def predict(
        self, model: LightningModule, split: Split = "val", method: str = ""
    ) -> Predictions:
        """Those for the `target` that is scored."""
        return self.scored(self.predict_all(model, split, method))

    def scored(self, found: Sequence[Predictions]) -> Predictions:
        return found[min(self.target, len(found) - 1)]

    def aim_at_weakest(self, trained: LightningModule) -> None:
        """From now on, score the target that this model has learned least."""
        if len(self.tasks) > 1:
            train, val = (self.predict_all(trained, split) for split in self.batches)
            self.target = weakest(train[: len(self.tasks)], val)[0]
            self._head = train[self.target].head

    def learns_all(self, trained: LightningModule) -> bool:
        """Whether this model has learned each of several targets."""
        return weakest(*(self.predict_all(trained, split) for split in self.batches))[1]

    def table(self, split: Split) -> tuple[Tensor, Tensor]:
        """The inputs, and the targets in the form in which the module's loss gets them."""
        found = self.predict(self.model, split)
        if found.inputs is None or not found.inputs.numel():
            raise NotMeasurableError(
                "The batches hold no table of inputs with a row for each target."
            )
        return found.inputs, found.compared()[1]

    def score(self, model: LightningModule | Predictions, rows: Chosen = slice(None)) -> float:
        """`metric`, of which more is better, on these validation `rows`."""
        found = model if isinstance(model, Predictions) else self.predict(model)
        if self.task is None:
            return -math.inf if math.isnan(found.loss) else -found.loss
        return found.score(self.task, rows)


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
