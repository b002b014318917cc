"""The DataModule of the case study."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from . import sources
from .projection import Projection
from .sources import Digits
from .splits import SplitDataModule, without_home

PAPER_COUNTS = {0: 229, 1: 271}
"""How many of each are among the first 500 zeros and ones of MNIST, which the paper uses."""

_DEFAULT_COUNT = 250


class MNISTDataModule(SplitDataModule):
    """MNIST digits, reduced by PCA and scaled. Both are fitted on the training split only.

    Args:
        digits: The digits to tell apart. A digit's class is its position in this list.
        counts: How many images to take, for training and validation together: one number for
            every digit, or one for each. By default the paper's 229 zeros and 271 ones, or 250
            of each for other digits.
        n_components: The number of principal components, which is the model's width.
        input_range: The range to scale each component to, or None (null) for unscaled scores.
        val_fraction: The share of the images that is kept for validation.
        batch_size: The size of a training batch.
        seed: Decides the split and the order of the batches. By default the seed given to
            `seed_everything`, or 0.
        data_dir: A folder of MNIST's IDX files, which also give a test set. By default the
            bundled sample is used, which has 500 images of each digit.
        download: Whether to fetch the files that `data_dir` lacks.
        mirror: The address to fetch them from.
    """

    split_options = ("digits", "counts", *SplitDataModule.split_options)

    def __init__(
        self,
        digits: Sequence[int] = (0, 1),
        counts: int | Sequence[int] | None = None,
        n_components: int = 3,
        input_range: tuple[float, float] | None = (0.0, 0.5),
        val_fraction: float = 0.2,
        batch_size: int = 32,
        seed: int | None = None,
        data_dir: str | Path | None = None,
        download: bool = False,
        mirror: str = sources.MIRROR,
    ) -> None:
        super().__init__(input_range, val_fraction, batch_size, seed)
        self.digits = list(digits)
        self.counts = _counts_per_digit(self.digits, counts)
        self.n_components = n_components
        self.data_dir = None if data_dir is None else Path(data_dir).expanduser()
        self.download, self.mirror = download, mirror
        self._check_options()
        # Resolved and plain, so that a checkpoint gives the same split and loads safely.
        folder = without_home(self.data_dir)
        self.save_hyperparameters(
            {**self._split_values(), "batch_size": batch_size, "data_dir": folder}
        )
        self.projection: Projection | None = None

    @property
    def has_test_set(self) -> bool:
        """Whether `test_dataloader` has files to read."""
        return self.data_dir is not None and sources.has_test_set(self.data_dir)

    def checksum(self) -> str:
        """Tells one set of chosen images from another, wherever their files lie."""
        return hashlib.sha256(self._chosen_images().images.tobytes()).hexdigest()[:16]

    def prepare_data(self) -> None:
        if self.download and self.data_dir is not None:
            sources.download_missing(self.data_dir, self.mirror)

    def setup(self, stage: str | None = None) -> None:
        images, classes = self._chosen_images()
        train, val = self._split(classes, self._validation_size(), stratify=True)
        self.train_images = Digits(images[train], classes[train])
        self.val_images = Digits(images[val], classes[val])
        if self.projection is None:
            pixels = images[train] / 255
            self.projection = Projection.fit(pixels, self.n_components, self.input_range)

    def train_dataloader(self) -> DataLoader:
        return self._training_loader(*self._rows(self.train_images))

    def val_dataloader(self) -> DataLoader:
        return self._evaluation_loader(*self._rows(self.val_images))

    def test_dataloader(self) -> DataLoader:
        if self.data_dir is None:
            raise ValueError(
                "The bundled sample has no test set. Set data_dir to a folder of MNIST's IDX "
                "files, with download set to true if you do not have them."
            )
        images, labels = sources.read_folder(self.data_dir, "t10k")
        chosen, classes = np.nonzero(labels[:, None] == self.digits)
        return self._evaluation_loader(*self._rows(Digits(images[chosen], classes)))

    def state_dict(self) -> dict[str, Any]:
        return {} if self.projection is None else self._state(projection=self.projection._asdict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._require_same_split(state_dict)
        self.projection = Projection(**state_dict["projection"])

    def _validation_size(self) -> int:
        return round(self.val_fraction * sum(self.counts))

    def _chosen_images(self) -> Digits:
        if self.data_dir is None:
            images, labels = sources.read_sample()
            source, remedy = "the bundled sample", ", or set data_dir to the full MNIST"
        else:
            images, labels = sources.read_folder(self.data_dir, "train")
            source, remedy = str(self.data_dir), ""
        chosen = []
        for digit, count in zip(self.digits, self.counts, strict=True):
            available = np.flatnonzero(labels == digit)
            if len(available) < count:
                raise ValueError(
                    f"counts asks for {count} images of the digit {digit}, but {source} has "
                    f"{len(available)}. Ask for fewer{remedy}."
                )
            chosen.append(available[:count])
        classes = np.repeat(np.arange(len(self.digits)), self.counts)
        return Digits(images[np.concatenate(chosen)], classes)

    def _rows(self, split: Digits) -> tuple[Tensor, Tensor]:
        # Projected here and not in `setup`, which runs before a checkpoint is restored.
        assert self.projection is not None, "call setup() first"
        return self.projection(split.images), torch.tensor(split.labels)

    def _check_options(self) -> None:
        validation = self._validation_size()
        training = sum(self.counts) - validation
        if min(training, validation) < len(self.digits):
            raise ValueError(
                f"{training} training and {validation} validation images cannot both hold every "
                "digit. Raise counts, or change val_fraction."
            )
        most = min(training - 1, sources.PIXELS)
        if not 1 <= self.n_components <= most:
            raise ValueError(
                f"n_components must be from 1 to {most} with {training} training images, not "
                f"{self.n_components}."
            )
        if self.download and self.data_dir is None:
            raise ValueError("download needs a folder to save to. Set data_dir too.")


def _counts_per_digit(digits: list[int], counts: int | Sequence[int] | None) -> list[int]:
    if len(digits) < 2 or len(set(digits) & set(range(10))) != len(digits):
        raise ValueError(f"digits must be two or more different digits from 0 to 9, not {digits}.")
    if counts is None:
        is_paper = set(digits) == set(PAPER_COUNTS)
        return [PAPER_COUNTS[digit] if is_paper else _DEFAULT_COUNT for digit in digits]
    per_digit = [counts] * len(digits) if isinstance(counts, int) else list(counts)
    if len(per_digit) != len(digits) or min(per_digit) < 2:
        raise ValueError(
            f"counts must be one number, or one for each of the {len(digits)} digits, and at "
            f"least 2, not {counts}."
        )
    return per_digit
