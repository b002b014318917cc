"""The four monitors. Each logs its metrics and has a `.report`. See `QMetric` for the arguments."""

from collections.abc import Sequence
from typing import Any

from qmetric_lightning.callbacks.dynamics import DynamicsProbe
from qmetric_lightning.callbacks.gradients import GradientProbe
from qmetric_lightning.callbacks.layer_probe import CircuitProbe, FeatureProbe
from qmetric_lightning.callbacks.monitor import Monitor
from qmetric_lightning.callbacks.settings import Features, Mode, Settings
from qmetric_lightning.callbacks.wiring import WiringProbe


class GradientMonitor(Monitor):
    """QGN and BPI of the gradient that each optimizer step consumes, quantum parameters only."""

    probes = (GradientProbe, WiringProbe)

    def __init__(
        self,
        *,
        layers: Sequence[str] | None = None,
        bpi_per_component: bool = Settings.bpi_per_component,
    ) -> None:
        super().__init__(Settings(layers=layers, bpi_per_component=bpi_per_component))


class TrainingDynamicsMonitor(Monitor):
    """TSI and TEI when training ends, for quantum and classical models alike."""

    probes = (DynamicsProbe,)

    def __init__(
        self,
        *,
        train_loss: str | None = None,
        val_loss: str | None = None,
        monitor: str | None = None,
        threshold: float = Settings.threshold,
        mode: Mode = Settings.mode,
        tail: float = Settings.tail,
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


class FeatureSpaceMonitor(Monitor):
    """FMCR, EDQFS, QLAD and QOS, each epoch, on the inputs that reach each quantum layer."""

    probes = (FeatureProbe,)

    def __init__(
        self,
        *,
        layers: Sequence[str] | None = None,
        features: Features = Settings.features,
        variance_threshold: float = Settings.variance_threshold,
        epsilon: float = Settings.epsilon,
        max_samples: int = Settings.max_samples,
        seed: int = Settings.seed,
        memory_budget: int = Settings.memory_budget,
    ) -> None:
        settings = Settings(
            layers=layers,
            features=features,
            variance_threshold=variance_threshold,
            epsilon=epsilon,
            max_samples=max_samples,
            seed=seed,
            memory_budget=memory_budget,
        )
        super().__init__(settings)


class CircuitMonitor(Monitor):
    """EEE and QMI each epoch, QCF at the start and the end, and the circuit's constants once."""

    probes = (CircuitProbe,)

    def __init__(
        self,
        *,
        layers: Sequence[str] | None = None,
        subsystem: Sequence[int] | None = None,
        noise: Any = None,
        max_samples: int = Settings.max_samples,
        seed: int = Settings.seed,
        memory_budget: int = Settings.memory_budget,
    ) -> None:
        settings = Settings(
            layers=layers,
            subsystem=subsystem,
            noise=noise,
            max_samples=max_samples,
            seed=seed,
            memory_budget=memory_budget,
        )
        super().__init__(settings)
