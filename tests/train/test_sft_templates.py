"""SFT of base models, and with templates that hold one call a turn."""

import json

import pytest
import torch
from support import CHATML, byte_tokenizer, chat_of, save_tiny, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

import stemloop as sl
from stemloop.chat.messages import call_message
from stemloop.chat.template import ChatFormat

ASK = [{"role": "user", "content": "Open?"}]
END_OF_TURN, END_OF_TEXT, OTHER = 1, 258, 259


def base_model(folder, untrained=(), template=CHATML):
    """Its config stops at <|endoftext|>, and its template ends a turn with <|im_end|>."""
    model = AutoModelForCausalLM.from_pretrained(
        save_tiny(folder, "llama", eos_token_id=END_OF_TEXT)
    )
    head = model.lm_head.weight.data
    head *= 3
    for token in untrained:
        head[260:] = head[token] + 1e-3 * torch.randn(4, 32)
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer(template, ["<|endoftext|>", "<|other|>"])
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def options(tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Open?", "completion": "Yes."}])
    own = {"steps": 40, "lr": 1e-2, "save_every": 0, "backend.device": "cpu"}
    return own | {"data": data, "out": tmp_path / "run"}


def reply_of(folder):
    """By transformers alone, with the probability of its last token."""
    model, tokenizer = (k.from_pretrained(folder) for k in (AutoModelForCausalLM, AutoTokenizer))
    prompt = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=12)[0]
    last = model(input_ids=ids[None, :-1]).logits[0, -1].softmax(-1)[ids[-1]].item()
    return tokenizer.decode(ids[prompt.input_ids.shape[1] :]), last


@pytest.mark.parametrize("rank", [0, 16])
def test_a_trained_base_model_stops_at_the_end_of_its_turn(options, tmp_path, rank):
    run = sl.sft(model=base_model(tmp_path / "base"), lora={"rank": rank}, **options)
    merged = sl.export(model=run.path, out=tmp_path / "merged")
    for folder in [merged] if rank else [merged, run.model, *run.path.glob("checkpoints/*")]:
        assert reply_of(folder)[0] == "Yes.<|im_end|>"


@pytest.mark.parametrize(("rank", "stop"), [(16, "<|endoftext|>"), (0, "<|im_end|>")])
def test_a_model_learns_to_stop_though_its_end_of_turn_was_never_trained(
    options, tmp_path, rank, stop
):
    run = sl.sft(model=base_model(tmp_path / "base", [END_OF_TURN]), lora={"rank": rank}, **options)
    text, probability = reply_of(sl.export(model=run.path, out=tmp_path / "merged"))
    assert text == f"Yes.{stop}" and probability > 0.9


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("qwen2_5", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("llama3_1", "<|eot_id|>"),
        ("gemma", "<end_of_turn>"),
    ],
)
def test_only_the_ends_of_replies_are_replaced_in_a_real_template(name, end):
    chat = chat_of(name, [end, "<|endoftext|>"])
    old, new = (chat.encode(text)[0] for text in (end, "<|endoftext|>"))
    chat.stop |= {new}
    calling = call_message("", [{"name": "ring", "arguments": {"room": 1}}])
    messages = [*ASK, calling, {"role": "tool", "content": "rang"}, call_message("Yes.", []), *ASK]
    tools = [{"type": "function", "function": {"name": "ring"}}]
    before = chat.text(messages, tools)
    assert chat.replace_stop(old, new)
    after = chat.text(messages, tools)
    assert after.replace("<|endoftext|>", end) == before
    assert after.count("<|endoftext|>") == 2 and "Yes.<|endoftext|>" in after


def test_any_other_untrained_token_of_the_template_is_refused_before_training(options, tmp_path):
    template = CHATML.replace("m.content", "'<|other|>' + m.content")
    with pytest.raises(sl.InputError, match=r"never trained on <\|other\|>.*lora\.rank=0"):
        sl.sft(model=base_model(tmp_path / "base", [OTHER], template), **options)
    assert not options["out"].exists()


def test_parallel_calls_are_taught_as_turns_where_the_template_holds_one(options, tmp_path):
    model = save_tiny(tmp_path / "base", "llama", max_position_embeddings=4096)
    chat_of("llama3_1", ["<|eot_id|>"]).tokenizer.save_pretrained(model)
    calls = [
        {"id": name, "function": {"name": "ring", "arguments": {"room": name}}} for name in "ab"
    ]
    a, b = ({"role": "tool", "tool_call_id": name, "content": f"rang {name}"} for name in "ab")

    def calling(*calls):
        return {"role": "assistant", "tool_calls": calls}

    def first_step(name, *messages):
        rows = [{"tools": [{"name": "ring"}], "messages": [*ASK, *messages]}]
        own = {"data": write_jsonl(tmp_path / f"{name}.jsonl", rows), "out": tmp_path / name}
        (row,) = sl.sft(model=model, **options | own | {"steps": 1}).metrics
        return row["loss"], row["trained_tokens"]

    one, two, done = calling(calls[0]), calling(calls[1]), call_message("Done.", [])
    assert first_step("both", calling(*calls), b, a, done) == first_step(
        "turns", one, a, two, b, done
    )
    assert first_step("last", calling(*calls)) == first_step("last-turns", one, two)


def test_a_template_that_drops_a_second_call_in_silence_gets_it_as_a_turn():
    call = "'<tool_call>' + m.tool_calls[0].function | tojson + '</tool_call>'"
    first_only = f"({call} if m.tool_calls else m.content)"
    chat = ChatFormat(byte_tokenizer("{{ tools }}" + CHATML.replace("m.content", first_only)))
    calls = [{"name": "ring", "arguments": {"room": room}} for room in (1, 2)]
    results = [{"role": "tool", "content": f"rang {room}"} for room in (1, 2)]
    text = chat.text([*ASK, call_message("", calls), *results], [])
    places = [text.index(part) for part in ('"room": 1', "rang 1", '"room": 2', "rang 2")]
    assert places == sorted(places)


def test_a_template_argument_is_saved_with_its_value():
    args = {"style": {"tone": None, "sign": "it's \U0001f600 \\n"}}
    tokenizer = byte_tokenizer("{{ style | tojson }}" + CHATML)
    ChatFormat(tokenizer, template_args=args, uses_tools=False)
    text = tokenizer.apply_chat_template(ASK, tokenize=False)
    assert json.loads(text.partition("<|im_start|>")[0]) == args["style"]
