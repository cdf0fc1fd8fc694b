"""Play retail episodes with drafts and without.

A trained retail agent plays its tasks greedily, six at a time.
"""

import argparse
import tempfile
import time
from pathlib import Path

import stemloop as sl
from benchmarks.common.isolated import isolated
from stemloop.formats.readers import read_rows
from stemloop.formats.yaml_config import read_yaml
from stemloop.sampler.sampler import TreeSampler
from stemloop.sampler.speculative import NgramDrafter


def play(args: argparse.Namespace, drafts: bool) -> tuple[list[float], dict]:
    """The seconds of each pass, and each task's sampled tokens."""
    passes, decode = [], TreeSampler._run_pass

    def timed(sampler: TreeSampler, live: list) -> None:
        start = time.perf_counter()
        decode(sampler, live)
        passes.append(time.perf_counter() - start)

    TreeSampler._run_pass = timed
    if not drafts:
        NgramDrafter.draft = lambda *_: []
    config = read_yaml(Path(__file__).parents[1] / "learning/retail.yaml")[0]
    limits = {key: config[key] for key in ("env", "max_new_tokens", "max_episode_tokens")}
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "tasks.jsonl"), Path(scratch, "eval")
        sl.tasks(env="retail", split="dev", count=args.tasks, out=data)
        sl.evaluate(model=args.model, data=data, out=out, max_episodes=6, **limits)
        traces = read_rows(str(out / "traces.jsonl"))
    return passes, {row.get("task_id"): [t["tokens"] for t in row.get("turns")] for row in traces}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a run of retail.py")
    parser.add_argument("--tasks", type=int, default=12)
    args = parser.parse_args()
    sides = {name: isolated(play, args, name == "on")[0] for name in ("on", "off")}
    print("| drafts | tokens | passes | seconds |\n|---|---|---|---|")
    for name, (passes, said) in sides.items():
        tokens = sum(len(turn) for turns in said.values() for turn in turns)
        print(f"| {name} | {tokens} | {len(passes)} | {sum(passes):.0f} |")
    print(f"\nThe same tokens: {sides['on'][1] == sides['off'][1]}")


if __name__ == "__main__":
    main()
