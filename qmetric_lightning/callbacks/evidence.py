"""When the findings' evidence about a layer is collected: early, and at the end."""

from contextlib import suppress

from qmetric_lightning.analysis.evidence import collect_evidence
from qmetric_lightning.callbacks.measure import Measure
from qmetric_lightning.callbacks.sample import Call
from qmetric_lightning.callbacks.snapshot import Snapshot
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.layer import QuantumLayer
from qmetric_lightning.report.findings.layer_rules import output_mismatch
from qmetric_lightning.report.record import Evidence


class EvidenceMeasure(Measure):
    def each_epoch(self, snapshot: Snapshot) -> None:
        if not self.ledger.report.layers[snapshot.layer.name].evidence:
            self._record(snapshot)

    def at_end(self, snapshot: Snapshot, *, hurried: bool) -> None:
        evidence = self.ledger.report.layers[snapshot.layer.name].evidence
        if not evidence or evidence[-1].epoch < snapshot.epoch:
            self._record(snapshot)

    def require_faithful(self, layer: QuantumLayer) -> None:
        """Refuse a subclass whose own code changes what the circuit gets or gives."""
        mismatch = layer.overrides_forward and output_mismatch(self.ledger.report, layer.name)
        if mismatch and mismatch.severity == "warning":
            raise NotMeasurableError(
                f"{type(layer.module).__name__}.forward does not return the circuit's outputs for "
                "the inputs that it gets. Hold the plain layer in your module instead of "
                "subclassing it, and transform its inputs and outputs there."
            )

    def _record(self, snapshot: Snapshot) -> None:
        name, rows = snapshot.layer.name, len(snapshot.inputs)
        with self.ledger.measuring([], name):
            outputs = snapshot.sample.outputs[:rows]
            evidence = self._collect(snapshot, Call(snapshot.inputs, outputs, snapshot.weights))
            if not snapshot.current:
                # Only the epoch's first call's outputs go with weights that we still have.
                checked = Evidence(epoch=snapshot.epoch)
                if (call := snapshot.first_call) is not None:
                    width = snapshot.inputs.shape[1]
                    checked = self._collect(snapshot, call._replace(inputs=call.inputs[:, :width]))
                evidence.output_error = checked.output_error
                evidence.explained_error = checked.explained_error
            self.ledger.report.layers[name].evidence.append(evidence)

    def _collect(self, snapshot: Snapshot, call: Call) -> Evidence:
        circuit = noise = program = None
        with suppress(NotMeasurableError):
            circuit, noise = snapshot.circuit, snapshot.layer.noise()
            program = snapshot.programs.outputs(circuit)
        seed, budget = self.settings.seed, self.settings.memory_budget
        return collect_evidence(
            snapshot.epoch, *call, circuit, noise, program=program, seed=seed, memory_budget=budget
        )
