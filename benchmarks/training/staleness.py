"""Async against sync GRPO, where tools take half of a synchronous step.

It trains on 4 prompts x 4 episodes of up to three turns.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import mean

import stemloop
from benchmarks.common.workloads import LR, PROMPTS, noise, prompts
from stemloop.utils.files import write_jsonl

TURNS, GROUP, NEW_TOKENS = 3, 4, 12


class Slow:
    """Answers each reply after a wait, as a remote tool would."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def step(self, trace: stemloop.Trace) -> str | None:
        if len(trace.turns) == TURNS:
            return None
        time.sleep(self.seconds)
        return "Is that right? Say yes or no."

    def score(self, trace: stemloop.Trace) -> float:
        return noise(str(trace.messages))


def run(model: str, wait: float, staleness: int, steps: int) -> list[dict]:
    shots = [("What is 2 + 2?", "It is 4."), ("Is that right? Say yes or no.", "Yes.")]
    stem = [{"role": "system", "content": "Answer in at most five words."}]
    for asked, said in shots:
        stem += [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]
    sums = [chat[0]["content"].partition("work out ")[2] for chat in prompts("long", 256, None)]
    rows = [{"messages": [*stem, {"role": "user", "content": f"What is {s[:-1]}?"}]} for s in sums]
    with tempfile.TemporaryDirectory() as scratch:
        write_jsonl(Path(scratch, "tasks.jsonl"), rows)
        return stemloop.grpo(
            model=model,
            env=stemloop.Env(episode=partial(Slow, wait)),
            data=Path(scratch, "tasks.jsonl"),
            out=Path(scratch, "run"),
            steps=steps,
            prompts_per_step=PROMPTS,
            group_size=GROUP,
            max_new_tokens=NEW_TOKENS,
            max_staleness=staleness,
            lr=LR,
            save_every=0,
        ).metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--staleness", type=int, nargs="+", default=[2])
    args = parser.parse_args()

    def show(label: str, rows: list[dict]) -> float:
        seconds, turns, tokens = (
            mean(row[key] for row in rows) for key in ("step_seconds", "turns", "sampled_tokens")
        )
        print(f"| {label} | {seconds:.2f} | {turns:.1f} | {tokens:.0f} |", flush=True)
        return seconds

    run(args.model, 0, 0, 1)  # warms it up
    print("| run | mean s a step | turns | sampled tokens |\n|---|---|---|---|")
    work = show("no wait, synchronous", run(args.model, 0, 0, args.steps))
    wait = work / (TURNS - 1)
    sync = show(f"{wait:.2f} s a wait, synchronous", run(args.model, wait, 0, args.steps))
    rates = {
        n: sync / show(f"the same, staleness {n}", run(args.model, wait, n, args.steps))
        for n in args.staleness
    }
    print(f"\nWaiting is {1 - work / sync:.0%} of a synchronous step.")
    print(*(f"Staleness {n} runs at {rate:.2f}x its rate." for n, rate in rates.items()))


if __name__ == "__main__":
    main()
