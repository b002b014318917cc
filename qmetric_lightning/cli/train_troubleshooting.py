"""`qmetric train --troubleshoot`: trials on copies of the model, once the run has ended."""

import json
import shlex
from pathlib import Path

from lightning.pytorch import LightningModule

from qmetric_lightning.callbacks.trainer_loop import log_folder
from qmetric_lightning.cli.lightning_cli import TrainingCLI
from qmetric_lightning.experiments.troubleshooting import troubleshoot
from qmetric_lightning.experiments.workbench import TRAINER_OPTIONS
from qmetric_lightning.layers.isolation import isolated_copy

_OPTIONS = {
    "learning_rate": "--model.learning_rate",
    "max_epochs": "--trainer.max_epochs",
    "input_range": "--data.input_range",
}


def untrained_copy(cli: TrainingCLI) -> LightningModule:
    """To be taken before the run, which a missing number of epochs thus does not start."""
    if (cli.config["trainer.max_epochs"] or 0) < 1:
        raise ValueError("--troubleshoot needs --trainer.max_epochs, from 1 up.")
    return isolated_copy(cli.model)


def troubleshoot_run(cli: TrainingCLI, untrained: LightningModule) -> None:
    """Print the result, and save its page in the run's folder."""
    given = {name: cli.config[f"trainer.{name}"] for name in TRAINER_OPTIONS}
    options = {name: value for name, value in given.items() if value not in (None, -1)}
    epochs = cli.config["trainer.max_epochs"]
    result = troubleshoot(untrained, cli.datamodule, max_epochs=epochs, **options)
    print()
    result.show()
    settings = [change.setting for change in result.changes if change.setting]
    if settings and len(settings) == len(result.changes):
        words = [
            f"{_OPTIONS[name]}={json.dumps(value, separators=(',', ':'))}"
            for name, value in settings
            if name != "input_range" or "data.input_range" in cli.config
        ]
        if len(words) == len(settings):
            print(f"To train so, add {shlex.join(words)}")
    if not cli.trainer.fast_dev_run:  # type: ignore[attr-defined]
        print(f"Saved {result.save(Path(log_folder(cli.trainer)) / 'troubleshooting.html')}")
