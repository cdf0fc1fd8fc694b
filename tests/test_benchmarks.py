"""The benchmarks' code runs, at toy sizes."""

import json

import pytest
from support import ROOT, run_benchmark, save_tiny, write_jsonl

from stemloop.formats.yaml_config import read_yaml


@pytest.mark.slow
def test_the_benchmark_runs_both_trainers(tiny, tmp_path):
    options = f"--model {tiny()} --workloads mcq --steps 2 --json {tmp_path}/out.json"
    run_benchmark("training.step", *options.split())
    results = json.loads((tmp_path / "out.json").read_text())
    assert results.keys() == {"mcq/trl", "mcq/stemloop"}
    assert all(32 <= side["sampled_tokens"][0] <= 32 * 64 for side in results.values())


@pytest.mark.slow
def test_the_async_benchmark_runs(tiny):
    shown = run_benchmark("training.staleness", "--model", tiny(), "--steps", "2")
    assert "Staleness 2 runs at" in shown


@pytest.mark.slow
def test_the_sft_benchmark_gives_both_trainers_the_same_loss(tmp_path):
    model = save_tiny(tmp_path / "model", "llama", attention_dropout=0.0)
    chat = [{"role": ["user", "assistant"][i % 2], "content": f"turn {i}"} for i in range(4)]
    rows = [{"messages": [{"role": "system", "content": str(i)}, *chat]} for i in range(8)]
    write_jsonl(tmp_path / "retail_val_sft.jsonl", rows)
    options = f"--model {model} --public {tmp_path} --files per-turn --json {tmp_path}/out.json"
    run_benchmark("training.sft", *options.split())
    (theirs,), (ours,) = json.loads((tmp_path / "out.json").read_text()).values()
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
    assert ours["tokens"] < theirs["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "wanted"),
    [
        ("sampling.serve promotions --requests 40", '"lost": 0'),
        ("training.growth steps --steps 2", "| 2-2 |"),
        ("data.long_conversations --turns 30", '"rows": 1'),
        ("sampling.episodes", '"milliseconds"'),
        ("training.session --steps 1 --prompts 1", '"ratio"'),
    ],
)
def test_the_small_benchmarks_run(tiny, command, wanted):
    assert wanted in run_benchmark(*command.split(), "--model", tiny())


@pytest.mark.slow
def test_the_retail_benchmark_trains_on_no_row_that_it_measures(public, tmp_path):
    config = read_yaml(ROOT / "benchmarks/learning/retail.yaml")[0] | {
        "model": save_tiny(tmp_path / "model", "llama", max_position_embeddings=16384),
        "max_new_tokens": 4,
        "max_episode_tokens": 16000,
        "audit": False,
        "sft": {"steps": 1, "batch_size": 1},
        "grpo": {"steps": 1, "prompts_per_step": 1, "group_size": 2},
    }
    (tmp_path / "loop.yaml").write_text(json.dumps(config))
    options = f"--public {public}/retail --config {tmp_path}/loop.yaml --traces 5 --tests 3 --dev"
    shown = run_benchmark("learning.retail", "--out", tmp_path / "out", *options.split())
    assert shown.count("| grpo |") == shown.count("GRPO against SFT") == 2

    def requests(*names):
        lines = [(tmp_path / f"out/data/{name}.jsonl").read_text().splitlines() for name in names]
        return {json.loads(row)["messages"][1]["content"] for own in lines for row in own}

    assert len(requests("generated", "public") - requests("traces", "tasks")) == 6
