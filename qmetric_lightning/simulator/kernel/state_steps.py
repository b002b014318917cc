"""The steps that fill a state from a tensor, and a tensor from a state."""

from collections.abc import Iterator

from qmetric_lightning.simulator.compiled.emitter import DOUBLE, INT, WORD, Array, Value, size_of
from qmetric_lightning.simulator.compiled.steps import StepWriter
from qmetric_lightning.simulator.kernel.sweep_steps import FEWEST_VECTOR_BITS


def _state_or_adjoint(w: StepWriter) -> Value:
    return w.step.on_adjoint.equals(0).choose(w.state(), w.adjoint())


def start_state(w: StepWriter) -> None:
    """|0…0⟩ or, for the adjoint, zeros. This fills the step's height, or the least there is."""
    state, size = _state_or_adjoint(w), size_of(w.vector)
    with w.loop(0, w.step.height.at_least(size << FEWEST_VECTOR_BITS), size) as offset:
        Array(state, w.vector, 1)[offset] = None
    with w.when(w.step.on_adjoint.equals(0)), w.loop(0, w.args.group_rows) as lane:
        Array(state, w.target.real)[lane] = 1.0


def _each_lane(w: StepWriter, state: Value) -> Iterator[tuple[Array, Array]]:
    """A row's entries in a state, and its `stop` numbers in the step's tensor."""
    real, size = w.target.real, w.target.real_bytes
    for lane, row in w.each_row():
        entries = Array(state + lane * size, real, w.args.group_rows * size)
        yield entries, Array(w.tensor() + row * w.step.stop * size, real)


def _each_place(w: StepWriter) -> Iterator[tuple[Value, Value, Value]]:
    """Each of the `first` entries that is in the result, its place there, and its sign."""
    places, width = Array(w.args.places, WORD), w.step.stop
    signs = w.table(w.target.real, [1.0, -1.0])
    with w.loop(0, w.step.first) as entry:
        code = places[entry].emit("zext", INT)
        with w.when(code >> 1 < width):
            yield entry, code >> 1, signs[code & 1]


def read_amplitudes(w: StepWriter) -> None:
    for entries, cells in _each_lane(w, w.state()):
        with w.loop(0, w.step.stop) as at:
            entries[at] = cells[at]


def write_by_amplitudes(w: StepWriter) -> None:
    for entries, cells in _each_lane(w, w.adjoint()):
        with w.loop(0, w.step.stop) as at:
            cells[at] = entries[at]


def write_state(w: StepWriter) -> None:
    for entries, cells in _each_lane(w, w.state()):
        for entry, place, sign in _each_place(w):
            cells[place] = entries[entry] * sign


def seed_from_state(w: StepWriter) -> None:
    for entries, cells in _each_lane(w, w.adjoint()):
        for entry, place, sign in _each_place(w):
            entries[entry] = cells[place] * sign


def write_probabilities(w: StepWriter) -> None:
    sums = w.in_room("sums", DOUBLE)  # in float32, a million small squares would not add up
    for entries, cells in _each_lane(w, w.state()):
        with w.loop(0, w.step.stop) as at:
            sums[at] = 0.0
        for entry, place, _ in _each_place(w):
            value = entries[entry].to(DOUBLE)
            sums[place] += value * value
        with w.loop(0, w.step.stop) as at:
            cells[at] = sums[at].to(cells.kind)


def seed_from_probabilities(w: StepWriter) -> None:
    distance = w.state() - w.adjoint()
    for entries, cells in _each_lane(w, w.adjoint()):
        own = entries.moved(distance)
        for entry, place, _ in _each_place(w):
            entries[entry] = own[entry] * cells[place] * 2.0
