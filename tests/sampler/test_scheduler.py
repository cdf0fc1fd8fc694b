"""What each pass computes. Speed is tested here as counts of passes, operators and slots."""

import random

import pytest
from support import operators, policy_of
from tiny_models import VOCAB

from stemloop.records import SamplingParams
from stemloop.sampler import kv_cache
from stemloop.sampler.batch import TileSize, plan_batch
from stemloop.sampler.limits import MAX_GRAPH_TOKENS
from stemloop.sampler.sampler import PlainSampler, TreeSampler
from stemloop.sampler.sampling import Reply

SYSTEM = [2 + i * 7 % 200 for i in range(300)]


def add(sampler, prompt, length, request=None, seed=0, keep=False):
    """A reply that may be a million tokens long, and stops after `length`."""
    params = SamplingParams(10**6, 1.0, frozenset(), keep_kv_cache=keep)
    reply = Reply(prompt, random.Random(seed), params, lambda own: len(own.tokens) >= length)
    reply.request = request
    sampler.replies.append(reply)
    return reply


def passes_until(sampler, *replies):
    passes = 0
    while not all(reply.done for reply in replies):
        passes += sampler.step()
    return passes


def watch_chunks(sampler):
    """Collects each pass's chunks."""
    seen, logits = [], sampler.runner.logits
    sampler.runner.logits = lambda *args: seen.append(args[1]) or logits(*args)
    return seen


@pytest.mark.parametrize("seed", range(2))
def test_64_ragged_episodes_take_little_more_than_the_ideal_number_of_passes(tiny, seed):
    rng, sampler = random.Random(seed), TreeSampler(policy_of(tiny()))
    sampler.scheduler.drafter.draft = lambda *_: []  # drafts could beat the ideal
    lengths = [[rng.choice([3, 8, 15, 30, 70]) for _ in range(6)] for _ in range(64)]

    def turn(i, number, history):
        result = rng.choices(range(VOCAB), k=rng.choice([10, 40, 150, 400]))
        return number, add(sampler, history + result, lengths[i][number], seed=i, keep=True)

    running, passes = {i: turn(i, 0, SYSTEM) for i in range(64)}, 0
    while running:
        passes += sampler.step()
        for i, (number, reply) in [item for item in running.items() if item[1][1].done]:
            del running[i]
            if number < 5:
                running[i] = turn(i, number + 1, reply.span(0, len(reply)))
    assert passes <= 1.3 * max(map(sum, lengths))


def test_a_passes_operators_do_not_grow_with_the_number_of_arrivals(tiny):
    def count(arrivals):
        sampler = TreeSampler(policy_of(tiny()))
        for i in range(32):
            add(sampler, [*SYSTEM, *[2 + i] * (i + 1)], 99, seed=i)
            if (i + 1) % (32 // arrivals) == 0:
                sampler.step()
        decoding = len(operators(sampler.step))
        for i in range(arrivals):
            add(sampler, [*SYSTEM, 1, *[2 + i] * (i + 1)], 99)
        return decoding, len(operators(sampler.step))

    assert count(32) == count(1)


def test_a_high_limit_costs_nothing_until_it_is_used(tiny):
    sampler = TreeSampler(policy_of(tiny(), cache_tokens=64 * 12))
    replies = [add(sampler, [2 + i, 3], 10, seed=i) for i in range(64)]
    assert passes_until(sampler, *replies) == 10 and sampler.scheduler.cache.size == 64 * 12


def test_one_pass_mixes_decoding_a_draft_and_a_chunk_of_a_prompt(tiny):
    sampler = TreeSampler(policy_of(tiny(), token_budget=50))
    add(sampler, [4], 9), add(sampler, [5], 9, keep=True), sampler.step()
    sampler.scheduler.drafter.draft = lambda reply, _: [7, 7] * reply.params.keep_kv_cache
    seen, _ = watch_chunks(sampler), add(sampler, SYSTEM, 1)
    sampler.step()
    assert sorted(len(chunk.tokens) for chunk in seen[0]) == [1, 3, 50]


def test_shared_prefixes_are_stored_once_and_read_once(tiny):
    sampler = TreeSampler(policy_of(tiny()))
    for i in range(24):
        add(sampler, [*SYSTEM, *[3 + i % 3] * 40], 9, seed=i)
    seen = watch_chunks(sampler)
    for _ in range(5):
        sampler.step()
    slots = {slot for chunk in seen[-1] for slot in chunk.slots.tolist()}
    assert len(seen[-1]) == 24 and len(slots) <= len(SYSTEM) + 3 * 40 + 24 * 4
    keys_read = plan_batch(seen[-1], TileSize(64, 2048)).table[:, 3].sum()
    assert keys_read == len(SYSTEM) + 3 * 40 + 24 * 4


def test_preempted_replies_end_as_they_would_have(tiny):
    def play(sampler):
        replies = [add(sampler, [*SYSTEM[:20], 2 + i], 30, seed=i) for i in range(12)]
        passes_until(sampler, *replies)
        return replies

    roomy, tight = (TreeSampler(policy_of(tiny(), cache_tokens=size)) for size in (None, 140))
    for ours, theirs in zip(play(tight), play(roomy), strict=True):
        assert ours.tokens == theirs.tokens
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
    assert roomy.computed_tokens < tight.computed_tokens < 1.5 * roomy.computed_tokens
    assert tight.scheduler.cache.size == 140


def test_a_long_prompt_takes_a_small_part_of_each_pass_from_a_short_request(tiny):
    sampler = TreeSampler(policy_of(tiny(max_position_embeddings=32768)))
    long = add(sampler, [2 + i % 250 for i in range(20_000)], 1, request="long")
    for _ in range(8):
        sampler.step()
    seen, short = watch_chunks(sampler), add(sampler, [9] * 10, 8, request="short")
    assert passes_until(sampler, short) <= 9
    assert all(sum(len(chunk.tokens) for chunk in chunks) < 100 for chunks in seen)
    long.abandoned = True
    assert (sampler.step(), sampler.step(), len(seen) <= 9) == (True, False, True)


@pytest.mark.parametrize("cache_tokens", [None, 400])
def test_a_request_for_many_replies_does_not_starve_the_next(tiny, cache_tokens):
    sampler = TreeSampler(policy_of(tiny(), cache_tokens=cache_tokens))
    many = [add(sampler, [5], 20, request="many", seed=i) for i in range(200)]
    for _ in range(5):
        sampler.step()
    assert passes_until(sampler, add(sampler, [9] * 10, 8, request="short")) == 8
    passes_until(sampler, *many)
    assert {len(reply.tokens) for reply in many} == {20}


def test_short_prompts_that_keep_arriving_do_not_starve_a_long_one(tiny):
    sampler = TreeSampler(policy_of(tiny(), token_budget=32))
    long = add(sampler, SYSTEM, 1)
    for i in range(50):
        add(sampler, [2 + i] * 32, 1), add(sampler, [100 + i] * 32, 1), sampler.step()
    assert long.done


@pytest.mark.parametrize("kind", [TreeSampler, PlainSampler])
@pytest.mark.parametrize("fault", ["token", "watch"])
def test_a_failed_pass_fails_only_the_request_at_fault(tiny, kind, fault):
    def play(faulty):
        sampler = kind(policy_of(tiny(), prefix_tree=kind is TreeSampler))
        good = [add(sampler, [*SYSTEM[:40], i], 6, request=f"good {i}", seed=i) for i in range(3)]
        bad = add(sampler, [*SYSTEM[:40], 10**6 if faulty and fault == "token" else 9], 6, "bad")
        bad.watch = (lambda _: 1 / 0) if faulty and fault == "watch" else bad.watch
        passes_until(sampler, bad, *good)
        return [len(reply.outcome.result().tokens) for reply in good], good, bad

    (lengths, good, bad), (_, expected, _) = play(True), play(False)
    assert bad.outcome.exception() and lengths == [6] * 3
    assert [reply.tokens for reply in good] == [reply.tokens for reply in expected]


def test_running_out_of_memory_fails_one_request_and_no_later_one(tiny, monkeypatch):
    sampler = TreeSampler(policy_of(tiny()))
    monkeypatch.setattr(kv_cache, "free_bytes", lambda _: 200 * sampler.policy.kv_bytes)
    before, huge = add(sampler, [3], 5, "before"), add(sampler, SYSTEM * 2, 5, "huge")
    passes_until(sampler, before, huge)
    passes_until(sampler, after := add(sampler, [4], 5, "after"))
    assert isinstance(huge.outcome.exception(), MemoryError)
    assert [len(reply.outcome.result().tokens) for reply in (before, after)] == [5, 5]


def test_a_prompt_that_must_wait_for_room_holds_up_no_later_request(tiny):
    sampler = TreeSampler(policy_of(tiny(), cache_tokens=1024))
    first = add(sampler, SYSTEM, 200, "first")
    long, short = add(sampler, [3, *SYSTEM * 3], 2, "long"), add(sampler, [4, 5], 8, "short")
    assert passes_until(sampler, short) == 8 and not long.tokens
    assert passes_until(sampler, first, long) < 200


def test_an_error_while_scheduling_leaves_no_slot_held_or_marked_as_computed(tiny):
    def play(failing):
        sampler = TreeSampler(policy_of(tiny()))
        drafts = iter([[7, 7], None][: 1 + failing])
        sampler.scheduler.drafter.draft = lambda *_: [*next(drafts, [])]
        passes_until(sampler, *(add(sampler, [3 + i], 1, i, keep=True) for i in range(2)))
        passes_until(sampler, later := add(sampler, [3, 7, 7, 9], 3, "later"))
        assert len(sampler.scheduler.cache._idle()) == len(sampler.scheduler.cache._edges)
        return later.logprobs

    assert play(True) == pytest.approx(play(False), abs=1e-4)


def test_a_full_pass_fits_the_largest_cuda_graph(tiny):
    sampler = TreeSampler(policy_of(tiny(), token_budget=4096))
    sampler.scheduler.drafter.draft = lambda _, limit: [7] * limit
    seen = watch_chunks(sampler)
    for i in range(100):
        add(sampler, [2 + i], 9), add(sampler, [102 + i, *SYSTEM], 1) if i < 20 else None
    sampler.step()
    assert 2000 < sum(len(chunk.tokens) for chunk in seen[0]) <= MAX_GRAPH_TOKENS
