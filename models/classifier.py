"""The training code that both models share."""

import math
from abc import ABC, abstractmethod

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from torchmetrics import R2Score

from qmetric_lightning.functional.arguments import require_count

LabelledBatch = tuple[Tensor, Tensor]


class Classifier(LightningModule, ABC):
    """Trains with Adam on cross-entropy, and logs `train_loss`, `val_loss` and `val_acc`.

    A regression trains on the mean squared error, and logs `val_r2` in place of `val_acc`.

    Args:
        n_features: The width of the input.
        n_classes: Two classes share one output and a sigmoid; more get one output each. None
            makes it a regression, with one output.
        learning_rate: Adam's learning rate.
    """

    default_accelerator = "auto"
    """Where `qmetric train` trains it unless told: "auto" takes a GPU if there is one."""

    def __init__(self, n_features: int, n_classes: int | None, learning_rate: float) -> None:
        super().__init__()
        require_count(n_features, "n_features", 1)
        if n_classes is not None:
            require_count(n_classes, "n_classes", 2)
        if not 0 < learning_rate < math.inf:
            raise ValueError(f"learning_rate must be a positive number, not {learning_rate}.")
        self.learning_rate = learning_rate
        self.is_binary = n_classes == 2
        self.is_regression = n_classes is None
        self.n_logits = 1 if self.is_binary or n_classes is None else n_classes
        if self.is_regression:
            self._r2 = R2Score()  # a mean over batches would not be the whole set's R²

    @abstractmethod
    def logits(self, inputs: Tensor) -> Tensor:
        """Inputs (B, n_features) as scores (B, n_logits)."""

    def forward(self, inputs: Tensor) -> Tensor:
        """The probability of class 1, (B, 1); of each of more classes; or a regression's value."""
        logits = self.logits(inputs)
        if self.is_regression:
            return logits
        return logits.sigmoid() if self.is_binary else logits.softmax(-1)

    def training_step(self, batch: LabelledBatch, batch_idx: int) -> Tensor:
        inputs, classes = batch
        loss = self._loss(self.logits(inputs), classes)
        self._log_mean("train_loss", loss, len(classes))
        return loss

    def validation_step(self, batch: LabelledBatch, batch_idx: int) -> None:
        self._evaluate("val", *batch)

    def test_step(self, batch: LabelledBatch, batch_idx: int) -> None:
        self._evaluate("test", *batch)

    def predict_step(self, batch: LabelledBatch | Tensor, batch_idx: int) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate)

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.n_logits > 1:
            return cross_entropy(logits, targets.flatten().long())
        loss = mse_loss if self.is_regression else binary_cross_entropy_with_logits
        return loss(logits.flatten(), targets.flatten().to(logits.dtype))

    def _evaluate(self, stage: str, inputs: Tensor, targets: Tensor) -> None:
        logits, targets = self.logits(inputs), targets.flatten()
        self._log_mean(f"{stage}_loss", self._loss(logits, targets), len(targets))
        if self.is_regression:
            self._r2.update(logits.flatten(), targets)
            self.log(f"{stage}_r2", self._r2, prog_bar=True, batch_size=len(targets))
        else:
            predicted = logits.squeeze(-1) > 0 if self.is_binary else logits.argmax(-1)
            self._log_mean(f"{stage}_acc", (predicted == targets).float().mean(), len(targets))

    def _log_mean(self, key: str, value: Tensor, rows: int) -> None:
        self.log(
            key, value, prog_bar=True, on_step=False, on_epoch=True, batch_size=rows, sync_dist=True
        )
