"""The table of methods, and the choice of the cheapest that can run a job."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError, UnsupportedCircuitError
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.differentiation import (
    Executor,
    differentiable,
    execute,
    wanted_gradients,
)
from qmetric_lightning.simulator.kernel.kernel_method import KernelMethod
from qmetric_lightning.simulator.method import Method, Precision
from qmetric_lightning.simulator.noisy.density import DensityMethod
from qmetric_lightning.simulator.stages.stage_executor import StageMethod

METHODS: dict[str, type[Method]] = {
    "stages": StageMethod,
    "kernel": KernelMethod,
    "density": DensityMethod,
}
"""By the name that `method=` takes. If all refuse a job, the first one's reason is given."""


class Simulation:
    """Runs `job` by the named method or, with None, by the cheapest for each call."""

    def __init__(self, job: SimulationJob, method: str | None, memory_budget: int) -> None:
        if method is not None and method not in METHODS:
            raise ValueError(f"method must be None or one of {list(METHODS)}, but is {method!r}.")
        self._job, self._memory_budget = job, memory_budget
        self._names = list(METHODS) if method is None else [method]
        self._methods: dict[str, Method] = {}
        self._executors: dict[tuple[str, Precision], Executor] = {}
        self._chosen: dict[tuple[torch.dtype, torch.device, int], Executor] = {}
        self._names = self._accepting(job.needs, torch.float32, rows=1)

    def __call__(self, inputs: Tensor, weights: Tensor, real: torch.dtype) -> Tensor:
        job, rows = self._job, inputs.shape[0]
        is_repeated = rows > 1 and not job.rows_differ
        if is_repeated:
            inputs = inputs[:1]
        amplitudes = job.amplitudes(inputs, weights) if job.encodings else None
        executor = self._executor(real, inputs.device, inputs.shape[0])
        fused = getattr(executor, "fused", None)
        per_row, shared = (inputs, weights) if fused else job.term_values(inputs, weights)
        outputs = execute(fused or executor, self, per_row, shared, amplitudes)
        return outputs.repeat(rows, 1) if is_repeated else outputs

    def direct(
        self, inputs: Tensor, weights: Tensor, real: torch.dtype
    ) -> Callable[[Tensor, Tensor], Tensor] | None:
        """For tensors like these, a function that goes straight to machine code, if one can."""
        rows, wanted = inputs.shape[0], wanted_gradients(inputs, weights, None)
        if wanted and (inputs.is_inference() or weights.is_inference()):
            return None
        if not (inputs.dtype == weights.dtype == real and (rows == 1 or self._job.rows_differ)):
            return None
        fused = getattr(self._executor(real, inputs.device, rows), "fused", None)
        return fused and differentiable(fused.prepared(rows, wanted, real), self, wanted)

    def _executor(self, *call: Any) -> Executor:
        return self._chosen.get(call) or self._chosen.setdefault(call, self._choose(*call))

    @property
    def work(self) -> int:
        """Amplitudes × gates of one row."""
        return 2**self._job.num_qubits * max(len(self._job.gates), 1)

    def in_double(self, device: torch.device, rows: int) -> tuple[SimulationJob, Executor]:
        """The job and its executor in float64, from which higher derivatives are taken."""
        return self._job, self._choose(torch.float64, device, rows)

    def _accepting(self, needs: set[str], real: torch.dtype, rows: int) -> list[str]:
        """The methods that accept the job. At least one does, or this raises."""
        names, refusals = [], []
        able = [name for name in self._names if needs <= METHODS[name].supports]
        for name in able:
            try:
                if name not in self._methods:
                    self._methods[name] = METHODS[name](self._job, self._memory_budget)
                self._methods[name].require_memory(real, rows)
                names.append(name)
            except NotMeasurableError as refusal:
                refusals.append(refusal.with_traceback(None))
        if names:
            return names
        name = self._names[0]
        lacking = " or ".join(sorted(needs - METHODS[name].supports))
        reason = f"The method {name!r} does not support {lacking}. Choose among {list(METHODS)}."
        raise refusals[0] if refusals else UnsupportedCircuitError(reason)

    def _cheapest(self, names: list[str], rows: int) -> str:
        methods = {name: self._methods[name] for name in names}
        least = {name: getattr(own, "least_cost", own.cost)(rows) for name, own in methods.items()}
        best, *others = sorted(names, key=least.__getitem__)
        for name in others:
            if least[name] < methods[best].cost(rows) > methods[name].cost(rows):
                best = name
        return best

    def _choose(self, real: torch.dtype, device: torch.device, rows: int) -> Executor:
        name = self._cheapest(self._accepting({device.type}, real, rows), rows)
        key = _, precision = name, Precision(real, device)
        if key not in self._executors:
            with torch.inference_mode(), torch.autocast(device.type, enabled=False):
                self._executors[key] = self._methods[name].executor(precision)
        return self._executors[key]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_executors": {}, "_chosen": {}}


_IN_USE: WeakValueDictionary[Hashable, Simulation] = WeakValueDictionary()
_RECENT: deque[Simulation] = deque(maxlen=16)
_WIDEST_KEPT = 20  # a wider one's tables take tens of megabytes


def shared_simulation(job: SimulationJob, method: str | None, memory_budget: int) -> Simulation:
    """One for all jobs of the same content, while it is in use or among the last few asked for."""
    if "noise" in job.needs:
        return Simulation(job, method, memory_budget)
    key = job.content(), method, memory_budget
    if (simulation := _IN_USE.get(key)) is None:
        simulation = _IN_USE[key] = Simulation(job, method, memory_budget)
    if job.num_qubits <= _WIDEST_KEPT and simulation not in tuple(_RECENT):
        _RECENT.append(simulation)
    return simulation
