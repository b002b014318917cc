"""Writes LLVM code in Python's notation: an operator on a `Value` emits an instruction."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

INT, WORD, FLOAT, DOUBLE = ir.IntType(64), ir.IntType(32), ir.FloatType(), ir.DoubleType()


def _scalar(kind: ir.Type) -> ir.Type:
    return getattr(kind, "element", kind)


def size_of(kind: ir.Type) -> int:
    """In bytes."""
    scalar = _scalar(kind)
    size = scalar.width // 8 if isinstance(scalar, ir.IntType) else 4 if scalar == FLOAT else 8
    return size * getattr(kind, "count", 1)


def _operator(name: str) -> Callable[["Value", Any], "Value"]:
    def emit(self: "Value", other: Any) -> "Value":
        b, operands = self.b, (self.ir, self.like(other).ir)
        is_integer = isinstance(_scalar(self.ir.type), ir.IntType)
        if not name.isidentifier():
            return Value(b, (b.icmp_signed if is_integer else b.fcmp_ordered)(name, *operands))
        if is_integer:
            return Value(b, getattr(b, name)(*operands))
        return Value(b, getattr(b, f"f{name}")(*operands, flags=("contract",)))

    return emit


class Value:
    """An integer, a real number or a vector that the machine code will have."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.b, self.ir = builder, value

    __add__, __sub__, __mul__, __floordiv__ = map(_operator, ("add", "sub", "mul", "udiv"))
    __and__, __or__, __xor__ = map(_operator, ("and_", "or_", "xor"))
    __lshift__, __rshift__ = map(_operator, ("shl", "lshr"))
    __lt__, __ge__, equals = map(_operator, ("<", ">=", "=="))

    def like(self, other: Any) -> "Value":
        """A Python number as a constant of this type."""
        return other if isinstance(other, Value) else Value(self.b, self.ir.type(other))

    def choose(self, if_true: "Value", if_false: Any) -> "Value":
        return Value(self.b, self.b.select(self.ir, if_true.ir, if_true.like(if_false).ir))

    def at_most(self, other: Any) -> "Value":
        return (self < other).choose(self, other)

    def at_least(self, other: Any) -> "Value":
        return (self >= other).choose(self, other)

    def emit(self, instruction: str, *arguments: Any) -> "Value":
        """Any other of the builder's instructions."""
        return Value(self.b, getattr(self.b, instruction)(self.ir, *arguments))

    def to(self, real: ir.Type) -> "Value":
        """In another precision."""
        return self.emit("fpext" if size_of(real) > size_of(self.ir.type) else "fptrunc", real)

    def lane(self, number: int) -> "Value":
        return self.emit("extract_element", WORD(number))

    def shuffled(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """These of the lanes of both vectors."""
        return self.emit("shuffle_vector", other.ir, ir.VectorType(WORD, len(lanes))(list(lanes)))

    def alone(self, vector: ir.VectorType) -> "Value":
        """In the first lane, with zeros in the others."""
        return Value(self.b, self.b.insert_element(vector(None), self.ir, INT(0)))

    def spread(self, vector: ir.VectorType) -> "Value":
        """In each lane."""
        first = self.alone(vector)
        return first.shuffled(first, [0] * vector.count)

    def across_lanes(self) -> "Value":
        """The sum of all lanes, in each lane."""
        total, count = self, self.ir.type.count
        for bit in range(count.bit_length() - 1):
            total += total.shuffled(total, [lane ^ 1 << bit for lane in range(count)])
        return total


class Array:
    """Memory at an address. An index counts items of `kind`, or steps of `stride` bytes."""

    def __init__(self, address: Value, kind: ir.Type, stride: Any = None) -> None:
        self.address, self.kind = address, kind
        self._stride = size_of(kind) if stride is None else stride

    def moved(self, distance: Value) -> "Array":
        return Array(self.address + distance, self.kind, self._stride)

    def pointer(self, index: Any) -> ir.Value:
        offset = index * self._stride if isinstance(index, Value) else self._stride * index
        return (self.address + offset).emit("inttoptr", self.kind.as_pointer()).ir

    def __getitem__(self, index: Any) -> Value:
        b = self.address.b
        return Value(b, b.load(self.pointer(index), align=1))

    def __setitem__(self, index: Any, value: Any) -> None:
        item = value.ir if isinstance(value, Value) else self.kind(value)
        self.address.b.store(item, self.pointer(index), align=1)


class IntegerFields:
    """Integers at an address, by name. Each is loaded where it is asked for."""

    def __init__(self, address: Value, fields: Sequence[str], index: Any = 0) -> None:
        self.items, self._fields = Array(address + index * (8 * len(fields)), INT), fields

    def __getattr__(self, name: str) -> Value:
        return self.items[self._fields.index(name)]


class Variable:
    """A value that changes in a loop."""

    def __init__(self, first: Value) -> None:
        self._b = b = first.b
        entry = ir.IRBuilder()
        entry.position_at_start(b.function.entry_basic_block)
        self._place = entry.alloca(first.ir.type)
        self.set(first)

    def get(self) -> Value:
        return Value(self._b, self._b.load(self._place))

    def set(self, value: Value) -> None:
        self._b.store(value.ir, self._place)


class Emitter:
    """Writes one function of `count` integers, alone in its module."""

    def __init__(self, name: str, count: int) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [INT] * count), name)
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.b = ir.IRBuilder(body)
        self.parameters = [Value(self.b, parameter) for parameter in function.args]

    def constant(self, value: Any, kind: ir.Type = INT) -> Value:
        return value if isinstance(value, Value) else Value(self.b, kind(value))

    def table(self, kind: ir.Type, items: list[Any]) -> Array:
        """Constants in memory."""
        whole = ir.ArrayType(kind, len(items))
        table = ir.GlobalVariable(self.module, whole, self.module.get_unique_name("table"))
        table.initializer, table.global_constant = whole([kind(item) for item in items]), True
        table.linkage, table.align = "private", 64
        return Array(Value(self.b, self.b.ptrtoint(table, INT)), kind)

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """`step` is a number to add, or a function that gives the next index."""
        b, index = self.b, Variable(self.constant(start))
        head, body, end = (b.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        present = index.get()
        b.cbranch((present < stop).ir, body, end)
        b.position_at_end(body)
        yield present
        index.set(step(present) if callable(step) else present + step)
        b.branch(head)
        b.position_at_end(end)

    def when(self, condition: Value) -> Any:
        return self.b.if_then(condition.ir)

    def both_ways(self, condition: Value) -> Iterator[bool]:
        """Has the caller's code emitted twice: for a true condition, and for a false one."""
        with self.b.if_else(condition.ir) as branches:
            for is_true, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield is_true
