"""Faults in how the model is put together: weights in no optimizer, gradients that are cut off."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from qmetric_lightning.layers.layer import call_input
from qmetric_lightning.recording.forward_tap import listen, unlisten
from qmetric_lightning.recording.gradient_reader import optimized_ids
from qmetric_lightning.recording.watcher import BatchResult, Moment, Watcher


class WiringWatcher(Watcher):
    """Looks at the first backward pass of each epoch, since fine-tuning unfreezes layers later."""

    name = "wiring"
    groups = ("Gradients",)

    def open(self, groups: Collection[str]) -> None:
        self._active = self.loop.trains and self.loop.rank == 0
        self._names = {id(p): name for name, p in self.loop.model.named_parameters()}
        self._blocking = [
            (layer, partial(self._note_upstream, layer.name))
            for layer in self.layers
            if self._active and not layer.passes_input_gradients
        ]
        self._upstream: dict[str, dict[int, Tensor]] = {}
        self._has_gradient: dict[str, dict[int, Tensor | bool]] = {}
        self._in_batch = False
        self.start_epoch()

    def start_epoch(self) -> None:
        for layer, listener in self._blocking:
            listen(layer.module, listener)

    def follows_training(self) -> bool:
        return bool(self._blocking)

    def start_batch(self, batch: Any) -> None:
        self._in_batch = True

    def after_backward(self) -> None:
        # Of several backward passes in a batch, any may be the one that reaches a parameter.
        for name, parameters in self._upstream.items():
            found = self._has_gradient.setdefault(name, {})
            for key, parameter in parameters.items():
                reached = parameter.grad is not None and parameter.grad.any()
                found[key] = found.get(key, False) | reached

    def end_batch(self, result: BatchResult) -> None:
        self._in_batch = False
        if self._upstream:
            self._upstream = {}
            self.close()

    def record(self, shares: Sequence[Any], moment: Moment) -> None:
        if not self._active:
            return
        for name, found in self._has_gradient.items():
            blocked = (self._names[key] for key, reached in found.items() if not reached)
            self.ledger.note_layer(name, blocked_parameters=sorted(blocked))
        self._has_gradient = {}
        if moment is not Moment.CHECKPOINT:
            optimized = optimized_ids(self.loop.optimizers())
            for layer in self.layers:
                with self.ledger.measuring([]):
                    trainable = (p for p in layer.parameters() if p.requires_grad and p.numel())
                    missing = [self._names[id(p)] for p in trainable if id(p) not in optimized]
                    if missing != self.ledger.report.layers[layer.name].unoptimized_parameters:
                        self.ledger.note_layer(layer.name, unoptimized_parameters=missing)

    def close(self) -> None:
        for layer, listener in self._blocking:
            unlisten(layer.module, listener)

    def _note_upstream(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any
    ) -> None:
        if not self._in_batch:
            return
        parameters = self._upstream.setdefault(name, {})
        # This runs inside the user's forward pass, which must go on whatever its graph is like.
        with suppress(Exception):
            leaves = _leaves(call_input(args, kwargs))
            parameters |= {id(leaf): leaf for leaf in leaves if id(leaf) in self._names}


def _leaves(tensor: Tensor | None) -> list[Tensor]:
    """The tensors that a backward pass from `tensor` would give a gradient."""
    if tensor is None or not tensor.requires_grad:
        return []
    if tensor.grad_fn is None:
        return [tensor]
    seen, waiting = {tensor.grad_fn}, [tensor.grad_fn]
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return [node.variable for node in seen if hasattr(node, "variable")]
