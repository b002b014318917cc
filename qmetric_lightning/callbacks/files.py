"""Where a run's report goes, and writing it there."""

import posixpath
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import fsspec
from lightning.pytorch import Trainer

from qmetric_lightning.report.report import load_report


def log_folder(trainer: Trainer) -> str:
    """The run's own folder. With MLflow, `trainer.log_dir` is one folder for all runs."""
    for logger in trainer.loggers:
        if isinstance(folder := getattr(logger, "log_dir", None), str):
            return folder
    if trainer.logger is None:
        return trainer.default_root_dir
    # This is where Lightning puts such a run's checkpoints.
    logger = trainer.logger
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return posixpath.join(logger.save_dir or trainer.default_root_dir, str(logger.name), version)


def holds_training(path: str) -> bool:
    """Whether there is a report at `path` that an evaluation must not replace."""
    if not fsspec.url_to_fs(path)[0].exists(path):
        return False
    with suppress(OSError, ValueError):
        run = load_report(path).run
        return run is not None and bool(run.epochs or run.steps)
    return True


def write_to(path: str, write: Callable[[Path], object]) -> None:
    """Let `write` make the file `path`, which may be on a remote store such as ``s3://``."""
    if "://" not in path:
        write(Path(path))
        return
    with TemporaryDirectory() as folder:
        write(local := Path(folder, "report"))
        store, name = fsspec.url_to_fs(path)
        store.makedirs(posixpath.dirname(name), exist_ok=True)
        store.put_file(str(local), name)
