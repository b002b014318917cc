"""The steps around the sweeps: from tensors to angles and first states, and from totals back."""

from collections.abc import Iterator
from math import factorial, tau

from llvmlite import ir

from qmetric_lightning.simulator.kernel.emitter import (
    DOUBLE,
    FLOAT,
    INT,
    WORD,
    Array,
    IntegerFields,
    Value,
    Variable,
    size_of,
)
from qmetric_lightning.simulator.kernel.steps import StepWriter
from qmetric_lightning.simulator.kernel.sweep_steps import FEWEST_VECTOR_BITS, AxisLine


def _each_row(w: StepWriter) -> Iterator[tuple[Value, Value]]:
    """The lane and the number of each of the group's rows. The last group may be short."""
    first = w.group * w.args.group_rows
    with w.loop(0, w.args.group_rows.at_most(w.args.rows - first)) as lane:
        yield lane, first + lane


def _tensor(w: StepWriter) -> Value:
    return w.args.items[w.step.tensor]


def _each_cell(
    w: StepWriter, name: str, lane: Value, row: Value
) -> Iterator[tuple[Array, Array, Value]]:
    """A lane of the step's columns, a row of its tensor in either precision, and each index."""
    count = w.step.stop - w.step.first
    start = w.room + getattr(w.args, name) + (w.step.first * w.lanes + lane) * 8
    columns, tensor = Array(start, DOUBLE, size_of(w.wide)), _tensor(w)
    for is_single in w.both_ways(w.step.is_double.equals(0)):
        real = FLOAT if is_single else DOUBLE
        with w.loop(0, count) as at:
            yield columns, Array(tensor + row * count * size_of(real), real), at


def clear_columns(w: StepWriter) -> None:
    """Zero the columns' sums and, unless `on_adjoint`, their values. Column 0 holds 1."""
    values, by_values = w.in_room("values", w.wide), w.in_room("by_values", w.wide)
    with w.loop(w.step.first, w.step.stop) as column:
        by_values[column] = None
        with w.when(w.step.on_adjoint.equals(0)):
            values[column] = None
    values[0], by_values[0] = 1.0, None


def read_rows(w: StepWriter) -> None:
    for lane, row in _each_row(w):
        for columns, cells, at in _each_cell(w, "values", lane, row):
            columns[at] = cells[at].to(DOUBLE)


def read_shared(w: StepWriter) -> None:
    for columns, cells, at in _each_cell(w, "values", w.constant(0), w.constant(0)):
        Array(columns.address, w.wide)[at] = cells[at].to(DOUBLE).spread(w.wide)


def write_rows(w: StepWriter) -> None:
    """From the columns' sums, which are outputs or gradients."""
    for lane, row in _each_row(w):
        for columns, cells, at in _each_cell(w, "by_values", lane, row):
            cells[at] = columns[at].to(cells.kind)


def write_shared(w: StepWriter) -> None:
    """The sum over the team's rows, into a row of its own."""
    for columns, cells, at in _each_cell(w, "by_values", w.constant(0), w.team):
        sums = Array(columns.address, w.wide)[at]
        sums = w.args.group_rows.equals(1).choose(sums, sums.across_lanes())
        cells[at] = sums.emit("extract_element", INT(0)).to(cells.kind)


def _each_summand(w: StepWriter, axis: Value) -> Iterator[tuple[Value, Value, Value]]:
    first, stop = (
        IntegerFields(w.args.axes, AxisLine._fields, axis + n).first_summand for n in (0, 1)
    )
    columns, factors = Array(w.args.summands, INT), Array(w.args.factors, DOUBLE)
    with w.loop(first, stop) as at:
        yield columns[at * 2], columns[at * 2 + 1], factors[at].spread(w.wide)


def find_angles(w: StepWriter) -> None:
    """The cosines and sines. If `on_adjoint`, "sin" gets twice the loss's gradient by each term."""
    values, angles = w.in_room("values", w.wide), w.by_axis("angles", DOUBLE)
    with w.loop(w.step.first, w.step.stop) as axis:
        total = Variable(w.constant(None, w.wide))
        for left, right, factor in _each_summand(w, axis):
            total.set(total.get() + factor * values[left] * values[right])
        angles[axis] = total.get()
    cos, sin = (w.by_axis(name, w.target.real) for name in ("cos", "sin"))
    # For one row a vector holds the angles of many axes.
    with w.loop(w.step.first, w.step.stop, w.constant(w.lanes) // w.args.group_rows) as axis:
        angle = angles[axis]
        both = _cos_and_sin(angle, terms=12 if w.target.is_double else 8)
        cos[axis] = both[0].to(w.vector)
        sin[axis] = w.step.on_adjoint.equals(0).choose(both[1], angle + angle).to(w.vector)


def _cos_and_sin(angle: Value, terms: int) -> tuple[Value, Value]:
    """By the Taylor series of half the angle, once that is within a quarter turn."""
    rounder = 1.5 * 2**52  # a sum with it has no fraction
    half = (angle - (angle * (1 / tau) + rounder - rounder) * tau) * 0.5
    square, cos, sin = half * half, half.like(None), half.like(None)
    for n in reversed(range(terms)):
        cos = cos * square + (-1) ** n / factorial(2 * n)
        sin = sin * square + (-1) ** n / factorial(2 * n + 1)
    sin *= half
    return cos * cos - sin * sin, (sin + sin) * cos


def share_totals(w: StepWriter) -> None:
    """Add each axis's total to the sums of the columns in its summands."""
    values, by_values = w.in_room("values", w.wide), w.in_room("by_values", w.wide)
    first_row = w.group * w.args.group_rows
    # Lanes without a row hold zeros, which a weight that is not finite would turn into NaN.
    has_row = w.constant(list(range(w.lanes)), ir.VectorType(INT, w.lanes))
    has_row = has_row < (w.args.rows - first_row).spread(has_row.ir.type)
    with w.loop(w.step.first, w.step.stop) as axis:
        sums = Variable(w.constant(None, w.wide))
        with w.loop(0, w.args.parts) as part:
            sums.set(sums.get() + Array(w.in_part("totals", part), w.wide)[axis])
        total = w.args.group_rows.equals(1).choose(sums.get().across_lanes(), sums.get())
        total = has_row.choose(total, None)
        for left, right, factor in _each_summand(w, axis):
            by_values[left] += factor * total * values[right]
            with w.when(right >= 1):
                by_values[right] += factor * total * values[left]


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
    for lane, row in _each_row(w):
        entries = Array(state + lane * size, real, w.args.group_rows * size)
        yield entries, Array(_tensor(w) + row * w.step.stop * size, real)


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
