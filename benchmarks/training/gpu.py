"""Measure the targets for one GPU, with random weights of Qwen3-4B's shape. See docs/gpus.md."""

import argparse
import gc
import json
import multiprocessing
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.training.gpu_ours import long, sampling, step, training
from benchmarks.training.gpu_plain import plain
from benchmarks.training.gpu_workloads import Setup, save_model

PARTS = {part.__name__: part for part in (sampling, training, step, plain, long)}
# What is shown, its target on an H100, and the figure, given all results.
ROWS = [
    ("sampled tokens/s on 64 episodes", "6,000", "{sampling[tokens_per_second]:,.0f}"),
    ("their passes over the ideal", "at most 1.3", "{sampling[passes_over_ideal]:.2f}"),
    ("training pass on `agent`, share of peak", "35%", "{agent_pass[share]:.1%}"),
    ("training pass on 16 episodes, share of peak", "35%", "{episodes_pass[share]:.1%}"),
    ("a 32,000-token conversation", "trains", "{long[seconds]:.1f} s, {long[peak_gb]:.1f} GB"),
    ("activations, MB a token", "at most 2.5", "{activations[mb_per_token]:.2f}"),
    (
        "an `agent` step against transformers + peft",
        "5x",
        "{speed_up:.1f}x: {step[seconds]:.2f} s against {plain_step[seconds]:.2f}",
    ),
    ("mean log-prob gap, learner to sampler", "-", "{step[logprob_gap]:.4f}"),
    ("mean log-prob gap, learner to transformers", "-", "{plain_gap:.4f}"),
]


def serve(pipe: Connection, part: Callable, setup: Setup) -> None:
    pipe.recv()
    try:
        for figures in part(setup):
            pipe.send(figures)
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {error}"[:500])
    else:
        pipe.send(None)


@contextmanager
def started(parts: list[Callable], setup: Setup) -> Iterator[list]:
    """A process for each part, since a CUDA error spoils its process. They import meanwhile."""
    context, workers = multiprocessing.get_context("spawn"), []
    try:
        for part in parts:
            ours, theirs = context.Pipe()
            (process := context.Process(target=serve, args=(theirs, part, setup))).start()
            theirs.close()
            workers.append((process, ours))
        yield workers
    finally:
        for process, _ in workers:
            process.kill()


def collect(pipe: Connection, seconds: float, record: Callable[[str, dict], None]) -> str | None:
    """Start a part and record its figures. Returns why it failed, if it did."""
    deadline = time.monotonic() + seconds
    try:
        pipe.send("go")
        while pipe.poll(max(deadline - time.monotonic(), 0)):
            if not isinstance(message := pipe.recv(), tuple):
                return message
            record(*message)
    except (EOFError, OSError):
        return "its process died"
    return f"not done after {seconds:g} s; --part-seconds gives more"


def comparisons(results: dict) -> dict:
    found, theirs = {}, results.get("plain_step")
    if theirs and "step" in results:
        found["speed_up"] = theirs["seconds"] / results["step"]["seconds"]
    if theirs and "agent_pass" in results:
        pairs = zip(theirs["logprobs"], results["agent_pass"]["logprobs"], strict=True)
        found["plain_gap"] = fmean(abs(a - b) for a, b in pairs)
    return found


def show(results: dict) -> None:
    print("\n| figure | target | measured |\n|---|---|---|")
    for name, target, form in ROWS:
        try:
            figure = form.format_map(results)
        except KeyError:
            figure = "not measured"
        print(f"| {name} | {target} | {figure} |")
    for name, error in results["errors"].items():
        print(f"{name} failed: {error}")


def measure(args: argparse.Namespace, results: dict) -> None:
    def save() -> None:
        if args.json:
            args.json.write_text(json.dumps(results, indent=2) + "\n")

    def record(name: str, figures: dict) -> None:
        results[name] = figures
        results.update(comparisons(results))
        print(name, {k: round(v, 3) for k, v in figures.items() if isinstance(v, int | float)})
        save()

    save()
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(folder, args.tiny, args.repeats, args.peak_tflops * 1e12)
        with started([PARTS[name] for name in args.parts], setup) as workers:
            save_model(setup)
            gc.collect()
            torch.cuda.empty_cache()
            for name, (process, pipe) in zip(args.parts, workers, strict=True):
                start = time.monotonic()
                if error := collect(pipe, args.part_seconds, record):
                    results["errors"][name] = error
                process.kill()
                process.join()  # the next part sizes itself from the free memory
                results["part_seconds"][name] = round(time.monotonic() - start)
                save()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tiny", action="store_true", help="check this script on the CPU")
    parser.add_argument("--repeats", type=int, default=2, help="timed runs, after a first one")
    parser.add_argument("--part-seconds", type=float, default=150, help="each part's limit")
    parser.add_argument("--peak-tflops", type=float, default=989, help="dense bf16; an H100 SXM's")
    parser.add_argument("--json", type=Path, help="also write the figures here, as they come")
    args = parser.parse_args(argv)
    if not all(number > 0 for number in (args.repeats, args.part_seconds, args.peak_tflops)):
        parser.error("--repeats, --part-seconds and --peak-tflops must be above 0")
    if not args.tiny and not torch.cuda.is_available():
        parser.error("no CUDA device; --tiny checks the script on the CPU")
    machine = "CPU (these times mean nothing)" if args.tiny else torch.cuda.get_device_name()
    print(f"{machine}, torch {torch.__version__}, peak taken as {args.peak_tflops:g} TFLOP/s")
    results = {"machine": machine, "torch": torch.__version__, "errors": {}, "part_seconds": {}}
    try:
        measure(args, results)
    finally:
        show(results)
    if results["errors"]:
        sys.exit(1)


if __name__ == "__main__":
    main()
