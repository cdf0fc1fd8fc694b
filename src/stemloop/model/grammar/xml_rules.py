"""The rules for a call's arguments in Qwen's and GLM's XML, where a string has no quotes."""

from abc import ABC, abstractmethod

from stemloop.model.grammar.json_rules import JsonRules, string_choices
from stemloop.model.grammar.lark import ANY, Lark, either, holding, quote
from stemloop.model.grammar.schema import Schema
from stemloop.model.grammar.unquoted import (
    listed_arguments,
    named_arguments,
    refusal,
    text_of,
    union_of,
)
from stemloop.records import Json

_WORDS = {"null": ("null", "None"), "boolean": ("true", "false", "True", "False")}
_LIKE_JSON = r"/[-0-9\[{\s](?s:.*)/"
_ANY_NAME = "/[a-zA-Z0-9_.-]+/"


class XmlRules(ABC):
    tags: tuple[str, ...]  # that a value can't hold
    names: str  # the pattern of the names that can be written
    closing: str  # of a value
    gap = ""  # after each argument

    def __init__(self, lark: Lark, schema: Schema) -> None:
        self.lark, self.schema, self._json = lark, schema, JsonRules(lark, schema)

    def arguments(self) -> str:
        """Raises ValueError, with the keyword, for what this syntax can't express."""
        if (root := listed_arguments(self.schema)) is None:
            return f"({self._member(_ANY_NAME, {})})*"
        return named_arguments(
            self.lark, root, self.names, lambda name, node: self._member(quote(name), node), ""
        )

    @abstractmethod
    def _opening(self, name: str) -> str:
        """What comes before a value. `name` is a terminal."""

    def _member(self, name: str, node: Json) -> str:
        return f"{self._opening(name)} {self._value(node)} {self.gap}"

    def _value(self, node: Json) -> str:
        lark, texts, words, as_json = self.lark, list[str](), list[str](), list[str]()
        free = f"{ANY} & ~{holding(*self.tags)}"
        for option in union_of(self.schema, node):
            kind = option.get("type")
            if not option:
                return lark.ending_with(self.closing, free)
            if kind == "string" or string_choices(option):
                texts.append(text_of(option))
            elif len(option) == 1 and isinstance(kind, str) and kind in _WORDS:
                words += map(quote, _WORDS[kind])
            elif isinstance(kind, str) or _lists_no_text(option):
                as_json.append(f"{self._json.rule(option)} {lark.literal(self.closing)}")
            else:  # it may allow a string, which JSON would put in quotes
                raise refusal(next(key for key in option if key != "type"))
        # The parser reads as JSON whatever it can, so a string must look like no other option.
        unlike = f" & ~{_LIKE_JSON}" * bool(as_json)
        plain = [f"({text} & {free}{unlike})" for text in texts] + words
        options = [lark.ending_with(self.closing, either(plain))] if plain else []
        return either(options + as_json)


class QwenRules(XmlRules):
    tags = "<parameter=", "</parameter>", "</function>", "<tool_call>", "</tool_call>"
    closing, names = "\n</parameter>\n", "[^<>]+"

    def _opening(self, name: str) -> str:
        return self.lark.terminal(f'"<parameter=" {name} ">\\n"')


class GlmRules(XmlRules):
    tags = "<arg_value>", "</arg_value>"
    closing, names, gap = "</arg_value>", r"[^<>\s]([^<>]*[^<>\s])?", '"\\n"?'

    def _opening(self, name: str) -> str:
        start, end, value = map(self.lark.literal, ("<arg_key>", "</arg_key>", "<arg_value>"))
        return f"{start} {name} {end} {self.gap} {value}"


def _lists_no_text(node: Json) -> bool:
    values = [node["const"]] if "const" in node else node.get("enum", [""])
    return not any(isinstance(value, str) for value in values)
