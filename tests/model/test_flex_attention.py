"""FlexAttention for the tree. A CPU runs all of it but the Triton kernel."""

import random
from dataclasses import replace

import pytest
import torch
from support import SHARING, branching_data, policy_of
from torch.nn.attention import flex_attention as torch_flex

from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.model import flex_attention as flex
from stemloop.model.prefix_tree import split_tree
from stemloop.model.tree_attention import LayerSpec, TreeAttention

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
@pytest.mark.parametrize(("seed", "budget"), [(0, 9999), (1, 700), (2, 1)])
def test_the_block_mask_equals_the_dense_one(seed, budget, window):
    for batch in micro_batches(seed, budget, prefix=255 + seed):
        attention = flex.FlexTreeAttention(batch, {}, CPU)
        nodes, positions = torch.arange(len(attention.positions)), attention.positions
        expected = torch.zeros(attention.rows, attention.columns, dtype=torch.bool)
        near = positions[attention.queries, None] - positions < (window or 9999)
        expected[: len(batch.tokens), : len(nodes)] = (
            attention.visible(attention.queries, nodes) & near
        )
        mask = attention.block_mask(window)
        assert torch.equal(flex.to_dense_mask(mask), expected)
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
@pytest.mark.parametrize("family", SHARING)
def test_logprobs_and_gradients_equal_the_plain_pass(
    tiny, monkeypatch, family, rank, checkpointing
):
    shapes, reference = [], flex.eager_attention

    def kernel(layer, q, k, v, mask):
        shapes.append((q.shape[2], k.shape[2]))
        return reference(layer, q, k, v, mask)

    monkeypatch.setattr(flex, "eager_attention", kernel)
    data = branching_data()
    tree = policy_of(tiny(family), rank, token_budget=40, gradient_checkpointing=checkpointing)
    logprobs, grads = passed(replace(tree, gpu_kernels=True), data)
    expected = passed(policy_of(tiny(family), rank, prefix_tree=False), data)
    torch.testing.assert_close(logprobs, expected[0], atol=1e-4, rtol=0)
    assert (grads - expected[1]).norm() < 1e-4 * expected[1].norm()
    assert len(shapes) > 2 and set(shapes) == {(256, 384)}


def attended(kind, batch, layer):
    """The output, and the gradients of q, k, v and of the context's k and v."""
    generator, tokens = torch.Generator().manual_seed(0), len(batch.tokens)
    shapes = [(2, tokens, 2, 8), *[(2, tokens, 8)] * 2, *[(2, batch.prefix_length, 8)] * 2]
    q, k, v, *above = (torch.randn(s, generator=generator, requires_grad=True) for s in shapes)
    out = kind(batch, {0: tuple(above)}, CPU).attend(layer, q, k, v)
    inputs = [q, k, v, *(above if batch.prefix_length else [])]
    return out, *torch.autograd.grad(out, inputs, torch.randn(out.shape, generator=generator))


@pytest.mark.slow
@pytest.mark.parametrize("softcap", [None, 0.5])
def test_torchs_own_flex_attention_agrees_and_is_traced_once(monkeypatch, softcap):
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
    monkeypatch.setattr(flex, "eager_attention", flex.fused_attention)
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)  # no backward on a CPU
    varied = [*micro_batches(0, 9999), *micro_batches(1, 700), *micro_batches(2, 1, prefix=1)[:3]]
    for batch in varied:
        for window in (None, 150):
            layer = LayerSpec(0, 0.3, window, softcap)
            found, expected = (
                attended(k, batch, layer) for k in (flex.FlexTreeAttention, TreeAttention)
            )
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert len(traced) == 1
