"""Time retail-shaped episodes in a GRPO step and in `eval`, with any model, even an untrained one.

The prompts, tools and tool results are those of the retail environment's scripted expert. Whatever
the model says, it gets the expert's next tool result, so episodes have the real ragged lengths.

Replies end where the model ends them, under retail's own limit. An untrained model loops when it
is greedy, so `eval` samples too, and an episode that has spent its budget of tokens gets no more
turns. Sides in different precisions draw different replies, and one that runs to the limit then
delays only its own side: the output says when that happened, and another --seed avoids it.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import stemloop as sl
from benchmarks.common import sides
from benchmarks.common.turns import in_turns
from benchmarks.common.workloads import ALPHA, LR, RANK, noise, write_rows

NEW_TOKENS, EPISODE_TOKENS = 1536, 16384  # retail's defaults
BUDGET = 800  # sampled tokens, after which an episode gets no more turns


class Replay:
    def reset(self, task: sl.Task) -> None:
        self.results = iter(task.info["results"])

    def step(self, trace: sl.Trace) -> dict | None:
        result = next(self.results, None)
        if result is None or sum(len(turn.tokens) for turn in trace.turns) >= BUDGET:
            return None
        return {"role": "tool", "content": result}


def expert_rows(count: int) -> list[dict]:
    with tempfile.TemporaryDirectory() as scratch:
        sl.tasks(env="retail", count=count, traces=(path := Path(scratch, "traces.jsonl")))
        traces = map(json.loads, path.read_text("utf-8").splitlines())
    return [
        {
            "messages": trace["messages"][: trace["start"]],
            "tools": trace["tools"],
            "results": [m["content"] for m in trace["messages"] if m["role"] == "tool"],
        }
        for trace in traces
    ]


def grpo(options: dict, tasks: int, args: argparse.Namespace) -> dict:
    batch = {"steps": 1, "prompts_per_step": tasks, "group_size": args.group}
    run = sl.grpo(**options, **batch, lr=LR, lora={"rank": RANK, "alpha": ALPHA})
    return sides.step_figures(run.metrics)


def evaluate(options: dict, tasks: int, args: argparse.Namespace) -> dict:
    """The time includes loading the model."""
    start = time.perf_counter()
    summary = sl.evaluate(**options)
    return {"seconds": [time.perf_counter() - start], "sampled_tokens": [summary["sampled_tokens"]]}


PARTS = {"grpo": grpo, "eval": evaluate}


def measure(part: str, side: str, rows: list, args: argparse.Namespace, pause: Callable) -> dict:
    traces: list[sl.Trace] = []

    def reward(task: sl.Task, trace: sl.Trace) -> float:
        traces.append(trace)
        return noise(trace.reply)

    def play(rows: list[dict], new_tokens: int) -> dict:
        traces.clear()
        with tempfile.TemporaryDirectory() as scratch:
            options = {
                "model": args.model,
                "env": sl.Env(episode=Replay, rewards=[reward], max_turns=20),
                "data": write_rows(Path(scratch, "tasks.jsonl"), rows),
                "out": Path(scratch, "out"),
                "max_new_tokens": new_tokens,
                "max_episode_tokens": EPISODE_TOKENS,
                "temperature": args.temperature,
                "seed": args.seed,
                "backend": sides.backend(side, args.dtype),
            }
            return PARTS[part](options, len(rows), args)

    play(rows[:1], 8)  # warms it up
    pause()
    figures = play(rows, NEW_TOKENS)
    if len(traces) != len(rows) * (args.group if part == "grpo" else 1):
        raise RuntimeError(f"{part}/{side}: only {len(traces)} episodes reached their reward")
    return figures | {"replies": [[len(turn.tokens) for turn in t.turns] for t in traces]}


def show(results: dict[str, dict]) -> None:
    sides.show(results)
    print()
    for name, own in results.items():
        lengths = [length for episode in own["replies"] for length in episode]
        print(
            f"{name}: {len(own['replies'])} episodes, {len(lengths)} replies, the longest of "
            f"{max(lengths)} tokens, and {lengths.count(NEW_TOKENS)} that ran to the limit."
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    sides.add_options(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--prompts", type=int, default=3, help="tasks in the GRPO step")
    parser.add_argument("--group", type=int, default=4)
    parser.add_argument("--eval-tasks", type=int, default=20)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    sources = ({"baseline": args.baseline} if args.baseline else {}) | {"stemloop": None}
    results = {}
    for part in args.parts:
        rows = expert_rows(args.prompts if part == "grpo" else args.eval_tasks)
        jobs = [(measure, part, side, rows, args) for side in sources]
        outcomes = in_turns(jobs, lambda: None, list(sources.values()))
        for side, (figures, memory) in zip(sources, outcomes, strict=True):
            results[f"{part}/{side}"] = figures | {"peak_gb": memory}
        if args.json:
            args.json.write_text(json.dumps(results) + "\n")
    show(results)


if __name__ == "__main__":
    main()
