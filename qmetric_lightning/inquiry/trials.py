"""Which variants of a failed model are trained, in which order, and for how long."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry import ideal_parts
from qmetric_lightning.inquiry.operation_trace import Node, ancestry
from qmetric_lightning.inquiry.rerun import Rerun, Variant
from qmetric_lightning.inquiry.rows import input_key
from qmetric_lightning.inquiry.scores import reading_of
from qmetric_lightning.inquiry.subject import Circuit, Subject
from qmetric_lightning.layers import edits
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.report.outcome import (
    NARROW_ANGLES,
    WIDE_ANGLES,
    WRAPPING_TURNS,
    Scores,
    Trial,
)
from qmetric_lightning.simulator import compile_angles

# Counted work, of about a nanosecond, and not the clock: a seeded run must repeat. On wide
# circuits a unit takes a quarter of that or less, since the simulator merges gates.
NARROW_WORK, WIDE_WORK, NARROW_QUBITS = 3.5e9, 40e9, 8
_STEPS, _FEWEST_STEPS, _SHARE_OF_ONE = 200, 20, 1 / 9
_COMPILING_WORK = 5e7
_INPUT_RANGES = ((0.0, 3.0), (0.0, 1.0), (0.0, 0.5), (0.0, 0.2))
# Of the way to the best known score. A range that gets so far leaves no need to try others.
_GOOD_RANGE = 0.99
_SCORED_ROWS, _SCORED_BATCHES = 512, 32


def allowed_work(subject: Subject) -> float:
    qubits = max((circuit.qubits for circuit in subject.circuits.values()), default=0)
    return NARROW_WORK if qubits <= NARROW_QUBITS else WIDE_WORK


@contextmanager
def own_generator(seed: int) -> Iterator[None]:
    """The traced operations, such as dropout, take no generator but the global one."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def score_variant(subject: Subject, rerun: Rerun) -> float:
    """On the verdict's rows, in its metric; without targets, the loss's negative."""
    assert subject.step is not None
    rows = subject.scored.at_most(_SCORED_ROWS)
    rows = rows if subject.task else rows.at_most(_SCORED_BATCHES * subject.step.rows)
    predictions = rerun.predict(rows)
    if subject.task is None:
        return -float(predictions.mean())
    reading = reading_of(subject.task, replace(rows, predictions=predictions))
    return subject.task.score_reading(reading, rows.targets)


def score_final_weights(subject: Subject, *, batch_statistics: bool = True) -> float:
    """As the training step runs them, but exactly and without dropout."""
    variant = Variant(weights="final", batch_statistics=batch_statistics)
    return score_variant(subject, Rerun(subject, variant))


class Trials:
    """Each trial changes one thing. The later ones run only if the earlier leave the cause open.

    Args:
        advance: Told of the work that is done.
        failed: Told why a trial could not run.
    """

    def __init__(
        self,
        subject: Subject,
        scores: Scores,
        seed: int,
        advance: Callable[[float], None],
        failed: Callable[[Exception], object],
    ) -> None:
        assert subject.step is not None
        self._subject, self._step = ideal_parts.with_hints(subject), subject.step
        self._scores, self._seed, self._advance, self._failed = scores, seed, advance, failed
        self._left = self._work = allowed_work(subject)
        self._has_users_head = bool(self._step.prediction or subject.task is None)
        self.results: dict[str, Trial] = {}

    def run(self, spans: Sequence[float]) -> None:
        """`spans` has the turns that each circuit's widest encoding angle covers."""
        subject, step, attempt = self._subject, self._step, self._attempt
        is_mended = self._has_users_head and attempt("usual_optimizer", Variant)
        self._has_users_head &= "usual_optimizer" in self.results
        if subject.task and not self._has_users_head:
            is_mended = attempt("own_head", self._with_circuits)
        if not is_mended and self._has_users_head and self._settings_mend():
            return
        if not is_mended and subject.task:
            if step.prediction:
                attempt("loss_alone", partial(ideal_parts.ideal_predictions, subject))
            if self._has_users_head:
                attempt("usual_loss", partial(ideal_parts.usual_loss, subject))
            if self._has_users_head and step.layers:
                attempt("head_alone", partial(ideal_parts.ideal_outputs, subject))
            if any(node.is_parameter for node in ancestry(step.layers)):
                attempt("front_alone", self._front_alone)
        if not subject.circuits:
            return
        odd_angles = bool(subject.task) and not all(
            NARROW_ANGLES < span < WIDE_ANGLES for span in spans
        )
        if odd_angles and self._try_ranges():
            # About one turn is usual, so a smaller range may only make up for another fault.
            is_mended |= not all(NARROW_ANGLES < span < WRAPPING_TURNS for span in spans)
        if is_mended:
            return
        attempt("new_weights", partial(self._edited, None))
        if subject.task:
            attempt("more_readouts", partial(self._edited, edits.with_local_readouts, True))
            if self._has_users_head:
                attempt("own_head", partial(self._with_circuits, None, True))
        attempt("more_depth", partial(self._edited, edits.with_more_depth))
        if subject.task:
            attempt("angle_encoding", partial(self._edited, edits.with_angle_encoding))
        if subject.task or any(spans):
            attempt("reuploading", partial(self._edited, edits.with_reuploading))
        if subject.task and not odd_angles:
            self._try_ranges()

    def _settings_mend(self) -> bool:
        step, circuits = self._step, self._subject.circuits.values()
        frozen = any(node.is_parameter and not node.differentiable for node in step.nodes)
        options = {
            "no_penalty": step.has_penalty and Variant(penalty=False),
            "no_noise": step.sampling and Variant(noise=False),
            "no_augmentation": step.augmentation and not step.sampling and Variant(noise=False),
            "no_dropout": step.first("dropout") and Variant(dropout=False),
            "thawed": (frozen or not all(c.trains for c in circuits)) and Variant(thaw=True),
        }
        return any(self._attempt(name, partial(replace, v)) for name, v in options.items() if v)

    def _try_ranges(self) -> bool:
        is_mended = False
        for ends in _INPUT_RANGES:
            is_mended |= self._attempt("input_range", partial(self._rescaled, *ends), ends)
            if is_mended and self._scores.share(self.results["input_range"].score) >= _GOOD_RANGE:
                break
        return is_mended

    def _attempt(
        self, name: str, make: Callable[[], Variant], ends: tuple[float, float] | None = None
    ) -> bool:
        """Train a variant, and say whether it learned. Of one name the best result stays."""
        try:
            with own_generator(self._seed):
                work = min(self._left, _SHARE_OF_ONE * self._work)
                rerun = Rerun(self._subject, make(), work / _FEWEST_STEPS)
                if (steps := min(_STEPS, int(work / rerun.step_work))) < _FEWEST_STEPS:
                    return False
                self._left -= (spent := steps * rerun.step_work + _COMPILING_WORK)
                rerun.train(self._subject.training, steps)
                score = score_variant(self._subject, rerun)
        except Exception as error:
            self._failed(error)
            return False
        self._advance(spent)
        if name not in self.results or score > self.results[name].score:
            self.results[name] = Trial(score=score, steps=steps, input_range=ends)
        return self._subject.task is not None and self._scores.is_mended(score)

    def _with_circuits(
        self, circuits: dict[str, Circuit] | None = None, own_head: bool = False
    ) -> Variant:
        if self._has_users_head and not own_head:
            return Variant(circuits or {})
        head, ends = ideal_parts.own_head(self._subject), last_layers(self._step.layers)
        return Variant(circuits or {}, own_head=head, features=ends)

    def _edited(
        self, edit: Callable[[LayerCircuit], LayerCircuit] | None, is_readout: bool = False
    ) -> Variant:
        """With `edit` applied to each circuit; with None, from small random weights."""
        generator, circuits = torch.Generator().manual_seed(self._seed), {}
        ends = {node.layer for node in last_layers(self._step.layers)}
        for name, circuit in self._subject.circuits.items():
            if name in ends or not is_readout:
                described = circuit.once(edit) if edit else circuit.described
                kept = circuit.start if edit else circuit.start[:0]
                weights = edits.padded_weights(described, kept, generator)
                circuits[name] = Circuit(described, weights, weights, shared=circuit.shared)
        return self._with_circuits(circuits, is_readout)

    def _rescaled(self, low: float, high: float) -> Variant:
        circuits = {}
        for name in {str(node.layer) for node in first_layers(self._step.layers)}:
            circuit = self._subject.circuits[name]
            inputs = self._subject.training.columns[input_key(name)].double()
            inputs = inputs.reshape(-1, len(circuit.described.input_params))
            scaling = edits.rescaling(inputs, low, high)
            described = edits.with_scaled_inputs(circuit.described, *scaling)
            parts = described.circuit, described.input_params, described.weight_params
            angles = compile_angles(*parts)(inputs, circuit.start)
            ends = angles.quantile(angles.new_tensor([0.05, 0.95]), dim=0)
            if high > _INPUT_RANGES[-1][1] and (ends[1] - ends[0]).max() > math.tau:
                raise NotMeasurableError("The angles would wrap in this range too.")
            circuits[name] = replace(circuit, described=described)
        return self._with_circuits(circuits)

    def _front_alone(self) -> Variant:
        inputs = [parent for node in first_layers(self._step.layers) for parent in node.parents]
        return Variant(own_head=ideal_parts.own_head(self._subject, hidden=True), features=inputs)


def first_layers(layers: list[Node]) -> list[Node]:
    """Those that no other quantum layer feeds."""
    return [node for node in layers if set(layers).isdisjoint(ancestry(node.parents))]


def last_layers(layers: list[Node]) -> list[Node]:
    """Those that feed no other quantum layer."""
    feeding = set(ancestry(parent for node in layers for parent in node.parents))
    return [node for node in layers if node not in feeding]
