"""The docs, examples, benchmark and wheel."""

import json
import os
import re
import runpy
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT, noise, save_tiny, write_jsonl

import stemloop as sl
from stemloop.config_loader import load_config
from stemloop.envs.loading import load_env
from stemloop.recipes.demo import SETTINGS
from stemloop.runs.health import check
from stemloop.train.config import GrpoConfig


def test_the_options_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/make_options.py"))["page"]()
    assert (ROOT / "docs/options.md").read_text("utf-8") == page, "run make docs"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_in_the_docs_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_public_name_loads():
    assert all(callable(getattr(sl, name)) for name in sl.__all__)


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.yaml")), ids=lambda p: p.name)
def test_example_configs_are_valid(file):
    assert load_env(load_config(GrpoConfig, file, {})).rewards


def test_the_example_script_trains(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["own_reward.py", tiny()])
    run = runpy.run_path(str(ROOT / "examples/own_reward.py"), run_name="__main__")["run"]
    assert run.metrics[-1]["step"] == 8 and run.model.exists()


@pytest.mark.slow
@pytest.mark.learns
def test_the_demo_learns_from_a_wheel_outside_the_checkout(smol, tmp_path):
    def call(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, text=True, **options)

    call(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    call(sys.executable, "-m", "venv", "env")
    call("env/bin/pip", "install", "--no-deps", *tmp_path.glob("dist/*.whl"))
    # The dependencies come from this environment; its link to the checkout is not followed.
    variables = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    options = {"env": variables, "stdout": subprocess.PIPE}
    where = call("env/bin/python", "-c", "import stemloop; print(stemloop.__file__)", **options)
    assert where.stdout.startswith(str(tmp_path))
    shown = call("env/bin/stemloop", "demo", **options).stdout
    assert all(text in shown for text in ("best constant answer", "right: ", "What to try next"))
    result = json.loads(call("env/bin/stemloop", "demo", "--json", **options).stdout)
    assert result["after"]["pass_rate"] >= result["before"]["pass_rate"] + 0.25
    run = sl.Run(tmp_path / result["out"])
    assert check(run.metrics, run.config) == []
    call("env/bin/stemloop", "report", result["out"], **options)  # its template is in the wheel


@pytest.mark.slow
@pytest.mark.learns
def test_the_demo_task_learns_at_staleness_2(smol, tmp_path):
    rows = sl.grpo(**SETTINGS, max_staleness=2, out=tmp_path).metrics
    assert max(row.get("staleness", 0) for row in rows) == 2
    assert rows[-1]["pass_rate"] >= rows[0]["pass_rate"] + 0.15


@pytest.mark.slow
def test_the_retail_example_runs(tmp_path):
    model = save_tiny(tmp_path / "model", "llama", max_position_embeddings=8192)
    main = runpy.run_path(str(ROOT / "examples/retail/run.py"))["main"]
    run = main(tmp_path, lessons=2, tests=2, model=model, steps=1, max_episode_tokens=8000)
    assert [row["phase"] for row in run.metrics] == ["eval", "train", "eval"]
    assert json.loads((run.path / "manifest.json").read_text())["parent"].endswith("sft/model")


def test_the_environments_in_the_docs_work(job, tmp_path):
    page = (ROOT / "docs/agents.md").read_text("utf-8")
    shop, _, guess = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "shop.py").write_text(shop)
    (tmp_path / "guess.py").write_text(f"import stemloop as sl\n{guess}")
    rows = [{"prompt": f"{item}?", "item": item, "secret": 3} for item in ("hat", "scarf", "boots")]
    data = write_jsonl(tmp_path / "tasks.jsonl", rows)
    assert len(shop.splitlines()) < 50 and sl.audit(env=f"{tmp_path}/shop.py:env", data=data)["ok"]
    run = sl.grpo(**job | {"env": f"{tmp_path}/guess.py:env", "data": data, "eval_data": None})
    assert run.metrics[-1]["rewards"] == {"score": 0}


def example(path):
    return runpy.run_path(str(ROOT / "examples" / path))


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
def test_the_loop_example_goes_round_twice_and_promotes_no_useless_model(tiny, tmp_path):
    few = {"grpo": {"steps": 1, "prompts_per_step": 2, "group_size": 2}}
    results = example("loop/run.py")["main"](tmp_path / "loop", tiny(), 6, 15, **few)
    assert [result["gate"]["n"] for result in results] == [15, 15]
    assert "promoted" not in [result["outcome"] for result in results]
