"""FlexAttention for the tree. A CPU runs all of it but the Triton kernel."""

import random

import pytest
import torch
from support import as_on_a_gpu, branching_data, eager_attention, policy_of, to_dense_mask
from tiny_models import KINDS
from torch.nn.attention import flex_attention as torch_flex

from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.model import flex_attention as flex
from stemloop.model.flex_attention import fused_attention
from stemloop.model.path_cache import PathCache
from stemloop.model.prefix_tree import split_tree
from stemloop.model.tiles import LayerSpec
from stemloop.model.tree_attention import TreeAttention

CPU = torch.device("cpu")
LOSS = PolicyLoss(AlgoConfig())


def micro_batches(seed, budget, prefix=300):
    """Below one shared prefix, prompts and replies that are shorter and longer than a block."""
    rng = random.Random(seed)

    def some(most):
        return [rng.randrange(1000) for _ in range(rng.randint(1, most))]

    prompts = [[7] * prefix + some(300) for _ in range(3)]
    return list(split_tree([prompt + some(200) for prompt in prompts for _ in range(3)], budget))


@pytest.mark.parametrize("window", [None, 5, 256, 300])
@pytest.mark.parametrize(("seed", "budget"), [(0, 9999), (1, 700), (2, 90)])
def test_the_block_mask_equals_the_dense_one(seed, budget, window):
    for batch in micro_batches(seed, budget, prefix=255 + seed):
        attention = flex.FlexTreeAttention(batch, {}, CPU)
        above, tokens = batch.prefix_length, len(batch.tokens)
        positions = torch.tensor([*range(above), *batch.positions])
        ends = torch.tensor([tokens] * above + batch.subtree_end)
        nodes, queries = torch.arange(-above, tokens), torch.arange(tokens)[:, None]
        near = positions[above:, None] - positions < (window or 9999)
        expected = torch.zeros(attention.rows, attention.nodes, dtype=torch.bool)
        expected[:tokens, : len(nodes)] = (nodes <= queries) & (queries < ends) & near
        mask = attention.block_mask(window)
        assert torch.equal(to_dense_mask(mask), expected)
        if window is None:  # then no block is visited, or masked, in vain
            blocks = expected.unflatten(1, (-1, flex.BLOCK)).unflatten(0, (-1, flex.BLOCK))
            assert torch.equal(mask.to_dense()[0, 0].bool(), blocks.any((1, 3)))
            assert mask.full_kv_num_blocks.sum() == blocks.all((1, 3)).sum()


def test_a_window_skips_the_blocks_beyond_it():
    (chain,) = split_tree([range(2048)], 9999)
    mask = flex.FlexTreeAttention(chain, {}, CPU).block_mask(200)
    assert mask.to_dense()[0, 0].sum(1).max() == 3


def passed(policy, data):
    logprobs = LocalLearner(policy).forward_backward(data, LOSS, 1.0).logprobs
    grads = [p.grad.flatten() for p in policy.trained_parameters().values() if p.grad is not None]
    return torch.tensor([x for own in logprobs for x in own]), torch.cat(grads)


@pytest.mark.parametrize(("rank", "checkpointing"), [(4, True), (0, False)], ids=["lora", "full"])
@pytest.mark.parametrize("family", KINDS)
def test_logprobs_and_gradients_equal_the_plain_pass(
    tiny, gpu_stand_ins, monkeypatch, family, rank, checkpointing
):
    shapes, reference = [], eager_attention

    def kernel(layer, q, k, v, mask):
        shapes.append((q.shape[2], k.shape[2]))
        return reference(layer, q, k, v, mask)

    monkeypatch.setattr(flex, "fused_attention", kernel)
    data = branching_data()
    tree = policy_of(tiny(family), rank, token_budget=40, gradient_checkpointing=checkpointing)
    logprobs, grads = passed(as_on_a_gpu(tree), data)
    expected = passed(policy_of(tiny(family), rank, prefix_tree=False), data)
    torch.testing.assert_close(logprobs, expected[0], atol=1e-4, rtol=0)
    assert (grads - expected[1]).norm() < 1e-4 * expected[1].norm()
    assert len(shapes) > 5 and set(shapes) == {(256, 384)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", [None, "forward", "backward"])
def test_training_checks_its_kernels_at_start(
    tiny, gpu_stand_ins, monkeypatch, caplog, fault, dtype
):
    reference = eager_attention

    def kernel(layer, q, k, v, mask):
        k = {None: k, "forward": k.flip(1), "backward": k.detach()}[fault]
        return reference(layer, q, k, v, mask)

    monkeypatch.setattr(flex, "fused_attention", kernel)
    learner = LocalLearner(as_on_a_gpu(policy_of(tiny("qwen3"), dtype=dtype)))
    assert learner.policy.gpu_kernels == (not fault) == ("without GPU kernels" not in caplog.text)
    assert learner.forward_backward(branching_data(), LOSS, 1.0).loss


@pytest.mark.parametrize("family", KINDS[-6:])
def test_layers_that_are_not_fused_are_checked_too(tiny, gpu_stand_ins, monkeypatch, family):
    policy = as_on_a_gpu(policy_of(tiny(family), dtype="bfloat16"))
    assert LocalLearner(policy).policy.gpu_kernels
    monkeypatch.setattr("stemloop.model.self_check._passed", {})
    monkeypatch.setattr(flex, "fused_attention", lambda layer, q, k, v, mask: q)
    assert not LocalLearner(policy).policy.gpu_kernels


def attended(kind, batch, layer):
    """The output, the gradients of q and kv, and those left for the prefix."""
    generator, tokens, cache = torch.Generator().manual_seed(0), len(batch.tokens), PathCache(4000)
    shapes = (tokens, 4, 16), (tokens, 2, 2, 16), (4000, 2, 2, 16), (tokens, 4, 16)
    q, kv, cache.kv[0], grad = (torch.randn(shape, generator=generator) for shape in shapes)
    out = kind(batch, cache, CPU).attend(layer, q.requires_grad_(), kv.requires_grad_())
    return out, *torch.autograd.grad(out, [q, kv], grad), cache.gradients


@pytest.mark.slow
@pytest.mark.parametrize(
    ("softcap", "sinks"), [(None, None), (0.5, None), (None, torch.arange(4.0))]
)
def test_torchs_own_flex_attention_agrees_and_is_traced_once(monkeypatch, softcap, sinks):
    """Through the compiler's front end, with torch's unfused operator in place of Triton's."""
    traced, compile_ = [], torch.compile

    def backend(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "compile", lambda f, **given: compile_(f, backend=backend, **given))
        compiled = flex._compiled.__wrapped__()
    monkeypatch.setattr(flex, "_compiled", lambda: compiled)
    monkeypatch.setattr(flex, "fused_attention", fused_attention)
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)  # no backward on a CPU
    varied = [*micro_batches(0, 9999), *micro_batches(1, 700), *micro_batches(2, 90, prefix=1)[:3]]
    for batch in varied:
        for window in (None, 150):
            layer = LayerSpec(0, 0.3, window, softcap, sinks)
            found, expected = (
                attended(k, batch, layer) for k in (flex.FlexTreeAttention, TreeAttention)
            )
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert len(traced) == 1
