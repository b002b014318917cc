"""The metrics that accumulate over batches, as TorchMetrics classes.

Any split of the same samples, over batches or over ranks, gives the value that the function in
`qmetric_lightning.functional` gives for all of them at once. Keyword arguments that a class does
not list go to `torchmetrics.Metric`.
"""

from qmetric_lightning.metrics.feature_space import (
    ActivationDiversityAcrossSamples,
    EffectiveDimensionOfQuantumFeatureSpace,
    FeatureMapCompressionRatio,
    QuantumLayerActivationDiversity,
    QuantumOutputSensitivity,
)
from qmetric_lightning.metrics.gradient_metrics import BarrenPlateauIndicator, QuantumGradientNorm
from qmetric_lightning.metrics.states import (
    EffectiveEntanglementEntropy,
    QuantumCircuitExpressibility,
    QuantumCircuitFidelity,
    QuantumMutualInformation,
)

BPI = BarrenPlateauIndicator
EDQFS = EffectiveDimensionOfQuantumFeatureSpace
EEE = EffectiveEntanglementEntropy
FMCR = FeatureMapCompressionRatio
QCE = QuantumCircuitExpressibility
QCF = QuantumCircuitFidelity
QGN = QuantumGradientNorm
QLAD = QuantumLayerActivationDiversity
QLADAcross = ActivationDiversityAcrossSamples
QMI = QuantumMutualInformation
QOS = QuantumOutputSensitivity

__all__ = [
    "BPI",
    "EDQFS",
    "EEE",
    "FMCR",
    "QCE",
    "QCF",
    "QGN",
    "QLAD",
    "QMI",
    "QOS",
    "ActivationDiversityAcrossSamples",
    "BarrenPlateauIndicator",
    "EffectiveDimensionOfQuantumFeatureSpace",
    "EffectiveEntanglementEntropy",
    "FeatureMapCompressionRatio",
    "QLADAcross",
    "QuantumCircuitExpressibility",
    "QuantumCircuitFidelity",
    "QuantumGradientNorm",
    "QuantumLayerActivationDiversity",
    "QuantumMutualInformation",
    "QuantumOutputSensitivity",
]
