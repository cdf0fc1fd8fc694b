"""Passes of fixed sizes. A tape of torch's operators stands in for the CUDA graph."""

import gc
import logging
import weakref

import pytest
import torch
from support import as_on_a_gpu, assert_same_turns, branching_data, policy_of
from tiny_models import KINDS
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stemloop.errors import StemloopError
from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.model.tiles import LayerSpec, Tiles, plain_attention
from stemloop.protocols import Weights
from stemloop.records import AdamParams, Request, SamplingParams
from stemloop.sampler import cuda_graphs, model_runner
from stemloop.sampler.sampler import TreeSampler, local_sampler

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


@torch.library.custom_op("tests::attention", mutates_args=())
def one_kernel(
    q: Tensor,
    kv: Tensor,
    tiles: list[Tensor],
    scale: float,
    window: int,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Like the Triton kernel, it is one operator, and reads its tiles when it runs."""
    table, *rest = tiles
    layer = LayerSpec(0, scale, window or None, cap or None, sinks)
    return plain_attention(layer, q, kv, Tiles(table[table[:, 1] > 0], *rest))


def attention(layer, q, kv, tiles):
    return one_kernel(
        q, kv, list(tiles), layer.scale, layer.window or 0, layer.softcap or 0, layer.sinks
    )


@pytest.fixture(autouse=True)
def tapes(monkeypatch, gpu_stand_ins):
    made, choose = [], model_runner._choose_kernel
    monkeypatch.setattr(
        cuda_graphs.Graphs, "_record", lambda _, work: made.append(Tape(work)) or made[-1]
    )
    monkeypatch.setattr(
        model_runner, "_choose_kernel", lambda own: attention if own.gpu_kernels else choose(own)
    )
    monkeypatch.setattr(TreeSampler, "_keeps_cache", lambda self: self.policy.gpu_kernels)
    return made


def both(policy):
    eager = TreeSampler(policy)
    return TreeSampler(as_on_a_gpu(policy)), eager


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
        if steps == 3 and weights:
            sampler.load(weights)
        for i, number in [key for key, future in running.items() if future.done()]:
            turn = turns[i, number] = running.pop((i, number)).result()
            if not number:
                running[i, 1] = submit(i, 1, [*turn.prompt, *turn.tokens, 8, 9])
    return [turns[key] for key in sorted(turns)]


@pytest.mark.parametrize("family", KINDS)
def test_a_recorded_step_samples_what_the_eager_one_does(tiny, tapes, family):
    ours, eager = both(policy_of(tiny(family), rank=0))
    assert_same_turns(converse(ours), converse(eager))
    assert ours.computed_tokens == eager.computed_tokens
    if family in ("qwen3_next", "gpt_oss", "lfm2", "nemotron_h"):  # with experts or states
        assert not tapes
    else:
        assert 1 <= len(tapes) == len(ours.runner.graphs.replays) <= 4


@pytest.mark.parametrize(
    "backend", [{"token_budget": 8}, {"cache_tokens": 120}, {"cache_tokens": 1}]
)
def test_slots_are_used_again_and_a_cache_that_grows_gets_new_graphs(tiny, backend):
    ours, eager = both(policy_of(tiny("gemma2"), **backend))
    assert_same_turns(converse(ours), converse(eager))


def test_a_pass_that_no_graph_fits_runs_eagerly(tiny, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "SIZES", (16,))
    ours, eager = both(policy_of(tiny()))
    assert_same_turns(converse(ours), converse(eager))
    assert list(ours.runner.graphs.replays) == [16]


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
def test_new_weights_reach_a_step_that_was_recorded_before_them(tiny, tapes, rank):
    policy = policy_of(tiny("qwen3"), rank)
    (ours, eager), learner = both(policy), LocalLearner(policy)
    before = converse(ours)
    converse(eager)
    recorded = dict(ours.runner.graphs.replays)
    learner.forward_backward(branching_data(), PolicyLoss(AlgoConfig()), 1.0)
    learner.optim_step(AdamParams(0.05))
    after = converse(ours, learner.snapshot())
    assert_same_turns(after, expected := converse(eager, learner.snapshot()))
    assert after[0].versions == expected[0].versions
    assert any(set(turn.versions) == {0, 1} for turn in after)
    assert [t.tokens for t in after] != [t.tokens for t in before]
    ours.load(learner.snapshot())
    assert all(ours.runner.graphs.replays[size] is own for size, own in recorded.items())


def test_a_cache_that_was_freed_for_an_update_grows_back_in_one_step(tiny, monkeypatch):
    monkeypatch.setattr(TreeSampler, "_keeps_cache", lambda _: False)
    sampler, moves = both(policy_of(tiny()))[0], []
    for _ in range(2):
        for first in range(12):
            sampler.submit([2 + first, *SYSTEM * 4], 0, ENDLESS)
        sampler.sample([], ENDLESS)
        moves.append(sampler.scheduler.cache.moves)
        sampler.forget(), sampler.forget()
    assert moves == [3, 1] and sampler.scheduler.cache.size == 0


def test_a_reset_frees_the_pool_and_what_was_not_finite_in_it(tiny):
    policy = policy_of(tiny())
    sampler, eager = both(policy)
    sampler.submit(SYSTEM, 0, ENDLESS)
    sampler.step()
    good = LocalLearner(policy).snapshot()
    sampler.load(Weights(1, {name: x * torch.nan for name, x in good.tensors.items()}))
    with pytest.raises(StemloopError, match="not finite"):
        sampler.step()
    pool = weakref.ref(sampler.scheduler.cache.kv[0])
    gc.disable()
    try:
        sampler.reset()
        assert pool() is None
    finally:
        gc.enable()
    sampler.load(good)
    assert_same_turns(converse(sampler), converse(eager))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gemma3"])
def test_kernels_that_are_right_pass_the_check_at_start(tiny, caplog, family, dtype):
    sampler = local_sampler(as_on_a_gpu(policy_of(tiny(family), dtype=dtype)))
    assert sampler.policy.gpu_kernels and not caplog.records


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda *_: 1 / 0, "division by zero"),
        (lambda layer, q, kv, tiles: attention(layer, q.flip(1), kv, tiles), "differ"),
    ],
)
def test_a_kernel_that_fails_the_check_is_left_out_with_one_note(
    tiny, monkeypatch, caplog, kernel, cause, dtype
):
    choose = model_runner._choose_kernel
    monkeypatch.setattr(
        model_runner, "_choose_kernel", lambda own: kernel if own.gpu_kernels else choose(own)
    )
    policy = as_on_a_gpu(policy_of(tiny(), dtype=dtype))
    with caplog.at_level(logging.WARNING):
        first, second = local_sampler(policy), local_sampler(policy)
    (note,) = caplog.messages
    assert "sampling runs without GPU kernels" in note and cause in note
    assert not (first.policy.gpu_kernels or second.policy.gpu_kernels) and converse(first)


def test_a_recorded_step_keeps_to_a_grammar(tiny, tapes):
    params = SamplingParams(30, 1.0, frozenset({1}), grammar='start: "<b>" /[a-z]{2,6}/ "</b>"')
    ours, eager = (
        each.sample([Request(SYSTEM, range(4))], params)[0] for each in both(policy_of(tiny(), 0))
    )
    assert_same_turns(ours, eager)
    assert tapes and all(turn.finish == "stop" for turn in ours)
