"""Time a whole GRPO step in Stemloop and in TRL, in turn. The method is in docs/benchmarks.md."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean, median

from benchmarks.common.turns import in_turns
from benchmarks.common.workloads import NEW_TOKENS, PROMPTS, prompts

# TRL's fastest (micro-batch size, continuous batching) among those tried on two cores.
TRL_ON_CPU = {"mcq": (2, False), "agent": (1, True), "long": (2, False)}
# For 80 GB at Qwen3-4B's shape, where `long` runs out of memory with 32 rows.
TRL_ON_CUDA = {"mcq": (16, False), "agent": (8, False), "long": (16, False)}


def measure(side: str, workload: str, args: argparse.Namespace, pause: Callable) -> dict:
    """Figures for each step but the first."""
    chats = prompts(workload, args.steps * PROMPTS, args.data)
    job = (args.model, chats, NEW_TOKENS[workload], args.device, pause)
    with redirect_stdout(sys.stderr):
        if side == "trl":
            from benchmarks.training import trl_side

            micro_batch, paged = (TRL_ON_CPU if args.device == "cpu" else TRL_ON_CUDA)[workload]
            paged = paged if args.trl_paged is None else args.trl_paged
            seconds, tokens = trl_side.run(*job, args.trl_micro_batch or micro_batch, paged)
            return {"seconds": seconds[1:], "sampled_tokens": tokens[1:]}
        import torch

        from benchmarks.training import our_side
        from benchmarks.training.peak import needed_gflop

        torch.backends.mkldnn.enabled = side != "stemloop-blas"
        rows = our_side.run(*job, gpu_kernels=side == "stemloop-kernels")[1:]
    return {
        "seconds": [row["step_seconds"] for row in rows],
        "sampled_tokens": [row["sampled_tokens"] for row in rows],
        "needed_gflop": [needed_gflop(args.model, row) for row in rows],
    }


def show(results: dict[str, dict]) -> None:
    print("| run | median s | range s | sampled tokens | peak GB | speed-up | share of peak |")
    print("|---|---|---|---|---|---|---|")
    for name, own in results.items():
        seconds, trl = own["seconds"], results.get(f"{name.partition('/')[0]}/trl")
        gain = f"{median(trl['seconds']) / median(seconds):.1f}x" if trl else "-"
        rate = sum(own.get("needed_gflop", [])) / sum(seconds)
        share = f"{rate / own['gflops']:.0%} of {own['gflops']:.0f} GFLOP/s" if rate else "-"
        print(
            f"| {name} | {median(seconds):.1f} | {min(seconds):.1f}-{max(seconds):.1f} "
            f"| {mean(own['sampled_tokens']):.0f} | {own['peak_gb']:.2f} | {gain} | {share} |"
        )


def main() -> None:
    sides = ["trl", "stemloop", "stemloop-blas", "stemloop-kernels"]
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
    from benchmarks.training.peak import (
        gflops,  # not in TRL's process, whose memory it would add to
    )

    results: dict[str, dict] = {}
    for workload in args.workloads:
        chosen, peaks = sorted(args.sides, key=sides.index), []
        jobs = [(measure, side, workload, args) for side in chosen]
        outcomes = in_turns(jobs, lambda peaks=peaks: peaks.append(gflops(args.device)))
        for side, (figures, memory) in zip(chosen, outcomes, strict=True):
            results[f"{workload}/{side}"] = figures | {"peak_gb": memory, "gflops": max(peaks)}
    show(results)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
