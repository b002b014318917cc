"""`qmetric compare`: finished runs side by side."""

import argparse
from pathlib import Path

from qmetric_lightning.cli.main import CommandParser, outputs_of, save_outputs


def run(argv: list[str]) -> None:
    """Print the comparison, and write the forms that were asked for."""
    options = _parser().parse_intermixed_args(argv)

    # Imported late, so that --help does not wait seconds for torch.
    from qmetric_lightning.report.comparison.groups import labelled, load_groups
    from qmetric_lightning.report.comparison.side_by_side import Comparison
    from qmetric_lightning.report.outputs import check_outputs
    from qmetric_lightning.report.tables import Table, print_table

    check_outputs(Comparison.title, outputs := outputs_of(options))
    groups = load_groups(options.runs, pool=not options.each)
    if options.labels:
        named = list(zip(groups, options.labels, strict=False))
        groups = labelled(groups, options.labels, "--labels")
        # The order within a folder is easily mistaken.
        print_table(Table("Labels", ["Label", "Stands for"], [[n, g.label] for g, n in named]))
    comparison = Comparison(groups)
    comparison.show()
    save_outputs(comparison, outputs)


def _parser() -> argparse.ArgumentParser:
    parser = CommandParser(
        prog="qmetric compare",
        description="Put runs side by side. Runs that differ only in their seed share a column, "
        "which shows their median with its 95% interval, or with the range of fewer "
        "than five.",
    )
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="a qmetric.json, a run's folder, or a folder of runs",
    )
    parser.add_argument("--each", action="store_true", help="give each run its own column")
    parser.add_argument("--labels", nargs="+", metavar="NAME", help="name the columns, in order")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one offline page")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write the full-precision values")
    parser.add_argument("--latex", type=Path, metavar="FILE", help="write a booktabs table")
    return parser
