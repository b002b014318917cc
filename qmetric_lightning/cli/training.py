"""The LightningCLI behind `qmetric train` and each run of `qmetric study`."""

import argparse
import inspect
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import SIGTERMException

from qmetric_lightning.callbacks import QMetric
from qmetric_lightning.cli.checkpoints import read_checkpoint
from qmetric_lightning.cli.config_files import MODELS, SET_BY_DATA, stated_sizes
from qmetric_lightning.cli.lightning_messages import plain_messages, unknown_option
from qmetric_lightning.cli.main import EXIT_TERMINATED

_DESCRIPTION = (
    "Train a model on MNIST digits and measure every metric. --model is hybrid (the default) or "
    "classical; `--model.help HybridClassifier` lists a model's options. --paper selects the "
    "paper's protocol: unscaled inputs, and features taken from the layer's output."
)
_TRAINER_DEFAULTS = {
    "max_epochs": 30,
    # More devices would multiply the batch size, and so change the experiment.
    "devices": 1,
    # An epoch of the case study has 13 steps, fewer than Lightning's 50.
    "log_every_n_steps": 10,
}


class TrainingCLI(LightningCLI):
    """Builds the model, the data and the Trainer from arguments; `fit` then trains."""

    def __init__(self, arguments: list[str]) -> None:
        with plain_messages():
            super().__init__(
                resolve_name("qmetric_lightning.models.Classifier"),
                resolve_name("qmetric_lightning.datamodules.MNISTDataModule"),
                subclass_mode_model=True,
                trainer_defaults=_TRAINER_DEFAULTS,
                seed_everything_default=0,
                parser_kwargs={
                    "prog": "qmetric train",
                    "usage": "qmetric train [--model hybrid|classical] [--paper] [options]",
                    "description": _DESCRIPTION,
                    "exit_on_error": False,
                },
                args=arguments,
                run=False,
                auto_configure_optimizers=False,
                # The classes save plain hyperparameters, which load without jsonargparse.
                load_from_checkpoint_support=False,
            )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(QMetric, "qmetric")
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint to resume from, with the settings that its run saved.",
        )
        parser.set_defaults({"model": {"class_path": MODELS["hybrid"]}})
        parser.link_arguments("data.n_components", "model.init_args.n_features")
        parser.link_arguments("data.digits", "model.init_args.n_classes", compute_fn=_count)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        # LightningCLI's own warns whenever it gets arguments in a process that has some too.
        try:
            self.config = parser.parse_args(args)
        except argparse.ArgumentError as error:
            if message := unknown_option(str(error), _option_names(parser)):
                raise ValueError(message) from error
            raise
        stated: dict[str, Any] = {}
        for argument in args:
            if argument.startswith("--config="):
                stated |= stated_sizes(argument.removeprefix("--config="))
        for name, value in stated.items():
            # The link from the data has overwritten it.
            if str(value) != str(linked := self.config[f"model.init_args.{name}"]):
                raise ValueError(
                    f"The config file sets the model's {name} to {value}, but {SET_BY_DATA[name]} "
                    f"makes it {linked}. Set {SET_BY_DATA[name]} and leave {name} out."
                )

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        # What can fail on the user's files does so here, before a run's folder is made.
        if (checkpoint := self.config["ckpt_path"]) is not None:
            self._check_checkpoint(checkpoint)
        self.datamodule.prepare_data()
        self.datamodule.setup()
        if self.datamodule.has_test_set:
            self.datamodule.test_dataloader()
        if (self.config["trainer.accelerator"], self.config["trainer.devices"]) == ("auto", 1):
            kwargs["accelerator"] = self.model.default_accelerator
        return super().instantiate_trainer(**kwargs)

    def fit(self) -> None:
        """Train, and then test if the data has a test set."""
        checkpoint = self.config["ckpt_path"]
        # Lightning's way out of a SIGTERM has the exit status 0, which a scheduler takes for done.
        with plain_messages(), suppress(SIGTERMException):
            self.trainer.fit(self.model, self.datamodule, ckpt_path=checkpoint, weights_only=True)
            if self.datamodule.has_test_set and not self.trainer.received_sigterm:
                self.trainer.test(
                    self.model, self.datamodule, verbose=self.config["qmetric.verbose"]
                )
        if self.trainer.received_sigterm:
            raise SystemExit(EXIT_TERMINATED)

    def _check_checkpoint(self, checkpoint: str) -> None:
        content = read_checkpoint(checkpoint)
        saved = content["hyper_parameters"]
        self.datamodule.load_state_dict(content[type(self.datamodule).__qualname__])
        if saved.keys() != self.model.hparams.keys():
            raise ValueError(f"{checkpoint} holds another kind of model. Set --model to match it.")
        for name, value in self.model.hparams.items():
            # Both engines share a checkpoint. A new learning rate would be dropped unnoticed.
            if name != "engine" and saved[name] != value:
                raise ValueError(
                    f"{checkpoint} was trained with {name}={saved[name]}, not {value}. Use the "
                    "checkpoint's value, or start a new run."
                )
        # Lightning would stop at once, with no word of why and an empty run's folder.
        done = content["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]
        limit = self.config["trainer.max_epochs"]
        if limit is not None and 0 <= limit <= done:
            raise ValueError(
                f"{checkpoint} is from the end of epoch {done}, so nothing is left to train. "
                f"Raise --trainer.max_epochs above {done}."
            )


def _option_names(parser: LightningArgumentParser) -> dict[str, str]:
    """Every option, with the short name of the model if only one has it."""
    defaults = parser.get_defaults()
    names = dict.fromkeys((key for key in defaults.keys() if not key.startswith("model")), "")  # noqa: SIM118
    for model, class_path in MODELS.items():
        for argument in inspect.signature(resolve_name(class_path)).parameters:
            if argument not in SET_BY_DATA:
                names[f"model.{argument}"] = "" if f"model.{argument}" in names else model
    return names


def _count(digits: list[int]) -> int:
    # Too few digits are for the DataModule to refuse, in its own terms.
    return max(len(digits), 2)
