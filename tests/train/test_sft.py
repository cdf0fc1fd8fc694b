import json

import pytest
import torch
from safetensors.torch import load_file
from support import read_jsonl, untimed, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

import stemloop as sl
from stemloop.chat.messages import call_message


def chat(i):
    texts = [f"ask {i}", f"say {i}", "more", "x" * (i + 1)]
    return [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]


@pytest.fixture
def lesson(tiny, tmp_path):
    rows = [{"messages": chat(i)} for i in range(10)]
    return {
        "model": tiny(),
        "data": write_jsonl(tmp_path / "chats.jsonl", rows[:8]),
        "eval_data": write_jsonl(tmp_path / "held.jsonl", rows[8:]),
        "out": tmp_path / "sft",
        "batch_size": 2,
        "lr": 1e-2,
        "backend.device": "cpu",
    }


def rows_of(run, phase="train"):
    return [row for row in run.metrics if row["phase"] == phase]


def plain_loss(folder, chats, replies):
    """By transformers alone: the replies and their stop tokens are the only labels."""
    model, tokenizer = (k.from_pretrained(folder) for k in (AutoModelForCausalLM, AutoTokenizer))
    total = count = 0
    for messages in chats:
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt").input_ids
        labels = torch.full_like(ids, -100)
        for i in replies:
            opened = tokenizer.apply_chat_template(messages[:i], add_generation_prompt=True)
            span = slice(start := len(opened.input_ids), start + len(messages[i]["content"]) + 1)
            labels[0, span] = ids[0, span]
        own = int((labels >= 0).sum())
        total, count = total + model(input_ids=ids, labels=labels).loss.item() * own, count + own
    return total / count, count


@pytest.mark.parametrize(("turns", "replies"), [("all", [1, 3]), ("last", [3])])
@pytest.mark.parametrize(
    "backend", [{}, {"token_budget": 4}, {"prefix_tree": False}, {"gradient_checkpointing": True}]
)
def test_the_loss_is_that_of_the_replies_on_every_path(lesson, turns, replies, backend):
    run = sl.sft(**lesson | {"batch_size": 8, "turns": turns, "backend": backend})
    (row,), held = rows_of(run), rows_of(run, "eval")
    loss, count = plain_loss(lesson["model"], map(chat, range(8)), replies)
    assert (row["loss"], row["trained_tokens"]) == (pytest.approx(loss, abs=1e-4), count)
    loss, _ = plain_loss(lesson["model"], map(chat, (8, 9)), replies)
    assert held[0]["loss"] == pytest.approx(loss, abs=1e-4)
    assert (row["computed_tokens"] < row["flat_tokens"]) == ("prefix_tree" not in backend)


def test_per_turn_rows_cost_and_teach_what_whole_conversations_do(lesson, tmp_path):
    rows = [
        {"input": {"messages": chat(i)[:n]}, "target": chat(i)[n]} for n in (1, 3) for i in range(8)
    ]
    turns = write_jsonl(tmp_path / "turns.jsonl", rows)
    whole, parts = sl.sft(**lesson), sl.sft(**lesson | {"data": turns, "out": tmp_path / "parts"})
    assert untimed(parts.metrics) == untimed(whole.metrics)


def test_a_second_epoch_resumes_exactly(lesson, tmp_path):
    whole = sl.sft(**lesson | {"epochs": 2, "out": tmp_path / "whole"})
    assert len(rows_of(sl.sft(**lesson))) == 4
    seen = []
    run = sl.sft(**lesson | {"epochs": 2}, on_step=seen.append)
    assert untimed(seen) == untimed(rows_of(whole)[4:]) and len(seen) == 4
    ours, theirs = (load_file(r.model / "adapter_model.safetensors") for r in (run, whole))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    losses = {row["step"]: row["loss"] for row in rows_of(run, "eval")}
    assert losses[8] < losses[4] < losses[0] and run.best.name == "step-000008"
    sl.sft(**lesson | {"epochs": 2}, on_step=pytest.fail)


def test_a_folder_of_another_run_is_refused(lesson, job):
    sl.sft(**lesson)
    with pytest.raises(sl.InputError, match=r"content of data .* has changed"):
        sl.sft(**lesson | {"turns": "last"})
    with pytest.raises(sl.InputError, match="is a run of sft, not grpo"):
        sl.grpo(**job | {"out": lesson["out"]})


def test_a_held_out_conversation_is_not_trained_on(lesson, tmp_path):
    mixed = write_jsonl(tmp_path / "mixed.jsonl", [{"messages": chat(i)} for i in (0, 8, 1, 9)])
    options = lesson | {"eval_data": mixed, "batch_size": 8}
    (first,) = rows_of(sl.sft(**options))
    loss, _ = plain_loss(lesson["model"], map(chat, range(2, 8)), [1, 3])
    assert (first["n"], first["loss"]) == (6, pytest.approx(loss, abs=1e-4))
    assert [row["n"] for row in rows_of(sl.sft(**options, steps=2))] == [6, 6]


def test_long_conversations_are_dropped_and_counted_never_cut(lesson):
    with pytest.raises(sl.InputError, match="all 8 conversations are over the limit of 16"):
        sl.sft(**lesson | {"max_episode_tokens": 16})
    run = sl.sft(**lesson | {"max_episode_tokens": 58, "eval_data": None})
    counts = json.loads((run.path / "manifest.json").read_text())["tasks"]
    assert counts["train"] + counts["train_too_long"] == 8 and 0 < counts["train"] < 8


def test_a_reply_that_holds_a_stop_token_is_refused_by_line(lesson, tmp_path):
    rows = [{"prompt": "a", "completion": text} for text in ("fine<|im_end|>", "a<|im_end|>b")]
    with pytest.raises(sl.InputError, match=r"line 2: a reply holds <\|im_end\|>"):
        sl.sft(**lesson | {"data": write_jsonl(tmp_path / "stop.jsonl", rows)})


@pytest.mark.slow
def test_grpo_goes_on_from_a_warm_start_that_calls_tools(tiny, tmp_path):
    def f():
        """F."""
        return 1

    def said_b(task, trace):
        return float(trace.tool_results == ["1"] and trace.reply == "b")

    env = sl.Env(tools=[f], rewards=[said_b])
    asked = [{"role": "user", "content": "?"}]
    called = [call_message("", [{"name": "f", "arguments": {}}]), {"role": "tool", "content": "1"}]
    rows = [{"messages": [*asked, *called, call_message(end, [])]} for end in "ab"]
    data = write_jsonl(tmp_path / "chats.jsonl", rows)
    common = {"env": env, "data": data, "backend.device": "cpu"}
    options = {
        "steps": 200,
        "lr": 2e-2,
        "lora.rank": 0,
        "save_every": 0,
        "optim.schedule": "linear",
    }
    start = sl.sft(model=tiny(), out=tmp_path / "sft", **options, **common)
    options = {"steps": 8, "prompts_per_step": 1, "group_size": 16, "lr": 2e-3, "algo.kl": 0.01}
    run = sl.grpo(model=start.path, out=tmp_path / "rl", max_staleness=1, **options, **common)
    first, *_, last = rows_of(run)
    assert first["kl"] == pytest.approx(0, abs=1e-9) and last["kl"] > 1e-4
    assert 0.1 < first["reward"] < last["reward"]
    traces = read_jsonl(run.path / "rollouts/train-000008.jsonl")
    assert all(len(trace["turns"]) == 2 for trace in traces if trace["passed"])


def test_curated_rows_with_a_reward_but_no_verdict_are_learned(tiny, tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": word}, {"role": "assistant", "content": word}]}
        | {"reward": 0.8, "scores": {"feedback": 1}}
        for word in ("apple", "boat", "cloud")
    ]
    sl.curate(write_jsonl(tmp_path / "log.jsonl", rows), out=tmp_path / "data", holdout=0)
    run = sl.sft(model=tiny(), data=tmp_path / "data/train.jsonl", out=tmp_path / "run")
    assert run.metrics[-1]["n"] == 3
