import pytest
import torch
from support import branching_data, policy_of
from torch.nn import functional as F

from stemloop.backends.learner import LocalLearner
from stemloop.backends.sampler import TreeSampler
from stemloop.model.linear import has_onednn, linear
from stemloop.records import Request, Sampling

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
    sampling = calls(lambda: sampler.sample([Request([5], [0])], Sampling(1, 1.0, frozenset())))
    layers = 2 * 7 + 1
    assert learner.count("mkldnn::_linear_pointwise") == layers
    assert sampling.count("mkldnn::_reorder_linear_weight") == layers
    assert "aten::linear" not in sampling  # the adapter was merged
