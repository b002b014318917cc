"""How often `troubleshoot` mends a mistake, names its stage, and leaves a healthy run alone.

    python -m benchmarks.troubleshooting --cases PATH/cases.py [--only NAME ...]

The file is one for `benchmarks.diagnosis`, whose cases also have `mendable` and
`score(module, fixed, seed)`. `scores.json` beside it has their "broken" and "fixed" scores.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean, median

import torch

from benchmarks.diagnosis import load_cases
from qmetric_lightning import troubleshoot

RECOVERY, SHARE = 0.7, 0.9


def measure(case, scores, verbose):
    module, train, val = case.build(fixed=False, seed=0)
    start = time.process_time()
    result = troubleshoot(module, train, val, max_epochs=case.epochs, progress=False)
    seconds = time.process_time() - start
    if verbose:
        print(result)
    warnings = [finding for finding in result.findings if finding.severity == "warning"]
    row = {"seconds": seconds, "trials": len(result.trials), "changed": bool(result.changes)}
    row |= {"stage": warnings[0].stage if warnings else None, "recovery": 0.0}
    if case.stages and result.model is not None:
        lost = scores["fixed"] - scores["broken"]
        row["recovery"] = (case.score(result.model, False, 0) - scores["broken"]) / lost
    return row | {"remedy": " + ".join(change.code for change in result.changes)}


def share(flags):
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)}" + (f" ({fmean(flags):.0%})" if flags else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=Path, required=True)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--verbose", action="store_true", help="print each case's result")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cases = load_cases(options.cases)
    scores = json.loads(options.cases.with_name("scores.json").read_text())
    if unknown := set(options.only or ()) - cases.keys():
        parser.error(f"there is no case named {', '.join(sorted(unknown))}")

    print("| Case | Mendable | Recovery | First finding | Right stage | Remedy | Trials | CPU s |")
    print("| --- " * 8 + "|")
    rows = []
    for name, case in cases.items():
        if options.only and name not in options.only:
            continue
        try:
            row = measure(case, scores.get(name), options.verbose)
        except Exception as error:  # counts as a miss, and the other cases still run
            row = {"seconds": 0, "trials": 0, "changed": False, "stage": None, "recovery": 0.0}
            row |= {"remedy": f"raised {error!r}", "raised": True}
        rows.append((case, row))
        kind = ("yes" if case.mendable else "no") if case.stages else "healthy"
        print(
            f"| {name} | {kind} | {row['recovery']:.2f} | {row['stage'] or 'none'} "
            f"| {', '.join(case.stages)} | {row['remedy']} "
            f"| {row['trials']} | {row['seconds']:.1f} |",
            flush=True,
        )

    mistakes = [(case, row) for case, row in rows if case.stages]
    healthy = [row for case, row in rows if not case.stages and "raised" not in row]
    mended = [row["recovery"] >= RECOVERY for case, row in mistakes if case.mendable]
    met = "met" if mended and fmean(mended) >= SHARE else "not met"
    seconds = [row["seconds"] for _, row in rows]
    print(
        f"\nRecovered {RECOVERY:.0%} of the lost score: {share(mended)}; target {SHARE:.0%} {met}"
    )
    print(f"First finding at the right stage: {share(r['stage'] in c.stages for c, r in mistakes)}")
    print(f"Healthy runs that were changed: {share(row['changed'] for row in healthy)}")
    print(f"Healthy runs with a warning: {share(row['stage'] is not None for row in healthy)}")
    print(f"Cases that raised: {share('raised' in row for _, row in rows)}")
    print(f"CPU seconds a case: median {median(seconds):.1f}, most {max(seconds):.1f}")


if __name__ == "__main__":
    main()
