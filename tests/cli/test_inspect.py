import csv
import io
import json
import re

import pytest
from antlr4 import CommonTokenStream, InputStream
from openqasm3.parser import qasm3Lexer, qasm3Parser
from qiskit import QuantumCircuit, qasm2, qasm3, qpy
from qiskit.circuit.library import efficient_su2, real_amplitudes

from qmetric_lightning import expressibility_kl, inspect_circuit
from qmetric_lightning.analysis.circuit_files import MOST_BYTES, read_circuits
from qmetric_lightning.cli.main import main
from qmetric_lightning.report.tables import IntervalCell

QASM2 = 'OPENQASM 2.0;\ninclude "qelib1.inc";\nqreg q[3];\n'
QASM3 = 'OPENQASM 3.0;\ninclude "stdgates.inc";\ninput float a;\nqubit[3] q;\n'
GATES = "ry(0.5) q[0];\ncx q[0], q[1];\ncrx(0.7) q[1], q[2];\n"
CLEAN = {2: QASM2 + GATES, 3: QASM3 + GATES.replace("0.5", "a")}


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")


def inspect(*arguments):
    main(["inspect", *map(str, arguments), "--pairs", "300", "--json", "out/ranking.json"])
    with open("out/ranking.json", encoding="utf-8") as file:
        return {row.pop("name"): row for row in json.load(file)["circuits"]}


def qpy_bytes(*circuits):
    file = io.BytesIO()
    qpy.dump(list(circuits), file)
    return file.getvalue()


@pytest.mark.slow
def test_named_circuits_are_ranked_and_each_form_has_the_librarys_values(tmp_path, capsys):
    rows = inspect(
        *[
            "real_amplitudes",
            "efficient_su2",
            "--qubits",
            "3",
            "--reps",
            "1",
            "4",
            "--csv",
            "r.csv",
            "--html",
            "r.html",
        ]
    )
    assert [row["rank"] for row in rows.values()] == [1, 2, 3, 4]
    divergences = [row["metrics"]["expressibility_kl_haar_bins"] for row in rows.values()]
    assert divergences == sorted(divergences)
    name = "real_amplitudes n=3 reps=4"
    assert rows[name]["metrics"] == inspect_circuit(real_amplitudes(3, reps=4), pairs=300).metrics
    assert (rows[name]["parameters"], rows[name]["redundant_parameters"]) == (15, 8)
    assert (rows[name]["lie_dimension"], rows[name]["lie_dimension_is_exact"]) == (28, True)
    assert sum(rows[name]["fidelity_counts"]) == 300

    lines = list(csv.DictReader(io.StringIO((tmp_path / "r.csv").read_text("utf-8-sig"))))
    assert [float(line["expressibility_kl_haar_bins"]) for line in lines] == divergences
    page, printed = (tmp_path / "r.html").read_text("utf-8"), capsys.readouterr().out
    assert page.count("Chart: Pair fidelities") == 4
    key = "expressibility_kl_haar_bins"
    cells = [IntervalCell(row["metrics"][key], *row["intervals"][key]) for row in rows.values()]
    shown = re.sub("</?span>", "", page)
    assert all(str(cell) in text for cell in cells for text in (shown, printed))
    assert "Ry(θ[0])" in page


@pytest.mark.slow
def test_only_close_circuits_are_called_tied(capsys):
    first, second, *_ = inspect(
        *["efficient_su2", "z_feature_map", "--qubits", "3", "--reps", "6", "7"]
    )
    assert first.startswith("efficient_su2")
    assert f"Within sampling error of the first: {second}." in capsys.readouterr().out


@pytest.mark.slow
def test_every_format_gives_the_same_values(tmp_path):
    circuit = efficient_su2(2, reps=1)
    bound = circuit.assign_parameters(range(1, 9))
    (tmp_path / "two.qpy").write_bytes(qpy_bytes(circuit, bound))
    (tmp_path / "3.qasm").write_text(qasm3.dumps(circuit), "utf-8")
    (tmp_path / "2.qasm").write_text(qasm2.dumps(bound.measure_all(inplace=False)), "utf-8")
    rows = inspect("two.qpy", "3.qasm", "2.qasm", "--free-angles")
    expected = expressibility_kl(circuit, pairs=300).value
    assert [row["metrics"]["expressibility_kl"] for row in rows.values()] == [expected] * 4


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace(";\n", "; // x\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "comments": lambda text: f'// 量子 "θ\n/* qreg r[99999];\nكم */\n{text}// конец'.encode(),
    "legacy comment": lambda text: f"// Schrödinger\n{text}".encode("cp1252"),
    "no header": lambda text: text.partition("\n")[2].encode(),
    "measured": lambda text: f"{text}creg c[3];\nbarrier q;\nmeasure q -> c;\n".encode(),
    "registers": lambda text: (
        text.replace("qreg q[3]", "qreg q[2]; qreg r[1]")
        .replace("qubit[3] q", "qubit[2] q; qubit[1] r")
        .replace("q[1], q[2]", "q[1], r[0]")
        .encode()
    ),
}


@pytest.mark.parametrize("version", CLEAN)
@pytest.mark.slow
def test_qasm_as_people_save_it_gives_the_clean_values(version, tmp_path):
    (tmp_path / "clean").write_text(CLEAN[version])
    for name, save in SAVED_AS.items():
        (tmp_path / name).write_bytes(save(CLEAN[version]))
    rows = inspect("clean", *SAVED_AS)
    assert {"qcf", "eee"} <= rows["clean"]["metrics"].keys()
    for name in SAVED_AS:
        assert rows[name] | {"rank": 0} == rows["clean"] | {"rank": 0}, name


def test_older_qpy_versions_are_read(tmp_path):
    with open("old.qpy", "wb") as file:
        qpy.dump(real_amplitudes(2), file, version=qpy.QPY_COMPATIBILITY_VERSION)
    (circuit,) = read_circuits(tmp_path / "old.qpy").values()
    assert circuit.count_ops() == {"ry": 8, "cx": 3}


def test_a_files_own_gate_comes_before_qiskits(tmp_path):
    path = tmp_path / "own.qasm"
    path.write_text(QASM2 + "gate rzz(t) a, b { rx(t) a; }\nrzz(1) q[0], q[1];\nsx q[2];")
    assert read_circuits(path)[str(path)].decompose("rzz").count_ops() == {"rx": 1, "sx": 1}


NESTED = "gate g0 a { x a; }\n" + "".join(
    f"gate g{n + 1} a {{ g{n} a; g{n} a; }}\n" for n in range(60)
)
BROKEN = {
    "empty": b"",
    "has no gates": QASM2.encode(),
    "OpenQASM 2: line 5,0: 'foo' is not defined": f"{QASM2}// é\nfoo q[0];".encode(),
    "OpenQASM 3: line 6: unexpected 'x'": f"{QASM3}h q[0]\nx q[1];".encode(),
    "line 7: unexpected 'r'": f"{QASM3}gate g r {{\nh r;\nh r r; }}".encode(),
    "line 5: unexpected '<EOF>'": f"{QASM3}gate g r {{ h r;".encode(),
    "line 5: token recognition error": f"{QASM3}h q[0]§;".encode(),
    "importer lacks a feature that it uses (line 5": f"{QASM3}rx(sin(a)) q[0];".encode(),
    "not supported). Save the circuit as QPY": f"{QASM3}const int n = 1; h q[n];".encode(),
    "'foo' is not defined": f"{QASM3}foo q[0];".encode(),
    "save it as UTF-8": CLEAN[2].encode("utf-16"),
    "QPY file is damaged": qpy_bytes(real_amplitudes(2))[:-40],
    "10,000 qubits and bits)": qpy_bytes(QuantumCircuit(1), QuantumCircuit(10_001)),
    "limit of 4 MiB": b" " * (MOST_BYTES + 1),
    "characters for OpenQASM 3": (QASM3 + GATES * 5000).encode(),
    "10,000 qubits": f"{QASM2}qreg r[4000000000];".encode(),
    "limit of 10,000": b"OPENQASM 3;\nU(1, 2, 3) $3000000;",
    "cut off, or lacks a semicolon, at the end of line 7": CLEAN[3][:-6].encode(),
    "plain number": f"{QASM3}qubit[70000 * 70000] r;".encode(),
    "expands to more than": f"{QASM3}{NESTED}g60 q[0];".encode(),
    "20,000 gates": (QASM2 + "qreg r[9000];" + "h r;" * 3000).encode(),
    "limit of 20,000 gates": (QASM2 + "h q;" * 7000).encode(),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_or_oversized_file_is_named_with_the_cause(cause, tmp_path, capsys):
    (tmp_path / "bad.qasm").write_bytes(BROKEN[cause])
    with pytest.raises(SystemExit, match="2"):
        inspect("bad.qasm")
    (line,) = capsys.readouterr().err.splitlines()
    assert "bad.qasm: " in line
    assert cause in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("efficient_su3", "efficient_su2, real_amplitudes"),
        ("a.qasm --qubits 4", "named circuits, not files"),
        ("efficient_su2 --csv a.qasm", "so it is kept"),
        ("efficient_su2 --qubits 0", "from 1 to 64"),
        ("zz_feature_map --qubits 1", "zz_feature_map n=1"),
    ],
)
def test_a_wrong_argument_costs_nothing(arguments, message, tmp_path, capsys):
    (tmp_path / "a.qasm").write_text(CLEAN[2])
    with pytest.raises(SystemExit, match="2"):
        inspect(*arguments.split())
    assert message in capsys.readouterr().err
    assert (tmp_path / "a.qasm").read_text() == CLEAN[2]


@pytest.mark.slow
def test_what_cannot_be_ranked_comes_last_with_the_reason(tmp_path, capsys):
    (tmp_path / "bound").write_text(CLEAN[2])
    (tmp_path / "dynamic").write_text(CLEAN[3] + "bit c;\nc = measure q[0];\nif (c) x q[1];")
    rows = inspect("bound", "dynamic", "z_feature_map", "--qubits", 40, 2)
    assert [row["rank"] for row in rows.values()] == [1, None, None, None]
    assert rows["z_feature_map n=40 reps=3"]["metrics"]["qlr"] == 1
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("--free-angles", "control flow", "memory budget"))


@pytest.mark.slow
def test_a_circuits_name_stays_text(tmp_path, capsys):
    named = QuantumCircuit(1, name="<script>[red]\x1b[2J").compose(real_amplitudes(1))
    (tmp_path / "=1+1").write_bytes(qpy_bytes(named, named))
    inspect("=1+1", "--csv", "r.csv", "--html", "r.html")
    assert "<script>[red] [2J" in capsys.readouterr().out
    assert "<script>" not in (tmp_path / "r.html").read_text("utf-8")
    assert ",'=1+1 #1" in (tmp_path / "r.csv").read_text("utf-8-sig")


@pytest.mark.slow
def test_a_class_name_is_understood_and_blind_bins_are_named(tmp_path, capsys):
    rows = inspect(
        *["RealAmplitudes", "--qubits", 2, 6, "--reps", 1, "--bins", 5],
        *["--latex", "r.tex", "--csv", "r.csv"],
    )
    wide, narrow = "real_amplitudes n=6 reps=1", "real_amplitudes n=2 reps=1"
    assert set(rows) == {wide, narrow}
    assert f"KL is blind for {wide}:" in capsys.readouterr().out
    assert r"KL is blind for real\_amplitudes n=6" in (tmp_path / "r.tex").read_text("utf-8")
    with open("r.csv", encoding="utf-8-sig", newline="") as file:
        ends = {row["circuit"]: bool(row["expressibility_kl high"]) for row in csv.DictReader(file)}
    assert ends == {wide: False, narrow: True}


def test_a_run_is_sent_to_the_report_command(tmp_path, capsys):
    (tmp_path / "qmetric.json").write_text("{}")
    with pytest.raises(SystemExit, match="2"):
        inspect("qmetric.json")
    assert "`qmetric report`" in capsys.readouterr().err


def test_the_private_names_of_antlr_that_we_rely_on():
    # We only set them, so without this test a new name would go unnoticed.
    parser = qasm3Parser(CommonTokenStream(qasm3Lexer(InputStream(""))))
    assert hasattr(parser, "_errHandler")
    assert hasattr(parser._interp, "predictionMode")
