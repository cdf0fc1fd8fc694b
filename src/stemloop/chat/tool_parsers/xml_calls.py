"""The syntaxes with tags around each argument, whose values are neither quoted nor escaped."""

import re
from collections.abc import Container, Iterator
from typing import Any

from stemloop.chat.tool_parsers.base import PYTHON_WORDS, ParsedReply, extract, inside, parse_json
from stemloop.records import Json

# Values are unquoted and may hold tags, so a call runs to the last closing tag before the next.
_XML = (
    r"<tool_call>((?=\s*+<function=).*?</tool_call>"
    r"(?:(?:(?!<tool_call>\s*+<function=).)*?</function>\s*+</tool_call>)*+|.*?</tool_call>|.*)"
)
_XML_TAG = re.compile(
    r"(?P<end></parameter>\s*+)?<parameter=(?P<name>[^<>]++)>"
    r"|(?P<quote><tool_call>\s*+<function=)|</function>"
)
_GLM_ARGUMENT = (
    r"\s*+<arg_key>([^<>]++)</arg_key>\s*+<arg_value>((?:(?!</?arg_value>).)*+)</arg_value>"
)
_GLM = rf"<tool_call>([^<]*+(?:{_GLM_ARGUMENT})*+\s*+</tool_call>|.*?</tool_call>|.*)"
_JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    str: set(),
}


def parse_qwen_xml(text: str, tools: list[Json]) -> ParsedReply:
    """<tool_call><function=f><parameter=x>1</parameter></function></tool_call>: Qwen3-Coder."""
    schemas = _schemas(tools)

    def read(block: str) -> list[Json]:
        body = inside(block, "</tool_call>").strip()
        if not (found := re.fullmatch(r"<function=([^>]+)>(.*)</function>", body, re.DOTALL)):
            raise ValueError("no function")
        schema = schemas.get(found[1], {})
        values = _read_xml_parameters(found[2], schema.get("properties") or {})
        return [_typed_call(found[1], values, schema)]

    return extract(text, _XML, read)


def parse_glm(text: str, tools: list[Json]) -> ParsedReply:
    """<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>: GLM-4.5 and later."""
    schemas = _schemas(tools)

    def read(block: str) -> list[Json]:
        body = inside(block, "</tool_call>").strip()
        found = re.fullmatch(rf"([^\s<]++)((?:{_GLM_ARGUMENT})*+)", body, re.DOTALL)
        if not found or not (found[2] or found[1] in schemas):  # or any word would be a call
            raise ValueError("not a name and its arguments")
        values: dict[str, str] = {}
        for key, value in re.findall(_GLM_ARGUMENT, found[2], re.DOTALL):
            _add_value(values, key.strip(), value)
        return [_typed_call(found[1], values, schemas.get(found[1], {}))]

    return extract(text, _GLM, read)


def _schemas(tools: list[Json]) -> dict[str, Json]:
    return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}


def _add_value(values: dict[str, str], name: str, value: str) -> None:
    if values.setdefault(name, value) != value:
        raise ValueError("a parameter has two values")


def _typed_call(name: str, values: dict[str, str], schema: Json) -> Json:
    fields = schema.get("properties") or {}
    arguments = {
        key: _parse_xml_value(value, _allowed_types(fields.get(key), schema))
        for key, value in values.items()
    }
    return {"name": name, "arguments": arguments}


def _parse_xml_value(text: str, allowed: set[str]) -> Any:
    """This format has no quotes, so only the schema tells "7" from 7."""
    try:
        value = parse_json(PYTHON_WORDS.get(text, text))
    except (ValueError, RecursionError):
        return text
    return text if "string" in allowed and allowed.isdisjoint(_JSON_TYPES[type(value)]) else value


def _read_xml_parameters(body: str, known: Container[str]) -> dict[str, str]:
    """The text of each parameter in Qwen's XML format, which neither quotes nor escapes values.

    `body` is the text inside the function tags, and `known` has the names in the tool's schema. A
    value may hold tags, and may lack its closing tag.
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
        if not (following and following["end"]) and "</parameter>" in value:
            value, _, after = value.rpartition("</parameter>")
            if after.strip():
                raise ValueError("there is text outside the parameters")
        _add_value(values, tag["name"], value.removeprefix("\n").removesuffix("\n"))
    return values


def _opening_tags(body: str) -> Iterator[re.Match[str]]:
    """The tags that open a parameter, except those in a whole call that a value quotes."""
    quoted = 0
    for tag in _XML_TAG.finditer(body):
        if tag["quote"]:
            quoted += 1
        elif not tag["name"]:
            quoted = max(quoted - 1, 0)
        elif not quoted:
            yield tag
    if quoted:
        raise ValueError("another call starts before this one ends")


def _allowed_types(schema: Any, root: Json) -> set[str]:
    """The JSON types that a schema names, through unions and through references into `root`."""
    types: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(part := waiting.pop(), dict) or id(part) in seen:
            continue
        seen.add(id(part))
        types.update(str(name) for name in _as_list(part.get("type")))
        if any(isinstance(v, str) for v in [*_as_list(part.get("enum")), part.get("const")]):
            types.add("string")
        if part.get("nullable"):
            types.add("null")
        waiting += [one for key in ("anyOf", "oneOf", "allOf") for one in _as_list(part.get(key))]
        if str(part.get("$ref")).startswith("#/"):
            target: Any = root
            for key in part["$ref"].split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            waiting.append(target)
    return types


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
