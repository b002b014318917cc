"""Says once what `accelerate` would save, if the run spends its time in a stock simulator."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from torch import Tensor

from qmetric_lightning.layers.layer import QuantumLayer
from qmetric_lightning.recording.forward_tap import last_call_seconds, listen, unlisten
from qmetric_lightning.recording.layer_watcher import on_the_side
from qmetric_lightning.recording.ledger import log
from qmetric_lightning.recording.watcher import BatchResult, Watcher

PATIENCE = 3.0
"""The seconds in stock layers' forward calls after which a run counts as slow."""
_WORTH_SAYING = 5
_TRIES = 3


class SpeedWatcher(Watcher):
    """It only advises, so nothing of it enters the record."""

    name = "speed"
    groups = ("Circuit",)

    def open(self, groups: Collection[str]) -> None:
        stock = [layer for layer in self.layers if layer.is_stock and self.loop.rank == 0]
        self._listeners = {layer: partial(self._note, layer) for layer in stock}
        self._seconds = 0.0
        self._latest: tuple[QuantumLayer, Tensor, float] | None = None
        for layer, listener in self._listeners.items():
            listen(layer.module, listener)

    def follows_training(self) -> bool:
        return bool(self._listeners)

    def end_batch(self, result: BatchResult) -> None:
        if self._latest and self._seconds >= PATIENCE:
            with suppress(Exception), on_the_side():  # a circuit that cannot be simulated
                self._advise(*self._latest)
            self.close()

    def close(self) -> None:
        for layer, listener in self._listeners.items():
            unlisten(layer.module, listener)
        self._listeners, self._latest = {}, None

    def _note(
        self, layer: QuantumLayer, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any
    ) -> None:
        with suppress(Exception):  # this runs inside the user's forward pass
            seconds = getattr(layer.module, "call_seconds", 0) or last_call_seconds(layer.module)
            self._seconds += seconds
            self._latest = layer, layer.rows(args, kwargs), seconds

    def _advise(self, layer: QuantumLayer, rows: Tensor, stock_seconds: float) -> None:
        circuit, weights = layer.describe(rows), layer.weights().cpu()
        if layer.noise().device:
            return
        outputs, times = circuit.compile_outputs(self.settings.memory_budget), []
        for _ in range(_TRIES):
            start = perf_counter()
            outputs(rows[:, : len(circuit.input_params)].cpu(), weights)
            times.append(perf_counter() - start)
        if stock_seconds >= _WORTH_SAYING * min(times):
            log.warning(
                "A forward call of layer %r takes %.1f ms on its stock simulator. After "
                "qmetric_lightning.accelerate(model) it would take about %.2f ms, and the "
                "backward pass would be faster too.",
                *(layer.name, 1e3 * stock_seconds, 1e3 * min(times)),
            )
