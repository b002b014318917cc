"""`qmetric study`: both models over several seeds, and the paper's Tables 3 to 5."""

import argparse
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qmetric_lightning.cli.config_files import MODELS
from qmetric_lightning.cli.main import CommandParser
from qmetric_lightning.cli.train_arguments import expand_arguments

_OUTPUTS: dict[Any, str] = {"html": "study.html", "csv": "study.csv", "latex": "study.tex"}
_PER_RUN = ("--model", "--seed_everything", "--trainer.default_root_dir")


def run(argv: list[str]) -> None:
    """Train the runs that the study's folder lacks, and tabulate them all."""
    options, shared = _parser().parse_known_args(argv)
    if options.seeds < 1 or options.jobs == 0:
        raise ValueError("--seeds and --jobs must be at least 1.")
    arguments = {model: _arguments_for(model, shared) for model in MODELS}

    # A table's range follows the hybrid's encoding, and both models must get the same inputs.
    ranges = [each for each in arguments["hybrid"] if each.startswith("--data.input_range=")]
    arguments["classical"] = [*arguments["classical"], *ranges[-1:]]

    # Imported late, so that --help does not wait seconds for torch.
    from rich.console import Console
    from rich.progress import Progress

    from qmetric_lightning.cli.study_folder import StudyFolder
    from qmetric_lightning.cli.study_runs import Job, resolve_settings, train
    from qmetric_lightning.experiments.jobs import finished_jobs
    from qmetric_lightning.report.outputs import check_outputs

    outputs = {form: options.out / name for form, name in _OUTPUTS.items()}
    check_outputs("Comparison", outputs)
    folder = StudyFolder(options.out)
    arguments = {model: [*folder.former_defaults(), *own] for model, own in arguments.items()}
    if options.ablate:
        from qmetric_lightning.cli.study_ablation import run_ablation

        with _termination_as_interrupt():
            return run_ablation(options, folder, arguments, lambda: _cluster(options.dask))
    seeds = range(options.seeds)
    wanted = [Job(model, seed, arguments[model]) for seed in seeds for model in MODELS]
    with _termination_as_interrupt(), folder.claimed(resolve_settings(arguments)):
        if jobs := [job for job in wanted if not folder.is_finished(job.model, job.seed)]:
            with _cluster(options.dask), Progress(console=Console(stderr=True)) as progress:
                done = len(wanted) - len(jobs)
                bar = progress.add_task("Training", total=len(wanted), completed=done)
                for job, files in finished_jobs(train, jobs, options.jobs):
                    folder.store(job.model, job.seed, files)
                    progress.advance(bar)
    _tabulate(options.out, {m: [folder.run_path(m, seed) for seed in seeds] for m in MODELS})


def _parser() -> argparse.ArgumentParser:
    parser = CommandParser(
        prog="qmetric study",
        description="Train the hybrid and the classical model on the same splits, once for each "
        "seed, and write the paper's Tables 3 to 5. Repeat the command to continue a study.",
        epilog="Every other option goes to `qmetric train`: --paper, --config, --data, --data.*, "
        "--trainer.*, --qmetric.*, and --model.* for both models. --hybrid.* and --classical.* "
        "set one model's options, as in --hybrid.ansatz_reps 2.",
        allow_abbrev=False,
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the study's folder")
    parser.add_argument("--seeds", type=int, default=10, metavar="N", help="seeds 0 to N-1 (10)")
    parser.add_argument(
        "--jobs", type=int, default=-1, metavar="N", help="runs at once (all cores)"
    )
    parser.add_argument("--dask", metavar="ADDRESS", help="run on the cluster of this scheduler")
    parser.add_argument(
        "--ablate", action="store_true", help="ask instead whether the hybrid's circuit matters"
    )
    parser.add_argument(
        "--margin", type=float, default=0.02, help="the change that --ablate calls the same (0.02)"
    )
    return parser


def _arguments_for(model: str, shared: list[str]) -> list[str]:
    """The shared arguments with this model's own as --model.*, and without the other's."""
    own, keep = [f"--model={model}"], True
    for argument in shared:
        if argument.startswith("--"):
            if (name := argument.partition("=")[0]) in _PER_RUN:
                raise ValueError(f"A study sets {name} itself. Leave it out.")
            section, _, rest = argument[2:].partition(".")
            keep = section == model or section not in MODELS
            argument = f"--model.{rest}" if section == model else argument
        if keep:
            own.append(argument)
    return expand_arguments(own)


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Treat a scheduler's SIGTERM as Ctrl-C, after which joblib ends its workers too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def _cluster(address: str | None) -> Iterator[None]:
    if address is None:
        yield
        return
    from joblib import parallel_config

    try:
        from distributed import Client
    except ImportError as error:
        raise ValueError(
            "--dask needs Dask here and on the workers: pip install distributed"
        ) from error
    with Client(address), parallel_config(backend="dask"):
        yield


def _tabulate(out: Path, runs: dict[str, list[Path]]) -> None:
    from qmetric_lightning.report.comparison.side_by_side import compare
    from qmetric_lightning.report.report import load_report
    from qmetric_lightning.report.tables import Table, print_table, write_latex

    comparison = compare(
        *(list(map(load_report, runs[model])) for model in ("hybrid", "classical"))
    )
    tables = comparison.paper_tables()
    for table in (Table("", [], [], comparison.standing), *tables):
        print_table(table)
    csv, latex = comparison.save(out / "study.csv"), out / "study.tex"
    write_latex(tables, latex)
    comparison.save_page(out / "study.html", {"csv": csv, "latex": latex})
    print(f"\nWrote study.html, study.csv and study.tex to {out}")
