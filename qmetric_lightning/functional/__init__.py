"""Every metric as a plain function on tensors, arrays or lists.

Results are detached float64 tensors. An undefined value is NaN, never 0, and input of the wrong
shape or kind raises a ValueError.
"""

from qmetric_lightning.functional.diversity import qlad, qlad_across
from qmetric_lightning.functional.entanglement import eee, eee_and_qmi, pairwise_qmi, qmi, vee
from qmetric_lightning.functional.fidelity import haar_qce, qce, qcf
from qmetric_lightning.functional.fisher import effective_dimension, quantum_fisher_information
from qmetric_lightning.functional.gradients import bpi, qgn
from qmetric_lightning.functional.haar_divergence import (
    expressibility_kl,
    expressibility_kl_haar_bins,
)
from qmetric_lightning.functional.kernels import (
    geometric_difference,
    kernel_concentration,
    target_alignment,
)
from qmetric_lightning.functional.meyer_wallach import entangling_capability, meyer_wallach
from qmetric_lightning.functional.sensitivity import qos
from qmetric_lightning.functional.spectrum import (
    edqfs,
    edqfs_from_spectrum,
    feature_projection,
    feature_spectrum,
    fmcr,
    fmcr_from_spectrum,
)
from qmetric_lightning.functional.structure import qlr, qvc
from qmetric_lightning.functional.training import rqlsi, rqtei, tei, tsi

__all__ = [
    "bpi",
    "edqfs",
    "edqfs_from_spectrum",
    "eee",
    "eee_and_qmi",
    "effective_dimension",
    "entangling_capability",
    "expressibility_kl",
    "expressibility_kl_haar_bins",
    "feature_projection",
    "feature_spectrum",
    "fmcr",
    "fmcr_from_spectrum",
    "geometric_difference",
    "haar_qce",
    "kernel_concentration",
    "meyer_wallach",
    "pairwise_qmi",
    "qce",
    "qcf",
    "qgn",
    "qlad",
    "qlad_across",
    "qlr",
    "qmi",
    "qos",
    "quantum_fisher_information",
    "qvc",
    "rqlsi",
    "rqtei",
    "target_alignment",
    "tei",
    "tsi",
    "vee",
]
