"""Whether the model learned."""

from qmetric_lightning.report.curves import finite_curve, is_running
from qmetric_lightning.report.record import Record, Verdict
from qmetric_lightning.report.views.formatting import target_of

# Random features under a trained head commonly halve a loss; a fifth takes real learning.
LEARNED_LOSS_RATIO = 0.2


def judge(report: Record) -> Verdict:
    """The verdict that the record supports."""
    if report.run is None:
        return Verdict(message="Nothing was trained.")
    if is_running(report):
        return Verdict(message="The run has not ended.")
    if success := _success_in_curves(report):
        return Verdict(outcome="learned", message=success)
    return Verdict(message="The predictions were not scored, and the curves show no clear success.")


def has_learned(report: Record) -> bool:
    """Whether the model has learned; while it trains, by its curves so far."""
    if is_running(report):
        return bool(_success_in_curves(report))
    return judge(report).outcome == "learned"


def _success_in_curves(report: Record) -> str | None:
    run = report.run
    if run and run.score_key and run.score_threshold is not None:
        scores = list(finite_curve(report, run.score_key).values())
        sign = 1 if run.score_mode == "max" else -1
        if scores:
            reached = sign * scores[-1] >= sign * run.score_threshold
            return f"It ended at {scores[-1]:.3g}, with {target_of(run)}." if reached else None
    curve = finite_curve(report, "val_loss") or finite_curve(report, "train_loss")
    losses = list(curve.values())
    if losses and 0 <= losses[-1] < LEARNED_LOSS_RATIO * losses[0]:
        return f"The loss fell from {losses[0]:.3g} to {losses[-1]:.3g}."
    return None
