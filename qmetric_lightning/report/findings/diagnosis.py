"""From a saved record to a diagnosis."""

from qmetric_lightning.report.findings import layer_rules, run_rules
from qmetric_lightning.report.findings.plateau_rule import barren_plateau
from qmetric_lightning.report.record import Finding, Record

# Causes come before the symptoms that they bring about.
_LAYER_RULES = (
    layer_rules.output_mismatch,
    layer_rules.not_trained,
    layer_rules.gradient_blocked,
    layer_rules.encoding_wraps,
    layer_rules.dead_parameters,
    barren_plateau,
    layer_rules.collapsed_features,
    layer_rules.shot_noise,
    layer_rules.no_entanglement,
    layer_rules.noise_sensitive,
)
_RUN_RULES = (run_rules.not_finite, run_rules.overfitting)


def diagnose(report: Record) -> list[Finding]:
    """Every finding that the record supports, warnings first.

    While the run's status is "running", it gives only those that are already certain, so each
    can be shown as soon as its code and layer first appear.
    """
    results = [rule(report) for rule in _RUN_RULES]
    results += [rule(report, name) for rule in _LAYER_RULES for name in report.layers]
    return sorted(filter(None, results), key=lambda finding: finding.severity != "warning")
