"""Circuits ranked by expressibility: the record, and its tables."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, JsonValue

from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.report.privacy import shareable_text
from qmetric_lightning.report.record import Number
from qmetric_lightning.report.tables import Cell, Estimate, Table, with_error
from qmetric_lightning.report.views.formatting import (
    BLIND_BINS,
    bins_are_blind,
    format_number,
    list_names,
)

KIND = "Circuits by expressibility"
RANK_KEY = "expressibility_kl_haar_bins"
OTHER_KEYS = ("qce", "qcf", "qlr", "qvc", "eee", "qmi")
_SAMPLED_KEYS = (RANK_KEY, "expressibility_kl", "entangling_capability")
_SIZES = ("Qubits", "Parameters", "Redundant", "Depth")


class RankedCircuit(BaseModel):
    """One circuit's measurements. The dictionaries are as in a `Report`."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    name: Annotated[str, AfterValidator(shareable_text)]
    rank: int | None = None
    """From 1, the most expressive. None if its expressibility could not be measured."""
    qubits: int
    parameters: int
    depth: int | None = None
    """In standard gates."""
    metrics: dict[str, Number] = {}
    intervals: dict[str, tuple[Number, Number]] = {}
    standard_errors: dict[str, Number] = {}
    references: dict[str, Number] = {}
    skipped: dict[str, str] = {}
    fisher_eigenvalues: list[Number] = []
    """At a random point, largest first."""
    redundant_parameters: int | None = None
    fidelity_counts: list[int] = []
    """The pairs in each bin of equal width."""
    haar_bin_counts: list[int] = []
    """The pairs in each bin of equal Haar probability."""

    @property
    def is_too_wide_for_kl(self) -> bool:
        """Whether its equal-width divergence was measured on blind bins."""
        return bool(self.fidelity_counts) and bins_are_blind(self.qubits, len(self.fidelity_counts))

    def cell(self, key: str, with_interval: bool) -> Cell:
        """A metric for a table."""
        if key not in self.metrics or (key == "expressibility_kl" and self.is_too_wide_for_kl):
            return self.metrics.get(key)
        cell = with_error(self.metrics[key], self.intervals.get(key), self.standard_errors.get(key))
        if isinstance(cell, Estimate) and not with_interval:
            return float(cell.round(cell.value))
        return cell

    def sizes(self) -> list[Cell]:
        """The cells under `_SIZES`."""
        return [self.qubits, self.parameters, self.redundant_parameters, self.depth]


class Ranking(BaseModel):
    """What `qmetric inspect` prints and saves."""

    format_version: int = 1
    circuits: list[RankedCircuit]
    """In the order of their ranks."""
    settings: dict[str, JsonValue]
    versions: dict[str, str]

    def summary_tables(self, with_intervals: bool) -> list[Table]:
        """Tables narrow enough to read. The ranking's own metric always has its interval."""
        ranks = [
            [
                c.rank,
                c.name,
                *(c.cell(key, with_intervals or key == RANK_KEY) for key in _SAMPLED_KEYS),
            ]
            for c in self.circuits
        ]
        sizes = [[c.name, *c.sizes()] for c in self.circuits]
        others = [[c.name, *(c.cell(key, False) for key in OTHER_KEYS)] for c in self.circuits]
        title = "Most expressive first, with 95% intervals"
        return [
            Table(title, ["Rank", "Circuit", *_acronyms(_SAMPLED_KEYS)], ranks, self._notes()),
            Table("Size", ["Circuit", *_SIZES], sizes),
            Table("Other circuit metrics", ["Circuit", *_acronyms(OTHER_KEYS)], others),
        ]

    def full_table(self) -> Table:
        """Every value, under the keys that programs use."""
        keys, floors = _SAMPLED_KEYS + OTHER_KEYS, _SAMPLED_KEYS[:2]
        rows = [
            [
                *(c.rank, c.name, *c.sizes()),
                *(c.cell(key, True) for key in keys),
                *(c.references.get(key) for key in floors),
            ]
            for c in self.circuits
        ]
        columns = ["rank", "circuit", *map(str.lower, _SIZES), *keys]
        return Table("Circuits", columns + [f"{key} floor" for key in floors], rows)

    def _notes(self) -> list[str]:
        ranked, notes = [circuit for circuit in self.circuits if circuit.rank], []
        if ranked:
            floor = format_number(ranked[0].references[RANK_KEY], 2)
            notes.append(
                "KL-Haar and KL: lower is closer to Haar-random states, whose own KL-Haar is "
                f"{floor} with this many pairs. MW: 0 is no entanglement, 1 the most."
            )
            if tied := [c.name for c in ranked[1:] if _are_tied(ranked[0], c)]:
                notes.append(f"Within sampling error of the first: {list_names(tied)}.")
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
