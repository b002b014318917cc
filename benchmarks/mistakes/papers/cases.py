"""Model-written reproductions of papers: runs that fail, and awkward runs that are healthy.

Each family is a LightningModule that trains well. A mistake is a subclass that changes one
setting or one method, and its fix is the parent class. Stages are model-labelled.
"""

import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from math import pi

import lightning as L
import numpy as np
import pennylane as qml
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import efficient_su2, real_amplitudes
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from sklearn.datasets import load_digits
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import accelerate

CASES = {}


@dataclass
class Case:
    """A run as first written (`wrong`) and after its one fix (`right`)."""

    wrong: type
    right: type
    stages: tuple
    epochs: int
    mendable: bool

    def build(self, fixed, seed):
        kind = self.right if fixed else self.wrong
        train, val = kind.split(np.random.default_rng(seed))
        torch.manual_seed(seed)
        order = torch.Generator().manual_seed(seed)
        return (
            kind(),
            DataLoader(TensorDataset(*train), kind.batch, kind.shuffle, generator=order),
            DataLoader(TensorDataset(*val), 256) if val else None,
        )

    def score(self, module, fixed, seed):
        _, val = (self.right if fixed else self.wrong).split(np.random.default_rng(seed))
        was_training = module.training
        module.eval()
        with torch.no_grad(), torch.random.fork_rng():
            torch.manual_seed(seed)
            value = float(module.quality(*(val or ())))
        module.train(was_training)
        return value

    def chance(self, seed):
        return float(self.right.chance())


def mistake(stages, mendable=None):
    """Register a subclass as a mistake whose fix is its parent."""
    stages = tuple(stages.split())
    if mendable is None:
        mendable = stages[0] not in ("data", "loss", "device")

    def register(kind):
        CASES[snake(kind)] = Case(kind, kind.__base__, stages, kind.epochs, mendable)
        return kind

    return register


def healthy(kind):
    CASES[snake(kind)] = Case(kind, kind, (), kind.epochs, True)
    return kind


def snake(kind):
    return re.sub(r"(?<!^)(?=[A-Z])", "_", kind.__name__).lower()


def variant(parent, name="", **settings):
    return type(name or parent.__name__, (parent,), {"__module__": __name__, **settings})


def slip(name, stages, parent, mendable=None, **settings):
    """Register a mistake that is one wrong setting."""
    mistake(stages, mendable)(variant(parent, name, **settings))


def tensor(a):
    a = np.asarray(a)
    return torch.tensor(a, dtype=torch.long if a.dtype.kind in "ib" else torch.float32)


@cache
def digits():
    return load_digits(return_X_y=True)


def depolarizing(p):
    if not p:
        return None
    model = NoiseModel()
    model.add_all_qubit_quantum_error(depolarizing_error(p, 2), ["cx"])
    return model


def pl_layer(n, depth=2, axis="Y", read=None, uploads=1, shots=None, link=qml.CNOT):
    @qml.qnode(qml.device("default.qubit", wires=n), interface="torch")
    def circuit(inputs, weights):
        for block in range(uploads):
            qml.AngleEmbedding(inputs, range(n), rotation=axis)
            qml.StronglyEntanglingLayers(weights[block], range(n), imprimitive=link)
        return [qml.expval(qml.PauliZ(i)) for i in read or range(n)]

    shapes = {"weights": (uploads, depth, n, 3)}
    layer = qml.qnn.TorchLayer(circuit, shapes, lambda w: nn.init.normal_(w, std=0.3))
    return accelerate(layer, shots=shots)


def pauli_z(n, wires):
    return SparsePauliOp.from_sparse_list([("Z" * len(wires), wires, 1)], n)


def qk_layer(n, reps=2, input_gradients=True, read=None, noise=0, shots=None):
    x, circuit = ParameterVector("x", n), QuantumCircuit(n)
    for i in range(n):
        circuit.ry(x[i], i)
    ansatz = real_amplitudes(n, reps=reps)
    qnn = EstimatorQNN(
        circuit=circuit.compose(ansatz),
        observables=[pauli_z(n, wires) for wires in read or [[i] for i in range(n)]],
        input_params=list(x),
        weight_params=list(ansatz.parameters),
        input_gradients=input_gradients,
    )
    return accelerate(TorchConnector(qnn), noise=depolarizing(noise), shots=shots)


class Supervised(L.LightningModule):
    """Cross-entropy and balanced accuracy with `classes`; otherwise MSE and R²."""

    epochs, batch, lr, decay, shuffle = 15, 32, 0.03, 0.0, True
    size, classes, flips, noise, shots = 600, 0, 0.0, 0, None

    @classmethod
    def split(cls, rng):
        x, y = cls.rows(rng)
        if cls.flips:
            y = np.where(rng.random(len(y)) < cls.flips, rng.integers(cls.classes, size=len(y)), y)
        x, y, cut = tensor(x), tensor(y), len(y) * 2 // 3
        return (x[:cut], y[:cut]), (x[cut:], y[cut:])

    @classmethod
    def chance(cls):
        return 1 / cls.classes if cls.classes else 0.0

    def criterion(self, out, y):
        return F.cross_entropy(out, y) if self.classes else F.mse_loss(out, y)

    def training_step(self, batch, _):
        loss = self.criterion(self(*batch[:-1]), batch[-1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.log("val_loss", self.criterion(self(*batch[:-1]), batch[-1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr, weight_decay=self.decay)

    def quality(self, x, y):
        out = self(x)
        return balanced_accuracy_score(y, out.argmax(1)) if self.classes else r2_score(y, out)


class Variational(L.LightningModule):
    """No targets: the loader only counts the steps."""

    epochs, batch, lr, shuffle, noise, shots = 15, 1, 0.05, False, 0, None

    @classmethod
    def split(cls, rng):
        return (torch.zeros(20, 1),), None

    @classmethod
    def chance(cls):
        return 0.0

    def training_step(self, batch, _):
        loss = self.cost()
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


# Quanvolution


@healthy
class Quanvolution(Supervised):
    classes, size, epochs, lr = 10, 1200, 15, 0.02
    scale, stride, features = pi / 16, 2, 64

    @classmethod
    def rows(cls, rng):
        x, y = digits()
        pick = rng.permutation(len(y))[: cls.size]
        return x[pick].reshape(-1, 1, 8, 8), y[pick]

    def __init__(self):
        super().__init__()
        self.filter = pl_layer(4, 1, shots=self.shots, link=qml.CZ)
        self.head = nn.Linear(self.features, 10)

    def maps(self, x):
        patches = F.unfold(x * self.scale, 2, stride=self.stride).transpose(1, 2)
        return self.filter(patches.reshape(-1, 4)).reshape(len(x), -1, 4)

    def forward(self, x):
        return self.head(self.maps(x).flatten(1))


slip("QuanvolutionRawPixelsTimesPi", "encoding", Quanvolution, scale=pi)
slip("QuanvolutionStrideSkipsPixels", "front encoding", Quanvolution, stride=6, features=16)
healthy(variant(Quanvolution, "QuanvolutionNoisyLabels", flips=0.2, lr=0.005, size=1790))
healthy(variant(Quanvolution, "QuanvolutionOnShots", shots=256, epochs=10))


@mistake("head")
class QuanvolutionGlobalAveragePool(Quanvolution):
    features = 4

    def forward(self, x):
        return self.head(self.maps(x).mean(1))


@mistake("head")
class QuanvolutionPatchesMixedAcrossBatch(Quanvolution):
    def forward(self, x):
        return self.head(self.maps(x).transpose(0, 1).reshape(len(x), -1))


@mistake("data")
class QuanvolutionValidationMirrored(Quanvolution):
    @classmethod
    def split(cls, rng):
        train, (x, y) = super().split(rng)
        return train, (x.flip(-1), y)


@mistake("data")
class QuanvolutionSubsetOfSortedFolder(Quanvolution):
    @classmethod
    def split(cls, rng):
        (x, y), val = super().split(rng)
        first = y.argsort(stable=True)[:250]
        return (x[first], y[first]), val


@mistake("head")
class QuanvolutionPatchIndexOverwritten(Quanvolution):
    def forward(self, x):
        maps = self.maps(x)
        out = torch.zeros_like(maps)
        for row in range(4):
            for column in range(4):
                out[:, row] = maps[:, 4 * row + column]
        return self.head(out.flatten(1))


# Transfer learning with a dressed circuit


@healthy
class Transfer(Supervised):
    classes, size, epochs, lr = 6, 1020, 10, 0.02
    qubits, read, gain = 4, None, 1.0

    @classmethod
    def rows(cls, rng):
        x, y = digits()
        pick = rng.permutation(np.flatnonzero(y < cls.classes))[: cls.size]
        return x[pick] / 16, y[pick]

    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(64, 24).requires_grad_(False)
        source = tensor(digits()[0][::3] / 16)
        axes = torch.linalg.svd(source - source.mean(0), full_matrices=False).Vh[:24]
        self.backbone.load_state_dict({"weight": axes, "bias": -axes @ source.mean(0)})
        self.reduce = nn.Sequential(nn.Linear(24, self.qubits), nn.Tanh())
        self.circuit = pl_layer(self.qubits, 2, read=self.read, shots=self.shots, link=qml.CZ)
        self.head = nn.Linear(len(self.read or range(self.qubits)), self.classes)

    def forward(self, x):
        return self.head(self.circuit(self.reduce(self.backbone(x * self.gain)) * pi / 2))


slip("TransferFeaturesSaturateTanh", "front", Transfer, gain=255.0)
slip("TransferOneQubitReadForSixClasses", "readout", Transfer, read=(0,))
slip("TransferWeightDecayFromAdamw", "optimizer", Transfer, decay=0.2)
slip("TransferFineTuningRateOnNewLayers", "optimizer", Transfer, lr=0.001)
healthy(variant(Transfer, "TransferOnShots", shots=128))


@mistake("optimizer")
class TransferEpochScheduleSteppedPerBatch(Transfer):
    every = 5

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, self.every, 0.5)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@mistake("loss head", mendable=True)
class TransferNllOnRawLogits(Transfer):
    def criterion(self, out, y):
        return F.nll_loss(out, y)  # raw logits where log-probabilities are expected


@mistake("data")
class TransferClassIndicesDifferBySplit(Transfer):
    @classmethod
    def split(cls, rng):
        train, (x, y) = super().split(rng)
        return train, (x, torch.tensor([0, 1, 2, 5, 3, 4])[y])


# Quantum convolutional network


@healthy
class Qcnn(Supervised):
    classes, epochs, lr = 2, 15, 0.05
    read, scale, blur, pooled = 3, 1.0, 0.25, True

    @classmethod
    def rows(cls, rng):
        top, bottom = rng.integers(2, size=(2, cls.size))
        image = np.stack([top, top, bottom, bottom], 1)  # the label: are the two rows alike?
        return image * pi * 0.8 + rng.normal(0, cls.blur, image.shape), top == bottom

    def __init__(self):
        super().__init__()
        x, w, circuit = ParameterVector("x", 4), ParameterVector("w", 25), QuantumCircuit(4)
        angles = iter(w)
        for i in range(4):
            circuit.ry(x[i] * self.scale, i)
        for a, b in [(0, 1), (2, 3), (0, 1), (2, 3), (1, 3)]:
            circuit.ry(next(angles), a)
            circuit.ry(next(angles), b)
            if self.pooled or (a, b) != (1, 3):
                circuit.cx(a, b)
            circuit.ry(next(angles), a)
            circuit.ry(next(angles), b)
            circuit.rz(next(angles), a)
        qnn = EstimatorQNN(
            circuit=circuit,
            observables=pauli_z(4, [self.read]),
            input_params=list(x),
            weight_params=list(w),
        )
        self.qnn = accelerate(TorchConnector(qnn), noise=depolarizing(self.noise), shots=self.shots)

    def forward(self, x):
        return self.qnn(x).squeeze(1)

    def criterion(self, out, y):
        return F.mse_loss(out, 2.0 * y - 1)

    def quality(self, x, y):
        return balanced_accuracy_score(y, self(x) > 0)


slip("QcnnReadsPooledAwayQubit", "readout", Qcnn, read=0)
slip("QcnnPoolingLacksEntangler", "circuit", Qcnn, pooled=False)
slip("QcnnAnglesScaledTwice", "encoding", Qcnn, scale=2.5)
slip("QcnnNoisyDeviceWithShots", "device", variant(Qcnn, shots=32), noise=0.35)
healthy(variant(Qcnn, "QcnnNoisyLabels", flips=0.35))
healthy(variant(Qcnn, "QcnnBlurredImages", blur=0.6))
healthy(variant(Qcnn, "QcnnMildGateNoise", noise=0.02))


@mistake("loss data")
class QcnnZeroOneTargetsForSignOutput(Qcnn):
    def criterion(self, out, y):
        return F.mse_loss(out, y.float())


# Recurrent models


@healthy
class Qlstm(Supervised):
    epochs, batch, size, lr = 25, 64, 600, 0.04
    jitter = 0.1

    @classmethod
    def rows(cls, rng):
        t = np.arange(cls.size + 5)
        s = 0.8 * np.sin(0.9 * t) + 0.4 * np.sin(0.37 * t) + rng.normal(0, cls.jitter, len(t))
        windows = np.lib.stride_tricks.sliding_window_view(s, 6)
        return windows[:, :5, None], windows[:, 5]

    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Linear(4, 3), nn.Linear(3, 1)
        self.gates = nn.ModuleList(pl_layer(3, 1) for _ in range(4))
        self.out = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))

    def cell(self, x, h, c):
        v = self.mix(torch.cat([x, h], 1))
        f, i, g, o = (out(gate(v)) for gate, out in zip(self.gates, self.out, strict=True))
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def forward(self, x):
        h = c = x.new_zeros(len(x), 3)
        for step in x.unbind(1):
            h, c = self.cell(step, h, c)
        return self.head(h).squeeze(1)


healthy(variant(Qlstm, "QlstmNoisySeries", jitter=0.4))


@mistake("front head")
class QlstmStateResetEveryStep(Qlstm):
    def forward(self, x):
        for step in x.unbind(1):
            h, _ = self.cell(step, x.new_zeros(len(x), 3), x.new_zeros(len(x), 3))
        return self.head(h).squeeze(1)


@mistake("loss")
class QlstmTargetBroadcast(Qlstm):
    def criterion(self, out, y):
        return ((out - y[:, None]) ** 2).mean()


@mistake("head")
class QlstmSigmoidOnSignedSeries(Qlstm):
    def forward(self, x):
        return super().forward(x).sigmoid()


@healthy
class Recurrent(Supervised):
    """A Qiskit cell that learns a weighted sum over a sequence."""

    epochs, unit, target_unit, take = 15, 1.0, 1.0, -1

    @classmethod
    def rows(cls, rng):
        x = rng.uniform(-1, 1, (cls.size, 4))
        y = x @ [0.7, 0.8, 0.9, 1.0] + rng.normal(0, 0.1, cls.size)
        return x[..., None] * cls.unit, y * cls.target_unit

    def __init__(self):
        super().__init__()
        self.mix, self.cell, self.head = nn.Linear(4, 3), qk_layer(3, 1), nn.Linear(3, 1)

    def forward(self, x):
        states = [x.new_zeros(len(x), 3)]
        for step in x.unbind(1):
            states.append(self.cell(self.mix(torch.cat([step, states[-1]], 1))))
        return self.head(states[self.take]).squeeze(1)


slip("RecurrentHeadOnEarlyState", "head", Recurrent, take=2)
slip("RecurrentTargetsInRawUnits", "head data", Recurrent, target_unit=40.0)
slip("RecurrentInputsInRawUnits", "encoding front", Recurrent, unit=255.0)


@mistake("data")
class RecurrentTargetsOffByOneRow(Recurrent):
    @classmethod
    def rows(cls, rng):
        s = rng.uniform(-1, 1, cls.size + 4)
        x = np.lib.stride_tricks.sliding_window_view(s, 4)
        return x[:-1, :, None], x[1:] @ [0.7, 0.8, 0.9, 1.0] + rng.normal(0, 0.1, cls.size)


@healthy
class RecurrentCounts(Recurrent):
    @classmethod
    def rows(cls, rng):
        counts = rng.poisson(rng.gamma(3, 1, (cls.size, 1)), (cls.size, 5))
        return np.log1p(counts[:, :4, None]) - 1.2, counts[:, 4] / 3


# Siamese network


@healthy
class Siamese(Supervised):
    classes, size, epochs, lr = 2, 1200, 12, 0.02
    margin, same_share, kinds = 1.2, 0.5, 4

    @classmethod
    def rows(cls, rng):
        x, y = digits()
        same = rng.random(cls.size) < cls.same_share
        a = rng.integers(cls.kinds, size=cls.size)
        b = np.where(same, a, (a + rng.integers(1, cls.kinds, cls.size)) % cls.kinds)
        pool = np.array([np.flatnonzero(y == k)[:170] for k in range(cls.kinds)])
        return x[pool[np.stack([a, b], 1), rng.integers(170, size=(cls.size, 2))]] / 16 - 0.3, same

    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(64, 3), pl_layer(3))

    def forward(self, x):
        return F.pairwise_distance(self.tower(x[:, 0]), self.tower(x[:, 1]))

    def criterion(self, d, y):
        return (y * d**2 + (1 - y) * F.relu(self.margin - d) ** 2).mean()

    def quality(self, x, y):
        return balanced_accuracy_score(y, self(x) < 0.6)


healthy(variant(Siamese, "SiameseFewMatches", same_share=0.15))
healthy(variant(Siamese, "SiameseNoisyPairs", flips=0.2))


@mistake("loss data")
class SiameseLabelConventionSwapped(Siamese):
    def criterion(self, d, y):
        return super().criterion(d, 1 - y)


@mistake("data")
class SiameseTrainedOnMatchesOnly(Siamese):
    @classmethod
    def split(cls, rng):
        (x, y), val = super().split(rng)
        return (x[y == 1], y[y == 1]), val


# Physics-informed network


@healthy
class Pinn(Supervised):
    """Solves u' = 4 cos(4t) with u(0) = `start`; the exact solution only scores it."""

    epochs, size, lr, span, reach, start, anchor, scale = 30, 300, 0.03, 3.0, 1.0, 0.5, 1.0, 1.0
    uploads = 3

    @classmethod
    def split(cls, rng):
        t = tensor(rng.uniform(0, cls.span * cls.reach, (200, 1)))
        grid = torch.linspace(0, cls.span, 100)[:, None]
        return (t,), (grid, torch.sin(4 * grid[:, 0]) + cls.start)

    def __init__(self):
        super().__init__()
        self.circuit, self.head = pl_layer(2, 1, uploads=self.uploads), nn.Linear(2, 1)

    def forward(self, t):
        return self.head(self.circuit(self.scale * t.expand(-1, 2))).squeeze(1)

    def slope(self, t):
        return (self(t + 0.02) - self(t - 0.02)) / 0.04

    def training_step(self, batch, _):
        (t,) = batch
        residual = self.slope(t) - 4 * torch.cos(4 * t[:, 0])
        boundary = self(t.new_zeros(1, 1)) - self.start
        return residual.square().mean() + self.anchor * boundary.square().mean()


slip("PinnBoundaryTermLeftOut", "loss", Pinn, anchor=0.0)
slip("PinnCollocationCoversPartOfDomain", "data", Pinn, reach=0.3)
slip("PinnTooFewUploadsForFrequency", "encoding circuit", Pinn, uploads=1)


@healthy
class PinnAutograd(Pinn):
    graph = True

    def slope(self, t):
        t = t.clone().requires_grad_()
        return torch.autograd.grad(self(t).sum(), t, create_graph=self.graph)[0][:, 0]


slip("PinnDerivativeWithoutGraph", "loss", PinnAutograd, graph=False)


@mistake("loss")
class PinnChainRuleFactorLost(Pinn):
    def slope(self, t):
        return super().slope(t) * self.span  # the slope in t / span, used as the slope in t


# Multi-task heads


@healthy
class MultiTask(Supervised):
    weights, epochs, read = (1.0, 1.0), 20, None

    @classmethod
    def rows(cls, rng):
        x = rng.uniform(-1, 1, (cls.size, 6))
        y = np.stack([np.sin(2 * x[:, 0] + x[:, 1]), x[:, 2] - x[:, 3] + 0.5 * x[:, 4]], 1)
        return x, y + rng.normal(0, 0.1, y.shape)

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(6, 3), qk_layer(3, read=self.read))
        width = len(self.read or range(3))
        self.first, self.second = nn.Linear(width, 1), nn.Linear(width, 1)

    def forward(self, x):
        z = self.trunk(x)
        return torch.cat([self.first(z), self.second(z)], 1)

    def criterion(self, out, y):
        return ((out - y).square().mean(0) * y.new_tensor(self.weights)).sum()


slip("MultiTaskOneLossSwampsTheOther", "loss", MultiTask, weights=(1e4, 1.0))
slip("MultiTaskDefaultParityObservable", "readout", MultiTask, read=[[0, 1, 2]])


@mistake("head")
class MultiTaskFirstHeadCalledTwice(MultiTask):
    def forward(self, x):
        z = self.trunk(x)
        return torch.cat([self.first(z), self.first(z)], 1)


@mistake("optimizer front")
class MultiTaskFreezeCatchesNewLayer(MultiTask):
    def __init__(self):
        super().__init__()
        for name, p in self.named_parameters():
            p.requires_grad = not name.startswith("trunk.0")


@mistake("data")
class MultiTaskMissingTargetsFilledWithZero(MultiTask):
    missing = 0.7

    @classmethod
    def split(cls, rng):
        (x, y), val = super().split(rng)
        return (x, y * tensor(rng.random(y.shape) > cls.missing)), val


@mistake("loss")
class MultiTaskLossOverwrittenInLoop(MultiTask):
    def criterion(self, out, y):
        for task in range(2):
            loss = F.mse_loss(out[:, task], y[:, task])
        return loss


@healthy
class MultiTaskRatings(MultiTask):
    @classmethod
    def rows(cls, rng):
        x, y = super().rows(rng)
        return x, np.clip(np.round(3 + 1.2 * y + rng.normal(0, 0.7, y.shape)), 1, 5)


# Circuits side by side, in series, in ensembles and with residual paths


@healthy
class SideBySide(Supervised):
    starts, scale, axes = (0, 2), 1.0, "YY"

    @classmethod
    def rows(cls, rng):
        x = rng.uniform(-1.5, 1.5, (cls.size, 4))
        y = np.sin(x[:, 0]) * np.cos(x[:, 1]) + np.sin(x[:, 3]) * np.cos(x[:, 2])
        return x, y + rng.normal(0, 0.1, cls.size)

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(pl_layer(2, 3, axis) for axis in self.axes)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        pairs = zip(self.branches, self.starts, strict=True)
        z = [branch(x[:, i : i + 2] * self.scale) for branch, i in pairs]
        return self.head(torch.cat(z, 1)).squeeze(1)


slip("SideBySideSameSliceTwice", "front encoding", SideBySide, starts=(0, 0))
slip("SideBySidePhaseEncodingWithoutHadamard", "encoding", SideBySide, axes="YZ")
slip("SideBySideAnglesWrapRound", "encoding", SideBySide, scale=2.4)
healthy(variant(SideBySide, "SideBySideFewRows", size=90, epochs=60))


@mistake("data")
class SideBySideSourcesJoinedInWrongOrder(SideBySide):
    @classmethod
    def rows(cls, rng):
        x, y = super().rows(rng)
        return np.hstack([x[:, :2], rng.permutation(x[:, 2:])]), y


@healthy
class Series(Supervised):
    through, link, epochs = True, 1.5, 20

    @classmethod
    def rows(cls, rng):
        x = rng.normal(size=(cls.size, 6))
        y = np.tanh(x[:, 0] - x[:, 1]) + 0.5 * x[:, 2] + 0.4 * x[:, 5]
        return x, y + rng.normal(0, 0.15, cls.size)

    def __init__(self):
        super().__init__()
        self.front, self.first = nn.Linear(6, 3), qk_layer(3, 1, shots=self.shots)
        self.second = qk_layer(3, 1, self.through, noise=self.noise, shots=self.shots)
        self.head = nn.Linear(3, self.classes or 1)

    def forward(self, x):
        return self.head(self.second(self.first(self.front(x) / 2) * self.link)).squeeze(1)


slip("SeriesSecondCircuitBlocksGradients", "circuit front", Series, through=False)
slip("SeriesTooFewShots", "device", Series, shots=1)
slip("SeriesRateTooHigh", "optimizer", Series, lr=0.5)


@mistake("encoding head")
class SeriesLinkBinarised(Series):
    def forward(self, x):
        bits = (self.first(self.front(x) / 2) > 0).float()
        return self.head(self.second(bits * self.link)).squeeze(1)


@healthy
class SeriesRareEvents(Series):
    classes, size, epochs, batch = 2, 2400, 8, 128

    @classmethod
    def rows(cls, rng):
        x, y = super().rows(rng)
        return x, y + rng.normal(0, 0.5, cls.size) > 1.9

    def criterion(self, out, y):
        return F.cross_entropy(out, y, out.new_tensor([1.0, 20.0]))


@mistake("loss")
class SeriesClassWeightsAreFrequencies(SeriesRareEvents):
    def criterion(self, out, y):
        return F.cross_entropy(out, y, out.new_tensor([0.95, 0.05]))


@healthy
class Ensemble(Supervised):
    classes, holder = 3, nn.ModuleList

    @classmethod
    def rows(cls, rng):
        x = rng.normal(size=(cls.size, 6))
        return x, (x[:, :3] + 0.5 * x[:, 3:] + rng.normal(0, 0.15, (cls.size, 3))).argmax(1)

    def __init__(self):
        super().__init__()
        self.members = self.holder(nn.Sequential(nn.Linear(6, 2), pl_layer(2)) for _ in range(3))
        self.vote = nn.Linear(2, 3)

    def forward(self, x):
        return self.vote(torch.stack([member(x / 2) for member in self.members]).mean(0))


slip("EnsembleMembersInPlainList", "optimizer", Ensemble, holder=list)


@healthy
class EnsembleCategoricalInputs(Ensemble):
    @classmethod
    def rows(cls, rng):
        a, b = rng.integers(3, size=(2, cls.size))
        y = (2 * np.eye(3)[a] + np.eye(3)[b] + rng.gumbel(size=(cls.size, 3))).argmax(1)
        return np.hstack([np.eye(3)[a], np.eye(3)[b]]), y


@healthy
class Residual(Supervised):
    """A linear path carries the trend and the circuit adds the interaction."""

    gate, scale, jitter = 1.0, 1.0, 0.1

    @classmethod
    def rows(cls, rng):
        x = rng.uniform(-2, 2, (cls.size, 3))
        y = 0.4 * x[:, 2] + np.sin(x[:, 0]) * np.sin(x[:, 1])
        return x, y + rng.normal(0, cls.jitter, cls.size)

    def __init__(self):
        super().__init__()
        self.skip, self.head = nn.Linear(3, 1), nn.Linear(3, 1)
        self.circuit = qk_layer(3, 3, noise=self.noise, shots=self.shots)

    def forward(self, x):
        return (self.skip(x) + self.gate * self.head(self.circuit(x * self.scale))).squeeze(1)


slip("ResidualHidesTinyAngles", "encoding", Residual, scale=pi / 180)
slip("ResidualHidesDecoherence", "device", variant(Residual, shots=256), noise=0.6)
slip("ResidualBranchScaledAway", "head", Residual, gate=1e-3)
healthy(variant(Residual, "ResidualNoisyTargets", jitter=0.7))


@mistake("front encoding")
class ResidualSoftmaxBeforeAngles(Residual):
    def forward(self, x):
        return (self.skip(x) + self.head(self.circuit(x.softmax(0)))).squeeze(1)


# Quantum autoencoder


@healthy
class Autoencoder(Supervised):
    """Moves four-qubit states from a four-dimensional subspace onto two qubits."""

    epochs, size, lr, depth, trash, entangle, jitter = 25, 300, 0.05, 16, (2, 3), True, 0.0

    @classmethod
    def split(cls, rng):
        basis = np.linalg.qr(np.random.default_rng(5).normal(size=(16, 4)))[0]
        x = rng.normal(size=(cls.size, 4)) @ basis.T + rng.normal(0, cls.jitter, (cls.size, 16))
        x = F.normalize(tensor(x))
        return (x[:200],), (x[200:],)

    @classmethod
    def chance(cls):
        return 0.25

    def __init__(self):
        super().__init__()
        trash, entangle = self.trash, self.entangle

        @qml.qnode(qml.device("default.qubit", wires=4), interface="torch")
        def encoder(inputs, weights):
            qml.AmplitudeEmbedding(inputs, range(4), normalize=True)
            for layer in weights:
                for i in range(4):
                    qml.RY(layer[i], i)
                for i in range(4 if entangle else 0):
                    qml.CNOT([i, (i + 1) % 4])
            return qml.probs(trash)

        layer = qml.qnn.TorchLayer(encoder, {"weights": (self.depth, 4)})
        self.encoder = accelerate(layer)

    def forward(self, x):
        return self.encoder(x)[:, 0]

    def training_step(self, batch, _):
        return 1 - self(batch[0]).mean()

    def validation_step(self, batch, _):
        self.log("val_fidelity", self(batch[0]).mean())

    def quality(self, x):
        return self(x).mean()


slip("AutoencoderWithoutEntanglers", "circuit", Autoencoder, entangle=False)
slip("AutoencoderLatentTooSmall", "readout circuit", Autoencoder, trash=(1, 2, 3))
healthy(variant(Autoencoder, "AutoencoderNoisyStates", jitter=0.2))


@mistake("loss")
class AutoencoderMinimisesFidelity(Autoencoder):
    def training_step(self, batch, _):
        return self(batch[0]).mean()


# Born machine


@healthy
class Born(Variational):
    reps, width = 6, 0.5

    @classmethod
    def histogram(cls):
        k = torch.arange(16.0)
        p = sum(torch.exp(-((k - centre) ** 2) / 0.8) for centre in (2, 7, 12)) + 1e-4
        return p / p.sum()

    @classmethod
    def chance(cls):
        return cls.histogram().clamp(max=1 / 16).sum()

    def __init__(self):
        super().__init__()
        circuit = real_amplitudes(4, reps=self.reps)
        qnn = SamplerQNN(circuit=circuit, input_params=[], weight_params=list(circuit.parameters))
        self.qnn = accelerate(TorchConnector(qnn), noise=depolarizing(self.noise), shots=self.shots)
        self.register_buffer("target", self.histogram())

    def forward(self):
        return self.qnn().flatten()

    def cost(self):
        return -(self.target * (self() + 1e-3).log()).sum()

    def quality(self):
        return torch.minimum(self(), self.target).sum()


slip("BornTooShallow", "circuit", Born, reps=1)
slip("BornDepolarized", "device", Born, noise=0.08)
healthy(variant(Born, "BornOnShots", shots=2048, lr=0.03))


@healthy
class BornMmd(Born):
    def cost(self):
        k, gap = torch.arange(16.0), self() - self.target
        return gap @ torch.exp(-((k[:, None] - k) ** 2) / (2 * self.width**2)) @ gap


slip("BornKernelTooWide", "loss", BornMmd, width=5.0)


@mistake("loss")
class BornKlDivGivenProbabilities(Born):
    def cost(self):
        return F.kl_div(self(), self.target, reduction="sum")


@mistake("head")
class BornSoftmaxOnProbabilities(Born):
    def forward(self):
        return super().forward().softmax(0)


# VQE and QAOA


@healthy
class Vqe(Variational):
    """The ground state of a four-site Heisenberg chain."""

    depth, spread, entangle, gate, couplings, field = 5, 0.5, True, "RY", (1.0, 1.0, 1.0), 0.0

    def __init__(self):
        super().__init__()
        paulis, rotate = (qml.PauliX, qml.PauliY, qml.PauliZ), getattr(qml, self.gate)
        terms = [p(i) @ p(i + 1) for i in range(3) for p in paulis]
        terms += [qml.PauliX(i) for i in range(4)]
        hamiltonian = qml.Hamiltonian([*self.couplings * 3, *[self.field] * 4], terms)
        self.minimum = float(np.linalg.eigvalsh(qml.matrix(hamiltonian))[0])
        entangle = self.entangle

        @qml.qnode(qml.device("default.qubit", wires=4), interface="torch")
        def energy(weights):
            for layer in weights:
                for i in range(3 if entangle else 0):
                    qml.CNOT([i, i + 1])
                for i in range(4):
                    rotate(layer[i], i)
            return qml.expval(hamiltonian)

        self.energy = accelerate(energy, noise=depolarizing(self.noise), shots=self.shots)
        self.weights = nn.Parameter(self.spread * torch.randn(self.depth, 4))

    def forward(self):
        return self.energy(self.weights)

    def cost(self):
        return self()

    def quality(self):
        return self() / self.minimum


slip("VqeProductAnsatz", "circuit", Vqe, entangle=False)
slip("VqeStartsAtStationaryPoint", "circuit optimizer", Vqe, spread=0.0)
slip("VqeRateTooLow", "optimizer", Vqe, lr=0.002)
healthy(variant(Vqe, "VqeCriticalIsing", couplings=(0.0, 0.0, -1.0), field=-1.0))
healthy(variant(Vqe, "VqeOnShots", shots=1000))


@mistake("loss")
class VqeSquaredEnergy(Vqe):
    def cost(self):
        return F.mse_loss(self(), torch.zeros_like(self()))


@mistake("optimizer")
class VqeGradientsNeverZeroed(Vqe):
    def optimizer_zero_grad(self, *args, **kwargs):
        pass


@healthy
class Qaoa(Variational):
    """MaxCut on five nodes, as the Ising energy."""

    layers, unit, superpose, mixer, lr, epochs = 5, 1.0, True, "rx", 0.03, 10
    edges = ((0, 1), (1, 2), (2, 3), (3, 4), (4, 0), (0, 2))

    def __init__(self):
        super().__init__()
        w, circuit = ParameterVector("w", 2 * self.layers), QuantumCircuit(5)
        if self.superpose:
            circuit.h(range(5))
        for k in range(self.layers):
            for a, b in self.phased():
                circuit.rzz(self.unit * w[2 * k], a, b)
            getattr(circuit, self.mixer)(w[2 * k + 1], range(5))
        ising = SparsePauliOp.from_sparse_list([("ZZ", e, 1) for e in self.edges], 5)
        self.minimum = float(ising.to_matrix().diagonal().real.min())
        qnn = EstimatorQNN(circuit=circuit, observables=ising, weight_params=list(w))
        ramp = torch.linspace(0.1, 0.5, self.layers)
        start = torch.stack([ramp, -ramp.flip(0)], 1).flatten() + 0.05 * torch.randn(len(w))
        self.qnn = accelerate(TorchConnector(qnn, start.numpy()))

    def phased(self):
        return self.edges

    def forward(self):
        return self.qnn().sum()

    def cost(self):
        return self()

    def quality(self):
        return self() / self.minimum


slip("QaoaMixerCommutesWithCost", "circuit", Qaoa, mixer="rz")
slip("QaoaSingleLayer", "circuit", Qaoa, layers=1)
slip("QaoaCostAnglesUnnormalised", "circuit optimizer", Qaoa, unit=1000.0)


@mistake("circuit")
class QaoaCostLayerOnAnotherGraph(Qaoa):
    def phased(self):
        return [(4 - a, 4 - b) for a, b in self.edges[2:]]


# State preparation


@healthy
class StatePreparation(Variational):
    """Fidelity with a complex three-qubit state, by undoing the target's circuit."""

    gates, reps = ("ry", "rz"), 4

    @classmethod
    def chance(cls):
        return 1 / 8

    def __init__(self):
        super().__init__()
        target = QuantumCircuit(3)
        target.h(range(3))
        for a, b in pairwise(range(3)):
            target.cp(pi, a, b)
        target.s(range(3))
        ansatz = efficient_su2(3, list(self.gates), reps=self.reps)
        circuit = ansatz.compose(target.inverse())
        qnn = SamplerQNN(circuit=circuit, input_params=[], weight_params=list(ansatz.parameters))
        self.qnn = accelerate(TorchConnector(qnn))

    def forward(self):
        return self.qnn().flatten()

    def cost(self):
        return 1 - self()[0]

    def quality(self):
        return self()[0]


slip("StatePreparationRealAnsatz", "circuit", StatePreparation, gates=("ry",))


@mistake("loss readout")
class StatePreparationChecksOneQubit(StatePreparation):
    def cost(self):
        return 1 - self()[::2].sum()
