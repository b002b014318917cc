"""Other starting weights, drawn as the user drew theirs."""

import math

import torch
from scipy.stats import ks_2samp
from torch import Tensor, nn

from qmetric_lightning.layers.discovery import find_nested_layers
from qmetric_lightning.layers.isolation import isolated_copy, isolated_rng
from qmetric_lightning.layers.layer import flat_copy

_REFERENCE_VALUES = 256


def default_modules(model: nn.Module) -> list[str]:
    """The trainable classical layers whose weights look like a draw of `reset_parameters`.

    The others were set on purpose, or trained before, and another seed would not change them.
    """
    with isolated_rng(0):
        return [name for name, module in model.named_modules() if _looks_default(module)]


@torch.no_grad()
def redraw(model: nn.Module, defaults: list[str]) -> None:
    """Draw new weights for the circuits and the `defaults`, from the global generator.

    A circuit's keep their mean and spread, so a start at zero stays one.
    """
    for name in defaults:
        model.get_submodule(name).reset_parameters()  # type: ignore[operator]
    for layer in find_nested_layers(model):
        for weight in layer.parameters():
            if weight.requires_grad and weight.numel() > 1:
                mean, reach = float(weight.mean()), math.sqrt(3) * float(weight.std())
                weight.uniform_(mean - reach, mean + reach)


def _looks_default(module: nn.Module) -> bool:
    own = list(module.parameters(recurse=False))
    if not (own and hasattr(module, "reset_parameters") and all(p.requires_grad for p in own)):
        return False
    present, twin, draws = _values(module), isolated_copy(module), []
    for _ in range(math.ceil(_REFERENCE_VALUES / max(len(present), 1))):
        twin.reset_parameters()  # type: ignore[operator]
        draws.append(_values(twin))
    fresh = torch.cat(draws)
    is_within = 0 < present.abs().max() <= 1.5 * fresh.abs().max()
    return bool(is_within and ks_2samp(present, fresh, method="asymp").pvalue > 1e-4)


def _values(module: nn.Module) -> Tensor:
    values = flat_copy(module.parameters(recurse=False))
    return values[:: 1 + len(values) // 4096].real.double()
