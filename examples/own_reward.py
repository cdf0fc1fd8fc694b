"""Teach a model to answer in one short sentence, with rewards of your own.

Run this file, or: stemloop grpo --env examples/own_reward.py:env --model M --data FILE --out DIR
"""

import json
import re
import sys
from pathlib import Path

import stemloop as sl


def correct(task: sl.Task, trace: sl.Trace) -> float:
    """Only the last number counts, so that listing many earns nothing."""
    return float(re.findall(r"\d+", trace.answer)[-1:] == [task.info["answer"]])


def brief(task: sl.Task, trace: sl.Trace) -> float:
    return max(1 - len(trace.reply) / 60, 0)


env = sl.Env(rewards=[correct, brief], weights={"correct": 0.8, "brief": 0.2}, threshold=0.8)

if __name__ == "__main__":
    sums = [(a, b) for a in range(2, 12) for b in range(2, 12)]
    rows = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in sums]
    Path("runs").mkdir(exist_ok=True)
    Path("runs/sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = sl.grpo(
        model=sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct",
        env=env,
        data="runs/sums.jsonl",
        holdout=0.2,
        out="runs/sums",
        steps=8,
        max_new_tokens=24,
        lr=2e-4,
    )
    print([round(row["reward"], 3) for row in run.metrics if row["phase"] == "eval"])
