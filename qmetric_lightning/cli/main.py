"""The `qmetric` command: finds the subcommand, and turns a user's mistake into one line."""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from qmetric_lightning.report.result import Result

# Each name has a module `NAME_command` with a `run(argv)`. It is imported only when called,
# because torch, Lightning and Qiskit take seconds to load.
COMMANDS = {
    "train": "train the hybrid or the classical model on MNIST or a table, with every metric",
    "study": "train both models over several seeds and tabulate the results",
    "compare": "put finished runs side by side",
    "report": "print a run's summary and rebuild its HTML page",
    "forecast": "tell how a saved run would score on a device, and at what cost",
    "inspect": "measure and rank circuits without training them",
}
EXIT_MISTAKE = 2
EXIT_INTERRUPTED = 130
EXIT_TERMINATED = 143


def main(argv: Sequence[str] | None = None, *, leading: Sequence[str] = ()) -> None:
    """Run the subcommand that `leading` and `argv` (by default, the command line) name."""
    if argv is None:
        argv = sys.argv[1:]
        # The process is ours. Sweeping the long-lived objects of torch, Lightning and Qiskit
        # again and again while they load, and once more at exit, takes a fifth of a default run.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    arguments = [*leading, *argv]
    command = _parser().parse_args(arguments[:1] or ["--help"]).command
    try:
        import_module(f"qmetric_lightning.cli.{command}_command").run(arguments[1:])
    except (ValueError, OSError, argparse.ArgumentError) as mistake:
        if os.environ.get("QMETRIC_TRACEBACK"):
            raise
        print(f"qmetric {command}: error: {_one_line(str(mistake))}", file=sys.stderr)
        raise SystemExit(EXIT_MISTAKE) from None
    except KeyboardInterrupt:
        print(f"qmetric {command}: interrupted", file=sys.stderr)
        raise SystemExit(EXIT_INTERRUPTED) from None


def outputs_of(options: argparse.Namespace) -> dict[Any, Path]:
    """The files that a command was asked to write, by their form."""
    forms = ("json", "csv", "latex", "html")
    return {form: path for form in forms if (path := getattr(options, form, None))}


def save_outputs(result: "Result", outputs: Mapping[Any, Path]) -> None:
    """Write the result in each of those forms."""
    result.save_all(outputs)
    for path in outputs.values():
        print(f"Wrote {path}")


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    parser = CommandParser(
        prog="qmetric",
        usage="qmetric COMMAND [options]",
        description="Tells why a hybrid quantum-classical network does or does not train.\n\n"
        f"commands:\n{listing}",
        epilog="`qmetric COMMAND --help` lists a command's options.\n"
        "Set QMETRIC_TRACEBACK=1 to see where an error came from.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("qmetric-lightning"))
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the above")
    return parser


def _one_line(message: str) -> str:
    # Messages quote file names and file contents, whose control characters a terminal would obey.
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(message.split()))


class CommandParser(argparse.ArgumentParser):
    """An argument parser that reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_MISTAKE, f"{self.prog}: error: {_one_line(message)}\n")
