"""`qmetric inspect`: measure and rank circuits without training them."""

import argparse
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from qmetric_lightning.cli.main import CommandParser, outputs_of, save_outputs
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET

if TYPE_CHECKING:
    from qiskit import QuantumCircuit

# Functions of qiskit.circuit.library, and whether each takes a pattern of entanglement.
LIBRARY = {
    "efficient_su2": True,
    "real_amplitudes": True,
    "pauli_two_design": False,
    "z_feature_map": False,
    "zz_feature_map": True,
}
_PATTERNS = ("full", "linear", "reverse_linear", "pairwise", "circular", "sca")


def run(argv: list[str]) -> None:
    """Print the ranking, and write the forms that were asked for."""
    options = _parser().parse_intermixed_args(argv)
    _check_sources(options)

    from qmetric_lightning.analysis.rank_circuits import rank_circuits
    from qmetric_lightning.report.outputs import check_outputs
    from qmetric_lightning.report.ranking import Ranking

    check_outputs(Ranking.title, outputs := outputs_of(options))
    ranking = rank_circuits(
        _load(options),
        pairs=options.pairs,
        bins=options.bins,
        seed=options.seed,
        memory_budget=options.memory_budget,
    )
    ranking.show()
    save_outputs(ranking, outputs)


def _check_sources(options: argparse.Namespace) -> None:
    files = [Path(source) for source in options.sources if source not in LIBRARY]
    for file in files:
        if not file.exists():
            raise ValueError(
                f"{file} is neither a file nor one of the named circuits: {', '.join(LIBRARY)}."
            )
        if file.is_dir() or file.suffix == ".json":
            raise ValueError(
                f"{file} is no circuit. Give QPY or OpenQASM files; `qmetric report` shows a run."
            )
    has_names = len(files) < len(options.sources)
    if not has_names and (options.qubits or options.reps or options.entanglement):
        raise ValueError("--qubits, --reps and --entanglement apply to named circuits, not files.")


def _load(options: argparse.Namespace) -> dict[str, "QuantumCircuit"]:
    # Imported late, so that --help does not wait seconds for Qiskit and torch.
    from qmetric_lightning.analysis.circuit_files import read_circuits
    from qmetric_lightning.analysis.rank_circuits import free_angles

    circuits: dict[str, QuantumCircuit] = {}
    for source in options.sources:
        circuits |= _build(source, options) if source in LIBRARY else read_circuits(Path(source))
    for name, circuit in circuits.items():
        if options.free_angles and not circuit.num_parameters:
            try:
                circuits[name] = free_angles(circuit)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from error
    return circuits


def _build(name: str, options: argparse.Namespace) -> dict[str, "QuantumCircuit"]:
    from qiskit.circuit import library

    from qmetric_lightning.analysis.circuit_files import require_inspectable

    circuits = {}
    patterns = options.entanglement if LIBRARY[name] and options.entanglement else [None]
    for qubits, reps, pattern in product(options.qubits or [4], options.reps or [3], patterns):
        label = f"{name} n={qubits} reps={reps}" + (f" {pattern}" if pattern else "")
        arguments = {"entanglement": pattern} if pattern else {}
        if name == "pauli_two_design":
            arguments["seed"] = options.seed
        try:
            circuits[label] = getattr(library, name)(qubits, reps=reps, **arguments)
            require_inspectable(circuits[label])
        except Exception as error:  # Qiskit raises several kinds for a width that does not fit
            raise ValueError(f"{label}: {error}") from error
    return circuits


def _source(text: str) -> str:
    """A library circuit's name however it is spelled, as in EfficientSU2; a file's as it is."""
    names = {name.replace("_", ""): name for name in LIBRARY}
    spelled = text.lower().replace("_", "").replace("-", "")
    return text if Path(text).is_file() else names.get(spelled, text)


def _between(least: int, most: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most:,}; got {text}")
        return int(text)

    whole_number.__name__ = "whole number"  # argparse names the type in its message
    return whole_number


def _parser() -> argparse.ArgumentParser:
    parser = CommandParser(
        prog="qmetric inspect",
        description="Measure circuits without training them, and rank them by expressibility.",
        epilog="example: qmetric inspect mine.qpy efficient_su2 --qubits 4 --reps 1 2 3",
    )
    parser.add_argument(
        "sources",
        nargs="+",
        type=_source,
        metavar="CIRCUIT",
        help=f"a QPY or OpenQASM 2 or 3 file, or a name: {', '.join(LIBRARY)}",
    )
    parser.add_argument(
        "--free-angles",
        action="store_true",
        help="in a file with no parameters (any OpenQASM 2), count each angle as one",
    )
    add = parser.add_argument_group("named circuits (each combination is measured)").add_argument
    add("--qubits", nargs="+", type=_between(1, 64), metavar="N", help="widths (default: 4)")
    add("--reps", nargs="+", type=_between(1, 200), metavar="N", help="depths (default: 3)")
    add(
        "--entanglement",
        nargs="+",
        choices=_PATTERNS,
        metavar="PATTERN",
        help=f"of {', '.join(_PATTERNS)} (default: the circuit's own)",
    )
    add = parser.add_argument_group("sampling").add_argument
    add("--pairs", type=_between(3, 10**9), default=5000, metavar="N", help="default: %(default)s")
    add("--bins", type=_between(2, 10**4), default=75, metavar="N", help="default: %(default)s")
    add("--seed", type=_between(0, 2**32 - 1), default=0, metavar="N", help="default: %(default)s")
    add(
        "--memory-budget",
        type=_between(1, 2**60),
        default=DEFAULT_MEMORY_BUDGET,
        metavar="BYTES",
        help="default: %(default)s",
    )
    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="write every value, spectrum and histogram")
    add("--csv", type=Path, metavar="FILE", help="write the full-precision values")
    add("--latex", type=Path, metavar="FILE", help="write the tables for booktabs")
    add("--html", type=Path, metavar="FILE", help="write one offline page with the histograms")
    return parser
