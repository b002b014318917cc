"""The monitors' arguments, checked when a monitor is made."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from qmetric_lightning.functional.haar_divergence import DEFAULT_BINS
from qmetric_lightning.layers.output_noise import describe_noise, require_noise
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET

Features = Literal["probabilities", "outputs"]
Mode = Literal["max", "min"]

_ERROR_KEY = re.compile(r"(?!.*neg)(.*[\W_])?(loss|r?mse|mae)([\W_].*)?", re.IGNORECASE)
_Key = Annotated[str | None, Field(description="the name of a logged value")]
_Share = Annotated[float, Field(strict=True, gt=0, le=1, description="above 0 and at most 1")]
_Names = Annotated[list[str] | None, BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Settings(BaseModel):
    """All that decides a measured value. `QMetric` describes each field."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")

    layers: _Names = Field(None, description='a list of module names, such as ["qnn"]')
    bpi_per_component: bool = Field(True, description="True or False")
    train_loss: _Key = None
    val_loss: _Key = None
    monitor: _Key = None
    targets: str | int | Callable[[Any], Any] | None = Field(
        None, description="a key or an index of the batch, or a function of it"
    )
    trials: bool = Field(True, description="True or False")
    threshold: float = Field(0.9, strict=True, description="a finite number")
    mode: Mode = Field("max", description='"max" or "min"')
    tail: _Share = 0.1
    features: Features = Field("probabilities", description='"probabilities" or "outputs"')
    variance_threshold: _Share = 0.95
    epsilon: float = Field(0.01, strict=True, gt=0, description="a positive, finite number")
    subsystem: list[int] | None = Field(None, description="a list of qubit indices, such as [0]")
    noise: Any = None
    max_samples: int | None = Field(None, ge=2, description="None, or a whole number from 2")
    every_epoch: bool = Field(False, description="True or False")
    seed: int = Field(0, ge=0, description="a whole number from 0")
    memory_budget: int = Field(DEFAULT_MEMORY_BUDGET, ge=1, description="a number of bytes")

    def __init__(self, **arguments: Any) -> None:
        try:
            super().__init__(**arguments)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            if name not in Settings.model_fields:
                known = ", ".join(Settings.model_fields)
                raise TypeError(f"{name} is no setting. The settings are: {known}") from None
            requirement = Settings.model_fields[name].description
            raise ValueError(f"{name} must be {requirement}; got {arguments[name]!r}") from None
        # An untrained model's loss is already above the threshold, which would make TEI its best.
        if self.mode == "max" and _ERROR_KEY.fullmatch(self.monitor or ""):
            raise ValueError(
                f'mode must be "min", with a threshold to fall to, for {self.monitor!r}; got "max"'
            )
        require_noise(self.noise)

    def plain(self) -> dict[str, Any]:
        """The settings as JSON values."""
        targets = "a function" if callable(self.targets) else self.targets
        return dict(self) | {"noise": describe_noise(self.noise), "targets": targets}

    def identity(self, **other_defaults: Any) -> str:
        """The settings that differ from the defaults, so that adding a setting changes no key."""
        defaults = DEFAULTS.plain()
        changed = {
            name: value
            for name, value in self.plain().items()
            # A run may resume on a machine with more memory, and its history still holds.
            if value not in (defaults[name], other_defaults.get(name, defaults[name]))
            and name not in ("memory_budget", "targets", "trials", "every_epoch")
        }
        return repr(changed) if changed else ""


DEFAULTS = Settings()


@dataclass(frozen=True)
class Sampling:
    """How many random states to spend on a circuit."""

    draws: int | None = None
    """For QCE. None is as many as are quick, and likewise for the next two."""
    pairs: int | None = None
    trajectories: int | None = None
    bins: int = DEFAULT_BINS
    noisy_rows: int = 32
    """The rows from which QCF picks its own."""
    pair_work: int = 2**28
    """What the default number of pairs may cost."""
    on_pairs: Callable[[int], None] | None = None
    """Told of each chunk of pairs that is done."""
