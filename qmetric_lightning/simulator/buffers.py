"""Reusable memory for states.

The C allocator hands large freed blocks back to the system, and faulting their pages in again costs
several times more than the arithmetic done on them.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LARGEST_POOL_BYTES = 192 * 2**20
_MOST_SHAPES = 256
_LARGE_BYTES, _CACHE_LINE = 2**22, 64

_Views = dict[Any, Tensor]
_pool: defaultdict[Any, list[_Views]] = defaultdict(list)


class Buffer:
    """An uninitialised `(height, width)` tensor that returns to a pool when the buffer is dropped.

    A view of it is valid only while the buffer is held. Write to it in inference mode.
    """

    __slots__ = ("_free", "_views", "height", "tensor", "width")

    def __init__(self, height: int, width: int, like: Tensor) -> None:
        self._free: list[_Views] | None = None
        # CUDA's allocator is a pool already, and one that knows about streams.
        free = _pool[height, width, like.dtype] if like.is_cpu else []
        try:
            self._views = free.pop()
        except IndexError:
            _limit_pool()
            self._views = {None: _empty(height, width, like)}
        self._free = free
        self.tensor, self.height, self.width = self._views[None], height, width

    def __del__(self) -> None:
        if self._free is not None:
            self._free.append(self._views)

    def blank(self) -> "Buffer":
        """Another buffer of this shape and type."""
        return Buffer(self.height, self.width, self.tensor)

    def view(self, *shape: int, real: bool = False, adjoint: bool = False) -> Tensor:
        """The memory in another shape; if `real`, with real and imaginary parts side by side."""
        key = shape, real, adjoint
        view = self._views.get(key)
        if view is None:
            view = (torch.view_as_real(self.tensor) if real else self.tensor).view(shape)
            view = self._views[key] = view.mH if adjoint else view
        return view


def zeros(height: int, width: int, dtype: torch.dtype) -> Tensor:
    """On the CPU. NumPy asks for huge pages where torch does not, and those fault far less."""
    size = height * width * dtype.itemsize
    if size < _LARGE_BYTES:
        return torch.zeros(height, width, dtype=dtype, device="cpu")
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    aligned = memory[-memory.ctypes.data % _CACHE_LINE :][:size]
    # Not a view, which autograd would not let the caller write to.
    return torch.frombuffer(aligned.data, dtype=dtype).resize_(height, width)


def _empty(height: int, width: int, like: Tensor) -> Tensor:
    is_large = like.is_cpu and height * width * like.itemsize >= _LARGE_BYTES
    return zeros(height, width, like.dtype) if is_large else like.new_empty(height, width)


def _limit_pool() -> None:
    shapes = list(_pool.items())
    idle = sum(
        height * width * dtype.itemsize * len(free) for (height, width, dtype), free in shapes
    )
    if idle > _LARGEST_POOL_BYTES or len(shapes) > _MOST_SHAPES:
        for _, free in shapes:
            free.clear()
        _pool.clear()
