"""What all PennyLane layers share. Importing this module does not import PennyLane."""

from collections.abc import Hashable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.layers.layer import QuantumLayer
from qmetric_lightning.layers.output_noise import OutputNoise
from qmetric_lightning.layers.pennylane.channels import qnode_noise
from qmetric_lightning.layers.pennylane.quantum_call import QuantumCall, Roles

if TYPE_CHECKING:
    from qmetric_lightning.layers.pennylane.tape_reader import Reading


class QNodeLayer(QuantumLayer):
    """A layer whose circuit is read from a QNode's call, and given up if a later one differs."""

    qnode: Any
    """None until one that is made for each call has been seen."""

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(name, module)
        self._reading: Reading | None = None
        self._compared: Hashable = None

    @property
    def simulator(self) -> Any:
        """The `QNodeSimulator` that answers the layer's calls, or None."""
        return self.qnode.simulator if getattr(type(self.qnode), "is_accelerated", False) else None

    @property
    def is_stock(self) -> bool:
        return self.simulator is None

    def describe(self, inputs: Tensor | None = None) -> LayerCircuit:
        if self._reading:
            self._compare(self._reading.call.again(), self._reading.roles)
        return super().describe(inputs)

    def noise(self) -> OutputNoise:
        own = self.configured_noise()
        if self.qnode is not None and self.simulator and not self.simulator.has_declined:
            with suppress(NotMeasurableError):  # its channels are not read yet
                return self.simulator.engine.simulated(own)
        return own

    def configured_noise(self) -> OutputNoise:
        if self._reading is None:
            return OutputNoise() if self.qnode is None else qnode_noise(self.qnode)
        from qmetric_lightning.layers.pennylane.noisy_tape import reading_noise

        return reading_noise(self._reading, self.qnode)

    def _read(self, call: QuantumCall, roles: Roles) -> "Reading":
        from qmetric_lightning.layers.pennylane.tape_reader import read_call

        try:
            return read_call(call, roles)
        except NotMeasurableError as error:
            raise NotMeasurableError(self._refusal(str(error))) from None

    def _compare(self, call: QuantumCall, roles: Roles) -> None:
        """Give the description up unless `call` runs the same circuit."""
        if not self._reading or call.key in (self._compared, self._reading.call.key):
            return
        self._compared = call.key
        try:
            if self._read(call, roles).identity != self._reading.identity:
                self._description = self._refusal("its gates change from call to call")
        except NotMeasurableError as error:
            self._description = str(error)

    def _refusal(self, reason: str) -> str:
        return f"The PennyLane circuit of layer {self.name!r} cannot be read: {reason.rstrip('.')}."
