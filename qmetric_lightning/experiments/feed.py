"""The batches that copies of a module train on. Trials of one seed get the same ones."""

from collections.abc import Iterable, Iterator, Sized
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader

from qmetric_lightning.layers.isolation import isolated_copy, isolated_rng

_KEPT_BYTES = 2**27
_END = object()
BATCH_HOOKS = "on_before_batch_transfer", "on_after_batch_transfer"


class Feed:
    """A loader's epochs in the order of one seed: each iteration gives the next epoch.

    Collating a batch can cost as much as training on it, so epochs are kept while they are small.
    """

    def __init__(self, loader: Iterable[Any], seed: int) -> None:
        self._loader, self._seed = isolated_copy(loader), seed
        self._kept: list[list[Any]] = []
        self._bytes = self._epoch = 0

    def rewind(self) -> "Feed":
        """Start again with the first epoch."""
        self._epoch = 0
        return self

    def __len__(self) -> int:
        if isinstance(self._loader, Sized):
            try:
                return len(self._loader)
            except TypeError:  # a DataLoader of a stream
                pass
        return sum(1 for _ in self._batches(0))

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that an epoch counts only once it is read: Lightning also just calls iter.
        self._epoch += 1
        for batch in self._batches(self._epoch - 1):
            yield fresh(batch)

    def _batches(self, epoch: int) -> Iterator[Any]:
        if epoch < len(self._kept):
            yield from self._kept[epoch]
            return
        seed, kept = (self._seed * 100_003 + epoch) % 2**32, []
        for owner in (self._loader, getattr(self._loader, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                generator.manual_seed(seed)
            if hasattr(owner, "set_epoch"):  # a DistributedSampler else repeats one order
                owner.set_epoch(self._seed * 100_003 + epoch)  # type: ignore[union-attr]
        with isolated_rng(seed):
            batches = iter(self._loader)
        for index in range(2**31):
            with isolated_rng((seed + 7919 * index) % 2**32):
                batch = next(batches, _END)
            if batch is _END:
                break
            if batch is None:  # a loader's way to have Lightning skip a step
                continue
            if self._bytes < _KEPT_BYTES:
                apply_to_collection(batch, Tensor, self._count)
                kept.append(batch)
            yield batch
        if self._bytes < _KEPT_BYTES and epoch == len(self._kept):
            self._kept.append(kept)

    def _count(self, tensor: Tensor) -> None:
        self._bytes += tensor.numel() * tensor.element_size()


def fresh(batch: Any) -> Any:
    """A copy of the batch's tensors, which the user's step may change in place."""
    return apply_to_collection(batch, Tensor, Tensor.clone)


def loaders(model: Any, train: Any, val: Any) -> tuple[Iterable[Any], Iterable[Any] | None]:
    """Prepare a module and its data as a Trainer does, and give the two loaders.

    `train` is a loader, a DataModule, or None if the module has the loaders.
    """
    source = model if train is None else train if hasattr(train, "train_dataloader") else None
    if source is not None and val is not None:
        raise TypeError("Pass either two loaders or a DataModule, which has its own validation.")
    for owner in dict.fromkeys([source or model, model]):
        owner.prepare_data()
        owner.setup("fit")
    model.configure_model()
    if source is not None:
        if not _defines(source, "train_dataloader"):
            raise TypeError("There is no training data: pass a loader or a DataModule as train.")
        for name in BATCH_HOOKS if source is not model else ():
            if _defines(source, name):  # a Trainer prefers the DataModule's
                vars(model)[name] = partial(_call_hook, source, name, model)
        train = source.train_dataloader()
        val = source.val_dataloader() if _defines(source, "val_dataloader") else None
    if isinstance(val, list | tuple) and all(isinstance(part, DataLoader) for part in val):
        val = val[0] if val else None
    for name, loader in (("train", train), ("val", [] if val is None else val)):
        if not isinstance(loader, Iterable) or isinstance(loader, Iterator | Tensor | str):
            raise TypeError(
                f"{name} must be a DataLoader, or other batches that can be read many times, "
                f"not a {type(loader).__name__}."
            )
    return train, val


def _call_hook(data: Any, name: str, model: Any, *args: Any) -> Any:
    data.trainer = model._trainer
    try:
        return getattr(data, name)(*args)
    finally:
        data.trainer = None


def _defines(owner: Any, method: str) -> bool:
    return not getattr(owner, method).__qualname__.startswith("DataHooks.")
