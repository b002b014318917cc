import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = [
    file
    for folder in ("qmetric_lightning", "models", "datamodules")
    for file in (ROOT / folder).rglob("*.py")
    if file.name != "__init__.py"
]


def repeated(names):
    return [name for name, count in Counter(names).items() if count > 1]


def test_no_two_files_share_a_name():
    assert len(SOURCES) > 100
    assert repeated(file.name for file in SOURCES) == []


@pytest.mark.slow
def test_no_two_public_classes_share_a_name():
    statements = (each for file in SOURCES for each in ast.parse(file.read_bytes()).body)
    names = (each.name for each in statements if isinstance(each, ast.ClassDef))
    assert repeated(name for name in names if not name.startswith("_")) == []
