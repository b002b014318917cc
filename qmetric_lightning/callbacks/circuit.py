"""The circuit's metrics: its structure, its reach, its entanglement and its fidelity."""

from collections.abc import Callable, Sequence

from torch import Tensor

from qmetric_lightning import functional
from qmetric_lightning.analysis.entanglement import SINGLE_QUBIT, measure_entanglement
from qmetric_lightning.analysis.expressibility import (
    DEFAULT_PAIRS,
    EXPRESSIBILITY_KEYS,
    measure_expressibility,
)
from qmetric_lightning.analysis.random_states import measure_qce, simulation_work
from qmetric_lightning.analysis.structure import measure_structure
from qmetric_lightning.callbacks.measure import NOT_FINITE, Measure
from qmetric_lightning.callbacks.snapshot import Snapshot
from qmetric_lightning.quantities.noise.fidelity import measure_qcf
from qmetric_lightning.simulator import flatten

_STRUCTURE_KEYS = ("qlr", "qvc")
_ENTANGLEMENT_KEYS = ("eee", "qmi")

# EEE and QMI are means over rows, so fewer rows cost precision and add no bias. These are the
# amplitudes to decompose in an epoch and at the end, and the fewest rows.
_EPOCH_WORK, _EPOCH_FEWEST = 2**12, 4
_FINAL_WORK, _FINAL_FEWEST = 2**20, 16
# Pairs × amplitudes × gates: about a third of a second. A count, not a clock, keeps runs equal.
_EXPRESSIBILITY_WORK = 2**28
# Under this many pairs, a histogram of 75 bins is mostly noise.
_FEWEST_PAIRS = 150
# Qiskit's text drawer takes about a second for this many gates, and nobody reads more.
_MOST_DRAWN_GATES = 1000


class CircuitMeasure(Measure):
    keys = ("qce", "qcf", *_STRUCTURE_KEYS, *_ENTANGLEMENT_KEYS, *EXPRESSIBILITY_KEYS)

    def each_epoch(self, snapshot: Snapshot) -> None:
        with self.ledger.measuring(_ENTANGLEMENT_KEYS, snapshot.layer.name):
            self._record_entanglement(snapshot, _some_states(snapshot, _EPOCH_WORK, _EPOCH_FEWEST))
        self._once(_STRUCTURE_KEYS, self._record_structure, snapshot)
        self._once(["qce"], self._record_qce, snapshot)
        self._once(EXPRESSIBILITY_KEYS, self._record_expressibility, snapshot)
        self._once(["qcf"], self._record_qcf, snapshot)

    def at_end(self, snapshot: Snapshot, *, hurried: bool) -> None:
        name, report = snapshot.layer.name, self.ledger.report
        if self.ledger.key("eee", name) in report.metrics:
            with self.ledger.measuring([], name):
                epoch_states = _some_states(snapshot, _EPOCH_WORK, _EPOCH_FEWEST)
                states = _some_states(snapshot, _FINAL_WORK, _FINAL_FEWEST)
                if len(states) > len(epoch_states) and not hurried:
                    self._record_entanglement(snapshot, states)
                few = _some_states(snapshot, _FINAL_WORK // snapshot.qubits**2, _EPOCH_FEWEST)
                report.layers[name].pairwise_qmi = functional.pairwise_qmi(few).tolist()
        # Fine-tuning freezes and thaws weights. After an exception, an optimizer may be toggled.
        if (qvc := report.metrics.get(self.ledger.key("qvc", name))) is not None and not hurried:
            with self.ledger.measuring(["qvc"], name):
                if (final := _structure(snapshot)["qvc"]) != qvc:
                    self.ledger.record("qvc", final, name, undefined=NOT_FINITE)
        # Noise is too slow for every epoch, and what it costs hardly depends on the weights.
        measured = report.epochs.get(self.ledger.key("qcf", name))
        if measured and measured[-1] < snapshot.epoch and not hurried:
            with self.ledger.measuring(["qcf"], name):
                self._record_qcf(snapshot)

    def _once(
        self, keys: Sequence[str], record: Callable[[Snapshot], None], snapshot: Snapshot
    ) -> None:
        report, name = self.ledger.report, snapshot.layer.name
        key = self.ledger.key(keys[0], name)
        if key not in report.metrics and key not in report.skipped:
            with self.ledger.measuring(keys, name):
                record(snapshot)

    def _record_entanglement(self, snapshot: Snapshot, states: Tensor) -> None:
        if snapshot.qubits == 1:
            self.ledger.skip(_ENTANGLEMENT_KEYS, SINGLE_QUBIT, snapshot.layer.name)
            return
        for key, value in measure_entanglement(states, self.settings.subsystem).items():
            self.ledger.record(key, value, snapshot.layer.name, undefined=NOT_FINITE)

    def _record_structure(self, snapshot: Snapshot) -> None:
        name, circuit = snapshot.layer.name, snapshot.circuit.circuit
        record = self.ledger.report.layers[name]
        record.qubits = snapshot.qubits
        for key, value in _structure(snapshot).items():
            self.ledger.record(key, value, name, undefined="The circuit has no gates.")
        with self.ledger.measuring([], name):
            if (flat := flatten(circuit)).size() <= _MOST_DRAWN_GATES:
                # A transpiled circuit has a wire for every qubit of the device.
                idle_wires = circuit.num_qubits == record.qubits
                drawing = flat.draw("text", fold=-1, idle_wires=idle_wires)
                record.drawing = drawing.single_string()

    def _record_qce(self, snapshot: Snapshot) -> None:
        seed, budget = self.settings.seed, self.settings.memory_budget
        snapshot.require_states_fit()
        qce = measure_qce(snapshot.circuit.circuit, seed=seed, memory_budget=budget)
        self.ledger.record("qce", qce.value, snapshot.layer.name, undefined=NOT_FINITE)
        key = self.ledger.key("qce", snapshot.layer.name)
        self.ledger.report.standard_errors[key] = qce.standard_error
        self.ledger.report.references[key] = qce.haar

    def _record_expressibility(self, snapshot: Snapshot) -> None:
        name, circuit, report = snapshot.layer.name, snapshot.circuit.circuit, self.ledger.report
        snapshot.require_states_fit()
        pairs = min(DEFAULT_PAIRS, _EXPRESSIBILITY_WORK // simulation_work(circuit))
        if pairs < _FEWEST_PAIRS:
            reason = "The circuit is too large to sample during training. Use inspect_circuit."
            self.ledger.skip(EXPRESSIBILITY_KEYS, reason, name)
            return
        seed, budget = self.settings.seed, self.settings.memory_budget
        result = measure_expressibility(circuit, pairs=pairs, seed=seed, memory_budget=budget)
        for metric, estimate in result.estimates.items():
            self.ledger.record(metric, estimate, name, undefined=NOT_FINITE)
            key = self.ledger.key(metric, name)
            report.intervals[key] = estimate.interval
            report.standard_errors[key] = estimate.standard_error
            report.references[key] = estimate.reference

    def _record_qcf(self, snapshot: Snapshot) -> None:
        layer, settings = snapshot.circuit, self.settings
        snapshot.require_states_fit()
        qcf = measure_qcf(
            layer.circuit,
            layer.input_params,
            layer.weight_params,
            snapshot.inputs,
            snapshot.weights,
            noise=settings.noise,
            own_noise=snapshot.layer.noise(),
            seed=settings.seed,
            memory_budget=settings.memory_budget,
        )
        self.ledger.record("qcf", qcf.value, snapshot.layer.name, undefined=NOT_FINITE)
        record = self.ledger.report.layers[snapshot.layer.name]
        record.qcf_gates, record.qcf_noisy_gates = qcf.gates, qcf.noisy_gates
        if qcf.standard_error is not None:
            key = self.ledger.key("qcf", snapshot.layer.name)
            self.ledger.report.standard_errors[key] = qcf.standard_error


def _structure(snapshot: Snapshot) -> dict[str, float]:
    trainable = sum(p.numel() for p in snapshot.layer.parameters() if p.requires_grad)
    return measure_structure(snapshot.circuit.circuit, trainable)


def _some_states(snapshot: Snapshot, work: int, fewest: int) -> Tensor:
    return snapshot.some_states(max(work >> snapshot.qubits, fewest))
