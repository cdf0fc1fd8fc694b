import pytest
import torch
from support import operators
from torch.utils._python_dispatch import TorchDispatchMode

from stemloop.model import lm_head as module
from stemloop.model.lm_head import ChunkedLMHead, softcap


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize(("trained", "entropy"), [(False, False), (True, False), (False, True)])
def test_chunks_equal_the_dense_head(monkeypatch, cap, trained, entropy):
    monkeypatch.setattr(module, "CHUNK_LOGITS", 3 * 50)
    torch.manual_seed(0)
    hidden = torch.randn(12, 8, requires_grad=True)
    weight = torch.randn(50, 8, requires_grad=trained)
    nodes = torch.tensor([0, 2, 2, 2, 3, 5, 6, 6, 9, 10, 11])
    targets, mix = torch.randint(50, (11,)), torch.randn(11, 2)
    found = ChunkedLMHead(weight, cap, 0.7, entropy).score(hidden, nodes, targets)
    dense = torch.distributions.Categorical(logits=softcap(hidden @ weight.T, cap)[nodes] / 0.7)
    expected = torch.stack([dense.log_prob(targets), dense.entropy() * entropy], 1)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    inputs = [hidden, weight] if trained else [hidden]
    grads = [torch.autograd.grad((x * mix).sum(), inputs) for x in (found, expected)]
    torch.testing.assert_close(*grads, atol=1e-5, rtol=1e-5)


def test_the_learner_applies_the_temperature():
    head = ChunkedLMHead(torch.tensor([[2.0], [0.0]]), None, 0.5, False)
    first = torch.tensor([0])
    assert head.score(torch.ones(1, 1), first, first)[0, 0] == pytest.approx(-0.01815, abs=1e-5)


@pytest.mark.parametrize(("trained", "projections"), [(False, 1), (True, 2)])
def test_logits_are_never_held_for_all_tokens(trained, projections):
    tokens, vocabulary = 1024, 151_936
    largest = kept = projected = 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            nonlocal largest, projected
            out = function(*args, **kwargs or {})
            largest = max(largest, getattr(out, "nbytes", 0))
            projected += (
                len(out)
                if str(function) in ("aten._log_softmax.default", "aten._softmax.default")
                else 0
            )
            return out

    def keep(tensor):
        nonlocal kept
        kept += tensor.nbytes if tensor.shape[-1:] == (vocabulary,) else 0
        return tensor.detach()

    hidden = torch.randn(tokens, 4, requires_grad=True)
    head = ChunkedLMHead(torch.randn(vocabulary, 4, requires_grad=trained), None, 1.0, False)
    with Watch():
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            scores = head.score(hidden, torch.arange(tokens), torch.zeros(tokens).long())
        scores.sum().backward()
    assert largest <= 2**25 and kept <= 2**25  # dense would be 622 MB
    assert projected == projections * tokens


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize(("trained", "entropy"), [(False, False), (True, False), (False, True)])
def test_bfloat16_products_give_fp32_logprobs(monkeypatch, cap, trained, entropy):
    monkeypatch.setattr(module, "CHUNK_LOGITS", 3 * 50)
    torch.manual_seed(0)
    hidden = (torch.randn(12, 8) / 4).bfloat16().requires_grad_()  # so that no token is unlikely
    weight = torch.randn(50, 8).bfloat16().requires_grad_(trained)
    nodes = torch.tensor([0, 2, 2, 2, 3, 5, 6, 6, 9, 10, 11])
    targets, mix = torch.randint(50, (11,)), torch.randn(11, 2)
    found, expected = (
        ChunkedLMHead(own, cap, 0.7, entropy).score(hidden, nodes, targets)
        for own in (weight, weight.float())
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    inputs = [hidden, weight] if trained else [hidden]
    grads = [torch.autograd.grad((x * mix).sum(), inputs) for x in (found, expected)]
    for ours, theirs in zip(*grads, strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize("vocabulary", [4096, 5001])
def test_the_cpus_cross_entropy_kernel_equals_torch(vocabulary):
    torch.manual_seed(0)
    hidden, weight = torch.randn(9, 100, requires_grad=True), torch.randn(vocabulary, 100) / 3
    nodes, targets = torch.tensor([0, 2, 2, 2, 3, 8]), torch.randint(vocabulary, (6,))
    found = []
    for cap in (None, 2.0**20):  # this cap changes nothing but the path
        head = ChunkedLMHead(weight.bfloat16(), cap, 0.7, False)
        ran = operators(lambda: found.append(head.score(hidden, nodes, targets)))  # noqa: B023
        assert ("aten::softmax" in ran) == bool(cap)
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)
    ours, theirs = (torch.autograd.grad(scores.sum(), hidden)[0] for scores in found)
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_bfloat16_keeps_the_small_gradient_of_a_token_that_is_nearly_certain():
    hidden, first = torch.ones(1, 1, requires_grad=True), torch.tensor([0])
    head = ChunkedLMHead(torch.tensor([[8.0], [1.0]]).bfloat16(), None, 1.0, False)
    head.score(hidden, first, first).sum().backward()
    assert hidden.grad.item() == pytest.approx(7 * torch.tensor(-7.0).sigmoid().item(), rel=0.01)


@pytest.mark.parametrize("vocabulary", [4096, 5001])
def test_likely_tokens_get_exact_logits_from_a_bfloat16_product_on_a_cpu(vocabulary):
    torch.manual_seed(0)
    hidden, weight = torch.randn(9, 100).bfloat16(), torch.randn(vocabulary, 100).bfloat16()
    weight[-1] = hidden[0] / 2
    exact, found = hidden.float() @ weight.float().T, module.project(hidden.float(), weight)
    likely = exact.softmax(-1) > 0.005
    assert (exact.bfloat16() - exact)[likely].abs().max() > 0.1
    torch.testing.assert_close(found[likely], exact[likely], atol=1e-4, rtol=0)
    torch.testing.assert_close(found, exact, atol=0.13, rtol=0)
