"""`qmetric report RUN`: print a saved run's summary and rebuild its HTML page."""

from pathlib import Path

from qmetric_lightning.cli.main import COMMANDS, CommandParser


def run(argv: list[str]) -> None:
    """Run the command with the arguments that follow its name."""
    parser = CommandParser(prog="qmetric report", description=COMMANDS["report"])
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder or its qmetric.json")
    parser.add_argument(
        "--html",
        type=Path,
        metavar="FILE",
        help="where to write the page (default: beside the JSON)",
    )
    options = parser.parse_args(argv)

    # After parsing, so that --help answers at once.
    from qmetric_lightning.report.html import render_html
    from qmetric_lightning.report.outputs import check_outputs, write_output
    from qmetric_lightning.report.report import load_report
    from qmetric_lightning.report.storage import find_report
    from qmetric_lightning.report.views.terminal import print_report

    given = options.run
    source = find_report(given.with_suffix(".json") if given.suffix == ".html" else given)
    page = options.html or source.with_suffix(".html")
    report = load_report(source)
    check_outputs("Report", {"html": page})
    print_report(report)
    print(f"Wrote {write_output('Report', 'html', page, render_html(report))}")
