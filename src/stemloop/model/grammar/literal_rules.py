"""The rules for a call's arguments in Python's syntax and in Gemma 4's. Both are close to JSON."""

import json
import re

from stemloop.chat.tool_parsers.literal_calls import GEMMA_KEY, GEMMA_QUOTE, PYTHON_NAME
from stemloop.model.grammar.json_rules import COMMA, JsonRules, string_choices
from stemloop.model.grammar.lark import either, holding, quote
from stemloop.model.grammar.unquoted import listed_arguments, named_arguments, refusal, text_of
from stemloop.records import Json

_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1F\x7F]|\\['"\\nrt])*'/"""
_PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}


class PythonRules(JsonRules):
    """JSON, or Python's spelling of a plain string, a boolean or null."""

    def arguments(self) -> str:
        """What goes between a call's parentheses."""
        if (root := listed_arguments(self.schema)) is None:
            pair = f"/[a-zA-Z_][a-zA-Z0-9_]*=/ {self.rule({})}"
            return f"({pair} ({COMMA} {pair})*)?"
        return named_arguments(
            self.lark, root, PYTHON_NAME, lambda k, v: f"{quote(k + '=')} {self.rule(v)}", COMMA
        )

    def _body(self, node: Json) -> str:
        body, kind = super()._body(node), node.get("type")
        if texts := string_choices(node):
            plain = [quote(f"'{text}'") for text in texts if not re.search(r"['\\]", text)]
            return either([body, *plain])
        if node == {"type": "string"}:
            return either([body, _SINGLE_QUOTED])
        if len(node) == 1 and isinstance(kind, str) and kind in _PYTHON_WORDS:
            return either([body, _PYTHON_WORDS[kind]])
        return body


class GemmaRules(JsonRules):
    """Keys are bare, and a string is unescaped text between two special tokens."""

    def _body(self, node: Json) -> str:
        if node.get("type") == "string" or string_choices(node):
            rest = self.lark.ending_with(GEMMA_QUOTE, f"{text_of(node)} & ~{holding(GEMMA_QUOTE)}")
            return f"{self.lark.literal(GEMMA_QUOTE)} {rest}"
        return super()._body(node)

    def _key(self, name: str | None) -> str:
        if name is None:
            return "/[a-zA-Z_][a-zA-Z0-9_]*/"
        if not re.fullmatch(GEMMA_KEY, name):
            raise refusal("properties")
        return quote(name)

    def _by_llguidance(self, node: Json) -> str:
        """It writes JSON, which is the same only where there are no strings or keys."""
        values = [node["const"]] if "const" in node else node.get("enum")
        has_no_text = values is not None and '"' not in json.dumps(values)
        if not (has_no_text or node.get("type") in ("integer", "number", "boolean", "null")):
            raise refusal(next(key for key in reversed(node) if key != "type"))
        return super()._by_llguidance(node)
