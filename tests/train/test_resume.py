import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import noise, untimed, write_jsonl

import stemloop as sl
from stemloop.learner.learner import LocalLearner
from stemloop.utils import files


def negative_or_crash(task, trace):
    return -1 / (value := noise(task, trace)) / (value < 0.7 or task.id == "0")


def assert_same_run(ours, theirs, step=6):
    def rows(run):
        return untimed(r for r in run.metrics if r["phase"] == "train" or r["step"] in (0, step))

    assert rows(ours) == rows(theirs)
    for file in theirs.path.glob("rollouts/train-*"):
        assert (ours.path / "rollouts" / file.name).read_bytes() == file.read_bytes()
    saved = [*theirs.path.glob(f"checkpoints/step-{step:06}/*.safetensors")]
    saved += theirs.model.glob("*.safetensors")
    assert len(saved) == 3
    for file in saved:
        mine = ours.path / file.relative_to(theirs.path)
        torch.testing.assert_close(load_file(mine), load_file(file), rtol=0, atol=0)
    assert not [*ours.path.rglob(".*.partial"), *ours.path.rglob(".*.removed")]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen3", {"lora.rank": 0, "optim.warmup_steps": 5}),
        ("gemma3", {"lora.rank": 0}),
        ("llama", {"algo": {"kl": 0.1, "updates": 2, "refill": 1}}),
        ("qwen3", {"backend.dtype": "bfloat16"}),
        ("gpt2", {}),
        pytest.param("llama", {"env": negative_or_crash}, id="crashes"),
    ],
    ids=str,
)
def test_six_steps_equal_three_then_three(job, tiny, tmp_path, family, options):
    job |= {"model": tiny(family), **options}
    whole = sl.grpo(**job | {"steps": 6, "out": tmp_path / "whole"})
    sl.grpo(**job | {"steps": 3})
    assert_same_run(sl.grpo(**job | {"steps": 6}), whole)


def test_repeating_a_finished_run_changes_nothing(job):
    run = sl.grpo(**job)
    before = {f: f.read_bytes() for f in run.path.rglob("*") if f.is_file()}
    for steps in (2, 1):
        sl.grpo(**job | {"steps": steps}, on_step=pytest.fail)
    assert before == {f: f.read_bytes() for f in run.path.rglob("*") if f.is_file()}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("during", "saved"), [("scoring", 2), ("update", 3), ("update twice", 0)])
def test_an_interrupt_saves_the_last_whole_step(job, tmp_path, monkeypatch, number, during, saved):
    armed = []

    def reward(task, trace):
        if armed and during == "scoring" and trace.turns[0].version == 2:
            signal.raise_signal(number)
        return noise(task, trace)

    def optim_step(self, adam, real=LocalLearner.optim_step):
        norm = real(self, adam)
        for _ in range(len(during.split()) if armed and self.version == 3 else 0):
            signal.raise_signal(number)
        return norm

    monkeypatch.setattr(LocalLearner, "optim_step", optim_step)
    job |= {"env": reward, "steps": 6, "optim.schedule": "linear"}
    whole = sl.grpo(**job | {"out": tmp_path / "whole"})
    armed.append(True)
    with pytest.raises(KeyboardInterrupt):
        sl.grpo(**job)
    assert [int(p.name[5:]) for p in job["out"].glob("checkpoints/*")] == ([saved] if saved else [])
    armed.clear()
    assert_same_run(sl.grpo(**job), whole)


@pytest.mark.slow
def test_a_disk_that_fills_at_any_write_loses_nothing(job, tmp_path, monkeypatch):
    job |= {"save_every": 1, "keep_checkpoints": 1}
    writes, fail_at = [], None

    def sync(path):
        writes.append(path)
        if len(writes) == fail_at:
            if path.is_file():  # as if only part of it had fitted
                os.truncate(path, max(path.stat().st_size - 9, 0))
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "_fsync", sync)
    whole = sl.grpo(**job | {"out": tmp_path / "whole"})
    skip = ("tokenizer", "chat_template", "adapter_config")
    for fail_at in [n for n, path in enumerate(writes, 1) if not path.name.startswith(skip)]:
        writes.clear()
        out = tmp_path / f"full-{fail_at}"
        with pytest.raises(sl.StemloopError, match="the disk is full"):
            sl.grpo(**job | {"out": out})
        assert_same_run(sl.grpo(**job | {"out": out}), whole, step=2)


def test_a_write_that_the_system_refuses_is_one_clear_error(job, tmp_path):
    whole = sl.grpo(**job | {"steps": 6, "out": tmp_path / "whole"})
    sl.grpo(**job | {"steps": 3})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(sl.StemloopError, match="the disk is full"):
            sl.grpo(**job | {"steps": 6})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_run(sl.grpo(**job | {"steps": 6}), whole)


REWARD = """
import os, sys
from support import noise

def reward(task, trace):
    if os.environ.get("WAIT") and trace.turns[0].version == 3:
        print("waiting", file=sys.stderr, flush=True)
        sys.stdin.read()
    return noise(task, trace)
"""


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
@pytest.mark.slow
def test_a_second_process_is_refused_and_a_killed_one_resumes(job, tmp_path, number, code):
    (tmp_path / "env.py").write_text(REWARD)
    job |= {"env": f"{tmp_path}/env.py:reward", "steps": 6, "save_every": 2}
    whole = sl.grpo(**job | {"out": tmp_path / "whole"})
    command = [
        sys.executable,
        "-m",
        "stemloop",
        "grpo",
        *(f"--set={k}={v}" for k, v in job.items()),
    ]
    variables = os.environ | {"WAIT": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=variables, **pipes) as child:
        assert any(line == "waiting\n" for line in child.stderr)
        with pytest.raises(sl.InputError, match="in use by another process"):
            sl.grpo(**job)
        child.send_signal(number)
        assert child.wait(60) == code
    with (job["out"] / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 4, "pha')
    assert_same_run(sl.grpo(**job), whole)


def test_a_resume_on_other_inputs_is_refused_by_name(job, tiny, tmp_path):
    job["model"] = shutil.copytree(tiny(), tmp_path / "model")
    run = sl.grpo(**job)
    before = run.metrics
    other = write_jsonl(tmp_path / "other.jsonl", [{"prompt": "new"}])
    for change, message in [
        ({"data": other}, "data was .*train.jsonl, now .*other.jsonl"),
        ({"eval_data": None}, "eval_data was .*test.jsonl, now none"),
        ({"model": tiny("qwen2")}, "model was .*model, now .*qwen2"),
        ({"eval_limit": 1}, "eval_limit was None, now 1"),
        ({"seed": 1}, "seed was 0, now 1"),
        ({"lora.rank": 2}, "lora.rank was 16, now 2"),
    ]:
        with pytest.raises(sl.InputError, match=message):
            sl.grpo(**job | {"steps": 3} | change)
    shutil.copy(Path(tiny(seed=1), "model.safetensors"), job["model"])
    with pytest.raises(sl.InputError, match=r"the content of model .* has changed"):
        sl.grpo(**job | {"steps": 3})
    assert run.metrics == before


def test_moved_data_and_a_new_rate_resume_and_are_recorded(job, tmp_path):
    sl.grpo(**job)
    moved = tmp_path / "moved.jsonl"
    moved.write_bytes(Path(job["data"]).read_bytes().replace(b"\n", b"\r\n"))
    run = sl.grpo(**job | {"data": moved, "steps": 3, "lr": 0.5})
    changes = json.loads((run.path / "manifest.json").read_text())["changes"]
    assert {"step": 2, "key": "lr", "was": 0.01, "now": 0.5} in changes


def test_the_stored_config_resumes_the_run(job, tmp_path):
    run = sl.grpo(**job | {"algo.preset": "gspo"})
    sl.grpo(config=run.path / "config.yaml", env=noise, steps=3)
    changes = json.loads((run.path / "manifest.json").read_text())["changes"]
    assert [change["key"] for change in changes] == ["steps"]


def test_folders_that_are_not_ours_are_left_alone(job):
    job["out"].mkdir()
    (job["out"] / "notes.txt").write_text("mine")
    with pytest.raises(sl.InputError, match="not a run"):
        sl.grpo(**job)
    assert os.listdir(job["out"]) == ["notes.txt"]
    (job["out"] / "manifest.json").write_text('{"kind": "grpo", "format": 99}')
    with pytest.raises(sl.InputError, match="newer Stemloop"):
        sl.grpo(**job)


def test_edited_reward_code_is_recorded_and_starts_a_new_search_for_the_best(job, tmp_path):
    source = "from support import noise\nTOP = 9\n"
    source += "def reward(task, trace):\n    return TOP + noise(task, trace)\n"
    job |= {"env": f"{tmp_path}/env.py:reward", "save_every": 1, "keep_checkpoints": 9}
    for steps, text in enumerate([source, f"# a remark\n{source}", source.replace("9", "0")], 1):
        (tmp_path / "env.py").write_text(text)
        run = sl.grpo(**job | {"steps": steps})
    changes = json.loads((run.path / "manifest.json").read_text())["changes"]
    assert [(c["step"], c["key"]) for c in changes if c["key"] != "steps"] == [(2, "reward_code")]
    assert run.best.name == "step-000003"


@pytest.mark.parametrize("save_every", [1, 0])
def test_a_run_that_is_being_extended_does_not_supply_its_older_model(job, tmp_path, save_every):
    def killed(row):
        if row["step"] == 4:
            raise RuntimeError

    run = sl.grpo(**job)
    with pytest.raises(RuntimeError):
        sl.grpo(**job | {"steps": 6, "save_every": save_every}, on_step=killed)
    with pytest.raises(sl.InputError, match="has not finished"):
        sl.export(model=run.path, out=tmp_path / "merged")


def test_masked_episodes_do_not_make_a_checkpoint_the_best(tmp_path):
    rows = [
        {"phase": "eval", "step": 1, "reward": 0.8, "rewards": {"r": 0.8}, "errors": 0},
        {"phase": "eval", "step": 2, "reward": 1.0, "rewards": {"r": 1.0}, "errors": 0.5},
    ]
    write_jsonl(tmp_path / "metrics.jsonl", rows)
    for step in (1, 2):
        (tmp_path / f"checkpoints/step-{step:06}").mkdir(parents=True)
    assert sl.Run(tmp_path).best.name == "step-000001"
