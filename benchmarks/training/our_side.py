"""One GRPO run in Stemloop, through its public API, so that any version of it can run this."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import stemloop
from benchmarks.common.workloads import ALPHA, GROUP, LR, PROMPTS, RANK, Chat, noise, write_rows


def run(
    model: str, chats: list[Chat], new_tokens: int, backend: dict, pause: Callable | None = None
) -> list[dict]:
    """The metrics row of each step."""
    with tempfile.TemporaryDirectory() as scratch:
        return stemloop.grpo(
            model=model,
            env=lambda task, trace: noise(trace.reply),
            data=write_rows(Path(scratch, "tasks.jsonl"), [{"messages": chat} for chat in chats]),
            out=Path(scratch, "run"),
            steps=len(chats) // PROMPTS,
            prompts_per_step=PROMPTS,
            group_size=GROUP,
            max_new_tokens=new_tokens,
            lr=LR,
            lora={"rank": RANK, "alpha": ALPHA},
            backend=backend,
            on_step=pause,
        ).metrics
