"""The steps from tensors to columns and angles, and from totals back. An *axis* has one of each."""

from collections.abc import Iterator
from math import factorial, tau

from llvmlite import ir

from qmetric_lightning.simulator.compiled.emitter import (
    DOUBLE,
    FLOAT,
    INT,
    Array,
    Value,
    Variable,
    size_of,
)
from qmetric_lightning.simulator.compiled.steps import StepWriter


def _each_cell(
    w: StepWriter, name: str, lane: Value, row: Value
) -> Iterator[tuple[Array, Array, Value]]:
    """A lane of the step's columns, a row of its tensor in either precision, and each index."""
    count = w.step.stop - w.step.first
    start = w.room + getattr(w.args, name) + (w.step.first * w.lanes + lane) * 8
    columns, tensor = Array(start, DOUBLE, size_of(w.wide)), w.tensor()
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
    for lane, row in w.each_row():
        for columns, cells, at in _each_cell(w, "values", lane, row):
            columns[at] = cells[at].to(DOUBLE)


def read_shared(w: StepWriter) -> None:
    for columns, cells, at in _each_cell(w, "values", w.constant(0), w.constant(0)):
        Array(columns.address, w.wide)[at] = cells[at].to(DOUBLE).spread(w.wide)


def write_rows(w: StepWriter) -> None:
    """From the columns' sums, which are outputs or gradients."""
    for lane, row in w.each_row():
        for columns, cells, at in _each_cell(w, "by_values", lane, row):
            cells[at] = columns[at].to(cells.kind)


def write_shared(w: StepWriter) -> None:
    """The sum over the team's rows, into a row of its own."""
    for columns, cells, at in _each_cell(w, "by_values", w.constant(0), w.team):
        sums = Array(columns.address, w.wide)[at]
        sums = w.args.group_rows.equals(1).choose(sums, sums.across_lanes())
        cells[at] = sums.lane(0).to(cells.kind)


def _each_summand(w: StepWriter, axis: Value) -> Iterator[tuple[Value, Value, Value]]:
    firsts = Array(w.args.first_summands, INT)
    columns, factors = Array(w.args.summands, INT), Array(w.args.factors, DOUBLE)
    with w.loop(firsts[axis], firsts[axis + 1]) as at:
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
        both = _cos_and_sin(_within_half_a_turn(w, angle), terms=12 if w.target.is_double else 8)
        cos[axis] = both[0].to(w.vector)
        sin[axis] = w.step.on_adjoint.equals(0).choose(both[1], angle + angle).to(w.vector)


def _within_half_a_turn(w: StepWriter, angle: Value) -> Value:
    """Less its whole turns. One subtraction removes about 15 of an angle's up to 309 digits."""

    def less_turns(angle: Value) -> Value:
        rounder = 1.5 * 2**52  # a sum with it has no fraction
        return angle - (angle * (1 / tau) + rounder - rounder) * tau

    def is_far() -> Value:
        return rest.get() * rest.get() >= 3.2**2

    rest = Variable(less_turns(angle))
    far_lanes = is_far().emit("bitcast", ir.IntType(w.lanes)).emit("zext", INT)
    with w.when(far_lanes >= 1), w.loop(0, 24):
        rest.set(is_far().choose(less_turns(rest.get()), rest.get()))
    return rest.get()


def _cos_and_sin(angle: Value, terms: int) -> tuple[Value, Value]:
    """By the Taylor series of half the angle, which must be within a quarter turn."""
    half = angle * 0.5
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
