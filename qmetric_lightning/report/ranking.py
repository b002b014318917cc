"""Circuits ranked by expressibility: the record, and its tables."""

import math
from collections.abc import Sequence
from typing import ClassVar

from pydantic import BaseModel, JsonValue

from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.report.outputs import FileForm
from qmetric_lightning.report.ranked_circuit import RankedCircuit
from qmetric_lightning.report.ranking_charts import draw_ranked_circuit
from qmetric_lightning.report.result import Result, View
from qmetric_lightning.report.tables import Table, format_cell
from qmetric_lightning.report.views.formatting import (
    BLIND_BINS,
    format_number,
    list_names,
)
from qmetric_lightning.report.views.picture import Picture

_MOST_CIRCUITS_DRAWN = 30
RANK_KEY = "expressibility_kl_haar_bins"
OTHER_KEYS = ("qce", "qcf", "qlr", "qvc", "eee", "qmi")
_SAMPLED_KEYS = (RANK_KEY, "expressibility_kl", "entangling_capability")
_REDUNDANT = "Redundant: the parameters beyond the rank of the quantum Fisher information."
_LIE = "Lie: the dimension of the algebra that the gates generate, of at most 4^qubits − 1."
_SIZES = ("Qubits", "Parameters", "Redundant", "Depth")


class Ranking(Result, BaseModel):
    """What `qmetric inspect` prints and saves."""

    title: ClassVar[str] = "Circuits by expressibility"

    format_version: int = 1
    circuits: list[RankedCircuit]
    """In the order of their ranks."""
    settings: dict[str, JsonValue]
    versions: dict[str, str]

    def lead(self) -> list[str]:
        sampling = "{pairs} pairs of states, {bins} bins, seed {seed}".format_map(self.settings)
        return [
            self._standing(),
            "KL-Haar is how far a circuit's states are from Haar-random ones, which cover all "
            "states evenly. More expressive is not better in itself: the circuits closest to Haar "
            "are the hardest to train when they are wide.",
            f"Measured on {sampling}. Every parameter is uniform in [0, 2π).",
        ]

    def pictures(self) -> dict[str, list[Picture]]:
        drawn = self._drawn().items()
        return {heading: draw_ranked_circuit(c) if c.rank else [] for heading, c in drawn}

    def drawings(self) -> dict[str, str]:
        return {heading: c.drawing for heading, c in self._drawn().items() if c.drawing}

    def render(self, form: FileForm) -> str:
        return self.model_dump_json(indent=1) + "\n" if form == "json" else super().render(form)

    def tables(self, view: View) -> list[Table]:
        if view == "csv":
            return [self._full_table()]
        # Only a page is wide enough for more intervals than that of the ranking's own metric.
        ranks = [
            [
                c.rank,
                c.name,
                *(c.cell(key, view == "html" or key == RANK_KEY) for key in _SAMPLED_KEYS),
            ]
            for c in self.circuits
        ]
        sizes = [[c.name, *c.sizes(), c.lie_cell()] for c in self.circuits]
        others = [[c.name, *(c.cell(key, False) for key in OTHER_KEYS)] for c in self.circuits]
        title = "Most expressive first, with 95% intervals"
        return [
            Table(title, ["Rank", "Circuit", *_acronyms(_SAMPLED_KEYS)], ranks, self._notes()),
            Table("Size", ["Circuit", *_SIZES, "Lie"], sizes, [_REDUNDANT, _LIE]),
            Table("Other circuit metrics", ["Circuit", *_acronyms(OTHER_KEYS)], others),
        ]

    def _drawn(self) -> dict[str, RankedCircuit]:
        best = self.circuits[:_MOST_CIRCUITS_DRAWN]
        return {f"{c.rank}. {c.name}" if c.rank else f"Not ranked: {c.name}": c for c in best}

    def _standing(self) -> str:
        """Which circuit is ahead, by how much, and how surely."""
        if not (ranked := [circuit for circuit in self.circuits if circuit.rank]):
            return "No circuit could be ranked. The reasons follow the table."
        first, *rest = ranked
        value = format_cell(first.cell(RANK_KEY, False))
        if not rest:
            return f"{first.name} has a KL-Haar of {value}; lower is more expressive."
        if tied := [circuit.name for circuit in rest if _are_tied(first, circuit)]:
            return (
                f"No circuit is clearly the most expressive. {first.name} comes first, with a "
                f"KL-Haar of {value}. Within sampling error of the first: {list_names(tied)}."
            )
        return (
            f"{first.name} is the most expressive, beyond sampling error: its KL-Haar is {value}, "
            f"against {format_cell(rest[0].cell(RANK_KEY, False))} for the next, {rest[0].name}."
        )

    def _full_table(self) -> Table:
        """Every value, under the keys that programs use."""
        keys, floors = _SAMPLED_KEYS + OTHER_KEYS, _SAMPLED_KEYS[:2]
        rows = [
            [
                *(c.rank, c.name, *c.sizes()),
                *(c.cell(key, True) for key in keys),
                *(c.references.get(key) for key in floors),
                c.lie_cell(),
            ]
            for c in self.circuits
        ]
        columns = ["rank", "circuit", *map(str.lower, _SIZES), *keys]
        columns += [f"{key} floor" for key in floors]
        return Table("Circuits", [*columns, "lie_dimension"], rows)

    def _notes(self) -> list[str]:
        ranked, notes = [circuit for circuit in self.circuits if circuit.rank], []
        if ranked:
            floor = format_number(ranked[0].references[RANK_KEY], 2)
            notes.append(
                "KL-Haar and KL: lower is closer to Haar-random states, whose own KL-Haar is "
                f"{floor} with this many pairs. MW: 0 is no entanglement, 1 the most."
            )
        if blind := [circuit.name for circuit in ranked if circuit.is_too_wide_for_kl]:
            notes.append(f"KL is blind for {list_names(blind)}: {BLIND_BINS}.")
        if len({circuit.qubits for circuit in ranked}) > 1:
            notes.append("The widths differ, and each is set against Haar states of its own width.")
        missing: dict[tuple[str, str], list[str]] = {}
        for circuit in self.circuits:
            if RANK_KEY in circuit.skipped:  # what keeps it from the ranking explains the rest
                missing.setdefault(("rank", circuit.skipped[RANK_KEY]), []).append(circuit.name)
                continue
            for reason in dict.fromkeys(circuit.skipped.values()):
                keys = [key for key, why in circuit.skipped.items() if why == reason]
                missing.setdefault((", ".join(_acronyms(keys)), reason), []).append(circuit.name)
        return notes + [
            f"No {what} for {list_names(names)}. {reason}"
            for (what, reason), names in missing.items()
        ]


def _are_tied(better: RankedCircuit, worse: RankedCircuit) -> bool:
    # The upper margins are sampling error alone. The lower ones add a bias that both values share.
    margins = (c.intervals[RANK_KEY][1] - c.metrics[RANK_KEY] for c in (better, worse))
    return worse.metrics[RANK_KEY] - better.metrics[RANK_KEY] <= math.hypot(*margins)


def _acronyms(keys: Sequence[str]) -> list[str]:
    return [CATALOG[key].acronym if key in CATALOG else key.replace("_", " ") for key in keys]
