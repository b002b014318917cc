"""Finds and reads the checkpoint that `qmetric train` resumes from."""

import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any


def find_checkpoint(path: Path) -> Path:
    """`path` itself, or the intact checkpoint in that run's folder that has trained furthest.

    A kill can leave two: Lightning writes the new one before it removes the old.
    """
    if not path.is_dir():
        return path
    steps = {}
    for file in sorted([*path.glob("*.ckpt"), *path.glob("checkpoints/*.ckpt")]):
        with suppress(ValueError):
            steps[file] = read_checkpoint(file)["global_step"]
    if not steps:
        raise ValueError(
            f"{path} holds no checkpoints that can be read. Give a .ckpt file, or the folder of "
            "a run that has one."
        )
    return max(steps, key=steps.__getitem__)


def saved_config(checkpoint: Path) -> Path | None:
    """Lightning's layout is RUN/config.yaml and RUN/checkpoints/NAME.ckpt."""
    config = checkpoint.parent.parent / "config.yaml"
    return config if checkpoint.parent.name == "checkpoints" and config.is_file() else None


def read_checkpoint(file: Path | str) -> dict[str, Any]:
    """The content of a checkpoint that `qmetric train` wrote."""
    import torch  # late, so that a mistyped option does not wait seconds for its answer

    problem = ValueError(
        f"{file} is missing, damaged, or no checkpoint of `qmetric train`. Give a .ckpt file "
        "from a run's checkpoints folder."
    )
    try:
        content = torch.load(file, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
        raise problem from error
    needed = {"global_step", "hyper_parameters", "loops"}
    if not (isinstance(content, dict) and needed <= content.keys()):
        raise problem
    return content
