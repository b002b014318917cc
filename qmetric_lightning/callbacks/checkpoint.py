"""A monitor's state in a checkpoint: versioned, and loadable with `weights_only=True`."""

from dataclasses import dataclass
from typing import Any

from qmetric_lightning.callbacks.ledger import log
from qmetric_lightning.report.report import Report

STATE_VERSION = 1


@dataclass(frozen=True)
class State:
    """All that is needed to go on with a run."""

    report: str
    """As JSON, in the format of `qmetric.json`."""
    epoch: int
    """The epoch of the latest training batch, from 1."""
    probes: dict[str, dict[str, Any]]

    def to_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, **vars(self)}


def read_state(saved: dict[str, Any]) -> State | None:
    """The state in `saved`, or None, with a message, if this release cannot use it."""
    try:
        if saved["version"] > STATE_VERSION:
            raise ValueError("a newer release wrote it; upgrade qmetric-lightning")
        Report.model_validate_json(saved["report"])
        return State(saved["report"], saved["epoch"], saved["probes"])
    except (KeyError, TypeError, ValueError) as error:
        log.warning("QMetric cannot read its state in the checkpoint, and starts anew: %s", error)
        return None
