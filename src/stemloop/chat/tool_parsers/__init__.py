"""Parsing tool calls out of a reply, with one parser for each model family's syntax.

A model may repeat itself without end, so every pattern here runs in linear time.
"""

from typing import NamedTuple

from stemloop.chat.json_text import is_json
from stemloop.chat.reasoning import HARMONY_CALL
from stemloop.chat.tool_parsers.base import ParsedReply, ToolParser
from stemloop.chat.tool_parsers.json_calls import (
    parse_harmony,
    parse_hermes,
    parse_llama,
    parse_mistral,
    parse_nemotron,
)
from stemloop.chat.tool_parsers.literal_calls import parse_gemma, parse_lfm, parse_olmo
from stemloop.chat.tool_parsers.xml_calls import parse_glm, parse_qwen_xml
from stemloop.records import Json, split_reasoning

__all__ = [
    "SYNTAXES",
    "ParsedReply",
    "Syntax",
    "ToolParser",
    "parse_any_format",
    "parse_gemma",
    "parse_glm",
    "parse_harmony",
    "parse_hermes",
    "parse_lfm",
    "parse_llama",
    "parse_mistral",
    "parse_nemotron",
    "parse_olmo",
    "parse_qwen_xml",
    "parse_reply",
]


class Syntax(NamedTuple):
    name: str  # for users
    openers: tuple[str, ...]  # the texts that may start a call
    may_garble: bool = False  # whether some templates write its strings with no escapes


SYNTAXES: dict[ToolParser, Syntax] = {
    parse_hermes: Syntax("Hermes", ("<tool_call>",)),
    parse_qwen_xml: Syntax("Qwen XML", ("<tool_call>",)),
    parse_mistral: Syntax("Mistral", ("[TOOL_CALLS]",)),
    parse_llama: Syntax("Llama", ("<|python_tag|>", "{")),
    parse_glm: Syntax("GLM", ("<tool_call>",)),
    parse_harmony: Syntax("Harmony", (HARMONY_CALL,)),
    parse_nemotron: Syntax("Nemotron", ("<TOOLCALL>",)),
    parse_gemma: Syntax("Gemma 4", ("<|tool_call>",), may_garble=True),
    parse_lfm: Syntax("LFM2", ("<|tool_call_start|>",), may_garble=True),
    parse_olmo: Syntax("OLMo 3", ("<function_calls>",)),
}


def parse_any_format(text: str, tools: list[Json]) -> ParsedReply:
    """Try every parser, for saved text from a model whose template we don't have."""
    results = [parser(text, tools) for parser in SYNTAXES]
    if with_calls := [parsed for parsed in results if parsed.calls]:
        return max(with_calls, key=lambda parsed: (len(parsed.calls), -parsed.broken))
    return max(results, key=lambda parsed: parsed.broken)


def parse_reply(text: str, tools: list[Json], parser: ToolParser) -> ParsedReply:
    """Split a reply into text and tool calls. Calls inside its reasoning don't count."""
    if not tools:
        return ParsedReply(text)
    reasoning, answer = split_reasoning(text)
    if parser in SYNTAXES and parser is not parse_llama and is_json(answer):
        return ParsedReply(text)  # any tags are inside its strings
    if reasoning and not reasoning.lstrip().startswith("<think>"):
        whole = parser(text, tools)
        if whole.calls and "</think>" not in whole.content:  # the tag was part of an argument
            return whole
    parsed = parser(answer, tools)
    return ParsedReply(reasoning + parsed.content, parsed.calls, parsed.broken)
