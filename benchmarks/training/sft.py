"""Time an SFT step in Stemloop and in TRL, on the same token ids. See docs/benchmarks.md."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median

from benchmarks.common import sides
from benchmarks.common.turns import in_turns
from benchmarks.common.workloads import ALPHA, LR, RANK

FILES = {"whole": "teacher_traces.jsonl", "per-turn": "retail_val_sft.jsonl"}
SIDES = ["trl", "stemloop"]


def batches(model: str, file: str, steps: int, size: int, per_turn: bool) -> list[list[dict]]:
    """The rows of each of our steps, as `input_ids` and `labels`."""
    from dataclasses import replace

    from stemloop.formats.sft_data import read_sft_data
    from stemloop.model.chat_format import load_chat_format
    from stemloop.model.config import ModelConfig
    from stemloop.model.resolve import resolve_model
    from stemloop.train.sft import SftExample
    from stemloop.train.trainer import TaskOrder

    chat, _ = load_chat_format(resolve_model(model), ModelConfig(), uses_tools=True)
    order, found = TaskOrder(read_sft_data(file, False)[0], seed=0), []
    for _ in range(steps):
        tasks = order.take(size)
        if per_turn:  # back to the rows of the file, which is how TRL reads it
            tasks = [replace(t, info={"trained": [i]}) for t in tasks for i in t.info["trained"]]
        rows = [row for task in tasks for row in SftExample.of(task, chat).rows]
        found.append(
            [
                {
                    "input_ids": list(ids),
                    "labels": [t if bit else -100 for t, bit in zip(ids, mask, strict=True)],
                }
                for ids, mask in rows
            ]
        )
    return found


def in_trl(name: str, args: argparse.Namespace, pause: Callable) -> list[dict]:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    from benchmarks.training.trl_side import Clock, dtype_options

    def step(rows: list[dict]) -> dict:
        """A trainer of its own, since the number of rows differs between steps."""
        clock = Clock()
        with tempfile.TemporaryDirectory() as out, redirect_stdout(sys.stderr):
            config = SFTConfig(
                output_dir=out,
                **dtype_options(args.trl_dtype, "cpu"),
                gradient_checkpointing=False,
                per_device_train_batch_size=1,  # no padding
                gradient_accumulation_steps=len(rows),
                max_steps=1,
                max_length=None,
                learning_rate=LR,
                dataset_kwargs={"skip_prepare_dataset": True},
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            done = SFTTrainer(
                model=args.model,
                args=config,
                train_dataset=Dataset.from_list(rows),
                peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"),
                callbacks=[clock],
            ).train()
        tokens = sum(len(row["input_ids"]) for row in rows)
        return {"seconds": clock.seconds[0], "tokens": tokens, "loss": done.training_loss}

    file = str(args.public / FILES[name])
    first, *later = batches(args.model, file, args.steps, args.batch_size, name == "per-turn")
    step(first[:1])  # warms it up
    done = [step(first)]
    for rows in later:
        pause()
        done.append(step(rows))
    return done


def in_stemloop(side: str, name: str, args: argparse.Namespace, pause: Callable) -> list[dict]:
    import stemloop

    with tempfile.TemporaryDirectory() as out:
        run = stemloop.sft(
            model=args.model,
            data=args.public / FILES[name],
            out=out,
            steps=args.steps,
            batch_size=args.batch_size,
            lr=LR,
            lora={"rank": RANK, "alpha": ALPHA},
            backend=sides.backend(side, args.dtype),
            # A side that has finished leaves, and frees its gigabytes for the others.
            on_step=lambda row: row["step"] < args.steps and pause(),
        )
        return [
            {"seconds": row["step_seconds"], "tokens": row["computed_tokens"], "loss": row["loss"]}
            for row in run.metrics
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sides.add_options(parser)
    parser.add_argument("--public", type=Path, required=True, help="the public retail folder")
    parser.add_argument("--files", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=8, help="conversations in a step")
    parser.add_argument("--trl-dtype", choices=sides.DTYPES, default="auto")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    chosen, results = ["baseline"] * bool(args.baseline) + args.sides, {}
    print("| file | trainer | median s | tokens run | first loss | peak GB | over Stemloop's |")
    print("|---|---|---|---|---|---|---|")
    for name in args.files:
        jobs = [
            (in_trl, name, args) if s == "trl" else (in_stemloop, s, name, args) for s in chosen
        ]
        sources = [args.baseline if side == "baseline" else None for side in chosen]
        outcomes = dict(zip(chosen, in_turns(jobs, lambda: None, sources), strict=True))
        total = {side: sum(row["seconds"] for row in rows) for side, (rows, _) in outcomes.items()}
        for side, (rows, peak) in outcomes.items():
            results[f"{name}/{side}"] = {"steps": rows, "peak_gb": peak}
            middle, tokens = (median(row[key] for row in rows) for key in ("seconds", "tokens"))
            ratio = f"{total[side] / total['stemloop']:.2f}x" if "stemloop" in total else "-"
            print(
                f"| {name} | {side} | {middle:.1f} | {tokens:,.0f} | {rows[0]['loss']:.4f} "
                f"| {peak:.1f} | {ratio} |",
                flush=True,
            )
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
