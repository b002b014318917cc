"""The memory budget, checked before anything large is allocated."""

from decimal import Decimal

from qmetric_lightning.errors import MemoryBudgetError

DEFAULT_MEMORY_BUDGET = 2 * 2**30
"""Bytes that one measurement or simulation may hold at a time."""

BYTES_PER_AMPLITUDE = 48
"""A complex128 amplitude, and the two working copies that the metrics make of it."""


def require_memory(needed: int, budget: int, work: str) -> None:
    """Refuse `work` if its `needed` bytes exceed `budget`."""
    if needed > budget:
        raise MemoryBudgetError(
            f"{work} needs {_format_size(needed)}, and the memory budget is "
            f"{_format_size(budget)}. Raise memory_budget (in bytes) if the machine has the room."
        )


def _format_size(size: int) -> str:
    unit, power = ("GiB", 30) if size >= 2**30 else ("MiB", 20)
    # A wide circuit's size overflows a float.
    return f"{Decimal(size) / 2**power:.4g} {unit}"
