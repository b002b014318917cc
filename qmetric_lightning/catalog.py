"""Each metric's key, names, range and reading. Every view and the docs draw on this one table."""

from dataclasses import dataclass
from typing import Literal

Group = Literal["Circuit", "Feature space", "Training", "Comparison"]


@dataclass(frozen=True)
class MetricInfo:
    """What a reader needs to know about one metric, as plain text."""

    key: str
    acronym: str
    name: str
    group: Group
    range: str
    reading: str


_METRICS = (
    MetricInfo(
        "qce",
        "QCE",
        "Quantum circuit expressibility",
        "Circuit",
        "0.5 to 1",
        "How far apart random parameters put the states. 0.5 means that the parameters do "
        "nothing; most circuits come close to the Haar value, that of entirely random states.",
    ),
    MetricInfo(
        "qcf",
        "QCF",
        "Quantum circuit fidelity",
        "Circuit",
        "0 to 1",
        "How much of the ideal state survives gate noise. Higher is more robust.",
    ),
    MetricInfo(
        "qlr",
        "QLR",
        "Quantum locality ratio",
        "Circuit",
        "0 to 1",
        "The share of gates that act on one qubit. At 1 the circuit cannot entangle.",
    ),
    MetricInfo(
        "qvc",
        "QVC",
        "Quantum volume contribution",
        "Circuit",
        "0 or more",
        "Trainable parameters per qubit and unit of depth. Higher packs more into less circuit.",
    ),
    MetricInfo(
        "eee",
        "EEE",
        "Effective entanglement entropy",
        "Circuit",
        "0 to k bits, for k qubits on the smaller side",
        "How entangled a subsystem is with the other qubits. 0 means not at all.",
    ),
    MetricInfo(
        "qmi",
        "QMI",
        "Quantum mutual information",
        "Circuit",
        "0 to 2k bits, for k qubits on the smaller side",
        "All correlation between two sets of qubits. Between a subsystem and the rest it is "
        "exactly twice EEE.",
    ),
    MetricInfo(
        "vee",
        "VEE",
        "Visible entanglement entropy",
        "Circuit",
        "0 to 1 bit",
        "Entanglement without the gates that cannot change the outputs. At 0 the readout sees "
        "none, whatever EEE is.",
    ),
    MetricInfo(
        "expressibility_kl",
        "KL",
        "Expressibility, equal-width bins",
        "Circuit",
        "0 or more",
        "How unlike entirely random (Haar) states the circuit's are, as the literature reports "
        "it. Lower is more expressive, which need not train better. It goes blind on wide "
        "circuits.",
    ),
    MetricInfo(
        "expressibility_kl_haar_bins",
        "KL-Haar",
        "Expressibility, Haar bins",
        "Circuit",
        "0 to ln(bins)",
        "The same, on bins that random states fill equally, which work at any width. Lower is "
        "more expressive; rank circuits by this one.",
    ),
    MetricInfo(
        "entangling_capability",
        "MW",
        "Entangling capability",
        "Circuit",
        "0 to 1",
        "The mean Meyer-Wallach entanglement under random parameters. 0 means product states only.",
    ),
    MetricInfo(
        "fmcr",
        "FMCR",
        "Feature map compression ratio",
        "Feature space",
        "above 0, up to the input width",
        "Input width over the principal components that the features need. Above 1 the layer "
        "compresses its input; below 1 it spreads it out.",
    ),
    MetricInfo(
        "edqfs",
        "EDQFS",
        "Effective dimension of the quantum feature space",
        "Feature space",
        "1 to the number of features",
        "How many directions share the features' variance. Near 1, the samples lie on a line, "
        "which can be all that a task needs.",
    ),
    MetricInfo(
        "qlad",
        "QLAD",
        "Quantum layer activation diversity",
        "Feature space",
        "0 to (d-1)/d², for d probabilities",
        "How peaked each sample's feature vector is: 0 if uniform, largest if one outcome is "
        "certain. It does not show whether samples differ.",
    ),
    MetricInfo(
        "qlad_across",
        "QLAD-across",
        "Activation diversity across samples",
        "Feature space",
        "0 to (d-1)/d², for d probabilities",
        "How much the features change from sample to sample. It is 0 if they never do, and "
        "small in any model with many features.",
    ),
    MetricInfo(
        "qos",
        "QOS",
        "Quantum output sensitivity",
        "Feature space",
        "0 or more",
        "Squared change of the output per squared change of the input. It depends on the inputs' "
        "scale, so compare it only between runs on the same inputs.",
    ),
    MetricInfo(
        "qgn",
        "QGN",
        "Quantum gradient norm",
        "Training",
        "0 or more",
        "The length of the quantum parameters' gradient. It follows the loss's scale and shrinks "
        "at a minimum, so a small value alone is no fault.",
    ),
    MetricInfo(
        "bpi",
        "BPI",
        "Barren plateau indicator",
        "Training",
        "0 or more",
        "The mean squared component of that gradient. It is small in most runs; whether there is "
        "a plateau, the findings say.",
    ),
    MetricInfo(
        "tsi",
        "TSI",
        "Training stability index",
        "Training",
        "0 or more",
        "Spread of the validation loss over that of the training loss in the last epochs. It is "
        "large if validation is unsteady, or the training loss flat. It rests on few points, so "
        "compare several seeds.",
    ),
    MetricInfo(
        "tei",
        "TEI",
        "Training efficiency index",
        "Training",
        "above 0, or infinity",
        "Epochs to reach the target, per trainable parameter. Lower is faster; infinity means "
        "never.",
    ),
    MetricInfo(
        "rqlsi",
        "RQLSI",
        "Relative quantum layer stability index",
        "Comparison",
        "0 or more",
        "The hybrid model's TSI over the classical one's. Below 1, the hybrid is steadier.",
    ),
    MetricInfo(
        "rqtei",
        "r-QTEI",
        "Relative quantum training efficiency index",
        "Comparison",
        "0 to infinity",
        "The hybrid model's TEI over the classical one's. Below 1, the hybrid needs fewer epochs "
        "per parameter. A smaller model scores worse for the same epochs.",
    ),
)

CATALOG: dict[str, MetricInfo] = {info.key: info for info in _METRICS}
"""Every metric by its key, in the order in which views list them."""
