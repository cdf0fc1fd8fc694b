"""Keys and values across turns, and across changes of weights."""

import random

import pytest
from support import assert_same_turns, branching_data, policy_of
from tiny_models import SHARING

from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.records import AdamParams, Request, SamplingParams
from stemloop.sampler import kv_cache
from stemloop.sampler.kv_cache import NO_SLOTS, KVCache, max_cache_tokens
from stemloop.sampler.sampler import PlainSampler, TreeSampler
from stemloop.sampler.speculative import NgramDrafter

SYSTEM = [2 + i * 7 % 200 for i in range(70)]
STOP = frozenset(range(0, 264, 7))


def converse(sampler):
    """Three turns each, at two temperatures; a next turn joins as soon as its last one ends."""

    def submit(i, number, prompt):
        params = SamplingParams(5 + i % 3, 0.3 if i % 4 else 0.0, STOP, keep_kv_cache=True)
        return sampler.submit(prompt, 10 * i + number, params)

    running = {(i, 0): submit(i, 0, [*SYSTEM, 3, 4 + i % 3]) for i in range(9)}
    turns = {}
    while running:
        sampler.step()
        for i, number in [key for key, future in running.items() if future.done()]:
            turn = turns[i, number] = running.pop((i, number)).result()
            if number < 2:
                running[i, number + 1] = submit(i, number + 1, [*turn.prompt, *turn.tokens, 8, 9])
    return [turns[key] for key in sorted(turns)]


@pytest.mark.parametrize("family", SHARING)
def test_conversations_equal_the_plain_pass_whatever_the_cache_holds(tiny, family):
    expected = converse(PlainSampler(policy_of(tiny(family), prefix_tree=False)))
    for backend in [{}, {"token_budget": 8}, {"cache_tokens": 120}, {"cache_tokens": 20}]:
        turns = converse(TreeSampler(policy_of(tiny(family), **backend)))
        assert_same_turns(turns, expected)


@pytest.mark.parametrize("budget", [8, 512])
def test_a_later_turn_runs_only_its_new_tokens(tiny, budget):
    sampler = TreeSampler(policy_of(tiny(), token_budget=budget))
    sampler.scheduler.drafter.draft = lambda *_: []
    rows = [[*turn.prompt, *turn.tokens[:-1]] for turn in converse(sampler)]
    distinct = {tuple(row[:n]) for row in rows for n in range(1, len(row) + 1)}
    # A cached token runs again where its logits are needed a second time.
    assert len(distinct) <= sampler.computed_tokens < 1.25 * len(distinct)


def test_new_weights_reach_a_reply_under_way_and_no_new_prompt_sees_old_keys(tiny):
    policy = policy_of(tiny())
    sampler, learner = TreeSampler(policy), LocalLearner(policy)
    params = SamplingParams(8, 1.0, frozenset(), keep_kv_cache=True)
    (old,) = sampler.sample([Request(SYSTEM, [1])], params)[0]
    sampler.scheduler.drafter = NgramDrafter()  # or it would guess the whole reply
    running = sampler.submit(SYSTEM, 1, params)
    for _ in range(3):
        sampler.step()
    learner.forward_backward(branching_data(), PolicyLoss(AlgoConfig()), 1.0)
    learner.optim_step(AdamParams(0.05))
    sampler.load(learner.snapshot())
    while sampler.step():
        pass
    turn = running.result(0)
    assert (turn.version, turn.versions) == (0, [0] * 3 + [1] * 5)
    assert turn.logprobs[:3] == pytest.approx(old.logprobs[:3], abs=1e-5)
    assert turn.logprobs[3:] != pytest.approx(old.logprobs[3:], abs=1e-2)
    following = [Request([*SYSTEM, *turn.tokens, 5], [2])]
    before, cold = sampler.computed_tokens, TreeSampler(policy)
    warm, fresh = (s.sample(following, params)[0][0] for s in (sampler, cold))
    assert warm.logprobs == fresh.logprobs
    assert sampler.computed_tokens - before == cold.computed_tokens


@pytest.mark.parametrize("seed", range(5))
def test_a_slot_never_stands_for_two_prefixes(tiny, seed):
    rng, cache = random.Random(seed), KVCache(policy_of(tiny(), cache_tokens=24))
    held, meaning, version, reused = [], {}, 0, 0
    for _ in range(600):
        tokens = rng.choices([1, 2, 3], k=rng.randint(1, 8))
        if (path := cache.extend(NO_SLOTS, tokens)) is not None:
            held.append((path, prefixes := [(version, *tokens[: i + 1]) for i in range(len(path))]))
            for slot, prefix in zip(path.tolist(), prefixes, strict=True):
                reused += bool(cache.computed_in[slot])
                meaning[slot] = meaning[slot] if cache.computed_in[slot] else prefix
            cache.computed_in[path] = 1
        assert all([meaning[slot] for slot in path.tolist()] == own for path, own in held)
        while held and rng.random() < 0.5:
            cache.release(held.pop(rng.randrange(len(held)))[0], wanted=rng.random() < 0.5)
        if rng.random() < 0.02:
            cache.invalidate()
            version += 1
    assert cache.size == 24 and reused > 300


def test_replies_that_nobody_continues_do_not_grow_the_cache(tiny):
    sampler = TreeSampler(policy_of(tiny()))
    for i in range(60):
        sampler.sample([Request([2 + i] * 100, [0])], SamplingParams(2, 1.0, frozenset()))
    assert sampler.scheduler.cache.size == kv_cache.MIN_SLOTS


def test_the_limit_follows_the_free_memory_in_coarse_steps(tiny, monkeypatch):
    policy = policy_of(tiny())
    for tokens, limit in [(4100, 1024), (6100, 1024), (6200, 1536), (40_000, 8192)]:
        monkeypatch.setattr(kv_cache, "free_bytes", lambda _, n=tokens: n * policy.kv_bytes)
        assert max_cache_tokens(policy) == limit


def test_more_conversations_than_the_cache_holds_do_not_keep_evicting_one_another(tiny):
    sampler = TreeSampler(policy_of(tiny(), cache_tokens=600, token_budget=16))
    params, rows = SamplingParams(4, 1.0, frozenset(), keep_kv_cache=True), []
    running = [sampler.submit([*SYSTEM, 2 + i], i, params) for i in range(30)]
    while sampler.step():
        for turn in [future.result() for future in running if future.done()]:
            rows.append([*turn.prompt, *turn.tokens[:-1]])
            if len(turn.prompt) < 160:
                running.append(sampler.submit([*turn.prompt, *turn.tokens, *[9] * 8], 0, params))
        running = [future for future in running if not future.done()]
    distinct = {tuple(row[:n]) for row in rows for n in range(1, len(row) + 1)}
    assert len(rows) == 30 * 9 and sampler.computed_tokens < 1.5 * len(distinct)
