"""The monitors' arguments, checked when a monitor is made."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Literal

from qmetric_lightning.functional.arguments import require_count, require_share
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET
from qmetric_lightning.quantities.noise.fidelity import describe_noise, require_noise

Features = Literal["probabilities", "outputs"]
Mode = Literal["max", "min"]

_ERROR_KEY = re.compile(r"(?!.*neg)(.*[\W_])?(loss|r?mse|mae)([\W_].*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    """All that decides a measured value. `QMetric` describes each field."""

    layers: Sequence[str] | None = None
    bpi_per_component: bool = True
    train_loss: str | None = None
    val_loss: str | None = None
    monitor: str | None = None
    threshold: float = 0.9
    mode: Mode = "max"
    tail: float = 0.1
    features: Features = "probabilities"
    variance_threshold: float = 0.95
    epsilon: float = 0.01
    subsystem: Sequence[int] | None = None
    noise: Any = None
    max_samples: int = 128
    seed: int = 0
    memory_budget: int = DEFAULT_MEMORY_BUDGET

    def __post_init__(self) -> None:
        if isinstance(self.layers, str):
            object.__setattr__(self, "layers", [self.layers])
        self._require_list("layers", str, 'module names, such as ["qnn"]')
        self._require_list("subsystem", int, "qubit indices, such as [0]")
        for name in ("train_loss", "val_loss", "monitor"):
            if not isinstance(getattr(self, name), str | None):
                self._refuse(name, "the name of a logged value")
        for name in ("threshold", "tail", "variance_threshold", "epsilon"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not math.isfinite(value):
                self._refuse(name, "a finite number")
            object.__setattr__(self, name, float(value))
        if self.mode not in ("max", "min"):
            self._refuse("mode", '"max" or "min"')
        # An untrained model's loss is already above the threshold, which would make TEI its best.
        if self.mode == "max" and _ERROR_KEY.fullmatch(self.monitor or ""):
            self._refuse("mode", f'"min", with a threshold to fall to, for {self.monitor!r}')
        if self.features not in ("probabilities", "outputs"):
            self._refuse("features", '"probabilities" or "outputs"')
        if self.epsilon <= 0:
            self._refuse("epsilon", "positive")
        require_share(self.tail, "tail")
        require_share(self.variance_threshold, "variance_threshold")
        for name, least in (("max_samples", 2), ("seed", 0), ("memory_budget", 1)):
            require_count(getattr(self, name), name, least)
            object.__setattr__(self, name, int(getattr(self, name)))
        require_noise(self.noise)

    def plain(self) -> dict[str, Any]:
        """The settings as JSON values."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {"noise": describe_noise(self.noise)}

    def identity(self) -> str:
        """The settings that differ from the defaults, so that adding a setting changes no key."""
        defaults = Settings().plain()
        changed = {name: value for name, value in self.plain().items() if value != defaults[name]}
        # A run may resume on a machine with more memory, and its history still holds.
        changed.pop("memory_budget", None)
        return repr(changed) if changed else ""

    def _require_list(self, name: str, kind: type, what: str) -> None:
        values = getattr(self, name)
        if values is None:
            return
        if not isinstance(values, Sequence) or not all(isinstance(v, kind) for v in values):
            self._refuse(name, f"a list of {what}")
        object.__setattr__(self, name, list(values))

    def _refuse(self, name: str, requirement: str) -> None:
        raise ValueError(f"{name} must be {requirement}; got {getattr(self, name)!r}")
