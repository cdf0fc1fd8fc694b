"""How a GRPO step's time and memory grow with its size, and its memory over many steps."""

import argparse
import random
import tempfile
from pathlib import Path
from statistics import fmean

import psutil

import stemloop
from benchmarks.common.isolated import isolated
from benchmarks.common.workloads import filler, noise
from stemloop.utils.files import write_jsonl

BASE = {"words": 80, "prompts_per_step": 4, "group_size": 4, "max_new_tokens": 24}
CHANGES = {
    "base": {},
    "group x 10": {"group_size": 40},
    "prompt x 10": {"words": 800},
    "batch x 10": {"prompts_per_step": 40},
    "batch x 10, budget 256": {"prompts_per_step": 40, "backend": {"token_budget": 256}},
    "batch x 10, budget 2,048": {"prompts_per_step": 40, "backend": {"token_budget": 2048}},
}
SMALL = {"words": 24, "prompts_per_step": 1, "group_size": 4, "max_new_tokens": 6}


def train(model: str, steps: int, words: int, options: dict) -> list[dict]:
    """Each step's metrics and resident memory. Prompts differ in length, and share no opening."""
    rng, rows = random.Random(0), []
    count = steps * options["prompts_per_step"]
    lengths = [rng.randint(words * 3 // 4, words * 5 // 4) for _ in range(count)]

    def note(row: dict) -> None:
        rows.append(row | {"gb": psutil.Process().memory_info().rss / 1e9})

    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "tasks.jsonl")
        write_jsonl(data, ({"prompt": filler(rng, length)} for length in lengths))
        stemloop.grpo(
            model=model,
            env=lambda task, trace: noise(trace.reply),
            data=data,
            out=Path(scratch, "run"),
            steps=steps,
            lr=1e-6,
            on_step=note,
            **options,
        )
    return rows


def run(model: str, steps: int, settings: dict) -> tuple[list[dict], float]:
    options = dict(settings)
    return isolated(train, model, steps, options.pop("words"), options)


def sizes(args: argparse.Namespace) -> None:
    print("| run | flat tokens | computed tokens | seconds | ms a computed token | peak GB |")
    print("|---|---|---|---|---|---|")
    for name, change in CHANGES.items():
        (_, *rows), peak = run(args.model, max(args.steps or 0, 2), BASE | change)
        keys = ("flat_tokens", "computed_tokens", "step_seconds")
        flat, computed, seconds = (fmean(row[key] for row in rows) for key in keys)
        each = f"{seconds:.1f} | {1000 * seconds / computed:.1f} | {peak:.2f}"
        print(f"| {name} | {flat:,.0f} | {computed:,.0f} | {each} |", flush=True)


def steps(args: argparse.Namespace) -> None:
    rows, _ = run(args.model, args.steps or 500, SMALL)
    size = max(len(rows) // 10, 1)
    print("| steps | most resident GB |\n|---|---|")
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        print(f"| {part[0]['step']}-{part[-1]['step']} | {max(row['gb'] for row in part):.3f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["sizes", "steps"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, help="default: 2 for each size, else 500")
    given = parser.parse_args()
    {"sizes": sizes, "steps": steps}[given.what](given)
