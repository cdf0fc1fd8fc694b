"""One GRPO run in Stemloop, through its public API."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import stemloop
from benchmarks.common.workloads import ALPHA, GROUP, LR, PROMPTS, RANK, Chat, noise
from stemloop.train.trainer import TaskOrder
from stemloop.utils.files import write_jsonl


def unshuffled(rows: list) -> list:
    """Such that a run takes them in the order given, as TRL does."""
    order = TaskOrder(range(len(rows)), seed=0).take(len(rows))
    return [rows[order.index(i)] for i in range(len(rows))]


def run(
    model: str,
    chats: list[Chat],
    new_tokens: int,
    device: str,
    pause: Callable | None = None,
    gpu_kernels: bool = False,
) -> list[dict]:
    """The metrics row of each step."""
    rows = [{"messages": chat} for chat in unshuffled(chats)]
    with tempfile.TemporaryDirectory() as scratch:
        write_jsonl(Path(scratch, "tasks.jsonl"), rows)
        return stemloop.grpo(
            model=model,
            env=lambda task, trace: noise(trace.reply),
            data=Path(scratch, "tasks.jsonl"),
            out=Path(scratch, "run"),
            steps=len(chats) // PROMPTS,
            prompts_per_step=PROMPTS,
            group_size=GROUP,
            max_new_tokens=new_tokens,
            lr=LR,
            lora={"rank": RANK, "alpha": ALPHA},
            backend={"device": device, "gpu_kernels": gpu_kernels},
            on_step=pause,
        ).metrics
