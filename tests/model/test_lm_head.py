import pytest
import torch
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
            projected += len(out) if str(function) == "aten._log_softmax.default" else 0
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


@pytest.fixture
def mixed_products(monkeypatch):
    """Stands in for CUDA's kernel behind `torch.mm(out_dtype=...)`, and lists its calls."""
    calls = []

    class Kernel(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is not torch.ops.aten.mm.dtype:
                return function(*args, **kwargs or {})
            a, b, out = args
            assert (a.dtype, b.dtype, out) == (torch.bfloat16, torch.bfloat16, torch.float32)
            calls.append(len(a))
            return a.float() @ b.float()

    monkeypatch.setattr(module, "has_mixed_matmul", lambda device: True)
    with Kernel():
        yield calls


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize(
    ("trained", "entropy", "products"), [(False, False, 2), (True, False, 3), (False, True, 3)]
)
def test_bfloat16_products_give_fp32_logprobs(
    monkeypatch, mixed_products, cap, trained, entropy, products
):
    monkeypatch.setattr(module, "CHUNK_LOGITS", 3 * 50)
    torch.manual_seed(0)
    hidden = torch.randn(12, 8).bfloat16().requires_grad_()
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
    assert sum(mixed_products) == products * len(nodes.unique())


def test_bfloat16_keeps_the_small_gradient_of_a_token_that_is_nearly_certain(mixed_products):
    hidden, first = torch.ones(1, 1, requires_grad=True), torch.tensor([0])
    head = ChunkedLMHead(torch.tensor([[8.0], [1.0]]).bfloat16(), None, 1.0, False)
    head.score(hidden, first, first).sum().backward()
    assert mixed_products
    assert hidden.grad.item() == pytest.approx(7 * torch.tensor(-7.0).sigmoid().item(), rel=0.01)


def test_without_that_product_a_bfloat16_weight_is_converted_once(monkeypatch):
    monkeypatch.setattr(module, "CHUNK_LOGITS", 50)
    hidden, weight = torch.randn(6, 8, requires_grad=True), torch.randn(50, 8).bfloat16()
    nodes, copies = torch.arange(6), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default:
                copies.append(args[0].shape)
            return function(*args, **kwargs or {})

    with Watch():
        found = ChunkedLMHead(weight, None, 1.0, False).score(hidden, nodes, nodes)
    assert copies.count(weight.shape) == 1
    assert torch.equal(
        found, ChunkedLMHead(weight.float(), None, 1.0, False).score(hidden, nodes, nodes)
    )
