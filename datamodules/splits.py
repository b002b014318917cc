"""What the bundled DataModules share: a seeded split, its loaders and its saved state."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from qmetric_lightning.functional.arguments import require_count

_EVALUATION_BATCH_SIZE = 512
_STATE_FORMAT = 1


class SplitDataModule(LightningDataModule):
    """Rows in memory, split by a seed and projected by what was fitted on the training split."""

    split_options: tuple[str, ...] = ("n_components", "input_range", "val_fraction", "seed")
    """The options that decide the split and the projection, which a resumed run must keep."""

    def __init__(
        self,
        input_range: Sequence[float] | None,
        val_fraction: float,
        batch_size: int,
        seed: int | None,
    ) -> None:
        super().__init__()
        self.input_range = None if input_range is None else [float(end) for end in input_range]
        self.val_fraction, self.batch_size = val_fraction, batch_size
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        if (ends := self.input_range) is not None and not (
            len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf
        ):
            raise ValueError(f"input_range must be [low, high] with low < high, not {ends}.")
        if not 0 < val_fraction < 1:
            raise ValueError(f"val_fraction must lie between 0 and 1, not {val_fraction}.")
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be from 0 to 2**32 - 1, not {self.seed}.")
        require_count(batch_size, "batch_size", 1)

    def _split(self, targets: np.ndarray, held: int, stratify: bool) -> list[np.ndarray]:
        """The indices of the training rows, and of `held` validation rows."""
        from sklearn.model_selection import train_test_split

        rows, classes = np.arange(len(targets)), targets if stratify else None
        return train_test_split(rows, test_size=held, stratify=classes, random_state=self.seed)

    def _split_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.split_options}

    def _state(self, **fitted: Any) -> dict[str, Any]:
        return {"format": _STATE_FORMAT, "options": self._split_values(), **fitted}

    def _require_same_split(self, state: dict[str, Any]) -> None:
        if state["format"] > _STATE_FORMAT:
            raise ValueError("A newer qmetric-lightning wrote this checkpoint. Upgrade to load it.")
        for name, value in self._split_values().items():
            if (saved := state["options"][name]) != value:
                raise ValueError(
                    f"The checkpoint's PCA was fitted with {name}={saved}, but the data now has "
                    f"{name}={value}. Use the checkpoint's value, or start a new run."
                )

    def _training_loader(self, inputs: Tensor, targets: Tensor) -> DataLoader:
        rows = _BatchedRows(inputs, targets)
        ranks, rank = (
            (self.trainer.world_size, self.trainer.global_rank) if self.trainer else (1, 0)
        )
        # Its order depends only on the seed and the epoch, so both models see the same batches,
        # and so does a resumed run.
        sampler = DistributedSampler[int](rows, ranks, rank, seed=self.seed)
        return DataLoader(rows, self.batch_size, sampler=sampler, collate_fn=tuple)

    def _evaluation_loader(self, inputs: Tensor, targets: Tensor) -> DataLoader:
        return DataLoader(_BatchedRows(inputs, targets), _EVALUATION_BATCH_SIZE, collate_fn=tuple)


class _BatchedRows(TensorDataset):
    """Gives a DataLoader a whole batch by one indexing, where it would stack row after row."""

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, ...]:
        return self[torch.tensor(indices)]


def without_home(path: Path | None) -> str | None:
    """Hyperparameters reach checkpoints and TensorBoard, which people share."""
    if path is None:
        return None
    path = path.absolute()
    return str("~" / path.relative_to(Path.home()) if path.is_relative_to(Path.home()) else path)
