"""Notebook-style hybrid models, each with one mistake or with a harmless oddity.

Every case is a function of `ok` (whether the mistake is mended) that returns a `Notebook`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pennylane as qml
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import n_local
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from sklearn.datasets import load_breast_cancer, load_digits, make_circles, make_friedman1
from sklearn.metrics import accuracy_score, balanced_accuracy_score, r2_score
from torch import nn
from torch.optim import LBFGS, SGD, Adam, AdamW, RMSprop, lr_scheduler
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from qmetric_lightning import accelerate

N, TRAIN, PI = 520, 360, math.pi


def same(x):
    return x


def zscore(x):
    return (x - x.mean(0)) / x.std(0).clamp_min(1e-6)


def unit(x):
    return (x - x.amin(0)) / (x.amax(0) - x.amin(0))


def cut(x, y, n=TRAIN):
    return SimpleNamespace(x=x[:n], y=y[:n], xv=x[n:], yv=y[n:])


def shuffled(x, y):
    rows = torch.randperm(len(y))[:N]
    return torch.tensor(x).float()[rows], torch.tensor(y)[rows]


def plane(d=3):
    x = 0.6 * torch.randn(N, d)
    y = (x @ torch.linspace(1, 0.5, d) > 0).long()
    return x + 0.15 * (2 * y[:, None] - 1), y


def ring(k=3, d=2, spread=0.3):
    y = torch.randint(k, (N,))
    phase = 2 * PI * (y[:, None] / k + torch.arange(d) / max(d, 4))
    return 1.1 * phase.cos() + spread * torch.randn(N, d), y


def fraud(rate=0.07, shift=0.65):
    y = (torch.rand(N) < rate).long()
    return 0.5 * torch.randn(N, 3) + shift * y[:, None] * torch.tensor([1, -1, 0.5]), y


def circles():
    x, y = shuffled(*make_circles(N, noise=0.08, factor=0.35, random_state=3))
    return 1.5 * x, y


def tumours():
    return shuffled(*load_breast_cancer(return_X_y=True))


def pictures(classes=(3, 4, 7)):
    x, y = load_digits(return_X_y=True)
    keep = np.isin(y, classes)
    return shuffled(x[keep] / 16, np.searchsorted(classes, y[keep]))


def response(d=2):
    x = 2.4 * torch.rand(N, d) - 1.2
    return x, (x.sin() @ torch.linspace(0.7, -0.4, d) + 0.04 * torch.randn(N))


def friedman():
    x, y = shuffled(*make_friedman1(N, 5, noise=0.5, random_state=2))
    return zscore(x), y.float()


def qiskit_circuit(n, depth=2, embed="ry", gates=("ry", "rz"), link="cz", reupload=False):
    x, circuit = ParameterVector("in", n), QuantumCircuit(n)
    for layer in range(depth):
        if layer == 0 or reupload:
            for q in range(n):
                for gate in embed.split():
                    getattr(circuit, gate)(*([] if gate == "h" else [x[q]]), q)
        for q in range(n - 1 if link and layer else 0):
            getattr(circuit, link)(q, q + 1)
        for q in range(n):
            for gate, angle in zip(
                gates, ParameterVector(f"t{layer}_{q}", len(gates)), strict=True
            ):
                getattr(circuit, gate)(angle, q)
    return circuit


def roles(circuit):
    return {
        "circuit": circuit,
        "input_params": [p for p in circuit.parameters if p.name.startswith("in")],
        "weight_params": [p for p in circuit.parameters if not p.name.startswith("in")],
    }


def expectations(n, paulis=None, circuit=None, spread=0.4, size=1.0, qnn=None, **shape):
    circuit = qiskit_circuit(n, **shape) if circuit is None else circuit
    terms = paulis or [("Z", [q]) for q in range(n)]
    observables = [SparsePauliOp.from_sparse_list([(*term, size)], n) for term in terms]
    options = roles(circuit) | {"input_gradients": True} | (qnn or {})
    network = EstimatorQNN(observables=observables, **options)
    return accelerate(TorchConnector(network, spread * torch.randn(network.num_weights)))


def counts(n, interpret=None, classes=None, **shape):
    options = roles(qiskit_circuit(n, **shape))
    network = SamplerQNN(interpret=interpret, output_shape=classes, input_gradients=True, **options)
    return accelerate(TorchConnector(network))


def qnode(n, embed=None, gate=qml.RY, read=qml.Z, flip=0.0, shots=None, depth=2):
    device = qml.device("default.mixed" if flip else "default.qubit", wires=n, seed=11)

    def circuit(inputs, theta):
        for q in range(n):
            if embed:
                embed(inputs, q)
            else:
                qml.RY(inputs[..., q], q)
        for layer in range(depth):
            for q in range(n):
                gate(theta[layer, q], q)
            for q in range(n - 1 if layer < depth - 1 else 0):
                qml.CZ([q, q + 1])
        for q in range(n if flip else 0):
            qml.AmplitudeDamping(flip, q)
        return [qml.expval(read(q)) for q in range(n)]

    return qml.QNode(circuit, device, interface="torch", shots=shots)


def torch_layer(n, depth=2, **options):
    shapes = {"theta": (depth, n)}
    return qml.qnn.TorchLayer(qnode(n, depth=depth, **options), shapes, nn.init.uniform_)


def mse(out, y):
    return F.mse_loss(out.reshape(y.shape), y.float())


def nll(out, y):
    return -out[torch.arange(len(y)), y].clamp_min(1e-7).log().mean()


def bce(out, y):
    return F.binary_cross_entropy(out.flatten(), y.float())


class Model(LightningModule):
    """Optional classical layers on both sides of a quantum layer."""

    def __init__(
        self,
        quantum,
        post=None,
        *,
        pre=None,
        encode=same,
        decode=same,
        finish=same,
        criterion=F.cross_entropy,
        lr=0.04,
        optimizer=None,
        guess=None,
        quiet=False,
    ):
        super().__init__()
        self.pre, self.quantum, self.post = pre, quantum, post
        self.encode, self.decode, self.finish = encode, decode, finish
        self.criterion, self.lr, self.make_optimizer = criterion, lr, optimizer
        self.guess, self.quiet = guess, quiet

    def run_circuit(self, angles):
        return self.quantum(angles)

    def forward(self, x):
        if self.pre is not None:
            x = self.pre(x)
        x = self.decode(self.run_circuit(self.encode(x)))
        return self.finish(x if self.post is None else self.post(x))

    def evaluate(self, batch, prefix):
        x, y = (batch["inputs"], batch["target"]) if isinstance(batch, dict) else batch
        out = self(x)
        values = {f"{prefix}/loss": self.criterion(out, y)}
        if self.guess:
            values[f"{prefix}/accuracy"] = (self.guess(out) == y).float().mean()
        if not self.quiet:
            self.log_dict(values, on_step=False, on_epoch=True, batch_size=len(y))
        return values[f"{prefix}/loss"]

    def training_step(self, batch, _):
        return {"loss": self.evaluate(batch, "train")}

    def validation_step(self, batch, _):
        self.evaluate(batch, "valid")

    def configure_optimizers(self):
        if self.make_optimizer:
            return self.make_optimizer(self)
        return Adam(self.parameters(), lr=self.lr)


class Bare(Model):
    """Calls a QNode with the module's own parameter."""

    def __init__(self, n, post=None, circuit=None, **options):
        super().__init__(circuit or qnode(n), post, **({"lr": 0.12} | options))
        self.theta = nn.Parameter(0.3 * torch.randn(2, n))

    def run_circuit(self, angles):
        return torch.stack(self.quantum(angles, self.theta), -1).float()


class Deep(Model):
    """Two quantum layers in a row."""

    def __init__(self, quantum, second, post, bridge=same, **options):
        super().__init__(quantum, post, **options)
        self.second, self.bridge = second, bridge

    def run_circuit(self, angles):
        return self.second(self.bridge(self.quantum(angles)))


class Ground(Model):
    """Minimises the summed expectation values."""

    def training_step(self, batch, _):
        energy = self(batch[0]).sum(1).mean()
        self.log("energy", energy)
        return energy


def top(out):
    return out.argmax(-1)


def above(level):
    return lambda out: (out.flatten() > level).long()


def plus_minus(out):
    return torch.where(out.flatten() > 0, 1, -1)


@dataclass
class Notebook:
    data: SimpleNamespace
    model: Model
    predict: Callable = top
    metric: str = "accuracy"
    batch: int = 48
    shuffle: bool = True
    as_dict: bool = False
    validate: bool = True

    def loader(self, x, y, **options):
        rows = StackDataset(inputs=x, target=y) if self.as_dict else TensorDataset(x, y)
        return DataLoader(rows, **options)


@dataclass
class Case:
    name: str
    story: str
    stages: tuple
    mendable: bool
    epochs: int
    write: Callable

    def notebook(self, fixed, seed):
        torch.manual_seed(seed)
        return self.write(fixed) if self.stages else self.write()

    def peek(self, fixed, seed):
        with torch.random.fork_rng():
            return self.notebook(fixed, seed)

    def build(self, fixed=False, seed=0):
        book = self.notebook(fixed, seed)
        data = book.data
        train = book.loader(data.x, data.y, batch_size=book.batch, shuffle=book.shuffle)
        val = book.loader(data.xv, data.yv, batch_size=160) if book.validate else None
        return book.model, train, val

    def score(self, module, fixed=False, seed=0):
        book, mode = self.peek(fixed, seed), module.training
        with torch.no_grad():
            guess = book.predict(module.eval()(book.data.xv))
        module.train(mode)
        y = book.data.yv
        if book.metric in ("energy", "distribution"):
            return float(guess)
        if book.metric == "r2":
            return (
                max(-1.0, r2_score(y, guess.reshape(y.shape))) if guess.isfinite().all() else -1.0
            )
        measure = balanced_accuracy_score if book.metric == "balanced" else accuracy_score
        return float(measure(y, guess))

    def chance(self, seed=0):
        book = self.peek(True, seed)
        sizes = book.data.yv.unique(return_counts=True)[1]
        if book.metric == "accuracy":
            return float(sizes.max() / sizes.sum())
        return 1 / len(sizes) if book.metric == "balanced" else 0.0


CASES: dict[str, Case] = {}


def case(*stages, mendable=True, epochs=12):
    def register(write):
        name = write.__name__
        CASES[name] = Case(name, write.__doc__, stages, mendable and bool(stages), epochs, write)
        return write

    return register


def classify(data, quantum=None, k=2, book=None, **options):
    n = data.x.shape[1]
    model = Model(quantum or expectations(n), nn.Linear(n, k), **({"guess": top} | options))
    return Notebook(data, model, **(book or {}))


def regress(data, quantum=None, book=None, **options):
    n = data.x.shape[1]
    model = Model(quantum or expectations(n), nn.Linear(n, 1), **({"criterion": mse} | options))
    return Notebook(data, model, same, "r2", **(book or {}))


def vision(data=None, pre=None, quantum=None, k=3, post=None, **options):
    options = {"encode": torch.tanh, "lr": 0.02, "guess": top} | options
    model = Model(
        quantum or expectations(3), post or nn.Linear(3, k), pre=pre or nn.Linear(64, 3), **options
    )
    return Notebook(data or cut(*pictures()), model, as_dict=True)


def deep(first=None, second=None, **options):
    model = Deep(first or expectations(2), second or expectations(2), nn.Linear(2, 3), **options)
    return Notebook(cut(*ring()), model)


def bare(data, k=2, **options):
    n = data.x.shape[1]
    return Notebook(data, Bare(n, nn.Linear(n, k), **options), batch=90)


def lane(data, layer, k=2, **options):
    return classify(data, layer, k, {"batch": 90}, lr=0.12, **options)


def direct(data, quantum, **options):
    data.y, data.yv = 2 * data.y - 1, 2 * data.yv - 1
    return Notebook(data, Model(quantum, **({"criterion": mse} | options)), plus_minus)


@case("data", mendable=False)
def misaligned_rows(ok):
    """Dropped a header row from the labels only, which shifted them by one."""
    x, y = plane(2)
    return bare(cut(x, y if ok else y.roll(-1)))


@case("data", mendable=False)
def class_missing_from_training(ok):
    """Kept the tutorial's filter for two classes on the training set only."""
    data = cut(*ring(4, 3, 0.25))
    if not ok:
        data.x, data.y = data.x[data.y < 2], data.y[data.y < 2]
    return classify(data, k=4)


@case("data", mendable=False)
def validation_in_pixels(ok):
    """Normalised the training images and loaded the validation ones with another transform."""
    data = cut(*pictures())
    data.xv = data.xv if ok else 255 * (1 - data.xv)
    return vision(data)


@case("data", mendable=False)
def validation_signs_swapped(ok):
    """Mapped the classes to -1 and 1 the opposite way round for validation."""
    data = cut(*plane(2))
    data.yv = data.yv if ok else 1 - data.yv
    return direct(data, expectations(2, [("Z", [0])], link="cx", depth=3))


@case("data", mendable=False)
def separate_projections(ok):
    """Drew a new random projection for the validation set."""
    data = cut(*ring(3, 12))
    first, second = torch.randn(2, 12, 4) / 5
    data.x, data.xv = data.x @ first, data.xv @ (first if ok else second)
    return classify(data, k=3)


@case("data", mendable=False)
def split_by_range(ok):
    """Split a table that was sorted by its main feature."""
    x, y = response(1)
    x = 2.6 * x
    y = x[:, 0].sin() + 0.5 * (2 * x[:, 0]).cos()
    rows = torch.arange(N) if ok else x[:, 0].argsort()
    return regress(cut(x[rows], y[rows]), expectations(1, depth=5, reupload=True), lr=0.06)


@case("data", "optimizer", mendable=False, epochs=8)
def sorted_batches(ok):
    """Served rows grouped by class, unshuffled, to a model with batch norm."""
    data = cut(*pictures())
    rows = data.y.argsort()
    data.x, data.y = data.x[rows], data.y[rows]
    book = vision(data, nn.Sequential(nn.Linear(64, 3), nn.BatchNorm1d(3)))
    book.shuffle, book.batch = ok, 20
    return book


@case("data", mendable=False)
def constant_column(ok):
    """Standardised by hand a table with a constant column, dividing by zero."""
    x, y = plane(4)
    x[:, 3] = 1
    return classify(cut(0.6 * (x - x.mean(0)) / (x.std(0) + (1e-8 if ok else 0)), y))


@case("data", mendable=False)
def validation_targets_raw(ok):
    """Standardised the training targets but not the validation ones."""
    x, y = response(3)
    data = cut(x, zscore(y))
    data.yv = data.yv if ok else 20 + 4 * data.yv
    return regress(data)


@case("data", mendable=False)
def corrupt_targets(ok):
    """Left a few readings of 999 from a broken sensor among the training targets."""
    data = cut(*response())
    if not ok:
        data.y[::40] = 999
    return regress(data, torch_layer(2), {"batch": 90}, lr=0.1)


@case("data", "head")
def tiny_targets(ok):
    """Regressed on displacements of about 1e-4 metres without scaling them."""
    x, y = response(3)
    return regress(cut(x, y if ok else 1e-4 * y))


@case("data", "encoding")
def scaled_by_global_maximum(ok):
    """Divided the whole table by its one largest entry, an uninformative income."""
    x, y = plane(3)
    x = torch.cat([x + 3, 9e4 * torch.rand(N, 1)], 1)
    return classify(cut(PI * (unit(x) if ok else x / x.max()) - (PI / 2 if ok else 0), y))


@case("loss", "data", mendable=False)
def class_weights_reversed(ok):
    """Weighted the classes by their frequency instead of its inverse."""
    weight = torch.tensor([0.07, 0.93] if ok else [0.93, 0.07])
    return classify(
        cut(*fraud(), 300), criterion=nn.CrossEntropyLoss(weight), book={"metric": "balanced"}
    )


@case("front", "data")
def saturated_sigmoid(ok):
    """Sent pixel values up to 255 through a linear layer and a sigmoid."""
    x, y = pictures()
    return vision(cut(x if ok else 255 * x, y), encode=lambda h: PI * h.sigmoid())


@case("front")
def dead_relu(ok):
    """Put a narrow ReLU layer with a bias of -1 before the circuit."""
    pre = nn.Sequential(nn.Linear(64, 3), nn.ReLU())
    nn.init.constant_(pre[0].bias, 1 if ok else -1)
    return vision(pre=pre, encode=same, lr=0.01)


@case("front")
def sigmoid_tower(ok):
    """Stacked six narrow sigmoid layers before the circuit and trained with SGD."""
    hidden = [m for _ in range(0 if ok else 6) for m in (nn.Linear(8, 8), nn.Sigmoid())]
    pre = nn.Sequential(nn.Linear(64, 8), *hidden, nn.Linear(8, 3))
    return vision(pre=pre, optimizer=lambda m: SGD(m.parameters(), 0.1, 0.9))


@case("front", "encoding")
def binarised_features(ok):
    """Thresholded the learnt features to bits for basis encoding."""
    return vision(encode=lambda h: PI * (h.sigmoid() if ok else (h > 0).float()))


@case("front")
def pooled_to_nothing(ok):
    """Pooled each image down to its brightest pixel before a linear layer."""
    side = 4 if ok else 1
    layers = [nn.Unflatten(1, (1, 8, 8)), nn.AdaptiveMaxPool2d(side), nn.Flatten()]
    return vision(pre=nn.Sequential(*layers, nn.Linear(side**2, 3)))


@case("front", "encoding")
def softmax_over_batch(ok):
    """Normalised the angles with a softmax over the batch dimension."""
    return vision(encode=lambda h: PI * h.softmax(1 if ok else 0))


@case("front", "encoding")
def second_layer_blocks_gradients(ok):
    """Copied the second QNN from a tutorial that leaves input_gradients off."""
    second = expectations(3, qnn={"input_gradients": ok})
    options = {"pre": nn.Linear(64, 3), "encode": torch.tanh, "lr": 0.02}
    return Notebook(cut(*pictures()), Deep(expectations(3), second, nn.Linear(3, 3), **options))


@case("front")
def stale_batch_norm(ok):
    """Set batch norm's momentum to 0.001, so its running statistics hardly move."""
    norm = nn.BatchNorm1d(30, momentum=0.1 if ok else 0.001)
    return vision(cut(*tumours()), nn.Sequential(norm, nn.Linear(30, 3)), k=2)


@case("encoding")
def raw_measurements(ok):
    """Used areas and perimeters in their own units as angles."""
    x, y = tumours()
    x = x[:, [3, 21, 22, 23]]
    return classify(cut(0.7 * zscore(x) if ok else x, y))


@case("encoding")
def nanometres(ok):
    """Encoded wavelengths in metres."""
    x, y = response()
    return regress(cut(x if ok else 5e-7 + 1e-7 * x, y), torch_layer(2), {"batch": 90}, lr=0.1)


@case("encoding")
def sign_lost_in_cosine(ok):
    """Encoded centred features with RX in a real circuit, which cannot see their sign."""
    layer = torch_layer(2, depth=1, embed=None if ok else lambda x, q: qml.RX(x[..., q], q))
    return lane(cut(*plane(2)), layer)


@case("encoding")
def phases_without_hadamards(ok):
    """Rebuilt the Z feature map by hand and left out its Hadamards."""
    return deep(expectations(2, embed="h p" if ok else "p", gates=("rx", "ry")))


@case("encoding", epochs=10)
def one_feature_on_every_wire(ok):
    """Indexed the inputs with 0 instead of the loop variable."""
    x, _ = plane(2)
    circuit = qnode(2, lambda inputs, q: qml.RY(inputs[..., q if ok else 0], q))
    return bare(cut(x, (x[:, 1] > 0.3 * x[:, 0]).long()), circuit=circuit)


@case("encoding")
def arccos_out_of_domain(ok):
    """Took the arcsine of standardised features."""
    x, y = response(3)
    return regress(cut(2 * unit(x) - 1 if ok else zscore(x), y), encode=torch.asin)


@case("encoding", "front")
def clipped_angles(ok):
    """Clipped ages and weights to [0, pi] instead of rescaling them."""
    x, y = plane(2)
    data = cut(45 + 12 * x, y)
    return bare(data, encode=lambda v: (v - 45) / 12 if ok else v.clamp(0, PI))


@case("encoding")
def reuploading_too_fast(ok):
    """Scaled to a full turn and then re-uploaded the data in each of eight layers."""
    x, y = response(3)
    circuit = expectations(3, depth=8, reupload=True, spread=0.2)
    return regress(cut(0.15 * x if ok else 2 * PI * unit(x), y), circuit)


@case("encoding")
def faint_bridge(ok):
    """Divided the first circuit's outputs by the number of shots, as if they were counts."""
    return deep(bridge=lambda z: z if ok else z / 1024)


@case("encoding", "circuit")
def inputs_and_weights_swapped(ok):
    """Sliced circuit.parameters in the wrong order, so the data drive the final RZ gates."""
    circuit = qiskit_circuit(3, depth=1)
    names = roles(circuit)
    last = names["weight_params"][1::2]
    swapped = {
        "input_params": last,
        "weight_params": [p for p in circuit.parameters if p not in last],
    }
    return classify(cut(*plane()), expectations(3, circuit=circuit, qnn=None if ok else swapped))


@case("circuit", epochs=10)
def diagonal_gates(ok):
    """Trained only phase shifts before a Z measurement."""
    x, y = response(1)
    model = Bare(1, circuit=qnode(1, gate=qml.RY if ok else qml.PhaseShift), criterion=mse)
    return Notebook(cut(0.7 * x, y), model, same, "r2", batch=90)


@case("circuit", "readout")
def outside_light_cone(ok):
    """Measured the first qubit of a shallow chain whose signal enters at the far end."""
    x = 0.8 * torch.randn(N, 6)
    circuit = expectations(6, [("Z", [5 if ok else 0])])
    return direct(cut(x, (x[:, 5] > 0).long()), circuit)


@case("circuit")
def product_circuit(ok):
    """Used no two-qubit gates for a target that is a product of the features."""
    x = 3 * torch.rand(N, 2) - 1.5
    circuit = expectations(2, link="cx" if ok else None, gates=("ry",), spread=1.0)
    return regress(cut(x, x.sin().prod(1)), circuit, lr=0.08)


@case("circuit")
def one_shared_weight(ok):
    """Reused a single Parameter for every trainable gate."""
    circuit = qiskit_circuit(3, 1, gates=("ry",))
    first, *others = roles(circuit)["weight_params"]
    if not ok:
        circuit = circuit.assign_parameters(dict.fromkeys(others, first))
    x = 2 * PI * torch.rand(N, 3)
    y = (x + torch.tensor([0.3, -1.6, 2.2])).cos().mean(1)
    model = Model(expectations(3, circuit=circuit), finish=lambda z: z.mean(1), criterion=mse)
    return Notebook(cut(x, y), model, same, "r2")


@case("circuit", epochs=10)
def scrambling_depth(ok):
    """Chose twenty entangling, randomly started layers on eight qubits."""
    circuit = qiskit_circuit(8, 1, gates=("ry",))
    circuit.compose(n_local(8, ["ry", "rz"], "cx", "circular", 0 if ok else 20), inplace=True)
    layer = expectations(8, circuit=circuit, spread=0.2 if ok else PI)
    x = 2 * PI * torch.rand(N, 8)
    return regress(cut(x, x[:, 0].sin() - 0.5 * x[:, 1].cos(), 240), layer, lr=0.1)


@case("optimizer", "circuit")
def circuit_left_frozen(ok):
    """Froze the circuit for a warm-up and never released it."""
    layer = torch_layer(1, depth=1).requires_grad_(ok)
    x = 2 * PI * torch.rand(N, 1)
    return regress(cut(x, (x[:, 0] + 2).cos()), layer, {"batch": 90}, lr=0.12)


@case("readout")
def unused_qubit_read(ok):
    """Measured an ancilla that no gate ties to the data."""
    circuit = QuantumCircuit(3).compose(qiskit_circuit(2, 3, link="cx"), [0, 1])
    return direct(cut(*plane(2)), expectations(3, [("Z", [0 if ok else 2])], circuit))


@case("readout", epochs=10)
def commuting_basis(ok):
    """Measured along the axis about which all the gates rotate."""
    return bare(cut(*ring()), 3, circuit=qnode(2, read=qml.Z if ok else qml.Y))


@case("readout")
def classes_folded_together(ok):
    """Interpreted bit strings by whether they are non-zero, for four classes."""
    layer = counts(2, same if ok else lambda bits: int(bits > 0), 4, depth=3)
    return Notebook(cut(*ring(4, 2, 0.2)), Model(layer, criterion=nll, lr=0.06))


@case("readout", "head")
def observable_too_small(ok):
    """Normalised the observable by the dimension of the Hilbert space."""
    x, y = response(6)
    return regress(
        cut(x, y),
        expectations(6, size=1 if ok else 2**-6),
        optimizer=lambda m: SGD(m.parameters(), 0.1, 0.8),
    )


@case("head")
def tanh_caps_targets(ok):
    """Ended a regression on targets of up to 25 with tanh."""
    model = Model(
        expectations(3),
        nn.Linear(3, 1),
        finish=(lambda v: 10 + 8 * v) if ok else torch.tanh,
        criterion=mse,
    )
    x, y = response(3)
    return Notebook(cut(x, 12 + 10 * y), model, same, "r2")


@case("head")
def relu_on_signed_output(ok):
    """Put a ReLU after the last layer although the targets are mostly negative."""
    x, y = response()
    return regress(
        cut(x, y - 0.5), torch_layer(2), {"batch": 90}, lr=0.1, finish=same if ok else F.relu
    )


@case("head")
def probabilities_summed(ok):
    """Summed the sampler's probabilities to get one feature, which is always one."""
    model = Model(
        counts(3),
        nn.Linear(8 if ok else 1, 2),
        decode=same if ok else lambda p: p.sum(1, keepdim=True),
    )
    return Notebook(cut(*plane()), model)


@case("head", "loss")
def sigmoid_twice(ok):
    """Applied a sigmoid before BCEWithLogitsLoss on imbalanced data."""
    model = Model(
        expectations(3),
        nn.Linear(3, 1),
        finish=torch.sigmoid,
        criterion=bce
        if ok
        else lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], y.float()),
    )
    model.make_optimizer = lambda m: SGD(m.parameters(), 0.6)
    return Notebook(cut(*fraud(0.12, 1.4)), model, above(0.5), "balanced")


@case("head")
def rounded_output(ok):
    """Rounded the probability to a label inside forward."""
    model = Bare(
        2,
        nn.Linear(2, 1),
        finish=lambda v: v.sigmoid() if ok else v.sigmoid().round(),
        criterion=mse,
    )
    return Notebook(cut(*plane(2)), model, above(0.5), batch=90)


@case("head")
def head_made_in_forward(ok):
    """Created the last linear layer inside forward, anew at every call."""
    post = nn.Linear(2, 3) if ok else lambda z: nn.Linear(2, 3)(z)
    return Notebook(cut(*ring()), Deep(expectations(2), expectations(2), post))


@case("loss", "head", mendable=False)
def nll_on_logits(ok):
    """Used NLLLoss on raw outputs, with no log-softmax."""
    return vision(criterion=F.cross_entropy if ok else F.nll_loss)


@case("loss", mendable=False)
def column_of_targets(ok):
    """Compared flat predictions with a column of targets in MSELoss."""
    x, y = response()
    model = Bare(2, nn.Linear(2, 1), finish=torch.flatten, criterion=mse if ok else nn.MSELoss())
    return Notebook(cut(x, y[:, None]), model, same, "r2", batch=90)


@case("loss", mendable=False)
def half_a_cross_entropy(ok):
    """Wrote only the positive class's term of the binary cross-entropy."""
    model = Model(
        counts(2, lambda bits: bits & 1, 2, depth=3, link="cx"),
        finish=lambda p: p[:, 1].clamp(1e-6, 1 - 1e-6),
        criterion=bce if ok else lambda p, y: -(y * p.log()).mean(),
    )
    return Notebook(cut(*plane(2)), model, above(0.5))


@case("loss", "data", mendable=False)
def signed_labels_in_bce(ok):
    """Passed labels of -1 and 1 to BCEWithLogitsLoss."""

    def criterion(out, y):
        return F.binary_cross_entropy_with_logits(out[:, 0], (y + 1) / 2 if ok else y.float())

    return direct(cut(*fraud(0.4, 0.8)), expectations(3), post=nn.Linear(3, 1), criterion=criterion)


@case("optimizer")
def sgd_default_rate(ok):
    """Left SGD at its default rate of 0.001."""
    return deep(optimizer=lambda m: SGD(m.parameters(), 0.4 if ok else 0.001))


@case("optimizer")
def diverging_momentum(ok):
    """Used SGD at a rate of 2 with momentum on a regression."""
    return regress(
        cut(*response(3)), optimizer=lambda m: SGD(m.parameters(), 0.1 if ok else 2, 0.9)
    )


@case("optimizer")
def heavy_weight_decay(ok):
    """Passed 0.9, meant as momentum, as Adam's weight decay."""
    return deep(optimizer=lambda m: Adam(m.parameters(), 0.04, weight_decay=0 if ok else 0.9))


@case("optimizer")
def layers_in_a_list(ok):
    """Kept the second circuit and the head in a plain list, hidden from the optimizer."""
    layers = [expectations(2), nn.Linear(2, 4)]
    post = nn.Sequential(*layers) if ok else lambda z: layers[1](layers[0](z))
    return Notebook(cut(*ring(4, 2, 0.25)), Model(expectations(2), post, guess=top))


@case("optimizer")
def warm_up_never_ends(ok):
    """Counted a warm-up of 2000 in steps, while the schedule advances once an epoch."""

    def optimizer(model):
        adam = AdamW(model.parameters(), 0.04)
        return [adam], [lr_scheduler.LambdaLR(adam, lambda t: min(1, t / (2 if ok else 2000)))]

    return classify(cut(*circles()), optimizer=optimizer)


@case("device", epochs=8)
def two_shots(ok):
    """Estimated each expectation value from two shots."""
    x, y = response(1)
    layer = torch_layer(1, depth=1, shots=400 if ok else 2)
    return regress(cut(0.6 * x, y, 240), layer, {"batch": 80}, lr=0.15)


@case("device", epochs=10)
def relaxed_qubits(ok):
    """Set the damping probability to the device's fidelity of 0.99."""
    return lane(cut(*plane(2)), torch_layer(2, depth=1, flip=0.01 if ok else 0.99))


@case()
def coin_flip_annotators():
    """Labels from careless annotators cap the accuracy near 75%."""
    x, y = ring(2, 3)
    return classify(cut(x, y ^ (torch.rand(N) < 0.25)))


@case()
def weighted_fraud():
    """Weights a rare class by its inverse frequency."""
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 9.0]))
    return classify(cut(*fraud(0.1, 0.9)), criterion=criterion, book={"metric": "balanced"})


@case()
def kelvin():
    """Predicts temperatures near 290 K through a fixed offset."""
    x, y = response(4)
    return regress(cut(x, 290 + 6 * y), finish=lambda v: 290 + 6 * v)


@case()
def millivolts():
    """Predicts tiny voltages, with the loss taken in millivolts."""
    x, y = response()
    return regress(
        cut(x, y / 1e3), finish=lambda v: v / 1e3, criterion=lambda out, t: mse(1e3 * out, 1e3 * t)
    )


@case()
def unwrapped_phase():
    """Classifies a phase that has wound through many turns."""
    x, y = ring()
    return classify(cut(x + 2 * PI * torch.randint(8, (N, 2)), y), k=3)


@case()
def reservoir():
    """Trains only a linear layer on a fixed circuit's probabilities."""
    model = Model(counts(3).requires_grad_(False), nn.Linear(8, 3), lr=0.15)
    return Notebook(cut(*ring(3, 3)), model)


@case()
def frozen_features():
    """Keeps a wide random feature layer frozen."""
    backbone = nn.Linear(64, 48).requires_grad_(False)
    return vision(pre=nn.Sequential(backbone, nn.ReLU(), nn.Linear(48, 3)))


@case(epochs=15)
def heisenberg_pair():
    """Finds the ground state of two coupled spins, with no targets or validation."""
    layer = expectations(2, [(p, [0, 1]) for p in ("XX", "YY", "ZZ")], link="cx", spread=1.0)
    data = cut(torch.zeros(10, 2), torch.zeros(10), 8)
    return Notebook(
        data, Ground(layer, lr=0.1), lambda out: out.sum(1).mean() / -3, "energy", 1, validate=False
    )


@case()
def bars_and_stripes():
    """Trains a Born machine on two-by-two bars and stripes."""
    patterns = torch.tensor([0, 3, 5, 10, 12, 15])
    data = cut(torch.zeros(N, 4), patterns[torch.randint(6, (N,))])

    def progress(out):
        return (math.log(16) - nll(out, data.yv)) / math.log(16 / 6)

    model = Model(counts(4, depth=6, gates=("ry",), link="cx"), criterion=nll, lr=0.08)
    return Notebook(data, model, progress, "distribution")


@case()
def circuit_sandwich():
    """Puts a linear layer between two circuits."""
    return deep(bridge=nn.Linear(2, 2), guess=top)


@case(epochs=22)
def three_circuits():
    """Chains three circuits for a regression."""
    return regress(
        cut(*response()),
        nn.Sequential(*[expectations(2) for _ in range(3)]),
        encode=lambda v: v / 2,
    )


@case()
def sgd_on_tumours():
    """Trains a dressed circuit with plain SGD."""
    x, y = tumours()
    return vision(
        cut(zscore(x), y), nn.Linear(30, 3), k=2, optimizer=lambda m: SGD(m.parameters(), 0.2)
    )


@case(epochs=8)
def quasi_newton():
    """Separates two circles with LBFGS."""
    return classify(
        cut(*circles()),
        book={"batch": TRAIN},
        optimizer=lambda m: LBFGS(m.parameters(), max_iter=5, line_search_fn="strong_wolfe"),
    )


@case()
def ten_validation_rows():
    """Holds out only ten rows."""
    x, y = ring(3, 3)
    return classify(cut(x[:370], y[:370]), k=3)


@case()
def silent_run():
    """Logs nothing and has no validation loader."""
    return regress(cut(*response(3)), book={"validate": False}, quiet=True)


@case()
def convolutional_front():
    """Reads images with a strided convolution."""
    x, y = pictures((0, 2, 6))
    pre = nn.Sequential(nn.Conv2d(1, 6, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(54, 3))
    return vision(cut(x.view(-1, 1, 8, 8), y), pre, lr=0.01)


@case(epochs=20)
def friedman_surface():
    """Fits Friedman's surface with an MLP before the circuit."""
    pre = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 5))
    return regress(cut(*friedman()), pre=pre, finish=lambda v: 14 + 5 * v, lr=0.02)


@case()
def two_targets():
    """Predicts two quantities at once from dictionary batches."""
    x, y = response()
    model = Model(expectations(2), nn.Linear(2, 2), criterion=F.l1_loss)
    return Notebook(cut(x, torch.stack([y, x[:, 1]], 1)), model, same, "r2", as_dict=True)


@case()
def expectations_as_logits():
    """Uses expectation values as logits, so the loss stays high."""
    return Notebook(cut(*ring(3, 3)), Model(expectations(3, depth=3), guess=top))


@case(epochs=8)
def ten_qubits():
    """Reads ten shallowly coupled qubits."""
    return classify(cut(*ring(3, 10, 0.6)), expectations(10, gates=("ry",)), 3)


@case()
def cosine_restarts():
    """Restarts the learning rate every four epochs."""

    def optimizer(model):
        rms = RMSprop(model.parameters(), 0.03)
        return [rms], [lr_scheduler.CosineAnnealingWarmRestarts(rms, 4)]

    return classify(cut(*circles()), optimizer=optimizer)


@case(epochs=10)
def smoothed_labels():
    """Trains a bare QNode with strong label smoothing."""
    return bare(cut(*ring()), 3, criterion=nn.CrossEntropyLoss(label_smoothing=0.3))


@case(epochs=10)
def hinge_by_hand():
    """Trains a bare QNode on labels of -1 and 1 with a hinge loss."""
    x, y = plane(2)
    model = Bare(2, nn.Linear(2, 1), criterion=lambda out, t: F.relu(1 - t * out[:, 0]).mean())
    return Notebook(cut(x, 2 * y - 1), model, plus_minus, batch=90)


@case(epochs=10)
def gentle_damping():
    """Trains under 5% amplitude damping."""
    return lane(cut(*ring()), torch_layer(2, depth=1, flip=0.05), 3)


@case(epochs=8)
def enough_shots():
    """Trains from a thousand shots."""
    return lane(cut(*plane(1), 270), torch_layer(1, depth=1, shots=1000))


@case(epochs=10)
def two_torch_layers():
    """Chains two small TorchLayers."""
    return lane(cut(*plane(2)), nn.Sequential(torch_layer(2, 1), torch_layer(2, 1)))


@case(epochs=10)
def dressed_torch_layer():
    """Compresses thirty measurements for a two-wire TorchLayer."""
    x, y = tumours()
    model = Model(
        torch_layer(2),
        nn.Linear(2, 1),
        pre=nn.Linear(30, 2),
        encode=torch.tanh,
        finish=torch.sigmoid,
        criterion=bce,
    )
    return Notebook(cut(zscore(x), y), model, above(0.5), batch=90)
