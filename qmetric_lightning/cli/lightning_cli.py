"""The LightningCLI behind `qmetric train` and each run of `qmetric study`."""

import argparse
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from traceback import walk_tb
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from qmetric_lightning.callbacks import QMetric
from qmetric_lightning.cli.checkpoints import read_checkpoint
from qmetric_lightning.cli.config_files import MODELS, SET_BY_DATA, given_options
from qmetric_lightning.cli.data_choice import DATA_CLASSES, data_kind
from qmetric_lightning.cli.data_shape import count_classes, count_features
from qmetric_lightning.cli.main import EXIT_TERMINATED
from qmetric_lightning.cli.option_hints import explain_option

_DESCRIPTION = (
    "Train a model and measure every metric. --data is mnist (the default), a CSV file or a "
    "DataModule's class path; `--data table.csv --help` lists a table's options. "
    "--model is hybrid (the default) or "
    "classical; `--model.help HybridClassifier` lists a model's options. --paper selects the "
    "paper's protocol: unscaled inputs, and features taken from the layer's output. "
    "--troubleshoot then trains copies with remedies, to find what mends a run that did not learn."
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
        self._data_kind = data_kind(given_options(arguments))
        if self._data_kind == "class" and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # a console script does not look there for modules
        with _plain_messages():
            super().__init__(
                resolve_name("qmetric_lightning.models.Classifier"),
                resolve_name(DATA_CLASSES[self._data_kind]),
                subclass_mode_data=self._data_kind == "class",
                subclass_mode_model=True,
                trainer_defaults=_TRAINER_DEFAULTS,
                seed_everything_default=0,
                parser_kwargs={
                    "prog": "qmetric train",
                    "usage": "qmetric train [--model hybrid|classical] [--data FILE] [options]",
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
        width, classes = "model.init_args.n_features", "model.init_args.n_classes"
        if self._data_kind == "mnist":
            parser.link_arguments("data.n_components", width)
            parser.link_arguments("data.digits", classes, compute_fn=_count)
        else:
            parser.link_arguments("data", width, count_features, apply_on="instantiate")
            parser.link_arguments("data", classes, count_classes, apply_on="instantiate")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        given = given_options(args)
        # LightningCLI's own warns whenever it gets arguments in a process that has some too.
        try:
            self.config = parser.parse_args(args)
        except argparse.ArgumentError as error:
            raise ValueError(explain_option(error, given, _option_names(parser))) from error
        if self._data_kind == "table":
            # The saved settings must find the files from any folder.
            for name in ("data.path", "data.test_path"):
                if self.config[name] is not None:
                    self.config[name] = str(Path(self.config[name]).expanduser().absolute())
        for name, source in SET_BY_DATA.items():
            if self._data_kind != "mnist":
                if f"model.{name}" in given:
                    raise ValueError(f"The data decides the model's {name}. Leave it out.")
                continue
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
            # jsonargparse wraps a class's own error in a list of the types that it tried.
            while type(error.__cause__) is ValueError and _is_raised_by_parser(error):
                error = error.__cause__
            raise error from None

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        # What can fail on the user's files does so here, before a run's folder is made.
        if (checkpoint := self.config["ckpt_path"]) is not None:
            self._check_checkpoint(checkpoint)
        self.datamodule.prepare_data()
        self.datamodule.setup("fit")
        if getattr(self.datamodule, "has_test_set", False):
            self.datamodule.test_dataloader()
        if self.model.is_regression and self.config["qmetric.monitor"] is None:
            self.config["qmetric.monitor"] = "val_r2"
            noise = self.config_init["qmetric"].settings.noise
            self.config_init["qmetric"] = QMetric(**{**self.config["qmetric"], "noise": noise})
        if (self.config["trainer.accelerator"], self.config["trainer.devices"]) == ("auto", 1):
            kwargs["accelerator"] = self.model.default_accelerator
        return super().instantiate_trainer(**kwargs)

    def fit(self) -> None:
        """Train, and then test if the data has a test set."""
        checkpoint, data = self.config["ckpt_path"], self.datamodule
        has_test_set = getattr(data, "has_test_set", is_overridden("test_dataloader", data))
        if self._data_kind == "table" and self.config["qmetric.verbose"]:
            rank_zero_only(print)(data.describe())
        # Lightning's way out of a SIGTERM has the exit status 0, which a scheduler takes for done.
        with _plain_messages(), suppress(SIGTERMException):
            self.trainer.fit(self.model, self.datamodule, ckpt_path=checkpoint, weights_only=True)
            if has_test_set and not self.trainer.received_sigterm:
                self.trainer.test(
                    self.model, self.datamodule, verbose=self.config["qmetric.verbose"]
                )
        if self.trainer.received_sigterm:
            raise SystemExit(EXIT_TERMINATED)

    def restore_data(self, checkpoint: dict[str, Any]) -> None:
        """Give the data the state that it saved, such as a fitted projection."""
        if (state := checkpoint.get(type(self.datamodule).__qualname__)) is not None:
            self.datamodule.load_state_dict(state)
        elif self._data_kind != "class":
            raise ValueError("The checkpoint was trained on other data. Set --data to match it.")

    def _check_checkpoint(self, checkpoint: str) -> None:
        content = read_checkpoint(checkpoint)
        self.restore_data(content)
        saved, own = content["hyper_parameters"], self.model.hparams
        # A model may leave an option out of its hyperparameters while that has its default.
        usual = {n: p.default for n, p in inspect.signature(type(self.model)).parameters.items()}
        if not saved.keys() <= usual.keys() | own.keys():
            raise ValueError(f"{checkpoint} holds another kind of model. Set --model to match it.")
        self.model.on_load_checkpoint(content)
        saved = usual | saved
        for name, value in (usual | dict(own)).items():
            # Both engines share a checkpoint. A new learning rate would be dropped unnoticed.
            if name not in ("engine", "_ansatz_file") and saved.get(name) != value:
                raise ValueError(
                    f"{checkpoint} was trained with {name}={saved.get(name)}, not {value}. Use the "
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
    own = {name for each in signatures for name in each.parameters if name[0] != "_"}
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


def _is_raised_by_parser(error: BaseException) -> bool:
    *_, (frame, _) = walk_tb(error.__traceback__)
    return frame.f_globals["__name__"].startswith("jsonargparse")


def _is_relevant(record: logging.LogRecord) -> bool:
    return not any(line in record.getMessage() for line in _IRRELEVANT_LINES)


def _count(digits: list[int]) -> int:
    # Too few digits are for the DataModule to refuse, in its own terms.
    return max(len(digits), 2)
