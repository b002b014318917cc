"""Ways to run the user's code that the user's own run cannot notice."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qmetric_lightning.errors import NotMeasurableError

T = TypeVar("T")

# By library and base class, so that none has to be imported. They hold connections, or are large.
_NEVER_COPIED = {
    *("qiskit.Backend", "qiskit.BaseEstimatorV2", "qiskit.BaseSamplerV2", "pennylane.Device"),
    *("lightning.Trainer", "pytorch_lightning.Trainer", "torch.Dataset"),
}
_PLAIN = str, bytes, int, float, complex, type, ModuleType, np.ndarray
_WAYS_OUT = {Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.item, Tensor.__float__}


@contextmanager
def isolated_rng(seed: int | None = None) -> Iterator[None]:
    """Afterwards the global generators of torch, NumPy and `random` are where they were."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    gpus = range(torch.cuda.device_count() * torch.cuda.is_initialized())
    with torch.random.fork_rng(gpus, device_type="cuda"):
        try:
            if seed is not None:
                # torch.manual_seed would also seed the GPUs that start later.
                for generator in (torch.default_generator, *torch.cuda.default_generators):
                    generator.manual_seed(seed)
                np.random.seed(seed)
                random.seed(seed)
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each module is back in its own."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class StayInTorch(TorchFunctionMode):
    """A job for an estimator or a sampler needs numbers, so none can start while these stay in."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _WAYS_OUT:
            raise NotMeasurableError("its values leave torch, perhaps for a quantum device")
        return func(*args, **(kwargs or {}))


def isolated_copy(original: T) -> T:
    """A deep copy that shares primitives, devices, data sets and whatever cannot be copied.

    Unlike with `deepcopy`, a function that closes over a part of the original gets the copy's.
    """
    copies: dict[int, Any] = {}
    seen, waiting = {}, [original]  # holding an object keeps its id
    with isolated_rng(), torch.inference_mode(False):
        while waiting:
            found = waiting.pop()
            if id(found) not in seen and not isinstance(found, _PLAIN):
                seen[id(found)] = found
                waiting += _prepare(found, copies)
        twin = deepcopy(original, copies)
    for key, found in seen.items():
        if isinstance(found, FunctionType) and found.__closure__:
            _bind(copies[key], found, copies)
    return twin


def _bind(twin: Any, function: Any, copies: dict[int, Any]) -> None:
    """Give the twin the function's variables, or their copies."""
    for old, new in zip(function.__closure__, twin.__closure__, strict=True):
        with suppress(ValueError):  # a variable that was never set
            new.cell_contents = copies.get(id(old.cell_contents), old.cell_contents)


def _prepare(found: Any, copies: dict[int, Any]) -> list[Any]:
    """Enter `found` in `copies` if `deepcopy` would get it wrong; else give what it holds."""
    kinds = {f"{str(k.__module__).split('.')[0]}.{k.__name__}" for k in type(found).__mro__}
    if kinds & _NEVER_COPIED:
        copies[id(found)] = found
    elif isinstance(found, Tensor):
        if not found.is_leaf:  # an output that the model kept
            copies[id(found)] = found.detach().clone()
    elif isinstance(found, FunctionType):
        if found.__closure__:
            cells = tuple(CellType() for _ in found.__closure__)
            twin = FunctionType(found.__code__, found.__globals__, None, found.__defaults__, cells)
            twin.__kwdefaults__, copies[id(found)] = found.__kwdefaults__, twin
            vars(twin).update(vars(found))
            _bind(twin, found, {})  # copying may call it, as a network does its `interpret`
    elif type(found) in (list, tuple, set, dict):
        return list(found.values() if isinstance(found, dict) else found)
    elif hasattr(type(found), "__deepcopy__"):
        return [getattr(found, "__dict__", None)]
    else:
        try:
            recipe = found.__reduce_ex__(4)  # arguments and state, then iterators over its items
        except Exception:
            if isinstance(found, nn.Module):
                raise
            # A lock or an open file is shared. A DataLoader starts workers of its own.
            copies[id(found)] = None if "torch._BaseDataLoaderIter" in kinds else found
        else:
            return [*recipe[1:3], *(list(items or ()) for items in recipe[3:5])]
    return []
