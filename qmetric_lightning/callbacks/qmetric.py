"""All four monitors in one callback, with the diagnosis and the report."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from qmetric_lightning.callbacks.dynamics import DynamicsProbe
from qmetric_lightning.callbacks.gradients import GradientProbe
from qmetric_lightning.callbacks.layer_probe import FeatureAndCircuitProbe
from qmetric_lightning.callbacks.ledger import log
from qmetric_lightning.callbacks.monitor import Monitor
from qmetric_lightning.callbacks.session import Session
from qmetric_lightning.callbacks.settings import Features, Mode, Settings
from qmetric_lightning.callbacks.views import Views
from qmetric_lightning.callbacks.wiring import WiringProbe
from qmetric_lightning.report.findings.diagnosis import plateau_confirmed


class QMetric(Monitor):
    """Measures every single-run metric, says what is wrong, and writes `qmetric.json`.

    It needs no change to the model, and changes nothing in the run. The result is `.report`.

    Args:
        layers: The quantum layers' names, as in `named_modules()`. By default every Qiskit
            `TorchConnector`, PennyLane `TorchLayer` and module with `quantum_circuit()`.
        train_loss: The logged key of the training loss. By default a usual one such as
            "train_loss", or else the loss that `training_step` returns.
        val_loss: The logged key of the validation loss. By default a usual one.
        monitor: The logged key of the score that TEI watches. By default validation accuracy.
        threshold: The value that the score must reach.
        mode: "max" if the score must rise to the threshold, "min" if it must fall to it.
        tail: The share of the validated epochs, from the end, that TSI uses.
        bpi_per_component: False makes BPI the squared norm, not the mean squared component.
        features: What FMCR, EDQFS and QLAD describe: the "probabilities" of all measurement
            outcomes, or the layer's own "outputs".
        variance_threshold: The share of the features' variance that FMCR's components must reach.
        epsilon: The standard deviation of QOS's perturbations.
        subsystem: The qubits on one side of the cut for EEE and QMI. By default the first half.
        noise: An Aer `NoiseModel` or a Qiskit backend for QCF. By default depolarizing noise.
        max_samples: The most inputs of a layer to measure on in an epoch.
        seed: Of all that is sampled. No global generator is used.
        memory_budget: The bytes that a measurement may hold. What needs more is skipped.
        stop_on_plateau: Whether to stop training on a confirmed barren plateau.
        verbose: Whether to print the findings and the summary.
        html: Whether to draw the figures, for `qmetric.html` and TensorBoard.
    """

    probes = (GradientProbe, WiringProbe, DynamicsProbe, FeatureAndCircuitProbe)

    def __init__(
        self,
        *,
        layers: Sequence[str] | None = None,
        train_loss: str | None = None,
        val_loss: str | None = None,
        monitor: str | None = None,
        threshold: float = Settings.threshold,
        mode: Mode = Settings.mode,
        tail: float = Settings.tail,
        bpi_per_component: bool = Settings.bpi_per_component,
        features: Features = Settings.features,
        variance_threshold: float = Settings.variance_threshold,
        epsilon: float = Settings.epsilon,
        subsystem: Sequence[int] | None = None,
        noise: Any = None,
        max_samples: int = Settings.max_samples,
        seed: int = Settings.seed,
        memory_budget: int = Settings.memory_budget,
        stop_on_plateau: bool = False,
        verbose: bool = True,
        html: bool = True,
    ) -> None:
        settings = Settings(
            layers=layers,
            train_loss=train_loss,
            val_loss=val_loss,
            monitor=monitor,
            threshold=threshold,
            mode=mode,
            tail=tail,
            bpi_per_component=bpi_per_component,
            features=features,
            variance_threshold=variance_threshold,
            epsilon=epsilon,
            subsystem=subsystem,
            noise=noise,
            max_samples=max_samples,
            seed=seed,
            memory_budget=memory_budget,
        )
        super().__init__(settings)
        self.stop_on_plateau, self.verbose, self.html = stop_on_plateau, verbose, html
        self._views: Views | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        if views := self._open_views(trainer):
            views.open([key for probe in self.probes for key in probe.keys], self.settings)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        super().on_exception(trainer, pl_module, exception)
        self.teardown(trainer, pl_module, "")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        views, self._views = self._views, None
        if views:
            views.print_summary()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_views": None}

    def _open_views(self, trainer: Trainer) -> Views | None:
        if trainer.is_global_zero:
            self._views = Views(trainer, self._name(trainer), verbose=self.verbose, html=self.html)
        return self._views

    def _progressed(self, session: Session) -> None:
        if self._views:
            self._views.update(session.ledger.report, session.step)
        if self.stop_on_plateau:
            trainer, confirmed = session.trainer, False
            with session.ledger.measuring([]):
                confirmed = trainer.is_global_zero and plateau_confirmed(session.ledger.report)
            if confirmed and not trainer.should_stop:
                log.warning("QMetric stops the training: the circuit is on a barren plateau.")
            trainer.should_stop |= trainer.strategy.broadcast(confirmed)

    def _ended(self, session: Session) -> None:
        if not session.training and (views := self._open_views(session.trainer)):
            views.spare_training_report("test" if session.trainer.testing else "validate")
        if self._views:
            self._views.close(self.report, session.step)
