import pytest
from support import CHATML, byte_tokenizer, chat_of
from tiny_models import EOS
from transformers import AutoTokenizer

from stemloop.chat import tool_parsers as calls
from stemloop.chat.messages import call_message, clean_messages
from stemloop.chat.template import ChatFormat
from stemloop.chat.tool_schemas import clean_tools

SCHEMA = {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = clean_tools([{"name": "get.weather", "description": "The forecast.", "parameters": SCHEMA}])
CALL = {"name": "get.weather", "arguments": {"zip": "90210", "days": 2}}
ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]


def encode(chat, text):
    return chat.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("name", "special", "dialect", "own"),
    [
        ("qwen2_5", [], calls.parse_hermes, True),
        ("qwen3", [], calls.parse_hermes, True),
        ("qwen3_thinking_2507", [], calls.parse_hermes, True),
        ("qwen3_coder", [], calls.parse_qwen_xml, True),
        ("qwen3_5_think", [], calls.parse_qwen_xml, True),
        ("llama3_1", ["<|eot_id|>"], calls.parse_llama, True),
        ("mistral_medium_3_5", ["</s>"], calls.parse_mistral, True),
        ("smollm2", [], calls.parse_hermes, False),
        ("gemma", ["<end_of_turn>"], calls.parse_hermes, False),
        ("gemma3", ["<end_of_turn>"], calls.parse_hermes, False),
    ],
)
def test_a_call_is_read_back_as_the_template_wrote_it(name, special, dialect, own):
    chat = chat_of(name, special)
    assert chat.tool_parser is dialect
    assert ("built-in tool format" not in chat.tokenizer.chat_template) == own
    asked = chat.text(ASK, TOOLS)
    assert all(text in asked for text in ("Be brief.", "The forecast.", "Rain?"))
    said = chat.text([*ASK, call_message("", [CALL])], TOOLS, open_turn=False)
    assert said.startswith(asked)
    tokens = encode(chat, said[len(asked) :])
    end = next(i for i, token in enumerate(tokens) if token in chat.stop)
    assert chat.parse(encode(chat, asked), tokens[: end + 1], TOOLS).calls == [CALL]
    answered = [*ASK, call_message("", [CALL]), {"role": "tool", "content": "dry all week"}]
    assert "dry all week" in chat.text(answered, TOOLS)


def test_the_fallback_is_saved_with_the_tokenizer_and_leaves_plain_chat_alone(
    smol, tmp_path, caplog
):
    original = AutoTokenizer.from_pretrained(smol)
    assert "forecast" not in original.apply_chat_template(ASK, tools=TOOLS, tokenize=False)
    chat = ChatFormat(AutoTokenizer.from_pretrained(smol))
    assert "built-in format" in caplog.text
    chat.tokenizer.save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    opened = {"tokenize": False, "add_generation_prompt": True}
    assert saved.apply_chat_template(ASK, tools=TOOLS, **opened) == chat.text(ASK, TOOLS)
    for messages in (ASK, ASK[1:]):
        assert chat.text(messages, []) == original.apply_chat_template(messages, **opened)
    assert ChatFormat(saved).tokenizer.chat_template == chat.tokenizer.chat_template


def test_arguments_as_text_or_object_give_the_same_tokens():
    def prompt(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        raw = [
            ASK[1],
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "1"},
        ]
        return chat_of("qwen2_5").prompt(clean_messages(raw), TOOLS)

    assert prompt('{"x":1}') == prompt({"x": 1})


def test_reasoning_opened_by_the_template_is_rendered_again_in_one_block():
    chat = chat_of("qwen3_thinking_2507")
    content = chat.parse(chat.prompt(ASK, []), [*encode(chat, "a</think>b"), EOS], []).content
    assert content == "<think>\na</think>b"
    again = chat.text([*ASK, call_message(content, [])], [], open_turn=False)
    assert again.count("<think>") == 1 and "<think>\na\n</think>\n\nb" in again


def test_the_templates_end_of_turn_stops_a_reply_beside_the_listed_ids():
    chat = chat_of("gemma3", ["<end_of_turn>"], stop=[106])
    assert chat.stop == {EOS, 106, chat.tokenizer.convert_tokens_to_ids("<end_of_turn>")}


def test_template_arguments_reach_the_template():
    assert "</think>" in chat_of("qwen3", template_args={"enable_thinking": False}).text(ASK, [])
    assert "</think>" not in chat_of("qwen3").text(ASK, [])


def test_a_model_without_a_template_gets_a_plain_one():
    chat = ChatFormat(byte_tokenizer(None))
    assert chat.text(ASK, []) == "System:\nBe brief.\n\nUser:\nRain?\n\nAssistant:\n"


def test_a_template_that_needs_no_help_is_left_alone():
    assert ChatFormat(byte_tokenizer(), uses_tools=False).tokenizer.chat_template == CHATML


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "f", "arguments": {"x": </tool_call>',
        '<tool_call>{"name": "f", "arguments": {}}',
        "<tool_call>[]</tool_call>",
        '<tool_call>{"arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"x": 1e999}}</tool_call>',
        pytest.param("<tool_call>" + "[" * 99999 + "</tool_call>", id="deep"),
        "[TOOL_CALLS] []",
        '{"name": "f", "parameters": {',
    ],
)
def test_a_broken_call_is_counted_and_stays_text(text):
    assert calls.parse_reply(text, TOOLS, calls.parse_any_format) == calls.ParsedReply(text, [], 1)


def test_parallel_calls_and_calls_that_are_only_thought_about():
    block = '<tool_call>{"name": "%s", "arguments": {}}</tool_call>'
    text = f"<think>{block % 'no'}</think>Sure.\n{block % 'a'}\n{block % 'b'}"
    parsed = calls.parse_reply(text, TOOLS, calls.parse_hermes)
    assert [call["name"] for call in parsed.calls] == ["a", "b"]
    assert parsed.content.endswith("</think>Sure.")
    listed = '[TOOL_CALLS] [{"name": "a", "arguments": {}}, {"name": "b", "arguments": {}}]'
    assert calls.parse_reply(listed, TOOLS, calls.parse_mistral).calls == parsed.calls
