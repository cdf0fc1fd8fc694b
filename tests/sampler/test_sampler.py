import json
import random
import shutil
from collections import Counter

import pytest
import torch
from support import PLAIN, SHARING, branching_data, datum_of, plain_logprobs, policy_of

from stemloop.errors import StemloopError
from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.records import AdamParams, Request, SamplingParams
from stemloop.sampler.sampler import PlainSampler, TreeSampler, local_sampler
from stemloop.sampler.sampling import Reply, draw

STEM = list(range(10, 22))
PROMPTS = [[*STEM, 3, 4], [*STEM, 3, 5, 6], STEM, [40], [*STEM, 3, 4]]
REQUESTS = [Request(prompt, range(9 * i, 9 * i + 6)) for i, prompt in enumerate(PROMPTS)]
PARAMS = SamplingParams(max_new_tokens=12, temperature=0.4, stop=frozenset(range(0, 264, 9)))


def turns_of(sampler, requests=REQUESTS, params=PARAMS):
    return [turn for group in sampler.sample(requests, params) for turn in group]


def assert_same(turns, expected):
    assert [(t.tokens, t.finish) for t in turns] == [(t.tokens, t.finish) for t in expected]
    for ours, theirs in zip(turns, expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("family", [*SHARING, *PLAIN])
def test_samples_and_logprobs_equal_plain_transformers(tiny, family, rank):
    plain = policy_of(tiny(family), rank, prefix_tree=False)
    expected = turns_of(PlainSampler(plain))
    with torch.no_grad():
        for turn in expected[::3]:
            truth = plain_logprobs(plain.model, datum_of(turn), PARAMS.temperature)
            assert turn.logprobs == pytest.approx(truth.tolist(), abs=1e-4)
    for backend in [{}, {"token_budget": 3, "cache_tokens": 130}, {"cache_tokens": 1}]:
        sampler = local_sampler(policy_of(tiny(family), rank, **backend))
        assert isinstance(sampler, TreeSampler) == (family in SHARING)
        assert_same(turns_of(sampler), expected)


def test_the_real_model_samples_as_plain_transformers_does(smol):
    policy = policy_of(smol)
    chats = [[{"role": "user", "content": text}] for text in ("Name a colour.", "Name a big city.")]
    prompts = policy.tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    requests, params = (
        [Request(p, [1, 2, 3]) for p in prompts],
        SamplingParams(10, 1.0, frozenset({2})),
    )
    expected = turns_of(PlainSampler(policy_of(smol, prefix_tree=False)), requests, params)
    assert_same(turns_of(TreeSampler(policy), requests, params), expected)


def test_each_distinct_prefix_is_computed_once(tiny):
    sampler = TreeSampler(policy_of(tiny()))
    rows = [[*turn.prompt, *turn.tokens[:-1]] for turn in turns_of(sampler)]
    distinct = {tuple(row[:n]) for row in rows for n in range(1, len(row) + 1)}
    assert sampler.computed_tokens == len(distinct) < sum(map(len, rows)) / 2


def test_waiting_replies_join_while_others_decode_within_the_cache_budget(tiny):
    seen = []

    class Watched(TreeSampler):
        def _decode(self, live):
            seen.append(([c.length for c in live], sum(c.size for c in live)))
            assert all("tail" not in vars(c) for c in live if not c.length)
            super()._decode(live)

    requests = [Request([i] * 4, [i]) for i in range(2, 40)]
    turns_of(Watched(policy_of(tiny(), token_budget=4, cache_tokens=64)), requests)
    assert any(len(set(lengths)) > 1 for lengths, _ in seen)
    assert max(size for _, size in seen) <= 64


def test_a_reply_depends_on_its_seed_and_not_on_the_batch(tiny):
    sampler, params = TreeSampler(policy_of(tiny())), SamplingParams(32, 1.0, frozenset())
    group = turns_of(sampler, [Request(STEM, range(8)), *REQUESTS], params)[:8]
    assert len({tuple(turn.tokens) for turn in group}) == 8
    assert_same(turns_of(sampler, [Request(STEM, [5])], params), group[5:6])


def replies(count, temperature=1.0):
    params = SamplingParams(2, temperature, frozenset({1, 106}))
    return [Reply([], random.Random(seed), params) for seed in range(count)]


def test_logprobs_are_those_after_temperature():
    (reply,) = replies(1, temperature=0.5)
    draw(torch.tensor([[2.0, 0.0]]), [[reply]], version=0)
    assert (reply.tokens, reply.logprobs) == ([0], [pytest.approx(-0.01815, abs=1e-5)])


def test_draws_follow_the_distribution():
    row = replies(5000)
    draw(torch.tensor([[0, 0.5, 0.3, 0, 0.2, 0]]).log(), [row], version=0)
    shares = {token: n / len(row) for token, n in Counter(r.tokens[0] for r in row).items()}
    assert shares == pytest.approx({1: 0.5, 2: 0.3, 4: 0.2}, abs=0.02)


def test_outputs_that_are_not_finite_stop_the_run():
    with pytest.raises(StemloopError, match="not finite"):
        draw(torch.tensor([[0.0, torch.nan]]), [replies(1)], version=0)


@pytest.mark.parametrize(("tokens", "finish"), [([7, 106], "stop"), ([7, 8], "length")])
def test_any_stop_id_finishes_a_reply(tokens, finish):
    (reply,) = replies(1)
    for token in tokens:
        reply.add(token, -1.0, 0)
    assert reply.outcome.result(0).finish == finish


def test_a_checkpoints_own_generation_settings_are_ignored(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    settings = {"do_sample": True, "top_k": 2, "repetition_penalty": 5.0, "eos_token_id": 1}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    plain = PlainSampler(policy_of(folder, prefix_tree=False))
    assert_same(turns_of(plain), turns_of(TreeSampler(policy_of(tiny()))))


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("prefix_tree", [True, False])
def test_new_weights_arrive_once_and_only_when_loaded(tiny, rank, prefix_tree):
    policy = policy_of(tiny("qwen3"), rank, prefix_tree=prefix_tree)
    sampler, learner = local_sampler(policy), LocalLearner(policy)
    before = turns_of(sampler)
    learner.forward_backward(branching_data(), PolicyLoss(AlgoConfig()), 1.0)
    learner.optim_step(AdamParams(0.05))
    assert_same(turns_of(sampler), before)
    for _ in range(2):
        sampler.load(learner.snapshot())
        after = turns_of(sampler)
        assert_same(after, turns_of(local_sampler(policy)))
    assert [t.tokens for t in after] != [t.tokens for t in before]
    assert {turn.version for turn in after} == {1}
    trained = learner.logprobs([datum_of(turn) for turn in after], PARAMS.temperature)
    for turn, logprobs in zip(after, trained.logprobs, strict=True):
        assert turn.logprobs == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_frozen_base_is_shared_and_never_altered(tiny, dtype):
    policy = policy_of(tiny(), dtype=dtype)
    frozen = [p for p in policy.model.parameters() if not p.requires_grad]
    copies = [p.clone() for p in frozen]
    sampler, learner = TreeSampler(policy), LocalLearner(policy)
    for _ in range(50):
        sampler.load(learner.snapshot())
        sampler.sample([Request([5], [0])], SamplingParams(1, 1.0, frozenset()))
    assert all(map(torch.equal, frozen, copies))
    assert set(map(id, frozen)) <= set(map(id, sampler.policy.model.parameters()))


def test_an_update_below_bfloat16_spacing_still_reaches_the_sampler(tiny):
    policy = policy_of(tiny(), trained=False, dtype="bfloat16")
    layer = policy.decoder.layers[0].mlp.up_proj
    with torch.no_grad():
        layer.weight.fill_(1.0)
        layer.lora_A.default.weight.zero_()[0, 0] = 1.0
        layer.lora_B.default.weight[:, 0] = 0.001 / layer.scaling["default"]
    x = torch.zeros(1, 32, dtype=torch.bfloat16)
    x[0, :2] = torch.tensor([1, -1])  # 1.001 - 1, where a merged weight would give 1 - 1
    out = TreeSampler(policy).policy.decoder.layers[0].mlp.up_proj(x)
    assert out[0, 0].item() == pytest.approx(0.001, rel=0.01)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3"])
def test_sampler_and_learner_stay_close_in_bfloat16(tiny, family, rank):
    policy = policy_of(tiny(family), rank, dtype="bfloat16", token_budget=8)
    turns = turns_of(TreeSampler(policy), params=SamplingParams(8, 1.0, frozenset()))
    trained = LocalLearner(policy).logprobs([datum_of(turn) for turn in turns], 1.0)
    gap = torch.tensor([turn.logprobs for turn in turns]) - torch.tensor(trained.logprobs)
    assert gap.abs().mean() < 0.05
