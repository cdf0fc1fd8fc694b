"""The CPU kernel of recurrent layers, for which the usual tiny models are too narrow."""

import pytest
import torch
from support import assert_same_turns, branching_data, operators, policy_of

from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.records import Request, SamplingParams
from stemloop.sampler.sampler import PlainSampler, TreeSampler

LOSS = PolicyLoss(AlgoConfig(objective="cispo"))
WIDE = {"qwen3_next": {"linear_value_head_dim": 64}, "nemotron_h": {"mamba_head_dim": 32}}


@pytest.fixture(params=WIDE)
def model(tiny, request):
    return tiny(request.param, **WIDE[request.param])


def passed(policy):
    result = LocalLearner(policy).forward_backward(branching_data(stem=70), LOSS, 1.0)
    gradients = {name: p.grad for name, p in policy.trained_parameters().items()}
    return torch.tensor([x for own in result.logprobs for x in own]), gradients


def test_logprobs_and_gradients_equal_those_of_transformers_layers(model):
    logprobs, gradients = passed(policy_of(model, rank=0, prefix_tree=False))
    for backend in [{}, {"token_budget": 40, "gradient_checkpointing": True}, {"token_budget": 7}]:
        found = passed(policy_of(model, rank=0, **backend))
        torch.testing.assert_close(found[0], logprobs, atol=1e-4, rtol=0)
        for name, expected in gradients.items():
            assert (found[1][name] - expected).norm() <= 1e-3 * expected.norm() + 1e-6, name
    assert "_RecurrenceBackward" in operators(lambda: passed(policy_of(model)))


def test_samples_equal_those_of_transformers_layers(model):
    prompts = [[*range(10, 50), *end] for end in ([], [3, 4], [3, 5, 6])]
    requests = [Request(prompt, range(4 * i, 4 * i + 4)) for i, prompt in enumerate(prompts)]

    def turns(sampler):
        params = SamplingParams(12, 0.4, frozenset(range(0, 264, 9)), keep_kv_cache=True)
        return [turn for _ in range(2) for own in sampler.sample(requests, params) for turn in own]

    expected = turns(PlainSampler(policy_of(model, prefix_tree=False)))
    for budget in (16, 512):
        assert_same_turns(turns(TreeSampler(policy_of(model, token_budget=budget))), expected)
    assert "_Recurrence" in operators(lambda: turns(TreeSampler(policy_of(model))))
