"""The training code that both models share."""

import math
from abc import ABC, abstractmethod

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

Batch = tuple[Tensor, Tensor]


class Classifier(LightningModule, ABC):
    """Trains with Adam on cross-entropy, and logs `train_loss`, `val_loss` and `val_acc`.

    Args:
        n_features: The width of the input.
        n_classes: Two classes share one output and a sigmoid; more get one output each.
        learning_rate: Adam's learning rate.
    """

    default_accelerator = "auto"
    """Where `qmetric train` trains it unless told: "auto" takes a GPU if there is one."""

    def __init__(self, n_features: int, n_classes: int, learning_rate: float) -> None:
        super().__init__()
        self.require_at_least(1, n_features=n_features)
        self.require_at_least(2, n_classes=n_classes)
        if not 0 < learning_rate < math.inf:
            raise ValueError(f"learning_rate must be a positive number, not {learning_rate}.")
        self.learning_rate = learning_rate
        self.is_binary = n_classes == 2
        self.n_logits = 1 if self.is_binary else n_classes

    @abstractmethod
    def logits(self, inputs: Tensor) -> Tensor:
        """Inputs (B, n_features) as scores (B, n_logits)."""

    def forward(self, inputs: Tensor) -> Tensor:
        """The probability of class 1, (B, 1); or of each class if there are more than two."""
        logits = self.logits(inputs)
        return logits.sigmoid() if self.is_binary else logits.softmax(-1)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        inputs, classes = batch
        loss = self._loss(self.logits(inputs), classes)
        self._log_mean("train_loss", loss, len(classes))
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("val", *batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("test", *batch)

    def predict_step(self, batch: Batch | Tensor, batch_idx: int) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate)

    @staticmethod
    def require_at_least(least: int, **options: int) -> None:
        """Refuse any of the named options that is below `least`."""
        for name, value in options.items():
            if value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}.")

    def _loss(self, logits: Tensor, classes: Tensor) -> Tensor:
        if self.is_binary:
            return binary_cross_entropy_with_logits(logits.squeeze(-1), classes.to(logits.dtype))
        return cross_entropy(logits, classes)

    def _evaluate(self, stage: str, inputs: Tensor, classes: Tensor) -> None:
        logits = self.logits(inputs)
        predicted = logits.squeeze(-1) > 0 if self.is_binary else logits.argmax(-1)
        self._log_mean(f"{stage}_loss", self._loss(logits, classes), len(classes))
        self._log_mean(f"{stage}_acc", (predicted == classes).float().mean(), len(classes))

    def _log_mean(self, key: str, value: Tensor, rows: int) -> None:
        self.log(
            key, value, prog_bar=True, on_step=False, on_epoch=True, batch_size=rows, sync_dist=True
        )
