"""What all parts of a record share: strict fields, and numbers that survive JSON."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _read_non_finite(value: Any) -> Any:
    return float(value) if value in ("Infinity", "-Infinity", "NaN") else value


Number = Annotated[float, BeforeValidator(_read_non_finite)]
"""A float. Strict JSON has no infinity or NaN, so the file holds them as strings."""


def _read_result(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _read_result(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_read_result(part) for part in value]
    return _read_non_finite(value)


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="strings")


class OpenPart(Part):
    """Beside its fields it takes any named result: numbers, text, and lists and dicts of them."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[Any, BeforeValidator(_read_result)]] = Field(init=False)

    def get(self, name: str, default: Any = None) -> Any:
        """A field or a named result, or `default` if it was not measured."""
        value = getattr(self, name, None)
        return default if value is None else value

    def update(self, results: Mapping[str, Any]) -> None:
        """Set fields and named results, in the form that they have after saving and loading."""
        for name, value in results.items():
            setattr(self, name, value if name in type(self).model_fields else _read_result(value))
