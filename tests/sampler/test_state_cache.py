"""The states of recurrent layers: which are kept, and that losing any changes no reply."""

import random

import pytest
from support import assert_same_turns, datum_of, policy_of

from stemloop.learner.learner import LocalLearner
from stemloop.records import Request, SamplingParams
from stemloop.sampler import kv_cache
from stemloop.sampler.sampler import PlainSampler, TreeSampler

SYSTEM = [2 + i * 7 % 200 for i in range(70)]
PARAMS = SamplingParams(9, 0.3, frozenset(range(0, 264, 11)), keep_kv_cache=True)


def converse(sampler, seed):
    """Turns that arrive at any time, and that continue, repeat or rewrite earlier ones."""
    rng, waiting, turns = random.Random(seed), {}, {}
    starts = {i: [*SYSTEM[: rng.choice([30, 70])], 3 + i % 2] for i in range(8)}
    for i, prompt in starts.items():
        waiting[i, 0] = sampler.submit(prompt, i % 5, PARAMS)
    while waiting:
        sampler.step()
        for i, number in [key for key, future in waiting.items() if future.done()]:
            turn = turns[i, number] = waiting.pop((i, number)).result()
            whole = [*turn.prompt, *turn.tokens]
            cut = random.Random(f"{seed} {i} {number}").choice([0, 0, 3, 14])
            if number < 3:
                prompt = whole[: len(whole) - cut] + [8] * (i % 3)
                waiting[i, number + 1] = sampler.submit(prompt, i % 5 + number, PARAMS)
    return [turns[key] for key in sorted(turns)]


@pytest.mark.parametrize("family", ["qwen3_next", "lfm2", "nemotron_h"])
def test_any_limit_on_the_states_gives_the_plain_passes_replies(tiny, monkeypatch, family):
    expected = converse(PlainSampler(policy_of(tiny(family), prefix_tree=False)), 0)
    for limit, backend in [(256, {}), (8, {"token_budget": 20}), (16, {"cache_tokens": 150})]:
        monkeypatch.setattr(kv_cache, "max_states", lambda *_, limit=limit: limit)
        sampler = TreeSampler(policy := policy_of(tiny(family), **backend))
        assert_same_turns(turns := converse(sampler, 0), expected)
        assert sampler.scheduler.cache.states.size < 2 * limit
    trained = LocalLearner(policy).logprobs(list(map(datum_of, turns)), PARAMS.temperature)
    for turn, logprobs in zip(turns, trained.logprobs, strict=True):
        assert turn.logprobs == pytest.approx(logprobs, abs=1e-4)


def computed(sampler, prompt, seeds=(1,)):
    """The turns, and the tokens that were computed beyond those of the replies."""
    before, sampler.scheduler.drafter.draft = sampler.computed_tokens, lambda *_: []
    (turns,) = sampler.sample([Request(prompt, seeds)], PARAMS)
    return turns, sampler.computed_tokens - before - sum(len(t.tokens) - 1 for t in turns)


def test_a_next_turn_and_a_known_fork_start_from_a_state(tiny):
    sampler = TreeSampler(policy_of(tiny("qwen3_next")))
    (first,), cost = computed(sampler, [*SYSTEM, 3, 4])
    assert cost == 72
    assert computed(sampler, [*first.prompt, *first.tokens, 8, 9])[1] == 3
    assert computed(sampler, [*SYSTEM, 5, 6])[1] == 72  # nothing had parted there yet
    assert computed(sampler, [*SYSTEM, 7, 8])[1] == 2


def test_a_reply_holds_one_state_however_long_it_gets(tiny):
    sampler = TreeSampler(policy_of(tiny("lfm2")))
    sampler.sample([Request(SYSTEM, range(4))], SamplingParams(60, 1.0, frozenset()))
    states = sampler.scheduler.cache.states
    assert states.size <= 16 and len(states.rows) <= 1


def test_a_pass_that_fails_leaves_no_state_behind(tiny, monkeypatch):
    policy = policy_of(tiny("nemotron_h"))
    expected = TreeSampler(policy).sample([Request(SYSTEM, [1, 2])], PARAMS)[0]
    sampler = TreeSampler(policy)
    futures = [sampler.submit(SYSTEM, seed, PARAMS) for seed in (1, 2)]
    sampler.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sampler.policy.decoder.layers[0], "forward", lambda *_, **__: 1 / 0)
        sampler.step()
    while sampler.step():
        pass
    assert_same_turns([future.result() for future in futures], expected)


def test_no_new_prompt_sees_a_state_of_old_weights(tiny):
    sampler, learner = TreeSampler(policy := policy_of(tiny("qwen3_next"))), LocalLearner(policy)
    (first,), _ = computed(sampler, SYSTEM)
    sampler.submit([*SYSTEM, 5], 1, SamplingParams(40, 1.0, frozenset()))
    sampler.step()
    for tensor in learner.trained.values():
        tensor.data *= 3
    sampler.load(learner.snapshot())
    prompt = [*first.prompt, *first.tokens, 8]
    assert_same_turns(computed(sampler, prompt)[0], computed(TreeSampler(policy), prompt)[0])
