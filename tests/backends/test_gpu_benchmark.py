import json
import os
import subprocess
import sys

import peft
import pytest
import torch
from support import ROOT
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.common.workloads import RANK
from benchmarks.training import gpu
from benchmarks.training.gpu_workloads import QWEN3_4B, TINY, tree_flops
from stemloop.model import quantised
from stemloop.records import Datum


@pytest.mark.slow
def test_the_command_measures_every_target(tmp_path):
    options = f"--only benchmark --tiny --repeats 1 --out {tmp_path}"
    command = [sys.executable, ROOT / "scripts/gpu.py", *options.split()]
    assert "not measured" not in subprocess.check_output(command, text=True)
    results = json.loads((tmp_path / "benchmark.json").read_text())
    assert results["plain_gap"] < 0.02 and results["sampling"]["passes_over_ideal"] > 0.5
    assert not results["errors"]


@pytest.mark.slow
def test_a_part_that_fails_loses_only_its_own_figures(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(gpu.PARTS, "step", os.getcwd)  # raises, as it takes no argument
    monkeypatch.setitem(gpu.PARTS, "plain", sys.exit)
    options = f"--tiny --repeats 1 --parts step plain long --json {tmp_path}/out.json"
    with pytest.raises(SystemExit):
        gpu.main(options.split())
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["errors"].keys() == {"step", "plain"} and results["long"]["grad_norm"] > 0
    assert "not measured" in capsys.readouterr().out


def test_the_model_has_the_size_of_qwen3_4b():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**QWEN3_4B))
    assert model.num_parameters() == 4_022_468_096


def test_the_flops_are_those_that_torch_counts():
    quantised.import_offline()  # or peft's import of bitsandbytes asks the hub for a kernel
    config = Qwen3Config(**TINY)
    settings = peft.LoraConfig(r=RANK, target_modules="all-linear")
    model = peft.get_peft_model(AutoModelForCausalLM.from_config(config), settings)
    model.enable_input_require_grads()  # so that the first layer is like later ones
    data = [Datum([5, 6, 7, 8, last], [0, 0, 0, 1, 1], 1.0) for last in (10, 11)]  # one chain
    with FlopCounterMode(display=False) as counter:
        hidden = model.get_decoder()(torch.tensor([[5, 6, 7, 8]])).last_hidden_state
        model.lm_head(hidden[0, 2:]).sum().backward()
    attention = 12 * 4 * 8 * (1 + 2 + 3 + 4)
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert tree_flops(config, data) == products + attention
