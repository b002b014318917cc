"""Layers and weights in plain lists and dictionaries, into which torch does not look."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn


class Unlisted(NamedTuple):
    """The attribute `name` of the submodule `owner`, and the layers or weights in it."""

    owner: str
    name: str
    items: Any

    @property
    def values(self) -> list[Any]:
        return list(self.items.values() if isinstance(self.items, dict) else self.items)


def find_unlisted(model: nn.Module) -> list[Unlisted]:
    """The containers that hold only layers, or only weights, with some that the model lacks."""
    known = {id(part) for part in (*model.modules(), *model.parameters())}
    containers = (
        Unlisted(owner, name, items)
        for owner, module in model.named_modules()
        for name, items in vars(module).items()
        if type(items) in (list, tuple, dict)
    )
    return [
        found
        for found in containers
        if any(all(isinstance(v, kind) for v in found.values) for kind in (nn.Module, nn.Parameter))
        if not known.issuperset(map(id, found.values))
    ]


@contextmanager
def all_listed(model: nn.Module) -> Iterator[None]:
    """Make those layers submodules for a while, so that they too can be found and replaced."""
    found = [each for each in find_unlisted(model) if isinstance(each.values[0], nn.Module)]
    lists = [nn.ModuleList(each.values) for each in found]
    if lists:
        model.add_module("_unlisted", nn.ModuleList(lists))
    yield
    model._modules.pop("_unlisted", None)
    for each, layers in zip(found, lists, strict=True):
        if list(layers) != each.values:
            is_named = isinstance(each.items, dict)
            items = type(each.items)(zip(each.items, layers, strict=True) if is_named else layers)
            setattr(model.get_submodule(each.owner), each.name, items)
