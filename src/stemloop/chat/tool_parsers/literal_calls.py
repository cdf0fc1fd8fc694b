"""The syntaxes with typed values that are not JSON. Each is rewritten as JSON, and read as that."""

import json
import re

from stemloop.chat.tool_parsers.base import (
    PYTHON_WORDS,
    STRING,
    ParsedReply,
    between,
    check_call,
    extract,
    inside,
    parse_json,
)
from stemloop.chat.tool_parsers.json_calls import read_list
from stemloop.records import Json

GEMMA_QUOTE = '<|"|>'
GEMMA_KEY = r'[^\s:,{}\[\]<"](?:[^:,{}\[\]<"]*[^\s:,{}\[\]<"])?'
PYTHON_NAME = r"[\w$@][\w.$@-]*"

_QUOTE = re.escape(GEMMA_QUOTE)
_GEMMA_STRING = rf"{_QUOTE}(?:(?!{_QUOTE}).)*+{_QUOTE}"
_GEMMA = between("<|tool_call>", "<tool_call|>", _GEMMA_STRING, quotes="")
_GEMMA_PART = re.compile(
    rf"(?P<string>{_GEMMA_STRING})|{STRING}|(?<=[{{,])\s*+(?P<key>(?>{GEMMA_KEY}))\s*+(?=:)|None",
    re.DOTALL,
)
# LFM2.5's first templates escape nothing, so an apostrophe inside a word does not end a string.
_PYTHON_STRING = rf"{STRING}|(?<!\w)'(?:[^'\\]++|\\.|(?<=\w)'(?=\w))*+'"
_LFM = between("<|tool_call_start|>", "<|tool_call_end|>", _PYTHON_STRING, "'\"")
_OLMO = between("<function_calls>", "</function_calls>", _PYTHON_STRING, "'\"")
_PYTHON_PART = re.compile(
    rf"(?P<string>{_PYTHON_STRING})|(?P<word>(?>{PYTHON_NAME}))\s*+(?P<sign>[(=])?"
    r"|(?P<end>\)(?P<newline>[^\S\n]*+\n\s*+(?=\w))?)|(?P<comma>,(?=\s*+[)\]}]))|(?P<bad>['\"].*)",
    re.DOTALL,
)


def parse_gemma(text: str, tools: list[Json]) -> ParsedReply:
    """<|tool_call>call:f{x:<|"|>text<|"|>,y:1}<tool_call|>: Gemma 4."""

    def read(block: str) -> list[Json]:
        body = inside(block, "<tool_call|>").strip()
        if not (found := re.fullmatch(r"call:([^\s{]++)\s*+(\{.*)", body, re.DOTALL)):
            raise ValueError("no function")
        arguments = parse_json(_GEMMA_PART.sub(_gemma_to_json, found[2]))
        return [check_call({"name": found[1], "arguments": arguments})]

    return extract(text, _GEMMA, read)


def parse_lfm(text: str, tools: list[Json]) -> ParsedReply:
    """<|tool_call_start|>[f(x='text', y=1), g()]<|tool_call_end|>: LFM2."""
    return extract(text, _LFM, lambda block: _read_python(inside(block, "<|tool_call_end|>")))


def parse_olmo(text: str, tools: list[Json]) -> ParsedReply:
    """<function_calls>f(x="text", y=1)</function_calls>, with a call on each line: OLMo 3."""
    return extract(text, _OLMO, lambda b: _read_python(f"[{inside(b, '</function_calls>')}]"))


def _gemma_to_json(part: re.Match[str]) -> str:
    if part["string"]:
        return json.dumps(part[0][len(GEMMA_QUOTE) : -len(GEMMA_QUOTE)])
    return json.dumps(part["key"]) if part["key"] else PYTHON_WORDS.get(part[0], part[0])


def _read_python(calls: str) -> list[Json]:
    """Python's own parser would refuse names such as `get-time` and `from`, and JSON's words."""
    depth = 0

    def to_json(part: re.Match[str]) -> str:
        nonlocal depth
        depth += (part["sign"] == "(") - bool(part["end"])
        if part["bad"] or depth > 1:
            raise ValueError("a string is not closed, or an argument is a call")
        if part["string"]:
            return json.dumps(_unescape(part[0][1:-1]))
        if part["sign"]:
            name = json.dumps(part["word"])
            return f"{name}:" if part["sign"] == "=" else f'{{"name":{name},"arguments":{{'
        if part["end"]:
            return "}}," if part["newline"] else "}}"
        return "" if part["comma"] else PYTHON_WORDS.get(part["word"], part["word"]) + " "

    return read_list(_PYTHON_PART.sub(to_json, calls))


def _unescape(text: str) -> str:
    """Templates write JSON's escapes and Python's. As in Python, an unknown one stays as it is."""

    def as_json(escape: re.Match[str]) -> str:
        if escape["json"]:
            return escape[0]
        if code := escape["code"]:
            return json.dumps(chr(min(int(code[1:], 16), 0x110000)))[1:-1]
        return json.dumps("'" if escape[0] == r"\'" else escape[0])[1:-1]

    pattern = (
        r"""\\(?:(?P<json>["\\/bfnrt]|u[0-9a-fA-F]{4})"""
        r"""|(?P<code>x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8})|.)|\""""
    )
    return str(json.loads(f'"{re.sub(pattern, as_json, text, flags=re.DOTALL)}"', strict=False))
