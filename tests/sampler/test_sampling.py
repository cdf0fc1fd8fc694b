"""Drawing tokens from logits."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from stemloop.errors import StemloopError
from stemloop.records import SamplingParams
from stemloop.sampler.sampling import Reply, draw

PARAMS = SamplingParams(2, 1.0, frozenset({1, 106}))


def drawn(logits, count=1, allowed=None, **changes):
    params = replace(PARAMS, **changes)
    replies = [Reply([0], random.Random(seed), params, allowed=allowed) for seed in range(count)]
    draw(logits[None], dict.fromkeys(replies, 0), version=0)
    return replies


def test_logprobs_are_those_after_temperature():
    (reply,) = drawn(torch.tensor([2.0, 0.0]), temperature=0.5)
    assert (reply.tokens, reply.logprobs) == ([0], [pytest.approx(-0.01815, abs=1e-5)])


def test_draws_follow_the_distribution():
    replies = drawn(torch.tensor([0, 0.5, 0.3, 0, 0.2, 0]).log(), 5000)
    shares = {token: n / 5000 for token, n in Counter(r.tokens[0] for r in replies).items()}
    assert shares == pytest.approx({1: 0.5, 2: 0.3, 4: 0.2}, abs=0.02)


@pytest.mark.parametrize(("top_p", "top_k"), [(1, 0), (0.3, 0), (0.99, 0), (1, 7), (0.5, 40)])
@pytest.mark.parametrize("vocabulary", [63, 640, 5001])
def test_a_draw_in_blocks_equals_a_search_of_the_sorted_row(vocabulary, top_p, top_k):
    logits = 2 * torch.randn(vocabulary, generator=torch.Generator().manual_seed(0))
    ranked, tokens = logits.double().softmax(0).topk(top_k or vocabulary)
    kept = (ranked.cumsum(0) - ranked) < top_p * ranked.sum()
    cdf = torch.zeros(vocabulary).double().scatter(0, tokens, ranked * kept).cumsum(0)
    points = torch.tensor([random.Random(seed).getrandbits(24) / 2**24 for seed in range(200)])
    expected = torch.searchsorted(cdf, points * cdf[-1], right=True)
    replies = drawn(logits, 200, top_p=top_p, top_k=top_k)
    assert [reply.tokens[0] for reply in replies] == expected.tolist()
    logprobs = logits.log_softmax(0)[expected].tolist()
    assert [reply.logprobs[0] for reply in replies] == pytest.approx(logprobs, abs=1e-5)


def test_top_p_does_not_sort_the_vocabulary(monkeypatch):
    sizes, topk = [], torch.Tensor.topk
    monkeypatch.setattr(torch.Tensor, "topk", lambda x, k: sizes.append(k) or topk(x, k))
    drawn(-torch.arange(152_000.0), top_p=0.95)
    assert sizes == [256]


@pytest.mark.parametrize("bits", [0, 2**24 - 1])
def test_the_ends_of_the_random_range_draw_no_impossible_token(monkeypatch, bits):
    monkeypatch.setattr(random.Random, "getrandbits", lambda *_: bits)
    for seed in range(50):
        logits = torch.randn(1000, generator=torch.Generator().manual_seed(seed))
        logits[:70] = logits[-70:] = -torch.inf
        assert 70 <= drawn(logits)[0].tokens[0] < 930


def test_greedy_takes_the_first_of_the_likeliest():
    logits = torch.zeros(300).index_fill(0, torch.tensor([131, 140, 290]), 1)
    assert drawn(logits, temperature=0)[0].tokens == [131]


def test_a_mask_holds_for_its_own_reply_alone():
    def only_even(reply):
        return torch.arange(6) % 2 == 0

    masked = [Reply([0], random.Random(seed), PARAMS, allowed=only_even) for seed in range(20)]
    free = [Reply([0], random.Random(seed), PARAMS) for seed in range(20)]
    draw(torch.zeros(1, 6), dict.fromkeys(masked + free, 0), version=0)
    assert {reply.tokens[0] for reply in masked} == {0, 2, 4}
    assert masked[0].logprobs == [pytest.approx(-1.0986, abs=1e-4)]
    assert {reply.tokens[0] % 2 for reply in free} == {0, 1}


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_outputs_that_are_not_finite_stop_the_run(poison):
    with pytest.raises(StemloopError, match="not finite"):
        drawn(torch.tensor([0.0, poison]))


@pytest.mark.parametrize(("tokens", "finish"), [([7, 106], "stop"), ([7, 8], "length")])
def test_any_stop_id_finishes_a_reply(tokens, finish):
    reply = Reply([0], random.Random(), PARAMS)
    for token in tokens:
        reply.add(token, -1.0, 0)
    assert reply.outcome.result(0).finish == finish
