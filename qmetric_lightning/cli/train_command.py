"""`qmetric train`: one run of a bundled model, with every metric."""

import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

from qmetric_lightning.cli.train_arguments import expand_arguments

if TYPE_CHECKING:
    from qmetric_lightning.report.report import Report


def run(argv: list[str]) -> None:
    """Train, and end with the command that shows the run in TensorBoard."""
    arguments = expand_arguments([word for word in argv if word != "--troubleshoot"])
    # Imported late, so that a mistyped model does not wait seconds for its answer.
    from lightning.pytorch.loggers import TensorBoardLogger

    from qmetric_lightning.cli.lightning_cli import TrainingCLI
    from qmetric_lightning.cli.train_troubleshooting import troubleshoot_run, untrained_copy

    cli = TrainingCLI(arguments)
    untrained = untrained_copy(cli) if "--troubleshoot" in argv else None
    cli.fit()
    if untrained is not None and cli.trainer.is_global_zero:
        troubleshoot_run(cli, untrained)
    elif cli.trainer.is_global_zero and (ends := _better_range(cli.config_init["qmetric"].report)):
        # Quoted, because zsh takes bare brackets for a file pattern.
        print('To scale the inputs so, add --data.input_range "[{:g},{:g}]"'.format(*ends))
    boards = [logger for logger in cli.trainer.loggers if isinstance(logger, TensorBoardLogger)]
    if boards and cli.trainer.is_global_zero:
        # The folder of all runs, so that the HParams tab can compare them.
        print(shlex.join([_tensorboard(), "--logdir", str(Path(boards[0].root_dir).absolute())]))


def _better_range(report: "Report") -> tuple[float, float] | None:
    from qmetric_lightning.report.findings.encoding_rules import advised_range

    for finding in report.findings:
        if (finding.code, finding.severity) == ("encoding_wraps", "warning") and finding.layer:
            return advised_range(report, finding.layer)
    return None


def _tensorboard() -> str:
    """The program's name, or its path if the virtual environment is not activated."""
    installed = shutil.which("tensorboard", path=sysconfig.get_path("scripts"))
    return "tensorboard" if installed in (None, shutil.which("tensorboard")) else str(installed)
