"""Listens to what a model's modules return within one batch, and traces a training step."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from torchmetrics import Metric, MetricCollection

from qmetric_lightning.inquiry.operation_trace import Tracer
from qmetric_lightning.inquiry.rows import LAST_OUTPUT, input_key, output_key
from qmetric_lightning.layers.layer import QuantumLayer, call_input
from qmetric_lightning.recording.forward_tap import listen, unlisten

_Call = tuple[str, Tensor | None, Tensor]
"""A module's name, and its first input and its output."""

# Wider outputs are no predictions, and copying them would cost.
_WIDEST_OUTPUT = 2**16
_PLAIN_ROWS = QuantumLayer.output_rows
_LAYER_KEYS = input_key(""), output_key("")


class BatchListener:
    """At first it listens to every module. Once a step is traced, few are needed."""

    def __init__(self, model: nn.Module, layers: Sequence[QuantumLayer]) -> None:
        self._layers = {layer.name: layer for layer in layers}
        inside = {part for layer in layers for part in layer.module.modules()}
        for module in model.modules():
            if isinstance(module, Metric | MetricCollection | torch.jit.ScriptModule):
                inside |= set(module.modules())
        self.can_trace = not any(map(_changes_under_tracing, model.modules()))
        self._modules = {
            name: module
            for name, module in model.named_modules()
            if module not in inside
            and not type(module).__name__.endswith("Loss")
            and (self.can_trace or module is model)
        } | {layer.name: layer.module for layer in layers}
        self._listeners = {name: partial(self._note, name) for name in self._modules}
        self._tracing, self._starts = ExitStack(), WeakTensorKeyDictionary()
        self.tracer: Tracer | None = None
        self.calls: list[_Call] = []
        """Of the present batch, in the order in which they returned."""
        self._counts: Counter[str] = Counter()
        self._calls_in_step: Counter[str] = Counter()
        self._is_on = False
        self._copies: dict[str, list[Tensor]] = {}
        self._is_attached = False
        self.attach(True)

    def attach(self, is_needed: bool) -> None:
        """Be in the modules' calls only while needed. Compiled code would notice the change."""
        if is_needed != self._is_attached and (is_needed or self.can_trace):
            self._is_attached = is_needed
            for name, listener in self._listeners.items():
                (listen if is_needed else unlisten)(self._modules[name], listener)

    def start(self, *, trace: bool = False) -> None:
        self.stop()
        self.calls, self._copies, self._is_on = [], {}, True
        self._counts.clear()
        for name in self._modules.keys() - self._listeners.keys() if trace else ():
            self._listeners[name] = partial(self._note, name)
            listen(self._modules[name], self._listeners[name])
        self.tracer = self._tracing.enter_context(Tracer(self._starts)) if trace else None

    def stop(self) -> None:
        self._is_on = False
        if self.tracer:
            self._tracing.close()

    def keep_only(self, names: Collection[str]) -> None:
        """Let go of the other modules, but for the quantum layers."""
        for name in self._listeners.keys() - {*names, *self._layers}:
            unlisten(self._modules[name], self._listeners.pop(name))

    def close(self) -> None:
        self.stop()
        self._layers, self.calls, self._copies, self.tracer = {}, [], {}, None
        self.keep_only(())

    @property
    def model_input(self) -> Tensor | None:
        """What the whole model was called with, or else the first of its modules."""
        whole = [inputs for name, inputs, _ in self.calls if not name]
        return next(iter(whole or [inputs for _, inputs, _ in self.calls]), None)

    def columns(self, rows: int, wanted: Collection[str]) -> dict[str, Tensor]:
        """Copies with an entry for each row: the layers' values, the last output, the `wanted`."""
        columns = {}
        for key, parts in self._copies.items():
            if key.startswith(_LAYER_KEYS):
                # A layer may be called for each row, or on several patches or times of each.
                if len(parts) > 1 and all(len(part) == rows > 1 for part in parts):
                    columns[key] = torch.stack(parts, 1)
                    continue
                whole = parts[0] if len(parts) == 1 else torch.cat(parts)
                length = whole.shape[0]
                if len(parts) in (1, rows) and length % rows == 0 and whole.numel():
                    columns[key] = whole if length == rows else whole.unflatten(0, (rows, -1))
                elif length == 1 and key.startswith(output_key("")):  # it takes no rows
                    columns[key] = whole.expand(rows, -1)
            elif parts[0].shape[0] == rows:
                columns[LAST_OUTPUT] = parts[0]
                if key in wanted:
                    columns[key] = parts[0]
        # So may the whole model, or on parts of the batch.
        last = self.calls[-1][0] if self.calls else ""
        keys = [f"{last}#{call}" for call in range(self._counts[last])]
        if len(keys) > 1 and all(key in self._copies for key in keys):
            parts = [self._copies[key][0] for key in keys]
            if len(parts) == rows and len({part.shape for part in parts}) == 1:
                columns[LAST_OUTPUT] = torch.stack(parts).reshape(rows, -1)
            elif sum(map(len, parts)) == rows and len({part.shape[1:] for part in parts}) == 1:
                columns[LAST_OUTPUT] = torch.cat(parts)
        return columns

    def _note(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        if not self._is_on:
            return
        try:
            if not isinstance(output, Tensor) and isinstance(output, tuple | list | Mapping):
                parts = output.values() if isinstance(output, Mapping) else output
                output = next((p for p in parts if isinstance(p, Tensor) and p.ndim), None)
            if isinstance(output, Tensor):
                self._keep(name, args, kwargs, output)
        except Exception:  # This runs inside the user's forward pass.
            self._is_on, self._copies = False, {}

    def _keep(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], output: Tensor
    ) -> None:
        inputs, key = call_input(args, kwargs), f"{name}#{self._counts[name]}"
        self._counts[name] += 1
        self.calls.append((name, inputs, output))
        tracer = self.tracer if self.tracer and self.tracer.loss is None else None
        shape, copy = output.shape, None
        if layer := self._layers.get(name):
            if tracer:
                tracer.note_layer(name, inputs, output)
                self._calls_in_step[name] = self._counts[name]
            rows = layer.rows(args, kwargs).clone()
            outputs = layer.output_rows(output, count := rows.shape[0]).clone()
            # Not LBFGS's later evaluations.
            if self._counts[name] <= (self._calls_in_step[name] or 1) or count == 1:
                self._copies.setdefault(input_key(name), []).append(rows)
                self._copies.setdefault(output_key(name), []).append(outputs)
            copy = (
                outputs
                if type(layer).output_rows is _PLAIN_ROWS and outputs.shape == shape
                else None
            )
        if (shape or not name) and shape[1:].numel() <= _WIDEST_OUTPUT:
            if tracer:
                tracer.node(output).modules.append(key)
            if copy is None:
                copy = output.detach().to_dense().clone()
            self._copies[key] = [copy if shape else copy[None]]


def _changes_under_tracing(module: nn.Module) -> bool:
    """Compiled code would be compiled again, and attention would leave its fast path."""
    is_compiled = hasattr(module, "_orig_mod") or getattr(module, "_compiler_ctx", None)
    is_compiled = is_compiled or getattr(module, "_compiled_call_impl", None)
    return bool(is_compiled) or (isinstance(module, nn.MultiheadAttention) and not module.training)
