"""How often the findings are right: trains faulty and healthy models and counts the diagnoses.

    python -m benchmarks.calibration [--seeds 100 101 ...] [--kinds ...] [--out DIR]

Each seed gives twelve models with one planted fault each, and twelve healthy ones. With --out,
finished runs are kept and not trained again, so the work can be done in slices.
"""

import argparse
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

from rich.progress import track

from benchmarks.calibration_cases import FAULTS, HEALTHY, Case, draw_case
from qmetric_lightning import Report, load_report
from qmetric_lightning.report.findings.diagnosis import diagnose
from qmetric_lightning.report.storage import save_report
from qmetric_lightning.report.tables import Table, print_table

# The thresholds were fixed on seeds 0 to 7. Change one, and these must be replaced by new ones.
FRESH_SEEDS = (100, 101, 102, 103, 104)
REQUIRED_SHARE_NAMED = 0.95
_INFO_ONLY = ("no_entanglement", "noise_sensitive")


def is_correct(case: Case, report: Report) -> bool:
    """Whether the planted fault was named at its full severity, or a healthy run not warned."""
    found = {(finding.code, finding.severity) for finding in report.findings}
    if not case.is_faulty:
        return all(severity != "warning" for _, severity in found)
    return (case.kind, "info" if case.kind in _INFO_ONLY else "warning") in found


def main(argv: Sequence[str] | None = None) -> int:
    """Run the calibration; the exit status says whether it met its targets."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=FRESH_SEEDS)
    parser.add_argument("--kinds", nargs="+", choices=FAULTS + HEALTHY, default=FAULTS + HEALTHY)
    parser.add_argument("--out", type=Path, help="a folder that keeps each run's report")
    options = parser.parse_args(argv)

    logging.disable(logging.WARNING)
    cases = [draw_case(kind, seed) for kind in options.kinds for seed in options.seeds]
    results = [(case, _report(case, options.out)) for case in track(cases, "Training")]
    print_table(_table(results))
    for case, report in results:
        if not is_correct(case, report):
            found = [f"{finding.severity} {finding.code}" for finding in report.findings]
            print(f"Wrong: {case} got {found}")
    faulty = [is_correct(*result) for result in results if result[0].is_faulty]
    healthy = [is_correct(*result) for result in results if not result[0].is_faulty]
    print(f"Planted faults named: {sum(faulty)} of {len(faulty)}")
    print(f"Healthy runs with a warning: {healthy.count(False)} of {len(healthy)}")
    return 0 if sum(faulty) >= REQUIRED_SHARE_NAMED * len(faulty) and all(healthy) else 1


def _report(case: Case, folder: Path | None) -> Report:
    kept = folder / f"{case.kind}-{case.seed}.json" if folder else None
    if kept and kept.exists():
        report = load_report(kept)
        report.findings = diagnose(report)
        return report
    from benchmarks.calibration_models import train  # slow, and kept runs do not need it

    with warnings.catch_warnings(action="ignore"):
        report = train(case)
    if kept:
        save_report(report, kept)
    return report


def _table(results: list[tuple[Case, Report]]) -> Table:
    rows = []
    for kind in dict.fromkeys(case.kind for case, _ in results):
        runs = [(case, report) for case, report in results if case.kind == kind]
        accuracies = sorted(r.history["val_acc"][-1] for _, r in runs if r.history.get("val_acc"))
        others = {
            finding.code
            for _, report in runs
            for finding in report.findings
            if finding.severity == "warning" and finding.code != kind
        }
        rows.append(
            [
                kind,
                f"{sum(is_correct(*run) for run in runs)} of {len(runs)}",
                f"{accuracies[0]:.2f} to {accuracies[-1]:.2f}" if accuracies else "",
                ", ".join(sorted(others)),
            ]
        )
    return Table("Calibration", ["case", "right", "accuracy", "other warnings"], rows)


if __name__ == "__main__":
    raise SystemExit(main())
