"""Which data `--data` names, and the defaults that a table brings."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

DataKind = Literal["mnist", "table", "class"]

DATA_CLASSES: dict[DataKind, str] = {
    "mnist": "qmetric_lightning.datamodules.MNISTDataModule",
    "table": "qmetric_lightning.datamodules.TableDataModule",
    "class": "lightning.pytorch.LightningDataModule",
}
HYBRID_FOR_TABLES = {"encoding": "angle", "readout": "pairs", "ansatz_reps": 1}
_RATE_FOR_TABLES = 0.03
# Qiskit's feature maps double their inputs, and amplitudes cannot tell x from -x.
_INPUT_RANGES = {"z": "[0,1.5]", "zz": "[0,0.5]", "amplitude": "[0.1,1]"}
_CLASS_PATH = re.compile(r"(\w+\.)+_?[A-Z]\w*[a-z]\w*")


def is_options(value: str) -> bool:
    """Whether the value of `--data` is a section of options, or a file of one."""
    return value.lstrip().startswith("{") or value.lower().endswith((".yaml", ".yml", ".json"))


def data_section(value: str, folder: Path = Path()) -> dict[str, str]:
    """The options that the short form `--data VALUE` stands for.

    >>> data_section("iris.csv"), data_section("my.Data"), data_section("mnist")
    ({'path': 'iris.csv'}, {'class_path': 'my.Data'}, {})
    """
    file = folder / Path(value).expanduser()
    if not file.is_file() and value.lower() == "mnist":
        return {}
    if not file.is_file() and _CLASS_PATH.fullmatch(value):
        return {"class_path": value}
    return {"path": str(file)}


def data_kind(given: Mapping[str, Any]) -> DataKind:
    return "class" if "data.class_path" in given else "table" if "data.path" in given else "mnist"


def table_defaults(given: Mapping[str, Any], model: str) -> list[str]:
    """Arguments for the options that are not `given`. The paper's circuit learns few tables."""
    defaults: dict[str, Any] = {}
    if data_kind(given) == "mnist":
        return []
    if model.endswith("HybridClassifier"):
        defaults = {f"model.{name}": value for name, value in HYBRID_FOR_TABLES.items()}
        defaults["model.learning_rate"] = _RATE_FOR_TABLES
        encoding = str(given.get("model.encoding"))
        if encoding in ("reuploading", "amplitude"):
            del defaults["model.ansatz_reps"]
        if encoding in _INPUT_RANGES and data_kind(given) == "table":
            defaults["data.input_range"] = _INPUT_RANGES[encoding]
    return [f"--{name}={value}" for name, value in defaults.items() if name not in given]
