"""Times a training step against the peers: `python -m benchmarks.training`.

By default it runs the cases that have a target, against the peers that can be the fastest on them.
That takes minutes, most of them TensorCircuit's compiling, which later runs find in a cache.
A peer's gradients must equal ours. The exit status is 1 if they do not, or a target is missed.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import product
from math import inf, nan

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.engines import ENGINES
from benchmarks.families import FAMILIES, VARIANTS
from benchmarks.timing import Case, Timing, measure, measure_python

PAPER, SU2, CONTROLLED = "zz_real_amplitudes", "su2_circular", "controlled_rotations"
CASE_STUDY, CASE_STUDY_STEPS = Case(PAPER, 3, 32), 30 * 13
LEADS = {
    Case(SU2, 16, 32): 9.7,
    Case(SU2, 18, 32): 5,
    Case(SU2, 20, 32): 5,
    Case(SU2, 12, 1): 2,
    Case(SU2, 16, 1): 2,
    Case(PAPER, 12, 32): 5,
    Case(PAPER, 16, 32): 5,
}
"""How many times as long the fastest peer must take. Elsewhere it is 2, as `wanted_lead` says."""
# The variants run on the family on which TensorCircuit comes closest, and compiles soonest.
DEFAULT_CASES = [
    *(Case(CONTROLLED, 8, 32, variant) for variant in VARIANTS),
    Case(CONTROLLED, 12, 1, "Hamiltonian"),
    Case(CONTROLLED, 12, 32, "amplitude encoding"),
    *(Case(CONTROLLED, 16, 32, variant) for variant in ("SamplerQNN", "states", "inference")),
    Case(CONTROLLED, 16, 1),
    Case(CONTROLLED, 8, 32),
    Case("shallow_local", 3, 512),
    Case(PAPER, 3, 512),
    CASE_STUDY,
    *(case for case in LEADS if case.family == SU2),
]
# Beyond these many amplitudes in a batch, an engine takes minutes or too much memory.
REACH = {"default.qubit": 2**17, "lightning.qubit": 2**21, "Qulacs": 2**21, "TensorCircuit": 2**25}

Results = dict[Case, dict[str, Timing]]


def _enters(engine: str, case: Case, all_peers: bool) -> bool:
    is_observed = case.variant not in ("SamplerQNN", "states")
    # The row-by-row simulators come near TensorCircuit only on one row or on a long readout.
    is_near = all_peers or case.batch == 1 or case.variant == "Hamiltonian"
    enters = {
        "ours, CUDA": torch.cuda.is_available(),
        "stock": case == CASE_STUDY,
        "default.qubit": all_peers or case == CASE_STUDY,
        "lightning.qubit": is_observed and is_near,
        "Qulacs": is_observed and is_near and case.variant != "amplitude encoding",
        "TensorCircuit, light cone": case.family == "shallow_local" and not case.variant,
        "TensorCircuit, dense": case.variant == "Hamiltonian" and case.qubits <= 10,
    }
    is_too_slow = engine == "TensorCircuit" and case.variant == "Hamiltonian" and case.qubits > 14
    # TensorCircuit is slow on the paper's family from 16 qubits on.
    reach = "TensorCircuit" if (engine, case.family) == ("lightning.qubit", PAPER) else engine
    fits = 2**case.qubits * case.batch <= REACH.get(reach, inf)
    return enters.get(engine, True) and fits and not is_too_slow


def compare(case: Case, all_peers: bool) -> dict[str, Timing]:
    """The timing of each engine that finishes the case."""
    engines = [engine for engine in ENGINES if _enters(engine, case, all_peers)]
    timings = {name: timing for name in engines if (timing := measure(name, case))}
    ours = timings["ours"].gradients
    for name, timing in timings.items():
        if not np.abs(timing.gradients - ours).max() <= 5e-3 * np.abs(ours).max():
            sys.exit(f"{name}'s gradients differ from ours on {case}.")
    return timings


def fastest_peer(timings: dict[str, Timing]) -> tuple[str, float]:
    """Its name, and the seconds of its step."""
    peers = [(name, t.step) for name, t in timings.items() if not name.startswith("ours")]
    return min(peers, key=lambda peer: peer[1], default=("", nan))


def wanted_lead(case: Case, peer_seconds: float) -> float | None:
    """None for a tiny case, in which torch's own overhead is most of a step."""
    has_target = peer_seconds > 0.5e-3 or (case.variant and case.qubits >= 8)
    return LEADS.get(case, 2 if has_target else None)


def _pace(qubits: int) -> float:
    """Seconds for each amplitude and gate."""
    case = Case(SU2, qubits, 32)
    return measure("ours", case).step / 2**qubits / len(case.workload().ops)


def other_targets(results: Results) -> Iterator[tuple[str, float, str, float]]:
    """Each one's name, measured value, and limit."""
    for qubits in (18, 20, 22):
        name = f"{SU2}: time for each amplitude and gate at {qubits} qubits / at 16"
        yield name, _pace(qubits) / _pace(16), "≤", 2
    ours, empty = measure_python(CASE_STUDY)
    name = f"3 qubits: a step without its kernel ({ours * 1e6:.0f} µs) / an empty autograd.Function"
    yield name, ours / empty, "≤", 1.5
    if small := results.get(CASE_STUDY):
        ours, jax = small["ours"], small["TensorCircuit"]
        yield "3 qubits: stock / ours", small["stock"].step / ours.step, "≥", 1500
        yield "3 qubits: default.qubit / ours", small["default.qubit"].step / ours.step, "≥", 10
        runs = [timing.first + CASE_STUDY_STEPS * timing.step for timing in (ours, jax)]
        yield (
            "3 qubits, 30 epochs with compiling: ours / TensorCircuit",
            runs[0] / runs[1],
            "≤",
            0.5,
        )
    peaks = [measure("ours", Case(PAPER, 16, 32, reps=reps)).peak_bytes for reps in (30, None)]
    yield "16 qubits: peak memory at 30 repetitions / at 3", peaks[0] / peaks[1], "≤", 1.5
    yield "20 qubits: peak GB", measure("ours", Case(SU2, 20, 32)).peak_bytes / 1e9, "≤", 4
    long = measure("ours", Case(PAPER, 8, 1, reps=60))  # 1,008 gates
    yield "1,000 gates: seconds to build, compile and step", long.first, "≤", 0.5


def _verdict(value: float, relation: str, limit: float) -> list[str]:
    is_met = value >= limit if relation == "≥" else value <= limit
    return [f"{relation} {limit}", "met" if is_met else "MISSED"]


def lead_rows(results: Results, engines: list[str]) -> Iterator[list[str]]:
    for case, timings in results.items():
        fastest, seconds = fastest_peer(timings)
        lead, wanted = seconds / timings["ours"].step, wanted_lead(case, seconds)
        yield [
            *(case.family, case.variant, str(case.qubits), str(case.batch)),
            *(f"{timings[e].step * 1e3:.4g}" if e in timings else "" for e in engines),
            ", ".join(f"{timings[e].peak_bytes / 1e6:.0f}" for e in ("ours", fastest) if e),
            f"{lead:.1f}" if fastest else "",
            *(_verdict(lead, "≥", wanted) if wanted and fastest else ("", "")),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grid", action="store_true", help="run all peers on a grid of cases")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--qubits", nargs="+", type=int, default=[3, 8, 12, 16])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 512])
    parser.add_argument("--variants", nargs="+", choices=["", *VARIANTS], default=[""])
    options = vars(parser.parse_args())
    axes = {name: options[name] for name in ("families", "qubits", "batches", "variants")}
    is_grid = options["grid"] or any(own != parser.get_default(name) for name, own in axes.items())
    cases = [Case(*cell) for cell in product(*axes.values())] if is_grid else DEFAULT_CASES

    results = {case: compare(case, all_peers=is_grid) for case in cases}
    engines = [name for name in ENGINES if any(name in timings for timings in results.values())]
    head = "Family", "Variant", "Qubits", "Batch", *engines, "Peak MB: ours, fastest peer", "Lead"
    tables = {head: list(lead_rows(results, engines))}
    if not is_grid:
        tables["Target", "Measured"] = [
            [name, f"{value:.4g}", *_verdict(value, *limit)]
            for name, value, *limit in other_targets(results)
        ]
    console = Console(width=400)
    console.print("Milliseconds a step. The lead is the fastest peer's time over ours.")
    for head, rows in tables.items():
        table = Table(*head, "Wanted", "Result", box=box.MARKDOWN)
        for row in rows:
            table.add_row(*row)
        console.print(table)
    sys.exit(any(row[-1] == "MISSED" for rows in tables.values() for row in rows))


if __name__ == "__main__":
    main()
