"""The hybrid model. By default it is the paper's."""

from pathlib import Path
from typing import Any, Literal, get_args

from qiskit import QuantumCircuit
from qiskit_machine_learning.connectors import TorchConnector
from torch import Tensor, nn

from qmetric_lightning.analysis.circuit_files import parse_circuits, read_limited
from qmetric_lightning.functional.arguments import require_choice, require_count
from qmetric_lightning.layers.acceleration import accelerate

from .circuits import ANSATZES, Encoding, ReadoutChoice, build_network, count_qubits
from .classifier import Classifier

_PAPERS_CIRCUIT = {"encoding": "zz", "ansatz": "real_amplitudes", "readout": "auto"}


class HybridClassifier(Classifier):
    """An encoding of the inputs and a trainable ansatz, read out by a linear layer.

    Args:
        n_features: The width of the input. Each takes a qubit, except under amplitude encoding.
        n_classes: The number of classes, or None (null) for a regression.
        feature_map_reps: The repetitions of the encoding.
        ansatz_reps: The repetitions of a named ansatz; under re-uploading, the number of uploads.
        engine: "accelerated" trains on our simulator, and "qiskit" on the stock connector.
        learning_rate: Adam's learning rate.
        encoding: "angle" turns each qubit by RY, and "reuploading" does so before each repetition
            of the ansatz. "z" and "zz" are Qiskit's feature maps. "amplitude" makes the inputs,
            padded with ones and normalised, the state.
        ansatz: "real_amplitudes", "efficient_su2", or a QPY or OpenQASM 3 file of one circuit.
        readout: "parity" is Z on all qubits at once, "z" is Z on each, "pairs" adds Z on each pair,
            and "probabilities" gives every outcome's. "auto" is "parity" for two classes, as in
            the paper, and otherwise "pairs".
    """

    default_accelerator = "cpu"  # the compiled simulator and Qiskit's primitives run there

    def __init__(
        self,
        n_features: int = 3,
        n_classes: int | None = 2,
        feature_map_reps: int = 1,
        ansatz_reps: int = 3,
        engine: Literal["accelerated", "qiskit"] = "accelerated",
        learning_rate: float = 0.01,
        encoding: Encoding = "zz",
        ansatz: str = "real_amplitudes",
        readout: ReadoutChoice = "auto",
        _ansatz_file: str | None = None,  # its content in hex, from a checkpoint
    ) -> None:
        super().__init__(n_features, n_classes, learning_rate)
        require_count(feature_map_reps, "feature_map_reps", 1)
        require_count(ansatz_reps, "ansatz_reps", int(encoding == "reuploading"))
        require_choice(engine, "engine", ("accelerated", "qiskit"))
        require_choice(encoding, "encoding", get_args(Encoding))
        require_choice(readout, "readout", get_args(ReadoutChoice))
        if encoding == "amplitude" and feature_map_reps > 1:
            raise ValueError("Amplitude encoding cannot be repeated. Leave feature_map_reps at 1.")
        # Runs are grouped by these, so a default run has the same ones in every release.
        chosen = {"encoding": encoding, "ansatz": ansatz, "readout": readout}
        usual = [name for name, value in chosen.items() if value == _PAPERS_CIRCUIT[name]]
        self.save_hyperparameters(ignore=[*usual, "_ansatz_file"])
        qubits = count_qubits(encoding, n_features)
        self._padding = 2**qubits - n_features if encoding == "amplitude" else 0
        self._ansatz_file = _ansatz_file
        block = ansatz if ansatz in ANSATZES else self._read_ansatz(ansatz, qubits)
        if readout == "auto":
            readout = "parity" if self.is_binary else "pairs"
        network = build_network(qubits, encoding, feature_map_reps, block, ansatz_reps, readout)
        connector = TorchConnector(network)
        self.quantum = accelerate(connector) if engine == "accelerated" else connector
        self.head = nn.Linear(network.output_shape[0], self.n_logits)

    def logits(self, inputs: Tensor) -> Tensor:
        if self._padding:
            # Unlike zeros, ones keep the inputs' length in the normalised state.
            inputs = nn.functional.pad(inputs, (0, self._padding), value=1.0)
        # The stock connector returns float32 whatever the model's precision.
        return self.head(self.quantum(inputs).to(self.head.weight.dtype))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._ansatz_file is not None:
            checkpoint["hyper_parameters"] = {**self.hparams, "_ansatz_file": self._ansatz_file}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("hyper_parameters", {}).get("_ansatz_file") != self._ansatz_file:
            raise ValueError(
                "The ansatz is not the one that the checkpoint was trained with. Restore its file, "
                "or start a new run."
            )

    def _read_ansatz(self, name: str, qubits: int) -> QuantumCircuit:
        path = Path(name).expanduser()
        if self._ansatz_file is None:
            if not path.is_file():
                raise ValueError(f"ansatz must be {', '.join(ANSATZES)} or a file, not {name!r}.")
            self._ansatz_file = read_limited(path).hex()
        circuit, *others = parse_circuits(bytes.fromhex(self._ansatz_file), path).values()
        if others or not circuit.num_parameters:
            raise ValueError(f"The ansatz {name} must hold one circuit, with free parameters.")
        if circuit.num_qubits != qubits:
            raise ValueError(
                f"The ansatz {name} has {circuit.num_qubits} qubits, but the encoding has "
                f"{qubits}. Change it, or the data's n_components."
            )
        circuit = circuit.remove_final_measurements(inplace=False)
        if circuit.num_clbits:
            raise ValueError(f"The ansatz {name} has classical bits. Leave its measurements out.")
        return circuit
