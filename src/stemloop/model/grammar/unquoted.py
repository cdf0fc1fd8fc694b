"""What the rules for call syntaxes other than JSON share: named arguments, and unescaped text."""

import re
from collections.abc import Callable, Iterator

from llguidance import LLMatcher, regex_to_lark

from stemloop.model.grammar.json_rules import (
    alternatives,
    any_order,
    for_its_type,
    listed_properties,
    string_choices,
)
from stemloop.model.grammar.lark import ANY, Lark, either, quote
from stemloop.model.grammar.schema import KEYWORDS_OF_TYPE, Schema
from stemloop.model.grammar.string_formats import FORMATS
from stemloop.records import Json


def refusal(keyword: str) -> ValueError:
    return ValueError(
        f"the keyword {keyword} can't be enforced here in this model's syntax for tool calls"
    )


def listed_arguments(schema: Schema) -> Json | None:
    """The schema of a call's arguments if it lists them, or None if it allows any."""
    [root, *others] = union_of(schema, schema.root)
    if others:
        raise refusal("anyOf")
    if listed_properties(root) is not None:
        return root
    if keywords := [key for key, value in root.items() if value and key != "type"]:
        raise refusal(keywords[-1])
    return None


def named_arguments(
    lark: Lark, root: Json, names: str, member: Callable[[str, Json], str], gap: str
) -> str:
    """The arguments in any order. `names` is the pattern of those that the syntax can write."""
    properties, required = listed_properties(root) or {}, root.get("required", ())
    if not all(re.fullmatch(names, name) for name in properties):
        raise refusal("properties")
    members = {name: member(name, part) for name, part in properties.items()}
    return any_order(lark, members, required, gap) + "?" * (not required) if members else ""


def union_of(schema: Schema, node: Json) -> Iterator[Json]:
    """The schemas of which `node` is the union, through references."""
    waiting, seen = [node], set()
    while waiting:
        if (node := for_its_type(waiting.pop())).keys() == {"$ref"}:
            waiting += [] if node["$ref"] in seen else [schema.target(node)]
            seen.add(node["$ref"])
        elif parts := alternatives(node):
            waiting += parts
        else:
            yield node


def text_of(node: Json) -> str:
    """For a terminal: the texts that a string's schema allows."""
    if choices := string_choices(node):
        return either(map(quote, choices))
    for keyword in node.keys() - KEYWORDS_OF_TYPE["string"] - {"type"}:
        raise refusal(keyword)
    parts = [f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/"]
    if "format" in node:
        if node["format"] not in FORMATS:
            raise refusal("format")
        parts.append(f"/{FORMATS[node['format']]}/")
    if pattern := node.get("pattern"):  # it may match anywhere, unless it is anchored
        start, end = pattern.startswith("^"), bool(re.search(r"(?<!\\)\$$", pattern))
        inner = regex_to_lark(pattern[start : len(pattern) - end], "dw")
        parts.append(f"({ANY * (not start)} /(?:{inner})/ {ANY * (not end)})")
        if LLMatcher.validate_grammar(f"start: TEXT\nTEXT: {parts[-1]}"):
            raise refusal("pattern")
    return " & ".join(parts)
