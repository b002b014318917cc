"""A recorder's state in a checkpoint: versioned, and loadable with `weights_only=True`."""

from dataclasses import dataclass
from typing import Any

from qmetric_lightning.recording.ledger import log
from qmetric_lightning.report.migrations import upgrade_state
from qmetric_lightning.report.record import FORMAT_VERSION
from qmetric_lightning.report.report import Report
from qmetric_lightning.report.storage import parse_record


@dataclass(frozen=True)
class SavedState:
    """All that is needed to go on with a run."""

    report: str
    """As JSON, in the format of `qmetric.json`."""
    epoch: int
    """The epoch of the latest training batch, from 1."""
    watchers: dict[str, dict[str, Any]]

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **vars(self)}

    def read_report(self) -> Report:
        return parse_record(self.report, Report, "Its report")


def read_state(saved: dict[str, Any]) -> SavedState | None:
    """The state in `saved`, or None, with a message, if this release cannot use it."""
    try:
        if saved["version"] > FORMAT_VERSION:
            raise ValueError("a newer release wrote it; upgrade qmetric-lightning")
        saved = upgrade_state(saved)
        state = SavedState(saved["report"], saved["epoch"], saved["watchers"])
        state.read_report()
    except (KeyError, TypeError, ValueError) as error:
        log.warning("QMetric cannot read its state in the checkpoint, and starts anew: %s", error)
        return None
    return state
