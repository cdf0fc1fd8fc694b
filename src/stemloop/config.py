"""The types that options are made of."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


Int = Annotated[int, BeforeValidator(_not_bool)]
Float = Annotated[float, BeforeValidator(_not_bool)]
Location = Annotated[
    str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), Field(min_length=1)
]
Names = Annotated[list[str], BeforeValidator(_listed)]
Locations = Annotated[list[Location], BeforeValidator(_listed)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _with_entries(cls, given: Any) -> Any:
        """job.variables.A=x adds to the map that job.variables holds."""
        if not isinstance(given, dict):
            return given
        values = dict(given)
        for key in given:
            name, _, entry = str(key).partition(".")
            field, known = cls.model_fields.get(name), values.get(name) or {}
            if entry and field and isinstance(field.default, dict) and isinstance(known, dict):
                values[name] = known | {entry: values.pop(key)}
        return values
