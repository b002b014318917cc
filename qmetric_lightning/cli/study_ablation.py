"""`qmetric study --ablate`: the hybrid model's ablation, with each seed's own split."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from qmetric_lightning.cli.study_folder import StudyFolder
from qmetric_lightning.cli.study_runs import Job, prepared, resolve_settings
from qmetric_lightning.experiments.ablation.seed_trials import RATE_FACTORS, score_seed
from qmetric_lightning.experiments.jobs import finished_jobs
from qmetric_lightning.experiments.workbench import Workbench
from qmetric_lightning.progress_bar import progress_bar
from qmetric_lightning.recording.batches import batch_size
from qmetric_lightning.report.comparison.ablation_record import SeedScores
from qmetric_lightning.report.comparison.ablation_result import Ablation, checked_margin
from qmetric_lightning.report.outputs import check_outputs
from qmetric_lightning.report.storage import write_atomically

_OUTPUTS: dict[Any, str] = {"html": "ablation.html", "csv": "ablation.csv", "latex": "ablation.tex"}
_PASSED_ON = (
    *("gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches"),
    *("max_steps", "limit_train_batches"),
)
_REFUSED = ("callbacks", "precision", "max_time", "overfit_batches", "limit_val_batches")


def run_ablation(
    options: Namespace,
    folder: StudyFolder,
    arguments: dict[str, list[str]],
    cluster: Callable[[], AbstractContextManager[None]],
) -> None:
    """Score the seeds that the folder lacks, and tabulate them all."""
    if options.seeds < 2:
        raise ValueError("--ablate needs --seeds of 2 or more.")
    margin = checked_margin(options.margin)
    outputs = {form: options.out / name for form, name in _OUTPUTS.items()}
    check_outputs(Ablation.title, outputs)
    files = [options.out / "ablation" / f"seed_{seed}.json" for seed in range(options.seeds)]
    jobs = [Job("hybrid", n, arguments["hybrid"]) for n, f in enumerate(files) if not f.exists()]
    with folder.claimed(resolve_settings(arguments)):
        with prepared(Job("hybrid", 0, arguments["hybrid"])) as cli:
            _trainer_options(cli)
            parts = cli.datamodule.train_dataloader(), cli.datamodule.val_dataloader()
            rows = sum(batch_size(batch) for loader in parts for batch in loader)
        with cluster(), progress_bar("Ablating", len(jobs)) as advance:
            for scores in finished_jobs(_score, jobs, options.jobs):
                write_atomically(files[scores.seed], scores.model_dump_json())
                advance(1)
    ablation = Ablation([_read(file) for file in files], margin, rows)
    ablation.show()
    ablation.save_all(outputs)
    print(f"\nWrote ablation.html, ablation.csv and ablation.tex to {options.out}")


def _score(job: Job) -> SeedScores:
    with prepared(job) as cli:
        options = _trainer_options(cli)
        bench = Workbench(cli.model, cli.datamodule, **options)
        return score_seed(bench, job.seed, RATE_FACTORS, with_baselines=True)


def _trainer_options(cli: Any) -> dict[str, Any]:
    given = {
        name: value
        for name in (*_PASSED_ON, *_REFUSED)
        if (value := cli.config[f"trainer.{name}"]) != cli.parser.get_default(f"trainer.{name}")
    }
    if refused := sorted(given.keys() & _REFUSED):
        raise ValueError(f"--ablate cannot use trainer.{refused[0]}. Leave it out.")
    return {"max_epochs": cli.config["trainer.max_epochs"], **given}


def _read(file: Path) -> SeedScores:
    try:
        return SeedScores.model_validate_json(file.read_bytes())
    except ValidationError as error:
        raise ValueError(
            f"{file} is damaged, or from a newer qmetric-lightning. Delete it to train that seed "
            "again."
        ) from error
