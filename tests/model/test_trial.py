"""The trial lets in models that we never planned for, and keeps out those that would be wrong."""

import pytest
import torch
from support import branching_data, byte_tokenizer, operators, plain_logprobs, policy_of
from tiny_models import LATENT, NO_HEAD_DIM, ROUTED, SIZES, load_whole, tiny_config
from transformers import AutoConfig, AutoModelForCausalLM

from stemloop.learner.learner import LocalLearner
from stemloop.model import trial
from stemloop.model.layers.short_conv import ShortConv
from stemloop.model.policy import Layout


@pytest.fixture(autouse=True)
def no_earlier_trials(monkeypatch):
    monkeypatch.setattr(trial, "_results", {})


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("cohere2", SIZES | {"logit_scale": 0.3, "sliding_window": 6}),
        ("deepseek_v3", NO_HEAD_DIM | LATENT | ROUTED | {"n_group": 1, "topk_group": 1}),
        ("starcoder2", NO_HEAD_DIM),
    ],
)
def test_a_family_that_we_have_no_code_for_shares_prefixes(tmp_path, family, settings):
    config = AutoConfig.for_model(family, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    data, plain = branching_data(), load_whole(tmp_path)
    result = LocalLearner(policy_of(tmp_path, trained=False)).logprobs(data, 1.0)
    assert result.computed_tokens < result.flat_tokens / 2
    for datum, found in zip(data, result.logprobs, strict=True):
        assert found == pytest.approx(plain_logprobs(plain, datum).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        # These two would agree on any sequence that is short enough to try.
        ("phimoe", NO_HEAD_DIM | {"sliding_window": 8192, "num_local_experts": 2}, "differ"),
        ("llama", SIZES | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "length"),
        # Its positions ignore the tree, which a deep copy with large biases would hide.
        ("marian", {"d_model": 32, "decoder_attention_heads": 2, "decoder_layers": 12}, "differ"),
        ("phi", NO_HEAD_DIM, "differ"),  # its LM head has a bias
        ("jamba", NO_HEAD_DIM | {"attn_layer_period": 2, "attn_layer_offset": 1}, "differ"),
        ("mamba", {"hidden_size": 16, "num_hidden_layers": 1}, "no attention"),
    ],
)
def test_a_model_that_would_be_wrong_is_told_why(family, settings, reason):
    assert reason in trial.try_on_tree(AutoConfig.for_model(family, **settings))


def test_a_layer_of_ours_that_no_longer_matches_transformers_is_not_used(tiny, monkeypatch, caplog):
    forward = ShortConv.forward
    monkeypatch.setattr(ShortConv, "forward", lambda *a, **options: 1.01 * forward(*a, **options))
    assert not policy_of(tiny("lfm2")).uses_prefix_tree
    assert "takes the plain pass" in caplog.text


def test_the_layout_is_measured_and_no_random_number_is_used():
    state = torch.get_rng_state()
    assert trial.try_on_tree(tiny_config("gemma4")) == Layout({0: (2, 8), 1: (2, 16)}, logit_cap=3)
    assert trial.try_on_tree(tiny_config("granite")).logit_scale == pytest.approx(1 / 0.7)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_an_adapter_on_experts_stays_low_rank(tiny, family):
    def run(**backend):
        learner = LocalLearner(policy_of(tiny(family), **backend))
        return operators(lambda: learner.logprobs(branching_data()[:3], 1.0))

    ours = run()
    assert "aten::baddbmm" in run(prefix_tree=False) and "aten::baddbmm" not in ours
    assert "_Project" in ours
