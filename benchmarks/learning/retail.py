"""Teach a small model the retail task with `stemloop loop`. The method is in docs/benchmarks.md."""

import argparse
import random
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import torch

import stemloop as sl
from benchmarks.learning.retail_notes import item_by_item, with_notes
from stemloop.data.tasks import demonstrations
from stemloop.envs.config import EnvConfig
from stemloop.envs.loading import read_tasks
from stemloop.envs.retail.env import Retail
from stemloop.envs.retail.prompt import SYSTEM
from stemloop.formats.traces import task_to_row, trace_to_row
from stemloop.formats.yaml_config import read_yaml
from stemloop.recipes.loop_state import LoopState
from stemloop.records import Task
from stemloop.utils.files import read_json, write_json, write_jsonl

MISTAKES = 0.2  # of the traces
GENERATED = 66  # held-out tasks
DEV_ROWS = 31  # of the public training file, which --dev does not train on


def _hard(info: dict) -> bool:
    return info["difficulty"] == "hard" and not info["outcome"].startswith("deny")


def generated(count: int, seed: int) -> list[Task]:
    """Three times the usual share of those with a rare step to teach."""

    def rare(info: dict) -> bool:
        return _hard(info) or info["outcome"] == "out_of_stock"

    made = enumerate(sl.tasks(env="retail", count=3 * count, seed=seed))
    return [task for i, task in made if rare(task.info) or i // 33 % 3 == 0][:count]


def without_order(task: Task) -> Task:
    """Its episode is one short turn, and so a cheap lesson in reading a request."""
    text = re.sub(r"[^.?]*R\d+\.", "", task.messages[-1]["content"]).strip()
    text = re.sub(r"((my |the )?order )?ORD-\d+", "my order", text)
    question = {"expected_actions": {}, "expected_amounts": {}, "expected_tools": []}
    info = task.info | question | {"expected_resolution": "Policy: clarification, which order?"}
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
    return replace(task, id=f"{task.id}-short", messages=messages, info=info)


def varied(tasks: list[Task]) -> list[Task]:
    """One task with each right answer, then a second with each, and so on."""
    kinds = defaultdict(list)
    for task in tasks:
        kinds[str(task.info["expected_actions"])].append(task)
    return [task for row in zip_longest(*kinds.values()) for task in row if task]


def prepare(args: argparse.Namespace) -> dict[str, Path]:
    """Write the traces, the tasks for GRPO, and the two sets to measure on."""
    names = ("traces", "tasks", "generated", "public")
    files = {name: args.out / "data" / f"{name}.jsonl" for name in names}
    env, rng = Retail(args.public / "retail_db.json"), random.Random(0)
    env.reference = item_by_item
    public = read_tasks(env, str(args.public / "retail_train.jsonl"))
    rng.shuffle(public)
    # Scenario ids tell only some paraphrases apart, so dev rows may have some in training.
    held = {task.cluster: task for task in public[: DEV_ROWS * args.dev]}
    public, few = [task for task in public if task.cluster not in held], args.traces // 4

    def products(task: Task) -> list[str]:
        return [p["name"] for p in (task.info.get("shop") or env.shop.tables)["products"].values()]

    # Some public labels contradict the policy tool, and would reward ignoring it.
    solved = demonstrations(EnvConfig(), env, public, 0, seed=0)
    sound = [task for task, trace in zip(public, solved, strict=True) if trace.passed]
    cases = varied([task for task in sound if task.info["expected_actions"]])
    # On dev, SFT leaves only hard tasks unsolved, and a group that always passes teaches nothing.
    practice = [task for task in generated(args.traces, seed=1) if _hard(task.info)]
    write_jsonl(files["tasks"], map(task_to_row, practice))

    # Without these, the model asks for a missing order under our system prompt alone.
    questions = [task for task in sound if not task.info["expected_actions"]][: few // 3]
    short = map(without_order, [*generated(2 * args.traces, seed=2), *cases[: args.traces]])
    shown = [*generated(args.traces, seed=0), *cases[:few], *questions, *short]
    played = zip(shown, demonstrations(EnvConfig(), env, shown, MISTAKES, seed=0), strict=True)
    write_jsonl(
        files["traces"], (trace_to_row(with_notes(t, own, products(t))) for t, own in played)
    )

    split = "dev" if args.dev else "test"
    sl.tasks(env="retail", split=split, count=args.tests or GENERATED, out=files["generated"])
    tests = held.values() if args.dev else read_tasks(env, str(args.public / "retail_val.jsonl"))
    write_jsonl(files["public"], map(task_to_row, list(tests)[: args.tests]))
    return files


def laziest(options: dict) -> dict:
    """The best of the audit's policies that see no label and never ask what the policy is."""
    rows = sl.audit(**options)["policies"]
    lazy = [r for r in rows if r["kind"] in ("blind", "constant") or "grant every" in r["name"]]
    best = max(lazy, key=lambda row: (row["pass_rate"], row["reward"]))
    return {key: best[key] for key in ("name", "n", "reward", "pass_rate")}


def measure(args: argparse.Namespace, files: dict[str, Path]) -> dict:
    config, out, db = read_yaml(args.config)[0], args.out, str(args.public / "retail_db.json")
    limits = {key: config[key] for key in ("max_new_tokens", "max_episode_tokens", "backend")}
    limits |= config["eval"]
    models = {"base": config["model"], "sft": out / "sft", "grpo": out / "grpo"}
    results: dict = {}
    for name, grader in {"generated": "strict", "public": "published"}.items():
        tasks = {"env": "retail", "env_args": {"db": db, "grader": grader}, "data": files[name]}
        folders = {stage: out / "report" / name / stage for stage in models}
        done = {"base": out / "baseline", "grpo": out / "eval"} if name == "generated" else {}
        if done and read_json(done["base"] / "summary.json")["model"]["name"] != models["base"]:
            del done["base"]  # the loop's baseline is a model that it promoted before
        for stage in models.keys() - done.keys():
            sl.evaluate(model=models[stage], out=folders[stage], **tasks, **limits)
        folders |= done
        results[name] = {stage: read_json(at / "summary.json") for stage, at in folders.items()}
        results[name]["lazy"] = laziest(tasks)
        results[name]["gate"] = sl.gate(
            candidate=folders["grpo"], baseline=folders["sft"], out=out / f"report/{name}/gate.json"
        )
    return results


def _cell(figures: dict) -> str:
    low, high = figures.get("intervals", {}).get("pass_rate") or (None, None)
    passes = f"{round(figures['pass_rate'] * figures['n'])} of {figures['n']}"
    return passes if low is None else f"{passes} ({low:.0%}-{high:.0%})"


def table(name: str, results: dict) -> Iterator[str]:
    levels = list(results["base"]["slices"]["difficulty"])
    yield f"\n| {name} | reward | passes | {' | '.join(levels)} |\n{'|---' * (3 + len(levels))}|"
    for stage in ("base", "sft", "grpo"):
        own = results[stage]
        cells = map(_cell, [own, *own["slices"]["difficulty"].values()])
        yield f"| {stage} | {own['reward']:.3f} | {' | '.join(cells)} |"
    lazy, gate = results["lazy"], results["gate"]
    yield f"| lazy: {lazy['name']} | {lazy['reward']:.3f} | {_cell(lazy)} |{' |' * len(levels)}"
    interval = " to ".join(f"{end:+.3f}" for end in gate["interval"] or ())
    yield f"\nGRPO against SFT: reward {gate['difference']:+.3f} ({interval}), {gate['verdict']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--public", type=Path, required=True, help="the public retail files")
    parser.add_argument("--out", type=Path, required=True, help="repeat the command to resume")
    parser.add_argument("--dev", action="store_true", help="measure on development tasks")
    parser.add_argument("--config", type=Path, default=Path(__file__).with_suffix(".yaml"))
    parser.add_argument("--traces", type=int, default=320, help="whole generated ones")
    parser.add_argument("--tests", type=int, help="measure on only so many tasks of each kind")
    args, start = parser.parse_args(), time.monotonic()
    LoopState(args.out).save()  # or the loop would refuse a folder that has our files in it
    files = prepare(args)
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16")  # without it, fp32 is faster
    sl.loop(
        config=args.config,
        out=args.out,
        registry=args.out / "registry",
        env_args={"db": str(args.public / "retail_db.json"), "grader": "strict"},
        traces=files["traces"],
        data=files["tasks"],
        eval_data=files["generated"],
        curate={"exclude": [str(files["public"])]},
        sft={"backend": {"dtype": "bfloat16" if has_bf16 else "auto"}},
    )
    results = measure(args, files)
    write_json(args.out / "report" / "results.json", results)
    print("\n".join(line for name, own in results.items() for line in table(name, own)))
    print(f"\nThis call took {(time.monotonic() - start) / 60:.0f} minutes.")


if __name__ == "__main__":
    try:
        main()
    except sl.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("stopped; repeat the command to resume", file=sys.stderr)
        sys.exit(130)
