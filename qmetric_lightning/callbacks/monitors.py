"""The four monitors. Each logs its metrics and has a `.report`. See `QMetric` for the arguments."""

from collections.abc import Sequence
from typing import Any

from qmetric_lightning.callbacks.recording_callback import RecordingCallback
from qmetric_lightning.quantities.settings import DEFAULTS, Features, Mode, Settings


class GradientMonitor(RecordingCallback):
    """QGN and BPI of the gradient that each optimizer step consumes, quantum parameters only."""

    groups = ("Gradients",)

    def __init__(
        self,
        *,
        layers: Sequence[str] | None = None,
        bpi_per_component: bool = DEFAULTS.bpi_per_component,
    ) -> None:
        super().__init__(Settings(layers=layers, bpi_per_component=bpi_per_component))


class TrainingDynamicsMonitor(RecordingCallback):
    """TSI and TEI when training ends, for quantum and classical models alike."""

    groups = ("Curves",)

    def __init__(
        self,
        *,
        train_loss: str | None = None,
        val_loss: str | None = None,
        monitor: str | None = None,
        threshold: float = DEFAULTS.threshold,
        mode: Mode = DEFAULTS.mode,
        tail: float = DEFAULTS.tail,
    ) -> None:
        settings = Settings(
            train_loss=train_loss,
            val_loss=val_loss,
            monitor=monitor,
            threshold=threshold,
            mode=mode,
            tail=tail,
        )
        super().__init__(settings)


class FeatureSpaceMonitor(RecordingCallback):
    """FMCR, EDQFS, QLAD and QOS, as curves, on the inputs that reach each quantum layer."""

    groups = ("Feature space",)

    def __init__(
        self,
        *,
        layers: Sequence[str] | None = None,
        features: Features = DEFAULTS.features,
        variance_threshold: float = DEFAULTS.variance_threshold,
        epsilon: float = DEFAULTS.epsilon,
        max_samples: int | None = DEFAULTS.max_samples,
        every_epoch: bool = DEFAULTS.every_epoch,
        seed: int = DEFAULTS.seed,
        memory_budget: int = DEFAULTS.memory_budget,
    ) -> None:
        settings = Settings(
            layers=layers,
            features=features,
            variance_threshold=variance_threshold,
            epsilon=epsilon,
            max_samples=max_samples,
            every_epoch=every_epoch,
            seed=seed,
            memory_budget=memory_budget,
        )
        super().__init__(settings)


class CircuitMonitor(RecordingCallback):
    """EEE and QMI as curves, QCF at the start and the end, and the circuit's constants once."""

    groups = ("Circuit",)

    def __init__(
        self,
        *,
        layers: Sequence[str] | None = None,
        subsystem: Sequence[int] | None = None,
        noise: Any = None,
        max_samples: int | None = DEFAULTS.max_samples,
        every_epoch: bool = DEFAULTS.every_epoch,
        seed: int = DEFAULTS.seed,
        memory_budget: int = DEFAULTS.memory_budget,
    ) -> None:
        settings = Settings(
            layers=layers,
            subsystem=subsystem,
            noise=noise,
            max_samples=max_samples,
            every_epoch=every_epoch,
            seed=seed,
            memory_budget=memory_budget,
        )
        super().__init__(settings)
