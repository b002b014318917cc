"""The loss around a model's quantum weights: its slices and its curvature."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qmetric_lightning.analysis.batch_loss import BatchLoss, Criterion
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.functional.arguments import Values, as_real
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET
from qmetric_lightning.report.result import Result, View
from qmetric_lightning.report.tables import Table
from qmetric_lightning.report.views.picture import Picture, draw_legend, draw_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_WEIGHTS = 2048
_SLICE_POINTS = 41
# A curvature below this share of the largest is rounding, by the weights' precision.
_FLAT_IN_DOUBLE, _FLAT_IN_SINGLE = 1e-9, 1e-6
_ROUNDING = 1e-11  # and so is one below this share of the loss
_LOSSES_A_ROW = 16  # the time of a row of the Hessian, in that of one loss


@dataclass(frozen=True, eq=False)
class LossLandscape(Result):
    """The loss around the present quantum weights. The classical ones stay as they are."""

    title = "Loss landscape"

    loss: float
    weights: list[str]
    """The name of each row of `hessian`."""
    gradient: Tensor = field(repr=False)
    hessian: Tensor = field(repr=False)
    eigenvalues: Tensor
    """Largest first. Those that are only rounding are 0."""
    directions: dict[str, Tensor] = field(repr=False)
    """Unit vectors: "highest" and "lowest" curvature, "downhill" if there is a slope, "random"."""
    steps: Tensor = field(repr=False)
    """The distances along a direction, in radians, at which `slices` has the loss."""
    _function: BatchLoss = field(repr=False)

    def loss_at(self, offset: Values) -> float:
        """The loss with a flat `offset` added to the quantum weights."""
        flat = as_real(offset, "offset").cpu()
        if flat.shape != self.gradient.shape:
            raise ValueError(
                f"offset must be {len(self.weights)} numbers; got {tuple(flat.shape)}."
            )
        return self._function(flat).item()

    @cached_property
    def slices(self) -> dict[str, Tensor]:
        """The loss at each of `steps` along each of `directions`."""
        units = torch.stack([*self.directions.values()])
        losses = self._losses("Slices", self.steps[:, None] * units[:, None])
        return dict(zip(self.directions, losses, strict=True))

    @cached_property
    def plane(self) -> Tensor:
        """The loss at every second step along the "lowest" (rows) and the "highest" (columns)."""
        across, down = (self.steps[::2, None] * self.directions[n] for n in ("highest", "lowest"))
        return self._losses("Plane", across + down[:, None])

    def _losses(self, title: str, offsets: Tensor) -> Tensor:
        losses, flat = [], offsets.flatten(0, 1)
        with self._function.progress(title, len(flat)) as advance:
            for offset in flat:
                losses.append(self.loss_at(offset))
                advance(1)
        return offsets.new_tensor(losses).view(offsets.shape[:2])

    def lead(self) -> list[str]:
        up, down = int((self.eigenvalues > 0).sum()), int((self.eigenvalues < 0).sum())
        sentences = [
            f"On the ideal circuit the loss is {self.loss:.4g}, with a slope of "
            f"{self.gradient.norm():.3g}. Of the {len(self.weights)} directions of the quantum "
            f"weights, {up} curve up, {down} curve down and "
            f"{len(self.weights) - up - down} are flat."
        ]
        if down:
            sentences.insert(0, "This is no minimum: the loss curves down in some direction.")
        if up:
            rate = 2 / self.eigenvalues[0]
            sentences.append(
                f"Along the highest curvature, plain descent diverges above a rate of {rate:.3g}."
            )
        return sentences

    def tables(self, view: View) -> list[Table]:
        if view == "csv":
            rows: list = [*enumerate(self.eigenvalues.tolist(), 1)]
            return [Table("The Hessian's spectrum", ["Direction", "Eigenvalue"], rows)]
        rows = [
            [name, *map(float, (self.gradient @ unit, unit @ self.hessian @ unit, *loss.aminmax()))]
            for (name, unit), loss in zip(
                self.directions.items(), self.slices.values(), strict=True
            )
        ]
        columns = ["Direction", "Slope", "Curvature", "Least loss", "Most loss"]
        return [Table(f"Slices of ±{self.steps[-1]:.3g} radians", columns, rows)]

    def pictures(self) -> dict[str, list[Picture]]:
        charts = [
            ("Slices", "The loss along straight lines through the weights.", self._draw_slices),
            ("Hessian spectrum", "A value below 0 is a way down.", self._draw_spectrum),
            ("Plane", "The cross marks the present weights.", self._draw_plane),
        ]
        shown = charts if len(self.weights) > 1 else charts[:2]
        return {"Around the weights": [draw_picture(*chart) for chart in shown]}

    def _draw_slices(self, axes: "Axes") -> None:
        for name, losses in self.slices.items():
            axes.plot(self.steps, losses, label=name)
        axes.set(xlabel="distance, radians", ylabel="loss")
        draw_legend(axes)

    def _draw_spectrum(self, axes: "Axes") -> None:
        axes.axhline(0, color="#aab2bd", linewidth=0.8)
        axes.plot(range(1, len(self.weights) + 1), self.eigenvalues, "o", markersize=3)
        axes.set(xlabel="direction", ylabel="eigenvalue")
        axes.locator_params("x", integer=True)

    def _draw_plane(self, axes: "Axes") -> None:
        filled = axes.contourf(self.steps[::2], self.steps[::2], self.plane, 12)
        axes.figure.colorbar(filled, label="loss", fraction=0.2, aspect=12)
        axes.plot(0, 0, "w+")
        axes.set(xlabel="along the highest curvature", ylabel="along the lowest")


def _gives_its_loss(module: nn.Module) -> bool:
    return hasattr(module, "training_step") and getattr(module, "automatic_optimization", True)


@torch.inference_mode(False)
@torch.enable_grad()
def loss_landscape(
    module: nn.Module,
    batch: Any,
    *,
    loss: Criterion | None = None,
    radius: float = torch.pi,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> LossLandscape:
    """The Hessian of the loss over the quantum weights, its spectrum, and slices of the loss.

    All is taken on a copy, in evaluation mode and on the ideal circuit. No device is called.

    Args:
        module: A LightningModule, whose `training_step` gives the loss, or any torch module.
        batch: As `training_step` takes it. With `loss`, the inputs and the targets.
        loss: A function of the module's outputs and the targets, in place of `training_step`.
        radius: How far the slices reach on each side, in radians.
        seed: Of the random direction.
        memory_budget: In bytes, for simulating one layer.

    Raises:
        NotMeasurableError: A layer cannot be simulated, or there are no quantum weights or more
            than 2,048.
    """
    if not isinstance(module, nn.Module) or not (loss or _gives_its_loss(module)):
        raise TypeError(
            f"{type(module).__name__} has no training_step, or optimizes by hand in it. Pass a "
            "torch module and its loss, as in "
            "loss_landscape(model, (inputs, targets), loss=torch.nn.functional.mse_loss)."
        )
    if loss and not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise TypeError("With loss=, batch must be a pair: (inputs, targets).")
    if not 0 < radius < torch.inf:
        raise ValueError(f"radius must be a positive number of radians; got {radius}.")
    function = BatchLoss(module, batch, loss, memory_budget)
    if not 0 < (count := len(function.start)) <= MOST_WEIGHTS:
        raise NotMeasurableError(
            f"The model has {count:,} quantum weights, and a landscape takes 1 to {MOST_WEIGHTS:,}."
        )
    value = function(torch.zeros(count))
    if not value.requires_grad:
        raise NotMeasurableError("The loss has no gradient by the quantum weights: it is detached.")
    gradient, rows = function.derivative(value, create_graph=True), []
    with function.progress("Hessian", count, _LOSSES_A_ROW) as advance:
        for component in gradient:
            rows.append(function.derivative(component))
            advance(1)
    hessian, gradient = torch.stack(rows).double(), gradient.detach().double()
    if not (hessian.isfinite().all() and value.isfinite()):
        raise NotMeasurableError(f"The loss is {value.item():g} here, and has no finite curvature.")
    hessian = (hessian + hessian.T) / 2
    eigenvalues, vectors = torch.linalg.eigh(hessian)
    flat = _FLAT_IN_DOUBLE if function.is_double else _FLAT_IN_SINGLE
    rounding = _ROUNDING * abs(value.item())
    eigenvalues[eigenvalues.abs() <= max(flat * eigenvalues.abs().max(), rounding)] = 0
    random = torch.randn(count, generator=torch.Generator().manual_seed(seed)).double()
    lines = {"highest": vectors[:, -1], "lowest": vectors[:, 0], "downhill": -gradient}
    lines["random"] = random
    units = {name: line / line.norm() for name, line in lines.items() if line.norm()}
    steps = torch.linspace(-radius, radius, _SLICE_POINTS, dtype=torch.float64)
    return LossLandscape(
        value.item(), function.names, gradient, hessian, eigenvalues.flip(0), units, steps, function
    )
