"""Reads the config files of `qmetric train`, with the short forms that its options have."""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from qmetric_lightning.cli.data_choice import data_section, is_options

MODELS = {
    "hybrid": "qmetric_lightning.models.HybridClassifier",
    "classical": "qmetric_lightning.models.ClassicalClassifier",
}
SET_BY_DATA = {"n_features": "data.n_components", "n_classes": "data.digits"}
"""The model's arguments that follow an option of the data."""
_SECTIONS = ("model", "data", "trainer", "qmetric")


def model_class_path(model: str) -> str:
    """The class that a model's short name stands for; any other class path as it is."""
    if model.lower() in MODELS:
        return MODELS[model.lower()]
    if model.isalpha() and model.islower():
        raise ValueError(
            f"The model must be {' or '.join(MODELS)}, or a class path, not {model!r}."
        )
    return model


def read_config(path: Path) -> str:
    """The file's options as YAML text that LightningCLI accepts, wherever it runs."""
    config = _load(path)
    if isinstance(data := config.get("data"), str) and not is_options(data):
        config["data"] = data_section(data, path.parent)
    for section in _SECTIONS:
        # A section may have a file of its own, which is named relative to this one.
        if isinstance(name := config.get(section), str) and (path.parent / name).is_file():
            config[section] = _load(path.parent / name)
    model = config.get("model")
    if isinstance(model, str):
        model = config["model"] = {"class_path": model}
    if isinstance(model, dict) and isinstance(model.get("class_path"), str):
        model["class_path"] = model_class_path(model["class_path"])
    return yaml.safe_dump(config, sort_keys=False)


def read_data_option(value: str) -> str:
    """`--data VALUE` as the YAML text of a config file."""
    if not is_options(value):
        section: Any = data_section(value)
    elif value.lstrip().startswith("{"):
        section = _parse(value, "--data")
    else:
        section = _load(Path(value).expanduser())
    return yaml.safe_dump({"data": section}, sort_keys=False)


def given_options(arguments: list[str]) -> dict[str, Any]:
    """The options in arguments that `expand_arguments` made, those of config files included.

    >>> given_options(["--config=data: {seed: 1}", "--model.init_args.ansatz_reps", "2"])
    {'data.seed': 1, 'model.ansatz_reps': '2'}
    """
    options: dict[str, Any] = {}
    for argument, following in pairwise([*arguments, ""]):
        name, _, value = argument.removeprefix("--").partition("=")
        if argument.startswith("--"):
            is_file = name == "config"
            options |= flattened(yaml.safe_load(value) if is_file else {name: value or following})
    return options


def flattened(config: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    """Each option with its value, named as on the command line.

    >>> flattened({"model": {"init_args": {"ansatz_reps": 2}}, "data.seed": 1})
    [('model.ansatz_reps', 2), ('data.seed', 1)]
    """
    options = []
    for name, value in config.items():
        if isinstance(value, dict):
            options += flattened(value, f"{prefix}{name}.")
        else:
            options.append((f"{prefix}{name}".replace(".init_args.", "."), value))
    return options


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8") as file:
            return _parse(file, path)
    except FileNotFoundError as error:
        raise ValueError(f"The config file {path} does not exist.") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error


def _parse(text: Any, path: Path | str) -> dict[str, Any]:
    try:
        config = yaml.load(text, _UniqueKeyLoader)
    except yaml.YAMLError as error:
        raise ValueError(
            f"{path} is not valid YAML: {error}. Indent with plain spaces, and put one after "
            "each colon."
        ) from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds no options. `qmetric train --print_config` shows the form.")
    # Once nested and once with dots is twice too.
    for name, count in Counter(name for name, _ in flattened(config)).items():
        if count > 1:
            raise ValueError(f"{path} sets {name} twice. Keep one.")
    return config


class _UniqueKeyLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, of which PyYAML would keep only the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise ValueError(
                    f"{key.start_mark.name} has {name} twice, on lines {lines[name]} and {line}. "
                    "Merge them into one."
                )
            lines[name] = line
        return node
