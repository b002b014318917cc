"""Every Metric class, with data and the plain function that it must agree with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from qmetric_lightning import functional as F
from qmetric_lightning import metrics as M

SAMPLES = 24


@dataclass(frozen=True)
class Case:
    build: Callable
    reference: Callable
    data: torch.Tensor
    calls: Callable = lambda batch: [(batch,)]
    """The arguments of each update that a batch stands for."""

    def feed(self, method, batch):
        return [method(*arguments) for arguments in self.calls(batch)]

    def expected(self, rows=slice(None)):
        return float(self.reference(self.data[rows]))


def normal(columns, dtype=torch.float32):
    return torch.randn(SAMPLES, columns, dtype=dtype, generator=torch.Generator().manual_seed(0))


def states(n_qubits):
    return torch.nn.functional.normalize(normal(2**n_qubits, torch.complex64))


def bumpy(x):
    return torch.sin(40 * x).prod(1)


def with_noisy(ideal):
    weight = ideal[:, :1, None].abs()
    return ideal, weight * ideal[:, :, None] * ideal[:, None].conj() + (1 - weight) * torch.eye(
        4, device=ideal.device
    ) / 4


def over_steps(function):
    return lambda steps: torch.stack([function(step) for step in steps]).mean()


def one_step_a_row(batch):
    return [(step,) for step in batch]


# Fewer columns than samples end as moments, more stay rows, and 16 change over on the way.
_FEATURES = {width: normal(width) * torch.linspace(0.1, 1, width) + 100 for width in (4, 16, 50)}
CASES = {
    "qos": Case(M.QOS, partial(F.qos, bumpy), normal(3).double(), lambda x: [(bumpy, x)]),
    "qos-sampled": Case(
        partial(M.QOS, 0.1, 7, directions=1),
        partial(F.qos, bumpy, epsilon=0.1, seed=7, directions=1),
        normal(3).double(),
        lambda x: [(bumpy, x)],
    ),
    "qlad": Case(M.QLAD, F.qlad, normal(8)),
    "qlad_across": Case(M.QLADAcross, F.qlad_across, _FEATURES[4]),
    **{f"edqfs-{width}": Case(M.EDQFS, F.edqfs, data) for width, data in _FEATURES.items()},
    "fmcr": Case(partial(M.FMCR, 3, 0.8), lambda x: F.fmcr(x, 3, 0.8), _FEATURES[16]),
    **{f"qce-{n}": Case(M.QCE, F.qce, states(n)) for n in (2, 4, 6)},
    "qcf": Case(M.QCF, lambda x: F.qcf(*with_noisy(x)), states(2), lambda x: [with_noisy(x)]),
    "eee": Case(partial(M.EEE, [1]), lambda x: F.eee(x, [1]), states(3)),
    "qmi": Case(partial(M.QMI, [2], [0]), lambda x: F.qmi(x, [2], [0]), states(3)),
    "qgn": Case(M.QGN, over_steps(F.qgn), normal(5) * 1e-25, one_step_a_row),
    "bpi": Case(M.BPI, over_steps(F.bpi), normal(5) * 1e-25, one_step_a_row),
}
