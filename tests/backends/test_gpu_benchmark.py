import json
import runpy

import pytest
import torch
from support import ROOT, policy_of
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, Qwen3Config

from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.records import Datum


@pytest.fixture
def script():
    return runpy.run_path(str(ROOT / "benchmarks/training/gpu.py"))


@pytest.mark.slow
def test_every_side_runs_and_gives_the_same_logprobs(script, tmp_path):
    script["main"](["--tiny", "--repeats", "1", "--json", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())
    plain, *ours = results["training"].values()
    assert len(ours) == 2 and plain["tokens"] == 32 * 697
    assert all(side["gap"] < 1e-5 and 2200 < side["tokens"] <= 2244 for side in ours)
    assert [side["tokens"] for side in results["decoding"].values()] == [32 * 4] * 2


def test_the_model_has_the_size_of_qwen3_4b(script):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**script["QWEN3_4B"]))
    assert model.num_parameters() == 4_022_468_096


def test_the_flops_are_those_that_torch_counts(script, tiny, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # torch doesn't count oneDNN's
    policy = policy_of(tiny("qwen3"))
    policy.model.enable_input_require_grads()  # so that the first layer is like the others
    data = [Datum([5, 6, 7, last, 9], [0, 0, 0, 1, 1], 1.0) for last in (10, 11)]
    with FlopCounterMode(display=False) as counter:
        LocalLearner(policy).forward_backward(data, PolicyLoss(AlgoConfig()), 1.0)
    attention = 12 * 2 * 4 * 8 * (1 + 2 + 3 + 4 + 4)
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert script["tree_flops"](policy, data) == products + attention
