"""What one seed of an ablation found. A study stores it as JSON."""

from typing import Literal

from pydantic import BaseModel

ORIGINAL = "original"


class ModelScore(BaseModel):
    """One trained model."""

    rows: list[float]
    """Each validation row's part in the score, which is their mean."""
    parameters: int | None = None
    """The trainable ones."""
    rate_factors: list[float] = []
    """The multiple of the user's learning rate that was chosen for each half of the rows."""


class SeedScores(BaseModel):
    """The original, its variants and the baselines, on the same rows."""

    format_version: Literal[1] = 1
    seed: int
    metric: str
    constant: float
    """The score of the best constant prediction."""
    epochs: int
    rate_factors: list[float]
    training_rows: int = 0
    """Those that the baselines learned from."""
    split: int
    """A checksum of the validation rows."""
    models: dict[str, ModelScore]
    unchanged: dict[str, str] = {}
    """Why a variant is the original itself."""
    skipped: dict[str, str] = {}
    """Why a variant could not be trained."""
    notes: list[str] = []
