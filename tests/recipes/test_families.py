"""Each published family, with its chat template, through every command that runs a model."""

import pytest
import torch
from chat.formats import family_tokenizer
from safetensors.torch import load_file
from support import noise, read_jsonl, save_tiny, write_jsonl
from tiny_models import PUBLISHED, SHARING

import stemloop as sl
from stemloop.chat.fallback_templates import TOOLS_MARK
from stemloop.chat.template import ChatFormat

SYSTEM = {"role": "system", "content": "Help with orders."}


def find(order: int) -> str:
    """Find an order."""
    return "sent"


def chat(order):
    call = {"id": "call00001", "function": {"name": "find", "arguments": {"order": order}}}
    return [
        SYSTEM,
        {"role": "user", "content": f"order {order}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "sent", "tool_call_id": "call00001"},
        {"role": "assistant", "content": "It was sent."},
    ]


@pytest.fixture(params=PUBLISHED)
def base(request, tmp_path):
    family, tokenizer = PUBLISHED[request.param][-1], family_tokenizer(request.param)
    own = {
        "vocab_size": 288,
        "eos_token_id": tokenizer.eos_token_id,
        "max_position_embeddings": 4096,
    }
    own |= {"vocab_size_per_layer_input": 288} if "gemma4" in family else {}
    if text := SHARING[family].get("text_config"):
        own = {"text_config": text | own}
    save_tiny(folder := tmp_path / "base", family, **own)
    tokenizer.save_pretrained(folder)
    return folder


def test_sft_grpo_a_resume_eval_export_and_serve(base, tmp_path, start):
    tasks = write_jsonl(tmp_path / "tasks.jsonl", [{"messages": chat(i)[:2]} for i in range(4)])
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat(i)} for i in range(4)])
    env, cpu = sl.Env(tools=[find], rewards=[noise]), {"backend": {"device": "cpu"}}
    common = {"env": env, "lr": 1e-2, "lora": {"rank": 4, "alpha": 8}, **cpu}
    sft = sl.sft(model=base, data=chats, out=tmp_path / "sft", steps=1, **common)

    common |= {"model": sft.path, "data": tasks, "prompts_per_step": 2, "group_size": 3}
    common |= {"max_new_tokens": 4}
    whole = sl.grpo(out=tmp_path / "whole", steps=2, **common)
    sl.grpo(out=tmp_path / "resumed", steps=1, **common)
    resumed = sl.grpo(out=tmp_path / "resumed", steps=2, **common)
    weights = [load_file(run.model / "adapter_model.safetensors") for run in (whole, resumed, sft)]
    torch.testing.assert_close(weights[0], weights[1])
    assert not all(map(torch.equal, weights[0].values(), weights[2].values()))
    for row in whole.metrics:
        assert row["computed_tokens"] < row["flat_tokens"] / 2 and row["logprob_gap"] < 1e-4

    merged, replies = sl.export(model=whole.path, out=tmp_path / "merged"), []
    for number, model in enumerate([whole.path, merged]):
        out = tmp_path / f"eval{number}"
        sl.evaluate(model=model, env=env, data=tasks, out=out, max_new_tokens=4, **cpu)
        replies.append([row["messages"][2:] for row in read_jsonl(out / "traces.jsonl")])
    assert len(replies[0]) == 4 and replies[0] == replies[1]

    answer = start(model=merged).chat.completions.create(
        model="m",
        messages=chat(0)[:4],
        tools=env.with_tools(sl.Task("t", [])).tools,
        max_tokens=4,
        n=2,
        temperature=0,
    )
    first, second = (choice.message for choice in answer.choices)
    assert first == second and answer.usage.completion_tokens >= 2


@pytest.mark.parametrize("base", ["gpt-oss", "LFM2", "GLM-4 MoE"], indirect=True)
def test_a_run_that_began_in_the_built_in_call_syntax_resumes_in_it(base, tmp_path, monkeypatch):
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat(i)} for i in range(4)])
    options = {"model": base, "data": chats, "env": sl.Env(tools=[find], rewards=[noise])}
    options |= {"out": tmp_path / "run", "backend": {"device": "cpu"}}
    with monkeypatch.context() as patch:  # as in the release that could not read these calls
        patch.setattr(ChatFormat, "_detect_tool_parser", lambda _: None)
        before = (sl.sft(steps=1, **options).model / "chat_template.jinja").read_text()
    assert TOOLS_MARK in before
    assert (sl.sft(steps=2, **options).model / "chat_template.jinja").read_text() == before
