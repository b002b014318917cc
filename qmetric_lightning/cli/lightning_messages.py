"""Lightning's and jsonargparse's messages, cut down to what a command's user can act on."""

import argparse
import difflib
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lightning.pytorch.utilities.exceptions import MisconfigurationException

_LOGGERS = ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.seed")
_IRRELEVANT_LINES = re.compile("Tip:|Seed set to|TPU available: False")
_IRRELEVANT_WARNINGS = (
    ".*does not have many workers",  # the data is a tensor in memory
    ".*LeafSpec.* is deprecated",  # between Lightning and torch
    ".*smaller than the logging interval",  # every epoch's values are logged regardless
    ".*dirpath has changed from",  # a resumed run gets a new folder
)
# jsonargparse buries the cause among the types that it tried.
_TYPE_TRIALS = re.compile(
    r"^.*(Union subtypes|Subtypes:|Errors:|NoneType'>$|Given value type|Expected a path but"
    r"|Given value: (Namespace|NestedArg)|Problem with given class_path).*$|^ *- ",
    re.MULTILINE,
)
_HINTS = {
    r"Expected a <class '(tuple|list)'>|Sequence": "Write a list as [1,2], and no value as null.",
    r'"model".*dot import path': "The bundled ones are HybridClassifier and ClassicalClassifier.",
}
_UNKNOWN_OPTION = re.compile(
    r"unrecognized arguments: --([\w.-]+)|accept option '(.+?)'|Option '(.+?)' is not accepted"
)
# What other tools call them.
_SYNONYMS = {
    "epochs": "max_epochs",
    "lr": "learning_rate",
    "qubits": "n_components",
    "n_qubits": "n_components",
    "num_qubits": "n_components",
    "reps": "ansatz_reps",
}


@contextmanager
def plain_messages() -> Iterator[None]:
    """Hold back tips and irrelevant warnings, and raise a wrong option as a short ValueError."""
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_is_relevant)
    try:
        with warnings.catch_warnings():
            for message in _IRRELEVANT_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    except (MisconfigurationException, argparse.ArgumentError, ValueError) as error:
        raise ValueError(_cause(str(error))) from error
    except RuntimeError as error:
        # The one wrong option that Lightning reports like a fault of the program.
        if str(error).startswith("Early stopping conditioned on"):
            raise ValueError(error) from error
        raise
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(_is_relevant)


def unknown_option(message: str, options: Mapping[str, str]) -> str | None:
    """If `message` is about an unknown option, one that names the closest of `options`.

    Each option maps to the only model that has it, or to "".
    """
    if not (match := _UNKNOWN_OPTION.search(message)):
        return None
    given = match[1] or match[2] or match[3]
    word = given.rpartition(".")[2].replace("-", "_")
    endings = {name: name.rpartition(".")[2] for name in options}
    closest = difflib.get_close_matches(_SYNONYMS.get(word, word), endings.values(), 1, 0.7)
    names = [
        f"--{name}" + (f" (of --model {options[name]})" if options[name] else "")
        for name, ending in endings.items()
        if ending in closest
    ]
    advice = f"Did you mean {' or '.join(names)}?" if names else "--help lists the options."
    return f"{'--' if match[1] else ''}{given} is not an option here. {advice}"


def _is_relevant(record: logging.LogRecord) -> bool:
    return not _IRRELEVANT_LINES.search(record.getMessage())


def _cause(message: str) -> str:
    if not re.search("Union subtypes|Parser key", message):
        return message
    hints = [hint for pattern, hint in _HINTS.items() if re.search(pattern, message, re.DOTALL)]
    cause = re.sub(r'Parser key "(.*?)"', r"\1", _TYPE_TRIALS.sub("", message)).strip()
    return " ".join([f"{cause.removesuffix('.')}.", *hints])
