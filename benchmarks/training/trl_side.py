"""A GRPO run in TRL, timed step by step."""

import tempfile
import time
from collections.abc import Callable

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.common import precision
from benchmarks.common.workloads import ALPHA, GROUP, LR, PROMPTS, RANK, Chat, noise


class Clock(TrainerCallback):
    def __init__(self, pause: Callable = lambda: None) -> None:
        self.pause = pause
        self.seconds: list[float] = []

    def on_step_begin(self, *args, **kwargs) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *args, **kwargs) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.start)
        self.pause()


def dtype_options(dtype: str, device: str) -> dict:
    dtype = precision.resolve(dtype, device)
    return {
        "use_cpu": device == "cpu",
        "bf16": dtype == "bfloat16",
        "model_init_kwargs": {"dtype": dtype},
    }


def train(
    model: str,
    rows: list[dict],
    reward: Callable,
    clock: Clock,
    prompts: int = PROMPTS,
    group: int = GROUP,
    micro_batch: int = 1,
    paged: bool = False,
    device: str = "cpu",
    dtype: str = "auto",
    parts: dict | None = None,
    **options,
) -> None:
    """One pass over the rows. `paged` turns on continuous batching; `parts` go to the trainer."""
    cache = {"page_size": 32, "max_memory_percent": 0.1, "max_batch_tokens": 256}
    if device == "cuda":
        cache = {"max_memory_percent": 0.2}
    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            output_dir=out,
            **dtype_options(dtype, device),
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=prompts * group // micro_batch,
            num_generations=group,
            max_steps=len(rows) // prompts,
            beta=0.0,
            temperature=1.0,
            shuffle_dataset=False,
            use_transformers_continuous_batching=paged,
            transformers_continuous_batching_config=cache if paged else None,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{"learning_rate": LR} | options,
        )
        GRPOTrainer(
            model=model,
            reward_funcs=reward,
            args=config,
            train_dataset=Dataset.from_list(rows),
            peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"),
            callbacks=[clock],
            **parts or {},
        ).train()


def run(
    model: str, chats: list[Chat], new_tokens: int, pause: Callable, **options
) -> tuple[list[float], list[int]]:
    """Seconds and sampled tokens of each step."""
    sampled: list[int] = []

    def reward(completions, completion_ids, **_) -> list[float]:
        sampled.append(sum(map(len, completion_ids)))
        return [noise(reply[0]["content"]) for reply in completions]

    clock, rows = Clock(pause), [{"prompt": chat} for chat in chats]
    train(model, rows, reward, clock, max_completion_length=new_tokens, **options)
    return clock.seconds, sampled
