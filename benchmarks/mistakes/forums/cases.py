"""Hybrid quantum-classical training runs: common mistakes, and awkward but healthy runs."""

from dataclasses import dataclass
from math import pi
from types import SimpleNamespace

import pennylane as qml
import torch
from lightning.pytorch import LightningModule
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import DataLoader

from qmetric_lightning import accelerate

BCE = F.binary_cross_entropy_with_logits
LOSSES = {
    "binary": BCE,
    "multi": F.cross_entropy,
    "reg": F.mse_loss,
    "energy": lambda o, _: o.mean(),
}
GATES = {
    "h": qml.Hadamard,
    "rx": qml.RX,
    "ry": qml.RY,
    "rz": qml.RZ,
    "cz": qml.CZ,
    "cx": qml.CNOT,
    "crx": qml.CRX,
}
TARGETS = {
    "line": lambda x: x[:, 0] + 0.7 * x[:, 1] > 0,
    "last": lambda x: x[:, -1] > 0,
    "xor": lambda x: x[:, 0] * x[:, 1] > 0,
    "rare": lambda x: x[:, 0] + 0.7 * x[:, 1] > 0.85,
    "ring": lambda x: x.square().sum(1) < 0.62,
    "sectors": lambda x: torch.stack([x[:, 0], x[:, 1], -0.5 * (x[:, 0] + x[:, 1])]).argmax(0),
    "smooth": lambda x: 0.7 * x[:, 0].sin() + 0.4 * x[:, 1].sin(),
    "wave": lambda x: (9 * x[:, 0]).sin(),
    "double": lambda x: (2 * pi * x[:, 0]).cos(),
}


def same(x):
    return x


def pair(x, y):
    return x, y


def adam(lr=0.06, **kwargs):
    return lambda m: optim.Adam(m.parameters(), lr=lr, **kwargs)


def sgd(lr, **kwargs):
    return lambda m: optim.SGD(m.parameters(), lr=lr, **kwargs)


def scheduled(make, interval="step"):
    def configure(m):
        opt = adam()(m)
        return [opt], [{"scheduler": make(opt), "interval": interval}]

    return configure


def filled(layer, weight, bias=0.0):
    nn.init.constant_(layer.weight, weight)
    nn.init.constant_(layer.bias, bias)
    return layer


def near_identity(n=2, gain=1.0, bias=0.0):
    layer = filled(nn.Linear(n, n), 0.0, bias)
    layer.weight.data += gain * torch.eye(n)
    return layer


def before(*layers):
    return lambda: nn.Sequential(near_identity(), *(make() for make in layers))


def after(*layers, out=1):
    return lambda: nn.Sequential(nn.Linear(2, out), *(make() for make in layers))


def shots(count):
    """The sampling error of Pauli expectation values estimated from `count` shots."""

    def sample(z):
        p = ((1 + z.detach()) / 2).clamp(0, 1)
        return z + (2 * torch.binomial(torch.full_like(p, count), p) / count - 1 - z).detach()

    return sample


def parity(bits):
    return bits.bit_count() % 2


DEFAULTS = {
    "task": "binary",
    "target": "line",
    "features": 2,
    "rows": 256,
    "val_rows": 200,
    "batch": 32,
    "shuffle": True,
    "label_noise": 0.0,
    "prepare": pair,
    "train_only": pair,
    "val_only": pair,
    "validate": True,
    "as_dict": False,
    "backend": "estimator",
    "qubits": 2,
    "layers": 1,
    "program": "x:ry w:ry cz w:ry",
    "observables": None,
    "interpret": None,
    "input_gradients": True,
    "init": lambda n: 0.6 + 0.3 * torch.randn(n),
    "front": nn.Identity,
    "encode": same,
    "measure": same,
    "head": None,
    "output": same,
    "frozen": (),
    "loss": None,
    "optimizer": adam(),
    "manual": None,
    "log_accuracy": True,
    "cut": 0.0,
    "balanced": False,
    "clip": None,
}


def gates(s):
    """Expand a program: `x:ry` encodes, `w:ry` trains, `h` is fixed, `cz` entangles a chain."""
    ops, count = [], 0
    for word in s.program.split():
        source, _, gate = word.rpartition(":")
        width = 2 if gate.startswith("c") else 1
        for q in range(s.qubits - width + 1):
            ops.append((gate, list(range(q, q + width)), source, count if source == "w" else q))
            count += source == "w"
    return ops, count


def quantum_layer(s):
    ops, count = gates(s)
    labels = s.observables or ["I" * q + "Z" + "I" * (s.qubits - q - 1) for q in range(s.qubits)]
    if s.backend == "pennylane":

        @qml.qnode(qml.device("default.qubit", wires=s.qubits), interface="torch")
        def circuit(inputs, weight):
            for gate, wires, source, i in ops:
                angle = [inputs[..., i] if source == "x" else weight[i]] if source else []
                GATES[gate](*angle, wires=wires)
            return [qml.expval(qml.pauli.string_to_pauli_word(p)) for p in labels]

        return qml.qnn.TorchLayer(circuit, {"weight": (count,)}, {"weight": s.init(count)})
    x, w = ParameterVector("x", s.qubits), ParameterVector("w", count)
    qc = QuantumCircuit(s.qubits)
    for gate, wires, source, i in ops:
        getattr(qc, gate)(*([(x if source == "x" else w)[i]] if source else []), *wires)
    args = {
        "circuit": qc,
        "input_params": list(x),
        "weight_params": list(w),
        "input_gradients": s.input_gradients,
    }
    if s.backend == "sampler":
        qnn = SamplerQNN(**args, interpret=s.interpret, output_shape=2 if s.interpret else None)
    else:
        qnn = EstimatorQNN(**args, observables=[SparsePauliOp(p[::-1]) for p in labels])
    return accelerate(TorchConnector(qnn, initial_weights=s.init(count)))


class Hybrid(LightningModule):
    def __init__(self, s):
        super().__init__()
        self.s = s
        self.automatic_optimization = s.manual is None
        self.front = s.front()
        self.quantum = nn.Sequential(*(quantum_layer(s) for _ in range(s.layers)))
        width = 2**s.qubits if s.backend == "sampler" else len(s.observables or range(s.qubits))
        self.head = s.head() if s.head else nn.Linear(width, 3 if s.task == "multi" else 1)
        self.criterion = s.loss or LOSSES[s.task]
        for name in s.frozen:
            getattr(self, name).requires_grad_(False)

    def forward(self, x):
        z = self.quantum(self.s.encode(self.front(x))).float()
        return self.s.output(self.head(self.s.measure(z))).squeeze(-1)

    def classes(self, out):
        return out.argmax(1) if out.ndim == 2 else (out > self.s.cut).long()

    def step(self, batch, stage):
        if self.s.task == "energy":
            x, y = batch, None
        else:
            x, y = (batch["features"], batch["label"]) if self.s.as_dict else batch
        out = self(x)
        loss = self.criterion(out, y)
        self.log(f"{stage}_loss", loss, batch_size=len(x))
        if self.s.log_accuracy and self.s.task in ("binary", "multi"):
            self.log(f"{stage}_acc", (self.classes(out) == y).float().mean(), batch_size=len(x))
        return loss

    def training_step(self, batch, batch_idx):
        loss = self.step(batch, "train")
        if self.s.manual:
            for action in self.s.manual:
                if action == "backward":
                    self.manual_backward(loss)
                else:
                    getattr(self.optimizers(), action)()
        return loss

    def validation_step(self, batch, batch_idx):
        self.step(batch, "val")

    def on_before_optimizer_step(self, optimizer):
        if self.s.clip:
            nn.utils.clip_grad_norm_(self.parameters(), self.s.clip)

    def configure_optimizers(self):
        return self.s.optimizer(self)


@dataclass(frozen=True)
class Case:
    name: str
    story: str
    stages: tuple
    mendable: bool
    epochs: int
    working: dict
    mistake: dict

    def setup(self, fixed):
        return SimpleNamespace(**(DEFAULTS | self.working | ({} if fixed else self.mistake)))

    def data(self, fixed=False, seed=0):
        s = self.setup(fixed)
        torch.manual_seed(seed)
        x = 2 * torch.rand(s.rows + s.val_rows, s.features) - 1
        y = TARGETS[s.target](x)
        if s.label_noise:
            y = y ^ (torch.rand(len(y)) < s.label_noise)
        x, y = s.prepare(x, y if s.task == "multi" else y.float())
        return s.train_only(x[: s.rows], y[: s.rows]), s.val_only(x[s.rows :], y[s.rows :])

    def build(self, fixed=False, seed=0):
        s = self.setup(fixed)
        train, val = (list(zip(*split, strict=True)) for split in self.data(fixed, seed))
        if s.as_dict:
            train, val = ([{"features": x, "label": y} for x, y in d] for d in (train, val))
        if s.task == "energy":
            train, val = torch.zeros(8, s.qubits), torch.zeros(1, s.qubits)
        torch.manual_seed(seed)
        loader = DataLoader(
            train, s.batch, shuffle=s.shuffle, generator=torch.Generator().manual_seed(seed)
        )
        return Hybrid(s), loader, DataLoader(val, 300) if s.validate else None

    def score(self, module, fixed=False, seed=0):
        s = self.setup(fixed)
        x, y = self.data(fixed, seed)[1]
        training = module.training
        with torch.no_grad():
            out = module.eval()(torch.zeros(1, s.qubits) if s.task == "energy" else x)
        module.train(training)
        if s.task == "energy":
            return float(-out.mean() / 5**0.5)
        if s.task == "reg":
            return max(-1.0, float(r2_score(y, out))) if out.isfinite().all() else -1.0
        if s.balanced:
            return float(balanced_accuracy_score(y, module.classes(out)))
        return float((module.classes(out) == (y if s.task == "multi" else y > 0)).float().mean())

    def chance(self, seed=0):
        s = self.setup(True)
        if s.task in ("reg", "energy"):
            return 0.0
        y = self.data(True, seed)[1][1]
        return 0.5 if s.balanced else float(y.unique(return_counts=True)[1].max() / len(y))


CASES: dict[str, Case] = {}


def bad(name, stages, story, working=None, *, mendable=True, epochs=10, **mistake):
    CASES[name] = Case(name, story, tuple(stages.split()), mendable, epochs, working or {}, mistake)


def good(name, story, working=None, *, epochs=10, **more):
    CASES[name] = Case(name, story, (), False, epochs, (working or {}) | more, {})


PL = {"backend": "pennylane", "batch": 64, "optimizer": adam(0.12)}
REG = {"task": "reg", "target": "smooth"}
MULTI = {"task": "multi", "target": "sectors", "optimizer": adam(0.1)}
SAMPLER = {"backend": "sampler"}
PARITY = SAMPLER | {
    "interpret": parity,
    "head": nn.Identity,
    "output": lambda p: p[:, 1],
    "cut": 0.5,
    "loss": F.binary_cross_entropy,
    "target": "xor",
    "program": "h x:ry w:ry",
    "encode": lambda x: 1.5 * x,
}
WIDE = {"features": 6, "target": "last", "front": lambda: nn.Linear(6, 2), "optimizer": adam(0.04)}
RARE = {
    "target": "rare",
    "balanced": True,
    "rows": 400,
    "val_rows": 300,
    "loss": lambda o, y: BCE(o, y, pos_weight=torch.tensor(7.0)),
}
WAVE = {"task": "reg", "target": "wave", "encode": lambda x: 9 * x}
ENERGY = {
    "task": "energy",
    "observables": ["ZZ", "XI", "IX"],
    "head": nn.Identity,
    "output": lambda z: z.sum(1),
    "batch": 1,
    "program": "x:ry w:ry cx w:ry",
    "optimizer": adam(0.15),
}


def sentinel(x, y):
    return x, torch.where(torch.rand(len(y)) < 0.06, -999.0, y)


def outlier_minmax(x, y):
    x = x.clone()
    x[0] = 9999.0
    return (x - x.amin(0)) / (x.amax(0) - x.amin(0)) * pi, y


def one_nan(x, y):
    x = x.clone()
    x[5, 1] = torch.nan
    return x, y


bad(
    "shuffled_apart",
    "data",
    "Features and labels were shuffled separately.",
    mendable=False,
    prepare=lambda x, y: (x, y[torch.randperm(len(y))]),
)
bad(
    "val_unscaled",
    "data",
    "The scaler was applied to the training split only.",
    PL,
    mendable=False,
    val_only=lambda x, y: (20 * x + 50, y),
)
bad(
    "val_label_codes",
    "data",
    "Each split numbered its classes in order of appearance.",
    MULTI,
    mendable=False,
    val_only=lambda x, y: (x, (y + 1) % 3),
)
bad(
    "val_columns",
    "data",
    "The validation file lists the columns in another order.",
    {"target": "last"},
    mendable=False,
    val_only=lambda x, y: (x.flip(1), y),
)
bad(
    "class_missing",
    "data",
    "A filter left one class out of the training split.",
    MULTI,
    mendable=False,
    train_only=lambda x, y: (x[y != 0], y[y != 0]),
)
bad(
    "wrong_columns",
    "data",
    "Only the first two columns were kept, and the signal is in the last.",
    {"features": 4, "target": "last", "prepare": lambda x, y: (x[:, 2:], y)},
    mendable=False,
    prepare=lambda x, y: (x[:, :2], y),
)
bad(
    "sentinel_targets",
    "data",
    "Missing training targets are coded as -999.",
    REG,
    mendable=False,
    train_only=sentinel,
)
bad(
    "outlier_minmax",
    "data encoding",
    "One outlier makes min-max scaling squeeze all other rows together.",
    prepare=outlier_minmax,
)
bad(
    "nan_feature",
    "data",
    "A missing value was never imputed.",
    PL,
    mendable=False,
    train_only=one_nan,
)
bad(
    "integer_cast",
    "data",
    "Features were cast to integers on loading.",
    SAMPLER,
    mendable=False,
    prepare=lambda x, y: (x.long().float(), y),
)
bad(
    "reshape_for_transpose",
    "data",
    "A column-major table was reshaped instead of transposed.",
    REG,
    mendable=False,
    prepare=lambda x, y: (x.T.reshape(-1, 2), y),
)
bad(
    "raw_prices",
    "data head",
    "Targets in the hundreds of thousands were never standardised.",
    REG,
    prepare=lambda x, y: (x, 5e4 * y + 3e5),
)
bad(
    "signed_labels",
    "loss data",
    "Labels of -1 and +1 are passed to binary cross-entropy.",
    prepare=lambda x, y: (x, 2 * y - 1),
)
bad(
    "dead_relu",
    "front",
    "A negative bias keeps every ReLU before the circuit off.",
    {"front": before(nn.Tanh)},
    front=lambda: nn.Sequential(near_identity(bias=-3.0), nn.ReLU()),
)
bad(
    "saturated_tanh",
    "front data",
    "Uncentred features saturate the tanh before the circuit.",
    PL
    | {
        "prepare": lambda x, y: (x + 60, y),
        "front": lambda: nn.Sequential(nn.BatchNorm1d(2, momentum=0.5), near_identity(), nn.Tanh()),
    },
    front=before(nn.Tanh),
)
bad(
    "input_gradients_off",
    "front encoding",
    "The QNN has input_gradients=False, so the layer before it never learns.",
    WIDE,
    input_gradients=False,
)
bad(
    "front_detached",
    "front",
    "The features are detached on their way to the circuit.",
    WIDE | PL,
    encode=torch.detach,
)
bad(
    "front_zero_init",
    "front",
    "Both layers of the front network start at zero.",
    {"front": before(nn.Tanh, near_identity)},
    front=lambda: nn.Sequential(filled(nn.Linear(2, 2), 0), nn.Tanh(), filled(nn.Linear(2, 2), 0)),
)
bad(
    "front_layernorm",
    "front",
    "LayerNorm over two features leaves only which one is larger.",
    REG,
    front=lambda: nn.LayerNorm(2),
)
bad(
    "front_dropout",
    "front",
    "A keep probability of 0.95 was passed as the dropout rate.",
    REG,
    front=lambda: nn.Dropout(0.95),
)
bad(
    "front_softmax",
    "front",
    "A softmax before the circuit removes what the features share.",
    MULTI,
    front=lambda: nn.Softmax(1),
)
bad(
    "front_huge_init",
    "front encoding",
    "Huge front weights wrap the angles many times.",
    {"front": near_identity},
    front=lambda: near_identity(gain=50.0),
)
bad("degrees", "encoding", "Angles are given in degrees.", MULTI, encode=lambda x: 90 * x)
bad(
    "raw_pixels",
    "encoding data",
    "Values from 0 to 255 are used as angles.",
    PL,
    prepare=lambda x, y: (127.5 * (x + 1), y),
)
bad(
    "scaled_twice",
    "encoding",
    "Inputs that were already scaled are divided by 255 again.",
    REG,
    encode=lambda x: x / 255,
)
bad(
    "rz_on_zero",
    "encoding",
    "RZ encoding without Hadamards only adds a global phase.",
    program="x:rz w:ry cz w:ry",
)
bad(
    "rx_on_plus",
    "encoding",
    "RX embedding follows Hadamards, whose state it cannot move.",
    PL,
    program="h x:rx w:ry cz w:ry",
)
bad(
    "even_encoding",
    "encoding circuit",
    "RX encoding with real gates and Z readout cannot see the sign of the inputs.",
    program="x:rx w:ry cz w:ry",
)
bad(
    "feature_overwritten",
    "encoding",
    "The first feature is fed to every qubit.",
    SAMPLER | {"target": "last"},
    encode=lambda x: x[:, [0, 0]],
)
bad(
    "low_frequency",
    "encoding",
    "The encoding is too slow for an oscillating target.",
    WAVE,
    encode=same,
)
bad(
    "no_reupload",
    "encoding circuit",
    "One upload cannot express a target of twice the frequency.",
    {
        "task": "reg",
        "target": "double",
        "encode": lambda x: pi * x,
        "program": "x:ry w:ry x:ry w:ry",
    },
    program="x:ry w:ry w:ry",
)
bad(
    "basis_threshold",
    "encoding",
    "Continuous features are thresholded into basis states.",
    {"target": "ring", "program": "x:ry w:ry", "init": torch.zeros, "encode": lambda x: 2 * x},
    encode=lambda x: pi * (x > 0),
)
bad(
    "diagonal_ansatz",
    "circuit",
    "All trainable gates are RZ and commute with the measurement.",
    PL,
    program="x:ry w:rz cz w:rz",
)
bad(
    "no_entanglement",
    "circuit readout",
    "One qubit is measured and nothing links it to the informative one.",
    {"target": "last", "observables": ["ZI"], "program": "x:ry w:ry cz w:ry cz w:ry"},
    program="x:ry w:ry w:ry w:ry",
)
bad(
    "zero_saddle",
    "circuit",
    "All angles start at zero, a stationary point of the energy.",
    ENERGY
    | {
        "observables": ["ZZ", "XX"],
        "output": lambda z: z.sum(1) * 5**0.5 / 2,
        "program": "x:ry w:ry cz w:ry cx w:ry",
    },
    init=torch.zeros,
)
bad(
    "controls_off",
    "circuit",
    "The only trainable gate is controlled by a qubit that stays in zero.",
    ENERGY | PL | {"batch": 2, "optimizer": adam(0.25)},
    program="x:ry w:crx",
)
bad(
    "frozen_circuit",
    "circuit optimizer",
    "The circuit was left frozen at its starting values.",
    REG | {"init": lambda n: 0.05 * torch.randn(n)},
    frozen=("quantum",),
)
bad("identity_observable", "readout", "The observable is the identity.", observables=["II"])
bad(
    "wrong_endianness",
    "readout",
    "The Pauli string was written in the wrong qubit order.",
    {"target": "last", "program": "x:ry w:ry", "observables": ["IZ"]},
    observables=["ZI"],
)
bad(
    "y_on_real_state",
    "readout",
    "Pauli Y is measured on a state with real amplitudes.",
    PL | REG,
    observables=["YI", "IY"],
)
bad(
    "constant_interpret",
    "readout",
    "The interpret function sends every bit string to class zero.",
    PARITY,
    interpret=lambda b: b // 4,
)
bad(
    "global_parity",
    "readout",
    "The parity of six qubits is read where one qubit holds the answer.",
    REG
    | {
        "qubits": 6,
        "features": 6,
        "target": "wave",
        "encode": lambda x: 9 * x,
        "program": "x:ry w:ry",
        "batch": 64,
        "optimizer": adam(0.15),
    },
    observables=["ZZZZZZ"],
)
bad(
    "summed_probabilities",
    "readout head",
    "The probabilities are summed, which always gives one.",
    SAMPLER
    | {
        "target": "last",
        "head": lambda: nn.Linear(1, 1),
        "measure": lambda p: p[:, 2:].sum(1, True),
    },
    measure=lambda p: p.sum(1, True),
)
bad(
    "softmax_one_logit",
    "head",
    "Softmax is taken over a single output.",
    {"head": after(nn.Sigmoid), "loss": F.binary_cross_entropy, "cut": 0.5},
    head=after(lambda: nn.Softmax(1)),
)
bad(
    "bounded_output",
    "head readout",
    "A bare expectation value must reach targets above one.",
    PL | REG | {"prepare": lambda x, y: (x, y + 1.8)},
    epochs=18,
    head=nn.Identity,
    output=lambda z: z.mean(1),
)
bad(
    "relu_output",
    "head",
    "A final ReLU faces targets that are mostly negative.",
    REG | {"prepare": lambda x, y: (x, y - 0.7)},
    head=after(nn.ReLU),
)
bad(
    "double_sigmoid",
    "head loss",
    "A sigmoid precedes a loss that expects logits.",
    head=after(nn.Sigmoid),
)
bad("rounded_output", "head", "Predictions are rounded before the loss.", REG, output=torch.round)
bad(
    "batch_mean",
    "head",
    "The measurements are averaged over the batch axis.",
    MULTI,
    measure=lambda z: z.mean(0).expand_as(z),
)
bad(
    "scrambled_outputs",
    "head readout",
    "Per-qubit results are concatenated and reshaped, which mixes the rows.",
    PL | MULTI,
    measure=lambda z: z.T.reshape(z.shape),
)
bad(
    "frozen_zero_head",
    "head",
    "The head starts at zero and is frozen.",
    {"layers": 2},
    head=lambda: filled(nn.Linear(2, 1), 0),
    frozen=("head",),
)
bad(
    "broadcast_loss",
    "loss",
    "A column of predictions is broadcast against a row of targets.",
    REG,
    loss=lambda o, y: (o[:, None] - y).square().mean(),
)
bad(
    "wrong_sign",
    "loss",
    "The log-likelihood is minimised rather than maximised.",
    PL | MULTI,
    loss=lambda o, y: o.log_softmax(1).gather(1, y[:, None]).mean(),
)
bad(
    "rewrapped_loss",
    "loss",
    "The loss is copied into a new tensor that requires gradients.",
    REG,
    loss=lambda o, y: torch.tensor(F.mse_loss(o, y).item(), requires_grad=True),
)
bad(
    "no_square",
    "loss",
    "The residuals are averaged without being squared.",
    REG,
    loss=lambda o, y: (o - y).mean(),
)
bad(
    "hinge_zero_one",
    "loss data",
    "A hinge loss is given labels of zero and one.",
    {"loss": lambda o, y: (1 - o * (2 * y - 1)).relu().mean()},
    loss=lambda o, y: (1 - o * y).relu().mean(),
)
bad(
    "inverted_weight",
    "loss",
    "The rare class was weighted down instead of up.",
    RARE,
    loss=lambda o, y: BCE(o, y, pos_weight=torch.tensor(1 / 7)),
)
bad(
    "ignored_class",
    "loss",
    "ignore_index=0 was kept from a text model.",
    MULTI,
    loss=nn.CrossEntropyLoss(ignore_index=0),
)
bad(
    "tiny_rate",
    "optimizer",
    "The learning rate comes from a fine-tuning recipe.",
    PL | REG,
    optimizer=adam(1e-5),
)
bad(
    "huge_rate",
    "optimizer",
    "Adam takes steps of several radians.",
    REG | {"layers": 2},
    optimizer=adam(5.0),
)
bad(
    "weight_decay",
    "optimizer",
    "Heavy weight decay pulls everything to zero.",
    MULTI,
    optimizer=adam(weight_decay=5.0),
)
bad(
    "circuit_not_optimised",
    "optimizer",
    "Only the head was given to the optimizer.",
    {"init": lambda n: 0.05 * torch.randn(n)},
    optimizer=lambda m: optim.Adam(m.head.parameters(), 0.06),
)
bad(
    "stale_optimizer",
    "optimizer",
    "The optimizer holds the weights of an earlier model.",
    SAMPLER | REG,
    optimizer=lambda m: adam()(Hybrid(m.s)),
)
bad(
    "schedule_per_step",
    "optimizer",
    "A decay meant for rare use is applied at every batch.",
    REG,
    optimizer=scheduled(lambda o: optim.lr_scheduler.StepLR(o, 1, 0.1)),
)
bad(
    "zero_before_step",
    "optimizer",
    "Gradients are cleared between backward and step.",
    REG | {"manual": ("zero_grad", "backward", "step")},
    manual=("backward", "zero_grad", "step"),
)
bad(
    "tight_clipping",
    "optimizer",
    "Gradients are clipped to almost nothing under SGD.",
    REG | {"optimizer": sgd(0.3), "clip": 1.0},
    clip=1e-4,
)
bad(
    "single_shot",
    "device",
    "Each expectation value comes from a single shot.",
    REG | {"measure": shots(2000)},
    measure=shots(1),
)
bad(
    "coarse_precision",
    "device",
    "The estimator's error is larger than the signal.",
    {"measure": lambda z: z + 0.02 * torch.randn_like(z)},
    measure=lambda z: z + 2 * torch.randn_like(z),
)
bad(
    "depolarised",
    "device",
    "Depolarising noise shrinks the signal below the shot noise.",
    MULTI | {"measure": lambda z: shots(1024)(0.95 * z)},
    measure=lambda z: shots(1024)(0.01 * z),
)

good(
    "noisy_labels", "A quarter of the labels are flipped.", label_noise=0.25, rows=400, val_rows=300
)
good("imbalanced", "A rare class is weighted up.", RARE)
good(
    "large_targets",
    "Large targets are met by rescaling the output.",
    REG,
    prepare=lambda x, y: (x, 1e3 * y + 5e3),
    output=lambda o: 1e3 * o + 5e3,
)
good(
    "small_targets",
    "Targets are a few thousandths.",
    REG,
    prepare=lambda x, y: (x, y / 300),
    output=lambda o: o / 300,
)
good("many_turns", "Angles span several turns because the target does.", WAVE)
good("frozen_front", "A pretrained front layer is frozen.", front=near_identity, frozen=("front",))
good(
    "reservoir",
    "The circuit is a fixed feature map.",
    SAMPLER,
    frozen=("quantum",),
    optimizer=adam(0.2),
)
good("dict_batches", "Batches are dictionaries.", MULTI, as_dict=True)
good("energy", "An Ising energy is minimised without targets.", ENERGY)
good(
    "energy_pennylane",
    "A PennyLane eigensolver runs without validation.",
    ENERGY,
    backend="pennylane",
    validate=False,
    batch=2,
    optimizer=adam(0.25),
)
good("stacked", "Two circuits follow each other.", layers=2)
good("stacked_pennylane", "Two PennyLane layers fit a smooth target.", PL | REG, layers=2)
good("plain_sgd", "Plain SGD uses a large rate.", optimizer=sgd(0.8))
good(
    "lbfgs",
    "LBFGS runs on the full batch.",
    REG,
    batch=256,
    optimizer=lambda m: optim.LBFGS(m.parameters(), max_iter=5, line_search_fn="strong_wolfe"),
)
good("tiny_validation", "Twelve rows are held out.", val_rows=12)
good("no_validation", "There is no validation loader.", PL, validate=False)
good("no_accuracy", "Only the loss is logged.", SAMPLER | MULTI, log_accuracy=False)
good("parity_readout", "A parity probability is the prediction.", PARITY)
good(
    "manual_steps",
    "The module steps its own optimizer.",
    REG,
    manual=("zero_grad", "backward", "step"),
)
good("enough_shots", "Expectation values come from 1024 shots.", measure=shots(1024))
good(
    "idle_weights",
    "A last RZ layer has no effect and does no harm.",
    PL,
    program="x:ry w:ry cz w:ry w:rz",
)
good("zero_start", "The angles start at zero and move away.", init=torch.zeros)
good(
    "signed_hinge",
    "A hinge loss gets labels of -1 and +1.",
    prepare=lambda x, y: (x, 2 * y - 1),
    loss=lambda o, y: (1 - o * y).relu().mean(),
    log_accuracy=False,
)
good(
    "warm_up",
    "The rate warms up from almost nothing.",
    REG,
    optimizer=scheduled(lambda o: optim.lr_scheduler.LinearLR(o, 1e-4, total_iters=30)),
)
good("compressed", "Six features are compressed onto two qubits.", WIDE | PL)
good(
    "raw_units",
    "Raw features are normalised inside the model.",
    prepare=lambda x, y: (200 * x + 900, y),
    front=lambda: nn.BatchNorm1d(2),
)
good(
    "summed_loss",
    "The loss is summed and therefore large.",
    PL | MULTI,
    loss=nn.CrossEntropyLoss(reduction="sum"),
)
good(
    "offset_angles",
    "The weights start many turns from zero.",
    REG,
    init=lambda n: 20 * pi + 0.6 + 0.3 * torch.randn(n),
)
