"""Tells why a hybrid quantum-classical network does or does not train."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qmetric_lightning import functional as functional
    from qmetric_lightning import metrics as metrics
    from qmetric_lightning.analysis.effective_dimension import (
        effective_dimension as effective_dimension,
    )
    from qmetric_lightning.analysis.examination import examine as examine
    from qmetric_lightning.analysis.fisher_spectrum import fisher_spectrum as fisher_spectrum
    from qmetric_lightning.analysis.forecast import forecast as forecast
    from qmetric_lightning.analysis.fourier_spectrum import fourier_spectrum as fourier_spectrum
    from qmetric_lightning.analysis.inspection import inspect_circuit as inspect_circuit
    from qmetric_lightning.analysis.lie_dimension import lie_dimension as lie_dimension
    from qmetric_lightning.analysis.loss_landscape import loss_landscape as loss_landscape
    from qmetric_lightning.analysis.plateau import plateau_scan as plateau_scan
    from qmetric_lightning.analysis.quantum_kernel import quantum_kernel as quantum_kernel
    from qmetric_lightning.callbacks import CircuitMonitor as CircuitMonitor
    from qmetric_lightning.callbacks import FeatureSpaceMonitor as FeatureSpaceMonitor
    from qmetric_lightning.callbacks import GradientMonitor as GradientMonitor
    from qmetric_lightning.callbacks import QMetric as QMetric
    from qmetric_lightning.callbacks import TrainingDynamicsMonitor as TrainingDynamicsMonitor
    from qmetric_lightning.experiments.ablation.ablate import ablate as ablate
    from qmetric_lightning.experiments.troubleshooting import troubleshoot as troubleshoot
    from qmetric_lightning.layers.acceleration import accelerate as accelerate
    from qmetric_lightning.layers.description import LayerCircuit as LayerCircuit
    from qmetric_lightning.layers.description import Outcomes as Outcomes
    from qmetric_lightning.quantities.expressibility import (
        entangling_capability as entangling_capability,
    )
    from qmetric_lightning.quantities.expressibility import expressibility_kl as expressibility_kl
    from qmetric_lightning.quantities.expressibility import (
        measure_expressibility as measure_expressibility,
    )
    from qmetric_lightning.recording.plain.watch import watch as watch
    from qmetric_lightning.report.comparison.side_by_side import compare as compare
    from qmetric_lightning.report.report import Report as Report
    from qmetric_lightning.report.report import load_report as load_report

# Names load on first use: torch, Lightning and Qiskit take seconds, which `qmetric --help` spares.
_HOMES = {
    "CircuitMonitor": "callbacks",
    "FeatureSpaceMonitor": "callbacks",
    "GradientMonitor": "callbacks",
    "LayerCircuit": "layers.description",
    "Outcomes": "layers.description",
    "QMetric": "callbacks",
    "Report": "report.report",
    "TrainingDynamicsMonitor": "callbacks",
    "ablate": "experiments.ablation.ablate",
    "accelerate": "layers.acceleration",
    "compare": "report.comparison.side_by_side",
    "effective_dimension": "analysis.effective_dimension",
    "entangling_capability": "quantities.expressibility",
    "examine": "analysis.examination",
    "expressibility_kl": "quantities.expressibility",
    "fisher_spectrum": "analysis.fisher_spectrum",
    "fourier_spectrum": "analysis.fourier_spectrum",
    "forecast": "analysis.forecast",
    "inspect_circuit": "analysis.inspection",
    "lie_dimension": "analysis.lie_dimension",
    "load_report": "report.report",
    "loss_landscape": "analysis.loss_landscape",
    "measure_expressibility": "quantities.expressibility",
    "plateau_scan": "analysis.plateau",
    "quantum_kernel": "analysis.quantum_kernel",
    "watch": "recording.plain.watch",
    "troubleshoot": "experiments.troubleshooting",
}
_SUBPACKAGES = ("functional", "metrics")

__all__ = [*_HOMES, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
