"""Time a whole GRPO step in Stemloop and in TRL, in turn. The method is in docs/benchmarks.md."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from benchmarks.common import sides
from benchmarks.common.busy import busy_core
from benchmarks.common.turns import in_turns
from benchmarks.common.workloads import NEW_TOKENS, PROMPTS, Chat, prompts, unshuffled

# TRL's fastest (micro-batch size, continuous batching) among those tried on two cores.
TRL_ON_CPU = {"mcq": (2, False), "agent": (1, True), "long": (2, False)}
# For 80 GB at Qwen3-4B's shape, where `long` runs out of memory with 32 rows.
TRL_ON_CUDA = {"mcq": (16, False), "agent": (8, False), "long": (16, False)}
SIDES = ["trl", "stemloop", "stemloop-blas"]
BUSY = "+busy"


def in_trl(workload: str, chats: list[Chat], args: argparse.Namespace, pause: Callable) -> dict:
    from benchmarks.training import trl_side

    micro_batch, paged = (TRL_ON_CPU if args.device == "cpu" else TRL_ON_CUDA)[workload]
    options = {
        "micro_batch": args.trl_micro_batch or micro_batch,
        "paged": paged if args.trl_paged is None else args.trl_paged,
        "device": args.device,
        "dtype": args.trl_dtype,
    }
    seconds, tokens = trl_side.run(args.model, chats, NEW_TOKENS[workload], pause, **options)
    return {"seconds": seconds[1:], "sampled_tokens": tokens[1:]}


def measure(
    name: str, workload: str, chats: list[Chat], args: argparse.Namespace, pause: Callable
) -> dict:
    """Figures for each step but the first."""
    side = name.removesuffix(BUSY)
    load = nullcontext(pause) if side == name else busy_core(pause)
    with redirect_stdout(sys.stderr), load as pause:
        if side == "trl":
            return in_trl(workload, chats, args, pause)
        import torch

        from benchmarks.training import our_side

        torch.backends.mkldnn.enabled = side != "stemloop-blas"
        backend = sides.backend(side, args.dtype, args.device)
        rows = our_side.run(args.model, chats, NEW_TOKENS[workload], backend, pause)
    return sides.step_figures(rows[1:])


def compare(workload: str, args: argparse.Namespace) -> dict[str, dict]:
    from benchmarks.training import peak  # not in TRL's process, whose memory it would add to

    names = ["baseline"] * bool(args.baseline) + sorted(set(args.sides), key=SIDES.index)
    names += [name + BUSY for name in names if args.busy_core]
    chats, rates = prompts(workload, args.steps * PROMPTS, args.data), []
    outcomes = in_turns(
        [
            (measure, name, workload, chats if name.startswith("trl") else unshuffled(chats), args)
            for name in names
        ],
        lambda: rates.append(peak.gflops(args.device, args.dtype)),
        [args.baseline if name.startswith("baseline") else None for name in names],
    )
    results = {
        f"{workload}/{name}": figures | {"peak_gb": memory}
        for name, (figures, memory) in zip(names, outcomes, strict=True)
    }
    if ours := results.get(f"{workload}/stemloop"):
        tokens = (sum(ours[key]) for key in ("computed_tokens", "sampled_tokens"))
        rate = peak.needed_gflop(args.model, *tokens) / sum(ours["seconds"])
        ours |= {"gflops": max(rates), "share": rate / max(rates)}
    return results


def show(results: dict[str, dict]) -> None:
    sides.show(results)
    print()
    for name, own in results.items():
        if "share" in own:
            print(f"{name} reaches {own['share']:.0%} of {own['gflops']:.0f} GFLOP/s.")
        if busy := results.get(name + BUSY):
            slowdown = sides.ms_per_token(busy) / sides.ms_per_token(own)
            print(f"{name} takes {slowdown:.2f}x as long with a core busy.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sides.add_options(parser)
    parser.add_argument("--workloads", nargs="+", choices=NEW_TOKENS, default=list(NEW_TOKENS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES[:2])
    parser.add_argument("--steps", type=int, default=3, help="the first one is dropped")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--data", type=Path, help="public rows; without it, generated ones")
    parser.add_argument("--busy-core", action="store_true", help="also time each with a core busy")
    parser.add_argument("--trl-dtype", choices=sides.DTYPES, default="auto")
    parser.add_argument("--trl-micro-batch", type=int)
    parser.add_argument("--trl-paged", action=argparse.BooleanOptionalAction)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    results: dict[str, dict] = {}
    for workload in args.workloads:
        results |= compare(workload, args)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2) + "\n")
    show(results)


if __name__ == "__main__":
    main()
