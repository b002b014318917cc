"""Rebuilds the trained model and the data of a run of `qmetric train`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from qmetric_lightning.cli.checkpoints import find_checkpoint, read_checkpoint, saved_config
from qmetric_lightning.cli.lightning_cli import TrainingCLI
from qmetric_lightning.cli.train_arguments import expand_arguments


class SavedRun(NamedTuple):
    model: Any
    """With its trained weights, on the CPU."""
    data: Any
    """Set up, with the run's split and its fitted projection."""


def load_run(path: Path | str) -> SavedRun:
    """From a run's folder, or a checkpoint in it. The run's data must still be where it was."""
    file = find_checkpoint(Path(path).expanduser().absolute())
    content = read_checkpoint(file)
    if (config := saved_config(file)) is None:
        raise ValueError(f"{file} has no config.yaml beside its folder. Give a run's own folder.")
    with TemporaryDirectory() as scratch:
        unwatched = ["--trainer.logger=false", "--trainer.accelerator=cpu", "--trainer.devices=1"]
        own = [f"--config={config}", f"--trainer.default_root_dir={scratch}", *unwatched]
        cli = TrainingCLI([*expand_arguments(own), "--ckpt_path=null"])
    cli.restore_data(content)
    cli.datamodule.setup("fit")
    cli.model.on_load_checkpoint(content)
    cli.model.load_state_dict(content["state_dict"])
    return SavedRun(cli.model, cli.datamodule)
