"""Evaluates all of a circuit's parameter expressions in a few tensor operations.

An expression is a linear form over *terms*: the parameters, and the results of the nonlinear
operations in it. Operations of one kind and depth are evaluated together.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any

import sympy
import torch
from qiskit.circuit import Parameter, ParameterExpression
from torch import Tensor

from qmetric_lightning.errors import UnsupportedCircuitError

Form = dict[int, float]
"""The coefficient of each term, by the term's index."""

ONE = -1
"""The key of a form's constant."""

_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    sympy.Abs: torch.abs,
    sympy.acos: torch.acos,
    sympy.asin: torch.asin,
    sympy.atan: torch.atan,
    sympy.cos: torch.cos,
    sympy.exp: torch.exp,
    sympy.log: torch.log,
    sympy.sign: torch.sign,
    sympy.sin: torch.sin,
    sympy.tan: torch.tan,
    sympy.Pow: torch.pow,
}
_WITH_EDGES = torch.acos, torch.asin, torch.log, torch.pow
# A sparse product costs more per call, and wins beyond this many entries.
_LARGEST_DENSE_MAP = 2**16


def combine(parts: Iterable[tuple[float, Form]]) -> Form:
    """The weighted sum of forms."""
    total: Form = defaultdict(float)
    for weight, form in parts:
        for term, coefficient in form.items():
            total[term] += weight * coefficient
    return dict(total)


class _Product(torch.autograd.Function):
    """A product whose gradient by a factor is zero where the other is, even under √ at 0."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(right, left)
        return left * right

    @staticmethod
    def backward(ctx: Any, by_product: Tensor) -> tuple[Tensor, ...]:
        # Only ∞ · 0 is masked: elsewhere the mixed second derivative needs the zero factor.
        is_finite = by_product.isfinite()
        return tuple(by_product.where(is_finite | (f != 0), 0) * f for f in ctx.saved_tensors)


class LinearMap:
    """The values of `forms`, `(forms, rows)`, from the terms' values `(terms, rows)` in float64.

    If `sparse`, a value or a gradient that is not finite reaches only the forms that contain it.
    """

    # Autograd saves the matrix, which it may not if that was made in inference mode.
    @torch.inference_mode(False)
    def __init__(
        self, forms: Sequence[Form], columns: Sequence[int], device: torch.device, sparse: bool
    ) -> None:
        column = {term: at for at, term in enumerate(columns)}
        entries = [
            (row, column[term], coefficient)
            for row, form in enumerate(forms)
            for term, coefficient in form.items()
            if term != ONE and coefficient
        ]
        table = torch.tensor(entries, dtype=torch.float64, device=device).reshape(-1, 3).T
        shape = (len(forms), len(columns))
        matrix = torch.sparse_coo_tensor(table[:2].long(), table[2], shape, check_invariants=False)
        is_dense = not sparse and len(forms) * len(columns) <= _LARGEST_DENSE_MAP
        self.matrix, self.transposed = (
            side.to_dense() if is_dense else side.coalesce() for side in (matrix, matrix.t())
        )
        self.constants = table.new_tensor([form.get(ONE, 0.0) for form in forms])[:, None]

    def __call__(self, terms: Tensor) -> Tensor:
        return torch.addmm(self.constants, self.matrix, terms)


# One circuit is compiled for several readouts. Qiskit's equality rounds, and the text does not.
@lru_cache(maxsize=4096)
def _read(expression: ParameterExpression, text: str) -> Any:
    """The constant and the slopes by name if it is affine, which is quick; else SymPy's form."""
    try:
        slopes = {p: expression.gradient(p) for p in expression.parameters}
    except RuntimeError:  # Qiskit has no derivative of sign()
        return expression.sympify()
    if all(isinstance(slope, int | float) for slope in slopes.values()):
        constant = expression.bind_all(dict.fromkeys(slopes, 0.0))
        if isinstance(constant, int | float):
            return constant, [(p.name, slope) for p, slope in slopes.items()]
    return expression.sympify()


class TermTable:
    """The terms of the expressions seen so far, over the given parameters."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._parameters = {parameter.name: at for at, parameter in enumerate(parameters)}
        self._depths = [0] * len(parameters)
        self._known: dict[Any, Form] = {}
        # Whether a function has an infinite slope somewhere, as arccos has at 1 and a root at 0.
        self._has_edges = False
        # (depth, function, its constant arguments) -> each term's index and arguments.
        self._operations: dict[tuple[int, Any, tuple[float, ...]], dict[int, list[Form]]] = {}
        self._maps: dict[torch.device, list[tuple[Any, tuple[float, ...], list[LinearMap]]]] = {}

    def form(self, expression: ParameterExpression | complex) -> Form:
        """The expression as a linear form, adding the terms that it needs."""
        if isinstance(expression, Parameter):
            return {self._parameters[expression.name]: 1.0}
        if isinstance(expression, ParameterExpression):
            read = _read(expression, str(expression))
            if not isinstance(read, tuple):
                return self._parse(read)
            return {ONE: read[0]} | {self._parameters[name]: slope for name, slope in read[1]}
        return self._parse(sympy.sympify(expression))

    def _parse(self, node: Any) -> Form:
        if node not in self._known:
            self._known[node] = self._parse_new(node)
        return self._known[node]

    def _parse_new(self, node: Any) -> Form:
        if node.is_Symbol:
            return {self._parameters[node.name]: 1.0}
        if node.is_number and node.is_real:
            return {ONE: float(node)}
        if node.is_Add:
            return combine((1.0, self._parse(part)) for part in node.args)
        if node.is_Mul:
            return reduce(self._multiply, map(self._parse, node.args))
        if node.func in (sympy.conjugate, sympy.re):  # parameters are real
            return self._parse(node.args[0])
        if node.is_Pow and node.exp.is_number and node.exp.is_real:
            # As a tensor, the exponent's own gradient would be NaN for a negative base.
            return self._apply(torch.pow, [self._parse(node.base)], (float(node.exp),))
        if node.func in _FUNCTIONS:
            return self._apply(_FUNCTIONS[node.func], [self._parse(part) for part in node.args])
        raise UnsupportedCircuitError(
            f"A gate's parameter contains {node}, which is not a real function that the simulator "
            "knows. Compute it in torch and pass it as an input."
        )

    def _multiply(self, left: Form, right: Form) -> Form:
        for factor, other in ((left, right), (right, left)):
            if factor.keys() == {ONE}:
                return combine([(factor[ONE], other)])
        return self._apply(torch.mul, [left, right])

    def _apply(self, function: Any, operands: list[Form], fixed: tuple[float, ...] = ()) -> Form:
        depth = 1 + max(self._depths[term] for form in operands for term in form if term != ONE)
        is_polynomial = fixed and fixed[0] >= 0 and fixed[0].is_integer()
        self._has_edges |= function in _WITH_EDGES and not is_polynomial
        term = len(self._depths)
        self._depths.append(depth)
        self._operations.setdefault((depth, function, fixed), {})[term] = operands
        return {term: 1.0}

    def _batches(self) -> list[tuple[tuple[int, Any, tuple[float, ...]], dict[int, list[Form]]]]:
        return sorted(self._operations.items(), key=lambda batch: batch[0][0])

    def linear_map(self, forms: Sequence[Form], device: torch.device) -> LinearMap:
        """The map from `evaluate`'s result, transposed, to the values of `forms`."""
        return LinearMap(forms, self.columns(), device, self._has_edges)

    def columns(self) -> list[int]:
        """The terms in the order of `evaluate`'s result."""
        computed = (term for _, terms in self._batches() for term in terms)
        return [*range(len(self._parameters)), *computed]

    def content(self, forms: Iterable[Form]) -> Hashable:
        """Equal for tables and forms that compute the same, whatever the parameters' names."""
        operations = [
            (kind, term, *(tuple(form.items()) for form in operands))
            for kind, terms in self._operations.items()
            for term, operands in terms.items()
        ]
        return len(self._parameters), *operations, *(tuple(form.items()) for form in forms)

    def products(self) -> dict[int, list[Form]] | None:
        """Each computed term's two factors, if all are products of forms over the parameters."""
        factors: dict[int, list[Form]] = {}
        for (depth, function, fixed), terms in self._operations.items():
            is_square = (function, fixed) == (torch.pow, (2,))
            if depth > 1 or not (is_square or function is torch.mul):
                return None
            factors |= {term: [forms[0], forms[-1]] for term, forms in terms.items()}
        return factors

    def evaluate(self, parameters: Tensor) -> Tensor:
        """All terms, `(..., terms)`, from the parameters' values, `(rows, n)` or `(n,)`."""
        if not self._operations:
            return parameters
        values = torch.atleast_2d(parameters).double().T
        for function, fixed, operands in self._maps_on(parameters.device):
            values = torch.cat([values, function(*[linear(values) for linear in operands], *fixed)])
        return values.T if parameters.ndim == 2 else values[:, 0]

    def _maps_on(self, device: torch.device) -> list[Any]:
        if device not in self._maps:
            columns, known, maps = self.columns(), len(self._parameters), []
            for (_, function, fixed), terms in self._batches():
                operands = zip(*terms.values(), strict=True)
                linear = [
                    LinearMap(forms, columns[:known], device, self._has_edges) for forms in operands
                ]
                is_guarded = function is torch.mul and self._has_edges
                maps.append((_Product.apply if is_guarded else function, fixed, linear))
                known += len(terms)
            self._maps[device] = maps
        return self._maps[device]
