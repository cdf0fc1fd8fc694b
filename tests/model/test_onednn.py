import random

import pytest
import torch
from support import VOCAB, branching_data, policy_of
from torch.nn import functional as F

import stemloop
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import CrossEntropy
from stemloop.model.onednn import has_onednn, linear, pack_linears
from stemloop.model.tiled_attention import Tile, onednn_attention
from stemloop.records import Datum, Request, SamplingParams
from stemloop.sampler.sampler import TreeSampler

pytestmark = pytest.mark.skipif(
    not has_onednn(torch.zeros(1)), reason="no oneDNN on this processor"
)


@pytest.mark.parametrize("shape", [(1, 16), (1, 37, 16)])
def test_onednn_equals_torchs_linear(shape):
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (24, 16), (24,))]
    mix = torch.randn(*shape[:-1], 24)
    results = [f(*inputs) for f in (linear, F.linear)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad((y * mix).sum(), inputs) for y in results))


def test_learner_and_sampler_use_onednn(tiny):
    policy = policy_of(tiny())
    sampler = TreeSampler(policy)

    def calls(work):
        with torch.profiler.profile() as profile:
            work()
        return [event.name for event in profile.events()]

    learner = calls(lambda: LocalLearner(policy).logprobs(branching_data(), 1.0))
    sampling = calls(
        lambda: sampler.sample([Request([5], [0])], SamplingParams(1, 1.0, frozenset()))
    )
    layers = 2 * 7 + 1
    assert (learner.count("_LoraLinear"), learner.count("_Linear")) == (layers - 1, 1)
    assert learner.count("_TiledAttention") == 2
    assert not {"aten::linear", "aten::scaled_dot_product_attention"} & set(learner)
    assert sampling.count("mkldnn::_reorder_linear_weight") == layers
    assert "aten::linear" not in sampling  # the adapter was merged


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # the second has biases and a window
@pytest.mark.parametrize("rank", [0, 4])
def test_a_pass_of_many_tiles_equals_torchs_own_kernels(tiny, monkeypatch, family, rank):
    rng = random.Random(0)
    stem, *asked = ([rng.randrange(VOCAB) for _ in range(n)] for n in (150, 70, 90, 40))
    replies = [[rng.randrange(VOCAB) for _ in range(60)] for _ in range(2)]
    data = [
        Datum(stem + question + reply, [0.0] * len(stem + question) + [0.01] * 60)
        for question in asked
        for reply in replies
    ]

    def gradients():
        learner = LocalLearner(policy_of(tiny(family), rank, token_budget=450))
        learner.forward_backward(data, CrossEntropy(), 1.0)
        return {name: parameter.grad for name, parameter in learner.trained.items()}

    fast = gradients()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.testing.assert_close(fast, gradients(), rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(not has_onednn(torch.zeros(1).bfloat16()), reason="no bf16 in oneDNN here")
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_bf16_takes_the_same_kernels_and_is_as_near_to_fp32_as_torchs_own(tiny, family):
    def gradient(dtype, **backend):
        learner = LocalLearner(policy_of(tiny(family), dtype=dtype, **backend))
        with torch.profiler.profile() as profile:
            learner.forward_backward(branching_data(), CrossEntropy(), 1.0)
        flat = torch.cat([parameter.grad.flatten() for parameter in learner.trained.values()])
        return flat, {event.name for event in profile.events()}

    (exact, _), (plain, _) = gradient("float32"), gradient("bfloat16", prefix_tree=False)
    fast, calls = gradient("bfloat16")
    assert {"_LoraLinear", "_TiledAttention"} <= calls
    assert (fast - exact).norm() < min(2 * (plain - exact).norm(), 0.1 * exact.norm())


@pytest.mark.skipif(not has_onednn(torch.zeros(1).bfloat16()), reason="no bf16 in oneDNN here")
def test_bf16_attention_survives_keys_with_a_large_bias():
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 16, *shape).bfloat16() for shape in ((1, 8), (8,), (8,)))
    k, tile = k + 100, Tile(slice(0, 16), slice(0, 16), torch.zeros(16, 16).bfloat16(), 16)
    exact = (q[:, :, 0].float() @ k.float().mT).softmax(-1) @ v.float()
    assert (onednn_attention(q, k, v, [tile])[:, :, 0] - exact).abs().max() < 0.1


def test_peft_can_still_turn_the_adapter_off(tiny):
    policy, x = policy_of(tiny()), torch.randn(3, 32)
    layer = policy.decoder.layers[0].mlp.up_proj
    plain = F.linear(x, layer.weight)
    torch.testing.assert_close(layer(x), plain + F.linear(x, layer.get_delta_weight("default")))
    with policy.model.disable_adapter():
        torch.testing.assert_close(layer(x), plain)


def test_the_samplers_merged_weights_are_gone_during_an_update(tiny, tmp_path, monkeypatch):
    def held():
        return sum(layer.packed is not None for layer in packed)

    def watched(self, *args):
        during.append(held())
        return run(self, *args)

    packed, during, scoring, run = [], [], [], LocalLearner._run
    monkeypatch.setattr(LocalLearner, "_run", watched)
    monkeypatch.setattr(
        "stemloop.sampler.sampler.pack_linears",
        lambda model: packed.extend(pack_linears(model)) or packed,
    )
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "Hi"}')
    stemloop.grpo(
        model=tiny(),
        env=lambda task, trace: scoring.append(held()) or len(trace.reply),
        data=tmp_path / "tasks.jsonl",
        out=tmp_path / "run",
        steps=2,
        prompts_per_step=1,
        max_new_tokens=4,
    )
    assert set(scoring) == {2 * 7}
    assert during == [0, 0]
