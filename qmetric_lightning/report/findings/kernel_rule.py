"""A quantum kernel whose values are all alike."""

from qmetric_lightning.report.findings.rule import Certainty, rule
from qmetric_lightning.report.record import Record

LOW_MEAN, HIGH_MEAN = 0.1, 0.99
# A narrow kernel can still work, so the score on new rows decides where there is one: it fails
# below this share of the way from the constant prediction to a perfect one.
FAILING_SHARE = 0.6
MEMORIZED_GAP = 0.15
# Without a score, a typical row's fidelity with its most similar one decides.
LOW_NEAREST = 0.25


@rule("encoding", Certainty.LIKELY, "Scale the inputs, as the message says", despite_learning=True)
def kernel_concentration(report: Record) -> str | None:
    """A kernel machine's mean fidelity is below 0.1 or above 0.99, and it fails on new rows."""
    if not (kernel := report.run and report.run.get("kernel")):
        return None
    score, training, constant = map(kernel.get, ("score", "training_score", "constant_score"))
    if score is not None and score - constant >= FAILING_SHARE * (1 - constant):
        return None
    values = f"Two rows have a fidelity of {kernel['mean']:.3g} ± {kernel['spread']:.2g}"
    scores = " Its score on rows that it was not trained on is not known."
    if score is not None:
        scores = f" It scores {score:.2f} on new rows"
        scores += "." if training is None else f", and {training:.2f} in training."
    if kernel["mean"] > HIGH_MEAN and (score is not None or (training or 0) < 1 - MEMORIZED_GAP):
        return (
            f"{values}, so the model can hardly tell rows apart.{scores} Scale the inputs up until "
            "they turn the encoding's angles by about a radian, or raise C."
        )
    if score is None:
        has_memorized = kernel["nearest"] < LOW_NEAREST
    else:
        has_memorized = training is None or training - score > MEMORIZED_GAP
    if not (kernel["mean"] < LOW_MEAN and has_memorized):
        return None
    return (
        f"{values}, so the kernel is nearly the identity: the model can memorize its training "
        f"rows, and a new row resembles none of them.{scores} Scale the inputs down by a factor "
        "from 0.01 to 0.5, chosen by cross-validation, or use fewer qubits or a shallower "
        "feature map."
    )
