"""Train on BFCL's tool calls or MedMCQA's questions: SFT, then GRPO. See docs/benchmarks.md."""

import argparse
import json
import time
from pathlib import Path

import stemloop as sl
from stemloop.formats.traces import task_to_row
from stemloop.utils.files import write_jsonl

FILES = {
    "toolcall": ("toolcalls/bfcl_train.jsonl", "toolcalls/bfcl_val.jsonl"),
    "mcq": ("medmcqa/train.jsonl", "medmcqa/validation.jsonl"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", choices=FILES)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the public files")
    parser.add_argument("--out", type=Path, required=True, help="repeat the command to resume")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sft-steps", type=int, default=40)
    parser.add_argument("--grpo-steps", type=int, default=6)
    parser.add_argument("--limit", type=int, help="measure on only so many held-out rows")
    args, start = parser.parse_args(), time.monotonic()
    env, out = args.env, args.out
    train, held_out = (args.data / name for name in FILES[env])

    # These rows share almost nothing, so a minute of training holds more of the shorter ones.
    tasks = sorted(sl.tasks(env=env, data=train), key=lambda t: len(str([t.messages, t.tools])))
    write_jsonl(data := out / "tasks.jsonl", map(task_to_row, tasks[: len(tasks) // 2]))
    sl.tasks(env=env, data=data, traces=out / "answers.jsonl")
    sl.sft(
        model=args.model,
        data=out / "answers.jsonl",
        out=out / "sft",
        steps=args.sft_steps,
        batch_size=4,
        lr=5e-4,
        optim={"schedule": "linear", "warmup_steps": 2, "beta2": 0.95},
    )
    sl.grpo(
        model=out / "sft",
        env=env,
        data=data,
        out=out / "grpo",
        steps=args.grpo_steps,
        prompts_per_step=6,
        max_new_tokens=96,
        seed=1,
    )
    trained = time.monotonic()
    for name, model in {"before": args.model, "after": out / "grpo"}.items():
        summary = sl.evaluate(model=model, env=env, data=held_out, limit=args.limit, out=out / name)
        wanted = ("n", "pass_rate", "rewards", "best_constant")
        figures = {key: summary[key] for key in wanted}
        print(json.dumps({"model": name, **figures, "interval": summary["intervals"]["pass_rate"]}))
    minutes = [(end - start) / 60 for end in (trained, time.monotonic())]
    print("Training took {:.0f} minutes, and the whole call {:.0f}.".format(*minutes))


if __name__ == "__main__":
    main()
