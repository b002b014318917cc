"""Refuses the torch transforms that would take the simulator's outputs for constants.

The methods work in reused buffers and in machine code, which a trace or a wrapped tensor cannot
follow. Their gradients reach torch through an ordinary backward pass alone.
"""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing
from torch.autograd import forward_ad
from torch.func import debug_unwrap
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_TRACED = "be traced (torch.jit.trace, make_fx, torch.export). Run it eagerly, or in torch.compile"
_WRAPPED = (
    "run under a torch.func transform (vmap, grad, jacrev, jvp, functionalize) or vectorize=True. "
    "It takes a batch as it is, and torch.autograd.grad and torch.autograd.functional.jacobian work"
)
_DUAL = "give forward-mode derivatives. Use backward() or torch.autograd.grad"
_WITHOUT_VALUES = "run on fake tensors or on wrapper subclasses. Pass ordinary tensors"
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def require_eager(first: Tensor, second: Tensor | None = None) -> None:
    """Raise unless operations on the tensors simply run, and only reverse mode watches them."""
    # Asking torch whether any transform is on takes a third of the time of finding which.
    is_plain = (
        forward_ad._current_level < 0
        and not (_are_functorch_transforms_active() or _is_tracing() or get_proxy_mode())
        and (type(first) in _PLAIN_TYPES and _has_storage(first))
        and (second is None or (type(second) in _PLAIN_TYPES and _has_storage(second)))
    )
    if not is_plain and (reason := _obstacle((first,) if second is None else (first, second))):
        raise NotImplementedError(f"A simulated quantum layer cannot {reason}.")


def _obstacle(tensors: tuple[Tensor, ...]) -> str | None:
    if torch.jit.is_tracing() or get_proxy_mode() is not None:
        return _TRACED
    for tensor in tensors:
        if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
            return _WITHOUT_VALUES
        if debug_unwrap(tensor) is not tensor:
            return _WRAPPED
        if forward_ad.unpack_dual(tensor).tangent is not None:
            return _DUAL
        try:
            tensor.data_ptr()
        except RuntimeError:  # batched by jacobian(vectorize=True) or is_grads_batched
            return _WRAPPED
    return _WRAPPED if _are_functorch_transforms_active() else None
