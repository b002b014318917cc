"""Lets the experiments take a plain torch module, with its loss and its optimizer."""

import re
from collections.abc import Callable
from inspect import signature
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

Loss = Callable[[Any, Any], Tensor]

_EXAMPLE = "loss=nn.CrossEntropyLoss(), optimizer=torch.optim.Adam(model.parameters(), lr=0.03)"


class PlainModule(LightningModule):
    """The usual loop as a LightningModule: ``loss(model(*inputs), targets)``, and one step."""

    def __init__(self, model: nn.Module, loss: Loss, optimizer: Optimizer) -> None:
        super().__init__()
        self.model = model
        # In a tuple, so that a loss which is a module is not taken for the model's last layer.
        self._loss = (loss,)
        self._kind = type(optimizer)
        accepted = signature(self._kind).parameters
        self._defaults = {k: v for k, v in optimizer.defaults.items() if k in accepted}
        groups = optimizer.param_groups
        self._settings = [
            {k: v for k, v in group.items() if k not in ("params", "param_names")}
            for group in groups
        ]
        held = {p: index for index, group in enumerate(groups) for p in group["params"]}
        if held.keys() - set(model.parameters()):
            raise ValueError(
                "The optimizer holds parameters that are not this model's. Make it from "
                "model.parameters(), and put all that is trained into the model."
            )
        self._groups = {name: held.get(p) for name, p in self.named_parameters()}

    def forward(self, *inputs: Any) -> Any:
        return self.model(*inputs)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise TypeError(
                f"A plain module's batches must be (inputs, targets), not a {type(batch).__name__}"
                ". Pass DataLoader(TensorDataset(x, y), batch_size=32), or [(x, y)] for one batch."
            )
        return self._loss[0](self(*batch[:-1]), batch[-1])

    def validation_step(self, batch: Any, batch_idx: int = 0) -> None:
        loss = self._loss[0](self(*batch[:-1]), batch[-1])
        self.log("val_loss", loss, batch_size=len(batch[-1]))

    def configure_optimizers(self) -> Optimizer:
        owned = [(self._group_of(name), p) for name, p in self.named_parameters()]
        groups = [
            {**settings, "params": [p for group, p in owned if group == index]}
            for index, settings in enumerate(self._settings)
        ]
        return self._kind([group for group in groups if group["params"]], **self._defaults)

    def _group_of(self, name: str) -> int | None:
        """Weights that a trial has put into the model are treated as those that they replace."""
        if not name.startswith("model."):
            return 0
        while not (kin := [n for n in self._groups if f"{n}.".startswith(f"{name}.")]):
            name = name.rpartition(".")[0]
        return self._groups[kin[0]]


def as_lightning(module: Any, loss: Loss | None, optimizer: Optimizer | None) -> LightningModule:
    """A LightningModule as it is, and a plain one with its loop."""
    if hasattr(module, "automatic_optimization"):
        if loss is not None or optimizer is not None:
            raise TypeError("A LightningModule has its own loss and optimizer: leave both out.")
        return module
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"module must be a LightningModule or a torch module, not a {type(module).__name__}."
        )
    if not callable(loss) or not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"A {type(module).__name__} is no LightningModule, so pass its loss and its "
            f"optimizer too, as in {_EXAMPLE}."
        )
    has_stepped = any(float(state.get("step", 1)) for state in optimizer.state.values() if state)
    if has_stepped or any(p.grad is not None for p in module.parameters()):
        raise ValueError(
            "This model has gradients or its optimizer has stepped, and trials must start "
            "untrained. Make the model and the optimizer again, and pass those."
        )
    if "initial_lr" in optimizer.param_groups[0]:
        raise ValueError(
            "The optimizer has a scheduler, which trials cannot reach. Pass one without, or a "
            "LightningModule whose configure_optimizers makes both."
        )
    return PlainModule(module, loss, optimizer)


_FOR_A_LOOP = (
    (r"# At the end of __init__", "# Right after `model` is made, before its optimizer"),
    (r"# In configure_optimizers, right", "# Right"),
    (r"your configure_optimizers:\ndef .*\n    (.*)\n.*", r"your optimizer:\n\1"),
    (
        r"your training_step:\ndef .*\n    (.*)\n    return",
        r"your loss, for each `batch`:\n\1\nloss =",
    ),
    (
        r"return \[optimizer\], \[(.*)self\.trainer\.(.*)\]",
        r"scheduler = \1\2  # step it each epoch",
    ),
    (r"# Among the Trainer's arguments", "# In your loop"),
    (r"gradient_clip_val=([\d.]+),", r"torch.nn.utils.clip_grad_norm_(self.parameters(), \1)"),
    (r"max_epochs=(\d+),", r"max_epochs = \1"),
)
# A Sequential would call a new submodule, and a hook on the model must stay inside `forward`.
_NEEDS_A_HOLDER = r"self\.\w+ = torch\.nn\.(?!Parameter)|self\.set_submodule|self\.model\.register_"
_HOLDER = (
    'model = torch.nn.ModuleDict({"model": model})  # to hold what is added\n'
    "model.forward = lambda *x, holder=model: holder.model(*x)\n"
)


def in_plain_words(text: str) -> str:
    """A text about a `PlainModule`, with the user's module called ``model``."""
    return re.sub(r"\bself(\.model)?\b", "model", text)


def in_plain_lines(code: str) -> str:
    """The lines that change a `PlainModule`, as they stand in a script with a plain loop."""
    for pattern, replacement in _FOR_A_LOOP:
        code = re.sub(pattern, replacement, code)
    if not re.search(_NEEDS_A_HOLDER, code):
        return in_plain_words(code)
    start = f"{_FOR_A_LOOP[0][1]}:\n"
    return re.sub(r"\bself\b", "model", code.replace(start, start + _HOLDER))
