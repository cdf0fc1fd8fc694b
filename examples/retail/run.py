"""Train a support agent: audit the reward, imitate a scripted expert, then run async GRPO.

python examples/retail/run.py [OUT]    # repeat it to resume
"""

import sys
from pathlib import Path

import stemloop as sl

HERE = Path(__file__).parent


def main(out: Path, lessons: int = 132, tests: int = 33, **overrides) -> sl.Run:
    files = {name: out / f"{name}.jsonl" for name in ("lessons", "dev", "train", "test")}
    sl.tasks(env="retail", count=lessons, seed=0, traces=files["lessons"])
    sl.tasks(env="retail", split="dev", count=6, traces=files["dev"])
    sl.tasks(env="retail", count=132, seed=1, out=files["train"])
    sl.tasks(env="retail", split="test", count=tests, out=files["test"])
    tasks = {"data": files["train"], "eval_data": files["test"]}

    if holes := sl.audit(env="retail", **tasks)["holes"]:
        sys.exit(f"the reward can be gamed: {holes}")

    examples = {"data": files["lessons"], "eval_data": files["dev"]}
    start = sl.sft(config=HERE / "sft.yaml", out=out / "sft", **examples | overrides)
    overrides["model"] = start.path
    return sl.grpo(config=HERE / "grpo.yaml", out=out / "grpo", **tasks | overrides)


if __name__ == "__main__":
    run = main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/retail"))
    before, *_, after = (row for row in run.metrics if row["phase"] == "eval")
    for name, row in {"SFT": before, "SFT + GRPO": after}.items():
        print(f"{name}: reward {row['reward']:.3f}, {row['pass_rate']:.0%} of {row['n']} pass")
    print(f"model: {run.model}")
