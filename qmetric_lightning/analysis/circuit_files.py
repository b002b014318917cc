"""Reads circuits from QPY and OpenQASM 2 and 3 files."""

import contextlib
import io
import re
import struct
from itertools import islice
from pathlib import Path

from qiskit import QuantumCircuit, qasm2, qpy

from qmetric_lightning.analysis.openqasm3_text import MissingFeatureError, read_openqasm3
from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.simulator.circuit.instructions import is_measurement, walk

MOST_BYTES = 4 * 2**20
MOST_QASM3_CHARACTERS = 2**16  # its parser is written in Python
MOST_BITS = 10_000
MOST_GATES = 20_000

_TOO_MANY_GATES = f"the circuit has more than the limit of {MOST_GATES:,} gates"
_TOO_MANY_BITS = f"it declares more than the limit of {MOST_BITS:,} qubits and bits"
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_VERSION = re.compile(r"\s*OPENQASM\s+(\d+)")
_REGISTER = re.compile(r"\b(?:[qc]reg\s+\w+|qubit|bit)\s*\[([^\[\]]*)\]")
_DEFINITION = re.compile(r"\bgate\s+(\w+)\b(?:(?!\bgate\b)[^{};])*+\{([^{}]*)\}")
_ARGUMENTS = re.compile(r"\([^()]*\)")
_WHOLE_REGISTER = re.compile(r"\b[^\W\d]\w*+\s*+[,;]")


def read_circuits(path: Path) -> dict[str, QuantumCircuit]:
    """The file's circuits by name. The content tells the format, not the suffix.

    Raises:
        ValueError: The file is broken or too large; the message names it and the cause.
    """
    return parse_circuits(read_limited(path), path)


def read_limited(path: Path) -> bytes:
    """The file's content, cut off just past the size that `parse_circuits` accepts."""
    with path.open("rb") as file:
        return file.read(MOST_BYTES + 1)


def parse_circuits(content: bytes, path: Path) -> dict[str, QuantumCircuit]:
    """`read_circuits` for a file whose content has been read already."""
    try:
        if len(content) > MOST_BYTES:
            raise ValueError(f"it is larger than the limit of {MOST_BYTES // 2**20} MiB")
        is_qpy = content.startswith(b"QISKIT")
        circuits = _read_qpy(content) if is_qpy else [_read_qasm(content, path.parent)]
        for circuit in circuits:
            require_inspectable(circuit)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if len(circuits) == 1:
        return {str(path): circuits[0]}
    return {f"{path} #{at} {circuit.name}": circuit for at, circuit in enumerate(circuits, 1)}


def require_inspectable(circuit: QuantumCircuit) -> None:
    """Refuse a circuit with no gates, or with too many."""
    # One that the simulator cannot run still gets its row, with the reason.
    with contextlib.suppress(UnsupportedCircuitError):
        gates = [step for step, _ in islice(walk(circuit), MOST_GATES + 1)]
        if len(gates) > MOST_GATES:
            raise ValueError(_TOO_MANY_GATES)
        if all(is_measurement(step) or not step.qubits for step in gates):
            raise ValueError("the circuit has no gates")


def _read_qpy(content: bytes) -> list[QuantumCircuit]:
    try:
        if max(_declared_bits(content), default=0) > MOST_BITS:
            raise ValueError(_TOO_MANY_BITS)
        circuits = qpy.load(io.BytesIO(content))
    except Exception as error:  # damaged bytes raise errors of many kinds
        raise ValueError(
            f"this QPY file is damaged, too large or from a newer Qiskit ({error})"
        ) from error
    if not circuits:
        raise ValueError("this QPY file holds no circuit")
    return circuits


def _declared_bits(content: bytes) -> list[int]:
    """From the headers of a QPY file's circuits: Qiskit allocates that many before it reads on."""
    version, count = struct.unpack_from("!6xB3xQ", content)
    if version >= 16:  # a table says where each circuit starts
        starts = struct.unpack_from(f"!{count}Q", content, 20)
    else:
        starts = (20,) if version >= 10 and count else ()
    return [sum(struct.unpack_from("!5xII", content, start)) for start in starts]


def _read_qasm(content: bytes, folder: Path) -> QuantumCircuit:
    # Comments are dropped, so one in a legacy encoding does no harm.
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", errors="replace").read()
    if "\0" in text:
        raise ValueError("it is neither QPY nor UTF-8 text. If it is OpenQASM, save it as UTF-8")
    # Qiskit's OpenQASM 2 parser rejects some comments. The lines keep their numbers.
    text = _COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), text)
    if not text.strip():
        raise ValueError("it is empty, or holds only comments")
    _require_small_program(text)
    defined = _defined_gates(text)
    header = _VERSION.match(text)
    version = header[1] if header else "2" if "qelib1.inc" in text else "3"
    if version != "2" and len(text) > MOST_QASM3_CHARACTERS:
        raise ValueError(
            f"it is longer than the limit of {MOST_QASM3_CHARACTERS:,} characters for OpenQASM 3. "
            "Save the circuit as QPY"
        )
    if header and not text.rstrip().endswith((";", "}")):
        last_line = len(text.rstrip().splitlines())
        raise ValueError(f"it is cut off, or lacks a semicolon, at the end of line {last_line}")
    try:
        if version == "2":
            # Qiskit writes gates that qelib1.inc lacks. A file's own definition comes first.
            known = [gate for gate in qasm2.LEGACY_CUSTOM_INSTRUCTIONS if gate.name not in defined]
            return qasm2.loads(text, include_path=[folder], custom_instructions=known)
        return read_openqasm3(text)
    except MissingFeatureError:
        raise
    except Exception as error:  # the parsers raise errors of many kinds
        cause = getattr(error, "message", str(error)).replace("<input>:", "line ")
        raise ValueError(f"not valid OpenQASM {version}: {cause}") from error


def _require_small_program(text: str) -> None:
    """The parsers allocate every bit and gate that a file asks for."""
    sizes = [size.strip() for size in _REGISTER.findall(text)]
    if unclear := [size for size in sizes if not size.isdecimal()]:
        raise ValueError(f"a register's size must be a plain number, not {unclear[0][:40]!r}")
    highest_physical = max(map(float, re.findall(r"\$(\d+)", text)), default=0)
    if sum(map(float, sizes)) + highest_physical > MOST_BITS:
        raise ValueError(_TOO_MANY_BITS)
    # A gate on a whole register stands for one on each qubit. This only estimates the count, so
    # it stops the files that are far too large, and leaves the rest to the exact count.
    statements = _ARGUMENTS.sub("", _DEFINITION.sub("", text))
    spread = len(_WHOLE_REGISTER.findall(statements)) * max(map(int, sizes), default=1)
    if statements.count(";") + spread > 10 * MOST_GATES:
        raise ValueError(_TOO_MANY_GATES)


def _defined_gates(text: str) -> set[str]:
    """The gates that the file defines. Nested ones can double in size with every line."""
    sizes: dict[str, int] = {}
    for name, body in _DEFINITION.findall(text):
        sizes[name] = body.count(";") + sum(sizes.get(word, 0) for word in re.findall(r"\w+", body))
        if sizes[name] > MOST_GATES:
            raise ValueError(f"gate {name} expands to more than the limit of {MOST_GATES:,} gates")
    return set(sizes)
