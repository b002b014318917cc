"""Which of a bare QNode's tensors are weights, and which of the model's values reach them."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.layer import flat_copy
from qmetric_lightning.layers.pennylane.quantum_call import WEIGHT_NAME, QuantumCall, Roles
from qmetric_lightning.layers.pennylane.weight_sources import source_parameters, source_positions


def watched_roles(
    call: QuantumCall, earlier: tuple[QuantumCall, Roles] | None, has_parameters: bool
) -> Roles:
    """Weights are made of parameters alone. All else is an input.

    If the caller `has_parameters` of its own and none shows, the shapes and names decide.
    """
    try:
        axes = call.batch_axes()
    except NotMeasurableError:
        axes = {}  # reading gives the reason, and the gradients can still be followed
    # Without gradients, as in validation, a tensor does not show what it was computed from.
    known = {earlier[0].labels[index] for index in earlier[1].weights} if earlier else set()
    inputs: list[int] = []
    weights: list[int] = []
    for index, (label, tensor) in enumerate(zip(call.labels, call.tensors, strict=True)):
        is_named = label in known or (tensor.grad_fn is None and WEIGHT_NAME.fullmatch(label))
        is_weight = index not in axes and (is_named or source_parameters(tensor))
        (weights if is_weight or not call.can_replace(index) else inputs).append(index)
    if has_parameters and not weights:
        with suppress(NotMeasurableError):
            # In a call on one row, what has a gradient and no source may be computed from that row.
            guessed = call.guess_roles().weights
            weights = [i for i in guessed if axes or not call.tensors[i].requires_grad]
            inputs = [index for index in inputs if index not in weights]
    roles = Roles(inputs, weights, axes)
    if all(map(call.can_replace, weights)):
        return roles
    from qmetric_lightning.layers.pennylane.tape_reader import read_call

    # The function can reach these without an argument, which does not say that it uses them.
    with suppress(NotMeasurableError):
        used = {p.name.partition("[")[0] for p in read_call(call, roles).circuit.circuit.parameters}
        weights = [i for i in weights if call.can_replace(i) or call.labels[i] in used]
    return Roles(inputs, weights, axes)


class ReachedWeights:
    """The values of parameters that a QNode has got as weights.

    Args:
        named: The only parameter to follow. All of it counts until a call shows otherwise.
        own: The caller's parameters, which tell of a step while the weights' own are unknown.

    Attributes:
        components: Each value's index in `parameters` and flat position, in the circuit's order.
        has_several_sets: Whether two calls got different weights from the same parameters.
        is_untraced: Whether its weights hide their origin, as they do where autograd is off.
    """

    def __init__(self, named: nn.Parameter | None, own: Sequence[nn.Parameter]) -> None:
        self._named, self.own = named, own
        self.parameters: list[nn.Parameter] = [] if named is None else [named]
        self.components = {(0, at): None for p in self.parameters for at in range(p.numel())}
        self.has_several_sets = self.is_untraced = False
        self._tensors: list[Tensor] | None = None
        self._values = self._source_values = torch.zeros(0)
        self._has_stepped = False

    def concerns(self, call: QuantumCall) -> bool:
        """Whether the call gets the named parameter, or the weights that last came from it."""
        return self._named is None or any(
            any(p is self._named for p in source_parameters(tensor))
            or (tensor.grad_fn is None and torch.equal(flat_copy([tensor]), self._values))
            for tensor in call.tensors
        )

    def weights(self) -> Tensor:
        """The last call's. Those that are views of a parameter have followed its steps since."""
        return flat_copy(self.parameters if self._tensors is None else self._tensors)

    def note(self, tensors: Sequence[Tensor]) -> None:
        """Learn from a call's weights."""
        if is_first := self._tensors is None:
            self.components, self.is_untraced = {}, bool(tensors)
        self.is_untraced &= not torch.is_grad_enabled() or any(t.requires_grad for t in tensors)
        self._tensors, values = [tensor.detach() for tensor in tensors], flat_copy(tensors)
        stepping = self.parameters or (self.own if tensors else [])
        has_stepped = not _same(flat_copy(stepping), self._source_values)
        is_other = not is_first and not has_stepped and not _same(values, self._values)
        self.has_several_sets |= is_other and bool(stepping)
        self._has_stepped |= has_stepped and not is_first and bool(self.parameters)
        for tensor in tensors:
            sources = source_parameters(tensor)
            is_known = bool(self.components) and all(self._index(p) is not None for p in sources)
            # A view may move on at any time. The others cost a backward pass to look into.
            if sources and (not is_known or not self._has_stepped or tensor._is_view()):
                self._add(tensor, sources)
        self._values, self._source_values = values, flat_copy(self.parameters or stepping)

    def _add(self, tensor: Tensor, sources: Sequence[nn.Parameter]) -> None:
        for source, positions in zip(sources, source_positions(tensor, sources), strict=True):
            if self._index(source) is None and self._named is None:
                self.parameters = [*self.parameters, source]
            if (index := self._index(source)) is not None:
                self.components |= dict.fromkeys((index, at) for at in positions)

    def _index(self, parameter: nn.Parameter) -> int | None:
        return next((at for at, known in enumerate(self.parameters) if known is parameter), None)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(
        first.nan_to_num(), second.to(first).nan_to_num()
    )
