"""The programs in the README, the docs and examples/ run, and train a tiny model."""

import json
import math
import runpy
import sys

import pytest
from support import ROOT, code_blocks, noise, read_jsonl, save_tiny, write_jsonl

import stemloop as sl
from stemloop.config_loader import load_config
from stemloop.envs.loading import load_env
from stemloop.train.config import GrpoConfig

QUESTION = {"role": "user", "content": "What is 2 + 3?"}


def example(path):
    return runpy.run_path(str(ROOT / "examples" / path))


@pytest.fixture(scope="module")
def undecided(tiny, tmp_path_factory):
    """A model that answers "5" or "no idea" by chance. A random one would never earn a reward."""
    folder = tmp_path_factory.mktemp("undecided")
    rows = [
        {"prompt": f"What is {a} + {b}?", "completion": reply}
        for a in range(2, 12)
        for b in range(2, 12)
        for reply in ("5", "no idea")
    ]
    data = write_jsonl(folder / "replies.jsonl", rows)
    run = sl.sft(model=tiny(), data=data, out=folder / "sft", steps=60, lr=1e-2, lora={"rank": 0})
    return str(run.model)


def chance_of_5(model):
    with sl.session(str(model)) as session:
        data = session.encode([QUESTION, {"role": "assistant", "content": "5"}])
        return math.exp(sum(session.logprobs(data)[0]))


def test_the_readme_example_learns_the_right_answer(undecided, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"What is {a} + {5 - a}?", "sum": 5} for a in range(8)]
    write_jsonl(tmp_path / "sums.jsonl", rows)
    ((_, code),) = code_blocks("README.md", "python")
    assert len(code.splitlines()) <= 10
    exec(code.replace("Qwen/Qwen3-0.6B", undecided), names := {})
    assert chance_of_5(names["run"].model) > chance_of_5(undecided) + 0.01


def test_the_own_reward_example_learns_to_be_brief(undecided, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["own_reward.py", undecided])
    run = runpy.run_path(str(ROOT / "examples/own_reward.py"), run_name="__main__")["run"]
    assert run.metrics[-1]["step"] == 8
    assert chance_of_5(run.model) > chance_of_5(undecided) + 0.01


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.yaml")), ids=lambda p: p.name)
def test_example_configs_are_valid(file):
    assert load_env(load_config(GrpoConfig, file, {})).rewards


@pytest.mark.slow
def test_the_retail_example_runs(tmp_path):
    model = save_tiny(tmp_path / "model", "llama", max_position_embeddings=8192)
    main = runpy.run_path(str(ROOT / "examples/retail/run.py"))["main"]
    run = main(tmp_path, lessons=2, tests=2, model=model, steps=1, max_episode_tokens=8000)
    assert [row["phase"] for row in run.metrics] == ["eval", "train", "eval"]
    assert json.loads((run.path / "manifest.json").read_text())["parent"].endswith("sft/model")


def test_the_environments_in_the_docs_work(job, tmp_path):
    shop, _, guess, _ = (code for _, code in code_blocks("docs/agents.md", "python"))
    (tmp_path / "shop.py").write_text(shop)
    (tmp_path / "guess.py").write_text(f"import stemloop as sl\n{guess}")
    rows = [{"prompt": f"{item}?", "item": item, "secret": 3} for item in ("hat", "scarf", "boots")]
    data = write_jsonl(tmp_path / "tasks.jsonl", rows)
    assert len(shop.splitlines()) < 50 and sl.audit(env=f"{tmp_path}/shop.py:env", data=data)["ok"]
    run = sl.grpo(**job | {"env": f"{tmp_path}/guess.py:env", "data": data, "eval_data": None})
    assert run.metrics[-1]["rewards"] == {"score": 0}


def test_the_own_loop_example_is_short_and_runs(tiny):
    assert len((ROOT / "examples/own_loop.py").read_text().splitlines()) < 60
    code, session = example("own_loop.py"), sl.session(tiny())
    code["step"].__globals__["reward"] = noise  # a random model never calls a tool
    code["step"](session, sl.tasks(env="triage", count=2), lr=1e-2)
    datum = sl.Datum([5, 6], [0, 1])
    assert session.logprobs([datum]) != session.logprobs([datum], reference=True)


def test_the_distillation_example_runs(tiny, tmp_path):
    run = example("distill.py")["main"](tmp_path, tiny(), tiny(seed=1), steps=1, max_new_tokens=2)
    assert run.metrics[-1]["teacher_kl"] > 0


@pytest.mark.slow
def test_the_loop_example_promotes_a_better_model_and_keeps_it_over_an_equal_one(tiny, tmp_path):
    # A tiny model cannot learn whole tool calls, but it can learn how they open.
    reward = tmp_path / "reward.py"
    reward.write_text("def opens_a_call(task, trace): return float(trace.reply[:1] == '<')")
    options = {
        "env": f"{reward}:opens_a_call",
        "audit": False,
        "lora": {"rank": 0},
        "sft": {"steps": 60, "batch_size": 2, "lr": 5e-3},
        "grpo": {"steps": 1, "prompts_per_step": 2, "group_size": 2},
    }
    first, second = example("loop/run.py")["main"](tmp_path / "loop", tiny(), 6, 15, **options)
    assert (first["outcome"], first["version"], first["gate"]["n"]) == ("promoted", 2, 15)
    assert (second["outcome"], second["gate"]["n"]) == ("inconclusive", 15)
    assert second["gate"]["baseline"]["model"]["name"] == "support@2"
    recorded = read_jsonl(tmp_path / "loop/traffic.jsonl")
    served = [row["messages"][-1]["meta"]["model"] for row in recorded]
    assert (served[0], served[-1]) == ("support@1", "support@2")
