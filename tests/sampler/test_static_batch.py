"""Decoding in fixed shapes. A tape of torch's operators stands in for the CUDA graph."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from support import SHARING, branching_data, datum_of, policy_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stemloop.errors import StemloopError
from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.protocols import Weights
from stemloop.records import AdamParams, Request, SamplingParams
from stemloop.sampler import static_batch as static
from stemloop.sampler.cuda_graphs import GraphRecorder
from stemloop.sampler.sampler import GraphSampler, TreeSampler, local_sampler

SYSTEM = [2 + i * 7 % 200 for i in range(70)]
STOP = frozenset(range(0, 264, 9))
ENDLESS = SamplingParams(12, 1.0, frozenset())
# Operators that move a value to or from the host, which a graph can't.
ON_HOST = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "lift_fresh"}


class Tape(TorchDispatchMode):
    """Like a graph, it replays no Python, and reads the very memory that it was recorded on."""

    def __init__(self, work):
        super().__init__()
        self.calls, self.made = [], set()
        work()
        with self:
            self.result = work()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in ON_HOST
        given = tree_map_only(
            torch.Tensor, lambda x: x if id(x) in self.made else x.detach(), (args, kwargs or {})
        )
        out = function(*given[0], **given[1])
        self.calls.append((function, given, outs := tree_leaves(out)))
        self.made |= set(map(id, outs))
        return out

    def __call__(self):
        now = {}
        for function, given, outs in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: now.get(id(x), x), given)  # noqa: B023
            now |= zip(map(id, outs), tree_leaves(function(*args, **kwargs)), strict=True)
        return self.result.copy_(now[id(self.result)])


@pytest.fixture
def tapes(monkeypatch):
    made = []
    monkeypatch.setattr(
        GraphRecorder, "record", lambda _, work: made.append(Tape(work)) or made[-1]
    )
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # a GPU packs no weights
    return made


def both(policy):
    sampler = local_sampler(replace(policy, gpu_kernels=True))
    assert isinstance(sampler, GraphSampler) and not isinstance(local_sampler(policy), GraphSampler)
    eager = TreeSampler(policy)
    eager.drafts.for_rows = lambda *_: []  # graphs take none, and tokens are counted
    return sampler, eager


def converse(sampler, weights=None):
    """Groups that fork, stop and come back for a second turn, with and without a stem."""

    def submit(i, number, prompt):
        params = SamplingParams(5 + i % 2 * 3, 0.3, STOP, keep_kv_cache=True)
        return sampler.submit(prompt, 10 * i + number, params)

    prompts = [[*SYSTEM, 3, 4], [*SYSTEM, 3, 5, 6], [*SYSTEM, 9]]
    running = {(i, 0): submit(i, 0, prompts[i % 3]) for i in range(9)}
    turns, steps = {}, 0
    while running:
        sampler.step()
        steps += 1
        if steps == 2:
            running |= {(i, 1): submit(i, 1, [40]) for i in (9, 10)}
        if steps == 5 and weights:
            sampler.load(weights)
        for i, number in [key for key, future in running.items() if future.done()]:
            turn = turns[i, number] = running.pop((i, number)).result()
            if not number:
                running[i, 1] = submit(i, 1, [*turn.prompt, *turn.tokens, 8, 9])
    return [turns[key] for key in sorted(turns)]


def assert_same(turns, expected):
    assert [(t.tokens, t.versions) for t in turns] == [(t.tokens, t.versions) for t in expected]
    for ours, theirs in zip(turns, expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.mark.parametrize("family", SHARING)
def test_a_recorded_step_samples_what_the_eager_one_does(tiny, tapes, family):
    ours, eager = both(policy_of(tiny(family), rank=0))
    assert_same(converse(ours), converse(eager))
    assert ours.computed_tokens == eager.computed_tokens
    assert 1 <= len(tapes) <= 3


@pytest.mark.parametrize(
    "backend", [{"token_budget": 8}, {"cache_tokens": 120}, {"cache_tokens": 1}]
)
def test_shapes_change_and_slots_are_used_again(tiny, monkeypatch, backend):
    monkeypatch.setattr(static, "SMALLEST", static.BatchShape(1, 1, 1))
    ours, eager = both(policy_of(tiny("gemma2"), **backend))
    assert_same(converse(ours), converse(eager))
    assert len(ours.static.steps) > 2
    assert ours.static.pool.kv.shape[3] <= 2 + max(backend.get("cache_tokens", 600), 90)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
def test_new_weights_reach_a_step_that_was_recorded_before_them(tiny, tapes, rank):
    policy = policy_of(tiny("qwen3"), rank)
    (ours, eager), learner = both(policy), LocalLearner(policy)
    before = converse(ours)
    recorded = len(tapes)
    learner.forward_backward(branching_data(), PolicyLoss(AlgoConfig()), 1.0)
    learner.optim_step(AdamParams(0.05))
    after = converse(ours, learner.snapshot())
    assert_same(after, converse(eager, learner.snapshot()))
    assert any(set(turn.versions) == {0, 1} for turn in after)
    assert [t.tokens for t in after] != [t.tokens for t in before] and len(tapes) == recorded


def test_a_stem_and_a_prompt_are_held_once_for_all_their_rows(tiny):
    sampler, _ = both(policy_of(tiny(), token_budget=4))
    for seed in range(24):
        sampler.submit([*SYSTEM, *[3 + seed % 3] * 4], seed, ENDLESS)
    sampler.step()
    assert len(sampler.live) == 3
    held = torch.cat(list(sampler.static.pool.slots.values()))
    assert len(held) == len(held.unique()) == len(SYSTEM) + 3 * 4 + 24 * ENDLESS.max_new_tokens


@pytest.mark.parametrize("limit", ["MAX_SCORES", "MAX_PADDING"])
def test_replies_wait_rather_than_make_a_step_too_large(tiny, monkeypatch, limit):
    sampler, eager = both(policy_of(tiny(), token_budget=2))
    requests = [Request([3 + i] * 2, range(8 * i, 8 * i + 8)) for i in range(4)]
    expected = [turn for group in eager.sample(requests, ENDLESS) for turn in group]
    monkeypatch.setattr(static, limit, {"MAX_SCORES": 16 * 512, "MAX_PADDING": 0}[limit])
    assert_same([turn for group in sampler.sample(requests, ENDLESS) for turn in group], expected)
    assert {shape.rows for shape in sampler.static.steps} == {16}


def test_a_reset_frees_the_pool_and_what_was_not_finite_in_it(tiny):
    policy = policy_of(tiny())
    sampler, eager = both(policy)
    sampler.submit(SYSTEM, 0, ENDLESS)
    sampler.step()
    good = LocalLearner(policy).snapshot()
    sampler.load(Weights(1, {name: x * torch.nan for name, x in good.tensors.items()}))
    with pytest.raises(StemloopError, match="not finite"):
        sampler.step()
    pool = weakref.ref(sampler.static.pool.kv)
    gc.disable()
    try:
        sampler.reset()
        assert pool() is None
    finally:
        gc.enable()
    sampler.load(good)
    assert_same(converse(sampler), converse(eager))


def test_sampler_and_learner_stay_close_in_bfloat16(tiny):
    policy = replace(policy_of(tiny("gemma2"), dtype="bfloat16"), gpu_kernels=True)
    (turns,) = local_sampler(policy).sample([Request(SYSTEM, range(8))], ENDLESS)
    trained = LocalLearner(policy).logprobs([datum_of(turn) for turn in turns], 1.0).logprobs
    assert (torch.tensor([t.logprobs for t in turns]) - torch.tensor(trained)).abs().mean() < 0.05
