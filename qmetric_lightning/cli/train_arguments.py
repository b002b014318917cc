"""Turns the short forms of `qmetric train` into LightningCLI's own arguments."""

from pathlib import Path

from qmetric_lightning.cli.checkpoints import find_checkpoint, saved_config
from qmetric_lightning.cli.config_files import (
    MODELS,
    given_options,
    model_class_path,
    read_config,
    read_data_option,
)
from qmetric_lightning.cli.data_choice import table_defaults
from qmetric_lightning.cli.main import CommandParser

PAPER_PROTOCOL = ("--data.input_range=null", "--qmetric.features=outputs")


def expand_arguments(argv: list[str]) -> list[str]:
    """Order the arguments from weakest to strongest, with model names and --paper spelled out.

    The order is: the settings of the run being resumed, config files, --paper, other options.
    A table's defaults fill in what none of them sets.

    >>> expand_arguments(["--data.input_range", "[0,1]", "--paper"])[::2]
    ['--data.input_range=null', '--data.input_range']
    """
    parser = CommandParser(prog="qmetric train", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", type=Path, action="append", default=[])
    parser.add_argument("--ckpt_path", type=Path)
    parser.add_argument("--model", action="append", default=[])
    parser.add_argument("--data", action="append", default=[])
    parser.add_argument("--paper", action="store_true")
    short, others = parser.parse_known_args(argv)

    configs, resuming = short.config, []
    if short.ckpt_path is not None:
        checkpoint = find_checkpoint(short.ckpt_path.expanduser().absolute())
        resuming = [f"--ckpt_path={checkpoint}"]
        if saved := saved_config(checkpoint):
            configs = [saved, *configs]
    arguments = [
        *(f"--config={read_config(config.expanduser())}" for config in configs),
        *(f"--model={model_class_path(model)}" for model in short.model),
        *(f"--config={read_data_option(data)}" for data in short.data),
        *(PAPER_PROTOCOL if short.paper else ()),
        *resuming,
        *others,
    ]
    given = given_options(arguments)
    model = given.get("model") or given.get("model.class_path") or MODELS["hybrid"]
    return [*arguments, *table_defaults(given, str(model))]
