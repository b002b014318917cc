"""Puts a copy's bare QNodes on the simulator, as `CircuitModule`s where their weights allow it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.circuit_module import CircuitModule
from qmetric_lightning.layers.engine import Engine
from qmetric_lightning.layers.output_noise import OutputNoise
from qmetric_lightning.layers.pennylane import interception
from qmetric_lightning.layers.pennylane.bare_qnode import BareQNodeLayer
from qmetric_lightning.layers.pennylane.qnode_simulator import QNodeSimulator
from qmetric_lightning.layers.pennylane.quantum_call import parameter_of


@dataclass(frozen=True)
class _StandIn:
    """The submodule `name` answers the calls that run one circuit on views of `parameters`."""

    name: str
    identity: object
    parameters: list[nn.Parameter]


class _CopySimulator(QNodeSimulator):
    """Never falls back on a device or on sampling."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.owner: Any = None
        self.earlier: Engine | None = None
        """That of `accelerate`, if the original was given to it."""
        self.stand_ins: dict[str, _StandIn] = {}
        """By the variable that holds the QNode."""
        self.was_called = False
        self._matches: dict[int, tuple[Any, bool]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _CopySimulator, (self.engine,), {"owner": self.owner, "stand_ins": self.stand_ins}

    def __call__(
        self, qnode: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_fresh: bool = False
    ) -> Any:
        self.was_called = True
        plan, tensors = self.plan(qnode, args, kwargs, is_fresh) if self.stand_ins else (None, ())
        given = {id(parameter) for tensor in tensors for parameter in parameter_of(tensor)}
        for stand_in in self.stand_ins.values():
            if plan and given == set(map(id, stand_in.parameters)):
                if id(plan) not in self._matches:
                    self._matches[id(plan)] = plan, plan.reading.identity == stand_in.identity
                if not self._matches[id(plan)][1]:
                    raise NotMeasurableError(
                        f"The gates of {stand_in.name!r} change between calls."
                    )
                rows = plan.reading.roles.rows(tensors)
                return plan.results(self.owner.get_submodule(stand_in.name)(rows).flatten(1))
        return super().__call__(qnode, args, kwargs, is_fresh)

    def drop_stand_ins(self) -> None:
        """Be a bare QNode again, which tells of its own noise, but still runs on the simulator."""
        for stand_in in self.stand_ins.values():
            delattr(self.owner, stand_in.name)
        self.stand_ins, self.has_declined = {}, True

    def _say(self, qnode: Any, text: str) -> None:
        """A copy is not the user's run."""


@contextmanager
def simulated_qnodes(
    model: nn.Module,
    layers: Sequence[BareQNodeLayer],
    memory_budget: int,
    reasons: dict[str, str],
    noiseless: dict[str, str],
) -> Iterator[None]:
    """A context for the copy's first run.

    `reasons` gets those of the layers that get no module, and `noiseless` too if they had noise.
    """
    owners = {layer.owner for layer in layers}
    # The model's own route catches a QNode that could not be seen before it was called.
    for owner in owners | {model}:
        if not isinstance(route := interception.route_of(owner), _CopySimulator):
            simulator = _CopySimulator(Engine(memory_budget, ignore_noise=True))
            simulator.earlier = route and route.engine
            interception.set_route(owner, simulator)
    try:
        for layer in layers:
            layer.attach()
        yield
    finally:
        for layer in layers:
            layer.detach()
    if model not in owners and not interception.route_of(model).was_called:
        interception.remove_route(model)
    for layer in layers:
        try:
            _add_stand_in(layer, memory_budget)
        except NotMeasurableError as error:
            reasons[layer.name] = str(error)
            if _may_be_noisy(layer):
                noiseless[layer.name] = str(error)


def _noise_of(layer: BareQNodeLayer) -> OutputNoise:
    """The original's: `accelerate` may have got the QNode's owner, or else the QNode itself."""
    own, simulator = layer.configured_noise(), getattr(layer.qnode, "simulator", None)
    engine = layer.simulator.earlier or (simulator and simulator.engine)
    return engine.simulated(own) if engine else own


def _may_be_noisy(layer: BareQNodeLayer) -> bool:
    try:
        noise = _noise_of(layer)
    except NotMeasurableError:  # it has channels that cannot be read
        return True
    return bool(noise.device) or noise.is_sampled


def _add_stand_in(layer: BareQNodeLayer, memory_budget: int) -> None:
    circuit, owner, parameters = layer.describe(), layer.owner, layer.parameters()
    simulator, places = layer.simulator, layer.weight_places()
    call, _ = layer.last_call()
    plan, _ = simulator.plan(call.qnode, call.args, call.kwargs, call.is_fresh)
    if (
        plan is None
        or plan.reading.circuit.input_params != circuit.input_params
        or isinstance(owner, nn.Sequential)
    ):
        raise NotMeasurableError(f"Layer {layer.name!r} does more than run its circuit.")
    weights = [call.tensors[index] for index in plan.reading.roles.weights]
    counts = {len(places), len(circuit.weight_params), sum(p.numel() for p in parameters)}
    if len(counts) > 1 or not (weights and all(map(parameter_of, weights))):
        raise NotMeasurableError(f"Layer {layer.name!r} does not get whole parameters as they are.")
    in_order = [
        circuit.weight_params[at] for at in sorted(range(len(places)), key=places.__getitem__)
    ]
    variable = layer.name.rpartition(".")[2]
    name = f"{variable}_simulated" if hasattr(owner, variable) else variable
    held = {f"weight_{index}" if index else "weight": p for index, p in enumerate(parameters)}
    with torch.inference_mode(False):
        module = CircuitModule(
            replace(circuit, weight_params=in_order),
            held,
            memory_budget=memory_budget,
            own_noise=_noise_of(layer),
        )
    owner.add_module(name, module.train(owner.training))
    simulator.owner = owner
    simulator.stand_ins[variable] = _StandIn(name, plan.reading.identity, parameters)
