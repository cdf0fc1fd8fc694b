"""Our losses beside TRL's own code, on the same tensors."""

import math
from typing import get_args

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from stemloop.learner.config import AlgoConfig
from stemloop.learner.losses import OBJECTIVES, PolicyLoss
from stemloop.records import Datum
from stemloop.train.advantages import token_weights

LENGTHS, LIMIT = [3, 7, 1, 5], 8
MASK = torch.arange(7) < torch.tensor(LENGTHS)[:, None]
ADVANTAGES = torch.tensor([1.2, -0.7, 0.3, -1.5])


def tensors(drift):
    noise = torch.randn(5, 4, 7, generator=torch.Generator().manual_seed(0))
    now = -noise[0].abs() - 0.1
    old = now + drift * noise[1]
    others = (old, old + noise[2], now + 0.3 * noise[3])
    return now.requires_grad_(), noise[4].abs().requires_grad_(), *others


def our_loss(algo, now, entropy, old, sampler, reference):
    weights = token_weights(LENGTHS, algo.average, LIMIT)
    total = 0
    for i, n in enumerate(LENGTHS):
        past = [None if x is None else x[i, :n].tolist() for x in (sampler, old, reference)]
        datum = Datum([0] * (n + 1), [0] + [weights[i]] * n, ADVANTAGES[i].item(), *past)
        total = total + PolicyLoss(algo)(datum, now[i, :n], entropy[i, :n])
    return total


def trl_trainer(kind, settings, model, out, now, entropy, **options):
    args = settings(
        output_dir=out,
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=LIMIT,
        report_to="none",
        **options,
    )
    data = Dataset.from_list([{"prompt": "x"}])
    trainer = kind(model=model, reward_funcs=lambda **_: [], args=args, train_dataset=data)
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (now, entropy, None)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


INPUTS = {
    "prompt_ids": torch.ones(4, 1).long(),
    "prompt_mask": torch.ones(4, 1).long(),
    "completion_ids": torch.ones(4, 7).long(),
    "completion_mask": MASK.long(),
    "advantages": ADVANTAGES,
    "num_items_in_batch": MASK.sum(),
}
GSPO = {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}
TRUNCATE = {"vllm_importance_sampling_mode": "token_truncate"}
BAND = {"vllm_importance_sampling_mode": "token_mask", "vllm_importance_sampling_clip_min": 0.5}
NARROW = {**TRUNCATE, "epsilon_high": 0.28, "vllm_importance_sampling_clip_max": 1.1}
CASES = [
    ({"preset": "grpo"}, {"loss_type": "grpo"}),
    ({"preset": "grpo", "kl": 0.04}, {"loss_type": "grpo", "beta": 0.04}),
    ({"preset": "dr_grpo"}, {"loss_type": "dr_grpo"}),
    ({"preset": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    ({"preset": "gspo"}, {"loss_type": "grpo", **GSPO}),
    ({"preset": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
    ({"entropy": 0.1}, {"loss_type": "dapo", "epsilon_high": 0.28, "entropy_coef": 0.1}),
    ({"correction": "truncate"}, {"loss_type": "dapo", "epsilon_high": 0.28, **TRUNCATE}),
    ({"correction": "mask"}, {"loss_type": "dapo", "epsilon_high": 0.28, **BAND}),
    ({"correction": "truncate", "correction_cap": 1.1}, {"loss_type": "dapo", **NARROW}),
]


@pytest.mark.parametrize("drift", [0.0, 1.0], ids=["on-policy", "off-policy"])
@pytest.mark.parametrize(("ours", "theirs"), CASES, ids=[str(case[0]) for case in CASES])
def test_loss_and_gradient_equal_trls(tiny, tmp_path, ours, theirs, drift):
    now, entropy, old, sampler, reference = tensors(drift)
    fixed = {"use_bias_correction_kl": False, "vllm_importance_sampling_clip_max": 2.0}
    trainer = trl_trainer(GRPOTrainer, GRPOConfig, tiny(), tmp_path, now, entropy, **fixed | theirs)
    trainer.use_vllm = trainer.vllm_importance_sampling_correction = "correction" in ours
    past = {"old_per_token_logps": old, "sampling_per_token_logps": sampler}
    past["ref_per_token_logps"] = reference
    expected = trainer._compute_loss(trainer.model, INPUTS | past)
    algo = AlgoConfig(**{"correction": "none", **ours})
    found = our_loss(algo, now, entropy, old if drift else None, sampler, reference)
    torch.testing.assert_close(found, expected)
    grads = [
        torch.autograd.grad(x, [now, entropy], materialize_grads=True) for x in (found, expected)
    ]
    torch.testing.assert_close(*grads)


def test_the_rloo_gradient_equals_trls(tiny, tmp_path):
    now, entropy, *_ = tensors(0)
    trainer = trl_trainer(RLOOTrainer, RLOOConfig, tiny(), tmp_path, now, entropy)
    inputs = INPUTS | {"old_logps": (now.detach() * MASK).sum(1)}
    expected = trainer._compute_loss(trainer.model, inputs)
    found = our_loss(AlgoConfig(preset="rloo"), now, entropy, None, None, None)
    torch.testing.assert_close(torch.autograd.grad(found, now), torch.autograd.grad(expected, now))


def test_importance_weights_do_not_fade_with_length():
    logprobs = torch.full((2000,), -1.002, requires_grad=True)
    datum = Datum([0] * 2001, [0] + [1] * 2000, 1.0, sampler_logprobs=[-1.0] * 2000)
    PolicyLoss(AlgoConfig())(datum, logprobs, torch.zeros(2000)).backward()
    torch.testing.assert_close(-logprobs.grad, torch.full((2000,), math.exp(-0.002)))


def test_every_objective_can_be_chosen_and_every_choice_exists():
    assert set(get_args(AlgoConfig.model_fields["objective"].annotation)) == set(OBJECTIVES)
