"""A benchmark of hybrid quantum-classical models that fail to train, and of some that are fine.

Each mistake is a function of ``ok``: it returns the experiment as the user first wrote it when
``ok`` is false, and with the one mistake mended when it is true. Its docstring is its story.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from math import pi
from typing import NamedTuple

import numpy as np
import pennylane as qml
import torch
from lightning.pytorch import LightningModule
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit import library as lib
from qiskit.primitives import StatevectorEstimator, StatevectorSampler
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.metrics import accuracy_score, balanced_accuracy_score, r2_score
from sklearn.preprocessing import minmax_scale, scale
from torch import nn, optim
from torch.nn import Linear
from torch.utils.data import DataLoader

from qmetric_lightning import accelerate

# ---- Data sets, drawn from torch's generator, which the case seeds.

ROWS = 450


class Data(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    x_val: torch.Tensor
    y_val: torch.Tensor

    def inputs(self, f):
        return self._replace(x=f(self.x), x_val=f(self.x_val))

    def targets(self, f):
        return self._replace(y=f(self.y), y_val=f(self.y_val))


def holdout(x, y, order=None):
    order = torch.randperm(len(y)) if order is None else order
    x, y = torch.as_tensor(x).float()[order], torch.as_tensor(y).float()[order]
    cut = 2 * len(y) // 3
    return Data(x[:cut], y[:cut], x[cut:], y[cut:])


def gaussian(d, rule, sd=0.6):
    x = sd * torch.randn(ROWS, d)
    return holdout(x, rule(*x.T))


def uniform(d, rule, half=pi):
    x = half * (2 * torch.rand(ROWS, d) - 1)
    return holdout(x, rule(*x.T))


def halves(d=3):
    return gaussian(d, lambda *x: sum((-0.9) ** i * v for i, v in enumerate(x)) > 0)


def sectors():
    x = 0.6 * torch.randn(ROWS, 3)
    return holdout(x, x.argmax(1))


def surface():
    return gaussian(3, lambda a, b, c: a.sin() - 0.7 * b.sin() + 0.5 * c)


def tide(k=1.0, half=pi):
    return uniform(1, lambda t: 0.9 * torch.cos(k * t - 1.9), half)


def needle(d=16):
    return gaussian(d, lambda *x: x[2] + x[7] - x[-1] > 0)


def circles():
    return holdout(*datasets.make_circles(ROWS, noise=0.08, factor=0.4, random_state=3))


def fraud():
    y = (torch.rand(750) < 0.07).float()
    return holdout(0.4 * torch.randn(750, 3) + 0.35 * y[:, None], y)


def tumours(columns=(20, 21, 27), prepare=lambda x: 0.5 * scale(x)):
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return holdout(prepare(x[:, list(columns)]), y)


def digits(*classes):
    x, y = datasets.load_digits(return_X_y=True)
    keep = np.isin(y, classes)
    return holdout(x[keep] / 16, np.searchsorted(classes, y[keep]))


def no_data():
    return holdout(torch.zeros(300, 1), torch.zeros(300))


# ---- Qiskit layers.


def rotations(n, gate="rx", name="x"):
    qc = QuantumCircuit(n)
    for qubit, angle in enumerate(ParameterVector(name, n)):
        getattr(qc, gate)(angle, qubit)
    return qc


def fixed_gates(n, *gates):
    qc = QuantumCircuit(n)
    for gate, *wires in gates:
        getattr(qc, gate)(*wires)
    return qc


def local(n, rotation="rx", entangler="cz", reps=1):
    return lib.n_local(n, rotation, entangler, "linear", reps=reps)


def pauli(n, letters, *qubits):
    return SparsePauliOp.from_sparse_list([(letters, qubits, 1.0)], n)


def each(n, letter="Z"):
    return [pauli(n, letter, q) for q in range(n)]


def connect(network, blocks, spread, **options):
    qc = reduce(QuantumCircuit.compose, blocks)
    inputs = [p for p in qc.parameters if p.name.startswith("x")]
    weights = [p for p in qc.parameters if p not in inputs]
    options.setdefault("input_gradients", True)
    qnn = network(circuit=qc, input_params=inputs, weight_params=weights, **options)
    return accelerate(TorchConnector(qnn, spread * torch.randn(len(weights)).numpy()))


def estimator(*blocks, observe=None, spread=0.4, **options):
    observe = each(blocks[0].num_qubits) if observe is None else observe
    options.update(observables=observe, estimator=StatevectorEstimator())
    return connect(EstimatorQNN, blocks, spread, **options)


def sampler(*blocks, spread=0.4, **options):
    return connect(SamplerQNN, blocks, spread, sampler=StatevectorSampler(), **options)


def qnn(n=3, **options):
    return estimator(rotations(n), local(n), **options)


def fourier(uploads=1, **options):
    qc, x = QuantumCircuit(1), Parameter("x")
    for k in range(uploads):
        qc.rx(x, 0)
        qc.rx(Parameter(f"shift{k}"), 0)
    qc.ry(Parameter("tilt"), 0)
    return estimator(qc, **options)


# ---- PennyLane layers.


def torch_layer(n, embed=None, ansatz=None, shape=None, read=None, noise=None, **options):
    wires = list(range(n))
    embed = embed or partial(qml.AngleEmbedding, rotation="X")
    ansatz = ansatz or qml.BasicEntanglerLayers
    shots = options.pop("shots", None)

    def circuit(inputs, theta):
        embed(inputs, wires=wires)
        ansatz(theta, wires=wires)
        for wire in wires if noise else ():
            noise(wires=wire)
        return read() if read else [qml.expval(qml.Z(wire)) for wire in wires]

    name = "default.mixed" if noise else "default.qubit"
    device = qml.device(name, wires=n, seed=int(torch.randint(10_000, ())))
    node = qml.QNode(circuit, device, interface="torch", shots=shots, **options)
    start = partial(nn.init.normal_, std=0.5)
    return qml.qnn.TorchLayer(node, {"theta": shape or (1, n)}, init_method=start)


def tilts(theta, wires):
    for wire in wires:
        qml.RX(theta[0, wire], wire)


def product_layer(n, **options):
    return torch_layer(n, ansatz=tilts, **options)


# ---- Classical layers, tasks and the Lightning modules.


class Lambda(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


class Gain(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(float(start)))

    def forward(self, x):
        return self.gain * x


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], dim=-1)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Task(NamedTuple):
    loss: Callable
    decode: Callable
    metric: str = "accuracy"


cross_entropy = nn.functional.cross_entropy
logit_loss = nn.functional.binary_cross_entropy_with_logits
LOGIT = Task(lambda o, y: logit_loss(o.flatten(), y), lambda o: o.flatten() > 0)
CLASSES = Task(lambda o, y: cross_entropy(o, y.long()), lambda o: o.argmax(-1))
PROBS = CLASSES._replace(loss=lambda o, y: -(o[range(len(y)), y.long()] + 1e-7).log().mean())
SPIN = LOGIT._replace(loss=lambda o, y: (o.flatten() - (2 * y - 1)).square().mean())
VALUE = Task(lambda o, y: nn.functional.mse_loss(o.flatten(), y), torch.flatten, "r2")
RARE = Task(lambda o, y: logit_loss(o.flatten(), y, 1 + 12 * y), LOGIT.decode, "balanced")


def adam(lr=0.04, **options):
    return lambda net: optim.Adam(net.parameters(), lr=lr, **options)


class Model(LightningModule):
    """Logs its loss, and its accuracy where there is one."""

    def __init__(self, net, task, make_optimizer):
        super().__init__()
        self.net, self.task, self.make_optimizer = net, task, make_optimizer

    def forward(self, x):
        return self.net(x)

    def collate(self, rows):
        return tuple(map(torch.stack, zip(*rows, strict=False)))

    def training_step(self, batch, _):
        x, y = batch
        loss = self.task.loss(self(x), y)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, _):
        x, y = batch
        out = self(x)
        self.log("val_loss", self.task.loss(out, y))
        if self.task.metric in ("accuracy", "balanced"):
            self.log("val_accuracy", (self.task.decode(out) == y).float().mean())

    def configure_optimizers(self):
        return self.make_optimizer(self.net)


class QuietModel(Model):
    """Logs nothing and calls its layers itself."""

    def training_step(self, batch, _):
        hidden, y = batch
        for layer in self.net:
            hidden = layer(hidden)
        return self.task.loss(hidden, y)

    def validation_step(self, batch, index):
        return self.training_step(batch, index)


class DictModel(Model):
    """Takes and returns dictionaries."""

    def collate(self, rows):
        return dict(zip(("inputs", "labels"), super().collate(rows), strict=False))

    def training_step(self, batch, _):
        return {"loss": self.task.loss(self.net(batch["inputs"]), batch["labels"])}

    def validation_step(self, batch, index):
        self.log("valid/objective", self.training_step(batch, index)["loss"], batch_size=1)


class HandStepped(Model):
    """Steps its optimizer itself."""

    def __init__(self, *args, step=True, clip=None):
        super().__init__(*args)
        self.automatic_optimization, self.steps, self.clip = False, step, clip

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, index))
        if self.clip:
            nn.utils.clip_grad_norm_(self.parameters(), self.clip)
        if self.steps:
            optimizer.step()


class Run:
    def __init__(self, data, task, *layers, opt=None, model=None, batch=30, validate=True):
        self.data, self.task, self.opt, self.model = data, task, opt or adam(), model
        self.batch, self.validate = batch, validate
        self.net = nn.Sequential(*(f if isinstance(f, nn.Module) else Lambda(f) for f in layers))


LaneRun = partial(Run, opt=adam(0.1), batch=50)


@dataclass
class Case:
    name: str
    story: str
    stages: tuple
    mendable: bool
    epochs: int
    make: Callable

    def experiment(self, fixed, seed):
        with torch.random.fork_rng():
            torch.manual_seed(1000 * seed + sum(self.name.encode()))
            return self.make(fixed) if self.stages else self.make()

    @property
    def metric(self):
        return self.experiment(True, 0).task.metric

    def arrays(self, fixed=False, seed=0):
        return self.experiment(fixed, seed).data

    def build(self, fixed=False, seed=0):
        run = self.experiment(fixed, seed)
        model = run.model or (Model, QuietModel, Model, DictModel)[len(self.name) % 4]
        module = model(run.net, run.task, run.opt)
        loader = partial(DataLoader, collate_fn=module.collate)
        x, y, x_val, y_val = run.data
        torch.manual_seed(seed)
        order = torch.Generator().manual_seed(seed)
        train = loader(list(zip(x, y, strict=False)), run.batch, shuffle=True, generator=order)
        return (
            module,
            train,
            loader(list(zip(x_val, y_val, strict=False)), 150) if run.validate else None,
        )

    def score(self, module, fixed=False, seed=0):
        run, mode = self.experiment(fixed, seed), module.training
        with torch.no_grad():
            guess = run.task.decode(module.eval()(run.data.x_val)).double().numpy()
        module.train(mode)
        truth = run.data.y_val.double().numpy()
        if run.task.metric == "cost":
            return max(-1.0, float(guess))
        if run.task.metric == "r2":
            return max(-1.0, float(r2_score(truth, guess))) if np.isfinite(guess).all() else -1.0
        measure = accuracy_score if run.task.metric == "accuracy" else balanced_accuracy_score
        return float(measure(truth, guess))

    def chance(self, seed=0):
        run = self.experiment(True, seed)
        if run.task.metric in ("r2", "cost"):
            return 0.0
        shares = run.data.y_val.long().bincount() / len(run.data.y_val)
        return float(shares.max()) if run.task.metric == "accuracy" else 1 / len(shares)


CASES: dict[str, Case] = {}


def case(*stages, mendable=True, epochs=14):
    def register(make):
        name = make.__name__
        CASES[name] = Case(name, make.__doc__, stages, mendable and bool(stages), epochs, make)
        return make

    return register


def same(x):
    return x


# ---- Data


@case("data", mendable=False)
def labels_one_row_off(ok):
    """Skipped the header in the feature file only, so every label is one row off."""
    data = tumours().targets(same if ok else lambda y: y.roll(1))
    return Run(data, CLASSES, qnn(), Linear(3, 2))


@case("data", mendable=False)
def reshape_for_transpose(ok):
    """Turned a features-by-samples array round with reshape instead of transpose."""
    data = surface().inputs(same if ok else lambda x: x.T.reshape(-1, 3))
    return Run(data, VALUE, qnn(), Linear(3, 1))


@case("data", mendable=False)
def pca_fitted_twice(ok):
    """Fitted a second PCA on the validation set, which picked other axes."""
    data = halves()
    fits = [PCA(3).fit(part) for part in (data.x, data.x if ok else data.x_val)]
    x, x_val = (torch.tensor(f.transform(p)).float() for f, p in zip(fits, data[::2], strict=False))
    return Run(data._replace(x=x, x_val=x_val), LOGIT, qnn(), Linear(3, 1))


@case("data", mendable=False)
def corner_pixels(ok):
    """Took the first four pixels of each digit, which are background, as its features."""
    pixels = [28, 36, 27, 35] if ok else [0, 1, 7, 8]
    return Run(digits(0, 1).inputs(lambda x: 2 * x[:, pixels]), CLASSES, qnn(4), Linear(4, 2))


@case("data", mendable=False)
def validation_beyond_range(ok):
    """Split a trend chronologically, so validation lies outside the range that was trained on."""
    t = torch.linspace(-2.5, 2.5, ROWS)
    data = holdout(t[:, None], t, None if ok else torch.arange(ROWS))
    return Run(data, VALUE, Branches([fourier(), fourier(2)]), Linear(2, 1))


@case("data", mendable=False)
def validation_pixels_in_bytes(ok):
    """Divided the training images by their maximum but not the validation images."""
    data = digits(2, 4, 7)
    data = data if ok else data._replace(x_val=16 * data.x_val)
    return Run(data, CLASSES, Linear(64, 3), qnn(), Linear(3, 3), opt=adam(0.01))


@case("data", mendable=False)
def class_absent_from_training(ok):
    """Took the head of a file ordered by class for training and its tail for validation."""
    x = 0.6 * torch.randn(ROWS, 3)
    y = x.argmax(1)
    task = CLASSES._replace(metric="balanced")
    return LaneRun(holdout(x, y, None if ok else y.argsort()), task, product_layer(3), Linear(3, 3))


@case("data", "encoding")
def skewed_amounts(ok):
    """Min-max scaled heavy-tailed amounts without a logarithm, which put nearly all at zero."""
    z = torch.randn(ROWS, 2)
    x = 3 * minmax_scale(z if ok else torch.exp(3.5 * z))
    return Run(holdout(x, z.sum(1) > 0), LOGIT, qnn(2), Linear(2, 1))


@case("data", mendable=False)
def log_of_zero_counts(ok):
    """Took the logarithm of counts that include zeros."""
    counts = torch.poisson(torch.full((ROWS, 3), 3.0))
    x = counts.log1p() if ok else counts.log()
    return Run(holdout(x, counts[:, 0] > counts[:, 1]), CLASSES, qnn(), Linear(3, 2))


@case("data", "head")
def targets_in_kelvin(ok):
    """Regressed on temperatures near 290 K without centring them."""
    data = surface().targets(same if ok else lambda y: 290 + 4 * y)
    return LaneRun(data, VALUE, product_layer(3), Linear(3, 1))


# ---- Front


@case("front")
def dropout_on_angles(ok):
    """Passed the share to keep, 0.9, to the dropout layer before the circuit."""
    return Run(surface(), VALUE, nn.Dropout(0.1 if ok else 0.9), qnn(), Linear(3, 1))


@case("front", "data")
def sigmoid_on_raw_measurements(ok):
    """Bounded raw radii, textures and areas with a sigmoid, which returns one for all of them."""
    data = tumours((20, 21, 23), scale if ok else same)
    return Run(data, LOGIT, nn.Sigmoid(), lambda x: pi * x, qnn(), Linear(3, 1))


@case("front")
def rows_normalised(ok):
    """Normalised each row to unit length although the class is the radius."""
    return LaneRun(
        circles(),
        CLASSES,
        same if ok else nn.functional.normalize,
        product_layer(2),
        Linear(2, 2),
        opt=adam(0.15),
    )


@case("front")
def pooled_to_one_pixel(ok):
    """Pooled each image down to its mean brightness before the circuit."""
    side = 4 if ok else 1
    front = nn.Unflatten(1, (1, 8, 8)), nn.AdaptiveAvgPool2d(side), nn.Flatten()
    return Run(digits(2, 5, 6), CLASSES, *front, Linear(side**2, 3), qnn(), Linear(3, 3))


@case("front")
def connector_blocks_gradient(ok):
    """Built the SamplerQNN without input gradients, so the encoder stays random."""
    layer = sampler(rotations(2, "ry"), lib.real_amplitudes(2, reps=1), input_gradients=ok)
    return Run(needle(), CLASSES, Linear(16, 2), nn.Tanh(), layer, Linear(4, 2))


@case("front")
def random_backbone_frozen(ok):
    """Froze a backbone whose pretrained weights were never loaded."""
    backbone = nn.Sequential(Linear(16, 8), nn.Tanh(), Linear(8, 2)).requires_grad_(ok)
    return LaneRun(needle(), LOGIT, backbone, product_layer(2), Linear(2, 1), opt=adam(0.03))


@case("front", "encoding")
def front_weights_large(ok):
    """Initialised the linear layer like the circuit, uniformly between 0 and 2 pi."""
    data, front = needle(), Linear(16, 3)
    if not ok:
        nn.init.uniform_(front.weight, 0, 2 * pi)
    return Run(data, LOGIT, front, qnn(), Linear(3, 1), opt=adam(0.02))


@case("front")
def relu_clips_features(ok):
    """Put a ReLU straight after standardising, which erases the negative half of each feature."""
    data = gaussian(2, lambda a, b: torch.relu(-a) + torch.relu(-b), 0.8)
    return Run(data, VALUE, same if ok else nn.ReLU(), qnn(2), Linear(2, 1))


# ---- Encoding


@case("encoding", "data")
def areas_as_phases(ok):
    """Gave tumour areas and perimeters to a Z feature map in their own units."""
    data = tumours((3, 22, 23), minmax_scale if ok else same)
    layer = estimator(lib.z_feature_map(3, reps=1), local(3, ["rz", "rx"]))
    return Run(data, CLASSES, layer, Linear(3, 2))


@case("encoding")
def divided_by_255_twice(ok):
    """Divided pixels that were already in [0, 1] by 255 again."""
    data = digits(0, 1).inputs(lambda x: 2 * x[:, [28, 36]] / (1 if ok else 255))
    return LaneRun(data, SPIN, torch_layer(2, read=lambda: qml.expval(qml.Z(0))))


@case("encoding")
def ends_of_range_meet(ok):
    """Scaled a two-cluster feature to [0, 2 pi], where the two ends are the same angle."""
    y = torch.randint(2, (ROWS,))
    x = (y[:, None] + 0.06 * torch.randn(ROWS, 2)) * (pi if ok else 2 * pi)
    return Run(holdout(x, y), LOGIT, qnn(2), Linear(2, 1))


@case("encoding")
def phase_gates_without_hadamards(ok):
    """Rewrote the Z feature map by hand and left out its Hadamards."""
    start = fixed_gates(3, *([("h", range(3))] if ok else []))
    return Run(sectors(), CLASSES, estimator(start, rotations(3, "p"), local(3)), Linear(3, 3))


@case("encoding")
def arcsine_out_of_domain(ok):
    """Encoded the arcsine of standardised features, some of which exceed one."""
    squash = torch.tanh if ok else same
    return LaneRun(halves(2), LOGIT, squash, torch.asin, product_layer(2), Linear(2, 1))


@case("encoding")
def entangling_map_scrambles(ok):
    """Used a fully entangled ZZ feature map on five features scaled to [0, pi]."""
    data = uniform(5, lambda *x: x[0] + x[2] > x[4], pi / 2).inputs(lambda x: x + pi / 2)
    layer = estimator(rotations(5, "ry") if ok else lib.zz_feature_map(5), local(5, "ry"))
    return Run(data, CLASSES, layer, Linear(5, 2))


@case("encoding")
def second_harmonic_missing(ok):
    """Modelled a twice-daily tide with one upload of the time of day."""
    return Run(tide(2), VALUE, fourier(2 if ok else 1))


@case("encoding")
def period_too_short(ok):
    """Fitted one slow swing over twenty time units with a circuit of period 2 pi."""
    return LaneRun(tide(0.3, 10), VALUE, lambda t: t * (0.3 if ok else 1), torch_layer(1))


@case("encoding", "front")
def frequency_starts_far_off(ok):
    """Started a trainable input scale at 1 for a signal of frequency 6."""
    return Run(tide(6), VALUE, Gain(5.8 if ok else 1), fourier(), opt=adam(0.03))


@case("encoding")
def category_codes_as_angles(ok):
    """Encoded the arbitrary integer code of a category as an angle."""
    code = torch.randint(12, (ROWS,))
    x = nn.functional.one_hot(code, 12) if ok else code[:, None] * pi / 12
    y = torch.tensor([1, 0, 0, 1, 0, 1, 1, 0, 1, 0, 0, 1])[code]
    return Run(holdout(x, y), LOGIT, Linear(12, 1) if ok else same, fourier(), Linear(1, 1))


@case("encoding")
def feature_map_undone(ok):
    """Appended the inverse feature map, as in a kernel circuit, before the ansatz."""
    encode = rotations(3)
    blocks = [encode] if ok else [encode, encode.inverse()]
    return Run(halves(), LOGIT, estimator(*blocks, local(3)), Linear(3, 1))


@case("encoding")
def magnitude_normalised_away(ok):
    """Predicted the total of two amounts from their normalised amplitude embedding."""
    data = uniform(2, lambda a, b: a + b, 0.7).inputs(lambda x: x + 0.9)
    amplitudes = partial(qml.AmplitudeEmbedding, normalize=True, pad_with=0.0)
    return LaneRun(data, VALUE, product_layer(2, embed=None if ok else amplitudes), Linear(2, 1))


@case("encoding")
def same_feature_on_every_qubit(ok):
    """Indexed the first feature in every turn of the encoding loop."""

    def embed(x, wires):
        for wire in wires:
            qml.RX(x[..., wire if ok else 0], wire)

    data = gaussian(3, lambda a, b, c: 0.3 * a + b - c)
    return LaneRun(data, VALUE, product_layer(3, embed=embed), Linear(3, 1))


@case("encoding", "data")
def one_column_dominates_amplitudes(ok):
    """Amplitude-encoded a row in which one unscaled column swamps the informative ones."""
    year = 1.0 if ok else 2020.0
    data = gaussian(1, lambda a: a > 0).inputs(lambda x: nn.functional.pad(x, (1, 0), value=year))
    embed = partial(qml.AmplitudeEmbedding, normalize=True)
    ansatz = partial(qml.BasicEntanglerLayers, rotation=qml.RY)
    return LaneRun(data, LOGIT, torch_layer(1, embed, ansatz), Linear(1, 1))


# ---- Circuit


@case("circuit")
def phases_only(ok):
    """Chose RZ as the rotation of the entangler layers, which leaves Z readings unchanged."""
    ansatz = partial(qml.BasicEntanglerLayers, rotation=qml.RX if ok else qml.RZ)
    return LaneRun(tide(), VALUE, torch_layer(1, ansatz=ansatz, shape=(2, 1)))


@case("circuit")
def parity_without_entanglement(ok):
    """Tried to learn the parity of three bits with single-qubit gates and a linear head."""
    bits = torch.randint(2, (ROWS, 3))
    blocks = [local(3, "ry", "cx")] if ok else [rotations(3, "ry", "w")]
    layer = estimator(rotations(3), *blocks)
    return Run(holdout(pi * bits, bits.sum(1) % 2), CLASSES, layer, Linear(3, 2))


@case("circuit", "readout")
def conserved_magnetisation(ok):
    """Measured total Z after an ansatz that conserves the number of excitations."""
    data = gaussian(3, lambda a, b, c: (a.sin() + b.sin() + c.sin()) / 3)
    ansatz = local(3) if ok else lib.excitation_preserving(3, reps=1, entanglement="linear")
    return Run(data, VALUE, estimator(rotations(3), ansatz, observe=sum(each(3)) / 3))


@case("circuit")
def ansatz_meets_its_inverse(ok):
    """Built an identity block whose two halves share their parameters for good."""
    data, block = uniform(2, lambda a, b: a > 0, 2.0), local(2)
    blocks = [block] if ok else [block, block.inverse()]
    return Run(data, SPIN, estimator(rotations(2), *blocks, observe=pauli(2, "Z", 0)))


@case("circuit")
def swap_symmetric_model(ok):
    """Tied the angles of both qubits although the label changes when the features swap."""
    qc, w = QuantumCircuit(2), ParameterVector("w", 2)
    qc.rx(w[0], 0)
    qc.rx(w[1 if ok else 0], 1)
    return Run(halves(2), SPIN, estimator(rotations(2), qc, observe=sum(each(2))))


@case("circuit", "readout")
def spin_flip_symmetry(ok):
    """Read Z after a QAOA-style ansatz whose spin-flip symmetry pins it at zero."""
    data, qc = gaussian(2, lambda a, b: a * b > 0, 1.0), QuantumCircuit(3)
    x = ParameterVector("x", 2)
    qc.h(range(3))
    qc.rzz(x[0], 0, 1)
    qc.rzz(x[1], 1, 2)
    observe = [pauli(3, "ZZ", 0, 2), pauli(3, "X", 0), pauli(3, "X", 2)] if ok else each(3)
    layer = estimator(qc, rotations(3, "rx", "w"), observe=observe)
    return Run(data, LOGIT, layer, Linear(3, 1))


@case("circuit")
def cnot_points_away(ok):
    """Swapped control and target, so nothing from the data reaches the readout qubit."""
    data, encode = gaussian(1, lambda a: a > 0, 1.0), QuantumCircuit(2)
    encode.rx(Parameter("x"), 0)
    link = fixed_gates(2, ("cx", 0, 1) if ok else ("cx", 1, 0))
    layer = estimator(encode, rotations(2, "rx", "w"), link, observe=pauli(2, "Z", 1))
    return Run(data, SPIN, layer)


@case("circuit", epochs=8)
def deep_su2_on_many_qubits(ok):
    """Ran twelve randomly initialised EfficientSU2 layers on eleven qubits."""
    data = uniform(11, lambda *x: x[5] > 0, 2.6)
    ansatz = local(11) if ok else lib.efficient_su2(11, reps=12, entanglement="circular")
    layer = estimator(rotations(11), ansatz, observe=pauli(11, "Z", 5), spread=0.4 if ok else pi)
    return Run(data, SPIN, layer, opt=adam(0.08))


@case("circuit")
def zeros_are_stationary(ok):
    """Initialised the angles to zero, a stationary point of this circuit."""
    data = uniform(2, lambda a, b: a.sin() > 0)
    ansatz = rotations(2, "rz", "u"), rotations(2, "rx", "w")
    layer = estimator(rotations(2, "ry"), *ansatz, observe=pauli(2, "Z", 0), spread=0.5 * ok)
    return Run(data, SPIN, layer, opt=adam(0.08))


@case("circuit")
def bell_pair_hides_data(ok):
    """Opened with a Bell pair, which leaves each qubit maximally mixed whatever is encoded."""
    start = fixed_gates(2, *([] if ok else [("h", 0), ("cx", 0, 1)]))
    layer = estimator(start, rotations(2), rotations(2, "rx", "w"))
    return Run(halves(2), CLASSES, layer, Linear(2, 2))


@case("circuit")
def qnode_ignores_its_weights(ok):
    """Used a global array of angles inside the QNode instead of its weights argument."""
    initial = torch.full((1, 1), 0.1)
    layer = torch_layer(1, ansatz=lambda w, wires: tilts(w if ok else initial, wires))
    return LaneRun(tide(), VALUE, layer, Linear(1, 1))


@case("circuit", "front")
def second_circuit_blocks_first(ok):
    """Stacked two QNNs and left input gradients off in the second."""
    layers = Linear(16, 2), qnn(2), qnn(2, input_gradients=ok), Linear(2, 1)
    return Run(needle(), LOGIT, *layers, opt=adam(0.03))


# ---- Readout


@case("readout")
def label_string_reversed(ok):
    """Wrote the Pauli label left to right and so measured the far end of the register."""
    data = gaussian(5, lambda *x: x[0] > 0)
    return Run(data, SPIN, qnn(5, observe=SparsePauliOp("IIIIZ" if ok else "ZIIII")))


@case("readout")
def identity_observable(ok):
    """Lost the result of a string replacement and measured the identity."""
    data = gaussian(3, lambda a, b, c: b.sin())
    return Run(data, VALUE, qnn(observe=SparsePauliOp("IZI" if ok else "III")), Linear(1, 1))


@case("readout", epochs=10)
def all_zeros_probability(ok):
    """Used the probability of the all-zero outcome on eight qubits as the class probability."""
    data = uniform(8, lambda *x: x[0] > 0)
    interpret = (lambda k: k & 1) if ok else (lambda k: int(k == 0))
    layer = sampler(rotations(8), rotations(8, "rx", "w"), interpret=interpret, output_shape=2)
    return Run(data, PROBS, layer)


@case("readout")
def observables_summed(ok):
    """Passed one SparsePauliOp of three terms, their sum, instead of three observables."""
    layer = qnn(observe=each(3) if ok else SparsePauliOp(["IIZ", "IZI", "ZII"]))
    return Run(
        gaussian(3, lambda a, b, c: (a > 0) + 2 * (b > 0)),
        CLASSES,
        layer,
        Linear(3 if ok else 1, 4),
    )


@case("readout")
def measured_along_rotation_axis(ok):
    """Measured X after a circuit made only of RX rotations."""
    axis = qml.Y if ok else qml.X
    layer = product_layer(2, read=lambda: [qml.expval(axis(w)) for w in range(2)])
    return LaneRun(halves(2), CLASSES, layer, Linear(2, 2))


@case("readout")
def variance_for_expectation(ok):
    """Returned the variance of Z, which is never negative, as a signed prediction."""
    statistic = qml.expval if ok else qml.var
    return LaneRun(tide(), VALUE, torch_layer(1, read=lambda: statistic(qml.Z(0))))


@case("readout")
def class_never_produced(ok):
    """Mapped outcomes modulo two in a problem with four classes."""
    data = uniform(2, lambda a, b: (a > 0) + 2 * (b > 0), 2.5)
    layer = sampler(
        rotations(2), local(2), interpret=lambda k: k % (4 if ok else 2), output_shape=4
    )
    return Run(data, PROBS, layer)


@case("readout", epochs=10)
def parity_of_nine_qubits(ok):
    """Kept the tutorial's parity interpretation when moving to nine qubits."""
    data = uniform(9, lambda *x: x[0] > 0, 2.8)
    interpret = (lambda k: k & 1) if ok else (lambda k: k.bit_count() & 1)
    return Run(data, PROBS, sampler(rotations(9), local(9), interpret=interpret, output_shape=2))


# ---- Head


@case("head", "loss")
def log_of_expectation(ok):
    """Took the logarithm of expectation values as if they were probabilities."""
    task = CLASSES._replace(loss=lambda o, y: nn.functional.nll_loss(o, y.long()))
    data = sectors().inputs(lambda x: 1.5 * x)
    return Run(data, task, qnn(), nn.LogSoftmax(1) if ok else torch.log)


@case("head")
def tutorial_complement_of_constant(ok):
    """Applied log-softmax to one output before forming the pair (p, 1 - p)."""
    squash = nn.Sigmoid() if ok else nn.LogSoftmax(1)
    return Run(tumours(), CLASSES, qnn(), Linear(3, 1), squash, lambda p: torch.cat([p, 1 - p], 1))


@case("head")
def rewrapped_in_new_tensor(ok):
    """Copied the circuit's output into a new tensor, which cuts it from the graph."""
    cast = same if ok else lambda z: torch.tensor(z.tolist(), requires_grad=True)
    return LaneRun(tide(), VALUE, torch_layer(1), cast)


@case("head")
def rounded_before_loss(ok):
    """Rounded the class probability inside the model."""
    task = Task(VALUE.loss, lambda o: o.flatten() > 0.5)
    return Run(halves(2), task, qnn(2), Linear(2, 1), nn.Sigmoid(), same if ok else torch.round)


@case("head", "data")
def bounded_output_wide_targets(ok):
    """Fitted targets of plus or minus twelve with a bare expectation value."""
    return Run(tide().targets(lambda y: 13 * y), VALUE, fourier(), lambda z: z * (13 if ok else 1))


@case("head")
def probability_for_signed_target(ok):
    """Kept a classifier's final sigmoid for standardised regression targets."""
    return Run(surface(), VALUE, qnn(), Linear(3, 1), same if ok else nn.Sigmoid())


@case("head")
def layer_norm_on_one_value(ok):
    """Put LayerNorm after a circuit with a single output."""
    return Run(tide(), VALUE, fourier(), same if ok else nn.LayerNorm(1), Linear(1, 1))


@case("head")
def outputs_stacked_then_reshaped(ok):
    """Concatenated per-qubit results and reshaped them, which mixes the rows of a batch."""
    arrange = same if ok else lambda z: torch.cat(z.unbind(1)).reshape(-1, 3)
    return LaneRun(sectors(), CLASSES, product_layer(3), arrange, Linear(3, 3))


# ---- Loss


@case("loss", "head", mendable=False)
def cross_entropy_of_one_logit(ok):
    """Gave cross-entropy a single logit per row, for which it is always zero."""
    task = LOGIT if ok else LOGIT._replace(loss=lambda o, y: cross_entropy(o, y[:, None]))
    return Run(halves(), task, qnn(), Linear(3, 1))


@case("loss", mendable=False)
def column_against_row(ok):
    """Compared a column of expectation values with a flat vector of targets."""
    task = VALUE if ok else VALUE._replace(loss=nn.functional.mse_loss)
    return Run(tide(), task, fourier())


@case("loss", "data", mendable=False)
def hinge_with_zero_labels(ok):
    """Used a hinge loss with labels 0 and 1, so one class exerts no pull."""

    def hinge(out, y):
        return torch.relu(1 - (2 * y - 1 if ok else y) * out.flatten()).mean()

    return LaneRun(halves(2), LOGIT._replace(loss=hinge), product_layer(2), Linear(2, 1))


@case("loss", mendable=False)
def logit_and_target_swapped(ok):
    """Passed the target as the first argument of the loss."""
    task = LOGIT if ok else LOGIT._replace(loss=lambda o, y: logit_loss(y, o.flatten()))
    return Run(tumours(), task, qnn(), Linear(3, 1))


@case("loss", mendable=False)
def weight_on_wrong_class(ok):
    """Weighted the classes by their frequency instead of its inverse."""
    weight = torch.tensor([0.07, 0.93] if ok else [0.93, 0.07])
    task = Task(lambda o, y: cross_entropy(o, y.long(), weight), CLASSES.decode, "balanced")
    return Run(fraud(), task, qnn(), Linear(3, 2), batch=64)


@case("loss", mendable=False)
def fidelity_minimised(ok):
    """Minimised the fidelity with the label state instead of the infidelity."""

    def loss(probs, y):
        fidelity = probs.gather(1, y.long()[:, None]).mean()
        return 1 - fidelity if ok else fidelity

    layer = torch_layer(1, read=lambda: qml.probs(0))
    return LaneRun(uniform(1, lambda a: a > 0), CLASSES._replace(loss=loss), layer)


@case("loss", mendable=False, epochs=20)
def mean_before_square(ok):
    """Squared the mean error instead of averaging the squared errors."""
    task = VALUE if ok else VALUE._replace(loss=lambda o, y: (o.flatten() - y).mean() ** 2)
    return Run(surface(), task, qnn(), Linear(3, 1), batch=75, opt=adam(0.08))


# ---- Optimizer


@case("optimizer")
def sgd_overshoots(ok):
    """Summed the loss over the batch and kept an SGD rate meant for its mean."""
    task = VALUE._replace(loss=lambda o, y: (o.flatten() - y).square().sum())
    lr = 0.005 if ok else 0.2
    return Run(surface(), task, qnn(), Linear(3, 1), opt=lambda n: optim.SGD(n.parameters(), lr))


@case("optimizer")
def default_sgd_rate(ok):
    """Left SGD at its default rate of 0.001."""
    lr = 0.3 if ok else 0.001
    return LaneRun(tide(), VALUE, torch_layer(1), opt=lambda n: optim.SGD(n.parameters(), lr))


@case("optimizer")
def optimizer_on_a_copy(ok):
    """Created the optimizer for a copy of the network."""
    opt = adam() if ok else lambda net: adam()(copy.deepcopy(net))
    return Run(sectors(), CLASSES, qnn(), Linear(3, 3), opt=opt)


@case("optimizer")
def warmup_counts_epochs(ok):
    """Stepped a warm-up of 100 batches once per epoch."""

    def opt(net):
        optimizer = adam()(net)
        ramp = optim.lr_scheduler.LinearLR(optimizer, 1e-3, total_iters=100)
        return [optimizer], [{"scheduler": ramp, "interval": "step" if ok else "epoch"}]

    return Run(tide(), VALUE, fourier(), opt=opt)


@case("optimizer", mendable=False)
def step_never_called(ok):
    """Switched to manual optimization and never stepped the optimizer."""
    return Run(surface(), VALUE, qnn(), Linear(3, 1), model=partial(HandStepped, step=ok))


@case("optimizer", mendable=False)
def clipped_to_nothing(ok):
    """Clipped the gradient norm at 0.001 under plain SGD."""
    model = partial(HandStepped, clip=1.0 if ok else 1e-3)
    return Run(tide(), VALUE, fourier(), model=model, opt=lambda n: optim.SGD(n.parameters(), 0.2))


@case("optimizer")
def decay_pulls_angles_to_zero(ok):
    """Typed 1e1 for the weight decay of 1e-1 in AdamW."""
    decay = 0.1 if ok else 10.0
    return Run(
        tide(),
        VALUE,
        fourier(),
        opt=lambda n: optim.AdamW(n.parameters(), 0.05, weight_decay=decay),
    )


@case("optimizer")
def one_step_per_epoch(ok):
    """Trained on the full batch for a few epochs, which makes only that many steps."""
    return Run(surface(), VALUE, qnn(), Linear(3, 1), opt=adam(0.015), batch=15 if ok else 300)


# ---- Device


@case("device", epochs=8)
def single_shot_readout(ok):
    """Set shots to one to make the simulation faster."""
    layer = torch_layer(1, shots=300 if ok else 1)
    return LaneRun(tide(), VALUE, layer, opt=adam(0.15), batch=60)


@case("device")
def readout_error_near_half(ok):
    """Entered a readout error of 0.4 where the calibration said 0.04."""
    return LaneRun(tide(), VALUE, torch_layer(1, noise=partial(qml.BitFlip, 0.04 if ok else 0.4)))


@case("device")
def dephasing_erases_phase(ok):
    """Stored the input in a phase on a qubit that dephases almost fully before it is read."""
    noise = partial(qml.PhaseDamping, 0.05 if ok else 0.98)
    return LaneRun(tide(), VALUE, torch_layer(1, noise=noise, read=lambda: qml.expval(qml.Y(0))))


# ---- Healthy runs


@case()
def annotators_disagree():
    """A quarter of the labels are wrong, so 75% is the ceiling."""
    data = digits(0, 1).inputs(lambda x: 2 * x[:, [28, 36]])
    data = data.targets(lambda y: (y + (torch.rand(len(y)) < 0.25)) % 2)
    return Run(data, CLASSES, qnn(2), Linear(2, 2))


@case()
def weighted_fraud():
    """Detects 7% of positives with a weighted loss."""
    return Run(fraud(), RARE, qnn(), Linear(3, 1), batch=64)


@case()
def pressures_in_pascal():
    """Predicts pressures near 100 kPa through a fixed output scale."""
    data = surface().targets(lambda y: 1e5 + 800 * y)
    return Run(data, VALUE, qnn(), Linear(3, 1), lambda z: 1e5 + 800 * z)


@case()
def millihartree_corrections():
    """Fits energy corrections of a few thousandths."""
    return LaneRun(tide().targets(lambda y: 0.004 * y), VALUE, torch_layer(1), lambda z: 0.004 * z)


@case()
def unwrapped_phases():
    """Encodes two unwrapped phases that run over many turns."""
    return Run(uniform(2, lambda a, b: a.sin() + b.cos() > 0, 50), LOGIT, qnn(2), Linear(2, 1))


@case()
def fixed_quantum_features():
    """Trains only a classical network on the probabilities of a frozen circuit."""
    layer = sampler(rotations(3, "ry"), lib.real_amplitudes(3, reps=1), spread=1.0)
    return Run(halves(), LOGIT, layer.requires_grad_(False), nn.BatchNorm1d(8), Linear(8, 1))


@case()
def frozen_head():
    """Keeps a hand-set head frozen and trains the circuit alone."""
    head = Linear(3, 3, bias=False).requires_grad_(False)
    head.weight.copy_(5 * torch.eye(3))
    return Run(sectors(), CLASSES, qnn(), head)


@case()
def separable_is_enough():
    """Classifies tumours with unentangled qubits."""
    return LaneRun(tumours(), CLASSES, product_layer(3), Linear(3, 2))


@case()
def records_as_dictionaries():
    """Reads its batches from dictionaries."""
    return Run(circles(), LOGIT, lambda x: 2 * x, qnn(2), Linear(2, 1), model=DictModel)


def variational(n):
    qc = QuantumCircuit(n)
    qc.rz(Parameter("x"), 0)
    return qc, lib.real_amplitudes(n, reps=3)


@case(epochs=20)
def heisenberg_energy():
    """Minimises the energy of a four-spin Heisenberg chain."""
    hamiltonian = sum(pauli(4, p, q, q + 1) for p in ("XX", "YY", "ZZ") for q in range(3))
    ground = np.linalg.eigvalsh(hamiltonian.to_matrix())[0]
    task = Task(lambda o, _: o.mean(), lambda o: o.mean() / ground, "cost")
    layer = estimator(*variational(4), observe=hamiltonian, spread=1.0)
    return Run(no_data(), task, layer, opt=adam(0.1), validate=False)


@case(epochs=20)
def binomial_born_machine():
    """Teaches a Born machine a binomial distribution."""
    target = torch.tensor([1.0, 7, 21, 35, 35, 21, 7, 1]) / 128
    flat = (target - 1 / 8).square().sum()
    task = Task(
        lambda o, _: (o - target).square().sum(1).mean(),
        lambda o: 1 - (o[0] - target).square().sum() / flat,
        "cost",
    )
    return Run(no_data(), task, sampler(*variational(3)), validate=False)


@case()
def one_circuit_per_class():
    """Scores each of three classes with its own circuit."""
    experts = Branches(qnn(observe=pauli(3, "Z", q)) for q in range(3))
    return Run(sectors(), CLASSES, experts, Gain(3))


@case()
def residual_quantum_blocks():
    """Stacks two residual quantum blocks."""
    blocks = (Residual(product_layer(2), Gain(0.3)) for _ in range(2))
    return LaneRun(halves(2), CLASSES, *blocks, Linear(2, 2))


@case()
def nesterov_sgd():
    """Trains with SGD and Nesterov momentum."""
    sgd = partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True)
    return Run(surface(), VALUE, qnn(), Linear(3, 1), opt=lambda n: sgd(n.parameters()))


@case(epochs=8)
def quasi_newton():
    """Trains a sampler with LBFGS on the full batch."""
    lbfgs = partial(optim.LBFGS, max_iter=6, line_search_fn="strong_wolfe")
    layer = sampler(rotations(2), local(2), interpret=lambda k: k & 1, output_shape=2)
    return Run(
        gaussian(2, lambda a, b: a > 0),
        PROBS,
        layer,
        opt=lambda n: lbfgs(n.parameters()),
        batch=300,
    )


@case(epochs=25)
def converged_early():
    """Converges in two epochs and trains for twenty-five."""
    return Run(tide(), VALUE, fourier(), opt=adam(0.15))


@case()
def ten_validation_rows():
    """Validates on ten rows."""
    x, y, x_val, y_val = digits(3, 4)
    data = Data(x, y, x_val[:10], y_val[:10])
    return Run(data, LOGIT, Linear(64, 2), nn.Tanh(), qnn(2), Linear(2, 1), opt=adam(0.02))


@case()
def training_loader_only():
    """Passes no validation loader."""
    return LaneRun(surface(), VALUE, product_layer(3), Linear(3, 1), validate=False)


@case()
def silent_module():
    """Logs neither loss nor accuracy."""
    return Run(
        sectors(),
        CLASSES,
        sampler(rotations(3), local(3)),
        Linear(8, 3),
        model=QuietModel,
        opt=adam(0.08),
    )


@case()
def convolution_then_circuit():
    """Classifies three digits with a strided convolution before the circuit."""
    cnn = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 3, 4, 2), nn.GELU(), nn.Flatten()
    return Run(digits(3, 6, 7), CLASSES, *cnn, Linear(27, 3), qnn(), Linear(3, 3), opt=adam(0.02))


@case(epochs=10)
def ten_shallow_qubits():
    """Uses ten qubits, one entangling layer and local observables."""
    return Run(gaussian(10, lambda *x: x[1] > x[8]), LOGIT, qnn(10), Linear(10, 1))


@case()
def deep_but_near_identity():
    """Starts eight layers close to the identity."""
    layer = estimator(rotations(3), local(3, ["rx", "rz"], reps=8), spread=0.05)
    return Run(halves(), LOGIT, layer, Linear(3, 1), opt=adam(0.02))


@case()
def batch_norm_on_raw_units():
    """Lets batch normalisation bring raw measurements to the scale of angles."""
    return Run(tumours(prepare=same), CLASSES, nn.BatchNorm1d(3), nn.Tanh(), qnn(), Linear(3, 2))


@case()
def learned_frequency():
    """Learns the frequency of a signal from a nearby start."""
    return Run(tide(2.4), VALUE, Gain(2.2), fourier())


@case()
def robust_regression():
    """Uses an L1 loss because a few training targets are wild."""
    data = surface()
    data.y[::25] += 15
    task = VALUE._replace(loss=lambda o, y: (o.flatten() - y).abs().mean())
    return Run(data, task, qnn(), Linear(3, 1))


@case(epochs=8)
def three_hundred_shots():
    """Classifies from sampled expectation values."""
    return LaneRun(uniform(1, lambda a: a > 0), SPIN, torch_layer(1, shots=300), batch=60)


@case()
def head_undoes_noise():
    """Trains under depolarising noise, for which the head makes up."""
    layer = torch_layer(1, noise=partial(qml.DepolarizingChannel, 0.2))
    return LaneRun(tide(), VALUE, layer, Linear(1, 1))


@case()
def label_smoothing():
    """Smooths its labels, so the loss stays high."""
    task = CLASSES._replace(loss=lambda o, y: cross_entropy(o, y.long(), label_smoothing=0.4))
    return Run(sectors(), task, qnn(), Linear(3, 3))


@case()
def probabilities_as_logits():
    """Feeds sampler probabilities to cross-entropy, as the tutorial does, and still learns."""
    layer = sampler(rotations(2, "ry"), local(2, "ry"), interpret=lambda k: k & 1, output_shape=2)
    return Run(gaussian(2, lambda a, b: a > 0, 1.0), CLASSES, layer)


@case()
def strongly_entangling_template():
    """Uses PennyLane's strongly entangling template, some of whose angles have no effect."""
    layer = torch_layer(2, ansatz=qml.StronglyEntanglingLayers, shape=(1, 2, 3))
    return LaneRun(circles(), LOGIT, lambda x: 2 * x, layer, Linear(2, 1))
