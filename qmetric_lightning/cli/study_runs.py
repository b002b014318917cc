"""One run of a study, as a job that any joblib worker can take."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from qmetric_lightning.cli.config_files import flattened
from qmetric_lightning.cli.lightning_cli import TrainingCLI
from qmetric_lightning.cli.study_folder import StudySettings

# Defaults for a run that nobody watches.
_QUIET = (
    "--trainer.enable_progress_bar=false",
    "--trainer.enable_model_summary=false",
    "--trainer.enable_checkpointing=false",
    "--qmetric.verbose=false",
    "--qmetric.html=false",
)


class Job(NamedTuple):
    """A model's name, a seed, and the arguments of `qmetric train` that all seeds share."""

    model: str
    seed: int
    arguments: list[str]


def resolve_settings(arguments: Mapping[str, list[str]]) -> StudySettings:
    """Check each model's arguments and fetch the data; return all that decides the runs."""
    settings = StudySettings({}, {})
    for model, own in arguments.items():
        with _without_announcements():
            cli = TrainingCLI([*_QUIET, *own])
        for name in ("ckpt_path", "trainer.logger", "trainer.fast_dev_run"):
            if cli.config[name] != cli.parser.get_default(name):
                raise ValueError(f"A study starts and logs its own runs. Leave {name} out.")
        if cli.trainer.world_size > 1:
            raise ValueError("A study gives each run one device. Use --jobs for several at once.")
        values = cli.parser.dump(cli.config, format="json", skip_none=False)
        defaults = json.dumps(cli.parser.get_defaults().as_dict(), default=str)
        # A folder's name does not say what is in it. Studies saved with no checksum pass.
        images = {"data.checksum": getattr(cli.datamodule, "checksum", lambda: None)()}
        for options, text in zip(settings, (values, defaults), strict=True):
            options |= {f"{model}/{k}": v for k, v in flattened(json.loads(text) | images)}
            del options[f"{model}/seed_everything"]
    return settings


@contextmanager
def prepared(job: Job, *more: str) -> Iterator[TrainingCLI]:
    """The job's model, data and Trainer, from its seed."""
    with _without_announcements():
        yield TrainingCLI([*_QUIET, *job.arguments, f"--seed_everything={job.seed}", *more])


def train(job: Job) -> tuple[Job, dict[str, bytes]]:
    """Train, and return the run's files by name: a worker may not share the study's disk."""
    with (
        TemporaryDirectory() as scratch,
        prepared(job, f"--trainer.default_root_dir={scratch}") as cli,
    ):
        # The saved config.yaml must repeat the run after the scratch folder has gone.
        cli.config["trainer.default_root_dir"] = None
        cli.fit()
        folder = Path(cli.trainer.log_dir or scratch)
        files = (file for file in folder.rglob("*") if file.is_file())
        return job, {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@contextmanager
def _without_announcements() -> Iterator[None]:
    """Keep each run's lines on its devices and its end from breaking up the progress bar."""
    logger = logging.getLogger("lightning.pytorch")
    before = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(before)
