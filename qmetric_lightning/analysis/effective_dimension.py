"""The effective dimension of Abbas et al. (2021), for any torch classifier."""

import math
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import get_args

import numpy as np
import torch
from torch import Tensor, nn

from qmetric_lightning.analysis.classifier_fisher import ClassifierFisher, OutputKind, tell_outputs
from qmetric_lightning.analysis.linearized import linearized_copy
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.functional import fisher
from qmetric_lightning.functional.arguments import Values, as_real, require_choice, require_count
from qmetric_lightning.layers.isolation import isolated_rng
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET, require_memory
from qmetric_lightning.progress_bar import progress_bar

_TRIAL_DRAWS = 10
_RESAMPLES = 200


@dataclass(frozen=True)
class EffectiveDimension:
    """The result of `effective_dimension`. ``float(result)`` is its value."""

    dataset_size: int
    outputs: OutputKind
    """What the model's outputs were taken for."""
    spectra: Tensor = field(repr=False)
    """(draws, parameters): the Fisher matrix's eigenvalues at each draw, largest first."""

    @property
    def value(self) -> float:
        """How many parameters the model makes use of, at this size of data set."""
        return float(fisher.effective_dimension(self.spectra, self.dataset_size))

    @property
    def parameters(self) -> int:
        """The number of trainable parameters."""
        return self.spectra.shape[1]

    @property
    def normalized(self) -> float:
        """The value per parameter, which compares models of different sizes."""
        return self.value / self.parameters

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% bootstrap interval over the draws of weights; NaN with one draw."""
        draws = len(self.spectra)
        if draws == 1:
            return math.nan, math.nan
        generator = np.random.default_rng(0)
        resampled = [
            replace(self, spectra=self.spectra[generator.integers(draws, size=draws)]).value
            for _ in range(_RESAMPLES)
        ]
        margin = 1.96 * float(np.nanstd(resampled))
        return max(0.0, self.value - margin), self.value + margin

    def at(self, dataset_size: int) -> "EffectiveDimension":
        """The same measurement for another size of data set, at no further cost."""
        require_count(dataset_size, "dataset_size", fisher.SMALLEST_DATASET)
        return replace(self, dataset_size=dataset_size)

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.value:.2f} [{low:.2f}, {high:.2f}] of {self.parameters} parameters"


@torch.inference_mode(False)
@torch.enable_grad()
def effective_dimension(
    model: nn.Module,
    inputs: Values,
    dataset_size: int,
    *,
    outputs: OutputKind | None = None,
    draws: int = 100,
    weights: Values | None = None,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    progress: bool = True,
) -> EffectiveDimension:
    """A classifier's capacity, from its Fisher information at random weights.

    Qiskit connectors run as ideal circuits on the simulator, never on their primitives. The model
    is left as it was.

    Args:
        model: Maps a batch of inputs to (rows, classes), or to one column for two classes.
        inputs: (rows, ...), a sample of what the model will see. A hundred rows is usual.
        dataset_size: The n of the definition, at least 19. It need not be the number of rows.
        outputs: What the model returns: "logits" (log-probabilities too), "probabilities", or
            one "expectation" value in [-1, 1]. By default told from the values, where it can be.
        draws: The number of random weight vectors, each uniform in [-1, 1].
        weights: (draws, parameters) in place of those, in the order of ``model.parameters()``,
            trainable ones only. The trained weights alone give the local effective dimension.
        seed: Seeds a private generator.
        memory_budget: In bytes.
        progress: Whether a terminal shows a progress bar.
    """
    require_count(dataset_size, "dataset_size", fisher.SMALLEST_DATASET)
    require_count(draws, "draws", 1)
    require_choice(outputs, "outputs", (None, *get_args(OutputKind)))
    replica = linearized_copy(model, memory_budget)
    classifier = ClassifierFisher(replica.model, inputs)
    size = classifier.size
    if weights is None:
        require_memory(32 * draws * size, memory_budget, f"{draws} draws of {size} weights")
        weights = np.random.default_rng(seed).uniform(-1, 1, (draws, size))
    points = torch.atleast_2d(as_real(weights, "weights"))
    if points.shape[1:] != (size,) or not len(points):
        raise ValueError(f"weights must have shape (draws, {size}); got {tuple(points.shape)}.")

    with isolated_rng(), progress_bar("Fisher", len(points), progress) as advance:
        spectra = torch.zeros(points.shape, dtype=torch.float64)
        with replica.kept_apart():
            trial = classifier.trial_outputs(islice(points, _TRIAL_DRAWS))
        outputs = outputs or tell_outputs(trial)
        classes = max(2, trial.shape[1])
        for spectrum, point in zip(spectra, points, strict=True):
            classifier.load(point)
            spectrum.copy_(classifier.fisher_eigenvalues(outputs, classes, memory_budget))
            advance(1)
    if not spectra.any():
        raise NotMeasurableError("The model's outputs do not depend on its trainable parameters.")
    return EffectiveDimension(dataset_size, outputs, spectra)
