"""How often the diagnosis is right, on training runs with known mistakes and on healthy ones.

    python -m benchmarks.diagnosis --cases cases.py [--seed 0] [--only NAME ...]

The file defines `CASES`, a dictionary of objects with `stages` (where the mistake lies; empty for
a healthy run), `epochs`, and `build(fixed, seed)`, which gives a module and its two loaders.
"""

import argparse
import importlib.util
import logging
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L

from qmetric_lightning import QMetric

FAILING = ("partly", "not_learned")


class TimedQMetric(QMetric):
    """Notes the processor time of all that happens when training ends."""

    seconds = 0.0

    def on_train_end(self, trainer, pl_module):
        start = time.process_time()
        super().on_train_end(trainer, pl_module)
        self.seconds = time.process_time() - start


def load_cases(path):
    spec = importlib.util.spec_from_file_location("diagnosis_cases_file", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    return module.CASES


def run(case, fixed, seed):
    """The report, its warnings, and the seconds that the diagnosis took."""
    module, train, val = case.build(fixed=fixed, seed=seed)
    monitor = TimedQMetric(verbose=False, html=False)
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"))
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            max_epochs=case.epochs,
            accelerator="cpu",
            logger=False,
            callbacks=[monitor],
            default_root_dir=folder,
            **dict.fromkeys(quiet, False),
        )
        trainer.fit(module, train, val)
    report = monitor.report
    return report, [each for each in report.findings if each.severity == "warning"], monitor.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", help="the names of the cases to run")
    parser.add_argument("--no-mended", action="store_true", help="leave the mended runs out")
    parser.add_argument("--reports", type=Path, help="a folder for each run's report")
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")

    right, hidden, alarms, times = [], [], [], {True: [], False: []}
    print("| Case | Expected | Verdict | First warning | Seconds | Result |\n" + "| --- " * 6 + "|")
    for name, case in load_cases(options.cases).items():
        if options.only and name not in options.only:
            continue
        for fixed in (False, True) if case.stages and not options.no_mended else (False,):
            report, found, seconds = run(case, fixed, options.seed)
            outcome, is_faulty = report.verdict.outcome, bool(case.stages) and not fixed
            is_flagged = bool(found) or outcome in FAILING
            times[is_faulty].append(seconds)
            if is_faulty:
                right.append(bool(found) and found[0].stage in case.stages)
                hidden.append(outcome == "learned" or not is_flagged)
                result = "LOOKS HEALTHY" if hidden[-1] else "ok" if right[-1] else "WRONG STAGE"
            else:
                alarms.append(is_flagged)
                result = "FALSE ALARM" if is_flagged else "ok"
            label = f"{name}-mended" if fixed else name
            expected = " or ".join(case.stages) if is_faulty else "healthy"
            first = f"{found[0].code} ({found[0].stage})" if found else ""
            print(
                f"| {label} | {expected} | {outcome} | {first} | {seconds:.2f} | {result} |",
                flush=True,
            )
            if options.reports:
                options.reports.mkdir(parents=True, exist_ok=True)
                (options.reports / f"{label}.json").write_text(report.model_dump_json())

    print("\n| Measure | Result | Target | Met |\n| --- | --- | --- | --- |")
    for measure, values, target, is_met in (
        ("First warning at the right stage", right, "90%", lambda share: share >= 0.9),
        ("Failed runs that look healthy", hidden, "none", lambda share: share == 0),
        ("Healthy and mended runs with an alarm", alarms, "2%", lambda share: share <= 0.02),
    ):
        if values:
            share = sum(values) / len(values)
            result = f"{sum(values)} of {len(values)} ({share:.1%})"
            print(f"| {measure} | {result} | {target} | {'yes' if is_met(share) else 'no'} |")
    for is_faulty, seconds in times.items():
        if seconds:
            kind = "failed" if is_faulty else "healthy"
            result = f"median {statistics.median(seconds):.2f}, most {max(seconds):.2f}"
            print(f"| CPU seconds at the end of a {kind} run | {result} | | |")


if __name__ == "__main__":
    main()
