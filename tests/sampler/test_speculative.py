"""Checking guessed tokens in one pass changes no reply."""

import random
from dataclasses import replace
from functools import partial

import pytest
from support import assert_same_turns, policy_of
from tiny_models import SHARING, VOCAB

from stemloop.records import SamplingParams
from stemloop.sampler.limits import MAX_DRAFT_TOKENS
from stemloop.sampler.sampler import PlainSampler, TreeSampler
from stemloop.sampler.sampling import Reply
from stemloop.sampler.speculative import NgramDrafter

SYSTEM = [2 + i * 7 % 200 for i in range(70)]
PARAMS = SamplingParams(24, 0.2, frozenset(range(0, VOCAB, 40)), keep_kv_cache=True)


def play(sampler, params=PARAMS, count=6):
    """Two turns each, and the number of steps that they took."""
    prompts, turns, steps = [[*SYSTEM, 3, 4 + i // 2] for i in range(count)], [], 0
    for number in range(2):
        futures = [sampler.submit(p, 10 * i + number, params) for i, p in enumerate(prompts)]
        while sampler.step():
            steps += 1
        turns += (last := [future.result() for future in futures])
        prompts = [[*turn.prompt, *turn.tokens, 8, 9] for turn in last]
    return turns, steps


@pytest.mark.parametrize("family", SHARING)
@pytest.mark.parametrize("budget", [8, 512])
def test_right_and_wrong_guesses_give_the_plain_passes_replies(tiny, family, budget):
    expected, _ = play(PlainSampler(policy_of(tiny(family), prefix_tree=False)))
    rng = random.Random(0)

    class Peeking(NgramDrafter):
        def draft(self, reply, most):
            so_far = len(reply.tokens)
            same = (t for t in expected if t.prompt == reply.prompt)
            turn = next(t for t in same if t.tokens[:so_far] == reply.tokens)
            right = turn.tokens[so_far:-1][: min(most, rng.randint(3, 6))]
            return [token if rng.random() < 0.95 else 5 for token in right]

    sampler = TreeSampler(policy_of(tiny(family), token_budget=budget))
    sampler.scheduler.drafter = Peeking()
    turns, steps = play(sampler)
    assert_same_turns(turns, expected)
    assert steps < sum(max(len(t.tokens) for t in half) - 1 for half in (turns[:6], turns[6:]))


def test_a_turn_that_was_seen_before_takes_few_steps_unless_it_ends_the_episode(tiny):
    sampler, params = (
        TreeSampler(policy_of(tiny())),
        SamplingParams(24, 1.0, frozenset(), keep_kv_cache=True),
    )
    (first, slow), (again, fast) = (play(sampler, params, 1) for _ in range(2))
    assert [turn.tokens for turn in again] == [turn.tokens for turn in first]
    assert (slow, fast) == (2 * 24, 2 * 4)
    assert play(sampler, replace(params, keep_kv_cache=False), 1)[1] == slow


def reply(prompt, tokens, most=100):
    return Reply(
        prompt, random.Random(), SamplingParams(most, 1.0, {0}, keep_kv_cache=True), tokens=tokens
    )


def test_guesses_come_from_other_replies_then_from_the_conversation():
    drafter = NgramDrafter()
    guess = partial(drafter.draft, limit=MAX_DRAFT_TOKENS)

    def learn(ended):
        guess(ended)
        drafter.learn(ended)

    learn(reply([9], [1, 2, 3, 4, 5, 6, 0]))
    assert guess(reply([1, 2], [3])) == [4, 5, 6]
    learn(reply([9], [1, 2, 3, 4, 7, 0]))
    assert guess(reply([1, 2], [3])) == [4]
    copying = [2, 3, 4, *range(20, 40), 1, 2]
    assert guess(reply(copying, [3])) == [4, *range(20, 19 + MAX_DRAFT_TOKENS)]
    assert guess(reply(copying, [3], most=4)) == [4, 20]
    assert guess(reply([8], [8])) == []


def test_a_miss_shortens_the_next_draft_and_a_hit_lengthens_it():
    drafter, own, lengths = NgramDrafter(), reply([1, 2, 3, *range(20, 40), 1, 2, 3], []), []
    for hit in [False, False, False, True, True, True]:
        lengths.append(len(draft := drafter.draft(own, MAX_DRAFT_TOKENS)))
        own.tokens += [draft[0] if hit else 50 + len(lengths), 1, 2, 3]
    assert lengths == [6, 3, 1, 1, 3, 5]
