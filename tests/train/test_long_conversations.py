"""A long conversation gets the tokens and masks of the plain way, for a linear amount of work."""

import random
from collections import Counter

import pytest
from support import CHATML, byte_tokenizer, chat_of
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.trainers import BpeTrainer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from stemloop.chat.messages import call_message
from stemloop.chat.template import ChatFormat
from stemloop.chat.token_rows import tokenize_conversation
from stemloop.chat.tool_schemas import clean_tools
from stemloop.records import Task
from stemloop.train.sft import SftExample

TEMPLATES = {
    "qwen2_5": [],
    "qwen3": [],
    "qwen3_thinking_2507": [],
    "qwen3_coder": [],
    "qwen3_5_think": [],
    "llama3_1": ["<|eot_id|>"],
    "mistral_medium_3_5": ["</s>"],
    "glm4moe": [],
    "smollm2": [],
    "gemma": ["<end_of_turn>"],
    "gemma3": ["<end_of_turn>"],
}
SCHEMA = {"type": "object", "properties": {"room": {"type": "string", "description": "Which."}}}
TOOLS = clean_tools([{"name": "ring", "description": "Ring a room.", "parameters": SCHEMA}])
WORDS = ["yes", "no", "the", "room", "is", "free", "12", "café", "\U0001f600", "\n", "ok."]


def conversation(seed, turns, calls=0.4, reasoning=0.0, learned=1.0, padding=0.0, parallel=True):
    """The options are shares of the replies."""
    rng = random.Random(seed)

    def words():
        text = " ".join(["so", *rng.choices(WORDS, k=rng.randrange(3)), rng.choice(WORDS[:7])])
        return f" {text}\n" if rng.random() < padding else text

    messages, trained = [{"role": "system", "content": words()}] * (seed % 2), []
    while len(trained) < turns:
        if not messages or messages[-1]["role"] != "tool":
            messages.append({"role": "user", "content": words()})
        count = rng.randint(1, 1 + parallel) if rng.random() < calls else 0
        made = [{"name": "ring", "arguments": {"room": words()}} for _ in range(count)]
        reply = call_message("" if made else words(), made)
        if rng.random() < reasoning / 2:
            reply["content"] = f"<think>\n{words()}\n</think>\n\n{reply['content']}"
        elif rng.random() < reasoning:
            reply["reasoning_content"] = words()
        trained += [len(messages)] * (rng.random() < learned)
        messages += [reply, *({"role": "tool", "content": words()} for _ in made)]
    return Task("0", messages, TOOLS if calls else [], {"trained": trained})


def shortcut(task, chat):
    """Raises where `Lesson.of` would fall back on the plain way."""
    return SftExample(tokenize_conversation(chat, task.messages, task.tools, task.info["trained"]))


@pytest.mark.parametrize("name", TEMPLATES)
def test_both_ways_agree_on_real_templates(name):
    chat = chat_of(name, TEMPLATES[name])
    kinds = [{"learned": 0.6}, {"reasoning": 0.4, "padding": 0.1}, {"calls": 0.8, "reasoning": 1}]
    for seed, kind in enumerate(kinds):
        task = conversation(seed, 20, parallel=chat.parallel_calls, **kind)
        assert shortcut(task, chat) == SftExample.turn_by_turn(task, chat), kind


def test_calls_keep_their_numbers_where_a_template_writes_them():
    template = chat_of("qwen2_5").tokenizer.chat_template
    numbered = template.replace("<tool_response>", "<tool_response>' + message.tool_call_id + '")
    chat, task = ChatFormat(byte_tokenizer(numbered)), conversation(0, 20, calls=0.8)
    assert "call00012" in chat.text(task.messages, TOOLS)
    assert shortcut(task, chat) == SftExample.turn_by_turn(task, chat)


def test_a_template_may_move_text_to_the_last_question():
    last = "(messages | selectattr('role', 'eq', 'user') | list | last)"
    template = CHATML.replace(
        "m.content", f"('Be brief. ' if m is sameas {last} else '') + m.content"
    )
    chat, task = ChatFormat(byte_tokenizer(template)), conversation(1, 30, calls=0, learned=0.7)
    assert shortcut(task, chat) == SftExample.turn_by_turn(task, chat)


def sentencepiece(template, scheme, end="<|im_end|>"):
    """As Llama 2's: a space is put before the text, or before each stretch of it."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.normalizer = normalizers.NFKC()
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    core.decoder = decoders.Metaspace(prepend_scheme=scheme)
    texts = [m["content"] + "\nuser\nassistant\n" for m in conversation(0, 200).messages]
    alphabet = [chr(code) for code in range(33, 127)]
    core.train_from_iterator(texts, BpeTrainer(vocab_size=200, initial_alphabet=alphabet))
    core.add_special_tokens(["<|im_start|>", end])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
    tokenizer.eos_token = "<|im_end|>"
    return ChatFormat(tokenizer)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_both_ways_agree_where_tokens_depend_on_what_came_before(name, smol):
    template = chat_of(name).tokenizer.chat_template
    chats = [sentencepiece(template, scheme) for scheme in ("first", "always")]
    chats.append(ChatFormat(AutoTokenizer.from_pretrained(smol, chat_template=template)))
    task = conversation(1, 30, reasoning=0.3, learned=0.7, padding=0.2)
    for chat in chats:
        assert shortcut(task, chat) == SftExample.turn_by_turn(task, chat)


@pytest.mark.parametrize("side", ["lstrip", "rstrip"])
def test_a_stop_token_that_swallows_spaces_changes_nothing(side):
    end = AddedToken("<|im_end|>", special=True, normalized=False, **{side: True})
    chat = sentencepiece(chat_of("qwen3").tokenizer.chat_template, "first", end)
    task = conversation(1, 30, padding=0.5)
    assert SftExample.of(task, chat) == SftExample.turn_by_turn(task, chat)


def said(word):
    return f"messages | selectattr('content', 'eq', '{word}') | list"


LOOKING_BACK = {
    "numbers its turns": CHATML.replace("m.content", "m.content + loop.index | string"),
    "marks every tenth": CHATML.replace("m.role", "m.role + '!' * (loop.index % 10 == 0)"),
    "counts in the prompt": CHATML + "{{ messages | length if messages | length > 40 }}",
    "warns when long": "{{ 'Be brief.' if messages | length > 50 }}" + CHATML,
    "forgets old turns": CHATML.replace("in messages", "in messages[-30:]"),
    "shows one turn": CHATML.replace("in messages", "in messages[-2:]"),
    "repeats the first question": CHATML.replace("m.content", "m.content + messages[0].content"),
    "puts the last question first": "{{ (messages | selectattr('role', 'eq', 'user') | list)[-1] }}"
    + CHATML,
    "has a switch": CHATML + f"{{{{ 'hush' if {said('/off')} and not {said('/on')} }}}}",
    "has a switch at the top": f"{{{{ 'hush' if {said('/off')} and not {said('/on')} }}}}" + CHATML,
    "goes back and forth": "{{ 'odd' if messages | length % 4 == 3 }}" + CHATML,
}


@pytest.mark.parametrize("kind", LOOKING_BACK)
def test_a_template_that_looks_far_back_gets_the_plain_result(kind):
    chat = ChatFormat(byte_tokenizer(LOOKING_BACK[kind]), uses_tools=False)
    task = conversation(0, 64, calls=0)
    # Both lie between the renders of the whole history after 32 and 64 turns.
    task.messages[2 * 34]["content"], task.messages[2 * 52]["content"] = "/off", "/on"
    assert SftExample.of(task, chat) == SftExample.turn_by_turn(task, chat)


def test_a_reply_that_cannot_be_learned_is_refused_in_the_same_words():
    task = conversation(0, 40, calls=0)
    task.messages[61]["content"] = "a <|im_end|> b"
    with pytest.raises(ValueError, match=r"a reply holds <\|im_end\|>"):
        SftExample.of(task, chat_of("qwen2_5"))


def work(name, task):
    """The characters that are rendered and tokenised, and the lesson."""
    chat, counts = chat_of(name, TEMPLATES[name]), Counter()
    render, encode = chat.tokenizer.apply_chat_template, chat.tokenizer.encode

    def rendering(*args, **options):
        counts["rendered"] += len(text := render(*args, **options))
        return text

    def encoding(text, **options):
        counts["tokenised"] += len(text)
        return encode(text, **options)

    chat.tokenizer.apply_chat_template, chat.tokenizer.encode = rendering, encoding
    return counts, SftExample.of(task, chat)


@pytest.mark.parametrize(
    ("name", "kind", "rows"),
    [
        ("qwen2_5", {"learned": 0.6}, 1),
        ("llama3_1", {"calls": 1, "parallel": False}, 1),  # one question, then only calls
        ("gemma3", {}, 1),
        ("qwen3", {"calls": 0}, 240),  # strips each reply's reasoning at the next question
    ],
)
def test_four_times_the_turns_are_about_four_times_the_work(name, kind, rows):
    (few, _), (many, lesson) = (work(name, conversation(1, n, **kind)) for n in (60, 240))
    assert all(many[key] < 5 * few[key] for key in ("rendered", "tokenised"))
    assert len(lesson.rows) == rows


def test_a_template_never_sees_the_notes_on_a_message():
    chat = ChatFormat(byte_tokenizer("{{ messages | tojson }}" + CHATML), uses_tools=False)
    plain = conversation(0, 2, calls=0).messages
    noted = [m | {"weight": 0, "meta": {"correction": "the answer"}} for m in plain]
    assert chat.text(noted, []) == chat.text(plain, [])
