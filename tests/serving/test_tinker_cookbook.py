"""Recipes of the tinker-cookbook package, unmodified. docs/own-loop.md says how to install it."""

import os
import socket
import subprocess
import sys
from importlib.util import find_spec

import pytest
from support import missing, read_jsonl, write_jsonl

pytestmark = pytest.mark.service


@pytest.fixture
def recipe(start, tiny, tmp_path):
    if not find_spec("tinker_cookbook"):
        missing("tinker-cookbook is not installed")
    url = str(start(train=True, checkpoints=tmp_path / "saved").base_url).removesuffix("/v1/")
    variables = {"TINKER_BASE_URL": url, "TINKER_API_KEY": "tml-none", "TINKER_TELEMETRY": "0"}
    variables |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "HF_HOME": str(tmp_path / "hf")}
    # Recipes fetch a price list from their vendor, and have no switch: give them a dead proxy.
    proxy = socket.socket()
    proxy.bind(("127.0.0.1", 0))
    for name, value in (
        ("https", f"http://127.0.0.1:{proxy.getsockname()[1]}"),
        ("no", "127.0.0.1"),
    ):
        variables |= {f"{name}_proxy": value, f"{name.upper()}_PROXY": value}

    def run(name, **options):
        options = {
            "base_url": url,
            "model_name": tiny(),
            "renderer_name": "role_colon",
            "lora_rank": 4,
            "learning_rate": 0.01,
            "log_path": tmp_path / "log",
            "behavior_if_log_dir_exists": "delete",
        } | options
        command = [sys.executable, "-m", f"tinker_cookbook.recipes.{name}.train"]
        command += [f"{key}={value}" for key, value in options.items()]
        subprocess.run(command, env=os.environ | variables, cwd=tmp_path, check=True, timeout=300)
        return read_jsonl(tmp_path / "log" / "metrics.jsonl")

    with proxy:
        yield run


def test_the_supervised_recipe_learns_and_goes_on_from_its_checkpoint(recipe, tmp_path):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    data = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat}] * 40)
    options = {"dataset": data, "batch_size": 4, "max_steps": 2}
    rows = recipe("chat_sl", **options)
    state = read_jsonl(tmp_path / "log" / "checkpoints.jsonl")[-1]["state_path"]
    rows += recipe("chat_sl", load_checkpoint_path=state, **options)
    a, b, c, d = (row["train_mean_nll"] for row in rows)
    assert a > b > c > d


def test_the_rl_recipe_gets_the_same_logprobs_from_sampler_and_learner(recipe, tmp_path):
    sizes = {"groups_per_batch": 4, "group_size": 4, "max_steps": 2}
    rows = recipe("math_rl", loss_fn="importance_sampling", compute_post_kl=True, **sizes)
    gaps = [row["optim/sample_train_max_abs_diff"] for row in rows[:2]]
    assert gaps == pytest.approx([0, 0], abs=1e-4)
    assert "final" in [row["name"] for row in read_jsonl(tmp_path / "log" / "checkpoints.jsonl")]
