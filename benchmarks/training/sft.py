"""Time an SFT step in Stemloop and in TRL, on the same token ids. See docs/benchmarks.md."""

import argparse
import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median

from benchmarks.common.isolated import isolated
from benchmarks.common.workloads import ALPHA, LR, RANK

FILES = {"whole": "teacher_traces.jsonl", "per-turn": "retail_val_sft.jsonl"}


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


def in_trl(model: str, file: str, steps: int, size: int, per_turn: bool) -> list[dict]:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    from benchmarks.training.trl_side import Clock

    def step(rows: list[dict]) -> dict:
        """A trainer of its own, since the number of rows differs between steps."""
        clock = Clock()
        with tempfile.TemporaryDirectory() as out, redirect_stdout(sys.stderr):
            config = SFTConfig(
                output_dir=out,
                use_cpu=True,
                bf16=False,
                model_init_kwargs={"dtype": "float32"},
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
                model=model,
                args=config,
                train_dataset=Dataset.from_list(rows),
                peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"),
                callbacks=[clock],
            ).train()
        tokens = sum(len(row["input_ids"]) for row in rows)
        return {"seconds": clock.seconds[0], "tokens": tokens, "loss": done.training_loss}

    found = batches(model, file, steps, size, per_turn)
    step(found[0][:1])  # warms it up
    return [step(rows) for rows in found]


def in_stemloop(model: str, file: str, steps: int, size: int, per_turn: bool) -> list[dict]:
    import stemloop

    with tempfile.TemporaryDirectory() as out:
        options = {"lora": {"rank": RANK, "alpha": ALPHA}, "backend": {"device": "cpu"}, "lr": LR}
        run = stemloop.sft(model=model, data=file, out=out, steps=steps, batch_size=size, **options)
        return [
            {"seconds": row["step_seconds"], "tokens": row["computed_tokens"], "loss": row["loss"]}
            for row in run.metrics
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--public", type=Path, required=True, help="the public retail folder")
    parser.add_argument("--files", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=8, help="conversations in a step")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--json", type=Path, help="also write every step's figures here")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    results = {}
    print("| file | trainer | median s | tokens run | first loss | peak GB | speed-up |")
    print("|---|---|---|---|---|---|---|")
    for name in args.files:
        file = str(args.public / FILES[name])
        job = (args.model, file, args.steps, args.batch_size, name == "per-turn")
        baseline = None
        for side, run in {"trl": in_trl, "stemloop": in_stemloop}.items():
            rows, peak = isolated(run, *job)
            results[f"{name}/{side}"] = rows
            middle, tokens = (median(row[key] for row in rows) for key in ("seconds", "tokens"))
            baseline = baseline or middle
            print(
                f"| {name} | {side} | {middle:.1f} | {tokens:,.0f} | {rows[0]['loss']:.4f} "
                f"| {peak:.1f} | {baseline / middle:.1f}x |",
                flush=True,
            )
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
