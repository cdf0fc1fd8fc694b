"""Tools for the model to call, made from functions with type annotations and a docstring."""

import inspect
import json
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from stemloop.errors import InputError, first_line
from stemloop.records import Json, Task


@dataclass(frozen=True)
class Tool:
    """A tool with a schema written by hand. `parameters` is the JSON schema of its arguments.

    `bind(arguments, task, state)` checks the model's arguments and returns a function that runs the
    call. If they are wrong it raises ValueError, and the model sees the message. `state` is the
    instance of the episode class, which a tool with `needs_state` requires.
    """

    name: str
    description: str
    parameters: Json
    bind: Callable[[Json, Task, Any], Callable[[], Any]]
    needs_state: bool = False

    @property
    def schema(self) -> Json:
        keys = ("name", "description", "parameters")
        return {"type": "function", "function": {key: getattr(self, key) for key in keys}}


class _SchemaWithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def unwrap_partial(function: Any) -> Any:
    return getattr(function, "func", function)


def make_tool(function: Any) -> Tool:
    if isinstance(function, Tool):
        return function
    inner = unwrap_partial(function)
    name = getattr(inner, "__name__", "")
    if not callable(function) or not name.isidentifier():
        raise InputError(f"a tool must be a function with a name, not {function!r:.80}")
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise InputError(f"the tool {name!r} must return its result, not yield it")
    doc = docstring_parser.parse(inspect.getdoc(inner) or "")
    if not doc.description:
        raise InputError(f"the tool {name!r} needs a docstring: it tells the model what it does")
    try:
        hints = typing.get_type_hints(inner, include_extras=True)
        given = dict(inspect.signature(function).parameters)
        for key in getattr(function, "keywords", ()):
            given.pop(key, None)
        needs_state = given.pop("self", None) is not None
        task_params = [key for key in given if hints.get(key) is Task]
        model_params = [p for key, p in given.items() if key not in task_params]
        docs = {entry.arg_name: entry.description for entry in doc.params}
        # The real names are aliases, since pydantic reserves names such as `schema` and `json`.
        fields: Json = {f"f{i}": _make_field(p, hints, docs) for i, p in enumerate(model_params)}
        model = pydantic.create_model(name, __config__={"extra": "forbid"}, **fields)
        schema = model.model_json_schema(schema_generator=_SchemaWithoutTitles)
    except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
        raise InputError(f"the tool {name!r} has no JSON schema: {first_line(error)}") from error

    def bind(arguments: Json, task: Task, state: Any) -> Callable[[], Any]:
        try:
            read = model.model_validate_json(json.dumps(arguments), strict=True)
        except pydantic.ValidationError as failure:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in failure.errors()[:5])
            raise ValueError(f"wrong arguments for {name}. {'; '.join(problems)}") from None
        values = {
            p.name: getattr(read, key)
            for key, p in zip(fields, model_params, strict=True)
            if p.name in arguments or isinstance(p.default, pydantic.fields.FieldInfo)
        }
        instance = [state] if needs_state else []
        return lambda: function(*instance, **values, **dict.fromkeys(task_params, task))

    parameters = {key: schema[key] for key in ("type", "properties", "required") if key in schema}
    parameters = inline_refs(parameters, schema.get("$defs", {}))
    return Tool(name, doc.description.strip(), parameters, bind, needs_state)


def _make_field(parameter: inspect.Parameter, hints: Json, docs: Json) -> tuple[Any, Any]:
    name, default = parameter.name, parameter.default
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"{parameter} can't be passed by name")
    if name not in hints:
        raise TypeError(f"its parameter {name!r} has no type")
    extra: Json = {"description": " ".join(docs[name].split())} if docs.get(name) else {}
    named = typing.Annotated[hints[name], pydantic.Field(alias=name, **extra)]  # type: ignore[valid-type]
    return named, ... if default is parameter.empty else default


def inline_refs(schema: Any, definitions: Json, inside: tuple[str, ...] = ()) -> Any:
    """Replace each `$ref` with its definition, since several chat templates drop references."""
    if isinstance(schema, list):
        return [inline_refs(item, definitions, inside) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rest = {k: inline_refs(v, definitions, inside) for k, v in schema.items() if k != "$ref"}
    if "$ref" not in schema:
        return rest
    if (name := schema["$ref"].rpartition("/")[2]) in inside:
        return {"type": "object", **rest}
    target = {key: value for key, value in definitions[name].items() if key != "title"}
    return inline_refs(target, definitions, (*inside, name)) | rest


def format_tool_result(value: Any) -> str:
    """A tool's result as the model sees it: text, or compact JSON to save tokens."""
    if isinstance(value, str):
        return value
    plain = to_jsonable_python(value, inf_nan_mode="null", fallback=_to_jsonable)
    return json.dumps(plain, ensure_ascii=False, separators=(",", ":"))


def _to_jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's numbers and arrays
        return value.tolist()
    raise TypeError(f"it returned a {type(value).__name__}, which is neither text nor JSON")


def format_tool_error(why: str) -> str:
    return format_tool_result({"error": why})
