import json
import random

import pytest
import yaml
from support import save_tiny, write_jsonl
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
from stemloop.recipes import loop as pipeline

REWARD = """
def likes_z(task, trace):
    return trace.reply.count("z") / 4
"""


def prompts(seed, count):
    rng = random.Random(seed)
    return [" ".join("".join(rng.sample("abcdefghijk", 4)) for _ in range(3)) for _ in range(count)]


def traffic(path, count, reply="zzzz"):
    rows = [
        {"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": reply}]}
        for p in prompts(0, count)
    ]
    return write_jsonl(path, rows)


@pytest.fixture
def config(tiny, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    return {
        "name": "shop",
        "model": tiny(),
        "traces": traffic(tmp_path / "traffic.jsonl", 24),
        "eval_data": write_jsonl(tmp_path / "test.jsonl", [{"prompt": p} for p in prompts(1, 16)]),
        "env": f"{tmp_path}/reward.py:likes_z",
        "out": str(tmp_path / "loop"),
        "registry": str(tmp_path / "registry"),
        "max_new_tokens": 4,
        "backend": {"device": "cpu"},
        "audit": False,
        "sft": {"steps": 12, "lr": 1e-2},
        "grpo": {"steps": 1, "prompts_per_step": 2, "group_size": 2},
    }


def ran(result):
    return [name for name, state in result["stages"].items() if state == "done"]


def test_a_round_promotes_and_only_what_changed_runs_again(config, tmp_path):
    first = sl.loop(**config)
    assert (first["outcome"], first["version"]) == ("promoted", 1)
    assert ran(first) == ["ingest", "curate", "sft", "grpo", "eval", "baseline", "gate", "promote"]
    (version,) = sl.models(registry=config["registry"])["models"][0]["versions"]
    runs, report = (
        version["lineage"]["runs"],
        json.loads((tmp_path / "loop/curate/report.json").read_text()),
    )
    assert [run["kind"] for run in runs] == ["grpo", "sft"] and version["verdict"][
        "verdict"
    ] == "pass"
    assert all(run["data"]["version"] == report["sha256"] for run in runs)
    assert runs[0]["data"]["traces"] == report["input"]

    again = sl.loop(**config)
    assert (again["outcome"], again["version"], ran(again)) == ("promoted", 1, [])
    # It has to beat what is in production now, which it can't.
    longer = sl.loop(**config | {"grpo": config["grpo"] | {"steps": 2}, "gate": {"min_gain": 0.5}})
    assert ran(longer)[0] == "grpo" and not (tmp_path / "loop/earlier/grpo-1").exists()
    assert sl.Run(tmp_path / "loop/grpo").metrics[-1]["step"] == 2

    traffic(tmp_path / "traffic.jsonl", 30, reply="yyyy")
    worse = sl.loop(**config | {"model": None})
    assert worse["outcome"] == "fail" and worse["gate"]["baseline"]["model"]["name"] == "shop@1"
    assert json.loads((tmp_path / "loop/sft/manifest.json").read_text())["parent"] == "shop@1"
    assert (tmp_path / "loop/earlier/sft-1/model").is_dir()
    assert sl.models(registry=config["registry"])["models"][0]["aliases"] == {"prod": 1}


def test_it_resumes_on_the_same_traces_and_respects_a_rollback(config, tmp_path, monkeypatch):
    sl.promote(model=config.pop("model"), name="shop", force=True, registry=config["registry"])

    def interrupted(**options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "grpo", interrupted)
        sl.loop(**config)
    traffic(tmp_path / "traffic.jsonl", 26)
    resumed = sl.loop(**config)
    assert ran(resumed)[0] == "grpo" and resumed["version"] == 2
    traffic(tmp_path / "traffic.jsonl", 24)
    sl.rollback("shop", registry=config["registry"])
    assert sl.loop(**config)["outcome"] == "withdrawn"
    assert sl.models(registry=config["registry"])["models"][0]["aliases"] == {"prod": 1}


def test_nothing_is_trained_on_from_a_version_that_was_rolled_back(config, tiny, tmp_path):
    where = {"name": "shop", "registry": config["registry"]}
    for model in (config.pop("model"), tiny(seed=1)):
        sl.promote(model=model, force=True, **where)
    config |= {"sft": False, "gate": {"min_gain": 2}}
    for start in ("shop@2", "shop@1"):
        assert "grpo" in ran(sl.loop(**config))
        assert json.loads((tmp_path / "loop/grpo/manifest.json").read_text())["parent"] == start
        if start == "shop@2":
            sl.rollback(**where)


def test_a_changed_agent_or_teacher_is_noticed(config, tiny, tmp_path):
    agent = (
        "import httpx2\ndef play(task, base_url):\n"
        "    httpx2.post(base_url + '/chat/completions', json=dict(messages=task.messages))\n"
        "    return "
    )
    teacher = save_tiny(tmp_path / "teacher", "llama", seed=1)
    config |= {"agent": f"{tmp_path}/agent.py:play", "sft": False, "gate": {"min_gain": 2}}
    config |= {"grpo": config["grpo"] | {"teacher": teacher}, "eval": {"limit": 2}}
    for reward in "01":
        (tmp_path / "agent.py").write_text(agent + reward)
        assert {"grpo", "eval", "baseline"} <= set(ran(sl.loop(**config)))
    save_tiny(teacher, "llama", seed=2)
    assert ran(sl.loop(**config))[0] == "grpo"


def test_the_gate_follows_a_file_that_the_grader_reads(config, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD.replace('"z"', f"open('{tmp_path}/wanted').read()"))
    config |= {"grpo": False, "gate": {"min_gain": 2}}
    means = []
    for wanted in "zy":
        (tmp_path / "wanted").write_text(wanted)
        result = sl.loop(**config)
        means.append(result["gate"]["candidate"]["mean"])
    assert means[0] > 0.9 and means[1] == 0 and "sft" not in ran(result)
    assert not list(tmp_path.glob("loop/*/earlier"))  # no reply was sampled again


def test_the_gates_tasks_are_not_trained_on(config, tmp_path):
    rows = [{"prompt": p} for p in prompts(2, 4) + prompts(1, 1)]
    with pytest.raises(sl.InputError, match="such as '4', are also among the gate's"):
        sl.loop(**config, data=write_jsonl(tmp_path / "own.jsonl", rows))
    assert not (tmp_path / "loop/sft").exists()


def test_a_misspelt_slice_is_found_before_training(config, tmp_path):
    with pytest.raises(sl.InputError, match="dificulty"):
        sl.loop(**config | {"gate": {"protect": "dificulty=hard"}})
    assert not (tmp_path / "loop/sft").exists()


def command(tmp_path, config):
    (tmp_path / "loop.yaml").write_text(yaml.safe_dump(config))
    return CliRunner().invoke(app, ["loop", "--config", str(tmp_path / "loop.yaml")])


def test_a_hole_in_the_reward_stops_it_before_training(config, tmp_path):
    (tmp_path / "reward.py").write_text("def likes_z(task, trace):\n    return 1.0")
    result = command(tmp_path, config | {"audit": True})
    assert result.exit_code == 3 and "shop@prod is unchanged" in result.stdout
    assert not (tmp_path / "loop/sft").exists() and not (tmp_path / "registry").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"gate": {"min_gian": 1}}, r"line \d+: unknown option 'min_gian'.*stage gate"),
        ({"grpo": {"out": "x"}}, r"line \d+: grpo.out is set by the loop"),
        ({"lora": {"rank": -1}}, r"line \d+: lora.rank"),
        ({"sft": False, "grpo": False}, "nothing to train"),
        ({"model": None}, "set `model`"),
        ({"eval_data": "none.jsonl"}, "can't read none.jsonl"),
        (
            {"lora": {"rank": 0}, "backend": {"engine": "vllm", "engine_urls": ["http://[::1]:1"]}},
            "can't compare full weights",
        ),
        ({"traces": "-"}, "standard input"),
    ],
)
def test_a_fault_in_any_stages_options_is_found_first(config, tmp_path, change, cause):
    (tmp_path / "loop.yaml").write_text(yaml.safe_dump(config | change))
    with pytest.raises(sl.InputError, match=cause):
        sl.loop(config=tmp_path / "loop.yaml")
    assert not (tmp_path / "loop").exists()
