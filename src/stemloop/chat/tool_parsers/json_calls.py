"""The syntaxes in which a call's arguments are JSON."""

import json
import re
from contextlib import suppress

from stemloop.chat.reasoning import HARMONY_CALL
from stemloop.chat.tool_parsers.base import (
    STRING,
    ParsedReply,
    between,
    check_call,
    extract,
    inside,
    parse_json,
)
from stemloop.records import Json

_HERMES = between("<tool_call>", "</tool_call>")
_NEMOTRON = between("<TOOLCALL>", "</TOOLCALL>")
_MISTRAL = rf'\[TOOL_CALLS\]((?:[^"\[\\]++|\[(?!TOOL_CALLS\])|{STRING})*+|.*?)(?=\[TOOL_CALLS\]|\Z)'
# A server that skips special tokens logs a call without [ARGS].
_MISTRAL_NAMED = re.compile(r"\s*+([^\[{\s]++)(?:\[CALL_ID\]\w++)?(?:\[ARGS\]|(?=\{))(.*)", re.S)
_LLAMA = r'^\s*+(?:<\|python_tag\|>)?\s*+(\{(?=.*"(?:parameters|arguments)").*|\{\s*+"name".*)'
_BETWEEN_CALLS = re.compile(r"(?:[\s;,]|<\|python_tag\|>)*+")
_HARMONY_CALL = re.escape(HARMONY_CALL)
_HARMONY = (
    rf'{_HARMONY_CALL}([^\s<]*+<\|message\|>(?:[^"<\\]++|{STRING})*+(?={_HARMONY_CALL}|\Z)|.*)'
)


def parse_hermes(text: str, tools: list[Json]) -> ParsedReply:
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>: Qwen, and the built-in format."""
    return extract(
        text, _HERMES, lambda block: [check_call(parse_json(inside(block, "</tool_call>")))]
    )


def parse_llama(text: str, tools: list[Json]) -> ParsedReply:
    """The whole reply is {"name": ..., "parameters": ...}, or several joined by ";": Llama 3."""

    def read(block: str) -> list[Json]:
        calls, start = [], 0
        while start < len(block):
            end = json.JSONDecoder().raw_decode(block, start)[1]
            calls.append(check_call(parse_json(block[start:end])))
            gap = _BETWEEN_CALLS.match(block, end)
            start = gap.end() if gap else end
        return calls

    with suppress(ValueError, RecursionError):
        whole, names = parse_json(text), [tool["function"]["name"] for tool in tools]
        has_arguments = not isinstance(whole, dict) or whole.keys() & {"parameters", "arguments"}
        if not has_arguments and whole.get("name") not in names:
            return ParsedReply(text)  # an answer in JSON, such as a person's name and age
    return extract(text, _LLAMA, read)


def parse_mistral(text: str, tools: list[Json]) -> ParsedReply:
    """[TOOL_CALLS][{...}, ...], or [TOOL_CALLS]name[ARGS]{...} for each call."""

    def read(block: str) -> list[Json]:
        if named := _MISTRAL_NAMED.fullmatch(block):
            return [check_call({"name": named[1], "arguments": named[2]})]
        return read_list(block)

    return extract(text, _MISTRAL, read)


def parse_nemotron(text: str, tools: list[Json]) -> ParsedReply:
    """<TOOLCALL>[{"name": ..., "arguments": ...}, ...]</TOOLCALL>: Nemotron Nano 2."""
    return extract(text, _NEMOTRON, lambda block: read_list(inside(block, "</TOOLCALL>")))


def parse_harmony(text: str, tools: list[Json]) -> ParsedReply:
    """<|channel|>commentary to=functions.name<|message|>{...}: gpt-oss."""

    def read(block: str) -> list[Json]:
        if not (found := re.fullmatch(r"functions\.([^\s<]+)<\|message\|>(.*)", block, re.DOTALL)):
            raise ValueError("the recipient is not a function")
        return [check_call({"name": found[1], "arguments": found[2]})]

    return extract(text, _HARMONY, read)


def read_list(text: str) -> list[Json]:
    listed = parse_json(text)
    if not isinstance(listed, list) or not listed:
        raise ValueError("not a list of calls")
    return [check_call(call) for call in listed]
