"""Tells which values of a model's parameters a tensor was taken from."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qmetric_lightning.layers.pennylane.quantum_call import parameter_of

# Autograd's nodes that bring in no other tensor, but for a product, whose factor is looked at.
_OWN_VALUES = re.compile(
    "(Abs|Alias|Atan|Cat|Clamp|Clone|Cos|Div|Exp|Expand|Flip|Index|IndexSelect|Mul|Neg|Permute|Pow"
    "|Remainder|Repeat|ReshapeAlias|Roll|Select|Sigmoid|Sin|Slice|Split|SplitWithSizes|Squeeze"
    r"|Stack|T|Tanh|ToCopy|Transpose|Unbind|UnsafeView|Unsqueeze|View|Add|Sub)Backward\d"
)


def source_parameters(tensor: Tensor) -> list[nn.Parameter]:
    """The parameters that `tensor` is made of, if no data enters it; else none."""
    if viewed := parameter_of(tensor):
        return viewed
    nodes, sources = [tensor.grad_fn] if tensor.grad_fn else [], []
    for node in nodes:
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
            sources.append(leaf)
            continue
        earlier = [each for each, _ in node.next_functions if each is not None]
        if not _OWN_VALUES.fullmatch(node.name()):
            return []
        if len(earlier) < len(node.next_functions):  # an operand that does not train
            factor = (
                getattr(node, "_saved_other", None) if node.name()[:3] in ("Mul", "Div") else None
            )
            factor = getattr(node, "_saved_self", None) if factor is None else factor
            if factor is None or factor.numel() > 1:
                return []
        nodes += [each for each in earlier if each not in nodes]
    return sources


def source_positions(tensor: Tensor, sources: Sequence[nn.Parameter]) -> list[list[int]]:
    """For each of its `source_parameters`, the flat positions that reach `tensor`."""
    if parameter_of(tensor) and sources[0].is_contiguous():
        offset = tensor.storage_offset() - sources[0].storage_offset()
        positions = torch.arange(sources[0].numel())
        return [positions.as_strided(tensor.shape, tensor.stride(), offset).flatten().tolist()]
    if not tensor.requires_grad or tensor.is_leaf:
        return [list(range(source.numel())) for source in sources]
    # Not a number spreads to each value that takes part, even where the slope is 0.
    marks = torch.full_like(tensor, torch.nan)
    with torch.autograd.set_detect_anomaly(False):
        slopes = torch.autograd.grad(tensor, list(sources), marks, retain_graph=True)
    return [slope.flatten().isnan().nonzero().flatten().tolist() for slope in slopes]
