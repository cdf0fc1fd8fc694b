"""The fused layer, its projections and its CPU kernels, against the plain layers."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from peft.tuners import lora
from support import branching_data, operators, policy_of
from tiny_models import WIDE

import stemloop
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import CrossEntropy
from stemloop.model import fused_layer, hardware
from stemloop.model.compiled import compiled
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.cpu_kernels import linear
from stemloop.model.cpu_kernels.layer_ops import CpuLayerOps
from stemloop.model.cpu_kernels.simd import FEATURES
from stemloop.model.layer_ops import ACTIVATIONS, LayerOps
from stemloop.model.loading import load_policy
from stemloop.model.onednn import has_onednn
from stemloop.model.projection import PackedProjection, Projection
from stemloop.model.resolve import resolve_model
from stemloop.records import Request, SamplingParams
from stemloop.sampler.sampler import TreeSampler

needs_onednn = pytest.mark.skipif(not has_onednn(torch.zeros(1)), reason="no oneDNN here")


def steps(ops, tokens=13):
    """Each small step's output and its input's gradient."""
    generator = torch.Generator().manual_seed(0)

    def some(*shape):
        return torch.randn(shape, generator=generator).bfloat16().to(ops.dtype)

    angles = some(tokens, 32).float().repeat(1, 2)
    turn = angles.cos().bfloat16().to(ops.dtype), angles.sin().bfloat16().to(ops.dtype)
    norm, gated, split = ops.steps(False)
    cases = [
        (norm, 16 * some(tokens, 96), some(96)),
        (gated, 16 * some(tokens, 192), None),
        (lambda *args: split(*args)[0], some(tokens, 8 * 64), *turn),
        (lambda *args: split(*args)[1], some(tokens, 8 * 64), *turn, some(64), some(64)),
    ]
    results = []
    for step, x, *rest in cases:
        out = step(x.requires_grad_(), *rest)
        results += out.float(), torch.autograd.grad(out, x, some(*out.shape))[0].float()
    return results


@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize(("activation", "offset"), [*zip(ACTIVATIONS, (0.0, 1.0), strict=True)])
def test_the_cpu_kernels_equal_torch(activation, offset, dtype, gap):
    settings = 1e-5, offset, activation, 4, 2, 64
    found, expected = (
        steps(CpuLayerOps(dtype, *settings)),
        steps(LayerOps(torch.float32, *settings)),
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < gap * theirs.norm()


@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    ("rows", "inner", "width", "rank"),
    [(1, 16, 3, 0), (70, 96, 592, 48), (9, 33, 40, 3), (391, 64, 96, 16), (0, 8, 8, 1)],
)
def test_the_linear_kernel_equals_torch(monkeypatch, rows, inner, width, rank, threads, dtype, gap):
    if not linear.is_fast(dtype):
        pytest.skip("this processor does not use the kernel for this dtype")
    monkeypatch.setattr(linear.torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(linear.torch, "set_num_threads", lambda _: None)
    generator, sizes = torch.Generator().manual_seed(0), [(rows, inner), (width, inner)]
    sizes += [(rank, inner), (width, rank)]
    x, weight, a, b = (torch.randn(size, generator=generator).to(dtype) for size in sizes)
    expected = x.float() @ (weight.float() + b.float() @ a.float()).T
    found = linear.PanelLinear(weight, *[a, b] * bool(rank))(x, torch.float32)
    assert found.shape == expected.shape and (found - expected).norm() <= gap * expected.norm()


@pytest.mark.parametrize("own_kernel", [True, False])
@pytest.mark.parametrize(("dtype", "gap"), [("float32", 1e-4), ("bfloat16", 0.1)])
@needs_onednn
def test_sampling_uses_our_kernel_where_that_is_fast_and_else_onednn(
    tiny, monkeypatch, own_kernel, dtype, gap
):
    policy = policy_of(tiny("qwen2", **WIDE), dtype=dtype)
    if not has_onednn(policy.lm_head.weight) or (own_kernel and not linear.is_fast(policy.dtype)):
        pytest.skip("this processor has no such path")
    monkeypatch.setattr(linear, "is_fast", lambda _: own_kernel)
    job, turns = ([Request([5, 6, 7], [0])], SamplingParams(1, 0.0, frozenset())), []
    ran = operators(lambda: turns.extend(*TreeSampler(policy).sample(*job)))
    assert ("mkldnn::_linear_pointwise" in ran) != own_kernel
    plain = policy_of(tiny("qwen2", **WIDE), prefix_tree=False)
    expected = plain.model(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(0)
    assert turns[0].logprobs == pytest.approx(expected[turns[0].tokens].tolist(), abs=gap)


@pytest.mark.slow
@pytest.mark.skipif("+avx512f" not in FEATURES, reason="the other tests cover this processor")
def test_the_kernels_on_a_processor_with_only_avx2():
    variables = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    files = [__file__, Path(__file__).with_name("test_attention_kernels.py")]
    chosen = "(equal_torch or equals_torch or dense_attention) and not (compiled or triton)"
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", chosen]
    subprocess.run(command, env=os.environ | variables, check=True)


@pytest.mark.slow
def test_compiled_steps_equal_torch_and_are_compiled_once_for_all_lengths(monkeypatch):
    ops, plain = LayerOps(torch.float32, 1e-5, 1.0, "silu", 4, 2, 64), LayerOps.steps
    expected = steps(ops), steps(ops, 40)
    monkeypatch.setattr(LayerOps, "steps", lambda self, _: plain(self, True))
    torch.testing.assert_close(steps(ops), expected[0], atol=1e-3, rtol=1e-3)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(
            steps(dataclasses.replace(ops), 40), expected[1], atol=1e-3, rtol=1e-3
        )
    assert compiled.cache_info().currsize >= 3


def gradient(policy):
    learner = LocalLearner(policy)
    learner.forward_backward(branching_data(stem=40), CrossEntropy(), 1.0)
    return torch.cat([p.grad.flatten() for p in learner.trained.values()])


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text"])
def test_fused_layers_and_plain_layers_on_the_tree_equal_the_plain_pass(
    tiny, monkeypatch, family, rank
):
    model = tiny(family, **WIDE)
    expected = gradient(policy_of(model, rank, prefix_tree=False))
    fused = policy_of(model, rank, token_budget=30)
    monkeypatch.setattr(fused_layer, "FUSED", set())
    plain_layers = policy_of(model, rank, token_budget=30)
    assert (fused.is_fused, plain_layers.is_fused) == (True, False)
    for policy in (fused, plain_layers):
        assert (gradient(policy) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["up_proj"], ["o_proj", "k_proj"]])
@pytest.mark.parametrize(("dtype", "gap"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_an_adapter_on_some_layers_only(tiny, targets, dtype, gap):
    def load(**backend):
        source, lora = resolve_model(tiny("qwen2")), LoraConfig(rank=3, targets=targets)
        policy = load_policy(source, None, BackendConfig(device="cpu", **backend), lora)
        for parameter in policy.trained_parameters().values():
            parameter.data.normal_(std=0.03, generator=torch.Generator().manual_seed(1))
        return policy

    ours, plain = load(dtype=dtype, token_budget=30), load(prefix_tree=False)
    assert (gradient(ours) - (expected := gradient(plain))).norm() < gap * expected.norm()
    params = SamplingParams(1, 0.0, frozenset())
    ((turn,),) = TreeSampler(ours).sample([Request([5, 6, 7], [0])], params)
    logits = plain.model(torch.tensor([[5, 6, 7]])).logits[0, -1]
    assert turn.logprobs == pytest.approx(logits.log_softmax(0)[turn.tokens].tolist(), abs=gap)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_bfloat16_is_as_near_to_float32_as_the_plain_layers_are(tiny, family, rank):
    model = tiny(family, **WIDE)
    exact, fast = (gradient(policy_of(model, rank, dtype=own)) for own in ("float32", "bfloat16"))
    plain = gradient(policy_of(model, rank, dtype="bfloat16", prefix_tree=False))
    assert (fast - exact).norm() < min(1.5 * (plain - exact).norm(), 0.1 * exact.norm())


@needs_onednn
def test_learner_and_sampler_take_the_fused_path(tiny):
    policy = policy_of(tiny(**WIDE))
    learner = operators(lambda: gradient(policy))
    job = [Request([5], [0])], SamplingParams(1, 1.0, frozenset())
    sampling = operators(lambda: TreeSampler(policy).sample(*job))
    assert (learner.count("_Project"), learner.count("_Attention")) == (2 * 4, 2)
    assert not {"aten::linear", "aten::silu", "aten::einsum"} & {*learner, *sampling}


@pytest.mark.parametrize("path", ["learner", "sampler", "sampler in oneDNN", "torch"])
def test_bfloat16_does_not_round_a_small_adapter_away(monkeypatch, path):
    monkeypatch.setattr("torch.backends.mkldnn.enabled", path != "torch")
    if path == "sampler in oneDNN":
        monkeypatch.setattr(linear, "is_fast", lambda _: False)
    torch.manual_seed(0)
    base, x = torch.nn.Linear(64, 256, bias=False).bfloat16(), torch.randn(500, 64).bfloat16()
    layer = lora.Linear(base, "default", peft.LoraConfig(), r=4, lora_alpha=4).requires_grad_(False)
    layer.lora_A.float(), layer.lora_B.float()

    def output():
        projection = Projection([layer], torch.bfloat16)
        own = PackedProjection(projection) if "sampler" in path else projection
        return own(lambda x, _: x, x).float()

    before = output()
    layer.lora_B["default"].weight.normal_(std=2e-4)
    delta = x.float() @ layer.lora_A["default"].weight.T @ layer.lora_B["default"].weight.T
    assert ((output() - before) * delta).sum() / delta.square().sum() == pytest.approx(1, abs=0.05)


def test_frozen_weights_are_joined_without_a_copy(tiny):
    layer = policy_of(tiny()).decoder.layers[0]
    joined = layer.projections[0].weight()
    assert joined.shape == (32 + 16 + 16, 32)
    assert joined.data_ptr() == layer.self_attn.q_proj.weight.data_ptr()


def test_peft_can_still_turn_the_adapter_off(tiny):
    def logprobs(policy):
        return LocalLearner(policy).logprobs(branching_data(), 1.0).logprobs

    policy, base = policy_of(tiny()), logprobs(policy_of(tiny(), trained=False))
    assert logprobs(policy) != base
    with policy.model.disable_adapter():
        assert logprobs(policy) == base


@needs_onednn
def test_the_samplers_packed_weights_and_cache_are_gone_during_an_update(job, monkeypatch):
    def held():
        (sampler,) = samplers
        packed = sum(each.linear is not None for each in sampler.runner.projections[:-1])
        return packed, sampler.scheduler.cache.size

    samplers, during, scoring, run, init = [], [], [], LocalLearner._run, TreeSampler.__init__
    monkeypatch.setattr(LocalLearner, "_run", lambda *args: during.append(held()) or run(*args))
    monkeypatch.setattr(TreeSampler, "__init__", lambda *a: samplers.append(a[0]) or init(*a))
    stemloop.grpo(**job | {"env": lambda _, trace: scoring.append(held()) or hash(trace.reply)})
    assert set(scoring) == {(2 * 4, 1024)} and during == [(0, 0)] * 2


@pytest.mark.parametrize(
    ("stored", "fast", "dtype"),
    [("bfloat16", True, "bfloat16"), ("bfloat16", False, "float32"), ("float32", True, "float32")],
)
def test_a_cpu_takes_bfloat16_where_it_is_fast_and_loses_no_weight(
    tiny, monkeypatch, stored, fast, dtype
):
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda: fast)
    assert policy_of(tiny(dtype=stored)).dtype == getattr(torch, dtype)
    assert policy_of(tiny(dtype=stored), prefix_tree=False).dtype == torch.float32


@pytest.mark.parametrize(("released", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_a_run_resumes_in_its_own_precision(job, tiny, monkeypatch, released, dtype):
    job["model"], seen, run = tiny(dtype="bfloat16"), set(), LocalLearner._run
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda: not released)
    manifest = stemloop.grpo(**job).path / "manifest.json"
    if released:
        manifest.write_text(manifest.read_text().replace('"dtype_rules"', '"unknown"'))
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda: True)
    monkeypatch.setattr(LocalLearner, "_run", lambda *a: seen.add(a[0].policy.dtype) or run(*a))
    for steps in (3, 4):
        stemloop.grpo(**job | {"steps": steps})
    assert seen == {dtype}
