"""Refusing configs of TRL's other trainers. A config file does not say which trainer it is for."""

from collections.abc import Mapping
from pathlib import Path

from stemloop.errors import InputError
from stemloop.records import Json

# Prefixes of the keys that only other trainers have.
OTHER_KEYS = {
    "SFT": ("packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss"),
    "DPO": ("f_divergence", "ld_alpha", "rpo_alpha", "reference_free", "loss_weights"),
    "DPO or KTO": ("precompute_ref",),
    "KTO": ("desirable_weight", "undesirable_weight"),
    "CPO": ("cpo_alpha", "simpo_gamma"),
    "reward modelling": ("center_rewards_coefficient",),
    "PPO": ("num_ppo_epochs", "ppo_epochs", "vf_coef", "cliprange", "value_model", "whiten_"),
    "PPO or online DPO": ("reward_model_path", "missing_eos_penalty"),
    "RLOO": ("rloo_k", "normalize_advantages", "reward_clip_range"),
    "distillation": ("teacher_", "distillation_", "lmbda", "seq_kd"),
}
OTHER_LOSSES = {
    "DPO": "sigmoid sigmoid_norm hinge ipo exo_pair nca_pair robust bco_pair sppo_hard aot "
    "aot_pair aot_unpaired apo_zero apo_down discopop udpo",
    "KTO": "kto apo_zero_unpaired",
    "CPO": "simpo alphapo",
    "SFT": "sft nll dft",
}
# The offline trainers share `beta`, the learning rate and the lengths with GRPO, but none of these.
GRPO_KEYS = {
    *("reward_funcs", "reward_weights", "reward_model_name_or_path", "scale_rewards"),
    *("num_generations", "num_iterations", "generation_batch_size", "steps_per_generation"),
    *("epsilon", "epsilon_high", "importance_sampling_level", "mask_truncated_completions"),
}
GRPO_LOSSES = {"grpo", "dr_grpo", "dapo", "bnpo", "cispo", "sapo", "luspo", "vespo"}


def check_is_grpo(path: str | Path, given: Json, origins: Mapping[str, str]) -> None:
    only = "and only GRPO configs convert"
    for key in given:
        for method, starts in OTHER_KEYS.items():
            if key.startswith(starts):
                raise InputError(f"{origins[key]}: {key} belongs to {method}, {only}")
    loss = given.get("loss_type")
    loss = str(loss[0] if isinstance(loss, list) and loss else loss)
    for method, losses in OTHER_LOSSES.items():
        if loss in losses.split():
            raise InputError(f"{origins['loss_type']}: the loss {loss} belongs to {method}, {only}")
    if GRPO_KEYS.isdisjoint(given) and loss not in GRPO_LOSSES:
        raise InputError(
            f"{path} has none of the keys that mark a TRL GRPO config, so it may be for DPO, KTO, "
            f"ORPO, SFT or a reward model, {only}. If it is one, add num_generations "
            "(TRL's default is 8)"
        )
