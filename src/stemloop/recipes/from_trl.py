"""`convert`: a TRL GRPO config as one of ours."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stemloop.config_loader import TRL_NAMES, merge, nested, validate
from stemloop.envs.format_rewards import FORMAT_REWARDS
from stemloop.errors import InputError
from stemloop.formats.readers import TEXT_FORMATS
from stemloop.formats.yaml_config import read_yaml
from stemloop.recipes.trl_trainers import check_is_grpo
from stemloop.records import Json
from stemloop.train.config import GrpoConfig

# These need more than a new name.
RENAMED = {
    theirs: ours
    for theirs, ours in TRL_NAMES.items()
    if theirs not in ("max_steps", "num_generations", "num_iterations", "lora_r", "lora_alpha")
}
# Where TRL's default is not ours, a key that is left out still has to be carried over.
TRL_DEFAULTS = {"learning_rate": 1e-6, "max_completion_length": 512, "lr_scheduler_type": "linear"}
LOSSES = {
    "dapo": {},
    "bnpo": {},
    "grpo": {"average": "reply"},
    "dr_grpo": {"average": "constant"},
    "cispo": {"objective": "cispo"},
}
DATASETS = {"medmcqa": "mcq", "toucan": "toolcall", "gsm8k": "math", "math": "math"}
OWN_REWARDS = {
    "mcq": ("accuracy", "format"),
    "math": ("accuracy", "format"),
    "toolcall": ("name_match", "full_match"),
}
REASONS = {
    ("vllm", "use_vllm"): "Stemloop samples with its own engine",
    ("top_p", "top_k", "min_p", "repetition_penalty"): "it would bias the gradient",
    ("lora_dropout",): "dropout is off in RL",
    ("report_to", "log", "wandb", "run_name"): "every step is logged to the run folder",
    (
        "bf16",
        "fp16",
        "tf32",
        "dtype",
        "torch_dtype",
    ): "the type is chosen by hardware; see backend.dtype",
    ("generation_batch", "steps_per_generation"): "each batch is sampled for one optimizer step",
    ("importance_sampling_level",): "cispo's ratio is per token",
    ("num_train_epochs",): "the length of a run is given in steps",
}


@dataclass
class _Conversion:
    left: Json
    config: Json = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def put(self, key: str, value: Any) -> None:
        if value is not None:
            self.config = merge(self.config, nested(key, value))

    def number(self, key: str, default: float = 0) -> Any:
        value = self.left.pop(key, default)
        if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?", value):
            value = float(value) if "." in value else int(value)
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e12:
            raise InputError(f"{key} should be a number; got {value!r}")
        return value

    def schedule(self) -> None:
        # TRL counts optimizer updates; we count batches.
        updates = self.number("num_iterations", 1)
        self.put("algo.updates", updates if updates != 1 else None)
        total = self.number("max_steps", -1)
        if total <= 0:
            total = GrpoConfig.model_fields["steps"].default * updates
            self.notes.append("max_steps is not set, so steps has our default: set your own")

        def in_steps(value: float) -> int:
            return math.ceil(round((value * total if value < 1 else value) / max(updates, 1), 9))

        self.put("steps", in_steps(total))
        kind = str(self.left.pop("lr_scheduler_type"))
        ratio, count = self.number("warmup_ratio"), self.number("warmup_steps")
        warmup = in_steps(count) or in_steps(ratio if ratio < 1 else total)
        if kind == "constant" and warmup:
            self.notes.append("TRL's constant schedule ignores warm-up, so there is none here")
        self.put("optim.warmup_steps", 0 if kind == "constant" else warmup)
        nearest = next((k for k in ("constant", "cosine") if kind.startswith(k)), "linear")
        self.put("optim.schedule", nearest)
        if kind not in (nearest, "constant_with_warmup"):
            self.notes.append(f"the schedule {kind} became {nearest}")
        for name in ("eval", "save"):
            if self.left.get(f"{name}_strategy") in ("no", False):
                del self.left[f"{name}_strategy"]
                self.put(f"{name}_every", 0)
            elif f"{name}_steps" in self.left:
                self.left.pop(f"{name}_strategy", None)
                self.put(f"{name}_every", in_steps(self.number(f"{name}_steps")))

    def batch(self) -> None:
        each = self.number("per_device_train_batch_size", 8)
        replies = each * self.number("gradient_accumulation_steps", 1)
        group = self.number("num_generations", 8)
        self.put("group_size", group)
        self.put("prompts_per_step", max(replies // max(group, 1), 1))
        self.notes.append("prompts_per_step is for one device: multiply it by those TRL ran on")

    def algorithm(self) -> None:
        loss = str(self.left.pop("loss_type", "dapo"))
        if loss not in LOSSES:
            raise InputError(f"loss_type {loss} does not convert; choose from {', '.join(LOSSES)}")
        for key, value in LOSSES[loss].items():
            self.put(f"algo.{key}", value)
        if loss != "cispo" and self.left.pop("importance_sampling_level", "token") == "sequence":
            self.put("algo.objective", "gspo")
        if self.config.get("algo", {}).get("kl") and self.left.pop("use_bias_correction_kl", True):
            self.notes.append("the KL term is TRL's with use_bias_correction_kl=False")
        low = self.number("epsilon", 0.2)
        high = self.number("epsilon_high", low)
        if loss == "cispo":  # there TRL's epsilon_high is the cap itself
            high = high - 1 if high >= 1 else 4.0
        self.put("algo.clip_low", low)
        self.put("algo.clip_high", high)
        scale = self.left.pop("scale_rewards", "group")
        self.put("algo.scale", {"True": "group", "False": "none"}.get(str(scale), scale))

    def adapter(self) -> None:
        wanted = self.left.pop("use_peft", any(key.startswith("lora_") for key in self.left))
        if not wanted or str(wanted).lower() in ("false", "no", "0"):
            self.put("lora.rank", 0)
            return
        self.put("lora.rank", self.left.pop("lora_r", 16))
        self.put("lora.alpha", self.left.pop("lora_alpha", 32))
        targets = self.left.pop("lora_target_modules", None)
        if targets not in (None, "all-linear", ["all-linear"]):
            self.put("lora.targets", _listed(targets))

    def task(self) -> None:
        name = self.left.pop("dataset_name", self.left.pop("dataset_id_or_path", None))
        env = next((env for word, env in DATASETS.items() if word in str(name).lower()), None)
        if name and Path(str(name)).suffix in (*TEXT_FORMATS, ".parquet", ".gz"):
            self.put("data", name)
        elif name:
            subset = self.left.pop("dataset_config", self.left.pop("dataset_config_name", None))
            source = f"hf:{name},config={subset}" if subset else f"hf:{name}"
            self.put("data", f"{source},split={self.left.pop('dataset_train_split', 'train')}")
            if split := self.left.pop("dataset_test_split", None):
                self.put("eval_data", f"{source},split={split}")
        self.put("env", env)
        rewards = self.rewards(env)
        if env in ("mcq", "math"):
            self.put("env_args.system_prompt", self.left.pop("system_prompt", None))
        if env:
            self.notes.append(f"env {env} was chosen from the data set's name")
        elif not rewards or not all(":" in key for key in rewards):
            self.notes.append("set env: mcq, toolcall, math or file.py:name")

    def rewards(self, env: str | None) -> Json:
        """One that we don't have gets a name that `grpo` refuses, so none is lost in silence."""
        functions = [str(f) for f in _listed(self.left.pop("reward_funcs", []))]
        model = self.left.pop("reward_model_name_or_path", None)
        functions = [str(model), *functions] if model else functions
        weights = _listed(self.left.pop("reward_weights", [1.0] * len(functions)))
        if len(weights) != len(functions):
            raise InputError(
                f"reward_weights has {len(weights)} entries for {len(functions)} rewards"
            )
        rewards: Json = {}
        for function, weight in zip(functions, weights, strict=True):
            if (name := self.reward(function, env, function == model)) in rewards:
                raise InputError(f"reward_funcs has two rewards that both become {name}")
            rewards[name] = weight
        if rewards:
            given = {key.rpartition(":")[2] for key in rewards}
            unused = {name: 0.0 for name in OWN_REWARDS.get(env or "", ()) if name not in given}
            self.put("rewards", unused | rewards)
        return rewards

    def reward(self, function: str, env: str | None, is_model: bool) -> str:
        if is_model or "/" in function:
            self.notes.append(f"wrap the reward model {function} in a function: file.py:name")
            return function
        module, _, last = function.rpartition(".")
        if module and module.partition(".")[0] != "trl":
            return f"{module.replace('.', '/')}.py:{last}"
        short = last.removesuffix("_func").removesuffix("_reward")
        if short == "format":  # open-r1's. The math env's `format` is another thing: a box
            name = "format" if env == "mcq" else "think_answer_format"
            self.notes.append(
                f"the reward {last} became {name}: <think>...</think><answer>...</answer>, "
                "with any whitespace"
            )
            return name
        short = "accuracy" if short == "reasoning_accuracy" else short
        if short in FORMAT_REWARDS or short in OWN_REWARDS.get(env or "", ()):
            return short
        self.notes.append(f"write the reward {last} as file.py:{last}, unless the env has it")
        return last


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return value if isinstance(value, list) else [value]


def convert(path: str | Path) -> Json:
    """Return {"config": our options, "dropped": {key: why}, "notes": [what to check]}."""
    given, origins = read_yaml(path)
    given = {key: value for key, value in given.items() if value is not None}
    check_is_grpo(path, given, origins)
    job = _Conversion(TRL_DEFAULTS | given)
    for theirs, ours in RENAMED.items():
        job.put(ours, job.left.pop(theirs, None))
    try:
        for part in (job.task, job.schedule, job.batch, job.algorithm, job.adapter):
            part()
    except InputError as error:
        raise InputError(f"{origins.get(str(error).split()[0], path)}: {error}") from error
    places = {ours: origins[theirs] for theirs, ours in TRL_NAMES.items() if theirs in origins}
    validate(GrpoConfig, {"model": "-", "out": "-", **job.config}, places)
    job.notes += [f"set {key}" for key in ("model", "data", "out") if key not in job.config]
    if job.config.get("eval_every") and "eval_data" not in job.config:
        job.notes.append("set eval_data or holdout, or nothing is evaluated")
    for key in job.left:
        reasons = (why for prefixes, why in REASONS.items() if key.startswith(prefixes))
        job.dropped[key] = next(reasons, "Stemloop has no such option")
    order = list(GrpoConfig.model_fields)
    config = dict(
        sorted(job.config.items(), key=lambda kv: (isinstance(kv[1], dict), order.index(kv[0])))
    )
    return {"config": config, "dropped": job.dropped, "notes": job.notes}
