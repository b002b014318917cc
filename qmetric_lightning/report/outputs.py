"""Writes the files that users name, and replaces only our own earlier output of the same kind.

A kind is the title of a `Result`, or "Report". A file's content tells its kind and its form;
its name does not.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from qmetric_lightning.report.storage import write_atomically

FileForm = Literal["html", "csv", "latex", "json"]

_PAGE = r"\s*<!doctype html>.{0,400}<title>"
# Tables and nothing else: with text after one, the file has become the user's document.
_TABLES = r"(?!.*\\end\{table\}(?!\s*(\\begin\{table\}|\Z)))% Needs \\usepackage[^\n]*\n"
_CAPTION = r"\s*\\begin\{table\}\s*\\centering\s*\\caption\{"
# How each form begins, for any kind.
_OPENINGS = {"html": _PAGE + "KIND · QMetric</title>", "latex": _TABLES + "% QMetric: KIND\n"}
# Files that do not name their kind. Any other CSV file is known by its headings.
_OTHER_OPENINGS = {
    ("Report", "html"): _PAGE + r'[^<]* · QMetric</title>(?=.*<section id="(findings|metrics)")',
    ("Report", "csv"): r"\ufeffQuantity,Layer,Value\b",
    ("Report", "json"): r'\{\s*"format_version": \d+,\s*"started": ',
    ("Comparison", "csv"): r"\ufeffQuantity,[^\n]*\nRuns,",
    ("Comparison", "latex"): _TABLES + _CAPTION + r"(Comparison|Circuit metrics)\}",
    ("Ablation", "csv"): r"\ufeffModel,Weights,Rate,[^\n]*\nOriginal,",
    ("Circuits by expressibility", "csv"): r"\ufeffrank,circuit,qubits,parameters,redundant,",
    ("Circuits by expressibility", "latex"): _TABLES + _CAPTION + "Most expressive first",
    ("Circuits by expressibility", "json"): r'\{\s*"format_version": \d+,\s*"circuits": \[',
}
_MOST_CHARACTERS_READ = 2**20


def check_outputs(kind: str, paths: Mapping[FileForm, Path]) -> None:
    """Refuse, before any long work, the paths that `write_output` would refuse."""
    taken: dict[Path, FileForm] = {}
    for form, path in paths.items():
        _require_replaceable(kind, form, path)
        if (other := taken.setdefault(path.resolve(), form)) != form:
            raise ValueError(f"--{other} and --{form} both name {path}. Give each its own file.")


def write_output(kind: str, form: FileForm, path: str | os.PathLike[str], text: str) -> Path:
    """Write `text` to a new or empty file, or over an earlier output of this kind and form.

    Raises:
        FileExistsError: If `path` holds anything else.
    """
    path = Path(path)
    _require_replaceable(kind, form, path, text)
    write_atomically(path.resolve(), text)  # resolved, so that a link stays one
    return path


def _require_replaceable(kind: str, form: FileForm, path: Path, text: str = "") -> None:
    if path.exists() and not (path.is_file() and _is_ours(kind, form, path, text)):
        raise FileExistsError(
            f"{path} exists, and is not an earlier {form} output of this kind ({kind.lower()}), "
            "so it is kept. Name another file, or move that one away."
        )
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise PermissionError(f"{path} cannot be written in {folder}. Name a file elsewhere.")


def _is_ours(kind: str, form: FileForm, path: Path, text: str) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        old = file.read(_MOST_CHARACTERS_READ)
    openings = [
        r"\Z",
        _OPENINGS.get(form, "").replace("KIND", re.escape(kind)),
        _OTHER_OPENINGS.get((kind, form)),
        form == "csv" and text and re.escape(text.splitlines()[0]) + "\n",
    ]
    return any(re.match(opening, old, re.DOTALL) for opening in openings if opening)
