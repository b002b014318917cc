"""FMCR, EDQFS, QLAD and QOS: what a layer makes of the real inputs."""

import torch
from torch import Tensor

from qmetric_lightning import functional
from qmetric_lightning.callbacks.measure import NOT_FINITE, Measure
from qmetric_lightning.callbacks.snapshot import Snapshot
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.functional.sensitivity import DEFAULT_DIRECTIONS
from qmetric_lightning.layers.description import Outcomes

_SHAPE_KEYS = ("fmcr", "edqfs", "qlad", "qlad_across")
_NO_INPUTS = "The layer has no inputs."

# QOS is a mean over rows and directions, so fewer of them cost precision and add no bias. These
# are the amplitudes to simulate for it in an epoch and at the end, and the fewest perturbations.
_EPOCH_WORK, _EPOCH_FEWEST = 2**13, 16
_FINAL_WORK, _FINAL_FEWEST = 2**23, 64


class FeatureMeasure(Measure):
    keys = (*_SHAPE_KEYS, "qos")

    def each_epoch(self, snapshot: Snapshot) -> None:
        name = snapshot.layer.name
        with self.ledger.measuring(_SHAPE_KEYS, name):
            self._record_shape(snapshot)
        with self.ledger.measuring(["qos"], name):
            self._record_qos(snapshot, self._qos_plan(snapshot, _EPOCH_WORK, _EPOCH_FEWEST))

    def at_end(self, snapshot: Snapshot, *, hurried: bool) -> None:
        name = snapshot.layer.name
        record = self.ledger.report.layers[name]
        if record.spectrum:
            with self.ledger.measuring([], name):
                features, rows, _ = self._features(snapshot)
                record.projection = list(
                    map(tuple, functional.feature_projection(features).tolist())
                )
                targets = snapshot.sample.targets[rows]
                record.projection_labels = targets.tolist() if targets.isfinite().all() else []
        with self.ledger.measuring(["qos"], name):
            plan = self._qos_plan(snapshot, _FINAL_WORK, _FINAL_FEWEST)
            if not hurried and plan != self._qos_plan(snapshot, _EPOCH_WORK, _EPOCH_FEWEST):
                self._record_qos(snapshot, plan)

    def _features(self, snapshot: Snapshot) -> tuple[Tensor, Tensor | slice, float]:
        """The features, their rows in the sample, and the size that their rounding goes by."""
        if self.settings.features == "probabilities" and not snapshot.programs.is_opaque:
            states = snapshot.states
            return (
                torch.addcmul(states.real.square(), states.imag, states.imag),
                snapshot.state_rows,
                0.0,
            )
        rows = slice(len(snapshot.inputs))
        if not (snapshot.programs.is_opaque and snapshot.current):
            try:
                outputs = snapshot.function(snapshot.inputs)
            except NotMeasurableError:
                pass  # What the layer itself returned will do, sampling noise and all.
            else:
                exact = not snapshot.programs.is_opaque
                is_expectation = exact and not isinstance(snapshot.circuit.readout, Outcomes)
                return outputs, rows, float(is_expectation)
        return snapshot.sample.outputs[rows], rows, 0.0

    def _record_shape(self, snapshot: Snapshot) -> None:
        name, ledger = snapshot.layer.name, self.ledger
        record = ledger.report.layers[name]
        record.spectrum, record.projection, record.projection_labels = [], [], []
        features, _, scale = self._features(snapshot)
        ledger.record("qlad", functional.qlad(features), name, undefined=NOT_FINITE)
        width = snapshot.inputs.shape[1]
        if not width or len(features) < 2:
            reason = "It takes at least two inputs." if width else _NO_INPUTS
            ledger.skip(("fmcr", "edqfs", "qlad_across"), reason, name)
            return
        ledger.record("qlad_across", functional.qlad_across(features), name, undefined=NOT_FINITE)
        spectrum = functional.feature_spectrum(features, scale=scale)
        total = spectrum.sum().item()
        undefined = "The features are the same for every input." if total == 0 else NOT_FINITE
        fmcr = functional.fmcr_from_spectrum(spectrum, width, self.settings.variance_threshold)
        ledger.record("fmcr", fmcr, name, undefined=undefined)
        ledger.record("edqfs", functional.edqfs_from_spectrum(spectrum), name, undefined=undefined)
        if total > 0:
            record.spectrum = (spectrum / total).tolist()

    def _qos_plan(self, snapshot: Snapshot, work: int, fewest: int) -> tuple[int, int]:
        """How many rows to perturb, and in how many directions each."""
        rows, width = snapshot.inputs.shape
        qubits = 0 if snapshot.programs.is_opaque else snapshot.qubits
        perturbations = max(work >> qubits, fewest)
        directions = min(max(perturbations // rows, 1), width, DEFAULT_DIRECTIONS)
        return min(rows, perturbations), directions

    def _record_qos(self, snapshot: Snapshot, plan: tuple[int, int]) -> None:
        name, (rows, directions) = snapshot.layer.name, plan
        if not directions:
            self.ledger.skip(["qos"], _NO_INPUTS, name)
            return
        inputs = snapshot.inputs[snapshot.subset(rows)]
        epsilon, seed = self.settings.epsilon, self.settings.seed
        value = functional.qos(snapshot.function, inputs, epsilon, seed, directions=directions)
        self.ledger.record("qos", value, name, undefined=NOT_FINITE)
