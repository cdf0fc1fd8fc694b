import json
import math

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from support import noise, plain_logprobs, read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

import stemloop as sl
from stemloop.learner.config import PRESETS, AlgoConfig
from stemloop.records import Datum, Turn
from stemloop.train.advantages import to_data, trace_advantages
from stemloop.train.trainer import TaskOrder


def train_rows(run):
    return [row for row in run.metrics if row["phase"] == "train"]


def low_ids(task, trace):
    tokens = trace.turns[0].tokens
    return sum(2 <= token < 100 for token in tokens) / len(tokens)


@pytest.mark.parametrize(
    "options",
    [
        *({"algo": {"preset": name, "mask_truncated": False}} for name in PRESETS),
        {"algo": {"updates": 2, "kl": 0.01, "entropy": 0.001, "correction": "mask"}},
        {"lora.rank": 0, "backend.gradient_checkpointing": True},
        {"backend.prefix_tree": False, "optim": {"schedule": "cosine", "warmup_steps": 2}},
    ],
    ids=str,
)
def test_a_toy_reward_rises(job, options):
    run = sl.grpo(
        **job | {"env": low_ids, "steps": 20, "group_size": 16, "eval_data": None} | options
    )
    rewards = [row["reward"] for row in train_rows(run)]
    assert min(rewards[-2:]) > rewards[0] + 0.15
    assert max(row["logprob_gap"] for row in train_rows(run)) < 1e-4


def test_what_a_run_folder_holds(job):
    seen = []
    run = sl.grpo(**job | {"steps": 3, "eval_every": 2}, on_step=seen.append)
    assert seen == train_rows(run)
    assert [f"{row['phase']}{row['step']}" for row in run.metrics] == [
        *("eval0", "train1", "train2", "eval2", "train3", "eval3")
    ]
    for row in seen:
        for key in ("loss", "grad_norm", "reward", "entropy", "lr", "step_seconds", "truncated"):
            assert math.isfinite(row[key])
        assert row["staleness"] == row["errors"] == row["flat_groups"] == 0
        assert row["flat_tokens"] > 2 * row["computed_tokens"]
    traces = read_jsonl(run.path / "rollouts/train-000003.jsonl")
    assert {trace["turns"][0]["version"] for trace in traces} == {2}
    assert sum(len(t["turns"][0]["tokens"]) for t in traces) == seen[-1]["sampled_tokens"]
    assert sum(t["meta"]["advantage"] for t in traces) == pytest.approx(0, abs=1e-9)
    manifest = json.loads((run.path / "manifest.json").read_text())
    assert (manifest["format"], manifest["parent"]) == (1, job["model"])
    assert not [f for f in run.path.rglob("*") if f.suffix in (".bin", ".pt", ".pkl", ".partial")]


def test_the_tree_and_the_plain_pass_make_the_same_run(job, tmp_path):
    small = job | {"lr": 1e-4}
    tree = sl.grpo(**small)
    plain = sl.grpo(**small | {"out": tmp_path / "plain", "backend.prefix_tree": False})
    for ours, theirs in zip(train_rows(tree), train_rows(plain), strict=True):
        assert ours["reward"] == theirs["reward"]
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)
        assert ours["computed_tokens"] < theirs["computed_tokens"] == theirs["flat_tokens"]


@pytest.mark.parametrize(
    ("family", "rank"), [("llama", 4), ("qwen3", 4), ("qwen3", 0), ("gemma3", 0), ("gpt2", 4)]
)
def test_saved_and_exported_models_give_the_same_outputs_in_plain_libraries(
    job, tiny, tmp_path, family, rank
):
    run = sl.grpo(**job | {"model": tiny(family), "lora.rank": rank})
    merged = sl.export(model=run, out=tmp_path / "merged")
    loader = AutoPeftModelForCausalLM if rank else AutoModelForCausalLM
    first, last = (read_jsonl(run.path / f"rollouts/eval-{step:06}.jsonl")[0] for step in (0, 2))
    turn = Turn(**last["turns"][0])
    assert turn.logprobs != pytest.approx(first["turns"][0]["logprobs"], abs=1e-3)
    datum = Datum(turn.prompt + turn.tokens, [0] * len(turn.prompt) + [1] * len(turn.tokens))
    for folder, kind in [(run.model, loader), (merged, AutoModelForCausalLM)]:
        logprobs = plain_logprobs(kind.from_pretrained(folder).eval(), datum)
        assert logprobs.tolist() == pytest.approx(turn.logprobs, abs=1e-4)
        chat = AutoTokenizer.from_pretrained(folder).apply_chat_template
        assert chat(last["messages"][:-1], add_generation_prompt=True).input_ids == turn.prompt
    options = {key: job[key] for key in ("env", "max_new_tokens", "backend.device")}
    for i, model in enumerate((run.path, run.best, merged)):
        summary = sl.evaluate(model=model, data=job["eval_data"], out=tmp_path / f"e{i}", **options)
        assert summary["reward"] == run.metrics[-1]["reward"]


@pytest.mark.parametrize("rank", [16, 0])
def test_kl_is_measured_from_the_starting_adapter_not_the_base(job, tmp_path, rank):
    start = sl.grpo(**job)
    options = {"model": start.path, "out": tmp_path / "more", "algo.kl": 0.1, "lora.rank": rank}
    first, second = train_rows(sl.grpo(**job | options))
    assert first["kl"] == pytest.approx(0, abs=1e-9) and second["kl"] > 1e-4


def test_flat_groups_cost_no_training_pass_and_the_user_is_told(job, caplog):
    run = sl.grpo(**job | {"env": lambda task, trace: 0.3})
    for row in train_rows(run):
        assert (row["flat_groups"], row["computed_tokens"], row["grad_norm"]) == (1, 0, 0)
    weights = load_file(run.model / "adapter_model.safetensors")
    assert not any(torch.any(w) for name, w in weights.items() if "lora_B" in name)
    assert "the model is unchanged" in caplog.text


def test_dapo_refills_flat_groups(job):
    def some_flat(task, trace):
        return noise(task, trace) if int(task.id) % 2 else 0.0

    algo = {"preset": "dapo", "mask_truncated": False, "refill": 8}
    run = sl.grpo(**job | {"env": some_flat, "algo": algo, "steps": 4})
    assert any(row["n"] > 8 for row in train_rows(run))
    for step in range(1, 5):
        traces = read_jsonl(run.path / f"rollouts/train-{step:06}.jsonl")
        trained = [t for t in traces if t["meta"]["advantage"] is not None]
        assert len(trained) == 8 and all(int(t["task_id"]) % 2 for t in trained)


def trace(reward, length, finish="stop", group="g"):
    turn = Turn([9, 9], [5] * length, [-1.0] * length, finish, 0)
    return sl.Trace([], group_id=group, turns=[turn], reward=reward)


def prepare(traces, algo, limit):
    advantages = trace_advantages(traces, algo, limit)
    return to_data(traces, advantages, algo, limit), advantages


def test_masked_replies_stay_out_of_the_divisor():
    traces = [trace(1, 10), trace(0, 15), trace(0, 5, "length"), trace(None, 7)]
    data, found = prepare(traces, AlgoConfig(mask_truncated=True), 20)
    assert [a is None for a in found] == [False, False, True, True]
    assert sum(sum(datum.weights) for datum in data) == pytest.approx(1)
    assert [datum.targets[0] for datum in data] == [2, 2]
    assert len(prepare(traces, AlgoConfig(), 20)[0]) == 3  # cut-off replies are trained by default


def test_skipping_a_flat_group_leaves_the_other_weights_as_they_were():
    traces = [trace(1, 2), trace(0, 2), trace(1, 2, group="h"), trace(1, 2, group="h")]
    skipped, whole = (prepare(traces, AlgoConfig(kl=kl), 20)[0] for kl in (0, 0.1))
    assert (len(skipped), len(whole)) == (2, 4) and skipped == whole[:2]


def test_overlong_shaping_favours_the_shorter_reply():
    _, found = prepare([trace(1, 16), trace(1, 18)], AlgoConfig(preset="dapo", scale="none"), 20)
    assert found == pytest.approx([0.25, -0.25])


def test_every_epoch_has_every_task_once_wherever_it_resumes():
    whole = TaskOrder(range(8), seed=3).take(16)
    assert sorted(whole[:8]) == sorted(whole[8:]) == list(range(8)) and whole[:8] != whole[8:]
    assert all(TaskOrder(range(8), 3, at).take(16 - at) == whole[at:] for at in range(16))


def test_a_task_twice_in_one_batch_makes_two_groups(job, tmp_path):
    run = sl.grpo(**job | {"data": write_jsonl(tmp_path / "one.jsonl", [{"prompt": "hi"}])})
    traces = read_jsonl(run.path / "rollouts/train-000001.jsonl")
    assert len({t["group_id"] for t in traces}) == 2
    assert len({str(t["turns"][0]["tokens"]) for t in traces}) == 8


def test_long_prompts_are_dropped_and_counted_never_cut(job, tmp_path, caplog):
    data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "x" * 100}, {"prompt": "short"}])
    with pytest.raises(sl.InputError, match="all 2 prompts are over the limit of 10"):
        sl.grpo(**job | {"data": data, "max_prompt_tokens": 10})
    run = sl.grpo(**job | {"data": data, "max_prompt_tokens": 64})
    assert "dropped 1 of 2 prompts" in caplog.text
    assert json.loads((run.path / "manifest.json").read_text())["tasks"]["train_too_long"] == 1
    assert {t["task_id"] for t in read_jsonl(run.path / "rollouts/train-000001.jsonl")} == {"1"}


def test_masked_rewards_are_counted(job):
    def flaky(task, trace):
        return value if (value := noise(task, trace)) < 0.6 else None

    rows = train_rows(sl.grpo(**job | {"env": flaky, "group_size": 8}))
    assert all(
        0 < row["errors"] < 1 and row["reward"] < 0.6 and row["grad_norm"] > 0 for row in rows
    )


def test_replies_that_crash_the_reward_are_trained_away(job):
    def fragile(task, trace):
        return 1 / (trace.turns[0].tokens[0] < 130)

    options = {"steps": 12, "group_size": 16, "max_new_tokens": 1, "eval_data": None}
    first, *_, last = train_rows(sl.grpo(**job | options | {"env": fragile, "lora.rank": 0}))
    assert 0.25 < first["failed"] == pytest.approx(1 - first["reward"]) and first["errors"] == 0
    assert last["failed"] < first["failed"] / 2


@pytest.mark.parametrize("offset", [0, -2])
def test_a_checkpoint_that_crashes_the_reward_is_not_the_best(job, offset):
    def crashes_late(task, trace):
        if not trace.group_id.startswith("eval"):
            return offset + noise(task, trace)
        return offset + (1 / (task.id == "0") if trace.turns[0].version == 2 else 0.6)

    run = sl.grpo(**job | {"env": crashes_late, "eval_every": 1})
    assert run.metrics[-1]["failed"] == 2 / 3 and run.best.name == "step-000001"


@pytest.mark.parametrize("steps", [1, 50])
def test_a_reward_that_always_fails_stops_the_run(job, steps):
    with pytest.raises(sl.StemloopError, match="ZeroDivisionError"):
        sl.grpo(**job | {"env": lambda task, trace: 1 / 0, "eval_data": None, "steps": steps})
    assert len(sl.Run(job["out"]).metrics) < 5 and not (job["out"] / "model").exists()


def test_the_last_checkpoints_and_the_best_are_kept(job):
    def peaks_early(task, trace):
        if trace.group_id.startswith("eval"):
            return float(trace.turns[0].version == 2)
        return noise(task, trace)

    run = sl.grpo(**job | {"env": peaks_early, "steps": 7, "eval_every": 2, "save_every": 3})
    kept = sorted(path.name for path in (run.path / "checkpoints").iterdir())
    assert kept == ["step-000002", "step-000006", "step-000007"] and run.best.name == kept[0]


def test_holdout_takes_its_tasks_out_of_training(job):
    run = sl.grpo(**job | {"eval_data": None, "holdout": 0.25, "steps": 4})
    ids = {
        phase: {t["task_id"] for f in run.path.glob(f"rollouts/{phase}-*") for t in read_jsonl(f)}
        for phase in ("train", "eval")
    }
    assert (len(ids["train"]), len(ids["eval"]), ids["train"] & ids["eval"]) == (6, 2, set())


def test_secrets_stay_out_of_the_run_folder(job, monkeypatch, caplog):
    monkeypatch.setenv("JUDGE_TOKEN", "from-the-environment")

    def make(api_key, url):
        def judged(task, trace):
            if noise(task, trace) > 0.7:
                raise OSError(f"{url} refused from-the-environment and {api_key}")
            return noise(task, trace)

        return sl.Env(rewards=[judged])

    args = {"api_key": "from-an-option", "url": "http://me:from-a-url@localhost"}
    run = sl.grpo(**job | {"env": make, "env_args": args})
    stored = b"".join(f.read_bytes() for f in run.path.rglob("*") if f.is_file())
    assert b"refused" in stored
    for secret in ("from-the-environment", "from-an-option", "from-a-url"):
        assert secret.encode() not in stored and secret not in caplog.text
