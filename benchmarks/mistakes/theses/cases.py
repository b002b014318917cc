"""Failed and awkward-but-healthy training runs of hybrid quantum-classical networks."""

import copy
import itertools
from dataclasses import dataclass
from functools import cache, partial
from math import pi
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import pennylane as qml
import torch
import torch.nn.functional as F
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import noise as aer
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from sklearn import datasets, decomposition, metrics, preprocessing
from torch import nn, optim
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import accelerate

# ---- Data: a source maps (rng, rows) to features and targets; integer targets are classes.


@cache
def bundled(name):
    return getattr(datasets, f"load_{name}")(return_X_y=True)


def table(name, classes=None):
    def source(rng, rows):
        x, y = bundled(name)
        if classes:
            x, y = x[np.isin(y, classes)], np.searchsorted(classes, y[np.isin(y, classes)])
        return x, y

    return source


def formula(width, target, noise=0.05):
    def source(rng, rows):
        x = rng.uniform(-1, 1, (rows, width))
        y = target(x.T).T
        return x, y + noise * y.std(0) * rng.normal(size=y.shape) if y.dtype.kind == "f" else 1 * y

    return source


def toy(name, **options):
    make = getattr(datasets, f"make_{name}")
    return lambda rng, rows: make(rows, random_state=int(rng.integers(10**6)), **options)


def clusters(width, shares, gap=3.5):
    def source(rng, rows):
        y = rng.choice(len(shares), rows, p=np.divide(shares, sum(shares)))
        return gap * np.eye(width)[y] + rng.normal(size=(rows, width)), y

    return source


def series(rng, rows):
    t = np.arange(rows + 5)
    signal = np.sin(t / 3) + 0.5 * np.sin(t / 1.3) + 0.05 * rng.normal(size=len(t))
    windows = np.lib.stride_tricks.sliding_window_view(signal, 6)
    return windows[:, :5], windows[:, 5]


IRIS, WINE, CANCER = table("iris"), table("wine"), table("breast_cancer")
DIGITS, DIGITS4 = table("digits", range(6)), table("digits", range(4))
MOONS, RINGS = toy("moons", noise=0.12), toy("circles", noise=0.08, factor=0.5)
FRIEDMAN = toy("friedman1", n_features=5, noise=0.5)
BLOBS3, BLOBS4 = clusters(3, [1, 1, 1]), clusters(4, [1, 1, 1, 1], 4)
PLANE = formula(4, lambda x: x[0] + x[1] - x[2] + x[3] > 0)
XOR = formula(3, lambda x: x[0] * x[2] > 0)
SMOOTH = formula(3, lambda x: np.sin(2 * x[0]) + x[1] * x[2] + 0.5 * x[1])
SLOPE = formula(4, lambda x: 0.3 * (x[0] - x[1] + x[2] + x[3]))
PAIR = formula(4, lambda x: np.stack([x[0] + x[1] ** 2, np.sin(2 * x[2]) - x[3]]))
WAVE = formula(1, lambda x: np.sin(6 * x[0]) + x[0])
PRICES = formula(4, lambda x: 250 + 60 * x[0] + 40 * x[1] * x[2] - 50 * x[3])


def fitted(make):
    """Fit a transformer on the training rows and apply it to both parts."""

    def step(d):
        scaler = make().fit(d.x)
        d.x, d.vx = scaler.transform(d.x), scaler.transform(d.vx)

    return step


def change(*names, to):
    """Replace some of x, y (training) and vx, vy (validation) by to(array, rng)."""

    def step(d):
        for name in names:
            setattr(d, name, to(getattr(d, name), d.rng))

    return step


def features(to):
    return change("x", "vx", to=lambda x, rng: to(x))


def span(low, high):
    return fitted(lambda: preprocessing.MinMaxScaler((low, high), clip=True))


def pca(width):
    return fitted(lambda: decomposition.PCA(width, svd_solver="full"))


def sprinkle(share, value):
    return lambda a, rng: np.where(rng.random(a.shape) < share, value(a, rng), a)


STANDARD, ANGLES = fitted(preprocessing.StandardScaler), span(-pi / 2, pi / 2)


def standard_targets(d):
    d.y, d.vy = ((y - d.y.mean(0)) / d.y.std(0) for y in (d.y, d.vy))


def sort_training_rows(d):
    d.x, d.y = d.x[np.argsort(d.y, kind="stable")], np.sort(d.y)


def refit_pca(d):
    d.x, d.vx = (decomposition.PCA(4, svd_solver="full").fit_transform(x) for x in (d.x, d.vx))


def leak_target(d):
    d.x = np.c_[d.x, d.y]
    d.vx = np.c_[d.vx, np.full(len(d.vx), d.y.mean())]


def load(c, seed):
    rng = np.random.default_rng(seed)
    x, y = c.data(rng, c.rows)
    order = rng.permutation(len(y))[: c.rows]
    if c.order:
        order = order[np.argsort(c.order(x[order], y[order]), kind="stable")]
    train, val = np.split(order, [int(c.share * len(order))])
    d = SimpleNamespace(x=x[train], y=y[train], vx=x[val], vy=y[val], rng=rng)
    d.classes = int(y.max()) + 1 if y.dtype.kind == "i" else 0
    for step in c.prep:
        step(d)
    d.x, d.vx = (torch.tensor(a, dtype=torch.float32) for a in (d.x, d.vx))
    d.y, d.vy = (
        torch.tensor(a).long() if d.classes else torch.tensor(a).float().reshape(len(a), -1)
        for a in (d.y, d.vy)
    )
    return d


# ---- Circuits: a block yields (gate, wires, *angles) from inputs x, weights w and n qubits.


def encode(gate="ry", scale=1.0, hadamard=False, column=None):
    def block(x, w, n):
        if hadamard:
            yield from (("h", [q]) for q in range(n))
        for i in range(max(n, len(x))):
            value = x[column(i) if column else i % len(x)]
            yield gate, [i % n], scale * value

    return block


def dense(second):
    def block(x, w, n):
        for q in range(n):
            yield "ry", [q], x[q]
            yield second, [q], x[n + q]

    return block


def zz_map(x, w, n):
    yield from encode("rz", 2.0, hadamard=True)(x, w, n)
    for q in range(n - 1):
        yield "rzz", [q, q + 1], 2 * (pi - x[q]) * (pi - x[q + 1])


def amplitudes(x, w, n):
    yield "amplitudes", range(n)


def ansatz(gates="ry rz", link="cx", depth=2, ring=False, shared=False, qubits=None):
    def block(x, w, n):
        n, one = qubits or n, next(w) if shared else None
        for layer in range(depth):
            if link and layer:
                yield from ((link, [q, (q + 1) % n]) for q in range(n - 1 + ring))
            for gate, q in itertools.product(gates.split(), range(n)):
                yield gate, [q], one if shared else next(w)

    return block


def flips(*wires):
    return lambda x, w, n: (("x", [q]) for q in wires)


def hopping(x, w, n):
    for q in [*range(0, n - 1, 2), *range(1, n - 1, 2)]:
        angle = next(w)
        yield from ((gate, [q, q + 1], angle) for gate in ("rxx", "ryy"))
        yield "rzz", [q, q + 1], next(w)
        yield "rz", [q], next(w)


def paulis(letter, wires=None):
    return lambda n: [[(letter, [q], 1.0)] for q in wires or range(n)]


def ising(n, field=1.0):
    return [[("ZZ", [q, q + 1], -1) for q in range(n - 1)] + [("X", [q], -field) for q in range(n)]]


def heisenberg(n):
    return [[(p, [q, q + 1], 1.0) for q in range(n - 1) for p in ("XX", "YY", "ZZ")]]


def max_cut(n):
    return [[("ZZ", [q, (q + 1) % n], 1.0) for q in range(n)]]


def gate_noise(error, gates=("cx",)):
    model = aer.NoiseModel()
    model.add_all_qubit_quantum_error(error, list(gates))
    return model


def depolarizing(p):
    return {"noise": gate_noise(aer.depolarizing_error(p, 2))}


def relaxation(t1):
    error = aer.thermal_relaxation_error(t1, t1, 1.0)
    return {"noise": gate_noise(error.tensor(error))}


PENNYLANE = {
    "h": qml.Hadamard,
    "x": qml.PauliX,
    "cx": qml.CNOT,
    "cz": qml.CZ,
    "rx": qml.RX,
    "ry": qml.RY,
    "rz": qml.RZ,
} | {"rxx": qml.IsingXX, "ryy": qml.IsingYY, "rzz": qml.IsingZZ}


def quantum_layer(c, width):
    """Return the stock layer of a configuration and its number of outputs."""

    def gates(x, w):
        return [gate for block in c.circuit for gate in block(x, w, c.n)]

    counter = itertools.count()
    gates([0.0] * width, counter)
    start = c.init(next(counter))
    outputs = (c.bins or 2**c.n) if c.read is None else len(c.read(c.n))
    if c.kind == "pennylane":

        def observable(terms):
            words = [
                qml.pauli.PauliWord(dict(zip(wires, p, strict=True))).operation()
                for p, wires, _ in terms
            ]
            return qml.dot([t[2] for t in terms], words) if len(terms) > 1 else words[0]

        @qml.qnode(qml.device("default.qubit", wires=c.n), interface="torch")
        def node(inputs, weights):
            for name, wires, *angles in gates(
                [inputs[..., i] for i in range(width)], iter(weights)
            ):
                if name == "amplitudes":
                    qml.AmplitudeEmbedding(inputs, wires, pad_with=0.0, normalize=True)
                else:
                    PENNYLANE[name](*angles, wires=wires)
            if c.read is None:
                return qml.probs(range(c.n))
            values = [qml.expval(observable(terms)) for terms in c.read(c.n)]
            return values if width else values[0]

        if not width:
            return lambda **device: Bare(accelerate(lift(node), **device), start), outputs
        layer = qml.qnn.TorchLayer(node, {"weights": len(start)}, {"weights": start})
        return partial(accelerate, layer), outputs
    x, w, circuit = (
        ParameterVector("x", width),
        ParameterVector("w", len(start)),
        QuantumCircuit(c.n),
    )
    for name, wires, *angles in gates(x, iter(w)):
        getattr(circuit, name)(*angles, *wires)
    common = {"circuit": circuit, "weight_params": list(w), "input_gradients": True}
    common["input_params"] = [p for p in x if p in circuit.parameters]
    if c.kind == "sampler":
        binned = {"interpret": c.interpret, "output_shape": c.bins} if c.bins else {}
        network = SamplerQNN(**common, **binned)
    else:
        operators = [SparsePauliOp.from_sparse_list(terms, c.n) for terms in c.read(c.n)]
        network = EstimatorQNN(**common, observables=operators, default_precision=0.0)
    return partial(accelerate, TorchConnector(network, start)), outputs


def lift(node):
    """The same QNode as a function of its weights alone."""
    return qml.QNode(lambda weights: node.func(None, weights), node.device, interface="torch")


# ---- Modules


class Bare(nn.Module):
    def __init__(self, node, start):
        super().__init__()
        self.node, self.angles = node, nn.Parameter(start)

    def forward(self):
        return self.node(self.angles)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def stack(*parts):
    """A maker of layers: "linear" maps to the output width, a number to that hidden width."""

    def make(width, out):
        layers = []
        for part in parts:
            if part == "linear" or isinstance(part, int):
                layers.append(nn.Linear(width, width := out if part == "linear" else part))
            elif part is nn.BatchNorm1d or part is nn.LayerNorm:
                layers.append(part(width))
            else:
                layers.append(copy.deepcopy(part) if isinstance(part, nn.Module) else Apply(part))
        return nn.Sequential(*layers)

    return make


def convolution(pool):
    return lambda width, out: nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 3, 3),
        nn.AdaptiveAvgPool2d(pool),
        nn.Flatten(),
        nn.Linear(3 * pool**2, out),
        nn.Tanh(),
    )


def usual_loss(out, y):
    if y.is_floating_point():
        return F.mse_loss(out, y)
    if out.shape[1] == 1:
        return F.binary_cross_entropy_with_logits(out[:, 0], y.float())
    return F.cross_entropy(out, y)


def log_likelihood(out, y):
    return F.nll_loss(torch.log(out + 1e-7), y)


def balanced_loss(out, y, power=-1):
    counts = torch.bincount(y, minlength=out.shape[1]) + 1.0
    return F.cross_entropy(out, y, weight=counts**power)


def adam(lr=0.03, part=None, kind=optim.Adam, **options):
    return lambda m: kind((part(m) if part else m).parameters(), lr=lr, **options)


def sgd(lr, **options):
    return adam(lr, kind=optim.SGD, **options)


def schedule(kind, interval="epoch", monitor=None, **options):
    return lambda o: {"scheduler": kind(o, **options), "interval": interval, "monitor": monitor}


class Hybrid(pl.LightningModule):
    """Front, circuit and head; logs nothing and has no validation step."""

    def __init__(self, c, width, out):
        super().__init__()
        self.c = c
        inputs = (c.inputs or c.n) if c.front else width
        self.front = c.front(width, inputs) if c.front else nn.Identity()
        self.quantum, width = self.make_quantum(inputs)
        self.head = c.head(width, c.outputs or out) if c.head else nn.Identity()

    def make_quantum(self, inputs):
        make, width = quantum_layer(self.c, inputs)
        return make(**self.c.device), width

    def forward(self, x):
        return self.head(self.quantum(self.front(x)))

    def decide(self, out):
        if self.c.decide:
            return self.c.decide(out)
        return out.argmax(1) if out.shape[1] > 1 else (out[:, 0] > 0).long()

    def evaluate(self, batch):
        x, y = (batch["features"], batch["target"]) if isinstance(batch, dict) else batch
        out = self(x)
        return self.c.loss(out, y), out, y

    def training_step(self, batch, batch_idx):
        loss = self.evaluate(batch)[0]
        return loss + self.c.penalty(self) if self.c.penalty else loss

    def configure_optimizers(self):
        optimizer = self.c.optimizer(self)
        if self.c.schedule:
            return {"optimizer": optimizer, "lr_scheduler": self.c.schedule(optimizer)}
        return optimizer


class Quiet(Hybrid):
    def validation_step(self, batch, batch_idx):
        return self.evaluate(batch)[0]


class Logged(Hybrid):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("train_loss", loss)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        loss, out, y = self.evaluate(batch)
        self.log("val_loss", loss, batch_size=len(y))
        if not y.is_floating_point():
            self.log("val_acc", (self.decide(out) == y).float().mean(), batch_size=len(y))


class Manual(Logged):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizers, loss = self.optimizers(), self.evaluate(batch)[0]
        for action in self.c.actions.split():
            if action == "backward":
                self.manual_backward(loss)
                continue
            for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
                getattr(optimizer, action)()
        self.log("train_loss", loss)


class Stacked(Logged):
    def make_quantum(self, inputs):
        first, width = super().make_quantum(inputs)
        second, width = super().make_quantum(width)
        return nn.Sequential(first, second), width


class Patches(Quiet):
    def make_quantum(self, inputs):
        (left, width), (right, _) = (Hybrid.make_quantum(self, inputs // 2) for _ in range(2))
        return nn.ModuleList([left, right]), 2 * width

    def forward(self, x):
        halves = zip(self.quantum, self.front(x).chunk(2, 1), strict=True)
        return self.head(torch.cat([layer(half) for layer, half in halves], 1))


class Residual(Logged):
    def forward(self, x):
        x = self.front(x)
        return self.head(x + self.quantum(x))


class FreshHead(Quiet):
    def forward(self, x):
        return nn.Linear(self.c.n, self.head[0].out_features)(self.quantum(self.front(x)))


class Deployed(Logged):
    """Trains on one device and validates the same weights on another."""

    def make_quantum(self, inputs):
        make, width = quantum_layer(self.c, inputs)
        self.backend = quantum_layer(self.c, inputs)[0](**self.c.backend).requires_grad_(False)
        return make(**self.c.device), width

    def forward(self, x):
        if self.training:
            return super().forward(x)
        self.backend.load_state_dict(self.quantum.state_dict())
        return self.head(self.backend(self.front(x)))


class Energy(Hybrid):
    def forward(self):
        return self.quantum().sum()

    def training_step(self, batch, batch_idx):
        energy = self()
        self.log("energy", energy)
        return energy


def fill(part, how):
    return lambda m: [how(p) for p in getattr(m, part).parameters()]


def freeze(part):
    return lambda m: getattr(m, part).requires_grad_(False)


def pretrain_and_freeze_front(m, d):
    probe = nn.Sequential(m.front, nn.Linear(m.c.n, d.classes))
    optimizer = optim.Adam(probe.parameters(), 0.03)
    for _ in range(60):
        F.cross_entropy(probe(d.x), d.y).backward()
        optimizer.step()
        optimizer.zero_grad()
    m.front.requires_grad_(False)


# ---- The shared builder

RY, MIX, LINEAR = encode(), ansatz(), stack("linear")
SQUASH, HIDDEN = stack("linear", nn.Tanh()), stack(16, nn.Tanh(), "linear")
DEFAULTS = {
    "data": None,
    "rows": 600,
    "share": 0.65,
    "order": None,
    "prep": [STANDARD],
    "batch": 32,
    "shuffle": True,
    "validate": True,
    "dictionaries": False,
    "kind": "pennylane",
    "n": 4,
    "inputs": None,
    "front": SQUASH,
    "circuit": [RY, MIX],
    "init": lambda k: 0.3 * torch.randn(k),
    "read": paulis("Z"),
    "bins": None,
    "interpret": None,
    "device": {},
    "head": LINEAR,
    "outputs": None,
    "decide": None,
    "loss": usual_loss,
    "penalty": None,
    "module": Logged,
    "setup": None,
    "pretrain": None,
    "optimizer": adam(),
    "schedule": None,
    "actions": "zero_grad backward step",
    "epochs": 25,
}


@dataclass
class Case:
    stages: tuple
    options: dict
    mistake: dict
    mendable: bool = True

    @property
    def epochs(self):
        return self.config(True).epochs

    def config(self, fixed):
        return SimpleNamespace(**DEFAULTS | self.options | ({} if fixed else self.mistake))

    def build(self, fixed, seed):
        c = self.config(fixed)
        pl.seed_everything(seed, verbose=False)
        if c.data is None:
            return c.module(c, 0, 1), DataLoader(range(10)), None
        d = load(c, seed)
        module = c.module(c, d.x.shape[1], d.classes or d.y.shape[1])
        if c.setup:
            c.setup(module)
        if c.pretrain:
            c.pretrain(module, d)
        train, val = TensorDataset(d.x, d.y), TensorDataset(d.vx, d.vy)
        if c.dictionaries:
            train, val = ([{"features": x, "target": y} for x, y in s] for s in (train, val))
        generator = torch.Generator().manual_seed(seed)
        train = DataLoader(train, c.batch, shuffle=c.shuffle, generator=generator)
        return module, train, DataLoader(val, 128) if c.validate else None

    @torch.no_grad()
    def score(self, module, fixed, seed):
        c = self.config(fixed)
        torch.manual_seed(seed)
        module.eval()
        if c.data is None:
            matrix = SparsePauliOp.from_sparse_list(c.read(c.n)[0], c.n).to_matrix()
            energy = np.mean([float(module()) for _ in range(20)])
            return float(energy / np.linalg.eigvalsh(matrix)[0])  # all are traceless
        d = load(c, seed)
        out = module(d.vx).nan_to_num(0.0, 0.0, 0.0)
        if d.classes:
            return float(metrics.balanced_accuracy_score(d.vy, module.decide(out)))
        return float(metrics.r2_score(d.vy, c.decide(out) if c.decide else out))

    def chance(self, seed):
        c = self.config(True)
        classes = c.data and load(c, seed).classes
        return 1 / classes if classes else 0.0


CASES = {}


def run(data, n, *presets, **options):
    merged = {"data": data, "n": n}
    for preset in presets:
        merged |= preset
    return merged | options


def wrong(name, stages, options, mendable=True, **mistake):
    CASES[name] = Case(tuple(stages.split()), options, mistake, mendable)


def healthy(name, options):
    CASES[name] = Case((), options, {})


def binned(bins):
    return {"kind": "sampler", "read": None, "bins": bins, "interpret": lambda b: b % bins}


EST, SAMP, QUIET = {"kind": "estimator"}, {"kind": "sampler", "read": None}, {"module": Quiet}
DIRECT = {"front": None, "prep": [ANGLES], "optimizer": adam(0.06)}
PROBABILITIES = {"head": None, "loss": log_likelihood}
ONE_QUBIT = {"read": paulis("Z", [0]), "outputs": 1}
VQE = {"module": Energy, "front": None, "head": None, "optimizer": adam(0.08), "epochs": 12}
SCALED = {"prep": [STANDARD, standard_targets]}
LONG = {"epochs": 40}
GENTLE = {"prep": [span(0.6, 2.5)], "circuit": [RY, ansatz("ry", "cz")]}

# ---- Mistakes in the data

# Features and labels were shuffled by two separate calls.
wrong(
    "shuffled_apart",
    "data",
    run(CANCER, 4, EST),
    False,
    prep=[STANDARD, change("y", "vy", to=lambda y, rng: rng.permutation(y))],
)
# A row lost partway through the label file shifts every later label by one.
wrong(
    "labels_slip_by_a_row",
    "data",
    run(BLOBS4, 4, QUIET),
    False,
    prep=[
        STANDARD,
        change(
            "y", "vy", to=lambda y, _: np.r_[y[: len(y) * 3 // 5], np.roll(y[len(y) * 3 // 5 :], 1)]
        ),
    ],
)
# A file sorted by class is cut without shuffling, so the last class is never trained on.
wrong("split_of_sorted_file", "data", run(WINE, 3, SAMP), False, order=lambda x, y: y)
# The scaler is applied to the training rows only.
wrong(
    "validation_not_scaled",
    "data",
    run(IRIS, 4, batch=16),
    prep=[change("x", to=lambda x, _: preprocessing.scale(x))],
)
# Class names are numbered by first appearance in each file, which swaps two of them.
wrong(
    "label_codes_differ",
    "data",
    run(DIGITS, 6, SAMP),
    False,
    prep=[STANDARD, change("vy", to=lambda y, _: np.array([0, 2, 1, 3, 4, 5])[y])],
)
# A few missing cells were never imputed.
wrong(
    "missing_cells",
    "data",
    run(WINE, 4, QUIET),
    False,
    prep=[change("x", "vx", to=sprinkle(0.005, lambda *_: np.nan)), STANDARD],
)
# Missing cells are coded -999 and go through the scaler as numbers.
wrong(
    "sentinel_values",
    "data",
    run(BLOBS4, 4, EST, DIRECT),
    False,
    prep=[change("x", "vx", to=sprinkle(0.02, lambda *_: -999)), ANGLES],
)
# The first four columns are taken to fit four qubits, not the useful ones.
wrong(
    "first_columns_only",
    "data",
    run(DIGITS4, 4, prep=[pca(4), STANDARD]),
    False,
    prep=[features(lambda x: x[:, :4]), STANDARD],
)
# The training set was cut to a handful of rows to spare the simulator.
wrong("tiny_subsample", "data", run(DIGITS, 6, EST), False, share=0.03)
# A column derived from the target is known in training and mean-filled in validation.
wrong("leaked_column", "data", run(SMOOTH, 5, LONG), False, prep=[leak_target, STANDARD])
# PCA is fitted afresh on the validation rows.
wrong("pca_refitted", "data", run(DIGITS, 6, prep=[pca(4), STANDARD]), prep=[refit_pca, STANDARD])
# A few training targets were typed with the decimal point one place off.
wrong(
    "decimal_slips_in_targets",
    "data",
    run(FRIEDMAN, 5, EST, SCALED),
    False,
    prep=[change("y", to=sprinkle(0.03, lambda y, _: 10 * y)), STANDARD, standard_targets],
)
# The features pass through an integer array.
wrong(
    "features_cast_to_int",
    "data",
    run(SLOPE, 4, prep=[features(lambda x: 1.3 * x)]),
    False,
    prep=[features(lambda x: (1.3 * x).astype(int))],
)

# ---- Mistakes in the classical front

# Raw measurements in the hundreds saturate the tanh before the circuit.
wrong("raw_features_saturate", "data front", run(WINE, 4, EST), prep=[])
# The front's output takes a detour through NumPy, which cuts its gradient.
wrong("front_detached", "front", run(DIGITS4, 4), front=stack("linear", nn.Tanh(), torch.detach))
# The backbone is frozen as in a transfer tutorial, but its weights were never loaded.
wrong("random_front_frozen", "front", run(DIGITS, 6, EST, QUIET), setup=freeze("front"))
# The front narrows to one unit before it fans out to the qubits.
wrong(
    "one_unit_bottleneck",
    "front",
    run(PAIR, 4, front=stack(8, nn.Tanh(), "linear")),
    front=stack(1, nn.Tanh(), "linear"),
)
# All the weights of a ReLU front start at zero.
wrong(
    "front_starts_at_zero",
    "front",
    run(MOONS, 3, SAMP, front=stack(16, nn.ReLU(), "linear")),
    setup=fill("front", nn.init.zeros_),
)
# Dropout of one half acts on the three angles themselves.
wrong(
    "dropout_on_angles",
    "front",
    run(PAIR, 3, EST, front=HIDDEN),
    front=stack(16, nn.Tanh(), "linear", nn.Dropout(0.5)),
)
# LayerNorm over two angles leaves only which one is larger.
wrong(
    "layer_norm_of_two",
    "front",
    run(clusters(4, [1, 1, 1], 4), 2, front=stack("linear", nn.BatchNorm1d)),
    front=stack("linear", nn.LayerNorm),
)
# Global average pooling discards where the strokes are.
wrong(
    "pooled_to_one_pixel", "front", run(DIGITS, 6, EST, front=convolution(4)), front=convolution(1)
)
# Keras's momentum of 0.999 is ported as 0.001, so the running statistics never catch up.
wrong(
    "stale_batch_norm",
    "front",
    run(WINE, 3, prep=[], front=stack(nn.BatchNorm1d, "linear", nn.Tanh())),
    setup=lambda m: setattr(m.front[0], "momentum", 0.001),
)
# A wide, unbounded front starts from unit normal weights and its angles wrap many times.
wrong(
    "front_starts_too_large",
    "front",
    run(DIGITS4, 5, QUIET, front=LINEAR, optimizer=adam(0.01)),
    setup=fill("front", nn.init.normal_),
)

# ---- Mistakes in the encoding

# Angles are given in degrees.
wrong(
    "angles_in_degrees", "encoding", run(BLOBS3, 3, DIRECT), circuit=[encode(scale=180 / pi), MIX]
)
# Standardised features are multiplied by pi as if they lay in [-1, 1].
wrong(
    "z_scores_times_pi",
    "encoding",
    run(BLOBS3, 3, EST, DIRECT, prep=[STANDARD], circuit=[encode(scale=0.8), MIX]),
    circuit=[encode(scale=pi), MIX],
)
# A full turn gives the smallest and the largest value the same state.
wrong(
    "full_turn_range",
    "encoding",
    run(SLOPE, 4, SAMP, DIRECT, prep=[span(0, 1)], circuit=[encode(scale=2), MIX]),
    circuit=[encode(scale=2 * pi), MIX],
)
# Features that are already in [0, 1] are divided by 255 in the rotation.
wrong(
    "angles_too_small",
    "encoding",
    run(
        table("digits", [0, 1, 4]),
        4,
        DIRECT,
        prep=[pca(4), span(0, 1)],
        circuit=[encode(scale=pi), MIX],
    ),
    circuit=[encode(scale=pi / 255), MIX],
)
# Phase rotations act on |0> because the Hadamards are missing.
wrong(
    "phase_without_hadamard",
    "encoding",
    run(CANCER, 3, EST, circuit=[encode("rz", hadamard=True), ansatz("rx ry")]),
    circuit=[encode("rz"), ansatz("rx ry")],
)
# Amplitude encoding normalises away the radius, which is the class.
wrong(
    "amplitudes_lose_norm",
    "encoding",
    run(
        RINGS,
        2,
        DIRECT,
        read=None,
        prep=[STANDARD],
        circuit=[amplitudes, MIX],
        front=stack(lambda x: F.pad(x, (0, 1), value=1.0)),
        inputs=3,
    ),
    front=None,
)
# Amplitude encoding of centred features cannot tell x from -x.
wrong(
    "amplitudes_lose_sign",
    "encoding",
    run(PLANE, 4, DIRECT, QUIET, circuit=[encode(scale=0.6), MIX]),
    circuit=[amplitudes, MIX],
)
# The usual two-fold ZZ feature map on [0, pi] scrambles a simple table.
wrong(
    "zz_map_too_rough",
    "encoding",
    run(WINE, 5, EST, DIRECT, prep=[STANDARD, pca(5), span(0, pi)]),
    circuit=[zz_map, zz_map, MIX],
)
# The loop rotates every qubit by the first feature.
wrong(
    "same_feature_everywhere",
    "encoding",
    run(BLOBS4, 4, DIRECT),
    circuit=[encode(column=lambda i: 0), MIX],
)
# Two features per qubit use the same axis, so only their sum arrives.
wrong(
    "features_share_an_axis",
    "encoding",
    run(
        clusters(6, [1] * 6, 5),
        3,
        SAMP,
        DIRECT,
        LONG,
        prep=[span(0.5, 2.6)],
        circuit=[dense("rz"), ansatz(depth=3)],
    ),
    circuit=[dense("ry"), ansatz(depth=3)],
)
# One upload of the input cannot give the frequency of the target.
wrong(
    "no_reuploading",
    "encoding",
    run(WAVE, 2, DIRECT, LONG, circuit=[RY, MIX] * 3),
    circuit=[RY, MIX, MIX, MIX],
)
# Features are thresholded to bits for a basis encoding.
wrong(
    "basis_encoding_of_reals",
    "encoding front",
    run(SLOPE, 4, EST, DIRECT, GENTLE),
    front=stack(lambda x: pi * (x > pi / 2)),
)
# An arcsine encoding meets standardised values outside [-1, 1].
wrong(
    "arcsine_out_of_domain",
    "encoding front",
    run(IRIS, 4, DIRECT, LONG, prep=[STANDARD], batch=16, front=stack(torch.atan)),
    front=stack(torch.asin),
)

# ---- Mistakes in the trainable circuit

# Every trainable gate is a Z rotation and commutes with the measurement.
wrong(
    "diagonal_ansatz",
    "circuit",
    run(PLANE, 4, EST, DIRECT, circuit=[RY, ansatz("ry", "cz")]),
    circuit=[RY, ansatz("rz", "cz")],
)
# Without entangling gates no output depends on two features at once.
wrong(
    "no_entanglement",
    "circuit",
    run(XOR, 3, DIRECT, LONG, circuit=[RY, ansatz(depth=3)]),
    circuit=[RY, ansatz(link=None, depth=3)],
)
# One parameter object is reused for every gate.
wrong(
    "one_shared_angle",
    "circuit",
    run(BLOBS3, 3, binned(3), DIRECT, PROBABILITIES, circuit=[RY, ansatz(depth=5)]),
    circuit=[RY, ansatz(depth=5, shared=True)],
)
# An all-zero start is a stationary point of the energy.
wrong(
    "stationary_start",
    "circuit",
    run(None, 4, VQE, read=heisenberg, circuit=[ansatz("ry", depth=4)]),
    init=torch.zeros,
)
# A deep, randomly started circuit on eight qubits scrambles its inputs.
wrong(
    "deep_random_circuit",
    "circuit",
    run(
        formula(8, lambda x: x.sum(0) / 3),
        8,
        DIRECT,
        rows=300,
        circuit=[RY, ansatz("ry", "cz")],
        prep=[span(0, pi)],
    ),
    circuit=[RY, ansatz(depth=12, ring=True)],
    init=lambda k: 2 * pi * torch.rand(k),
)
# The ansatz conserves particle number and starts with the wrong number.
wrong(
    "wrong_particle_sector",
    "circuit",
    run(None, 6, EST, VQE, read=heisenberg, circuit=[flips(0, 2, 4), *[hopping] * 3]),
    circuit=[flips(0), *[hopping] * 3],
)
# A single layer of rotations is too shallow for an entangled ground state.
wrong(
    "too_shallow_for_ground_state",
    "circuit",
    run(None, 4, VQE, read=heisenberg, circuit=[ansatz(depth=4)]),
    circuit=[ansatz(depth=1)],
)
# The ansatz is composed before the feature map, not after it.
wrong(
    "ansatz_before_encoding",
    "circuit encoding",
    run(
        MOONS,
        3,
        EST,
        DIRECT,
        ONE_QUBIT,
        LONG,
        circuit=[encode(scale=1.5), ansatz(depth=4, ring=True)],
    ),
    circuit=[ansatz(depth=4, ring=True), encode(scale=1.5)],
)
# The ansatz keeps the width of an earlier, smaller experiment.
wrong(
    "ansatz_on_too_few_qubits",
    "circuit",
    run(None, 6, EST, VQE, read=partial(ising, field=2.0), circuit=[ansatz("ry", depth=3)]),
    circuit=[ansatz("ry", depth=3, qubits=3)],
)

# ---- Mistakes in the readout

# One expectation value has to separate six classes.
wrong(
    "one_value_for_six_classes",
    "readout",
    run(clusters(6, [1] * 6, 4), 5, EST, epochs=15),
    read=paulis("Z", [0]),
)
# Y is measured on a circuit whose amplitudes are all real.
wrong(
    "y_of_a_real_state",
    "readout",
    run(CANCER, 4, QUIET, circuit=[RY, ansatz("ry")]),
    read=paulis("Y"),
)
# The default all-qubit parity is the only thing measured.
wrong(
    "global_parity",
    "readout",
    run(formula(7, lambda x: x.sum(0) / 3), 7, EST, DIRECT, GENTLE),
    read=lambda n: [[("Z" * n, range(n), 1.0)]],
)
# The parity function of a binary tutorial is kept for three classes.
wrong(
    "parity_for_three_classes",
    "readout",
    run(WINE, 3, binned(3), PROBABILITIES),
    interpret=lambda b: b.bit_count() % 2,
)
# The qubit order is read backwards, so the observable sits on an idle spare qubit.
wrong(
    "idle_qubit_measured",
    "readout",
    run(
        CANCER, 5, EST, ONE_QUBIT, inputs=4, circuit=[lambda x, w, n: RY(x, w, 4), ansatz(qubits=4)]
    ),
    read=paulis("Z", [4]),
)
# Two of five qubits are measured, and the others lie outside their light cone.
wrong(
    "outside_the_light_cone",
    "readout circuit",
    run(clusters(5, [1] * 5, 4.5), 5, DIRECT, circuit=[RY, ansatz("ry", "cz")]),
    read=paulis("Z", [0]),
)

# ---- Mistakes in the head

# A bare expectation value in [-1, 1] is fitted to a wider target.
wrong(
    "output_range_too_narrow",
    "head",
    run(formula(3, lambda x: 2 * x[0] + x[1] - 1.5 * x[2]), 3, EST, ONE_QUBIT),
    head=None,
)
# A sigmoid left over from a classifier ends a regressor.
wrong("sigmoid_on_regression", "head", run(series, 5), head=stack("linear", nn.Sigmoid()))
# A ReLU follows the last layer as it does the others.
wrong("relu_on_logits", "head", run(DIGITS, 6, QUIET), head=stack("linear", nn.ReLU()))
# A softmax over one output is always one.
wrong(
    "softmax_of_one_output",
    "head",
    run(
        CANCER,
        2,
        outputs=1,
        head=stack("linear", nn.Sigmoid()),
        decide=lambda p: (p[:, 0] > 0.5).long(),
        loss=lambda p, y: F.binary_cross_entropy(p[:, 0], y.float()),
    ),
    head=stack("linear", nn.Softmax(1)),
)
# The last layer is created inside forward, so it is new at every call.
wrong("head_built_in_forward", "head", run(IRIS, 3, EST, QUIET, LONG), module=FreshHead)
# Probabilities go into a loss that applies the sigmoid again.
wrong(
    "sigmoid_twice",
    "head loss",
    run(clusters(4, [3, 1], 2.5), 4, outputs=1),
    head=stack("linear", nn.Sigmoid()),
)
# Functional dropout stays on during validation.
wrong(
    "dropout_never_off",
    "head",
    run(BLOBS4, 3, EST, head=stack(nn.Dropout(0.5), "linear")),
    head=stack(lambda z: F.dropout(z, 0.5), "linear"),
)
# The outputs are stacked wire by wire and then reshaped, which mixes the rows of a batch.
wrong(
    "outputs_mixed_across_rows",
    "head",
    run(BLOBS3, 3),
    head=stack(lambda z: z.T.reshape(z.shape), "linear"),
)
# The head has to climb to targets in the hundreds from a standard start.
wrong("targets_in_the_hundreds", "head data", run(PRICES, 4, SAMP, SCALED), prep=[STANDARD])

# ---- Mistakes in the loss

# A column of predictions is broadcast against a row of targets.
wrong(
    "broadcast_error",
    "loss",
    run(FRIEDMAN, 5, SCALED),
    loss=lambda out, y: ((out - y[:, 0]) ** 2).mean(),
)
# The log-likelihood is minimised: its minus sign is missing.
wrong(
    "missing_minus",
    "loss",
    run(CANCER, 3, binned(2), PROBABILITIES),
    loss=lambda p, y: -log_likelihood(p, y),
)
# A hinge loss is given labels 0 and 1, so one class never pushes back.
wrong(
    "hinge_with_zero_labels",
    "loss",
    run(PLANE, 4, outputs=1, loss=lambda out, y: F.relu(1 - (2 * y - 1) * out[:, 0]).mean()),
    loss=lambda out, y: F.relu(1 - y * out[:, 0]).mean(),
)
# Classes are weighted by their counts rather than by the inverse.
wrong(
    "class_weights_inverted",
    "loss",
    run(clusters(4, [12, 1], 1.8), 4, EST, loss=balanced_loss, rows=1200, epochs=10),
    loss=partial(balanced_loss, power=1),
)
# An ignore_index from a text model hides class 0.
wrong(
    "class_zero_ignored",
    "loss",
    run(DIGITS4, 4, QUIET),
    loss=partial(F.cross_entropy, ignore_index=0),
)
# A summed L1 penalty outweighs the mean error.
wrong(
    "penalty_dominates",
    "loss",
    run(SLOPE, 4, EST, penalty=lambda m: 1e-4 * sum(p.abs().sum() for p in m.parameters())),
    penalty=lambda m: 0.1 * sum(p.abs().sum() for p in m.parameters()),
)
# Only the first of two targets enters the loss.
wrong(
    "second_target_forgotten",
    "loss",
    run(PAIR, 5, SAMP, front=HIDDEN),
    loss=lambda out, y: F.mse_loss(out[:, 0], y[:, 0]),
)

# ---- Mistakes in the optimisation

# A rate from a tutorial on plain gradient descent is given to Adam.
wrong("rate_too_high", "optimizer", run(DIGITS4, 4, EST, front=LINEAR), optimizer=adam(0.5))
# A rate for fine-tuning large networks is kept for a short run.
wrong("rate_too_low", "optimizer", run(WINE, 4), optimizer=adam(1e-4))
# A decay meant for epochs is applied after every batch.
wrong(
    "decay_every_batch",
    "optimizer",
    run(FRIEDMAN, 6, EST, SCALED, schedule=schedule(schedules.StepLR, step_size=10, gamma=0.3)),
    schedule=schedule(schedules.StepLR, "step", step_size=10, gamma=0.3),
)
# Gradients are never cleared in a manual loop.
wrong(
    "gradients_pile_up",
    "optimizer",
    run(BLOBS4, 3, module=Manual, optimizer=sgd(0.1, momentum=0.9)),
    actions="backward step",
)
# Gradients are cleared between the backward pass and the step.
wrong(
    "cleared_before_step",
    "optimizer",
    run(IRIS, 4, SAMP, LONG, module=Manual),
    actions="backward zero_grad step",
)
# The optimizer is given the circuit's weights only.
wrong(
    "classical_layers_left_out",
    "optimizer",
    run(DIGITS4, 4),
    optimizer=adam(part=lambda m: m.quantum),
)
# AdamW's usual decay is given to Adam, where it is far stronger.
wrong(
    "weight_decay_too_strong",
    "optimizer",
    run(DIGITS4, 4, SAMP, optimizer=adam(kind=optim.AdamW, weight_decay=0.1)),
    optimizer=adam(weight_decay=0.1),
)
# The whole set is one batch, so the run makes one step per epoch.
wrong("one_step_per_epoch", "optimizer", run(series, 5, QUIET, optimizer=adam(0.01)), batch=512)

# ---- Mistakes with the device

# Five shots per row are too few for a regression.
wrong(
    "too_few_shots",
    "device",
    run(SLOPE, 4, DIRECT, GENTLE, device={"shots": 1000}, rows=400, epochs=20),
    device={"shots": 5},
)
# A deep circuit runs on qubits that relax within a few entangling gates.
wrong(
    "short_coherence",
    "device",
    run(
        BLOBS3,
        3,
        binned(3),
        DIRECT,
        PROBABILITIES,
        circuit=[RY, ansatz(depth=5)],
        device=relaxation(300),
        epochs=15,
    ),
    device=relaxation(3),
)
# Two-qubit errors of several percent wash out the ground state.
wrong(
    "noisy_entanglers",
    "device",
    run(None, 4, EST, VQE, read=ising, circuit=[ansatz("ry", depth=5)], device=depolarizing(0.002)),
    device=depolarizing(0.08),
)
# The model trains on an ideal simulator and is validated on a noisy device.
wrong(
    "noise_only_in_validation",
    "device",
    run(SMOOTH, 3, module=Deployed, circuit=[RY, ansatz(depth=4)], backend={}),
    backend=depolarizing(0.15),
)
# A 32-bin histogram is estimated from a single shot, left from a smoke test.
wrong(
    "single_shot_histogram",
    "device",
    run(clusters(5, [1] * 5, 4.5), 5, SAMP, DIRECT, device={"shots": 1000}, rows=400, epochs=15),
    device={"shots": 1},
)

# ---- Awkward but healthy runs

healthy(
    "noisy_labels",
    run(
        BLOBS3,
        3,
        EST,
        prep=[STANDARD, change("y", "vy", to=sprinkle(0.2, lambda y, rng: rng.permutation(y)))],
        optimizer=adam(0.015),
    ),
)
healthy("rare_class_weighted", run(clusters(4, [12, 1]), 4, loss=balanced_loss, rows=500, epochs=8))
healthy("rare_class_unweighted", run(clusters(3, [9, 1], 4), 3, SAMP, QUIET))
healthy("thirty_rows", run(IRIS, 4, share=0.2, batch=8, epochs=25))
healthy("two_targets", run(PAIR, 5, EST, front=HIDDEN))
healthy("no_validation", run(CANCER, 4, module=Hybrid, validate=False))
healthy("dictionary_batches", run(WINE, 3, SAMP, dictionaries=True))
healthy("circuits_in_series", run(MOONS, 4, module=Stacked, front=LINEAR))
healthy("circuits_side_by_side", run(DIGITS4, 3, EST, module=Patches, inputs=6))
healthy("skip_connection", run(FRIEDMAN, 5, SCALED, LONG, module=Residual))
healthy("ising_energy", run(None, 5, EST, VQE, read=ising, circuit=[ansatz("ry", depth=3)]))
healthy("max_cut_energy", run(None, 6, VQE, read=max_cut, circuit=[ansatz("ry", "cz")]))
healthy(
    "energy_with_shots",
    run(None, 3, EST, VQE, read=ising, circuit=[ansatz("ry", depth=3)], device={"shots": 500}),
)
healthy(
    "focal_loss",
    run(
        CANCER,
        5,
        EST,
        loss=lambda out, y: ((1 - out.softmax(1)) ** 2 * -out.log_softmax(1))[
            range(len(y)), y
        ].mean(),
    ),
)
healthy(
    "negative_gaussian_loss",
    run(
        SLOPE,
        4,
        outputs=2,
        decide=lambda out: out[:, :1],
        loss=lambda out, y: F.gaussian_nll_loss(out[:, :1], y, out[:, 1:].exp()),
    ),
)
healthy(
    "smoothed_labels", run(DIGITS4, 6, SAMP, loss=partial(F.cross_entropy, label_smoothing=0.3))
)
healthy("summed_huber_loss", run(series, 4, QUIET, loss=partial(F.huber_loss, reduction="sum")))
healthy(
    "squared_error_on_signs",
    run(
        CANCER, 2, EST, ONE_QUBIT, head=None, loss=lambda out, y: F.mse_loss(out[:, 0], 2.0 * y - 1)
    ),
)
healthy(
    "one_cycle",
    run(DIGITS, 6, schedule=schedule(schedules.OneCycleLR, "step", max_lr=0.06, total_steps=325)),
)
healthy(
    "warm_restarts",
    run(
        RINGS, 3, EST, DIRECT, LONG, schedule=schedule(schedules.CosineAnnealingWarmRestarts, T_0=5)
    ),
)
healthy(
    "plateau_schedule",
    run(
        IRIS,
        3,
        LONG,
        schedule=schedule(schedules.ReduceLROnPlateau, monitor="val_loss", patience=2),
    ),
)
healthy(
    "two_manual_optimizers",
    run(
        WINE,
        4,
        EST,
        module=Manual,
        optimizer=lambda m: [
            optim.SGD(m.quantum.parameters(), 0.1),
            optim.Adam([*m.front.parameters(), *m.head.parameters()], 0.03),
        ],
    ),
)
healthy("pretrained_frozen_front", run(DIGITS4, 4, pretrain=pretrain_and_freeze_front))
healthy("fixed_reservoir", run(BLOBS4, 4, SAMP, setup=freeze("quantum")))
healthy("slow_but_enough", run(CANCER, 4, QUIET, optimizer=adam(0.002), epochs=35))
healthy("weak_signal", run(table("diabetes"), 3, EST, SCALED, rows=442, optimizer=adam(0.01)))
healthy("overlapping_classes", run(clusters(4, [1, 1], 1.0), 4, DIRECT, rows=600, epochs=8))
healthy("moderate_shots", run(WINE, 3, binned(3), PROBABILITIES, device={"shots": 200}))
healthy("mild_gate_noise", run(PLANE, 4, device=depolarizing(0.02)))
healthy(
    "amplitude_images",
    run(DIGITS4, 6, DIRECT, prep=[], circuit=[amplitudes, ansatz("ry", depth=4)]),
)
healthy("eight_qubits", run(DIGITS, 8, EST, QUIET))
healthy("zero_start", run(BLOBS3, 3, init=torch.zeros))
healthy(
    "targets_in_own_units",
    run(PRICES, 4, EST, LONG, head=stack("linear", lambda out: 250 + 50 * out)),
)
healthy(
    "tiny_targets",
    run(
        formula(3, lambda x: 1e-3 * (x[0] - x[1] * x[2])),
        4,
        LONG,
        head=stack("linear", lambda out: 1e-3 * out),
        optimizer=adam(eps=1e-12),
    ),
)
healthy(
    "sorted_batches", run(WINE, 4, SAMP, LONG, prep=[STANDARD, sort_training_rows], shuffle=False)
)
healthy(
    "zz_map_behind_front",
    run(
        CANCER,
        3,
        binned(2),
        PROBABILITIES,
        front=stack("linear", lambda x: 0.1 * x),
        circuit=[zz_map, ansatz("ry", depth=3)],
    ),
)
