"""The benchmarks' code runs, at toy sizes."""

import json
import shutil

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
def test_a_step_is_also_timed_with_a_core_busy(tiny):
    options = f"--model {tiny()} --workloads mcq --steps 2 --sides stemloop --busy-core"
    assert "as long with a core busy" in run_benchmark("training.step", *options.split())


@pytest.mark.slow
def test_retail_episodes_run_in_this_checkout_and_in_a_baseline(tmp_path):
    model = save_tiny(tmp_path / "model", "llama", max_position_embeddings=16384)
    package = shutil.copytree(ROOT / "src/stemloop", tmp_path / "src/stemloop")
    with (package / "__init__.py").open("a") as file:
        file.write(f"open({str(tmp_path / 'imports')!r}, 'a').write('x')\n")
    options = f"--model {model} --prompts 1 --group 2 --eval-tasks 1 --json {tmp_path}/out.json"
    run_benchmark("training.retail_episodes", *options.split(), "--baseline", package.parent)
    results = json.loads((tmp_path / "out.json").read_text())
    assert (tmp_path / "imports").read_text() == "xx"  # the baseline's two processes, and no other
    for part in ("grpo", "eval"):
        replies = results[f"{part}/stemloop"]["replies"]
        assert replies == results[f"{part}/baseline"]["replies"] and max(map(len, replies)) > 1


@pytest.mark.slow
def test_a_hybrid_shape_is_timed_on_the_tree_and_on_the_plain_pass():
    small = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 8}
    small |= {"num_hidden_layers": 2, "full_attn_idxs": [1], "vocab_size": 49152}
    shown = run_benchmark("training.families", "--shapes", "lfm2-350m", "--set", json.dumps(small))
    assert "lfm2-350m/plain" in shown and "lfm2-350m/stemloop" in shown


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
    run_benchmark("training.sft", *options.split(), "--dtype=float32", "--trl-dtype=float32")
    results = json.loads((tmp_path / "out.json").read_text())
    (theirs,), (ours,) = (side["steps"] for side in results.values())
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
    assert ours["tokens"] < theirs["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "wanted"),
    [
        ("sampling.serve promotions --requests 40", '"lost": 0'),
        ("sampling.serve speed --requests 4 --precisions float32", '"tokens/s"'),
        ("sampling.serve fairness", '"beside n=128"'),
        ("sampling.rollout losses --requests 24", '"lost": 0'),
        ("sampling.rollout latency --requests 4", '"added ms, median"'),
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
