"""A study's folder: its settings, and one subfolder for each finished run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qmetric_lightning.report.storage import REPORT_NAME, write_atomically

SETTINGS_NAME = "study.json"
_FORMAT_VERSION = 1


class StudyFolder:
    """Keeps runs made with one set of `settings`, and refuses a folder that holds any others."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.path = path
        file = path / SETTINGS_NAME
        has_runs = any(path.glob(f"*/seed_*/{REPORT_NAME}"))
        if has_runs:
            _require_same(_read_settings(file), settings, path)
        elif not file.exists() and path.exists() and any(path.iterdir()):
            raise ValueError(f"{path} holds files that are no study's. Give a new or empty folder.")
        else:
            content = {"format_version": _FORMAT_VERSION, "settings": settings}
            write_atomically(file, json.dumps(content, indent=1) + "\n")

    def run_path(self, model: str, seed: int) -> Path:
        return self.path / model / f"seed_{seed}"

    def is_finished(self, model: str, seed: int) -> bool:
        return (self.run_path(model, seed) / REPORT_NAME).is_file()

    def store(self, model: str, seed: int, files: Mapping[str, bytes]) -> None:
        """Save a run's files. The report comes last and at once, for it marks the run finished."""
        folder = self.run_path(model, seed)
        for name, content in files.items():
            if name != REPORT_NAME:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        write_atomically(folder / REPORT_NAME, files[REPORT_NAME].decode())


def _read_settings(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
        is_newer, settings = content["format_version"] > _FORMAT_VERSION, dict(content["settings"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(
            f"{file} is missing or damaged, so the settings of the runs beside it are unknown. "
            "Give another --out."
        ) from error
    if is_newer:
        raise ValueError(f"A newer qmetric-lightning wrote {file}. Upgrade to continue the study.")
    return settings


def _require_same(saved: Mapping[str, Any], settings: Mapping[str, Any], path: Path) -> None:
    # An option that only one side knows came or went with a release, and has its default.
    changes = dict.fromkeys(
        f"{name.partition('/')[2]} was {json.dumps(saved[name])} and is now {json.dumps(value)}"
        for name, value in settings.items()
        if saved.get(name, value) != value
    )
    if changes:
        raise ValueError(
            f"{path} holds a study with other settings: {'; '.join(changes)}. Repeat its "
            "settings to continue it, or give another --out."
        )
