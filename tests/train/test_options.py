"""Each option reaches the place where it acts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import CHATML, read_jsonl, write_jsonl

import stemloop as sl
from stemloop.sampler.sampler import TreeSampler


def column(run, key):
    return [row[key] for row in run.metrics if row["phase"] == "train"]


def turns(run, name="train-000001"):
    return [trace["turns"][0] for trace in read_jsonl(run.path / f"rollouts/{name}.jsonl")]


def test_the_schedule_is_followed(job):
    run = sl.grpo(**job | {"steps": 4, "optim": {"schedule": "linear", "warmup_steps": 2}})
    assert column(run, "lr") == pytest.approx([0.005, 0.01, 0.01, 0.005])


def test_sampler_and_learner_share_the_temperature(job, tmp_path):
    cold = sl.grpo(**job | {"temperature": 0.5})
    warm = sl.grpo(**job | {"out": tmp_path / "warm"})
    assert max(column(cold, "logprob_gap")) < 1e-4
    assert column(cold, "entropy")[0] < column(warm, "entropy")[0] - 0.5


def test_the_gap_shows_a_sampler_that_misses_its_weights(job, monkeypatch):
    monkeypatch.setattr(TreeSampler, "load", lambda self, weights: None)
    run = sl.grpo(**job)
    fresh, stale = column(run, "logprob_gap")
    assert fresh < 1e-4 and stale > 0.05 and column(run, "staleness") == [0, 1]


def test_clipping_acts_on_later_updates(job, tmp_path):
    def loss(clip):
        algo = {"updates": 3, "clip_low": clip, "clip_high": clip, "correction": "none"}
        run = sl.grpo(**job | {"steps": 1, "algo": algo, "out": tmp_path / str(clip)})
        assert column(run, "updates") == [3]
        return column(run, "loss")[0]

    assert loss(1) < loss(0.01) - 0.05


def test_adam_gets_its_settings_and_a_clipped_gradient(job):
    optim = {"beta1": 0.5, "beta2": 0.75, "eps": 1.0, "grad_clip": 0.01, "weight_decay": 10}
    run = sl.grpo(**job | {"steps": 1, "lora.rank": 0, "optim": optim})
    state = load_file(run.best / "optimizer.safetensors")
    first = torch.cat([t.flatten() for name, t in state.items() if name.endswith("/exp_avg")])
    second = sum(t.sum() for name, t in state.items() if name.endswith("/exp_avg_sq"))
    assert column(run, "grad_norm")[0] > 0.1
    assert (first.norm(), second) == pytest.approx((0.5 * 0.01, 0.25 * 0.01**2), rel=1e-3)
    # Decay takes a tenth; with so large an epsilon the gradient moves almost nothing.
    norm = load_file(run.model / "model.safetensors")["model.norm.weight"]
    torch.testing.assert_close(norm, torch.full_like(norm, 0.9), atol=2e-4, rtol=0)


def test_the_models_stop_ids_and_template_arguments_are_used(job, tmp_path):
    model = shutil.copytree(job["model"], tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(200))}))
    (model / "chat_template.jinja").write_text("{{ '<|im_end|>' * marks }}" + CHATML)
    run = sl.grpo(**job | {"model": model, "template_args": {"marks": 3}, "eval_limit": 2})
    for turn in turns(run):
        assert turn["prompt"][:4] == [1, 1, 1, 0] and turn["finish"] == "stop"
        assert turn["tokens"][-1] < 200 <= min(turn["tokens"][:-1], default=200)
    assert len(turns(run, "eval-000000")) == 2


def test_half_an_emoji_in_a_prompt_is_no_obstacle(job, tmp_path):
    data = write_jsonl(tmp_path / "cut.jsonl", [{"prompt": "hi \ud83d"}])
    run = sl.grpo(**job | {"data": data})
    trace = read_jsonl(run.path / "rollouts/train-000001.jsonl")[0]
    assert trace["messages"][0]["content"] == "hi \ufffd"


def test_weights_that_diverged_are_not_saved(job):
    with pytest.raises(sl.StemloopError, match="not finite"):
        sl.grpo(**job | {"lr": 1e30, "steps": 4})
    assert len(column(sl.grpo(**job | {"steps": 4}), "loss")) == 4
