"""Runs a QNode's calls on the torch simulator, and reads a circuit that changes again."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pennylane as qml
import torch
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError, UnsupportedCircuitError
from qmetric_lightning.layers.description import Outputs
from qmetric_lightning.layers.engine import Engine
from qmetric_lightning.layers.output_noise import OutputNoise
from qmetric_lightning.layers.pennylane.channels import qnode_noise
from qmetric_lightning.layers.pennylane.noisy_tape import reading_noise
from qmetric_lightning.layers.pennylane.quantum_call import QuantumCall
from qmetric_lightning.layers.pennylane.tape_reader import Reading, read_call

logger = logging.getLogger(__name__)

# A reading costs several of PennyLane's own calls, so it must be used more than once.
_MOST_READINGS_IN_A_ROW = 64
_MOST_PLANS = 256
_MOST_QNODES = 32


@dataclass(frozen=True)
class Plan:
    """How to answer the calls that have one key."""

    reading: Reading
    own: OutputNoise
    outputs: Outputs

    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        """All measurements side by side, `(rows, n_out)`."""
        roles = self.reading.roles
        return self.outputs(roles.rows(tensors), roles.flat_weights(tensors))

    @cached_property
    def measurements(self) -> tuple[list[Any], Any]:
        """Those that the function returns, and the lists, tuples and dictionaries around them."""
        return qml.pytrees.flatten(self.reading.returned, is_leaf=is_measurement)

    @cached_property
    def widths(self) -> list[int]:
        """The columns of each measurement. Only probabilities have more than one."""
        qubits = self.reading.circuit.circuit.num_qubits
        return [
            2 ** (len(each.wires) or qubits)
            if isinstance(each, qml.measurements.ProbabilityMP)
            else 1
            for each in self.measurements[0]
        ]

    @cached_property
    def dtype(self) -> torch.dtype:
        """That of the device's results, which does not follow the arguments'."""
        is_lightning = self.reading.call.qnode.device.name.startswith("lightning")
        return torch.get_default_dtype() if is_lightning else torch.float64

    def results(self, outputs: Tensor) -> Any:
        """What the QNode returns for `run`'s outputs."""
        outputs = (outputs if self.reading.roles.axes else outputs.squeeze(0)).to(self.dtype)
        if outputs.shape[-1] == len(self.widths):
            parts = list(outputs.unbind(-1))
        else:
            parts = [part.squeeze(-1) for part in outputs.split(self.widths, -1)]
        return self._pack(parts)

    @cached_property
    def _pack(self) -> Any:
        """Puts a list of results into the structure that the function returns."""
        structure = self.measurements[1]
        if structure.type_ in (list, tuple) and all(each.is_leaf for each in structure.children):
            return structure.type_  # the usual case, several times sooner
        return partial(qml.pytrees.unflatten, structure=structure)


class QNodeSimulator:
    """Called as `simulator(qnode, args, kwargs)`, it gives the QNode's results.

    What it cannot run, it leaves to PennyLane and says so once. Where that would give other
    results than were asked for, it raises.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.has_declined = False
        self._plans: dict[Hashable, Plan | str] = {}
        self._last: dict[int, QuantumCall] = {}  # by the QNode's id
        self._readings_in_a_row = 0
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return QNodeSimulator, (self.engine,)

    def __call__(
        self, qnode: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_fresh: bool = False
    ) -> Any:
        plan, tensors = self.plan(qnode, args, kwargs, is_fresh)
        if plan is None:
            return qml.QNode._impl_call(qnode, *args, **kwargs)
        return plan.results(plan.run(tensors))

    def plan(
        self, qnode: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_fresh: bool = False
    ) -> tuple[Plan | None, Sequence[Tensor]]:
        """The plan for a call, or None if it is left to PennyLane; and the tensors to run it on."""
        if torch._C._are_functorch_transforms_active():
            return self._decline(qnode, "torch.vmap and torch.func cannot follow the simulator")
        if (last := self._last.get(id(qnode))) is None and len(self._last) >= _MOST_QNODES:
            self._last.clear()
        call = self._last[id(qnode)] = QuantumCall(qnode, args, kwargs, last, is_fresh)
        if (plan := self._plans.get(call.key)) is not None:
            self._readings_in_a_row = 0
        elif self._readings_in_a_row >= _MOST_READINGS_IN_A_ROW:
            plan = "the Python values that it uses change at every call. Pass numbers as tensors"
        else:
            self._readings_in_a_row += 1
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            try:
                plan = self._make_plan(call)
            except NotMeasurableError as error:
                plan = str(error)
            self._plans[call.key] = plan
        return self._decline(qnode, plan) if isinstance(plan, str) else (plan, call.tensors)

    def _make_plan(self, call: QuantumCall) -> Plan:
        _require_torch(call)
        if unseen := call.surroundings.unseen:
            raise NotMeasurableError(f"it uses {unseen}, so its gates may change unnoticed")
        if call.qnode.shots.has_partitioned_shots or "shots" in call.kwargs:
            raise NotMeasurableError("it has a shot vector, or gets its shots with the call")
        roles = call.guess_roles()
        rows = next((call.tensors[index].shape[axis] for index, axis in roles.axes.items()), 1)
        reading = read_call(call, roles, rows)
        if reading.has_effects:
            raise NotMeasurableError("it changes Python variables, which the simulator would not")
        if reading.cuts_gradients:
            raise NotMeasurableError("it detaches an angle, which would get a gradient")
        own = reading_noise(reading, call.qnode)
        # Another size of batch, say, gives the same circuit. Channels are no part of that.
        known = (p for p in self._plans.values() if isinstance(p, Plan) and p.own == own)
        same = next(
            (p for p in known if not own.device and p.reading.identity == reading.identity), None
        )
        with torch.inference_mode(False):
            plan = Plan(
                reading, own, same.outputs if same else self.engine.compile(reading.circuit, own)
            )
        if not all(map(is_measurement, plan.measurements[0])):
            raise NotMeasurableError("it returns its measurements in an array. Return a list")
        if own.is_sampled and not self.engine.shots:
            self._say(
                call.qnode, 'gives the infinite-shot limit of {}. To sample, pass shots="own"'
            )
        return plan

    def _decline(self, qnode: Any, reason: str) -> tuple[None, Sequence[Tensor]]:
        noise, engine = qnode_noise(qnode), self.engine
        insists = engine.method or engine.shots or engine.trajectories or engine.noise is not None
        if insists or (engine.ignore_noise and (noise.device or noise.is_sampled)):
            raise UnsupportedCircuitError(
                f"The QNode {qnode_name(qnode)!r} cannot be simulated: {reason.rstrip('.')}."
            )
        self.has_declined = True
        self._say(qnode, f"leaves {{}} to PennyLane, at its own speed: {reason.rstrip('.')}")
        return None, ()

    def _say(self, qnode: Any, text: str) -> None:
        message = text.replace("{}", f"the QNode {qnode_name(qnode)!r}", 1)
        if message not in self._said:
            self._said.add(message)
            logger.warning("accelerate %s.", message)


def is_measurement(value: Any) -> bool:
    return isinstance(value, qml.measurements.MeasurementProcess)


def qnode_name(qnode: Any) -> str:
    return getattr(qnode.func, "__name__", "circuit")


def _require_torch(call: QuantumCall) -> None:
    given, _ = qml.pytrees.flatten((tuple(call.args), dict(call.kwargs)))
    given += [tensor for _, tensor, _ in call.surroundings.variables]
    if call.qnode.interface not in ("auto", "torch") or not any(
        isinstance(v, Tensor) for v in given
    ):
        raise NotMeasurableError("it gets no torch tensors, and the simulator returns them")
