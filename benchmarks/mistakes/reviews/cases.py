"""Failed and healthy training runs of hybrid quantum-classical networks, as users write them."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import pi
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import pennylane as qml
import torch
import torch.nn.functional as F
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector, library
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import noise as aer
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import accelerate

# ---- Data: integer targets are classes, float targets are regressed ----


def bundled(load, classes=None):
    def rows(seed):
        x, y = load(return_X_y=True)
        if classes is None:
            return x, y
        keep = np.isin(y, classes)
        return x[keep], np.searchsorted(classes, y[keep])

    return rows


def formula(width, target, rows=600):
    def draw(seed):
        rng = np.random.default_rng(seed)
        x = rng.uniform(-1, 1, (rows, width))
        y = target(*x.T)
        if y.dtype.kind == "f":
            return x, (y + 0.05 * rng.normal(size=y.shape)).T
        return x, y.astype(int)

    return draw


def rare_positives(seed):
    y = (np.arange(2000) < 100).astype(int)
    return np.random.default_rng(seed).normal(size=(2000, 4)) + 0.95 * y[:, None], y


DATA = {
    "iris": bundled(datasets.load_iris),
    "wine": bundled(datasets.load_wine),
    "cancer": bundled(datasets.load_breast_cancer),
    "diabetes": bundled(datasets.load_diabetes),
    "digits": bundled(datasets.load_digits),
    "digits2": bundled(datasets.load_digits, (3, 5)),
    "digits4": bundled(datasets.load_digits, (0, 1, 2, 3)),
    "digits6": bundled(datasets.load_digits, (0, 1, 2, 3, 4, 5)),
    "moons": lambda seed: datasets.make_moons(500, noise=0.12, random_state=seed),
    "circles": lambda seed: datasets.make_circles(500, noise=0.08, factor=0.5, random_state=seed),
    "rare": rare_positives,
    "plane": formula(4, lambda a, b, c, d: a + b - c + d > 0),
    "xor": formula(3, lambda a, b, c: a * b > 0),
    "quadrants": formula(4, lambda a, b, c, d: 2 * (a + c > 0) + (b - d > 0)),
    "shell": formula(4, lambda *x: np.sum(np.square(x), 0) > 1.3),
    "linear": formula(4, lambda a, b, c, d: a - b + 0.8 * c + 0.6 * d),
    "smooth": formula(3, lambda a, b, c: np.sin(2 * a) + b * b - 0.7 * c),
    "wave": formula(2, lambda a, b: np.sin(4.5 * a) + 0.6 * b),
    "triple": formula(4, lambda a, b, c, d: np.stack([a + b, np.sin(2 * c), d - 0.5 * a])),
}


def load(run, seed):
    """Training rows (x, y), validation rows (xv, yv) and test rows (xt, yt) of a run."""
    x, y = DATA[run.data](seed)
    regression = y.dtype.kind == "f"
    if regression:
        y = y.reshape(len(y), -1)
        y = run.target((y - y.mean(0)) / y.std(0))
    d = SimpleNamespace(rng=np.random.default_rng(seed), regression=regression)
    d.outputs = y.shape[1] if regression else int(y.max()) + 1

    def cut(x, y, share):
        strata = y if run.random_split and not regression else None
        return train_test_split(
            x, y, test_size=share, shuffle=run.random_split, stratify=strata, random_state=seed
        )

    if run.random_split:
        x, d.xt, y, d.yt = cut(x, y, 0.3)
    else:  # the test rows come from a file of their own
        x, d.xt, y, d.yt = train_test_split(x, y, test_size=0.3, stratify=y, random_state=seed)
        x, y = x[np.argsort(y, kind="stable")], np.sort(y)
    d.x, d.xv, d.y, d.yv = cut(x, y, run.val_share)
    d.x, d.y = d.x[: run.rows], d.y[: run.rows]
    for step in (run.before, *run.prepare, run.after):
        if step:
            step(d)
    return d


def each(change, parts=("x", "xv", "xt")):
    def step(d):
        for part in parts:
            setattr(d, part, change(getattr(d, part)))

    return step


def held_out(change):
    return each(change, ("xv", "xt"))


def fitted(make, parts=("x", "xv", "xt")):
    return lambda d: each(make().fit(d.x).transform, parts)(d)


def span(low, high):
    return fitted(lambda: MinMaxScaler((low, high)))


def pca(width):
    return fitted(lambda: PCA(width, svd_solver="full"))


STANDARD = fitted(StandardScaler)
PIXELS = each(lambda x: x / 16)
CENTRED = span(-pi / 2, pi / 2)


def shuffle_features(d):
    d.x = d.rng.permutation(d.x)


def slip_targets(d):
    start = len(d.y) * 2 // 5
    d.y[start:] = np.roll(d.y[start:], 1, axis=0)


def sort_by_class(d):
    order = np.argsort(d.y, kind="stable")
    d.x, d.y = d.x[order], d.y[order]


def flip_labels(share):
    def step(d):
        for y in (d.y, d.yv):
            hit = d.rng.random(len(y)) < share
            y[hit] = (y[hit] + d.rng.integers(1, d.outputs, hit.sum())) % d.outputs

    return step


def missing(value, share):
    return lambda d: each(lambda x: np.where(d.rng.random(x.shape) < share, value, x))(d)


def leak_target(d):
    held_out(lambda x: np.c_[x, np.zeros(len(x))])(d)
    d.x = np.c_[d.x, d.y]


def jitter(size):
    return lambda d: each(lambda x: x + size * d.rng.normal(size=x.shape), ("x",))(d)


def unlabelled_as_zero(d):
    d.y[d.rng.random(len(d.y)) < 0.5] = 0


def outlying_targets(d):
    d.y[::25] += 15


# ---- Circuits: a block is a string of gate rows and library templates ----

PAIRS = {"cx": qml.CNOT, "cz": qml.CZ, "cry": qml.CRY}
SINGLES = {"h": qml.Hadamard, "rx": qml.RX, "ry": qml.RY, "rz": qml.RZ}
QISKIT_TEMPLATES = {
    "z_map": partial(library.z_feature_map, reps=1),
    "zz_map": partial(library.zz_feature_map, reps=2),
    "real_amplitudes": partial(library.real_amplitudes, reps=1),
    "efficient_su2": partial(library.efficient_su2, reps=1),
}


def gates(word, n):
    """One row as (name, wires, has an angle); "ry:01" keeps to qubits 0 and 1."""
    name, _, only = word.partition(":")
    wires = [int(q) for q in only] or list(range(n))
    places = list(itertools.pairwise(wires)) if name in PAIRS else [(q,) for q in wires]
    return [(name, place, "r" in name) for place in places]


def blocks(run, inputs, weights):
    """The circuit's words in order, each with the stream that its angles come from."""
    for layer in range(run.depth):
        if layer == 0 or run.reupload:
            stream = itertools.cycle(run.wiring(inputs))
            yield from ((word, stream) for word in run.encoding.split())
        yield from ((word, weights) for word in run.ansatz.split())
    yield from ((word, weights) for word in run.last.split())


def observables(run):
    """Each output as [(Pauli string with qubit 0 first, coefficient)]."""
    n = run.qubits
    if not isinstance(run.measure, str):
        return [[(o, 1.0)] if isinstance(o, str) else o for o in run.measure]
    return [[("I" * q + p + "I" * (n - q - 1), 1.0)] for p in run.measure for q in range(n)]


def qiskit_layer(run, width):
    n, x, w = run.qubits, ParameterVector("x", width), ParameterVector("w", 400)
    circuit = QuantumCircuit(n)
    for word, angles in blocks(run, list(x), itertools.cycle(w[: run.distinct])):
        if word in QISKIT_TEMPLATES:
            block = QISKIT_TEMPLATES[word](n)
            block = block.assign_parameters([next(angles) for _ in block.parameters])
            circuit.compose(block, inplace=True)
            continue
        for name, wires, angled in gates(word, n):
            getattr(circuit, name)(*([next(angles)] if angled else []), *wires)
    used = set(circuit.parameters)
    weights = [p for p in w if p in used]
    shared = {"circuit": circuit, "input_params": list(x), "weight_params": weights}
    shared["input_gradients"] = run.input_gradients
    if run.backend == "sampler":
        qnn = SamplerQNN(**shared, interpret=run.interpret, output_shape=run.bins)
    else:
        sums = [SparsePauliOp.from_list([(p[::-1], c) for p, c in o]) for o in observables(run)]
        qnn = EstimatorQNN(**shared, observables=sums)
    return TorchConnector(qnn, initial_weights=run.start(len(weights))), qnn.output_shape[0]


def pennylane_layer(run, width):
    n, wires = run.qubits, range(run.qubits)

    def apply(inputs, weights):
        columns = [inputs[..., i] for i in range(width)]
        for word, angles in blocks(run, columns, weights):
            if word == "amplitude":
                qml.AmplitudeEmbedding(inputs, wires, normalize=True, pad_with=0.0)
            elif word == "angle":
                qml.AngleEmbedding(inputs, wires, rotation="Y")
            elif word == "strongly":
                block = torch.stack([next(angles) for _ in range(3 * n)])
                qml.StronglyEntanglingLayers(block.reshape(1, n, 3), wires)
            elif word == "basic":
                block = torch.stack([next(angles) for _ in wires])
                qml.BasicEntanglerLayers(block.reshape(1, n), wires)
            else:
                for name, place, angled in gates(word, n):
                    (PAIRS | SINGLES)[name](*([next(angles)] if angled else []), wires=place)

    def operator(terms):
        words = [qml.pauli.string_to_pauli_word(p) for p, _ in terms]
        return words[0] if len(terms) == 1 else qml.Hamiltonian([c for _, c in terms], words)

    @qml.qnode(qml.device("default.qubit", wires=n), interface="torch")
    def circuit(inputs, weights):
        apply(inputs, (weights[i % count] for i in itertools.count()))
        if run.measure == "probs":
            return qml.probs(wires=wires)
        return [qml.expval(operator(o)) for o in observables(run)]

    counter = itertools.count()
    with qml.queuing.AnnotatedQueue():
        apply(torch.ones(width), (torch.tensor(float(i)) for i in counter))
    count = run.distinct or next(counter)
    layer = qml.qnn.TorchLayer(circuit, {"weights": (count,)}, {"weights": run.start(count)})
    return layer, 2**n if run.measure == "probs" else len(observables(run))


def quantum_layer(run, width):
    make = pennylane_layer if run.backend == "pennylane" else qiskit_layer
    layer, outputs = make(run, width)
    device = {"shots": run.shots, "noise": run.noise and run.noise()}
    return accelerate(layer, **{k: v for k, v in device.items() if v is not None}), outputs


def depolarizing(rate):
    model = aer.NoiseModel()
    model.add_all_qubit_quantum_error(aer.depolarizing_error(rate / 10, 1), ["rx", "ry", "rz"])
    model.add_all_qubit_quantum_error(aer.depolarizing_error(rate, 2), ["cx", "cz"])
    return model


def relaxation(gate_time, t1=100.0):
    model, error = aer.NoiseModel(), aer.thermal_relaxation_error(t1, t1, gate_time)
    model.add_all_qubit_quantum_error(error.tensor(error), ["cx", "cz"])
    return model


def chain(n, **terms):
    """A Hamiltonian on an open chain, such as chain(4, ZZ=-1, X=-1)."""
    return [
        ("I" * q + p + "I" * (n - q - len(p)), c)
        for p, c in terms.items()
        for q in range(n - len(p) + 1)
    ]


def small(count):
    return 0.2 * torch.randn(count)


def uniform(count):
    return 2 * pi * torch.rand(count)


# ---- Classical layers: each maker takes the widths of its input and output ----


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def stack(*parts):
    """A maker of a Sequential: an int is a Linear to that width, ... one to the last width."""

    def make(width, outputs):
        layers = []
        for part in parts:
            if part is ... or isinstance(part, int):
                layers.append(nn.Linear(width, outputs if part is ... else part))
                width = layers[-1].out_features
            else:
                layers.append(copy.deepcopy(part) if isinstance(part, nn.Module) else Apply(part))
        return nn.Sequential(*layers)

    return make


def convolution(pooled):
    return lambda width, outputs: nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 4, 3),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(pooled),
        nn.Flatten(),
        nn.Linear(4 * pooled**2, outputs),
        nn.Tanh(),
    )


def initialise(part, fill):
    return lambda module: [fill(p) for p in getattr(module, part).parameters()]


def freeze(part):
    return lambda module: getattr(module, part).requires_grad_(False)


def angles(x):
    return torch.tanh(x) * pi / 2


class Gain(nn.Module):
    """One trainable scale and shift."""

    def __init__(self, scale=2.0):
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.tensor(scale)), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.scale * x + self.shift


class NewLinear(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.shape = width, outputs

    def forward(self, x):
        return nn.Linear(*self.shape)(x)


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


class Parallel(nn.ModuleList):
    def forward(self, x):
        return torch.cat([f(part) for f, part in zip(self, x.chunk(len(self), 1), strict=False)], 1)


# ---- Losses and optimizers ----


def bce(out, y, **options):
    return F.binary_cross_entropy_with_logits(out[:, 0], y.float(), **options)


def log_likelihood(probabilities, y):
    return F.nll_loss(torch.log(probabilities + 1e-8), y)


def hinge(out, y):
    return F.relu(1 - out[:, 0] * y).mean()


def weighted(*weights):
    return partial(F.cross_entropy, weight=torch.tensor(weights))


def focal(out, y):
    loss = F.cross_entropy(out, y, reduction="none")
    return ((1 - torch.exp(-loss)) ** 2 * loss).mean()


def using(kind, lr, **options):
    return lambda module: kind(module.parameters(), lr=lr, **options)


adam, sgd = partial(using, optim.Adam), partial(using, optim.SGD)


def adam_on(*parts):
    return lambda m: optim.Adam([p for n in parts for p in getattr(m, n).parameters()], lr=0.04)


def schedule(kind, interval, **options):
    return lambda optimizer: {
        "scheduler": kind(optimizer, **options),
        "interval": interval,
        "monitor": "val_loss",
    }


# ---- Ways to write the LightningModule ----


class Quiet(pl.LightningModule):
    """Logs nothing."""

    def __init__(self, run, front, quantum, head):
        super().__init__()
        self.assemble(front, quantum, head)
        self.criterion, self.penalty, self.decide = run.loss, run.penalty, run.decide
        self.make_optimizer, self.make_schedule = run.optimizer, run.schedule

    def assemble(self, front, quantum, head):
        self.front, self.quantum, self.head = front, quantum, head

    def forward(self, x):
        return self.head(self.quantum(self.front(x)))

    def unpack(self, batch):
        return batch

    def training_step(self, batch, index):
        x, y = self.unpack(batch)
        loss = self.criterion(self(x), y)
        return loss + self.penalty(self) if self.penalty else loss

    def validation_step(self, batch, index):
        x, y = self.unpack(batch)
        return self.criterion(self(x), y)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self)
        return ([optimizer], [self.make_schedule(optimizer)]) if self.make_schedule else optimizer


class Logged(Quiet):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index):
        x, y = self.unpack(batch)
        out = self(x)
        self.log("val_loss", self.criterion(out, y), batch_size=len(y))
        if not y.is_floating_point():
            self.log("val_acc", (self.decide(out) == y).float().mean(), batch_size=len(y))


class OneNet(Logged):
    def assemble(self, *parts):
        self.net = nn.Sequential(*parts)

    def forward(self, x):
        return self.net(x)


class Keyed(Logged):
    """Takes dictionary batches and returns a dictionary."""

    def unpack(self, batch):
        return batch["features"], batch["target"]

    def training_step(self, batch, index):
        return {"loss": super().training_step(batch, index)}


class Manual(Logged):
    calls = ("zero_grad", "backward", "step")

    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        loss, optimizer = super().training_step(batch, index), self.optimizers()
        for call in self.calls:
            self.manual_backward(loss) if call == "backward" else getattr(optimizer, call)()


class NeverZeroed(Manual):
    calls = ("backward", "step")


class ZeroedLate(Manual):
    calls = ("backward", "zero_grad", "step")


class Clipped(Logged):
    limit = 1.0

    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), self.limit)


class TightlyClipped(Clipped):
    limit = 1e-3


class Redrawn(Logged):
    def on_train_batch_start(self, batch, index):
        for weights in self.quantum.parameters():
            nn.init.normal_(weights, std=0.2)


class Energy(Quiet):
    """Minimises what the circuit measures; its batches only count the steps."""

    def training_step(self, batch, index):
        energy = self.criterion(self(batch[0]))
        self.log("energy", energy)
        return energy

    validation_step = pl.LightningModule.validation_step


# ---- The shared builder ----

SQUASHED, AFFINE, ADAM = stack(..., angles), stack(...), adam(0.04)


def decide(out):
    return out.argmax(1) if out.shape[1] > 1 else (out[:, 0] > 0).long()


@dataclass(frozen=True)
class Run:
    data: str | None
    backend: str  # "estimator", "sampler" or "pennylane"
    qubits: int
    epochs: int = 15
    # Rows: `before`, the steps of `prepare` and `after` change the split in that order.
    before: Callable | None = None
    prepare: tuple = (STANDARD,)
    after: Callable | None = None
    target: Callable = lambda y: y
    rows: int | None = None
    random_split: bool = True
    val_share: float = 0.2
    validate: bool = True
    batch: int = 32
    shuffle: bool = True
    # Model.
    front: Callable | None = SQUASHED
    encoding: str = "ry"
    wiring: Callable = list
    reupload: bool = False
    input_gradients: bool = True
    ansatz: str = "ry cz"
    depth: int = 2
    last: str = "ry"
    distinct: int | None = None  # the number of weights, where gates share them
    start: Callable = small
    measure: str | tuple = "Z"
    interpret: Callable | None = None
    bins: int | None = None
    shots: int | None = None
    noise: Callable | None = None
    combine: Callable | None = None  # makes one block from a maker of quantum layers
    head: Callable = AFFINE
    outputs: int | None = None
    setup: Callable | None = None
    # Training.
    module: type = Logged
    loss: Callable = F.cross_entropy
    penalty: Callable | None = None
    decide: Callable = decide
    optimizer: Callable = ADAM
    schedule: Callable | None = None
    hamiltonian: list | None = None

    def but(self, **changes):
        return replace(self, **changes)


def loader(run, x, y, **options):
    x = torch.tensor(np.ascontiguousarray(x), dtype=torch.float32)
    y = torch.tensor(y, dtype=torch.float32 if y.dtype.kind == "f" else torch.long)
    rows = TensorDataset(x, y)
    if run.module is Keyed:
        rows = [{"features": a, "target": b} for a, b in rows]
    return DataLoader(rows, **options)


@dataclass(frozen=True)
class Case:
    stages: tuple
    broken: Run
    mended: Run
    mendable: bool = True

    @property
    def epochs(self):
        return self.mended.epochs

    def build(self, fixed, seed):
        run = self.mended if fixed else self.broken
        torch.manual_seed(seed)
        if run.hamiltonian:
            steps = DataLoader(TensorDataset(torch.zeros(10, 1)))
            return Energy(run, nn.Identity(), quantum_layer(run, 1)[0], nn.Identity()), steps, None
        d = load(run, seed)
        width = run.qubits if run.front else d.x.shape[1]
        front = run.front(d.x.shape[1], width) if run.front else nn.Identity()
        if run.combine:
            quantum, measured = run.combine(lambda: quantum_layer(run, run.qubits)[0])
        else:
            quantum, measured = quantum_layer(run, width)
        module = run.module(run, front, quantum, run.head(measured, run.outputs or d.outputs))
        if run.setup:
            run.setup(module)
        order = torch.Generator().manual_seed(seed)
        train = loader(run, d.x, d.y, batch_size=run.batch, shuffle=run.shuffle, generator=order)
        return module, train, loader(run, d.xv, d.yv, batch_size=256) if run.validate else None

    @torch.no_grad()
    def score(self, module, fixed, seed):
        run = self.mended if fixed else self.broken
        torch.manual_seed(seed)
        module.eval()
        if run.hamiltonian:  # the share of the way from the mixed state's 0 to the ground energy
            meter = quantum_layer(run.but(measure=(run.hamiltonian,)), 1)[0]
            next(meter.parameters()).copy_(next(module.parameters()))
            ground = np.linalg.eigvalsh(SparsePauliOp.from_list(run.hamiltonian).to_matrix())[0]
            return float(meter(torch.zeros(32, 1)).mean() / ground)
        d = load(run, seed)
        out = module(torch.tensor(np.ascontiguousarray(d.xt), dtype=torch.float32))
        if not out.isfinite().all():
            return self.chance(seed)
        if d.regression:
            return float(r2_score(d.yt, out[:, : d.outputs].numpy()))
        return float(balanced_accuracy_score(d.yt, run.decide(out).numpy()))

    def chance(self, seed):
        if self.mended.hamiltonian:
            return 0.0
        d = load(self.mended, seed)
        return 0.0 if d.regression else 1 / d.outputs


CASES = {}


def mistake(name, stages, run, mendable=True, **changes):
    """`run` is the mended run, and `changes` are the mistake."""
    CASES[name] = Case(tuple(stages.split()), run.but(**changes), run, mendable)


def bad_data(name, run, **changes):
    mistake(name, "data", run, mendable=False, **changes)


def healthy(name, run, **changes):
    CASES[name] = Case((), run.but(**changes), run.but(**changes))


# ---- Sound runs that the cases start from ----

EST, SAM, PEN = "estimator", "sampler", "pennylane"
regress = partial(Run, loss=F.mse_loss)
direct = partial(Run, front=None, prepare=(CENTRED,))


def energy(backend, qubits, terms, **options):
    hamiltonian = chain(qubits, **terms)
    options = {"loss": torch.sum, "optimizer": adam(0.08), "ansatz": "ry cx", **options}
    return Run(None, backend, qubits, measure=(hamiltonian,), hamiltonian=hamiltonian, **options)


# Classical layers on both sides of the circuit.
GENTLE = {"optimizer": adam(0.02), "batch": 16, "last": ""}
IRIS = Run("iris", PEN, 4, 30, encoding="angle", ansatz="strongly", **GENTLE)
WINE = Run("wine", EST, 3, 20, ansatz="real_amplitudes", depth=1, last="", module=Quiet)
WINE_PROBS = Run("wine", SAM, 3, 20, encoding="h ry", ansatz="efficient_su2", depth=1, **GENTLE)
CANCER = Run("cancer", PEN, 4, 10, encoding="rx", ansatz="basic", last="", outputs=1, loss=bce)
MOONS = Run("moons", EST, 2, front=stack(16, nn.Tanh(), ...), module=OneNet)
DIGITS4 = Run("digits4", EST, 4, 10, prepare=(PIXELS,), optimizer=adam(0.02), batch=48)
DIGITS6 = Run("digits6", PEN, 5, 10, prepare=(PIXELS,), optimizer=adam(0.02), batch=48)
DIGITS = Run("digits", PEN, 8, 20, prepare=(PIXELS,), optimizer=adam(0.015), batch=64, module=Quiet)
QUADRANTS = Run("quadrants", SAM, 3, module=Keyed)
DIABETES = regress(
    "diabetes", PEN, 3, 12, optimizer=adam(0.01), measure="X", front=stack(..., lambda z: z / 2)
)
SMOOTH = regress("smooth", PEN, 4, ansatz="ry rz cx", depth=1, module=Quiet)
LINEAR = regress("linear", EST, 3, 10, encoding="h rz", ansatz="rx cz")
TRIPLE = regress("triple", EST, 5, 12, module=Keyed)

# The features go straight into the circuit.
IRIS_DIRECT = direct("iris", EST, 4, 30, measure="ZX", optimizer=adam(0.06))
WINE_DIRECT = direct("wine", PEN, 5, 25, prepare=(STANDARD, pca(5), CENTRED), measure="ZX")
CANCER_DIRECT = direct("cancer", SAM, 4, 20, prepare=(STANDARD, pca(4), each(lambda x: x / 5)))
PLANE = direct("plane", PEN, 4, prepare=(span(-1, 1),), depth=1, measure="X", module=Quiet)
LINEAR_DIRECT = direct("linear", EST, 4, prepare=(span(-1, 1),), loss=F.mse_loss, measure="ZX")
AMPLITUDES = direct("digits4", PEN, 6, 12, prepare=(), encoding="amplitude", measure="probs")

# The circuit does nearly all the work.
BARE = {"head": stack(Gain()), "optimizer": adam(0.08)}
ONE_BIT = {**BARE, "outputs": 1, "loss": bce}
XOR = direct("xor", EST, 3, measure=("ZII",), ansatz="ry cx:210", start=uniform, depth=3, **ONE_BIT)
WINE_BARE = direct("wine", EST, 3, 30, prepare=(STANDARD, pca(3), CENTRED), depth=4, **BARE)
DIGITS_BARE = AMPLITUDES.but(
    measure=("ZIIIII", "IZIIII", "IIZIII", "IIIZII"),
    ansatz="ry cx",
    depth=6,
    start=uniform,
    head=stack(Gain(8.0)),
)
WINE_VOTES = WINE_BARE.but(
    backend=SAM, interpret=lambda b: b % 3, bins=3, head=stack(), loss=log_likelihood, depth=5
)
ISING = energy(PEN, 4, {"ZZ": -1.0, "X": -1.0})
HEISENBERG = energy(EST, 4, {"XX": 1.0, "YY": 1.0, "ZZ": 1.0}, depth=3, start=uniform)

# ---- Mistakes in the data ----

# The features are shuffled without their labels.
bad_data("features_shuffled_alone", WINE, before=shuffle_features)
# A row dropped from the features alone shifts all later targets by one.
bad_data("targets_slip_by_one_row", SMOOTH, before=slip_targets)
# A file sorted by class is cut in two without shuffling, so training lacks a class.
bad_data("sorted_file_split_in_order", IRIS.but(val_share=0.35), random_split=False)
# Only the training rows go through the scaler.
bad_data("held_out_rows_not_scaled", CANCER, prepare=(fitted(StandardScaler, ("x",)),))
# The held-out file has two columns the other way round.
bad_data("held_out_columns_swapped", SMOOTH, before=held_out(lambda x: x[:, [0, 2, 1]]))
# Class names are numbered separately in each file.
bad_data("label_codes_differ", DIGITS6, before=each(lambda y: np.where(y < 2, 1 - y, y), ("y",)))
# The subset taken for debugging is still in place.
bad_data("debug_subset_left_in", DIGITS, rows=40)
# To fit the qubits, the first four pixels of each image are kept.
bad_data("first_columns_kept", DIGITS4, before=each(lambda x: x[:, :4]))
# A column derived from the target is known in training and zero afterwards.
bad_data(
    "target_leaks_into_training",
    DIABETES.but(optimizer=adam(0.03, weight_decay=0.03)),
    before=leak_target,
)
# Missing values are written as -999 and scaled like measurements.
bad_data("missing_value_code", IRIS_DIRECT, before=missing(-999, 0.05))
# A few values are NaN.
bad_data("nan_in_features", WINE_PROBS, before=missing(np.nan, 0.005))
# PCA is fitted anew on the held-out rows, whose axes then differ.
bad_data(
    "pca_refitted_on_held_out",
    DIGITS6.but(prepare=(PIXELS, pca(12))),
    prepare=(PIXELS, each(lambda x: PCA(12, svd_solver="full").fit_transform(x))),
)
# Continuous targets pass through an integer array.
bad_data(
    "targets_truncated", TRIPLE.but(target=lambda y: 0.8 * y), before=each(np.trunc, ("y", "yv"))
)
# Features stored as columns are reshaped where they should be transposed.
bad_data("reshape_for_transpose", QUADRANTS, before=each(lambda x: x.T.reshape(x.shape)))
# Rows without a label are filled in as class 0.
bad_data("unlabelled_rows_as_class_zero", QUADRANTS.but(backend=PEN), before=unlabelled_as_zero)
# Augmentation noise meant for standardised features is added to much smaller raw ones.
bad_data("augmentation_drowns_features", DIABETES.but(backend=EST), before=jitter(0.3))
# The targets stay in their own units, in the hundreds.
mistake("targets_not_scaled", "data head", DIABETES, target=lambda y: 152 + 77 * y)
# The loader serves one class after another.
mistake(
    "batches_sorted_by_class",
    "data",
    DIGITS6.but(before=sort_by_class, batch=16, epochs=4, optimizer=adam(0.03)),
    shuffle=False,
)
# Nothing makes up for one positive in twenty.
RARE = Run("rare", EST, 3, 8, batch=96, loss=weighted(1.0, 19.0))
mistake("imbalance_ignored", "data loss", RARE, loss=F.cross_entropy)

# ---- Mistakes in the layers before the circuit ----

# Raw measurements saturate the tanh.
mistake("raw_features_saturate_front", "front data", WINE_PROBS, prepare=())
# Everything passes through one hidden unit.
mistake(
    "front_bottleneck",
    "front",
    TRIPLE.but(front=stack(8, ..., angles)),
    front=stack(1, ..., angles),
)
# A negative bias leaves the ReLUs dead.
RELU_FRONT = DIGITS4.but(backend=PEN, front=stack(16, nn.ReLU(), ..., angles))
mistake("dead_relu_front", "front", RELU_FRONT, setup=lambda m: m.front[0].bias.data.fill_(-1))
# Both layers of the front start at zero.
mistake(
    "front_starts_at_zero",
    "front",
    MOONS.but(module=Logged),
    setup=initialise("front", nn.init.zeros_),
)
# Qiskit's default of no input gradients cuts off the layer before the circuit.
mistake("input_gradients_off", "front encoding", DIGITS4, input_gradients=False)
# The front is frozen as if pretrained, but its weights were never loaded.
mistake("random_backbone_frozen", "front", DIGITS6, setup=freeze("front"))
# The dropout rate is taken for the share to keep.
mistake(
    "dropout_rate_as_keep_rate",
    "front",
    TRIPLE.but(front=stack(16, nn.Tanh(), nn.Dropout(0.1), ..., angles)),
    front=stack(16, nn.Tanh(), nn.Dropout(0.9), ..., angles),
)
# The angles are normalised over the batch by a softmax.
mistake("softmax_over_batch_in_front", "front", LINEAR, front=stack(..., nn.Softmax(0)))
# Unit normal weights on 64 inputs wind the angles round many times.
WIDE = DIGITS4.but(prepare=(STANDARD,), epochs=25, front=stack(...), optimizer=adam(0.005))
mistake("front_weights_too_large", "front", WIDE, setup=initialise("front", nn.init.normal_))
# Rounding the angles to a grid stops their gradient.
mistake("angles_rounded", "front encoding", QUADRANTS, front=stack(..., angles, torch.round))
# A LayerNorm over two angles leaves one bit of them.
mistake(
    "layer_norm_on_two_angles", "front", Run("iris", PEN, 2, 25), front=stack(..., nn.LayerNorm(2))
)
# Global pooling after one small convolution discards where the strokes are.
CONVOLVED = DIGITS6.but(front=convolution(3), qubits=6, epochs=16)
mistake("global_pooling_too_early", "front", CONVOLVED, front=convolution(1))
# BatchNorm's momentum is given in the other convention, so its running statistics lag.
mistake(
    "batch_norm_statistics_lag",
    "front",
    CANCER.but(prepare=(), front=stack(nn.BatchNorm1d(30), ..., angles)),
    front=stack(nn.BatchNorm1d(30, momentum=0.01), ..., angles),
)

# ---- Mistakes in the encoding ----

# Principal components in raw units serve as angles.
mistake("raw_values_as_angles", "encoding", WINE_DIRECT, prepare=(pca(5),))
# Scaled to a full turn, a feature's two ends are the same state.
mistake("angles_span_full_turn", "encoding", LINEAR_DIRECT, prepare=(span(0, 2 * pi),))
# The angles are in degrees.
mistake("angles_in_degrees", "encoding", CANCER_DIRECT, after=each(np.degrees))
# RZ on |0> is only a phase: the Hadamards are missing.
mistake("phase_encoding_without_hadamard", "encoding", LINEAR, encoding="rz")
# RX does nothing to |+>.
mistake("rx_on_plus_state", "encoding", CANCER, encoding="h rx")
# Pixels that are already scaled are divided by 255, so that all states are alike.
DIGITS_DIRECT = direct("digits4", PEN, 6, 10, prepare=(PIXELS, pca(6)), measure="ZX", depth=1)
mistake("angles_tiny", "encoding", DIGITS_DIRECT, after=each(lambda x: x / 255))
# A repeated ZZ feature map scrambles a simple boundary.
Z_MAP = IRIS_DIRECT.but(encoding="z_map", prepare=(span(0, pi / 2),), ansatz="ry rz cx")
mistake("zz_map_scrambles", "encoding", Z_MAP, encoding="zz_map")
# Amplitude encoding drops the length of a row, which is what tells the classes apart.
CIRCLES = direct("circles", PEN, 2, measure="probs", optimizer=adam(0.08))
mistake("amplitudes_lose_length", "encoding", CIRCLES, encoding="amplitude")
# The loop over the qubits indexes the first feature every time.
mistake("same_feature_on_every_qubit", "encoding", PLANE, wiring=lambda x: x[:1])
# The loop over the features stops one short.
mistake(
    "last_feature_not_encoded",
    "encoding",
    LINEAR_DIRECT.but(backend=PEN, before=each(lambda x: x[:, ::-1])),
    encoding="ry:012",
)
# Encoded once, the inputs cannot give the target's higher frequency.
WAVE = direct("wave", PEN, 2, 30, reupload=True, depth=5, loss=F.mse_loss, ansatz="ry rz cz")
mistake("no_reuploading", "encoding circuit", WAVE, reupload=False)
# Each feature is cut to one bit for a basis encoding.
mistake("features_cut_to_bits", "encoding", LINEAR_DIRECT, after=each(lambda x: pi * (x > 0)))
# Nothing keeps the values within the domain of the arcsin that makes them angles.
mistake(
    "arcsin_out_of_domain",
    "encoding front",
    IRIS.but(front=stack(..., torch.tanh, lambda x: torch.asin(0.99 * x))),
    front=stack(..., torch.asin),
)
# Two features go to each qubit about the same axis, so only their sum arrives.
DENSE = direct("linear", EST, 2, prepare=(span(-0.5, 0.5),), loss=F.mse_loss, measure="XYZ")
mistake(
    "two_features_on_one_axis",
    "encoding",
    DENSE.but(encoding="ry rx", ansatz="ry rz", wiring=lambda x: x[::2] + x[1::2]),
    encoding="ry ry",
)

# ---- Mistakes in the trainable gates ----

# Diagonal gates commute with the measurement.
mistake("diagonal_ansatz", "circuit", WINE_VOTES, ansatz="rz cz", last="rz")
# Without entanglers, the measured qubit sees one feature.
mistake("no_entanglers", "circuit", XOR, ansatz="ry")
# One layer is too few for 64 amplitudes.
mistake("ansatz_too_shallow", "circuit", DIGITS_BARE, depth=1, last="")
# All weights at zero is a stationary point of this energy.
mistake("start_on_stationary_point", "circuit", HEISENBERG, start=torch.zeros)
# The circuit's weights do not require a gradient.
mistake("circuit_frozen", "circuit optimizer", DIGITS_BARE, setup=freeze("quantum"))
# One Parameter object serves every gate.
mistake("one_weight_for_all_gates", "circuit", WINE_VOTES, distinct=1)
# After an RX encoding, real gates and Z cannot see the sign of a feature.
SIGNED = PLANE.but(backend=EST, encoding="rx", ansatz="rx", last="", measure="Z")
mistake("ansatz_on_wrong_axis", "circuit encoding", SIGNED, ansatz="ry")
# The only trainable gates are controlled rotations, and every control is in |0>.
mistake("controls_never_on", "circuit", ISING, ansatz="cry", last="")
# The weights are drawn anew at every step.
mistake("weights_redrawn_every_step", "circuit", DIGITS_BARE.but(start=small), module=Redrawn)
# A real ansatz cannot reach a complex ground state.
TWISTED = energy(PEN, 5, {"ZZ": -0.6, "Y": -1.0}, ansatz="ry rx cz", last="rx")
mistake("real_ansatz_complex_state", "circuit", TWISTED, ansatz="ry ry cz", last="ry")
# The CNOTs point away from the measured qubit.
mistake(
    "entanglers_point_away",
    "circuit readout",
    XOR.but(backend=PEN, depth=1, ansatz="ry cx:10", last=""),
    ansatz="ry cx:01",
)
# The loop over the trainable gates covers half of the qubits.
mistake(
    "half_the_qubits_untrained",
    "circuit",
    energy(EST, 6, {"ZZ": -0.5, "X": -1.0}),
    ansatz="ry:012 cx:012",
    last="ry:012",
)

# ---- Mistakes in what is measured ----

# One expectation value feeds a head for six classes.
mistake("one_qubit_for_many_classes", "readout", DIGITS6, measure=("ZIIII",))
# Qiskit's labels put qubit 0 last, so the wrong end of the chain is read.
mistake("pauli_label_reversed", "readout", XOR.but(depth=1, ansatz="ry cx:10"), measure=("IIZ",))
# The default observable, Z on all qubits at once, is kept for a sum of effects.
mistake(
    "global_parity_observable",
    "readout",
    LINEAR_DIRECT.but(measure="Z", ansatz="ry", depth=1, last="", prepare=(span(-1.3, 1.3),)),
    measure=("ZZZZ",),
)
# Y has no expectation in a circuit of real gates.
mistake("y_measured_on_real_state", "readout", WINE, measure="Y")
# The parity of a two-class tutorial is kept for three classes.
mistake("parity_for_three_classes", "readout", WINE_VOTES, interpret=lambda b: b.bit_count() % 2)
# The list of observables names the same qubit each time.
mistake("same_observable_repeated", "readout", TRIPLE.but(backend=PEN), measure=("ZIIII",) * 5)
# The readout qubit is a spare one that no entangler touches.
SPARE = CANCER_DIRECT.but(backend=PEN, qubits=5, encoding="ry:0123", ansatz="ry cx:3210", depth=3)
SPARE = SPARE.but(measure=("ZIIII",), head=stack(Gain(5.0)), outputs=1, loss=bce)
mistake("idle_qubit_measured", "readout circuit", SPARE, measure=("IIIIZ",))
# The qubits are summed into one magnetisation.
mistake("observables_summed", "readout", TRIPLE, measure=(chain(5, Z=1.0),))
# The bit strings are binned by their number of ones, which forgets where the ones are.
BINNED = LINEAR_DIRECT.but(data="triple", backend=SAM, depth=1, last="", epochs=20)
mistake("counts_binned_by_weight", "readout", BINNED, interpret=int.bit_count, bins=5)
# The measured Hamiltonian lacks the field terms.
mistake("hamiltonian_term_missing", "readout loss", ISING, measure=(chain(4, ZZ=-1.0),))

# ---- Mistakes between the circuit and the loss ----

# A ReLU ends a regression whose targets take both signs.
mistake("relu_on_regression_output", "head", SMOOTH, head=stack(..., nn.ReLU()))
# A sigmoid is left over from a classifier.
mistake("sigmoid_on_regression_output", "head", LINEAR, head=stack(..., nn.Sigmoid()))
# A bare expectation value cannot reach targets beyond 1.
UNSCALED = LINEAR.but(backend=PEN, epochs=25, measure=("ZII",), target=lambda y: 3 * y)
mistake("no_scale_after_expectation", "head", UNSCALED, head=stack())
# A softmax over a single output is always 1.
mistake(
    "softmax_over_single_logit",
    "head",
    CANCER.but(
        backend=EST,
        ansatz="rx cx",
        head=stack(..., nn.Sigmoid()),
        loss=lambda p, y: F.binary_cross_entropy(p[:, 0], y.float()),
        decide=lambda p: (p[:, 0] > 0.5).long(),
    ),
    head=stack(..., nn.Softmax(1)),
)
# The circuit's output is detached on its way to the head.
mistake("circuit_output_detached", "head", DIGITS4.but(backend=SAM), head=stack(torch.detach, ...))
# The head is created inside forward.
mistake("head_created_in_forward", "head", IRIS, head=NewLinear)
# Dropout comes after the last layer.
mistake("dropout_on_predictions", "head", TRIPLE, head=stack(..., nn.Dropout(0.5)))
# The head narrows to one unit.
mistake(
    "head_bottleneck",
    "head",
    DIGITS6.but(head=stack(16, nn.Tanh(), ...)),
    head=stack(1, nn.Tanh(), ...),
)
# The outputs of the qubits are concatenated and reshaped, which mixes the rows of a batch.
mistake(
    "outputs_mixed_across_batch",
    "head",
    WINE_DIRECT,
    head=stack(lambda z: z.T.reshape(z.shape), ...),
)
# The head ends in a softmax, and the loss applies its own.
mistake(
    "softmax_twice",
    "head loss",
    DIGITS6.but(backend=EST, optimizer=sgd(0.2)),
    head=stack(..., nn.Softmax(1)),
)
# The expectation values are turned into bits before the head.
mistake(
    "expectations_thresholded", "head readout", SMOOTH.but(backend=EST), head=stack(torch.sign, ...)
)
# The head squares the expectation values as if they were amplitudes.
mistake(
    "expectations_squared",
    "head",
    PLANE.but(ansatz="rz cz", last=""),
    head=stack(torch.square, ...),
)

# ---- Mistakes in the loss ----

# Predictions of shape (n, 1) are broadcast against targets of shape (n,).
mistake("mse_broadcasts", "loss", SMOOTH, loss=lambda out, y: ((out - y[:, 0]) ** 2).mean())
# The log-likelihood is minimised without its minus sign.
mistake("likelihood_sign_flipped", "loss", WINE_VOTES, loss=lambda p, y: -log_likelihood(p, y))
# NLLLoss gets raw logits.
mistake("nll_on_logits", "loss", DIGITS6, loss=F.nll_loss)
# A hinge loss gets labels 0 and 1.
HINGED = CANCER.but(loss=lambda out, y: hinge(out, 2 * y - 1))
mistake("hinge_on_zero_one_labels", "loss data", HINGED, loss=hinge)
# An L1 penalty on all weights is summed and outweighs the fit.
mistake(
    "penalty_outweighs_fit",
    "loss",
    TRIPLE,
    penalty=lambda m: 0.05 * sum(p.abs().sum() for p in m.parameters()),
)
# The class weights are the classes' frequencies, not their inverses.
mistake("class_weights_inverted", "loss", RARE.but(backend=PEN), loss=weighted(0.95, 0.05))
# The errors are averaged before they are squared.
mistake(
    "mean_before_square", "loss", TRIPLE.but(qubits=4), loss=lambda out, y: (out - y).mean() ** 2
)
# An ignore_index copied from a text model hides class 0.
mistake("class_zero_ignored", "loss", DIGITS4, loss=partial(F.cross_entropy, ignore_index=0))
# The loss is wrapped in a new tensor to silence an error about gradients.
mistake(
    "loss_rewrapped",
    "loss",
    WINE_PROBS,
    loss=lambda out, y: F.cross_entropy(out, y).detach().requires_grad_(),
)
# Only two of the three targets are in the loss.
mistake(
    "target_left_out_of_loss",
    "loss",
    TRIPLE.but(backend=PEN, module=Logged),
    loss=lambda out, y: F.mse_loss(out[:, :-1], y[:, :-1]),
)
# The errors are neither squared nor made absolute.
mistake(
    "signed_error_as_loss", "loss", LINEAR.but(backend=SAM), loss=lambda out, y: (out - y).mean()
)
# The energy is squared as if it were an error, which drives it to zero.
mistake("energy_squared", "loss", HEISENBERG.but(backend=PEN), loss=lambda e: e.square().sum())

# ---- Mistakes in the optimizer ----

# The learning rate comes from a gradient-descent tutorial and is given to Adam.
mistake("learning_rate_too_high", "optimizer", DIGITS6.but(backend=EST), optimizer=adam(0.5))
# The learning rate comes from fine-tuning a large model.
mistake("learning_rate_too_low", "optimizer", IRIS, optimizer=adam(1e-4))
# A decay that suits AdamW is given to Adam, where it is far stronger.
mistake("weight_decay_too_strong", "optimizer", QUADRANTS, optimizer=adam(0.04, weight_decay=0.1))
# A decay meant for epochs is applied at every step.
DECAY = partial(schedule, lr_scheduler.StepLR, step_size=5, gamma=0.3)
mistake(
    "scheduler_steps_every_batch",
    "optimizer",
    DIGITS6.but(schedule=DECAY("epoch")),
    schedule=DECAY("step"),
)
# A warm-up counted in steps advances once an epoch.
WARM_UP = partial(schedule, lr_scheduler.LinearLR, start_factor=0.001, total_iters=100)
mistake(
    "warm_up_steps_every_epoch",
    "optimizer",
    DIGITS6.but(backend=SAM, schedule=WARM_UP("step"), epochs=12),
    schedule=WARM_UP("epoch"),
)
# The manual loop never clears the gradients.
mistake(
    "gradients_never_zeroed",
    "optimizer",
    DIGITS6.but(module=Manual, optimizer=sgd(0.1, momentum=0.9)),
    module=NeverZeroed,
)
# The manual loop clears the gradients just before the step.
mistake("gradients_zeroed_before_step", "optimizer", WINE.but(module=Manual), module=ZeroedLate)
# The optimizer gets the head's parameters alone.
mistake("optimizer_has_head_only", "optimizer", DIGITS4.but(backend=PEN), optimizer=adam_on("head"))
# The optimizer belongs to an earlier copy of the model.
mistake(
    "optimizer_on_stale_copy",
    "optimizer",
    MOONS,
    optimizer=lambda m: optim.Adam(copy.deepcopy(m.net).parameters(), lr=0.04),
)
# The gradient norm is clipped so tightly that SGD barely moves.
mistake(
    "gradients_clipped_too_tightly",
    "optimizer",
    LINEAR.but(module=Clipped, epochs=20, optimizer=sgd(0.1)),
    module=TightlyClipped,
)
# One batch holds all the rows, and the few epochs are as many steps.
mistake("full_batch_few_steps", "optimizer", DIGITS6.but(epochs=8), batch=2048)
# The momentum is copied from Adam's second beta.
mistake(
    "momentum_too_high",
    "optimizer",
    TRIPLE.but(optimizer=sgd(0.1, momentum=0.9)),
    optimizer=sgd(0.1, momentum=0.999),
)
# The plateau scheduler waits for the loss to rise.
PLATEAU = partial(schedule, lr_scheduler.ReduceLROnPlateau, "epoch", patience=0)
mistake(
    "plateau_mode_max_on_loss",
    "optimizer",
    DIGITS6.but(schedule=PLATEAU(mode="min"), batch=96, epochs=20, optimizer=adam(0.01)),
    schedule=PLATEAU(mode="max"),
)
# SGD gets a learning rate that suits Adam.
mistake("sgd_at_adam_rate", "optimizer", ISING.but(optimizer=sgd(0.05)), optimizer=sgd(0.0005))

# ---- Mistakes in shots and noise ----

# Too few shots for a regression.
mistake("few_shots_regression", "device", LINEAR_DIRECT.but(shots=2000, epochs=8), shots=5)
# Fewer shots than the distribution has outcomes.
mistake(
    "few_shots_for_probabilities",
    "device",
    AMPLITUDES.but(shots=2000, epochs=6, depth=1, batch=64, optimizer=adam(0.08)),
    shots=8,
)
# The signal is smaller than the shot noise.
FAINT = PLANE.but(
    prepare=(span(-0.1, 0.1),),
    shots=50000,
    head=stack(lambda z: 10 * z, ...),
    optimizer=adam(0.01),
    ansatz="rz",
    last="",
)
mistake("signal_below_shot_noise", "device encoding", FAINT, shots=100)
# A deep circuit runs on a device with poor two-qubit gates.
NOISY = WINE_BARE.but(
    depth=6, ansatz="ry cx", shots=500, epochs=20, noise=partial(depolarizing, 0.003)
)
mistake("depolarized_deep_circuit", "device", NOISY, noise=partial(depolarizing, 0.3))
# The gate time is in nanoseconds and T1 in microseconds.
mistake(
    "relaxation_units_mixed",
    "device",
    QUADRANTS.but(noise=partial(relaxation, 0.3), shots=1000, epochs=10),
    noise=partial(relaxation, 300.0),
)
# Gate noise keeps the energy from the ground state.
mistake(
    "noise_lifts_energy",
    "device",
    HEISENBERG.but(noise=partial(depolarizing, 0.001)),
    noise=partial(depolarizing, 0.06),
)
# One shot is taken for each row, as if it gave the expectation value.
mistake("single_shot", "device", WINE_DIRECT.but(shots=1000, epochs=15), shots=1)

# ---- Awkward but healthy runs ----

healthy("noisy_labels", MOONS, optimizer=adam(0.02), epochs=25, before=flip_labels(0.15))
healthy("noisy_labels_many_classes", DIGITS_DIRECT, before=flip_labels(0.2))
healthy("imbalance_weighted", RARE, backend=SAM)
healthy("few_rows", IRIS, rows=24, batch=8)
healthy("several_targets", TRIPLE, backend=PEN, module=OneNet)
healthy("no_validation_set", WINE, validate=False)
healthy("tiny_validation_set", CANCER_DIRECT, val_share=0.04)
healthy("dictionary_batches", QUADRANTS)
healthy("weak_signal_regression", DIABETES)
healthy("two_circuits_in_series", WINE, combine=lambda new: (nn.Sequential(new(), new()), 3))
healthy(
    "two_circuits_side_by_side",
    DIGITS4,
    backend=PEN,
    qubits=3,
    front=stack(6, angles),
    combine=lambda new: (Parallel([new(), new()]), 6),
)
healthy("residual_around_circuit", SMOOTH, combine=lambda new: (Residual(new()), 4))
healthy("ising_energy", ISING)
healthy("heisenberg_energy", HEISENBERG)
healthy("energy_with_shots", energy(EST, 3, {"ZZ": -1.0, "X": -0.7}), shots=500)
healthy("hinge_loss", HINGED)
healthy("focal_loss", DIGITS4, loss=focal)
healthy("label_smoothing", DIGITS6, loss=partial(F.cross_entropy, label_smoothing=0.3))
healthy(
    "squared_error_on_one_hot", IRIS, loss=lambda out, y: F.mse_loss(out, F.one_hot(y, 3).float())
)
healthy("summed_loss", LINEAR, loss=partial(F.mse_loss, reduction="sum"))
healthy("negative_loss", SMOOTH, backend=EST, loss=lambda out, y: F.mse_loss(out, y).log())
healthy("outliers_with_l1_loss", LINEAR, backend=PEN, before=outlying_targets, loss=F.l1_loss)
healthy(
    "one_cycle",
    MOONS,
    schedule=schedule(lr_scheduler.OneCycleLR, "step", max_lr=0.1, total_steps=135),
)
healthy(
    "warm_restarts",
    CANCER,
    schedule=schedule(lr_scheduler.CosineAnnealingWarmRestarts, "epoch", T_0=3),
)
healthy("manual_optimisation", WINE_PROBS, module=Manual)
healthy(
    "lbfgs",
    LINEAR_DIRECT,
    batch=512,
    epochs=8,
    optimizer=using(optim.LBFGS, 1, line_search_fn="strong_wolfe"),
)
healthy("clipped_sgd", IRIS, module=Clipped, optimizer=sgd(0.1, momentum=0.9))
healthy("frozen_circuit_as_reservoir", CANCER, setup=freeze("quantum"))
healthy("frozen_head", CANCER, backend=EST, ansatz="rx cx", epochs=20, setup=freeze("head"))
healthy("slow_but_adequate", CANCER, optimizer=adam(0.002), epochs=30)
healthy(
    "one_epoch_of_small_batches", DIGITS4, data="digits2", epochs=1, batch=2, optimizer=adam(0.01)
)
healthy("moderate_shots", IRIS_DIRECT, shots=256)
healthy("mild_gate_noise", WINE, noise=partial(depolarizing, 0.02))
healthy("amplitude_encoded_images", AMPLITUDES)
healthy("no_classical_weights", WINE_VOTES)
healthy("data_reuploading", WAVE)
healthy("convolutional_front", CONVOLVED)
healthy("ten_classes_on_eight_qubits", DIGITS)
healthy(
    "raw_features_with_batch_norm", CANCER, prepare=(), front=stack(nn.BatchNorm1d(30), ..., angles)
)
healthy(
    "large_targets_rescaled_in_head",
    DIABETES,
    backend=EST,
    target=lambda y: 152 + 77 * y,
    head=stack(..., lambda z: 152 + 77 * z),
)
healthy("circuit_starts_at_zero", SMOOTH, start=torch.zeros)
healthy("seven_qubits_for_two_classes", DIGITS4, data="digits2", qubits=7, module=Quiet)
