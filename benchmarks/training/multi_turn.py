"""Time one cold GRPO step of a trained retail agent, here and in TRL's tool loop.

TRL has a micro-batch of 1 and no continuous batching, which was slower. It reads each conversation
again at every turn, while Stemloop keeps its KV cache.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

import stemloop as sl
from benchmarks.common.isolated import isolated
from benchmarks.common.turns import in_turns
from benchmarks.common.workloads import ALPHA, LR, RANK, unshuffled
from stemloop.envs.retail import Shop
from stemloop.envs.retail.env import Retail
from stemloop.envs.retail.prompt import TOOLS
from stemloop.formats.traces import task_to_row
from stemloop.utils.files import write_jsonl

NEW_TOKENS, EPISODE_TOKENS = 224, 3600


def tasks(args: argparse.Namespace) -> list[sl.Task]:
    return sl.tasks(env="retail", split="dev", count=args.steps * args.prompts)


def ours(model: str, args: argparse.Namespace, pause: Callable) -> list[dict]:
    rng = random.Random(0)
    env = Retail()
    env.rewards = {"resolution": lambda task, trace: rng.random()}  # so that no group is skipped
    with tempfile.TemporaryDirectory() as scratch:
        write_jsonl(data := Path(scratch, "tasks.jsonl"), map(task_to_row, unshuffled(tasks(args))))
        run = sl.grpo(
            model=model,
            env=env,
            data=data,
            out=Path(scratch, "run"),
            steps=args.steps,
            prompts_per_step=args.prompts,
            group_size=args.group,
            max_new_tokens=NEW_TOKENS,
            max_episode_tokens=EPISODE_TOKENS,
            lr=LR,
            lora={"rank": RANK, "alpha": ALPHA},
            on_step=pause,
        )
        return [
            {"seconds": row["step_seconds"], "turns": row["turns"], "tokens": row["flat_tokens"]}
            for row in run.metrics
        ]


class Counter:
    """The shop, as the object with a method for each tool that TRL asks for."""

    def reset(self, shop: str, **_) -> None:
        self._shop = Shop(json.loads(shop))


def _method(name: str) -> Callable:
    def tool(self: Counter, **arguments) -> str:
        return json.dumps(self._shop.call(name, arguments), separators=(",", ":"))

    def described(self) -> str:
        """A stand-in: the template has the real schemas."""

    tool.__name__, tool.__doc__, tool.__wrapped__ = name, described.__doc__, described
    return tool


def theirs(model: str, args: argparse.Namespace, pause: Callable) -> list[dict]:
    from transformers import AutoTokenizer
    from trl.chat_template_utils import qwen3_template

    from benchmarks.training import trl_side

    for name in TOOLS:
        setattr(Counter, name, _method(name))
    given, rng, steps, clock = tasks(args), random.Random(0), [], trl_side.Clock(pause)
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    # TRL would describe the tools in its own words, and then the prompts would differ.
    schemas = f"{{%- set tools = {json.dumps(given[0].tools)} if tools else none -%}}\n"
    tokenizer.chat_template = schemas + tokenizer.chat_template
    tokenizer.response_template = qwen3_template

    def reward(prompts, completions, completion_ids, **_) -> list[float]:
        asked = (tokenizer.apply_chat_template(p, tools=given[0].tools) for p in prompts)
        tokens = sum(len(ids["input_ids"]) for ids in asked) + sum(map(len, completion_ids))
        turns = fmean(sum(m["role"] == "assistant" for m in own) for own in completions)
        steps.append({"turns": turns, "tokens": tokens})
        return [rng.random() for _ in completions]

    with redirect_stdout(sys.stderr):
        trl_side.train(
            model,
            [{"prompt": task.messages, "shop": json.dumps(task.info["shop"])} for task in given],
            reward,
            clock,
            args.prompts,
            args.group,
            paged=args.trl_paged,
            parts={"processing_class": tokenizer, "environment_factory": Counter},
            max_completion_length=EPISODE_TOKENS - 600,
            max_tool_calling_iterations=9,
            generation_kwargs={"max_new_tokens": NEW_TOKENS},
        )
    return [own | {"seconds": seconds} for own, seconds in zip(steps, clock.seconds, strict=True)]


def merge(model: str, out: str) -> None:
    sl.export(model=model, out=out)


def main() -> None:
    sides = {"trl": theirs, "stemloop": ours}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="one that plays retail, as retail.py's")
    parser.add_argument("--sides", nargs="+", choices=sides, default=list(sides))
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--group", type=int, default=4)
    parser.add_argument("--trl-paged", action="store_true", help="continuous batching")
    args = parser.parse_args()
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        isolated(merge, args.model, merged := f"{scratch}/model")
        results = in_turns([(sides[side], merged, args) for side in args.sides], lambda: None)
    print("| trainer | step | seconds | turns an episode | tokens in all episodes | peak GB |")
    print("|---|---|---|---|---|---|")
    for side, (rows, peak) in zip(args.sides, results, strict=True):
        for step, row in enumerate(rows, 1):
            figures = f"{row['seconds']:.1f} | {row['turns']:.1f} | {row['tokens']:,}"
            print(f"| {side} | {step} | {figures} | {peak:.2f} |")


if __name__ == "__main__":
    main()
