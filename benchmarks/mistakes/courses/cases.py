"""Course projects in quantum machine learning: runs that fail, and awkward runs that train.

The cases and their stages are model-written and model-labelled, without sight of the diagnosis.
`Fix(bad, good)` marks the one setting that the fix changes; a function that takes `ok` gets True
in the fixed run.
"""

from collections import namedtuple
from functools import partial

import lightning as L
import numpy as np
import pennylane as qml
import torch
import torch.nn.functional as F
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import real_amplitudes, z_feature_map, zz_feature_map
from qiskit.primitives import StatevectorEstimator, StatevectorSampler
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer.noise import NoiseModel, ReadoutError, depolarizing_error
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch import nn
from torch.nn import Linear
from torch.nn import Sequential as Seq
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset, default_collate

from qmetric_lightning import accelerate

Fix = namedtuple("Fix", "bad good")
CASES = {}

# Data


def table(name, rng):
    """Return the columns and the targets of a named data set."""
    state = int(rng.integers(10_000))
    u = rng.uniform(-1, 1, (400, 4))
    if name in ("iris", "wine", "breast_cancer"):
        return getattr(datasets, f"load_{name}")(return_X_y=True)
    if name.startswith("digits"):
        x, y = datasets.load_digits(n_class=int(name[6:]), return_X_y=True)
        return x[:600], y[:600]
    if name == "moons":
        return datasets.make_moons(400, noise=0.1, random_state=state)
    if name == "circles":
        return datasets.make_circles(400, noise=0.07, factor=0.4, random_state=state)
    if name == "blobs":
        y = rng.integers(4, size=400)
        return np.eye(4)[y] * 4 + rng.normal(size=(400, 4)) * 0.8, y
    if name == "rare":
        y = (np.arange(900) % 20 == 0).astype(int)
        return rng.normal(size=(900, 4)) + 1.8 * y[:, None], y
    if name == "bars":
        x, y = rng.normal(0, 0.2, (400, 4, 4)), rng.integers(2, size=400)
        x[np.arange(400), rng.integers(4, size=400)] += 1
        return np.where(y[:, None, None], x, x.transpose(0, 2, 1)).reshape(400, 16), y
    if name == "series":
        t = np.arange(404)
        s = np.sin(0.7 * t) + 0.4 * np.sin(0.23 * t) + rng.normal(0, 0.03, 404)
        return np.stack([s[i : i + 400] for i in range(4)], 1), s[4:]
    a, b, c, d = u.T
    return {
        "plane": (u, (a + b - c > 0).astype(int)),
        "last": (u, (d > 0).astype(int)),
        "sign": (u, (a > 0).astype(int)),
        "smooth": (u, 0.5 * np.sin(1.5 * a) + 0.3 * b - 0.2 * c),
        "sine": (u[:, :2], 0.8 * np.sin(1.5 * a)),
        "wave": (u[:, :2], 0.8 * np.sin(4.5 * a)),
        "two": (u, np.stack([np.sin(a + b), 0.5 * (c - d)], 1)),
        "counts": (u, rng.poisson(np.exp(2 + a + 0.5 * b)).astype(float)),
    }[name]


def rows(c, seed):
    """Return the training columns and targets, then those for validation."""
    rng = np.random.default_rng(seed)
    x, y = table(c["data"], rng)
    order = rng.permutation(len(x))
    x, y = x[order], y[order]
    if c["edit"]:
        x, y = c["edit"](x, y, rng)
    cut = int(0.7 * len(x))
    if c["scale"] is not None:
        if not c["data"].startswith("digits"):
            x = (x - x[:cut].mean(0)) / (x[:cut].std(0) + 1e-9)
        if c["pca"]:
            x = PCA(c["pca"], svd_solver="full").fit(x[:cut]).transform(x)
        x = c["scale"] * x / x[:cut].std()
    parts = x[:cut], y[:cut], x[cut:], y[cut:]
    if c["after"]:
        parts = c["after"](*parts)
    return [
        torch.tensor(p, dtype=torch.long if p.dtype.kind == "i" else torch.float) for p in parts
    ]


def targets(f):
    return lambda x, y, rng: (x, f(y))


def columns(f):
    return lambda x, y, u, v: (f(x), y, f(u), v)


def relabel(share):
    return lambda x, y, r: (x, np.where(r.random(len(y)) < share, r.permutation(y), y))


def by_label(x, y, *rest):
    order = np.argsort(y, kind="stable")
    return (x[order], y[order], *rest)


def first_rows(n):
    return lambda x, y, u, v: (x[:n], y[:n], u, v)


def holes(value):
    return lambda x, y, r: (np.where(r.random(x.shape) < 0.02, value, x), y)


def as_dict(items):
    x, y = default_collate(items)
    return {"features": x, "label": y}


def with_ids(items):
    return (*default_collate(items), [f"row{i}" for i in range(len(items))])


# Circuits


def pl(n=4, depth=2, embed="Y", gates=None, read=None, init=None, repeat=1, **device):
    """Build a PennyLane layer, by default with a Z reading on each wire."""

    @qml.qnode(qml.device("default.qubit", wires=n))
    def circuit(inputs, weights):
        for block in range(repeat):
            if callable(embed):
                embed(inputs, range(n))
            else:
                qml.AngleEmbedding(inputs, range(n), rotation=embed)
            (gates or qml.StronglyEntanglingLayers)(weights[block], range(n))
        return read() if read else [qml.expval(qml.Z(i)) for i in range(n)]

    init = init or partial(nn.init.normal_, std=0.3)
    layer = qml.qnn.TorchLayer(circuit, {"weights": (repeat, depth, n, 3)}, init_method=init)
    return accelerate(layer, **device)


def turns(gate, link=None):
    def gates(weights, wires):
        for layer in weights:
            for i in wires:
                gate(layer[i, 0], wires=i)
            for i in wires[:-1] if link else ():
                link(wires=[i, i + 1])

    return gates


def z(*wires):
    return lambda: [qml.expval(qml.Z(i)) for i in wires]


def probs(*wires):
    return lambda: qml.probs(wires=wires)


def amplitudes(inputs, wires):
    qml.AmplitudeEmbedding(inputs, wires, normalize=True, pad_with=0.0)


def after_hadamards(rotation):
    def embed(inputs, wires):
        for i in wires:
            qml.Hadamard(i)
        qml.AngleEmbedding(inputs, wires, rotation=rotation)

    return embed


def qk(n=4, embed="ry", reps=2, gate="ry", obs=None, bins=None, grads=True, **device):
    """Build a Qiskit layer: an estimator, or a sampler if `bins` is (interpret, outputs)."""
    if callable(embed):
        qc = embed(n)
    else:
        qc = QuantumCircuit(n)
        for i, p in enumerate(ParameterVector("x", n)):
            getattr(qc, embed)(p, i)
    inputs = list(qc.parameters)
    if gate == "library":
        ansatz = real_amplitudes(n, reps=reps)
    else:
        ansatz = QuantumCircuit(n)
        for k, p in enumerate(ParameterVector("w", n * (reps + 1))):
            if k and k % n == 0:
                for i in range(n - 1):
                    ansatz.cz(i, i + 1)
            getattr(ansatz, gate)(p, k % n)
    args = {"circuit": qc.compose(ansatz), "input_params": inputs, "input_gradients": grads}
    args["weight_params"] = list(ansatz.parameters)
    if bins:
        qnn = SamplerQNN(
            sampler=StatevectorSampler(), interpret=bins[0], output_shape=bins[1], **args
        )
    else:
        labels = obs or ["I" * (n - 1 - i) + "Z" + "I" * i for i in range(n)]
        ops = [SparsePauliOp(s) for s in labels]
        qnn = EstimatorQNN(
            estimator=StatevectorEstimator(), observables=ops, default_precision=0, **args
        )
    return accelerate(TorchConnector(qnn, 0.3 * torch.randn(qnn.num_weights)), **device)


def depolarizing(p):
    noise = NoiseModel()
    noise.add_all_qubit_quantum_error(depolarizing_error(p, 2), ["cx", "cz"])
    return noise


def misread(p):
    noise = NoiseModel()
    noise.add_all_qubit_readout_error(ReadoutError([[1 - p, p], [p, 1 - p]]))
    return noise


class Apply(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


class Branches(nn.Module):
    """Give each layer its own two columns."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return torch.cat([q(p) for q, p in zip(self.layers, x.split(2, 1), strict=True)], 1)


def net(make, out, n=4, **settings):
    return lambda ok: Seq(make(n, **resolve(settings, ok)), Linear(n, out))


def bare(make, *head, **settings):
    return lambda ok: Seq(make(**resolve(settings, ok)), *[h.good if ok else h.bad for h in head])


def dressed(make, inputs, out, n=4):
    return lambda ok: Seq(Linear(inputs, n), nn.Tanh(), make(n), Linear(n, out))


def filled(layer, weight, bias):
    nn.init.constant_(layer.weight, weight)
    nn.init.constant_(layer.bias, bias)
    return layer


def cnn(q, out):
    conv = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return Seq(*conv, Linear(36, 4), nn.Tanh(), q, Linear(4, out))


# Modules


def mse(out, y):
    return F.mse_loss(out.reshape(y.shape), y.float())


def bce_logits(out, y):
    return F.binary_cross_entropy_with_logits(out.reshape(-1), y.float())


def bce(out, y):
    return F.binary_cross_entropy(out.reshape(-1).clamp(1e-6, 1 - 1e-6), y.float())


def hinge(out, y):
    return F.relu(1 - out.reshape(-1) * (2 * y - 1)).mean()


def adam(lr=0.03, **settings):
    return lambda m: Adam(m.parameters(), lr=lr, **settings)


def sgd(lr, **settings):
    return lambda m: SGD(m.parameters(), lr=lr, **settings)


def scheduled(kind, interval, **settings):
    def make(m):
        opt = Adam(m.parameters(), lr=0.02)
        return [opt], [{"scheduler": kind(opt, **settings), "interval": interval}]

    return make


class Quiet(L.LightningModule):
    """Log nothing and have no validation step."""

    def __init__(self, model, loss, opt, ok):
        super().__init__()
        self.model, self.criterion, self.make_optimizer, self.ok = model, loss, opt, ok

    def forward(self, x):
        return self.model(x)

    def training_step(self, batch, batch_idx):
        return self.criterion(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.make_optimizer(self)


class Standard(Quiet):
    def training_step(self, batch, batch_idx):
        loss = self.criterion(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.criterion(self(batch[0]), batch[1]), batch_size=len(batch[1]))


class Keyed(Quiet):
    def training_step(self, batch, batch_idx):
        out = self(batch["features"])
        return {"loss": self.criterion(out, batch["label"]), "out": out.detach()}

    def validation_step(self, batch, batch_idx):
        self.log("valid/loss", self.training_step(batch, batch_idx)["loss"])


class NoForward(L.LightningModule):
    def __init__(self, model, loss, opt, ok):
        super().__init__()
        self.body, self.top, self.criterion, self.make_optimizer = model[:-1], model[-1], loss, opt

    def predict(self, x):
        return self.top(self.body(x))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return self.criterion(self.top(self.body(x)), y)

    def configure_optimizers(self):
        return self.make_optimizer(self)


class Manual(Standard):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = self.criterion(self(batch[0]), batch[1])
        self.update(self.optimizers(), loss)
        self.log("loss", loss)

    def update(self, opt, loss):
        opt.zero_grad()
        self.manual_backward(loss)
        opt.step()


class NoStep(Manual):
    def update(self, opt, loss):
        opt.zero_grad()
        self.manual_backward(loss)
        if self.ok:
            opt.step()


class ClearsTooLate(Manual):
    def update(self, opt, loss):
        self.manual_backward(loss)
        for call in (opt.step, opt.zero_grad) if self.ok else (opt.zero_grad, opt.step):
            call()


class NeverClears(Manual):
    def update(self, opt, loss):
        if self.ok:
            opt.zero_grad()
        self.manual_backward(loss)
        opt.step()


class TwoOptimizers(Manual):
    def update(self, opts, loss):
        self.zero_grad()
        self.manual_backward(loss)
        for opt in opts:
            opt.step()

    def configure_optimizers(self):
        return [Adam(self.model[:-1].parameters(), 0.03), SGD(self.model[-1].parameters(), 0.3)]


class NoReturn(Standard):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss if self.ok else None


class Rewrapped(Standard):
    def training_step(self, batch, batch_idx):
        loss = self.criterion(self(batch[0]), batch[1])
        return loss if self.ok else torch.tensor(loss.item(), requires_grad=True)


class Penalised(Standard):
    def training_step(self, batch, batch_idx):
        penalty = sum(p.abs().sum() for p in self.parameters())
        return self.criterion(self(batch[0]), batch[1]) + (1e-4 if self.ok else 0.3) * penalty


class Augmented(Standard):
    def training_step(self, batch, batch_idx):
        x, y = batch
        return self.criterion(self(x + (0.05 if self.ok else 8) * torch.randn_like(x)), y)


class ScalesInStep(Quiet):
    def forward(self, x):
        return self.model(x / 16 if self.ok else x)

    def training_step(self, batch, batch_idx):
        return self.criterion(self.model(batch[0] / 16), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.criterion(self(batch[0]), batch[1]))


class Mixup(Standard):
    def training_step(self, batch, batch_idx):
        x, y = batch
        out = self(0.8 * x + 0.2 * x.flip(0))
        return 0.8 * self.criterion(out, y) + 0.2 * self.criterion(out, y.flip(0))


class FreshHead(Standard):
    def forward(self, x):
        head = self.model[-1] if self.ok else Linear(4, 3)
        return head(self.model[0](x))


class Recurrent(L.LightningModule):
    def __init__(self, model, loss, opt, ok):
        super().__init__()
        self.rnn, self.rest = nn.GRU(1, 4, batch_first=ok), model

    def forward(self, x):
        return self.rest(self.rnn(x.unsqueeze(-1))[0][:, -1])

    def training_step(self, batch, batch_idx):
        return mse(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_mse", mse(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return Adam(self.parameters(), lr=0.02)


class GroundState(L.LightningModule):
    """Minimise the energy of an Ising chain of four spins in a transverse field."""

    def __init__(self, gate="ry", lr=0.1, sign=1, field=True, init=None, shots=None):
        super().__init__()
        self.lr, self.sign, self.field = lr, sign, field
        pairs = [qml.Z(i) @ qml.Z(i + 1) for i in range(3)] + [qml.X(i) for i in range(4)]
        gates = turns(getattr(qml, gate.upper()), qml.CNOT)
        self.q = pl(
            4, 3, gates=gates, read=lambda: [qml.expval(p) for p in pairs], init=init, shots=shots
        )

    def energy(self, field=True):
        terms = self.q(torch.zeros(1, 4))[0]
        return -terms[:3].sum() - (2 * terms[3:].sum() if field else 0)

    def training_step(self, batch, batch_idx):
        loss = self.sign * self.energy(self.field)
        self.log("energy", loss, batch_size=1)
        return loss

    def configure_optimizers(self):
        return Adam(self.parameters(), lr=self.lr)


# The two kinds of case


def resolve(settings, ok):
    return {k: v[int(ok)] if isinstance(v, Fix) else v for k, v in settings.items()}


DEFAULTS = {"scale": 0.6, "loss": F.cross_entropy, "opt": adam(), "module": Standard, "batch": 32}
DEFAULTS |= dict.fromkeys(["pca", "edit", "after", "collate", "decode"])
DEFAULTS |= {"shuffle": True, "cut": 0.0, "validate": True}


class Supervised:
    def __init__(self, stages, epochs, mendable, settings):
        self.stages, self.epochs, self.mendable = tuple(stages.split()), epochs, mendable
        self.settings = settings

    def config(self, fixed):
        return DEFAULTS | resolve(self.settings, fixed or not self.stages)

    def build(self, fixed, seed):
        c, ok = self.config(fixed), bool(fixed or not self.stages)
        x, y, u, v = rows(c, seed)
        torch.manual_seed(seed)
        module = c["module"](c["model"](ok), c["loss"], c["opt"], ok)
        load = partial(DataLoader, batch_size=c["batch"], collate_fn=c["collate"])
        draws = torch.Generator().manual_seed(seed)
        train = load(TensorDataset(x, y), shuffle=c["shuffle"], generator=draws)
        validate = c["validate"] and c["module"] not in (Quiet, NoForward)
        return module, train, load(TensorDataset(u, v)) if validate else None

    def score(self, module, fixed, seed):
        c = self.config(fixed)
        u, v = rows(c, seed)[2:]
        module.eval()
        with torch.no_grad():
            out = getattr(module, "predict", module)(u).reshape(len(u), -1)
        out = c["decode"](out) if c["decode"] else out
        if not out.isfinite().all():
            return -1.0 if v.is_floating_point() else self.chance(seed)
        if v.is_floating_point():
            return max(-1.0, float(r2_score(v, out.reshape(v.shape))))
        guess = out.argmax(1) if out.shape[1] > 1 else (out[:, 0] > c["cut"]).long()
        return float(balanced_accuracy_score(v, guess))

    def chance(self, seed):
        v = rows(self.config(True), seed)[3]
        return 0.0 if v.is_floating_point() else 1 / len(v.unique())


class Energy:
    epochs, mendable = 10, True

    def __init__(self, stages, **settings):
        self.stages, self.settings = tuple(stages.split()), settings

    def build(self, fixed, seed):
        torch.manual_seed(seed)
        module = GroundState(**resolve(self.settings, fixed or not self.stages))
        return module, DataLoader(TensorDataset(torch.zeros(10, 1))), None

    def score(self, module, fixed, seed):
        terms = [("ZZ", [i, i + 1], -1) for i in range(3)] + [("X", [i], -2) for i in range(4)]
        lowest = np.linalg.eigvalsh(SparsePauliOp.from_sparse_list(terms, 4).to_matrix())[0]
        with torch.no_grad():
            return float(module.energy()) / float(lowest)

    def chance(self, seed):
        return self.score(self.build(True, seed)[0], True, seed)


def add(name, stages, data, model, epochs=12, mendable=True, **settings):
    data = data if isinstance(data, dict) else {"data": data}
    CASES[name] = Supervised(stages, epochs, mendable, data | {"model": model} | settings)


def bad_rows(name, data, model, **settings):
    add(name, "data", data, model, mendable=False, **settings)


def healthy(name, data, model, **settings):
    add(name, "", data, model, **settings)


CANCER = {"data": "breast_cancer", "pca": 4}
WINE = {"data": "wine", "pca": 4, "batch": 16}
IRIS = {"data": "iris", "batch": 12}
DIGITS = {"data": "digits4", "pca": 6}
PIXELS = {"data": "digits4", "scale": 0.4}
SMOOTH = {"data": "smooth", "loss": mse}
SERIES = {"data": "series", "loss": mse}
SINE = {"data": "sine", "loss": mse}
SAME = nn.Identity()

# Mistakes: data

bad_rows("labels_shuffled_apart", CANCER, net(pl, 2), edit=Fix(relabel(1), None))
bad_rows("split_of_sorted_rows", IRIS, net(qk, 3), edit=Fix(lambda x, y, r: by_label(x, y), None))
bad_rows(
    "missing_values_left_in", SMOOTH, net(pl, 1), scale=None, edit=Fix(holes(np.nan), holes(0))
)
bad_rows(
    "labels_off_by_one_row", "blobs", net(qk, 4), edit=Fix(targets(lambda y: np.roll(y, 1)), None)
)
bad_rows(
    "validation_left_unscaled",
    WINE,
    net(qk, 3),
    after=Fix(lambda x, y, u, v: (x, y, 9 * u + 5, v), None),
)
bad_rows(
    "validation_columns_reordered",
    "blobs",
    net(pl, 4),
    after=Fix(lambda x, y, u, v: (x, y, np.roll(u, 1, 1), v), None),
)
bad_rows(
    "label_codes_differ_by_split",
    IRIS,
    net(pl, 3),
    after=Fix(lambda x, y, u, v: (x, y, u, (v + 1) % 3), None),
)
bad_rows("debug_subset_left_in", PIXELS, dressed(pl, 64, 4), after=Fix(first_rows(3), None))
bad_rows(
    "kept_the_wrong_columns",
    "last",
    net(qk, 2, 2),
    after=Fix(columns(lambda x: x[:, :2]), columns(lambda x: x[:, 2:])),
)
bad_rows(
    "reshape_for_transpose",
    "plane",
    net(pl, 2),
    after=Fix(columns(lambda x: x.T.reshape(x.shape)), None),
)
bad_rows("columns_cast_to_int", SMOOTH, net(qk, 1), scale=0.6, after=Fix(columns(np.trunc), None))
bad_rows(
    "one_target_is_nan",
    SERIES,
    dressed(qk, 4, 1),
    edit=Fix(targets(lambda y: np.r_[np.nan, y[1:]]), None),
    scale=0.35,
    epochs=35,
)
bad_rows(
    "sentinel_in_targets",
    SMOOTH,
    net(pl, 1),
    after=Fix(lambda x, y, u, v: (x, np.where(np.arange(len(y)) % 15, y, -999), u, v), None),
)
add(
    "sorted_rows_not_shuffled",
    "data optimizer",
    "blobs",
    net(pl, 4),
    after=by_label,
    shuffle=Fix(False, True),
    batch=2,
    epochs=3,
    opt=adam(0.05),
)
add(
    "targets_in_thousands",
    "data head",
    SMOOTH,
    net(pl, 1),
    edit=Fix(targets(lambda y: 4e4 * y + 2e5), None),
)
add(
    "tiny_targets",
    "data head",
    SERIES,
    dressed(qk, 4, 1),
    edit=Fix(targets(lambda y: 1e-4 * y), None),
    scale=0.35,
    epochs=35,
)
add(
    "augmentation_drowns_rows",
    "data",
    "moons",
    net(pl, 2, 2, repeat=3),
    module=Augmented,
    mendable=False,
    epochs=30,
)
add(
    "scaled_in_training_step_only",
    "data encoding",
    "digits4",
    lambda ok: Seq(Linear(64, 4), pl(), Linear(4, 4)),
    scale=None,
    module=ScalesInStep,
    opt=adam(0.01),
)

# Mistakes: front

add(
    "raw_columns_saturate_tanh",
    "front encoding",
    "breast_cancer",
    dressed(pl, 30, 2),
    scale=Fix(None, 0.6),
)
add(
    "dead_relu_in_front",
    "front",
    WINE,
    lambda ok: Seq(
        Linear(4, 4) if ok else filled(Linear(4, 4), 0.1, -3), nn.ReLU(), qk(), Linear(4, 3)
    ),
)
add(
    "front_of_width_one",
    "front",
    {"data": "digits6", "scale": 0.4},
    lambda ok: Seq(
        Linear(64, 16 if ok else 1), nn.Tanh(), Linear(16 if ok else 1, 6), pl(6), Linear(6, 6)
    ),
    opt=adam(0.01),
)
add("input_gradients_off", "front circuit", PIXELS, lambda ok: cnn(qk(grads=ok), 4), opt=adam(0.01))
add(
    "front_detached",
    "front",
    PIXELS,
    lambda ok: Seq(Linear(64, 3), SAME if ok else Apply(torch.detach), pl(3), Linear(3, 4)),
    opt=adam(0.01),
)
add(
    "dropout_of_nine_tenths_in_front",
    "front",
    SMOOTH,
    lambda ok: Seq(Linear(4, 4), nn.Dropout(0.02 if ok else 0.9), pl(), Linear(4, 1)),
)
add(
    "zero_initialised_front",
    "front",
    "circles",
    lambda ok: Seq(
        Linear(2, 8) if ok else filled(Linear(2, 8), 0, 0),
        nn.ReLU(),
        Linear(8, 2),
        qk(2),
        Linear(2, 2),
    ),
)
add(
    "layer_norm_over_two_columns",
    "front",
    "circles",
    lambda ok: Seq(SAME if ok else nn.LayerNorm(2), pl(2, repeat=2), Linear(2, 2)),
)
add(
    "recurrent_batch_axis",
    "front",
    SERIES,
    net(pl, 1),
    module=Recurrent,
    edit=lambda x, y, r: (x, 2 * (y - x[:, 3])),
    epochs=40,
    batch=20,
)
add(
    "global_pooling_erases_image",
    "front",
    "bars",
    lambda ok: Seq(
        Seq(Linear(16, 16), nn.ReLU(), Linear(16, 4))
        if ok
        else Seq(nn.AdaptiveAvgPool1d(1), Linear(1, 4)),
        pl(),
        Linear(4, 2),
    ),
)
add(
    "front_output_rounded",
    "front encoding",
    PIXELS,
    lambda ok: Seq(
        Linear(64, 4), nn.Tanh(), SAME if ok else Apply(torch.round), qk(), Linear(4, 4)
    ),
)

# Mistakes: encoding

add(
    "raw_values_as_angles",
    "encoding",
    "breast_cancer",
    net(pl, 2),
    scale=Fix(None, 0.6),
    edit=lambda x, y, r: (x[:, [2, 3, 22, 23]], y),
)
add("degrees_for_radians", "encoding", "blobs", net(qk, 4), scale=Fix(57.0, 0.6), epochs=30)
add("scaled_by_pi_after_standardising", "encoding", "plane", net(pl, 2), scale=Fix(np.pi, 0.6))
add(
    "divided_by_255_twice",
    "encoding",
    DIGITS,
    net(pl, 4, 6, depth=3),
    scale=Fix(0.6 / 255, 0.6),
    epochs=25,
)
add("phase_encoding_of_zero_state", "encoding", IRIS, net(pl, 3, embed=Fix("Z", "Y")))
add(
    "rx_after_hadamard",
    "encoding",
    CANCER,
    net(pl, 2, embed=Fix(after_hadamards("X"), after_hadamards("Y"))),
)
add(
    "zz_feature_map_scrambles",
    "encoding",
    WINE,
    net(qk, 3, embed=Fix(zz_feature_map, "ry")),
    scale=0.8,
)
add(
    "amplitudes_lose_the_radius",
    "encoding",
    "circles",
    lambda ok: Seq(pl(2, embed="Y" if ok else amplitudes, repeat=2 if ok else 1), Linear(2, 2)),
)
add(
    "amplitudes_lose_the_sign",
    "encoding",
    "sign",
    net(pl, 2, 3, embed=amplitudes),
    after=Fix(None, columns(lambda x: np.c_[x, np.ones(len(x))])),
    epochs=30,
)
add(
    "one_upload_for_high_frequency",
    "encoding circuit",
    "wave",
    net(pl, 1, 2, repeat=Fix(1, 4)),
    loss=mse,
    scale=0.7,
    epochs=20,
)
add(
    "only_first_column_encoded",
    "encoding",
    "last",
    net(pl, 2, embed=Fix(lambda x, w: [qml.RY(x[..., 0], i) for i in w], "Y")),
)
add(
    "bits_times_two_pi",
    "encoding",
    "sign",
    net(qk, 2),
    after=Fix(columns(lambda x: 2 * np.pi * (x > 0)), columns(lambda x: np.pi * (x > 0))),
)
add(
    "outlier_sets_the_scale",
    "encoding data",
    "plane",
    net(qk, 2),
    after=Fix(
        lambda x, y, u, v: (np.r_[x[1:] / 999, np.ones((1, 4))], np.roll(y, -1), u / 999, v), None
    ),
)

# Mistakes: circuit

add("only_rz_is_trained", "circuit", SINE, bare(qk, n=2, gate=Fix("rz", "ry"), obs=["IZ"]))
add(
    "no_entanglers_to_the_read_wire",
    "circuit readout",
    "sign",
    bare(pl, gates=Fix(turns(qml.RY), turns(qml.RY, qml.CNOT)), read=z(3), depth=5),
    loss=hinge,
    epochs=30,
)
add(
    "rx_cannot_leave_even_functions",
    "circuit encoding",
    SMOOTH,
    net(qk, 1, gate=Fix("rx", "ry"), reps=0),
)
add(
    "weights_never_used",
    "circuit",
    "sign",
    bare(
        pl,
        gates=Fix(lambda w, wires: [qml.RY(0 * w[0, i, 0], i) for i in wires], turns(qml.RY)),
        read=z(0),
    ),
    loss=hinge,
)
add(
    "deep_random_circuit",
    "circuit",
    "wine",
    net(pl, 3, 10, depth=Fix(24, 1), init=partial(nn.init.uniform_, b=6.28)),
    pca=10,
    epochs=12,
    opt=sgd(0.15),
    batch=16,
)
add(
    "circuit_frozen",
    "circuit optimizer",
    SINE,
    lambda ok: Seq(qk(2, obs=["IZ"]).requires_grad_(ok), nn.PReLU(init=1)),
)
add(
    "second_circuit_ignores_input",
    "encoding circuit",
    IRIS,
    lambda ok: Seq(pl(), pl(embed="Y" if ok else "Z"), Linear(4, 3)),
)
CASES["energy_with_phase_gates"] = Energy("circuit", gate=Fix("rz", "ry"))

# Mistakes: readout

add(
    "reads_the_identity",
    "readout",
    CANCER,
    lambda ok: Seq(qk(obs=["IIIZ" if ok else "IIII"]), Linear(1, 2)),
)
add(
    "reads_y_of_a_real_state",
    "readout circuit",
    "sign",
    net(qk, 2, 2, gate="library", obs=Fix(["IY", "YI"], ["IZ", "ZI"])),
    after=columns(lambda x: x[:, :2]),
    epochs=30,
)
add(
    "qubit_order_reversed",
    "readout circuit",
    "sign",
    bare(qk, reps=1, obs=Fix(["ZIII"], ["IIIZ"])),
    loss=hinge,
)
add(
    "one_reading_for_five_classes",
    "readout",
    {"data": "digits5", "pca": 8},
    lambda ok: Seq(
        pl(8, gates=turns(qml.RY), read=None if ok else z(0)), Linear(8 if ok else 1, 5)
    ),
    epochs=30,
)
add(
    "parity_for_four_classes",
    "readout",
    "blobs",
    bare(qk, bins=Fix((lambda b: b.bit_count() % 2, 4), (lambda b: b % 4, 4)), reps=5),
    loss=lambda p, y: F.nll_loss((p + 1e-6).log(), y),
    epochs=30,
)
add(
    "global_parity_on_ten_qubits",
    "readout",
    {"data": "digits2", "pca": 10},
    bare(qk, n=10, reps=0, obs=Fix(["Z" * 10], ["I" * 9 + "Z"])),
    loss=hinge,
    epochs=5,
    scale=0.6,
    after=columns(lambda x: np.c_[x[:, :1], 4 * x[:, 1:]]),
)
add(
    "probabilities_summed",
    "readout head",
    "plane",
    lambda ok: Seq(
        pl(read=probs(0, 1, 2, 3)),
        Apply(lambda p: p if ok else p.sum(1, keepdim=True)),
        Linear(16 if ok else 1, 2),
    ),
)

# Mistakes: head

add(
    "bounded_output_for_wide_targets",
    "head readout",
    SINE,
    lambda ok: Seq(pl(2, read=z(0)), Linear(1, 1) if ok else SAME),
    edit=targets(lambda y: 3 * y + 4),
    epochs=40,
    scale=0.85,
)
add(
    "softmax_of_one_output",
    "head",
    CANCER,
    lambda ok: Seq(qk(), Linear(4, 1), nn.Sigmoid() if ok else nn.Softmax(1)),
    loss=bce,
    cut=0.5,
)
add(
    "relu_on_signed_targets",
    "head",
    SERIES,
    lambda ok: Seq(pl(), Linear(4, 1), SAME if ok else nn.ReLU()),
)
add(
    "sigmoid_on_a_regression",
    "head",
    "counts",
    lambda ok: Seq(qk(), Linear(4, 1), Apply(torch.exp) if ok else nn.Sigmoid()),
    loss=mse,
)
add("head_made_in_forward", "head", WINE, net(qk, 3), module=FreshHead)
add(
    "readings_scrambled_by_view",
    "head",
    "blobs",
    lambda ok: Seq(pl(), SAME if ok else Apply(lambda q: q.T.reshape(-1, 4)), Linear(4, 4)),
)
add(
    "sign_before_the_loss",
    "head",
    "sign",
    bare(qk, Fix(Apply(torch.sign), SAME), obs=["IIIZ"]),
    loss=hinge,
)
add(
    "circuit_output_detached",
    "head circuit",
    PIXELS,
    lambda ok: Seq(Linear(64, 4), pl(), SAME if ok else Apply(torch.detach), Linear(4, 4)),
    opt=adam(0.01),
)
add(
    "dropout_on_readings",
    "head",
    SMOOTH,
    lambda ok: Seq(qk(), nn.Dropout(0.02 if ok else 0.9), Linear(4, 1)),
)
add(
    "sigmoid_before_logit_loss",
    "head loss",
    "rare",
    lambda ok: Seq(pl(), Linear(4, 1), SAME if ok else nn.Sigmoid()),
    loss=bce_logits,
    epochs=30,
)

# Mistakes: loss

add("mse_broadcasts", "loss", SMOOTH, net(pl, 1), loss=Fix(F.mse_loss, mse))
add(
    "log_likelihood_without_minus",
    "loss",
    IRIS,
    net(qk, 3),
    loss=Fix(lambda o, y: -F.cross_entropy(o, y), F.cross_entropy),
)
add(
    "hinge_with_zero_one_labels",
    "loss data",
    "plane",
    net(pl, 1),
    loss=Fix(lambda o, y: F.relu(1 - o[:, 0] * y).mean(), hinge),
)
add(
    "error_not_squared",
    "loss",
    SERIES,
    dressed(qk, 4, 1),
    loss=Fix(lambda o, y: (o[:, 0] - y).mean(), mse),
    module=Keyed,
    collate=as_dict,
    scale=0.35,
    epochs=35,
)
add(
    "mean_before_square",
    "loss",
    SMOOTH,
    net(pl, 1),
    loss=Fix(lambda o, y: (o[:, 0] - y).mean() ** 2, mse),
    batch=280,
    epochs=80,
)
add("loss_rewrapped", "loss", WINE, net(qk, 3), module=Rewrapped)
add("penalty_dominates", "loss optimizer", CANCER, net(qk, 2), module=Penalised)
add(
    "class_weights_inverted",
    "loss data",
    "rare",
    net(pl, 2),
    loss=Fix(
        nn.CrossEntropyLoss(torch.tensor([0.99, 0.01])),
        nn.CrossEntropyLoss(torch.tensor([0.05, 0.95])),
    ),
)
add(
    "log_of_negative_readings",
    "loss head",
    "moons",
    bare(pl, n=2, repeat=4),
    loss=Fix(lambda o, y: F.nll_loss(o.log(), y), F.cross_entropy),
    module=Quiet,
    epochs=30,
)
add(
    "squared_scores_against_classes",
    "loss",
    "blobs",
    net(qk, 4),
    loss=Fix(lambda o, y: ((o - y[:, None]) ** 2).mean(), F.cross_entropy),
)
add("loss_not_returned", "loss optimizer", "blobs", net(pl, 4), module=NoReturn)
CASES["energy_maximised"] = Energy("loss", sign=Fix(-1, 1))
CASES["energy_lacks_field_term"] = Energy("loss readout", field=Fix(False, True))

# Mistakes: optimizer

add("rate_from_a_large_model", "optimizer", DIGITS, net(qk, 4, 6), opt=Fix(adam(2e-5), adam()))
add("rate_far_too_high", "optimizer", SMOOTH, dressed(pl, 4, 1), opt=Fix(adam(3), adam()))
add(
    "default_rate_few_steps",
    "optimizer",
    SERIES,
    net(pl, 1),
    opt=Fix(adam(1e-3), adam(0.05)),
    batch=128,
    module=NoForward,
    epochs=20,
)
add(
    "sgd_on_summed_loss",
    "optimizer loss",
    SMOOTH,
    net(qk, 1),
    opt=sgd(0.2),
    loss=Fix(lambda o, y: ((o[:, 0] - y) ** 2).sum(), mse),
    epochs=30,
)
add(
    "weight_decay_too_strong",
    "optimizer",
    "blobs",
    net(pl, 4),
    opt=Fix(adam(weight_decay=3), adam()),
)
add(
    "only_the_head_is_optimised",
    "optimizer",
    PIXELS,
    lambda ok: cnn(pl(), 4),
    opt=Fix(lambda m: Adam(m.model[-1].parameters(), 0.01), adam(0.01)),
    epochs=30,
)
add(
    "schedule_steps_each_batch",
    "optimizer",
    SMOOTH,
    net(pl, 1),
    opt=Fix(
        scheduled(lr_scheduler.ExponentialLR, "step", gamma=0.75),
        scheduled(lr_scheduler.ExponentialLR, "epoch", gamma=0.75),
    ),
    batch=8,
    scale=0.35,
)
add(
    "warm_up_never_ends",
    "optimizer",
    "blobs",
    net(qk, 4),
    opt=Fix(
        scheduled(lr_scheduler.LambdaLR, "epoch", lr_lambda=lambda t: t / 1000),
        scheduled(lr_scheduler.LambdaLR, "epoch", lr_lambda=lambda t: min(1, t / 2)),
    ),
)
add("manual_step_forgotten", "optimizer", SERIES, net(pl, 1), module=NoStep)
add("gradients_cleared_before_step", "optimizer", "blobs", net(qk, 4), module=ClearsTooLate)
add(
    "gradients_never_cleared",
    "optimizer",
    SMOOTH,
    dressed(pl, 4, 1),
    module=NeverClears,
    opt=sgd(0.1, momentum=0.8),
)
add(
    "optimizer_of_an_old_model",
    "optimizer",
    WINE,
    net(qk, 3),
    opt=Fix(lambda m: Adam(Linear(4, 3).parameters(), 0.03), adam()),
)
CASES["energy_rate_too_low"] = Energy("optimizer", lr=Fix(5e-4, 0.1))

# Mistakes: device

add("two_shots", "device", SMOOTH, net(pl, 1, shots=Fix(2, 4000)), mendable=False)
add(
    "one_shot_for_classes",
    "device",
    "blobs",
    net(qk, 4, shots=Fix(1, 2000)),
    mendable=False,
    scale=0.3,
)
add(
    "noisy_entanglers",
    "device circuit",
    WINE,
    net(qk, 3, reps=5, shots=256, noise=Fix(depolarizing(0.6), depolarizing(0.005))),
    mendable=False,
)
add(
    "readout_near_a_coin_toss",
    "device",
    "plane",
    lambda ok: Seq(
        qk(bins=(lambda b: b, 16), shots=128, noise=misread(0.02 if ok else 0.49)), Linear(16, 2)
    ),
    mendable=False,
    epochs=30,
)

# Healthy runs

healthy("noisy_labels", CANCER, net(pl, 2), edit=relabel(0.4))
healthy(
    "rare_class_weighted", "rare", net(qk, 2), loss=nn.CrossEntropyLoss(torch.tensor([1.0, 19.0]))
)
healthy("eighteen_rows", IRIS, net(qk, 3), after=first_rows(18), epochs=60)
healthy("one_row_a_batch", IRIS, net(qk, 3), batch=1, epochs=4, opt=adam(0.02))
healthy("one_batch_an_epoch", WINE, net(qk, 3), batch=999, epochs=60, opt=adam(0.06))
healthy("dictionary_batches", "blobs", net(qk, 4), module=Keyed, collate=as_dict)
healthy("batches_with_row_names", CANCER, net(pl, 2), collate=with_ids)
healthy("no_forward", SERIES, dressed(qk, 4, 1), module=NoForward, scale=0.35, epochs=35)
healthy("logs_nothing", "circles", net(pl, 2, 2, repeat=2), module=Quiet)
healthy("manual_optimisation", DIGITS, net(qk, 4, 6), module=Manual)
healthy("two_optimizers", WINE, dressed(pl, 4, 3), module=TwoOptimizers)
healthy("mixup", "blobs", net(pl, 4), module=Mixup)
healthy("hinge_without_head", "sign", bare(qk, obs=["IIIZ"]), loss=hinge)
healthy(
    "poisson_loss",
    "counts",
    net(pl, 1),
    loss=lambda o, y: F.poisson_nll_loss(o[:, 0], y),
    decode=torch.exp,
    epochs=30,
)
healthy(
    "gaussian_loss_below_zero",
    SMOOTH,
    net(qk, 2),
    loss=lambda o, y: F.gaussian_nll_loss(o[:, 0], y, o[:, 1].exp()),
    decode=lambda o: o[:, :1],
)
healthy("loss_with_large_offset", SERIES, net(pl, 1), loss=lambda o, y: 100 + mse(o, y))
healthy("loss_in_small_units", SMOOTH, net(pl, 1), loss=lambda o, y: 1e-4 * mse(o, y))
healthy("heavy_label_smoothing", WINE, net(qk, 3), loss=nn.CrossEntropyLoss(label_smoothing=0.6))
healthy("softmax_twice", "blobs", lambda ok: Seq(pl(), Linear(4, 4), nn.Softmax(1)))
healthy("two_targets", "two", net(qk, 2), loss=F.smooth_l1_loss)
healthy(
    "noisy_targets",
    SMOOTH,
    net(pl, 1),
    edit=lambda x, y, r: (x, y + r.normal(0, 0.35, len(y))),
    opt=adam(0.02),
)
healthy(
    "circuits_side_by_side", IRIS, lambda ok: Seq(Branches(pl(2), qk(2)), Linear(4, 3)), epochs=40
)
healthy(
    "circuits_in_a_row",
    "moons",
    lambda ok: Seq(pl(2, repeat=3), Linear(2, 3), qk(3), Linear(3, 2)),
    epochs=40,
)
healthy("small_convolution", PIXELS, lambda ok: cnn(qk(), 4), opt=adam(0.01))
healthy("amplitude_images", "digits4", net(pl, 4, 6, embed=amplitudes, depth=4), scale=None)
healthy("ten_qubits", {"data": "digits4", "pca": 10}, net(qk, 4, 10, reps=1), epochs=6)
healthy(
    "sampler_parity",
    "sign",
    bare(qk, bins=(lambda b: b.bit_count() % 2, 2)),
    loss=lambda p, y: F.nll_loss((p + 1e-6).log(), y),
    epochs=30,
)
healthy(
    "library_feature_map",
    CANCER,
    net(qk, 2, embed=partial(z_feature_map, reps=1), gate="library"),
    scale=0.25,
    after=columns(lambda x: x + 0.8),
)
healthy("mild_noise_and_shots", CANCER, net(qk, 2, noise=depolarizing(0.02), shots=512), epochs=15)
healthy("few_shots_are_enough", "blobs", net(pl, 4, shots=128))
healthy(
    "circuit_frozen_on_purpose",
    WINE,
    lambda ok: Seq(Linear(4, 4), pl().requires_grad_(False), Linear(4, 3)),
)
healthy("angles_near_ten_pi", "plane", net(qk, 2), after=columns(lambda x: x + 10 * np.pi))
healthy("constant_column", "sign", net(qk, 2), after=columns(lambda x: x * [1, 1, 1, 0]))
healthy(
    "raw_columns_batch_norm",
    "wine",
    lambda ok: Seq(nn.BatchNorm1d(13), *dressed(pl, 13, 3)(ok)),
    scale=None,
    epochs=20,
)
healthy("sgd_with_large_rate", "blobs", net(pl, 4), opt=sgd(1.0), validate=False, epochs=30)
healthy(
    "warm_restarts",
    SERIES,
    dressed(qk, 4, 1),
    opt=scheduled(lr_scheduler.CosineAnnealingWarmRestarts, "epoch", T_0=4),
    epochs=30,
    scale=0.35,
)
CASES["ground_state"] = Energy("")
CASES["ground_state_with_shots"] = Energy("", shots=2000)
