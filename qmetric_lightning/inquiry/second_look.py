"""What speaks against a score that reaches the mark for having learned. No trial runs for it."""

import math
from dataclasses import replace

from qmetric_lightning.inquiry.data_clues import data_clues
from qmetric_lightning.inquiry.rows import input_key, output_key
from qmetric_lightning.inquiry.scores import FEWEST_TO_CROSS_VALIDATE
from qmetric_lightning.inquiry.signal import signal_rows
from qmetric_lightning.inquiry.subject import Subject
from qmetric_lightning.inquiry.trials import own_generator, score_final_weights
from qmetric_lightning.report.curves import finite_curve
from qmetric_lightning.report.findings.diagnosis import seen_fault
from qmetric_lightning.report.findings.verdict import score_text
from qmetric_lightning.report.outcome import TELLING_ROWS, Scores
from qmetric_lightning.report.record import Record
from qmetric_lightning.task import classical_reference

# On fewer validation rows, one failed model in twenty reaches the mark by luck.
_LUCKY_ROWS = 64
# Of the way from the constant to a perfect score.
_MEMORISED = 0.4
# In R². Where a classical model fits so well, a score near the mark gets no benefit of the doubt.
_NOISELESS, _POOR_FIT = 0.95, 0.8
# A loss has relapsed if it rose by these multiples of its lowest value, and of its whole fall.
_RELAPSE, _RELAPSE_OF_FALL = 3, 0.1


def second_look(subject: Subject, scores: Scores, report: Record) -> None:
    """Give the scores of a model that seems to have learned any objection, or open question."""
    run, training = report.run, scores.training
    if run is None or scores.outcome != "learned":
        return
    if training is not None and not subject.is_validated and scores.share(training) < 0.5:
        scores.objection = (
            f"But training then went on, and ended at {score_text(scores, training)}."
        )
    elif (seen := run.get("goal", {}).get("distribution")) and seen["is_missed"]:
        scores.objection = f"But its fidelity with the target is only {seen['fidelity']:.2f}."
    elif not _is_clear(subject, scores):
        signs = (sign(subject, scores, report) for sign in (_fault, _relapse, _other_scores))
        scores.objection = next(filter(None, signs), None)
    elif run.get("damage") or run.get("goal"):
        scores.objection = _fault(subject, scores, report)
    scores.open_question = None if scores.objection else _open_question(subject, scores, report)


def heed_final_weights(subject: Subject, scores: Scores, seed: int) -> None:
    """Run the traced step on the final weights, which the scored rows never met."""
    fewer = replace(subject, scored=signal_rows(subject.scored, subject.circuits))
    try:
        with own_generator(seed):
            final = score_final_weights(fewer, batch_statistics=False)
    except Exception:
        scores.open_question = "But its weights then changed. Validate the last ones."
        return
    if not scores.reaches(final + scores.error * math.sqrt(scores.rows / len(fewer.scored))):
        scores.ruined = final
        scores.objection = f"But its last weights reach only {score_text(scores, final)}."


def _is_clear(subject: Subject, scores: Scores) -> bool:
    # Rows that are near at first stay near in an embedding that never trained.
    is_embedding = subject.task is not None and subject.task.outputs == "embedding"
    return scores.is_clear(scores.model) and not is_embedding


def _fault(subject: Subject, scores: Scores, report: Record) -> str | None:
    """Ask the rules what they would be sure of, had the run failed."""
    assert report.run is not None
    clues = data_clues(subject.task, subject.training, subject.scored) if subject.task else {}
    failed = {"scores": scores.model_copy(update={"objection": "?"}), "status": "finished"}
    run = report.run.model_copy(update=clues | failed)
    code = seen_fault(report.model_copy(update={"run": run}), _is_clear(subject, scores))
    return code and f"That is no clear success, and the run shows a fault ({code})."


def _relapse(subject: Subject, scores: Scores, report: Record) -> str | None:
    # A model that grows too sure of itself raises its validation loss, and may still be right.
    is_near = scores.is_clear(scores.model + scores.error)
    for key in ("train_loss",) if is_near else ("train_loss", "val_loss"):
        if losses := list(finite_curve(report, key).values()):
            best, last = min(losses), losses[-1]
            if last - best > max(_RELAPSE * abs(best), _RELAPSE_OF_FALL * (losses[0] - best)):
                return f"It had done better: {key} was down to {best:.3g}, and ended at {last:.3g}."
    return None


def _other_scores(subject: Subject, scores: Scores, report: Record) -> str | None:
    """Scores which show that more is possible, or that this one is luck."""
    if subject.task is None:
        return "A circuit could give those outputs." if subject.can_be_ideal else None
    if (training := scores.training) is not None:
        is_luck = scores.rows < _LUCKY_ROWS and not scores.reaches(training)
        if is_luck or training - scores.model > _MEMORISED * (1 - scores.constant) + scores.error:
            return f"But on its training rows it reaches {score_text(scores, training)}."
    if scores.metric == "R²" and scores.ceiling > _NOISELESS and scores.model < _POOR_FIT:
        return "These targets have little noise, and it errs several times as much."
    if scores.share(scores.ceiling + scores.error, scores.model) < 0.5:
        return "So more is possible than classical models show, and this is far from perfect."
    # A model's own features can be better than the raw inputs, such as an image's pixels.
    rows = subject.scored
    features = rows.joined([key(name) for name in report.layers for key in (input_key, output_key)])
    if features is None or len(rows) < FEWEST_TO_CROSS_VALIDATE:
        return None
    best = classical_reference(subject.task, features, rows.targets, trees=False).score
    seen = f"On the circuit's own values, a classical model reaches {score_text(scores, best)}."
    raised = scores.model_copy(update={"best_trial": best - scores.error})
    return None if raised.reaches(scores.model) else seen


def _open_question(subject: Subject, scores: Scores, report: Record) -> str | None:
    task, rows, run = subject.task, subject.scored, report.run
    if task is None or rows.predictions is None or run is None:
        return None
    has_room = TELLING_ROWS <= len(rows) <= run.trainable_parameters
    if scores.source == "training" and has_room and scores.is_reference_low:
        return "The model may only have memorised them: validate it on other rows."
    is_single = rows.predictions.shape[1:].numel() == 1 and rows.predictions.min() < 0
    if is_single and task.values == (0, 1) and task.threshold is None and not scores.is_confirmed:
        by_sign = replace(task, threshold=0.0).score(rows.predictions, rows.targets)
        if not scores.reaches(by_sign):
            return (
                "That takes outputs above 0.5 as class 1. Read by their sign they reach only "
                f"{by_sign:.0%}, and need targets of -1 and 1. Log val_acc to show which you do."
            )
    return None
