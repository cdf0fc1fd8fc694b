import json
import shutil

import pytest
import torch
from support import (
    assert_same_turns,
    branching_data,
    datum_of,
    operators,
    plain_logprobs,
    policy_of,
)
from tiny_models import PLAIN, SHARING, WIDE

from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.model.layers.longrope import longest_short
from stemloop.records import AdamParams, Request, SamplingParams
from stemloop.sampler.sampler import PlainSampler, TreeSampler, local_sampler

STEM = list(range(10, 22))
PROMPTS = [[*STEM, 3, 4], [*STEM, 3, 5, 6], STEM, [40], [*STEM, 3, 4]]
REQUESTS = [Request(prompt, range(9 * i, 9 * i + 6)) for i, prompt in enumerate(PROMPTS)]
PARAMS = SamplingParams(max_new_tokens=12, temperature=0.4, stop=frozenset(range(0, 264, 9)))


def turns_of(sampler, requests=REQUESTS, params=PARAMS):
    return [turn for group in sampler.sample(requests, params) for turn in group]


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("family", [*SHARING, *PLAIN])
def test_samples_and_logprobs_equal_plain_transformers(tiny, family, rank):
    plain = policy_of(tiny(family), rank, prefix_tree=False)
    expected = turns_of(PlainSampler(plain))
    with torch.no_grad():
        for turn in expected[::3]:
            if len(turn.prompt) <= longest_short(plain.config) < len(datum_of(turn).tokens) - 1:
                continue  # its first tokens were drawn under LongRoPE's other frequencies
            truth = plain_logprobs(plain.model, datum_of(turn), PARAMS.temperature)
            assert turn.logprobs == pytest.approx(truth.tolist(), abs=1e-4)
    for backend in [{}, {"token_budget": 3, "cache_tokens": 130}, {"cache_tokens": 1}]:
        sampler = local_sampler(policy_of(tiny(family), rank, **backend))
        assert isinstance(sampler, TreeSampler) == (family in SHARING)
        assert_same_turns(turns_of(sampler), expected)


def test_the_real_model_samples_as_plain_transformers_does(smol):
    policy = policy_of(smol, dtype="float32")
    chats = [[{"role": "user", "content": text}] for text in ("Name a colour.", "Name a big city.")]
    prompts = policy.tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    requests, params = (
        [Request(p, [1, 2, 3]) for p in prompts],
        SamplingParams(10, 1.0, frozenset({2})),
    )
    expected = turns_of(
        PlainSampler(policy_of(smol, prefix_tree=False, dtype="float32")), requests, params
    )
    assert_same_turns(turns_of(TreeSampler(policy), requests, params), expected)


def test_each_distinct_prefix_is_computed_once(tiny):
    sampler = TreeSampler(policy_of(tiny()))
    rows = [[*turn.prompt, *turn.tokens[:-1]] for turn in turns_of(sampler)]
    distinct = {tuple(row[:n]) for row in rows for n in range(1, len(row) + 1)}
    assert sampler.computed_tokens == len(distinct) < sum(map(len, rows)) / 2


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gemma3_text"])
def test_the_cpu_kernels_sample_as_plain_transformers_does(tiny, family):
    model = tiny(family, **WIDE)
    requests = [Request([*range(41, 90), *r.prompt], r.seeds) for r in REQUESTS]
    expected = turns_of(PlainSampler(policy_of(model, prefix_tree=False)), requests)
    sampler = TreeSampler(policy_of(model))
    assert_same_turns(turns_of(sampler, requests), expected)
    ran = operators(lambda: turns_of(sampler, requests[:1]))
    assert not {"aten::silu", "aten::gelu", "aten::einsum", "aten::linear"} & set(ran)


def test_a_reply_depends_on_its_seed_and_not_on_the_batch(tiny):
    sampler, params = TreeSampler(policy_of(tiny())), SamplingParams(32, 1.0, frozenset())
    group = turns_of(sampler, [Request(STEM, range(8)), *REQUESTS], params)[:8]
    assert len({tuple(turn.tokens) for turn in group}) == 8
    assert_same_turns(turns_of(sampler, [Request(STEM, [5])], params), group[5:6])


def test_a_checkpoints_own_generation_settings_are_ignored(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    settings = {"do_sample": True, "top_k": 2, "repetition_penalty": 5.0, "eos_token_id": 1}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    plain = PlainSampler(policy_of(folder, prefix_tree=False))
    assert_same_turns(turns_of(plain), turns_of(TreeSampler(policy_of(tiny()))))


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("prefix_tree", [True, False])
def test_new_weights_arrive_once_and_only_when_loaded(tiny, rank, prefix_tree):
    policy = policy_of(tiny("qwen3"), rank, prefix_tree=prefix_tree)
    sampler, learner = local_sampler(policy), LocalLearner(policy)
    before = turns_of(sampler)
    learner.forward_backward(branching_data(), PolicyLoss(AlgoConfig()), 1.0)
    learner.optim_step(AdamParams(0.05))
    assert_same_turns(turns_of(sampler), before)
    for _ in range(2):
        sampler.load(learner.snapshot())
        after = turns_of(sampler)
        assert_same_turns(after, turns_of(local_sampler(policy)))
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
    _, _, gate_up, _ = TreeSampler(policy).policy.decoder.layers[0].projections
    assert gate_up(lambda x, _: x, x)[0, 48].item() == pytest.approx(0.001, rel=0.01)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3"])
def test_sampler_and_learner_stay_close_in_bfloat16(tiny, family, rank):
    policy = policy_of(tiny(family), rank, dtype="bfloat16", token_budget=8)
    turns = turns_of(TreeSampler(policy), params=SamplingParams(8, 1.0, frozenset()))
    trained = LocalLearner(policy).logprobs([datum_of(turn) for turn in turns], 1.0)
    gap = torch.tensor([turn.logprobs for turn in turns]) - torch.tensor(trained.logprobs)
    assert gap.abs().mean() < 0.05


def test_bfloat16_attention_survives_keys_with_a_large_bias(tiny):
    """As in Qwen2.5. Scores in the hundreds would lose all detail if they were rounded to bf16."""

    def run(dtype):
        policy = policy_of(tiny("qwen2", **WIDE), dtype=dtype)
        for layer in policy.decoder.layers:
            layer.self_attn.k_proj.bias.data[15::16] = 64  # the pairs that RoPE turns least
        sampler, params = TreeSampler(policy), SamplingParams(8, 1.0, frozenset())
        return LocalLearner(policy), turns_of(sampler, params=params)

    (exact, _), (rounded, turns) = run("float32"), run("bfloat16")
    data = [datum_of(turn) for turn in turns]
    truth = torch.tensor(exact.logprobs(data, 1.0).logprobs)
    for found in ([turn.logprobs for turn in turns], rounded.logprobs(data, 1.0).logprobs):
        assert (torch.tensor(found) - truth).abs().mean() < 0.05
