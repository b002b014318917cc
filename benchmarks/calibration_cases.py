"""The calibration's cases: a healthy design drawn from a seed, and at most one planted fault."""

import random
from dataclasses import dataclass, replace

FAULTS = (
    "encoding_wraps",
    "gradient_blocked",
    "barren_plateau",
    "dead_parameters",
    "collapsed_features",
    "shot_noise",
    "not_trained",
    "output_mismatch",
    "not_finite",
    "overfitting",
    "no_entanglement",
    "noise_sensitive",
)
HEALTHY = (
    "plain",
    "regression",
    "front_layer",
    "energy",
    "probabilities",
    "wide_and_local",
    "converged",
    "sampled",
    "reuploading",
    "frozen",
    "plain_sgd",
    "global_observable",
)
CLASSIFICATION = ("moons", "iris", "wine", "breast_cancer", "digits")


@dataclass(frozen=True)
class Case:
    """One model, its data and its training."""

    kind: str
    seed: int
    framework: str  # "qiskit" (accelerated), "stock" (Qiskit's own connector) or "pennylane"
    data: str
    qubits: int
    depth: int
    encoding: str
    rotations: tuple[str, ...]
    entangler: str | None
    loss_scale: float
    readout: str = "each"
    input_scale: float = 1.0
    front: str | None = None
    input_gradients: bool = True
    shots: int | None = None
    optimizer: str = "adam"
    optimized: str = "all"
    hidden: int = 0
    samples: int = 96
    label_noise: float = 0.0
    missing_value: bool = False
    epochs: int = 12

    @property
    def is_faulty(self) -> bool:
        return self.kind in FAULTS


def draw_case(kind: str, seed: int) -> Case:
    """The case of this kind and seed. The frameworks take turns."""
    draw = random.Random(f"{kind} {seed}")
    case = Case(
        kind=kind,
        seed=seed,
        framework=("qiskit", "pennylane")[(seed + (FAULTS + HEALTHY).index(kind)) % 2],
        data=draw.choice(CLASSIFICATION),
        qubits=draw.randint(2, 6),
        depth=draw.randint(1, 3),
        encoding=draw.choice(["ry", "rx", "zz"]),
        rotations=draw.choice([("ry",), ("ry", "rz"), ("rx", "ry")]),
        entangler=draw.choice(["cx", "cz"]),
        loss_scale=draw.choice([1e-4, 1e-2, 1.0, 1e2, 1e4]),
    )
    changes = _fault(kind, case, draw) if case.is_faulty else _variety(kind, case, draw)
    return replace(case, **changes)


def _variety(kind: str, case: Case, draw: random.Random) -> dict[str, object]:
    return {
        "plain": {},
        "regression": {"data": "wave", "encoding": "ry"},
        "front_layer": {"front": "sigmoid"},
        "energy": {"data": "none", "readout": "ising", "qubits": draw.randint(2, 8), "epochs": 25},
        "probabilities": {"readout": "probabilities", "qubits": draw.randint(2, 4)},
        "wide_and_local": {
            "qubits": draw.randint(8, 10),
            "depth": 1,
            "encoding": "ry",
            "epochs": 8,
        },
        "converged": {"data": "iris", "qubits": draw.randint(2, 3), "epochs": 60},
        "sampled": _sampled(case, draw.choice([1024, 4096])) | {"epochs": 8},
        "reuploading": {"encoding": "reuploading", "qubits": draw.randint(1, 4)},
        "frozen": {"optimized": "frozen"},
        "plain_sgd": {"optimizer": "sgd"},
        "global_observable": {"readout": "parity", "qubits": draw.randint(2, 4), "depth": 3},
    }[kind]


def _fault(kind: str, case: Case, draw: random.Random) -> dict[str, object]:
    wide_and_deep = {"qubits": draw.randint(10, 11), "depth": 10, "rotations": ("ry", "rz")}
    plateau = wide_and_deep | {"entangler": "cx", "optimizer": "sgd", "samples": 32, "epochs": 8}
    return {
        "encoding_wraps": {"input_scale": draw.choice([20, 50, 255])},
        "gradient_blocked": {"framework": "qiskit", "front": "sigmoid", "input_gradients": False},
        "barren_plateau": plateau
        | {
            "readout": draw.choice(["parity", "projector", "one_probability"]),
            "data": draw.choice([case.data, "none"]),
        },
        "dead_parameters": draw.choice(
            [
                {"rotations": ("rz",)},
                {"rotations": ("ry", "rz"), "readout": "first", "qubits": 6, "depth": 1},
            ]
        ),
        "collapsed_features": draw.choice(
            [{"encoding": "rz"}, {"input_scale": 1e-3}, {"front": "dead_relu"}]
        ),
        "shot_noise": _sampled(case, draw.choice([1, 2]))
        | {"qubits": draw.randint(3, 4), "epochs": 2},
        "not_trained": {"optimized": "head"},
        "output_mismatch": _sampled(case, None)
        | {
            "framework": "stock",
            "readout": "own_register",
            "qubits": draw.randint(2, 3),
            "epochs": 2,
        },
        "not_finite": {"missing_value": True, "epochs": 3},
        "overfitting": {"samples": 16, "label_noise": 0.3, "hidden": 64, "epochs": 60}
        | {"encoding": "reuploading", "qubits": draw.randint(3, 5), "depth": 2},
        "no_entanglement": {"entangler": None, "encoding": "ry"},
        "noise_sensitive": {"qubits": draw.randint(5, 6), "depth": draw.randint(7, 9), "epochs": 3},
    }[kind]


def _sampled(case: Case, shots: int | None) -> dict[str, object]:
    """Small, because the parameter-shift rule runs two circuits per weight and row."""
    framework = "stock" if case.framework == "qiskit" else "pennylane"
    small = {"qubits": 2, "depth": 1, "rotations": ("ry",), "samples": 32, "input_gradients": False}
    return small | {"framework": framework, "shots": shots}
