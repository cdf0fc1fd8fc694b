"""The rules for JSON text that fits a schema.

llguidance's own `%json` fixes the order of keys, so a model that was trained on another order
would lose the optional keys that it had passed. So we write objects and arrays ourselves, and
leave it the bounds on strings and numbers, and what is rare, such as `allOf`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from stemloop.model.grammar.lark import Lark, either, quote
from stemloop.model.grammar.matchers import summary
from stemloop.model.grammar.schema import KEYWORDS_OF_TYPE, Schema, schema_problem
from stemloop.records import Json

MAX_ANY_ORDER = 64  # keys; a rule's parameter has a bit for each

# Enough for compact, spaced and indented JSON, but nothing that a model could loop on.
_SPACE = r"( |\r?\n[ \t]{0,48})"
SPACE, COMMA, COLON = f"/{_SPACE}/", f"/,{_SPACE}?/", "/: ?/"
_SAME_SPACING = {
    "whitespace_flexible": False,
    "item_separator": COMMA[1:-1],
    "key_separator": ": ?",
}

_HEX = "[0-9a-fA-F]"
_ESCAPED = (
    rf"u([0-9a-ce-fA-CE-F]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
)
_INTEGER = "-?(0|[1-9][0-9]{0,39})"
SCALARS = {
    "string": rf'/"([^"\\\x00-\x1F\x7F]|\\(["\\\/bfnrt]|{_ESCAPED}))*"/',
    "integer": f"/{_INTEGER}/",
    "number": rf"/{_INTEGER}(\.[0-9]{{1,40}})?([eE][+-]?[0-9]{{1,2}})?/",  # so it is finite
    "boolean": '("true" | "false")',
    "null": '"null"',
}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}


def json_string(*texts: str) -> str:
    """Any of the texts in JSON, with or without escapes for what is not ASCII."""
    return either(quote(json.dumps(t, ensure_ascii=on)) for t in texts for on in (False, True))


def bracketed(opening: str, inside: str, closing: str, may_be_empty: bool = False) -> str:
    return f"{quote(opening)} {SPACE}? ({inside} {SPACE}?){'?' * may_be_empty} {quote(closing)}"


def any_order(lark: Lark, members: Mapping[str, str], required: Sequence[str], gap: str) -> str:
    """A rule for one or more of the members, each at most once, with all that are `required`."""
    names = sorted(members, key=lambda name: name not in required)
    needed = f" %if is_ones([0:{len(set(required))}])" if required else ""
    member, rest = lark.new_name(), lark.new_name()
    options = (
        f"{lark.rule(members[name])} {rest}::set_bit({bit}) %if bit_clear({bit})"
        for bit, name in enumerate(names)
    )
    lark.define(f"{member}::_", "\n  | ".join(options))
    more = f"{gap} {member}::_ %if not(is_ones([0:{len(names)}]))"
    lark.define(f"{rest}::_", f'{more}\n  | ""{needed}')
    return lark.rule(f"{member}::0x0")


def listed_properties(node: Json) -> Json | None:
    """The properties of an object that needs no others, or None if it is not that simple.

    Unless the schema asks for further keys, none is written: a small model would invent them.
    """
    properties = {k: v for k, v in node.get("properties", {}).items() if v is not False}
    is_closed = node.get("additionalProperties", not properties) is False
    is_complete = properties.keys() >= set(node.get("required", ()))
    is_plain = node.keys() <= _PLAIN_OBJECT and len(properties) <= MAX_ANY_ORDER
    return properties if is_closed and is_complete and is_plain else None


def alternatives(node: Json) -> list[Json] | None:
    """The schemas of which this one is the union, or None if it is no plain union."""
    match list(node.items()):
        case [("anyOf", parts) | ("allOf", [_] as parts)]:
            return [part for part in parts if part is not False]
    if isinstance(types := node.get("type"), list):
        options = [node | {"type": name} for name in types]
        if "enum" in node and set(types) == {"string", "null"}:
            texts = [value for value in node["enum"] if isinstance(value, str)]
            options = [node | {"type": "string", "enum": texts}] * bool(texts)
            return options + [{"type": "null"}] * (None in node["enum"])
        return None if node.keys() & {"enum", "const"} else options
    return None


def for_its_type(node: Json) -> Json:
    """Without the keywords of other types. A missing type is the one that the keywords suggest."""
    if "type" not in node and not node.keys() & {
        "enum",
        "const",
        "$ref",
        "anyOf",
        "oneOf",
        "allOf",
    }:
        implied = [name for name, keywords in KEYWORDS_OF_TYPE.items() if keywords & node.keys()]
        node = node | {"type": implied[0]} if implied else node
    if not isinstance(node.get("type"), str):
        return node
    foreign = set().union(*KEYWORDS_OF_TYPE.values()) - KEYWORDS_OF_TYPE[node["type"]]
    return {key: value for key, value in node.items() if key not in foreign}


def string_choices(node: Json) -> list[str] | None:
    """The texts that a schema lists, if that is all that it does."""
    values = [node["const"]] if "const" in node else node.get("enum")
    is_plain = len(node.keys() - {"type"}) == 1 and node.get("type", "string") == "string"
    return values if is_plain and values and all(isinstance(v, str) for v in values) else None


class JsonRules:
    """Adds the rules for one schema, or for parts of it, to a grammar."""

    def __init__(self, lark: Lark, schema: Schema) -> None:
        self.lark, self.schema = lark, schema
        self._names: dict[str, str] = {}  # of the rules for references, and for any value
        self._waiting: list[tuple[str, Any]] = []

    def rule(self, node: Json) -> str:
        name = self._value(node)
        while self._waiting:  # a chain of references may be too long for recursion
            recursive, target = self._waiting.pop()
            self.lark.define(recursive, self._value(target))
        return name

    def _value(self, node: Any) -> str:
        return self.lark.rule(self._body(for_its_type(node)))

    def _body(self, node: Json) -> str:
        kind = node.get("type")
        if not node:
            return self._recursive("any", {"type": [*KEYWORDS_OF_TYPE]})
        if node.keys() == {"$ref"}:
            return self._recursive(node["$ref"], self.schema.target(node))
        if options := alternatives(node):
            return either(map(self._value, options))
        if texts := string_choices(node):
            return self.lark.terminal(json_string(*texts))
        if len(node) == 1 and isinstance(kind, str) and kind in SCALARS:
            return self.lark.terminal(SCALARS[kind])
        own = self._object(node) if kind == "object" else self._array(node)
        return own or self._by_llguidance(node)

    def _by_llguidance(self, node: Json) -> str:
        text = json.dumps(self.schema.standalone(node) | {"x-guidance": _SAME_SPACING})
        if problem := schema_problem(text):  # such as an optional key that no value would fit
            raise ValueError(
                f"the keywords {', '.join(node)} can't be enforced: {summary(problem)}"
            )
        return f"%json {text}"

    def _recursive(self, key: str, target: Any) -> str:
        if key not in self._names:
            self._names[key] = self.lark.new_name()
            self._waiting.append((self._names[key], target))
        return self._names[key]

    def _object(self, node: Json) -> str | None:
        if (properties := listed_properties(node)) is None:
            if node.keys() - _PLAIN_OBJECT or node.get("properties") or node.get("required"):
                return None
            pair = f"{self._key(None)} {COLON} {self._value(node.get('additionalProperties', {}))}"
            return bracketed("{", f"{pair} ({COMMA} {pair})*", "}", may_be_empty=True)
        if not properties:
            return f'"{{" {SPACE}? "}}"'
        members = {
            name: f"{self._key(name)} {COLON} {self._value(part)}"
            for name, part in properties.items()
        }
        required = node.get("required", ())
        return bracketed("{", any_order(self.lark, members, required, COMMA), "}", not required)

    def _key(self, name: str | None) -> str:
        """One key of an object, or any key."""
        return self.lark.terminal(SCALARS["string"] if name is None else json_string(name))

    def _array(self, node: Json) -> str | None:
        items, low, high = node.get("items", {}), node.get("minItems", 0), node.get("maxItems")
        is_plain = node.keys() <= {"type", "items", "minItems", "maxItems"} and high != 0
        is_plain &= max(low, high or 0) < 2**31  # the most that Lark can count
        if node.get("type") != "array" or not is_plain or not isinstance(items, dict):
            return None
        item, more = self._value(items), f"{max(low - 1, 0)},{high - 1 if high else ''}"
        inside = item if high == 1 else f"{item} ({COMMA} {item}){{{more}}}"
        return bracketed("[", inside, "]", may_be_empty=not low)
