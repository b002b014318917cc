"""Whether the model learned."""

from qmetric_lightning.report.curves import finite_curve, is_running
from qmetric_lightning.report.outcome import CLEAR_SHARE, Scores
from qmetric_lightning.report.record import Record, Verdict
from qmetric_lightning.report.views.formatting import target_of

# Random features under a trained head commonly halve a loss; a fifth takes real learning.
LEARNED_LOSS_RATIO = 0.2
# Of the way from the constant to a perfect score.
_NEARLY_ALL = 0.85


def judge(report: Record) -> Verdict:
    """The verdict that the record supports."""
    if report.run is None:
        return Verdict(message="Nothing was trained.")
    if is_running(report):
        return Verdict(message="The run has not ended.")
    if scores := report.run.scores:
        remark = scores.objection or scores.open_question or open_gap(scores)
        if (targets := report.run.get("traced", {}).get("targets", 1)) > 1:
            remark = f"That is on the hardest of its {targets} targets. {remark}"
        return Verdict(outcome=scores.outcome, message=f"{_comparison(scores)} {remark}".strip())
    # Reports from before the scores, and those of a single monitor, have only their curves.
    if not report.run.unscored and (success := _reached_target(report)):
        return Verdict(outcome="learned", message=success)
    return Verdict(message=report.run.unscored or "The predictions were not scored.")


def score_text(scores: Scores, score: float | None) -> str:
    """A score in the metric of `scores`, such as "93%" or "R² 0.81"."""
    if score is None:
        return "an unknown score"
    if scores.metric == "loss":
        return f"a loss of {-score:.3g}"
    if scores.metric == "R²":
        return f"R² {'≤ -1' if score <= -1 else format(round(score, 2) + 0.0, '.2f')}"
    return f"{score:.0%}"


def _comparison(scores: Scores) -> str:
    model, constant = (score_text(scores, each) for each in (scores.model, scores.constant))
    if scores.metric == "loss":
        best = "ideal outputs" if scores.ceiling == scores.reference else "the best trial"
        return (
            f"It reaches {model}, between {constant} at untrained weights and "
            f"{score_text(scores, scores.ceiling)} for {best}."
        )
    metric = "" if scores.metric == "R²" else f" {scores.metric}"
    message = (
        f"It reaches {model}{metric} on {scores.rows:,} {scores.source} rows, where a constant "
        f"reaches {constant} and {scores.reference_model} {score_text(scores, scores.reference)}."
    )
    if scores.outcome != "learned" and scores.ceiling > (scores.reference or 0) + scores.error:
        rows = "training" if scores.ceiling == scores.within_training else "validation"
        best = f"Cross-validated on the {rows} rows alone, a classical model"
        score = scores.ceiling if rows == "training" else scores.within_validation
        if scores.ceiling == scores.best_trial:
            best, score = "The best trial", scores.best_trial
        message += f" {best} reaches {score_text(scores, score)}."
    return message


def open_gap(scores: Scores) -> str:
    """What a verdict leaves open, though nothing speaks against it."""
    if scores.outcome == "unknown":
        return "So few rows cannot tell."
    if (
        scores.outcome != "learned"
        or scores.metric == "loss"
        or scores.share(scores.model, 1.0) >= CLEAR_SHARE
    ):
        return ""
    if 1 - scores.model - scores.error > 2 * (1 - scores.ceiling):
        return "Its error is over twice the classical one, so there is room to improve."
    return (
        "The classical models fall short too. Unless the targets are noisy, more may be possible: "
        "check how the rows and targets were prepared."
    ) * (scores.share(scores.ceiling, 1.0) < _NEARLY_ALL)


def has_learned(report: Record) -> bool:
    """Whether the model has learned; with no verdict, whether it looks so."""
    if (outcome := judge(report).outcome) != "unknown":
        return outcome == "learned"
    run, is_reached = report.run, _reached_target(report)
    if run and run.scores and run.scores.open_question:
        return True
    if is_reached is not None:
        return bool(is_reached)
    losses = list((finite_curve(report, "val_loss") or finite_curve(report, "train_loss")).values())
    return bool(losses) and 0 <= losses[-1] < LEARNED_LOSS_RATIO * losses[0]


def _reached_target(report: Record) -> str | None:
    """A sentence if the logged score ends at its target, "" if not, and None without one."""
    run = report.run
    if not run or run.score_threshold is None:
        return None
    for last in list(finite_curve(report, run.score_key or "").values())[-1:]:
        is_reached = (last - run.score_threshold) * (1 if run.score_mode == "max" else -1) >= 0
        return f"It ended at {last:.3g}, with {target_of(run)}." * is_reached
    return None
