"""Is the demo's task learned sooner from tasks neither solved nor hopeless?"""

import argparse
import random
import tempfile
from collections import defaultdict
from statistics import fmean
from unittest.mock import patch

from race import FEW

import stemloop as sl
from stemloop.api.showcase import SETTINGS
from stemloop.train import reinforce

MEMORY = 0.8  # the share of the counts that outlasts a step, since the model changes


class ByPassRate(reinforce.Grpo):
    """Counts are kept by wording: the demo has far more tasks than it ever draws."""

    def resume(self, step: int, state: dict) -> None:
        super().resume(step, state)
        self.rng, self.tasks = random.Random(self.config.seed), defaultdict(list)
        for task in self.order.tasks:
            self.tasks[task.cluster].append(task)
        self.counts = {cluster: [0.0, 0.0] for cluster in self.tasks}  # failures and passes

    def _start(self, count: int, label: str) -> tuple:
        def key(cluster: str) -> float:
            a, b = (1 + n for n in self.counts[cluster])
            variance = a * b / ((a + b) * (a + b + 1))  # the expected p (1 - p)
            return self.rng.expovariate(variance)  # the least are a weighted draw

        self.drawn = sorted(self.tasks, key=key)[:count]
        tasks = [self.rng.choice(self.tasks[cluster]) for cluster in self.drawn]
        size, temperature = self.config.group_size, self.config.temperature
        return [], self.episodes.start(tasks, size, temperature, label)

    def train(self, step: int, batch, adam) -> tuple:
        self.counts = {cluster: [MEMORY * n for n in own] for cluster, own in self.counts.items()}
        for cluster, group in zip(self.drawn, batch.sampled, strict=True):
            for trace in group:
                self.counts[cluster][trace.passed] += 1
        return super().train(step, batch, adam)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SETTINGS["model"])
    parser.add_argument("--steps", type=int, default=SETTINGS["steps"])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    settings = SETTINGS | FEW | {"model": args.model, "steps": args.steps, "eval_every": 4}
    print("| draw | seed | right, every 4 steps | groups with both passes and failures |")
    print("|---|---|---|---|")
    for seed in range(args.seeds):
        for name, method in {"shuffled": reinforce.Grpo, "by pass rate": ByPassRate}.items():
            with tempfile.TemporaryDirectory() as at, patch.object(reinforce, "Grpo", method):
                sl.tasks(env="triage", split="dev", out=(dev := f"{at}/dev.jsonl"))
                rows = sl.grpo(**settings, seed=seed, eval_data=dev, out=f"{at}/run").metrics
            scores = ", ".join(f"{r['pass_rate']:.1%}" for r in rows if r["phase"] == "eval")
            mixed = fmean(row["mixed"] for row in rows if row["phase"] == "train")
            print(f"| {name} | {seed} | {scores} | {mixed:.0%} |", flush=True)


if __name__ == "__main__":
    main()
