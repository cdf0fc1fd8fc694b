"""A part of the backends."""

from typing import Annotated, Any, TypeVar

from pydantic import Field

MAX_FIELDS = 256


T = TypeVar("T")


# A list that is checked up to its first bad item: an error for each can take gigabytes.
Many = Annotated[list[T], Field(fail_fast=True)]


def limit_fields(given: Any) -> Any:
    if isinstance(given, dict) and len(given) > MAX_FIELDS:
        raise ValueError(f"{len(given):,} fields are more than {MAX_FIELDS}, the limit")
    return given
