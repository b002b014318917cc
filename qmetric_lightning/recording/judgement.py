"""Scores a run from the rows that were kept of it, and inquires into a failure."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry.damage import damage_clues
from qmetric_lightning.inquiry.data_clues import lone_target
from qmetric_lightning.inquiry.device_outlook import device_outlook
from qmetric_lightning.inquiry.inquire import bypass_score, inquire
from qmetric_lightning.inquiry.loss_scores import goal_clues, score_loss
from qmetric_lightning.inquiry.rows import Rows, are_samples, input_key, labelled_rows, read_task
from qmetric_lightning.inquiry.scored_sets import ScoredSets
from qmetric_lightning.inquiry.scores import require_final_outputs, score_run
from qmetric_lightning.inquiry.second_look import heed_final_weights, second_look
from qmetric_lightning.inquiry.subject import Circuit, Subject
from qmetric_lightning.inquiry.traced_step import TracedStep
from qmetric_lightning.inquiry.trials import own_generator, score_final_weights
from qmetric_lightning.inquiry.unseen_rows import validate_by_replay
from qmetric_lightning.layers.layer import QuantumLayer, flat_copy
from qmetric_lightning.quantities.settings import Settings
from qmetric_lightning.quantities.shared_work import KnownCircuits
from qmetric_lightning.recording.ledger import Ledger, explain
from qmetric_lightning.recording.loop import Loop
from qmetric_lightning.report.outcome import Scores
from qmetric_lightning.task import Task, batch_fields

# A shorter run only checks that the code works, and needs no trial to explain its score.
_FEWEST_STEPS = 5
_SHORT_EPOCHS, _FEWEST_STEPS_IN_THOSE = 2, 32


@dataclass
class Judgement:
    """Enters its results in `ledger`."""

    loop: Loop
    layers: Sequence[QuantumLayer]
    settings: Settings
    ledger: Ledger
    step: TracedStep | None
    start: Mapping[str, Tensor]
    """By layer, its weights when watching began."""
    batches: int
    """How many were trained on."""
    rows_in_epoch: int
    is_current: bool
    """Whether the last validation came after the last training batch."""
    has_jumped: bool
    """Whether the weights changed a lot after the last rows that can be scored."""

    def make(self, given: ScoredSets, hurried: bool) -> None:
        if not (sets := given.both):
            raise NotMeasurableError("No batch ran.")
        self.ledger.note_run(non_finite=_non_finite(sets, [layer.name for layer in self.layers]))
        given = self._with_unused_validation(given).labelled()
        sets, training = given.both, given.training
        subject, seed = Subject(sets[0], sets[0], None, self.step), self.settings.seed
        labelled = [rows for rows in sets if rows.targets.numel()]
        is_bare = bool(self.layers) and "head" not in self.ledger.run.updates
        if self.step and labelled and is_bare and are_samples(sets[0], self.step):
            labelled, subject.step = [], replace(self.step, prediction=None, target=None)
        if labelled:
            self.ledger.note_run(lone_target=lone_target(subject.training))
            subject.task = read_task(labelled, self.step)
            scores = self._score_predictions(subject, subject.task, given)
        else:
            scores = self._score_loss(subject)
        if self.step is None and training and self.loop.trains and scores.outcome != "learned":
            require_final_outputs(subject.task, subject.scored, scores)
        # A sudden end leaves no training rows to tell of the steps since the validation.
        is_unseen = labelled and sets[0].predictions is None and not self.is_current
        if (self.has_jumped or is_unseen) and scores.outcome == "learned":
            subject.circuits = subject.circuits or self._circuits(sets[0])
            heed_final_weights(subject, scores, seed)
        second_look(subject, scores, self.ledger.report)
        self.ledger.note_run(scores=scores)
        if hurried:
            return
        with suppress(Exception):
            self.ledger.note_run(bypass=bypass_score(subject, seed))
        if self.settings.noise is not None and self.layers:
            self._forecast(subject)
        if scores.outcome in ("partly", "not_learned"):
            subject.circuits = subject.circuits or self._circuits(sets[0])
            is_short = self.ledger.epoch <= _SHORT_EPOCHS
            fewest = _FEWEST_STEPS_IN_THOSE if is_short else _FEWEST_STEPS
            is_smoke_test = self.loop.trains and self.batches < fewest
            trials = self.settings.trials and not is_smoke_test
            for layer, results in inquire(subject, scores, seed, trials, explain):
                if layer is None:
                    self.ledger.note_run(**results)
                else:
                    self.ledger.note_layer(layer, **results)

    @property
    def _is_exact(self) -> bool:
        return not any(each.noise().device or each.noise().is_sampled for each in self.layers)

    def _with_unused_validation(self, sets: ScoredSets) -> ScoredSets:
        training = sets.training
        with suppress(Exception):  # The training rows are scored then, and the verdict says so.
            is_possible = training and not sets.validation and self.step and self._is_exact
            if training and is_possible and (batch := self.loop.unused_validation()) is not None:
                task = read_task([labelled_rows(training, self.step)], self.step)
                subject = Subject(training, training, task, self.step, self._circuits(training))
                sets = replace(sets, validation=validate_by_replay(subject, batch_fields(batch)))
                self.is_current, self.has_jumped = True, False
        return sets

    def _score_predictions(self, subject: Subject, task: Task, sets: ScoredSets) -> Scores:
        validation = (
            sets.validation if sets.validation and sets.validation.targets.numel() else None
        )
        scores = score_run(task, sets.training, validation, self._logged_accuracy())
        if validation and (scores.source == "validation" or subject.training.predictions is None):
            subject.scored = validation
        # Evaluation is sure to turn off the dropout of a module, which training rows have met.
        has_dropout = any("Dropout" in type(each).__name__ for each in self.loop.model.modules())
        is_hidden = has_dropout and self._is_exact and subject.scored is sets.training
        if is_hidden and scores.outcome != "learned":
            subject.circuits = self._circuits(subject.training)
            with suppress(Exception), own_generator(self.settings.seed):
                scores.model = score_final_weights(subject, batch_statistics=False)
        with suppress(Exception):  # A clue that fails must not cost the verdict.
            damage = damage_clues(task, subject.training, subject.scored, scores)
            self.ledger.note_run(damage=damage)
        subject.is_validated = self.is_current and scores.source == "validation"
        return scores

    def _score_loss(self, subject: Subject) -> Scores:
        if len(self.loop.optimizers()) > 1:
            raise NotMeasurableError("There are no targets, and several losses may compete.")
        subject.circuits = self._circuits(subject.training)
        subject.is_noisy = any(each.noise().device for each in self.layers)
        scores = score_loss(subject, self.settings.seed)
        with suppress(Exception):
            self.ledger.note_run(goal=goal_clues(subject, self.loop.logged()))
        return scores

    def _forecast(self, subject: Subject) -> None:
        try:
            subject.circuits = subject.circuits or self._circuits(subject.training)
            own = {layer.name: layer.configured_noise() for layer in self.layers}
            outlook = device_outlook(subject, own, self.settings, self.rows_in_epoch)
            summary = {"summary": " ".join(outlook.lead())}
            self.ledger.note_run(forecast=outlook.model_dump(mode="json") | summary)
        except Exception as error:
            self.ledger.note_run(no_forecast=explain(error))

    def _circuits(self, rows: Rows) -> dict[str, Circuit]:
        circuits, known = {}, KnownCircuits()
        for layer in self.layers:
            with suppress(NotMeasurableError):
                inputs = rows.columns.get(input_key(layer.name))
                described = layer.describe(None if inputs is None else inputs.flatten(0, -2))
                final = layer.weights().cpu().double()
                trains = any(parameter.requires_grad for parameter in layer.parameters())
                start = self.start.get(layer.name, final).double()
                shared = known.work_on(described)
                own = layer.parameters()
                circuits[layer.name] = Circuit(
                    shared.first or described,
                    start,
                    final,
                    trains,
                    shared,
                    own if flat_copy(own).equal(layer.weights()) else (),
                )
        return circuits

    def _logged_accuracy(self) -> float | None:
        run, history = self.ledger.run, self.ledger.report.history
        key = (run.score_key or "").lower()
        if run.get("traced", {}).get("targets", 1) > 1:
            return None  # It may be another target's.
        if "acc" not in key or "train" in key or "top" in key:
            return None
        values = history.get(run.score_key or "", [])
        return values[-1] / (100 if max(values) > 1.001 else 1) if values else None


def _non_finite(sets: list[Rows], layers: list[str]) -> str | None:
    """The first stage with values that are not finite in rows where earlier ones are."""
    for rows in sets:
        if not all(torch.isfinite(part).all() for part in (rows.inputs, rows.targets)):
            return "data"
    inputs = (rows.joined([input_key(name) for name in layers[:1]]) for rows in sets)
    return None if all(each is None or each.isfinite().all() for each in inputs) else "front"
