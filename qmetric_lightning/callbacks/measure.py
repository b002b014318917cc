"""What the layer probe asks of each group of metrics that are read from a snapshot."""

from collections.abc import Sequence

from qmetric_lightning.callbacks.ledger import Ledger
from qmetric_lightning.callbacks.settings import Settings
from qmetric_lightning.callbacks.snapshot import Snapshot

NOT_FINITE = "The layer's inputs, weights or outputs are not finite."


class Measure:
    """Enters one group of a layer's values in the ledger."""

    keys: Sequence[str] = ()

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.ledger = ledger
        self.settings = settings

    def each_epoch(self, snapshot: Snapshot) -> None:
        """Measure what is cheap enough for every epoch, and the first time what never changes."""

    def at_end(self, snapshot: Snapshot, *, hurried: bool) -> None:
        """Measure, on the run's last snapshot, what is too costly for every epoch."""
