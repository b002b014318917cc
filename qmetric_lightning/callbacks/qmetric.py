"""All four monitors in one callback, with the diagnosis and the report."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from rich.progress import Progress

from qmetric_lightning.callbacks.hparams_tab import HeldRegistrations
from qmetric_lightning.callbacks.recording_callback import RecordingCallback
from qmetric_lightning.callbacks.trainer_loop import is_a, log_folder
from qmetric_lightning.quantities.settings import DEFAULTS, Features, Mode, Settings
from qmetric_lightning.recording.ledger import log
from qmetric_lightning.recording.outputs.boards import Boards
from qmetric_lightning.recording.outputs.presenter import Presenter
from qmetric_lightning.recording.outputs.run_files import RunFiles
from qmetric_lightning.recording.recorder import ALL_GROUPS, Recorder
from qmetric_lightning.task import TargetPointer


class QMetric(RecordingCallback):
    """Measures every single-run metric, says what is wrong, and writes `qmetric.json`.

    It needs no change to the model, and changes nothing in the run. The result is `.report`.

    Args:
        layers: The quantum layers' names, as in `named_modules()`. By default every Qiskit
            `TorchConnector`, PennyLane `TorchLayer` and module with `quantum_circuit()`.
        train_loss: The logged key of the training loss. By default a usual one such as
            "train_loss", or else the loss that `training_step` returns.
        val_loss: The logged key of the validation loss. By default a usual one.
        monitor: The logged key of the score that TEI watches. By default validation accuracy.
        targets: Where a batch holds its targets: a key, an index, or a function of the batch. By
            default they are looked for.
        trials: Whether to train variants of the circuit, to find out why a model did not learn.
        threshold: The value that the score must reach.
        mode: "max" if the score must rise to the threshold, "min" if it must fall to it.
        tail: The share of the validated epochs, from the end, that TSI uses.
        bpi_per_component: False makes BPI the squared norm, not the mean squared component.
        features: What FMCR, EDQFS and QLAD describe: the "probabilities" of all measurement
            outcomes, or the layer's own "outputs".
        variance_threshold: The share of the features' variance that FMCR's components must reach.
        epsilon: The standard deviation of QOS's perturbations.
        subsystem: The qubits on one side of the cut for EEE and QMI. By default the first half.
        noise: An Aer `NoiseModel` or a Qiskit backend for QCF. By default the noise that the
            layer runs under, or else depolarizing noise.
        max_samples: The inputs of a layer to measure on. By default each metric takes as many as
            it needs and can afford.
        every_epoch: Whether to give the curves a point in every epoch, whatever that costs.
        seed: Of all that is sampled. No global generator is used.
        memory_budget: The bytes that a measurement may hold. What needs more is skipped.
        stop_on_plateau: Whether to stop training on a confirmed barren plateau.
        verbose: Whether to print the findings and the summary.
        html: Whether to draw the figures, for `qmetric.html` and TensorBoard.
    """

    groups = ALL_GROUPS

    def __init__(
        self,
        *,
        layers: Sequence[str] | None = None,
        train_loss: str | None = None,
        val_loss: str | None = None,
        monitor: str | None = None,
        targets: TargetPointer = None,
        trials: bool = DEFAULTS.trials,
        threshold: float = DEFAULTS.threshold,
        mode: Mode = DEFAULTS.mode,
        tail: float = DEFAULTS.tail,
        bpi_per_component: bool = DEFAULTS.bpi_per_component,
        features: Features = DEFAULTS.features,
        variance_threshold: float = DEFAULTS.variance_threshold,
        epsilon: float = DEFAULTS.epsilon,
        subsystem: Sequence[int] | None = None,
        noise: Any = None,
        max_samples: int | None = DEFAULTS.max_samples,
        every_epoch: bool = DEFAULTS.every_epoch,
        seed: int = DEFAULTS.seed,
        memory_budget: int = DEFAULTS.memory_budget,
        stop_on_plateau: bool = False,
        verbose: bool = True,
        html: bool = True,
    ) -> None:
        settings = Settings(
            layers=layers,
            train_loss=train_loss,
            val_loss=val_loss,
            monitor=monitor,
            targets=targets,
            trials=trials,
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
            every_epoch=every_epoch,
            seed=seed,
            memory_budget=memory_budget,
        )
        super().__init__(settings)
        self.stop_on_plateau, self.verbose, self.html = stop_on_plateau, verbose, html
        self._presenter: Presenter | None = None
        self._registrations: HeldRegistrations | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        # Lightning registers the hyperparameters after this hook, also for a test after the fit.
        self._registrations = HeldRegistrations(_tensorboard_loggers(trainer))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        super().on_exception(trainer, pl_module, exception)
        self.teardown(trainer, pl_module, "")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        presenter, registrations = self._presenter, self._registrations
        self._presenter = self._registrations = None
        if registrations:
            registrations.release()
        if presenter:
            # While Lightning's bar is live, rich keeps it below whatever is printed.
            bar = getattr(trainer.progress_bar_callback, "progress", None)
            presenter.print_summary(lambda: bar.stop() if isinstance(bar, Progress) else None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_presenter": None, "_registrations": None}

    def _open_presenter(self, trainer: Trainer, *, trains: bool) -> Presenter | None:
        if not trainer.is_global_zero:
            return None
        name, stage = self._name(trainer), "test" if trainer.testing else "validate"

        def files() -> RunFiles:
            usual = RunFiles(log_folder(trainer), name)
            if trains or not usual.holds_training():
                return usual
            return RunFiles(log_folder(trainer), f"{name}-{stage}")

        writers = [logger.experiment for logger in _tensorboard_loggers(trainer)]
        registered = self._registrations.hyperparameters if self._registrations else {}
        # Lightning writes neither logs nor checkpoints in a trial run.
        is_trial = trainer.fast_dev_run  # type: ignore[attr-defined]
        self._presenter = Presenter(
            None if is_trial else files,
            Boards(writers, name, registered),
            verbose=self.verbose,
            html=self.html,
        )
        return self._presenter

    def _progressed(self, trainer: Trainer, recorder: Recorder) -> None:
        if self.stop_on_plateau:
            confirmed = trainer.is_global_zero and recorder.is_on_plateau()
            if confirmed and not trainer.should_stop:
                log.warning("QMetric stops the training: the circuit is on a barren plateau.")
            trainer.should_stop |= recorder.loop.broadcast(confirmed)


def _tensorboard_loggers(trainer: Trainer) -> list[Any]:
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [logger for logger in loggers if is_a(logger, "TensorBoardLogger")]
