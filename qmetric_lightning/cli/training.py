"""The LightningCLI behind `qmetric train` and each run of `qmetric study`."""

import argparse
import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pkgutil import resolve_name
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from qmetric_lightning.callbacks import QMetric
from qmetric_lightning.cli.checkpoints import read_checkpoint
from qmetric_lightning.cli.config_files import MODELS, SET_BY_DATA, given_options
from qmetric_lightning.cli.main import EXIT_TERMINATED
from qmetric_lightning.cli.option_hints import explain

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
_LOGGERS = ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.seed")
_IRRELEVANT_LINES = ("Tip:", "Seed set to", "TPU available: False")
_IRRELEVANT_WARNINGS = (
    ".*does not have many workers",  # the data is a tensor in memory
    ".*LeafSpec.* is deprecated",  # between Lightning and torch
    ".*smaller than the logging interval",  # every epoch's values are logged regardless
    ".*dirpath has changed from",  # a resumed run gets a new folder
    "GPU available but not used",  # the hybrid takes one only when asked
)


class TrainingCLI(LightningCLI):
    """Builds the model, the data and the Trainer from arguments; `fit` then trains."""

    def __init__(self, arguments: list[str]) -> None:
        with _plain_messages():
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
        given = given_options(args)
        # LightningCLI's own warns whenever it gets arguments in a process that has some too.
        try:
            self.config = parser.parse_args(args)
        except argparse.ArgumentError as error:
            raise ValueError(explain(error, given, _option_names(parser))) from error
        for name, source in SET_BY_DATA.items():
            # The link from the data overwrites these without a word.
            linked = self.config[f"model.init_args.{name}"]
            if str(value := given.get(f"model.{name}", linked)) != str(linked):
                raise ValueError(
                    f"You set the model's {name} to {value}, but {source} makes it {linked}. "
                    f"Set --{source} and leave {name} out."
                )

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:
            # jsonargparse wraps a model's own error in a list of the types that it tried.
            raise (error.__cause__ if type(error.__cause__) is ValueError else error) from None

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
        with _plain_messages(), suppress(SIGTERMException):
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


def _option_names(parser: LightningArgumentParser) -> list[str]:
    names = ["model", *(k for k in parser.get_defaults().keys() if not k.startswith("model"))]  # noqa: SIM118
    signatures = (inspect.signature(resolve_name(path)) for path in MODELS.values())
    own = {name for signature in signatures for name in signature.parameters}
    return names + [f"model.{name}" for name in sorted(own - SET_BY_DATA.keys())]


@contextmanager
def _plain_messages() -> Iterator[None]:
    """Hold back tips and irrelevant warnings, and raise a wrong option as a ValueError."""
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_is_relevant)
    try:
        with warnings.catch_warnings():
            for message in _IRRELEVANT_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    except (MisconfigurationException, RuntimeError) as error:
        # Lightning reports one wrong option like a fault of the program.
        if isinstance(error, RuntimeError) and "Early stopping conditioned on" not in str(error):
            raise
        raise ValueError(error) from error
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(_is_relevant)


def _is_relevant(record: logging.LogRecord) -> bool:
    return not any(line in record.getMessage() for line in _IRRELEVANT_LINES)


def _count(digits: list[int]) -> int:
    # Too few digits are for the DataModule to refuse, in its own terms.
    return max(len(digits), 2)
