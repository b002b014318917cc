"""Says which option a parser's error is about, and what the user may have meant."""

import difflib
from collections.abc import Collection, Mapping

# What other tools call them.
_SYNONYMS = {"epochs": "max_epochs", "lr": "learning_rate", "reps": "ansatz_reps"}
_SYNONYMS |= dict.fromkeys(("qubits", "n_qubits", "num_qubits"), "n_components")
_SYNONYMS |= {"label": "target", "test": "test_path", "test_file": "test_path", "sep": "separator"}


def explain_option(
    error: BaseException, given: Mapping[str, object], known: Collection[str]
) -> str:
    """The error's first cause, with the one of the `given` options that it names."""
    words = {word.strip("-'\":").partition("=")[0] for word in str(error).split()}
    named = [name for name in given if {name, _ending(name)} & words]
    # jsonargparse wraps the cause in a list of all the types that it tried.
    while error.__cause__:
        error = error.__cause__
    cause, name = str(error).removesuffix("."), max(named, key=len, default="")
    if name in known or not name:
        is_bare_list = isinstance(value := given.get(name), str) and "," in value.split("[")[0]
        hint = "Write a list as [1,2]." if is_bare_list else "--help lists the options."
    else:
        word = _ending(name).replace("-", "_")
        closest = difflib.get_close_matches(_SYNONYMS.get(word, word), map(_ending, known), 1, 0.7)
        meant = " or ".join(f"--{each}" for each in known if _ending(each) in closest)
        hint = f"Did you mean {meant}?" if meant else "--help lists the options."
    return f"{name}: {cause}. {hint}".removeprefix(": ")


def _ending(name: str) -> str:
    return name.rpartition(".")[2]
