"""The parameters of a call in Qwen's XML format, which neither quotes nor escapes its values."""

import re
from collections.abc import Container, Iterator
from typing import Any

from stemloop.records import Json

_END = "</parameter>"
_TAG = re.compile(
    r"(?P<end></parameter>\s*+)?<parameter=(?P<name>[^<>]++)>"
    r"|(?P<quote><tool_call>\s*+<function=)|</function>"
)


def read_parameters(body: str, known: Container[str]) -> dict[str, str]:
    """Each parameter's text. A value may hold tags, and may lack its closing tag.

    `body` is what the function tags enclose, and `known` has the names in the tool's schema.
    """
    body = body.lstrip()
    tags = list(_opening_tags(body))
    if body and not (tags and tags[0].start() == 0):
        raise ValueError("there is text outside the parameters")
    certain = {tag["name"] for tag in tags if tag["end"] or tag.start() == 0}

    def opens_parameter(tag: re.Match[str]) -> bool:
        if tag["end"] or tag.start() == 0:
            return True
        # The value before it is still open: its closing tag is missing, or this tag is its text.
        starts_line = body[tag.start() - 1] == "\n"
        return tag["name"] not in certain and (starts_line or tag["name"] in known)

    tags = list(filter(opens_parameter, tags))
    values: dict[str, str] = {}
    for tag, following in zip(tags, [*tags[1:], None], strict=False):
        value = body[tag.end() : following.start() if following else None]
        if not (following and following["end"]) and _END in value:
            value, _, after = value.rpartition(_END)
            if after.strip():
                raise ValueError("there is text outside the parameters")
        value = value.removeprefix("\n").removesuffix("\n")
        if values.setdefault(tag["name"], value) != value:
            raise ValueError("a parameter has two values")
    return values


def _opening_tags(body: str) -> Iterator[re.Match[str]]:
    """All but those of a whole call that a value quotes."""
    quoted = 0
    for tag in _TAG.finditer(body):
        if tag["quote"]:
            quoted += 1
        elif not tag["name"]:
            quoted = max(quoted - 1, 0)
        elif not quoted:
            yield tag
    if quoted:
        raise ValueError("another call starts before this one ends")


def allowed_types(schema: Any, root: Json) -> set[str]:
    """The JSON types that a schema names, through unions and through references into `root`."""
    types: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(part := waiting.pop(), dict) or id(part) in seen:
            continue
        seen.add(id(part))
        types.update(str(name) for name in _listed(part.get("type")))
        if any(isinstance(v, str) for v in [*_listed(part.get("enum")), part.get("const")]):
            types.add("string")
        if part.get("nullable"):
            types.add("null")
        waiting += [one for key in ("anyOf", "oneOf", "allOf") for one in _listed(part.get(key))]
        if str(part.get("$ref")).startswith("#/"):
            target: Any = root
            for key in part["$ref"].split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            waiting.append(target)
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
