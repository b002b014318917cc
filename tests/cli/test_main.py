import subprocess
import sys

import pytest

from qmetric_lightning.cli.main import COMMANDS, main


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["--help"], ["study", "--help"], ["compare", "--help"]])
def test_help_loads_no_heavy_library(arguments):
    program = f"from qmetric_lightning.cli.main import main; main({arguments})"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", program], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert done.stdout.startswith("usage: qmetric")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "qiskit", "lightning"}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_its_own_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: qmetric {command}")


@pytest.mark.parametrize("arguments", [["tarin"], ["compare", "two\nlines\x1b[2J"]])
def test_a_mistake_gets_one_printable_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("qmetric")
    assert line.isprintable()


def test_the_traceback_can_be_had(monkeypatch, tmp_path):
    monkeypatch.setenv("QMETRIC_TRACEBACK", "1")
    with pytest.raises(FileNotFoundError):
        main(["compare", str(tmp_path)])
