"""Constrained decoding in each family's own format."""

import json

import pytest
from chat.formats import family_chat
from chat.test_families import chat_named
from model.test_grammar import (
    ARGUMENTS,
    CALL,
    NAMED,
    OTHER,
    TOOLS,
    TREE,
    TRIP,
    accepts,
    as_format,
    check_calls,
    random_replies,
    record,
    start,
)
from support import chat_of

from stemloop.chat.messages import call_message
from stemloop.chat.template import ChatFormat
from stemloop.chat.tool_schemas import clean_tools
from stemloop.model.grammar import UnsupportedSchema
from stemloop.records import split_reasoning

NAMES = [
    "gpt-oss",
    "Gemma 4",
    "GLM-4 MoE",
    "GLM-4.7",
    "Mistral",
    "LFM2",
    "OLMo 3",
    "Nemotron Nano 2",
]
every_syntax = pytest.mark.parametrize("name", NAMES)


@every_syntax
def test_whatever_the_masks_allow_is_a_valid_call(name):
    chat = chat_named(name, thinks=False)
    for reply in random_replies(chat, TOOLS, {"tool_choice": "required"}):
        check_calls(reply)
        assert reply.calls and not split_reasoning(reply.content)[1].strip()
    for reply in random_replies(chat, TOOLS, {}):
        check_calls(reply)


@every_syntax
@pytest.mark.parametrize("thought", ["", "Say {} or <b>?"])
def test_each_choice_allows_just_the_replies_that_it_should(name, thought):
    chat = chat_named(name)
    replies = {
        "text": call_message("It is dry.", []),
        "json": call_message('{"name": "Ann"}', []),
        "call": call_message("", [CALL]),
        "other": call_message("", [OTHER]),
        "invalid": call_message("", [CALL | {"arguments": ARGUMENTS | {"days": 31}}]),
    } | ({"two": call_message("", [OTHER, CALL])} if chat.parallel_calls else {})
    replies = {key: reply | {"reasoning_content": thought} for key, reply in replies.items()}
    for fields, expected in [
        ({}, "text json call other two"),
        ({"parallel_tool_calls": False}, "text json call other"),
        ({"tool_choice": "none"}, "text json"),
        ({"tool_choice": "required"}, "call other two"),
        ({"tool_choice": NAMED}, "other"),
        (as_format(TREE), "json call other two"),
        (as_format(TREE) | {"tool_choice": "none"}, "json"),
    ]:
        found = {key for key, reply in replies.items() if accepts(chat, reply, TOOLS, **fields)}
        assert found == set(expected.split()) & replies.keys(), fields


@every_syntax
def test_a_tool_without_a_schema_takes_any_arguments(name):
    loose, arguments = clean_tools([{"name": "plan"}]), {"a": "", "b": {"c": [1, None, "d"]}}
    call = call_message("", [{"name": "plan", "arguments": arguments}])
    assert accepts(chat_named(name), call, loose, tool_choice="required")


@pytest.mark.parametrize("name", ["gpt-oss", "Gemma 4", "Mistral"])
def test_an_answer_after_reasoning_fits_its_schema(name):
    for reply in random_replies(chat_named(name), [], as_format(record(a={"const": 1}))):
        assert json.loads(split_reasoning(reply.content)[1]) == {"a": 1}


def test_gemma_does_not_think_when_its_prompt_has_closed_the_channel():
    text, fields = '<|channel>thought\na<channel|>{"name": "a"}', as_format(TREE)
    assert accepts(family_chat("Gemma 4", enable_thinking=True), text, **fields)
    assert not accepts(family_chat("Gemma 4"), text, **fields)


def test_a_keyword_that_gemmas_syntax_cannot_enforce_is_refused():
    schema = record(pair={"type": "array", "prefixItems": [{"type": "string"}]})
    tools = clean_tools([{"name": "f", "parameters": schema, "strict": True}])
    with pytest.raises(UnsupportedSchema, match="prefixItems"):
        start(chat_named("Gemma 4"), tools, {})


def test_a_syntax_that_only_the_tokenizer_reads_can_be_forced_but_not_strict():
    tokenizer = chat_of("qwen2_5", ["<call>", "</call>"], uses_tools=False).tokenizer
    tokenizer.chat_template = tokenizer.chat_template.replace("tool_call>", "call>")
    call = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": call, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    chat, loose = ChatFormat(tokenizer), clean_tools([{"name": "plan.trip", "parameters": TRIP}])
    assert chat.call_syntax_name == "response template"
    tokens = chat.encode(chat.reply_text(call_message("", [CALL]), loose))
    assert chat.parse([], tokens, loose).calls == [CALL]
    assert accepts(chat, call_message("", [CALL]), loose, tool_choice="required")
    assert not accepts(chat, call_message("", [OTHER]), loose, tool_choice="required")
    with pytest.raises(UnsupportedSchema, match="strict"):
        start(chat, TOOLS, {})
