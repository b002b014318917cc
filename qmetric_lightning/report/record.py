"""The saved record of a run: all that the findings, the figures and the comparison read.

Epochs count from 1. Values are plain Python (``tensor.tolist()``, ``float(x)``). A field that
could not be measured keeps its default; it is never filled with a zero.
"""

from typing import Literal, Self

from pydantic import JsonValue, model_validator

from qmetric_lightning.report.outcome import Outcome, Scores, Trial, Updates
from qmetric_lightning.report.parts import Number, OpenPart, Part

FORMAT_VERSION = 2


Stage = Literal[
    "data", "front", "encoding", "circuit", "readout", "head", "loss", "optimizer", "device"
]
"""Where a cause lies. The front is all before the circuit, and the head all from it to the loss."""


class Verdict(Part):
    """Whether the model learned, as `qmetric_lightning.report.findings.judge` decides it."""

    outcome: Outcome = "unknown"
    message: str = "The run has not been judged."

    @property
    def has_failed(self) -> bool:
        return self.outcome in ("partly", "not_learned")


class Finding(Part):
    """One diagnosis, as `qmetric_lightning.report.findings.diagnose` makes it."""

    code: str
    severity: Literal["warning", "info"]
    message: str
    """The evidence in numbers, then the next step."""
    layer: str | None = None
    """The quantum layer that it is about; None if it is about the whole run."""
    stage: Stage | None = None
    cause: str | None = None
    """The code of the finding of which this one is likely a symptom."""


class Run(OpenPart):
    """What was trained, and how far it got."""

    model: str
    """The LightningModule's class name."""
    status: Literal["running", "finished", "interrupted", "failed"] = "running"
    """Early stopping is "finished", Ctrl-C "interrupted", any other exception "failed"."""
    epochs: int = 0
    """Training epochs done."""
    steps: int = 0
    """Training batches after which an optimizer stepped."""
    trainable_parameters: int = 0
    """Scalars with ``requires_grad``, quantum and classical, each counted once."""
    seed: int | None = None
    """The seed given to ``seed_everything``, if any. QMetric's own is in the settings."""
    hyperparameters: dict[str, JsonValue] = {}
    """The module's ``hparams``, plain values only."""
    data_hyperparameters: dict[str, JsonValue] = {}
    """The DataModule's ``hparams``, plain values only."""
    score_key: str | None = None
    """The key in `Record.history` of the score that TEI watches, such as "val_acc"."""
    score_threshold: Number | None = None
    """The value that the score must reach for TEI."""
    score_mode: Literal["max", "min"] = "max"
    non_finite_loss_steps: int = 0
    """Training batches whose loss was NaN or infinite."""
    scores: Scores | None = None
    unscored: str | None = None
    """Why there are no `scores`, or why the inquiry into them broke off."""
    signal: dict[str, Number] = {}
    """For a model that has not learned: a classical model's cross-validated score on the "inputs",
    "circuit_inputs", "states", "outputs", "exact_outputs", "random_outputs" and "predictions"."""
    trials: dict[str, Trial] = {}
    updates: dict[str, Updates] = {}
    """For the "front", the "circuit" and the "head"."""


class Evidence(OpenPart):
    """What `quantities.evidence.collect_evidence` read off a layer at one moment.

    "Relative" is to the size that the outputs can have, so neither the loss's scale nor an
    observable's changes these values.
    """

    epoch: int
    rows: int = 0
    """The number of sampled inputs; 0 for a layer that takes none."""
    input_range: tuple[Number, Number] | None = None
    """The smallest and the largest sampled input value."""
    input_spread: Number | None = None
    """The inputs' standard deviation across rows, in the column where it is largest."""
    angle_span: Number | None = None
    """The turns that the widest input-dependent angle covers over all rows."""
    central_angle_span: Number | None = None
    """The same over each angle's central 90% of rows, which a few outliers do not move."""
    suggested_input_range: tuple[Number, Number] | None = None
    """A range for every input column that keeps each angle within a turn."""
    probabilities: int | None = None
    """How many probabilities the layer outputs; None if it outputs expectation values."""
    output_spread: Number | None = None
    """The outputs' relative standard deviation across rows."""
    output_noise: Number | None = None
    """The same for the primitive's sampling noise on the outputs; 0 if they are exact."""
    stray_qubits: list[int] = []
    """Qubits that an observable reads and on which the layout put none of the circuit's own."""
    sensitivity: Number | None = None
    """The outputs' relative RMS derivative by a weight, per radian, dead weights left out."""
    typical_sensitivity: Number | None = None
    """The same at random weights, which tells a flat landscape from a minimum."""
    weight_count: int | None = None
    dead_weights: list[str] = []
    """Weights that change no output, at the present weights or at random ones."""
    derivative: Number | None = None
    """The exact RMS derivative of one output by one weight, in the outputs' own unit: at the
    present weights or at random ones, whichever is larger."""
    derivative_noise: Number | None = None
    """The standard deviation of that derivative under the primitive's sampling; 0 if exact."""
    shots: int | None = None
    """The shots of a gradient's runs; for an estimator, those that its precision stands for."""
    output_error: Number | None = None
    """The RMS difference between the real layer's outputs and the circuit's exact ones."""
    explained_error: Number | None = None
    """The RMS difference that sampling and rounding can explain."""
    device_noise: str | None = None
    """Why the real outputs may be biased (a noise model, hardware), if they may."""

    @property
    def outputs_differ(self) -> bool:
        """Whether the real outputs are further from the circuit's than chance explains."""
        error, explained = self.output_error, self.explained_error
        # A seeded primitive can repeat one draw in every row, so the error may be a single Gaussian
        # value. That exceeds four standard deviations once in 16,000 times.
        return error is not None and explained is not None and error > 4 * explained


class LayerRecord(OpenPart):
    """One quantum layer. Each group of fields is filled by one monitor."""

    # Circuit
    qubits: int | None = None
    """The user's qubits; for a transpiled circuit, not the device's."""
    drawing: str | None = None
    """The circuit as text, with no line folded: ``str(circuit.draw("text", fold=-1))``."""
    pairwise_qmi: list[list[Number]] = []
    """(qubits, qubits), in bits: the mean over sampled inputs when last measured."""
    qcf_gates: int | None = None
    """The gates that QCF's noisy run had, after translation for the noise."""
    qcf_noisy_gates: int | None = None
    """Those of them that the noise touches."""

    # Gradients: before clipping, after accumulation, without loss scaling
    weight_names: list[str] = []
    """One name for each column of `gradient_rms`."""
    gradient_epochs: list[int] = []
    """The epoch of each row of `gradient_rms`. An epoch with no finite step has no row."""
    gradient_rms: list[list[Number]] = []
    """(epochs, weights): each component's root mean square over the epoch's finite optimizer
    steps. Frozen weights have no column, or NaN in an epoch in which they were frozen."""
    non_finite_steps: int = 0
    """Optimizer steps that consumed a NaN or infinite gradient of this layer."""
    overflow_steps: int = 0
    """Steps that a gradient scaler skipped. They are not counted in `non_finite_steps`."""
    unoptimized_parameters: list[str] = []
    """The layer's parameters, named as in the model's ``named_parameters()``, that require a
    gradient and were in no optimizer at the end of the latest epoch."""
    blocked_parameters: list[str] = []
    """Trainable parameters, named likewise, that feed this layer's input (the leaves of the
    input's autograd graph) and got no gradient, None or all zeros, because the layer passes
    none to its input. Empty if it does pass them."""

    # Features, when last measured
    spectrum: list[Number] = []
    """Each principal component's share of the features' variance, largest first."""
    projection: list[tuple[Number, Number]] = []
    """Each sampled row on the first two components; the second is 0 with one feature."""
    projection_labels: list[Number] = []
    """The target of each row of `projection`, if the batches show one number a row."""
    evidence: list[Evidence] = []
    """Oldest first: one from the first measured epoch, and one from the last once training has
    ended, however it ended."""

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if len(self.gradient_rms) != len(self.gradient_epochs):
            raise ValueError("gradient_rms must have one row for each of gradient_epochs")
        if any(len(row) != len(self.weight_names) for row in self.gradient_rms):
            raise ValueError("gradient_rms must have one column for each of weight_names")
        if any(len(row) != len(self.pairwise_qmi) for row in self.pairwise_qmi):
            raise ValueError("pairwise_qmi must be square")
        if self.projection_labels and len(self.projection_labels) != len(self.projection):
            raise ValueError("projection_labels must have one value for each row of projection")
        return self


class Record(Part):
    """The result of a monitored run, or of inspecting a circuit.

    The dictionaries use the catalog's keys. With several quantum layers they also have
    ``<key>/<layer>``.
    """

    format_version: int = FORMAT_VERSION
    started: str | None = None
    """When the run began, in ISO 8601. It tells runs apart, and a resumed run keeps it."""
    run: Run | None = None
    """None for a circuit that was only inspected."""
    verdict: Verdict = Verdict()
    findings: list[Finding] = []
    """Likeliest cause first. Set it to ``diagnose(report)`` before showing or saving it."""
    metrics: dict[str, Number] = {}
    """Each metric's final value. An undefined one is in `skipped` instead."""
    skipped: dict[str, str] = {}
    """Why each missing metric could not be measured. Equal reasons are shown together."""
    intervals: dict[str, tuple[Number, Number]] = {}
    """The 95% interval of a sampled estimate."""
    standard_errors: dict[str, Number] = {}
    bounds: dict[str, tuple[Number, Number]] = {}
    """For a value that too few samples leave uncertain by over 10%: the ends between which the
    true one lies. Its entry in `metrics` is then no more than that."""
    rows: dict[str, int] = {}
    """The inputs, or the random draws, that each final value rests on."""
    references: dict[str, Number] = {}
    """A value to show beside the metric, such as the Haar value of QCE."""
    history: dict[str, list[Number]] = {}
    """Each metric's value by epoch. Also the epoch's mean training loss as "train_loss" and the
    validation loss as "val_loss", whatever the module calls them and even if NaN, and the score
    under `Run.score_key`."""
    epochs: dict[str, list[int]] = {}
    """The epoch of each value in `history`, under the same keys."""
    layers: dict[str, LayerRecord] = {}
    """By the module's name in the model. Empty for a classical model."""
    settings: dict[str, JsonValue] = {}
    """The measurement's own settings, as plain values."""
    versions: dict[str, str] = {}
    """As `qmetric_lightning.report.storage.library_versions` gives them."""

    @model_validator(mode="after")
    def _check_epochs(self) -> Self:
        for key, values in self.history.items():
            if len(self.epochs.get(key, ())) != len(values):
                raise ValueError(f"epochs must have one entry for each value of history[{key!r}]")
        return self

    def layer_key(self, key: str, layer: str) -> str:
        """The key under which one layer's metric is kept."""
        return f"{key}/{layer}" if len(self.layers) > 1 else key

    def layers_of(self, key: str) -> list[LayerRecord]:
        """The layers that a metric's key is about: the one that it names, or else all."""
        return [each for name, each in self.layers.items() if key.partition("/")[2] in ("", name)]
