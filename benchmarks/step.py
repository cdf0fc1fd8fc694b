"""Time a whole GRPO step in Stemloop and in TRL, in turn. The method is in docs/benchmarks.md."""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from statistics import mean, median

from isolated import isolated
from workloads import NEW_TOKENS, PROMPTS, Timing, prompts

# TRL's fastest (micro-batch size, continuous batching) among those tried on two cores.
TRL_ON_CPU = {"mcq": (2, False), "agent": (1, True), "long": (2, False)}
TRL_ON_CUDA = (32, False)


def measure(side: str, workload: str, args: argparse.Namespace) -> tuple[list, list]:
    import torch

    chats = prompts(workload, args.steps * PROMPTS, args.data)
    job = (args.model, chats, NEW_TOKENS[workload], args.device)
    with redirect_stdout(sys.stderr):
        if side == "trl":
            import trl_side

            micro_batch, paged = TRL_ON_CPU[workload] if args.device == "cpu" else TRL_ON_CUDA
            paged = paged if args.trl_paged is None else args.trl_paged
            seconds, tokens = trl_side.run(*job, args.trl_micro_batch or micro_batch, paged)
        else:
            import our_side

            torch.backends.mkldnn.enabled = side != "stemloop-blas"
            rows = our_side.run(*job)
            seconds, tokens = ([r[key] for r in rows] for key in ("step_seconds", "sampled_tokens"))
    return seconds[1:], tokens[1:]


def main() -> None:
    sides = ["trl", "stemloop", "stemloop-blas"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=NEW_TOKENS, default=list(NEW_TOKENS))
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides[:2])
    parser.add_argument("--steps", type=int, default=3, help="the first one is dropped")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--data", type=Path, help="public rows; without it, generated ones")
    parser.add_argument("--trl-micro-batch", type=int)
    parser.add_argument("--trl-paged", action=argparse.BooleanOptionalAction)
    parser.add_argument("--json", type=Path, help="also write every step's figures here")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    results: dict[str, dict] = {}
    print("| workload | trainer | median s | range s | sampled tokens | peak GB | speed-up |")
    print("|---|---|---|---|---|---|---|")
    for workload in args.workloads:
        baseline = None
        for side in sorted(args.sides, key=sides.index):
            figures, peak = isolated(measure, side, workload, args)
            timing = Timing(*figures, peak)
            results[f"{workload}/{side}"] = asdict(timing)
            middle = median(timing.seconds)
            baseline = middle if side == "trl" else baseline
            print(
                f"| {workload} | {side} | {middle:.1f} "
                f"| {min(timing.seconds):.1f}-{max(timing.seconds):.1f} "
                f"| {mean(timing.sampled_tokens):.0f} | {timing.peak_gb:.1f} "
                f"| {f'{baseline / middle:.1f}x' if baseline else '-'} |",
                flush=True,
            )
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
