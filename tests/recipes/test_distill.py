import pytest
import torch
from peft import AutoPeftModelForCausalLM
from support import byte_tokenizer, datum_of, plain_logprobs, read_jsonl, save_tiny, write_jsonl
from transformers import AutoModelForCausalLM

import stemloop as sl
from stemloop.cli.train import grpo_text
from stemloop.records import Turn
from stemloop.ui.curves import build_panels


def logprobs(model, run, name):
    turns = [Turn(**row["turns"][0]) for row in read_jsonl(run.path / "rollouts" / name)]
    return torch.cat([plain_logprobs(model, datum_of(turn)) for turn in turns])


def test_with_no_reward_the_student_moves_towards_its_teacher(job, tiny, tmp_path):
    held_out = write_jsonl(tmp_path / "held.jsonl", [{"prompt": f"say {i}"} for i in range(8, 72)])
    options = {
        "env": None,
        "teacher": tiny("qwen3"),
        "steps": 20,
        "group_size": 16,
        "eval_every": 0,
    }
    run = sl.grpo(**job | options | {"eval_data": held_out})
    before, after = run.metrics[0]["teacher_kl"], run.metrics[-1]["teacher_kl"]
    assert after < 0.85 * before and run.best.name == "step-000020"
    student = AutoPeftModelForCausalLM.from_pretrained(run.model)
    teacher = AutoModelForCausalLM.from_pretrained(tiny("qwen3"))
    own, taught = (logprobs(model, run, "eval-000020.jsonl") for model in (student, teacher))
    assert (own - taught).mean().item() == pytest.approx(after, abs=1e-4)
    assert (
        "KL to teacher" in grpo_text(run)
        and build_panels(run.metrics)[0].title == "KL to the teacher"
    )


def test_the_gradient_is_that_of_the_reward_plus_the_reverse_kl(job, tiny):
    run = sl.grpo(**job | {"teacher": tiny("qwen3"), "steps": 1, "lr": 0, "algo.distill": 0.5})
    student = AutoPeftModelForCausalLM.from_pretrained(run.model, is_trainable=True).eval()
    teacher = AutoModelForCausalLM.from_pretrained(tiny("qwen3"))
    own, taught = (logprobs(model, run, "train-000001.jsonl") for model in (student, teacher))
    rows = read_jsonl(run.path / "rollouts/train-000001.jsonl")
    rewarded = torch.tensor([r["meta"]["advantage"] for r in rows for _ in r["turns"][0]["tokens"]])
    (-(rewarded + 0.5 * (taught - own)).detach() * own).mean().backward()
    norm = torch.cat([p.grad.flatten() for p in student.parameters() if p.requires_grad]).norm()
    assert run.metrics[1]["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    assert run.metrics[0]["teacher_kl"] > 0
    with pytest.raises(sl.InputError, match="teacher was"):
        sl.grpo(**job | {"teacher": tiny(seed=1)})


def test_a_teacher_with_another_tokenizer_is_refused(job, tmp_path):
    student = save_tiny(tmp_path / "student", "llama")
    byte_tokenizer(special=["<extra>"]).save_pretrained(student)
    with pytest.raises(sl.InputError, match=r"another tokenizer.*'<extra>'"):
        sl.grpo(**job | {"model": student, "teacher": job["model"]})
    assert not job["out"].exists()
