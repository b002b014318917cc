"""What is said of a failure that no other rule explains."""

from itertools import pairwise

from qmetric_lightning.report.findings.failure import SHAPING, Failure
from qmetric_lightning.report.findings.rule import Certainty, Found, rule
from qmetric_lightning.report.record import Stage
from qmetric_lightning.report.views.formatting import count_of

_FEW_STEPS = 32
_STEPS: tuple[tuple[str, str, Stage], ...] = (
    ("inputs", "the inputs", "data"),
    ("circuit_inputs", "the circuit's inputs", "front"),
    ("states", "the encoded states", "encoding"),
    ("outputs", "the circuit's outputs", "circuit"),
    ("predictions", "the predictions", "head"),
)


@rule("circuit", Certainty.UNEXPLAINED, "Run `troubleshoot`, which tries your whole module")
def unexplained(failure: Failure) -> Found | None:
    """The model has not learned, and no cause was found. The stage is where the signal drops."""
    if failure.mends("usual_optimizer") and not (failure.fits_training or failure.has_good_weights):
        return None
    signal, message = failure.run.signal, "No check or trial found the cause."
    steps = [(signal[key], words, stage) for key, words, stage in _STEPS if key in signal]
    stage = None
    if len(steps) > 1:
        scores = ", ".join(f"{failure.signal_text(score)} on {words}" for score, words, _ in steps)
        message += f" A classical model reaches {scores}."
        steps.append((failure.scores.model, "", "head"))
        stage = max(pairwise(steps), key=lambda pair: pair[0][0] - pair[1][0])[1][2]
        if stage == "head" and SHAPING.issuperset(failure.traced("last_operations", ["untraced"])):
            stage = "readout" if failure.layers else stage
    if not failure.run.trials and 0 < failure.run.steps < _FEW_STEPS:
        stage = "optimizer"
        message += f" It had only {count_of(failure.run.steps, 'step')}: train for longer first."
    if tried := failure.ruled_out():
        message += f" It did not learn in these trials: {'; '.join(tried)}."
    return Found(f"{message} troubleshoot() tries changes to your whole module.", stage=stage)
