"""The base class of worker messages, and the validation of messages that come from users.

Creating a message checks nothing, so our own processes exchange them at full speed, NaNs included.
The constraints on its fields apply when pydantic reads it: in an HTTP route, or in `validate`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cache
from typing import Annotated, Any, TypeVar, cast, dataclass_transform, get_args

from pydantic import ConfigDict, Field, GetPydanticSchema, TypeAdapter, ValidationError
from pydantic.alias_generators import to_snake
from pydantic_core import PydanticKnownError, core_schema

from stemloop.errors import InputError

MAX_FIELDS = 256

T = TypeVar("T")
M = TypeVar("M", bound="Message")

# A list whose validation stops at the first bad item. An error for each item can take gigabytes.
Many = Annotated[list[T], Field(fail_fast=True)]


def validated_as(kind: Any) -> GetPydanticSchema:
    """An annotation that makes pydantic validate a field as `kind`, whatever its declared type."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(kind))


def _many_schema(sequence: Any, handler: Any) -> Any:
    return handler.generate_schema(Many[get_args(sequence)[0]])  # type: ignore[misc]


Items = Annotated[Sequence[T], GetPydanticSchema(_many_schema)]  # any sequence, validated as Many


def limit_fields(value: Any) -> Any:
    if isinstance(value, dict) and len(value) > MAX_FIELDS:
        raise ValueError(f"{len(value):,} fields are more than {MAX_FIELDS}, the limit")
    return value


def _to_fields(value: Any) -> Any:
    """Open a dataclass up, so that its fields are validated. Arrays and tensors become lists."""
    if isinstance(value, dict):
        return limit_fields(value)
    if not is_dataclass(value):
        raise PydanticKnownError("dict_type")
    return {name: v.tolist() if hasattr(v, "tolist") else v for name, v in vars(value).items()}


@dataclass_transform(frozen_default=True)
class Message:
    """A request to a worker, or a part of one. Every subclass is a frozen dataclass."""

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    @classmethod
    def operation(cls) -> str:
        """The name of the worker's method, and of the HTTP route: `optim_step` for `OptimStep`."""
        return to_snake(cls.__name__)

    def check(self) -> None:
        """Raise ValueError if the fields, each valid by itself, don't fit together."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        def check(message: Message) -> Message:
            message.check()
            return message

        schema = core_schema.no_info_after_validator_function(check, handler(source))
        return core_schema.no_info_before_validator_function(_to_fields, schema)


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def validate(message: M) -> M:
    """Return a validated copy of a message, or raise InputError with the first fault."""
    try:
        return cast(M, _adapter(type(message)).validate_python(message))
    except ValidationError as failure:
        error = failure.errors()[0]
    where = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
    cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    raise InputError(f"{where}: {cause}" if where else cause)
