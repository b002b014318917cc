"""A QNode that a module calls with its own parameters, as a quantum layer."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.layers.engine import Engine
from qmetric_lightning.layers.layer import QuantumLayer
from qmetric_lightning.layers.pennylane import interception
from qmetric_lightning.layers.pennylane.call_site import CallSite
from qmetric_lightning.layers.pennylane.qnode_layer import QNodeLayer
from qmetric_lightning.layers.pennylane.quantum_call import QuantumCall, Roles
from qmetric_lightning.layers.pennylane.reached_weights import ReachedWeights, watched_roles

# So many different calls are compared as they happen. Later ones are, once for each measurement.
_MOST_FORMS = 16


class BareQNodeLayer(QNodeLayer):
    """It learns its parameters from the calls that it sees between `attach` and `detach`.

    Args:
        owner: The module that calls the QNode.
        qnode: The QNode; None if it is made anew for each call.
        others: The owner's other QNodes. The calls of an unknown one go to the first layer.
        parameter: Only the calls that this parameter reaches count, whichever module makes them.
    """

    module: CallSite

    def __init__(
        self,
        name: str,
        owner: nn.Module,
        qnode: Any = None,
        others: Sequence[Any] = (),
        parameter: nn.Parameter | None = None,
    ) -> None:
        super().__init__(name, CallSite())
        self.owner, self.qnode = owner, qnode
        self._own, self._all, self._named = qnode, others, parameter
        self._reached = ReachedWeights(parameter, list(owner.parameters(recurse=False)))
        self._roles: dict[Hashable, Roles] = {}
        self._last: tuple[QuantumCall, Roles] | None = None
        self._failure: str | None = None

    @property
    def simulator(self) -> Any:
        return interception.route_of(self.owner) or super().simulator

    @property
    def is_guess(self) -> bool:
        return self.qnode is None and self._named is None and not self._failure

    def attach(self) -> None:
        if self._named is None or "pennylane" in sys.modules:
            interception.start_listening(self)

    def detach(self) -> None:
        interception.stop_listening(self)

    def parameters(self) -> list[nn.Parameter]:
        """Those seen so far.

        Raises:
            NotMeasurableError: The calls have not shown where their weights come from.
        """
        if not self._reached.parameters and (self._failure or self._reached.is_untraced):
            raise NotMeasurableError(
                f"Layer {self.name!r} does not show which parameters are its weights. Name them "
                "with layers=[...]."
            )
        return self._reached.parameters

    def unreached(self, parameter: nn.Parameter) -> set[int]:
        places = self.weight_places()
        reached = {at for index, at in places if self.parameters()[index] is parameter}
        return set(range(parameter.numel())) - reached

    def weight_places(self) -> list[tuple[int, int]]:
        """Each weight's index in `parameters()` and flat position there, in the circuit's order."""
        return list(self._reached.components)

    def last_call(self) -> tuple[QuantumCall, Roles]:
        if self._last is None:
            raise NotMeasurableError(
                self._failure or f"Layer {self.name!r} has not been called yet."
            )
        return self._last

    def weights(self) -> Tensor:
        return self._reached.weights()

    def rows(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        if self._failure:
            raise NotMeasurableError(self._failure)
        return super().rows(args, kwargs)

    def describe(self, inputs: Tensor | None = None) -> LayerCircuit:
        call, roles = self.last_call()
        if self._reached.has_several_sets:
            raise NotMeasurableError(
                f"Layer {self.name!r} is called with several sets of weights. To measure each, "
                "give it a parameter of its own, and name those in layers=[...]."
            )
        self._compare(call.again(), roles)
        return QuantumLayer.describe(self, inputs)

    def accelerate_owner(self, engine: Engine) -> None:
        """Run the owner's calls of any QNode on the simulator. Other callers keep the device."""
        from qmetric_lightning.layers.pennylane.qnode_simulator import QNodeSimulator

        if earlier := interception.route_of(self.owner):
            engine = engine.after(earlier.engine)
        if earlier or engine.draws:
            engine.attach(self.owner)
        interception.set_route(self.owner, QNodeSimulator(engine))

    def listens_to(self, module: nn.Module) -> bool:
        if self._named is None:
            return module is self.owner
        return any(module is each for each in self.owner.modules())

    def before_call(
        self, qnode: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_fresh: bool
    ) -> Callable[[Any], None] | None:
        if self._all and self._own is not self._match(qnode):
            return None
        try:
            if torch._C._are_functorch_transforms_active():
                raise NotMeasurableError("it is called within torch.vmap or torch.func")
            call = QuantumCall(qnode, args, kwargs, self._last and self._last[0], is_fresh)
            if not self._reached.concerns(call):
                return None
            self.qnode = qnode
            return partial(self.module.repeat, self._follow(call), perf_counter())
        except Exception as error:  # the user's run must go on
            self._failure = self._refusal(str(error))
            return partial(self.module.repeat, torch.zeros(0), perf_counter())

    def _match(self, qnode: Any) -> Any:
        """The owner's QNode that `qnode` is, or is a transform of."""
        same = [each for each in self._all if each is qnode]
        return [*same, *(each for each in self._all if each.func is qnode.func), self._all[0]][0]

    def _follow(self, call: QuantumCall) -> Tensor:
        """Learn from the call, and give its rows of input."""
        known = self._roles.get(call.key)
        roles = known or watched_roles(call, self._last, bool(self._reached.own))
        self._reached.note([call.tensors[index] for index in roles.weights])
        self._last = call, roles
        if known is None and len(self._roles) < _MOST_FORMS:
            self._roles[call.key] = roles
            with suppress(NotMeasurableError):
                QuantumLayer.describe(self)
                self._compare(call, roles)
        return roles.rows(call.tensors)

    def _read_circuit(self, inputs: Tensor | None) -> LayerCircuit:
        self._reading = self._read(*self.last_call())
        return self._reading.circuit
