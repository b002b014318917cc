"""FMCR, EDQFS and QLAD: the shape of the features that a layer makes of the real inputs."""

import math
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from qmetric_lightning import functional
from qmetric_lightning.errors import NO_INPUTS, NotMeasurableError
from qmetric_lightning.layers.description import Outcomes
from qmetric_lightning.quantities.estimate import Estimate, means_over_rows
from qmetric_lightning.quantities.quantity import Measurement, Schedule, quantity
from qmetric_lightning.quantities.snapshot import Snapshot

_KEYS = ("fmcr", "edqfs", "qlad", "qlad_across")
_WORK = 2**33
# The spectrum of a matrix this wide takes about a second.
_MOST_COMPONENTS = 2048
_DRAWN_ROWS = 128
# A count of directions grows with the rows until they are several times as many. If doubling them
# moves it by less than this share, all further rows together move it by less than a tenth.
_SETTLED = 0.04
# On fewer rows, two halves can agree by chance.
_FEWEST_TO_SETTLE = 128


def _of_states(snapshot: Snapshot) -> bool:
    return snapshot.settings.features == "probabilities" and not snapshot.is_opaque


def _columns(snapshot: Snapshot) -> int:
    return 2**snapshot.qubits if _of_states(snapshot) else snapshot.sample.outputs.shape[1]


def _rows(snapshot: Snapshot) -> int:
    rows = _WORK // (snapshot.row_work if _of_states(snapshot) else snapshot.output_work)
    if _columns(snapshot) > _MOST_COMPONENTS:
        rows = min(rows, _MOST_COMPONENTS)
    return (snapshot.affordable_states if _of_states(snapshot) else snapshot.affordable_rows)(rows)


def _cost(snapshot: Snapshot, rows: int) -> float:
    columns = _columns(snapshot)
    side = min(rows, columns)
    simulating = snapshot.state_cost if _of_states(snapshot) else snapshot.output_cost
    # The passes over the features, their scatter matrix, and its eigenvalues.
    return rows * (simulating + columns * (25 + side / 16)) + side**3 / 4


def _features(snapshot: Snapshot, rows: int) -> tuple[Tensor, float]:
    """The first rows' features, and the size that their rounding goes by."""
    if _of_states(snapshot):
        return snapshot.probabilities(rows), 0.0
    if not (snapshot.is_opaque and snapshot.current):
        # Failing this, what the layer itself returned will do, sampling noise and all.
        with suppress(NotMeasurableError):
            outputs = snapshot.function(snapshot.inputs[:rows])
            is_probability = snapshot.is_opaque or isinstance(snapshot.circuit.readout, Outcomes)
            return outputs, float(not is_probability)
    return snapshot.sample.outputs[:rows], 0.0


@quantity("Feature space", Schedule.EPOCHS, *_KEYS, cost=lambda s: _cost(s, _rows(s)))
def feature_shape(snapshot: Snapshot) -> Measurement:
    features, scale = _features(snapshot, rows := _rows(snapshot))
    width, population = snapshot.inputs.shape[1], snapshot.population

    def diversities(part: slice) -> tuple[Tensor, Tensor]:
        group = features[part]
        # A group scatters less about its own mean than all rows do about theirs.
        to_whole = (1 - 1 / population) / (1 - 1 / len(group)) if len(group) > 1 else 1
        return functional.qlad(group), functional.qlad_across(group) * to_whole

    qlad, across = means_over_rows(diversities, rows, population)
    if not width or rows < 2:
        reason = "It takes at least two inputs." if width else NO_INPUTS
        reasons = dict.fromkeys(("fmcr", "edqfs", "qlad_across"), reason)
        return Measurement({"qlad": qlad, **reasons}, {"spectrum": []})
    estimates: dict[str, Estimate | str] = {"qlad": qlad, "qlad_across": across}
    spectrum = functional.feature_spectrum(features, scale=scale)
    if (total := spectrum.sum().item()) == 0:
        estimates |= dict.fromkeys(("fmcr", "edqfs"), "The features are the same for every input.")
        return Measurement(estimates, {"spectrum": []})

    spectra = [spectrum]
    if rows < population:
        spectra += [functional.feature_spectrum(h, scale=scale) for h in features.tensor_split(2)]
    threshold = snapshot.settings.variance_threshold
    ratios = [float(functional.fmcr_from_spectrum(each, width, threshold)) for each in spectra]
    dimensions = [float(functional.edqfs_from_spectrum(each)) for each in spectra]
    fmcr, edqfs = Estimate(ratios[0], rows=rows), Estimate(dimensions[0], rows=rows)
    if least := _lower_bound([width / ratio for ratio in ratios], rows, population):
        fmcr = replace(fmcr, bound=(0, width / least))
    if least := _lower_bound(dimensions, rows, population):
        edqfs = replace(edqfs, bound=(least, math.inf))
    shares = (spectrum / total).tolist() if total > 0 else []
    return Measurement(estimates | {"fmcr": fmcr, "edqfs": edqfs}, {"spectrum": shares})


def _lower_bound(counts: list[float], rows: int, population: float) -> float | None:
    """The least that a count of directions can be on all rows, unless `rows` have settled it.

    `counts` is that of `rows`, and then of each half.
    """
    whole, *halves = counts
    if not halves:
        return None
    step = max(abs(half / whole - 1) for half in halves) * (1 - rows / population)
    if step <= _SETTLED and rows >= _FEWEST_TO_SETTLE:
        return None
    is_still_growing = all(half < (1 - 2 * _SETTLED) * whole for half in halves)
    return whole if is_still_growing else min(counts)


def _drawn_rows(snapshot: Snapshot) -> int:
    return min(_rows(snapshot), snapshot.affordable_rows(_DRAWN_ROWS))


@quantity("Feature space", Schedule.LAST, cost=lambda s: _cost(s, _drawn_rows(s)))
def projection(snapshot: Snapshot) -> Measurement:
    order = snapshot.in_order(rows := _drawn_rows(snapshot))
    features, scale = _features(snapshot, rows)
    # Two rows that differ spare the spectrum of all.
    spectra = (functional.feature_spectrum(part, scale=scale) for part in (features[:2], features))
    if not (features.sum().isfinite() and any(spectrum.sum() > 0 for spectrum in spectra)):
        return Measurement()
    points, targets = functional.feature_projection(features)[order], snapshot.sample.targets[order]
    labels = targets.tolist() if targets.isfinite().all() else []
    return Measurement(
        details={"projection": [*map(tuple, points.tolist())], "projection_labels": labels}
    )
