"""Every family's template, through SFT, episodes and the server."""

import functools
import re
from itertools import chain

import pytest
from chat.formats import ALL, FAMILIES, TRL, family_chat, family_tokenizer
from rollout.test_episodes import Talk, add, one, play, trained
from support import chat_of

import stemloop as sl
from stemloop.chat.messages import call_message
from stemloop.chat.reasoning import HARMONY, reasoning_and_answer
from stemloop.chat.template import ChatFormat
from stemloop.chat.token_rows import tokenize_conversation
from stemloop.chat.tool_schemas import clean_tools
from stemloop.records import SamplingParams, split_reasoning
from stemloop.serving.openai_requests import Prompt
from stemloop.serving.openai_responses import Choice
from stemloop.train.advantages import turns_to_data
from stemloop.train.sft import SftExample

ASK = [{"role": "user", "content": "Add."}]
ADD = {"name": "add", "arguments": {"a": 1, "b": 2}}
ADDING = sl.Env(tools=[add], rewards=[one])
ADD_TOOLS = [ADDING.tools["add"].schema]
ARGUMENTS = {"at": [{"far": True, "km": 1.5}], "from": 'it\'s "7"\n<b>', "n": 7, "zip": "90210"}
TYPES = {"at": "array", "from": "string", "n": "integer", "zip": "string"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = clean_tools([{"name": "plan-trip.v2", "parameters": SCHEMA}, {"name": "ping"}])
CALL, PING = {"name": "plan-trip.v2", "arguments": ARGUMENTS}, {"name": "ping", "arguments": {}}

EXPECTED = {  # the call syntax, the reasoning format, and the stop tokens beside EOS
    "Qwen3-MoE": ("Hermes", "<think>", ""),
    "Qwen3-Next": ("Hermes", None, ""),
    "Qwen3.5": ("Qwen XML", "<think>", ""),
    "gpt-oss": ("Harmony", "analysis channel", "<|call|>"),
    "Gemma 4": ("Gemma 4", "thought channel", "<turn|> <|tool_response>"),
    "GLM-4": ("built-in", None, "<|user|>"),
    "GLM-4 MoE": ("GLM", "<think>", "<|user|> <|observation|>"),
    "Mistral": ("Mistral", "[THINK]", ""),
    "LFM2": ("LFM2", "<think>", ""),
    "SmolLM3": ("built-in", "<think>", ""),
    "Phi": ("built-in", None, "<|end|>"),
    "OLMo 3": ("OLMo 3", None, "<|im_end|>"),
    "Granite": ("Hermes", None, ""),
    "Nemotron-H": ("Qwen XML", "<think>", ""),
}
PLAIN = {name for name, (_, reasoning, _) in EXPECTED.items() if not reasoning} | {"LFM2 1.2B"}
every_family = pytest.mark.parametrize("name", ALL)
every_reasoner = pytest.mark.parametrize("name", [name for name in ALL if name not in PLAIN])


@functools.cache
def chat_named(name, thinks=True):
    return family_chat(name, enable_thinking=thinks)


def tokens_of(chat, message, tools, before=ASK):
    return chat.encode(chat.reply_text(message, tools, chat.prompt(before, tools)))


def lines_of(chat, replies, between, tools):
    """The tokens of each reply, in a conversation that has `between` after each."""
    messages, lines = [{"role": "user", "content": "Add."}], []
    for reply in replies:
        lines.append(tokens_of(chat, reply, tools, messages))
        messages += [reply, between]
    return lines


def stream(chat, tokens, tools, before=ASK, finish="stop"):
    """A choice, and the reasoning and answer that were streamed as its tokens came."""
    prompt = Prompt(chat.prompt(before, tools), SamplingParams(999, 1, chat.stop), [], ASK, tools)
    choice, sent = Choice(0, chat, prompt, [], []), []
    for token in tokens:
        choice.tokens.append(token)
        sent.append(choice.take_new_text())
    choice.end(finish)
    reasoning, answer, _ = zip(*sent, choice.take_new_text(), strict=True)
    return choice, "".join(reasoning), "".join(answer)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_formats_and_stop_tokens_are_found_from_its_template(name):
    chat, (syntax, reasoning, stops) = chat_named(name), EXPECTED[name]
    assert (chat.call_syntax_name, chat.reasoning_name) == (syntax, reasoning)
    assert {chat.decode([token]) for token in chat.stop} == {ALL[name].eos, *stops.split()}
    again = ChatFormat(chat.tokenizer)  # as when a trained model is loaded
    assert (again.call_syntax_name, again.stop) == (syntax, chat.stop)


@every_family
@pytest.mark.parametrize("thinks", [False, True])
def test_calls_are_read_back_with_their_types(name, thinks):
    chat = chat_named(name, thinks)
    for calls in [[CALL], [PING], *[[CALL, PING]] * chat.parallel_calls]:
        tokens = tokens_of(chat, call_message("", calls), TOOLS)
        assert [token in chat.stop for token in tokens].index(True) == len(tokens) - 1
        parsed = chat.parse(chat.prompt(ASK, TOOLS), tokens, TOOLS)
        assert (parsed.calls, parsed.broken) == (calls, 0)
        assert not split_reasoning(parsed.content)[1].strip()


@every_family
@pytest.mark.parametrize("thinks", [False, True])
def test_a_tool_episode_is_what_the_template_writes_and_what_sft_teaches(name, thinks):
    chat = chat_named(name, thinks)
    thought = "<think>\nHm.\n</think>" * (thinks and name not in PLAIN)
    thought = thought or "<think></think>" * (name == "OLMo 3 Think")  # it can't turn that off
    replies = [call_message(thought, [ADD])] * 2 + [call_message(f"{thought}It is 3.", [])]
    lines = lines_of(chat, replies, {"role": "tool", "content": '{"sum":3}'}, ADD_TOOLS)
    (trace,) = play(ADDING, lines, chat)
    assert (trace.tool_calls, trace.status) == ([ADD] * 2, "ok")
    reasoning, answer = reasoning_and_answer(trace.reply)
    assert (reasoning, answer.strip()) == ("Hm." * ("Hm." in thought), "It is 3.")
    messages = trace.messages.copy()
    messages[1::2] = replies
    for turn, end in zip(trace.turns, (1, 3, 5), strict=True):
        assert turn.prompt == chat.prompt(messages[:end], ADD_TOOLS)
    assert [*chain(*trained(trace))] == [*chain(*lines)]
    # Some templates leave the prompt's own tags, or earlier reasoning, out of the history.
    rewrites = {"Nemotron Nano 2": 3}
    rewrites |= {"LFM2": 2} if thinks else {"Qwen3-MoE": 3, "Gemma 4": 2, "Gemma 4, earlier": 2}
    data = turns_to_data(trace.turns)
    assert len(data) == rewrites.get(name, 1)
    example = SftExample.of(sl.Task("0", messages, ADD_TOOLS, {"trained": [1, 3, 5]}), chat)
    rows = [(list(tokens), list(mask)) for tokens, mask in example.rows]
    assert rows == [(datum.tokens, datum.weights) for datum in data]


@every_family
def test_a_long_conversation_is_tokenised_as_turn_by_turn(name):
    chat, result = chat_named(name), {"role": "tool", "content": "3"}
    step = [*ASK, call_message("Let me see.", [ADD]), result, call_message("<think>a</think>3", [])]
    messages, replies = step * 6, list(range(1, 24, 2))
    slow = SftExample.turn_by_turn(sl.Task("0", messages, ADD_TOOLS, {"trained": replies}), chat)
    assert tokenize_conversation(chat, messages, ADD_TOOLS, replies) == slow.rows


@every_family
def test_the_next_turn_follows_an_answer_as_in_the_template(name):
    chat, replies = chat_named(name), [call_message(text, []) for text in ("One.", "Two.")]
    lines = lines_of(chat, replies, {"role": "user", "content": "And then?"}, [])
    (trace,) = play(sl.Env(episode=Talk, rewards=[one]), lines, chat)
    assert trace.turns[1].prompt == chat.prompt(trace.messages[:3], [])
    assert trace.answer.strip() == "Two."


@every_family
def test_the_model_is_told_of_a_broken_call(name):
    chat = chat_named(name, thinks=False)
    whole = tokens_of(chat, call_message("", [ADD]), ADD_TOOLS)
    lines = [whole[:-4] + whole[-1:], tokens_of(chat, call_message("Sorry.", []), ADD_TOOLS)]
    (trace,) = play(ADDING, lines, chat)
    assert (trace.tool_calls, trace.meta["broken_calls"]) == ([], 1)
    assert trace.messages[2]["content"][:20] in chat.decode(trace.turns[1].prompt)


@every_reasoner
def test_reasoning_is_streamed_apart_from_the_answer(name):
    chat = chat_named(name)
    for answer, calls in (("It is <b>3</b>.", []), ("", [CALL])):
        message = call_message(answer, calls) | {"reasoning_content": "Sum é\nthem."}
        tokens = tokens_of(chat, message, TOOLS)
        choice, reasoning, sent = stream(chat, tokens, TOOLS)
        assert (reasoning, sent.strip()) == ("Sum é\nthem.", answer)
        assert (choice.message["reasoning_content"], choice.message["content"]) == (reasoning, sent)
        assert [call["function"] for call in choice.message.get("tool_calls", [])] == calls
        counted = chat.decode(tokens[: choice.reasoning_tokens])
        assert "them." in counted and "It" not in counted and "90210" not in counted


@every_reasoner
def test_unfinished_reasoning_is_no_answer(name):
    chat = chat_named(name)
    # After a tool's result, Gemma 4's prompt opens the reasoning.
    for before in (ASK, [*ASK, call_message("", [PING]), {"role": "tool", "content": "ok"}]):
        tokens = tokens_of(chat, call_message("<think>Maybe 4?!</think>3", []), TOOLS, before)
        tokens = tokens[: tokens.index(*chat.encode("!"))]
        assert stream(chat, tokens, TOOLS, before, "length")[1:] == ("Maybe 4?", "")
        reply = chat.parse(chat.prompt(before, TOOLS), tokens, TOOLS).content
        assert "Maybe" in reply and not split_reasoning(reply)[1]


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("Mistral", "Hi. [THINK]a[/THINK]b[THINK]c", "<think>a\nc</think>Hi. b"),
        ("Mistral", "[THINK]a</think>b[/THINK]c", "<think>a<\u200b/think>b</think>c"),
        ("Mistral", "[THINK][TOOL_CALLS]ping[ARGS]{}", "<think>[TOOL_CALLS]ping[ARGS]{}"),
        ("Gemma 4", "<|channel>thought\n<channel|>b", "b"),
        ("Gemma 4", "a<channel|>b", "a</think>b"),
        ("gpt-oss", "<|channel|>analysis<|message|>a<|end|><|start|>assistant", "<think>a"),
        ("gpt-oss", "<|channel|>analysis to=python<|message|>1 + 1", "<think>1 + 1"),
        ("gpt-oss", "<|channel|>notes<|message|>a", "<think>a"),
        ("gpt-oss", "<|channel|>final <|constrain|>json<|message|>{}", "{}"),
        ("gpt-oss", "No header.", "No header."),
    ],
)
def test_unusual_replies_keep_their_reasoning_out_of_the_answer(name, text, content):
    chat = chat_named(name)
    parsed = chat.parse([], chat.encode(text), TOOLS)
    assert (parsed.content, parsed.calls) == (content, [])


def test_a_marker_that_is_spelt_in_plain_tokens_is_text():
    chat, text = chat_named("Mistral"), "Write [THINK] first."
    assert chat.parse([], [token for c in text for token in chat.encode(c)], []).content == text


def test_harmony_reads_a_preamble_and_a_recipient_after_the_channel():
    chat = chat_named("gpt-oss")
    text = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    text += "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}<|call|>"
    choice, _, answer = stream(chat, chat.encode(text), TOOLS)
    assert (answer, choice.message["tool_calls"][0]["function"]) == ("One moment.", PING)


def test_a_text_completion_is_not_translated():
    chat, text = chat_named("Mistral"), "[THINK]a[/THINK]b"
    prompt = Prompt([0], SamplingParams(99, 1, chat.stop), [], ASK)
    choice = Choice(0, chat, prompt, chat.encode(f"{text}</s>"), [], is_chat=False)
    choice.end("stop")
    assert choice.message["content"] == text


@pytest.mark.parametrize("name", ["Gemma 4", "Gemma 4, earlier"])
def test_text_beside_a_call_does_not_end_gemmas_turn(name):
    step = [*ASK, call_message("One moment.", [PING]), {"role": "tool", "content": "ok"}]
    prompt = chat_named(name, thinks=False).text(step, TOOLS)
    assert prompt.endswith("<tool_response|>")
    assert ("One moment.<|tool_call>" in prompt) == (name == "Gemma 4")


def test_a_stop_token_that_opens_the_wrong_turn_is_not_kept():
    chat = chat_named("GLM-4 MoE")
    line = tokens_of(chat, call_message("", [ADD]), ADD_TOOLS)
    (trace,) = play(ADDING, [line[:-1] + chat.encode("<|user|>"), "3"], chat)
    assert "</tool_call><|observation|>" in chat.decode(trace.turns[1].prompt)


@pytest.mark.parametrize("name", ["Gemma 4", "GLM-4.7", "Qwen3.5"])
def test_reasoning_that_the_prompt_turns_off_is_refused(name):
    with pytest.raises(ValueError, match="enable_thinking=true"):
        tokens_of(chat_named(name, thinks=False), call_message("<think>a</think>b", []), [])


@pytest.mark.parametrize("value", ["a', n='b", r"C:\new"])
def test_an_argument_that_the_template_garbles_is_refused(value):
    message = call_message("", [{"name": "ping", "arguments": {"to": value}}])
    assert chat_named("LFM2").reply_text(message, TOOLS)
    with pytest.raises(ValueError, match="does not escape"):
        chat_named("LFM2.5, first").reply_text(message, TOOLS)


def test_calls_that_carry_ids_are_taught_with_those_of_the_history():
    tokenizer = family_tokenizer("Mistral")  # as Mistral Small 3.2 writes them
    named = "'[CALL_ID]' + tool['id'] + '[ARGS]'"
    tokenizer.chat_template = tokenizer.chat_template.replace("'[ARGS]'", named)
    chat, step = ChatFormat(tokenizer), [call_message("", [ADD]), {"role": "tool", "content": "3"}]
    task = sl.Task("0", [*ASK, *step, *step], ADD_TOOLS, {"trained": [1, 3]})
    ((tokens, _),) = SftExample.of(task, chat).rows
    assert "[CALL_ID]call00001" in chat.decode(tokens)


@pytest.mark.parametrize(
    ("name", "channel"),
    [
        ("gpt-oss", HARMONY.write("a") + "<|channel|>final<|message|>"),
        ("Gemma 4", "<|channel>thought\na<channel|>"),
    ],
)
def test_think_tags_after_a_familys_own_reasoning_are_reasoning_too(name, channel):
    chat = chat_named(name)
    tokens = chat.encode(f"{channel}<think>b</think><answer>C</answer>")
    assert chat.parse([], tokens, []).content == "<think>a\nb</think><answer>C</answer>"
    assert stream(chat, tokens, [])[1:] == ("a\nb", "<answer>C</answer>")


def unknown_chat(template):
    special = re.findall(r"<\|\w+\|>", (TRL / f"{template}.jinja").read_text())
    return chat_of(template, sorted(set(special)))


def test_reasoning_that_ends_in_a_stop_token_is_not_trained_on():
    reply = {"role": "assistant", "content": "Three.", "reasoning_content": "One and two."}
    with pytest.raises(ValueError, match="remove reasoning_content"):
        tokens_of(unknown_chat("inkling"), reply, [])


def test_a_format_of_reasoning_that_we_have_no_code_for_is_learned_from_the_template():
    chat = unknown_chat("muse_glimmer")
    reply = {"role": "assistant", "content": "Three."}
    thinking = tokens_of(chat, reply | {"reasoning_content": "One and two."}, [])
    assert chat.decode(thinking).count("One and two.") == 1
    assert stream(chat, thinking, [])[1:] == ("One and two.", "Three.")
    assert stream(chat, tokens_of(chat, reply, []), [])[1:] == ("", "Three.")
    assert split_reasoning(chat.parse([], thinking[:8], []).content)[1] == ""


def test_a_call_that_the_template_puts_before_the_reasoning_is_refused():
    with pytest.raises(ValueError, match="inside the reasoning"):
        reply = call_message("<think>Sum.</think>", [ADD])
        tokens_of(unknown_chat("lfm2_2_5_vl_v2"), reply, ADD_TOOLS)
