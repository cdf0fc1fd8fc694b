"""Train on the demo's task in Stemloop and in TRL, with the same loss, prompts and schedule.

The learning rate and TRL's batch shape were chosen on `dev`, with Stemloop standing in for TRL.
Scores vary widely between seeds, so compare the times.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import accumulate
from pathlib import Path

import stemloop as sl
from benchmarks.common.turns import in_turns
from benchmarks.common.workloads import unshuffled
from benchmarks.training.step import TRL_ON_CPU
from stemloop.env_options import load_config_and_env
from stemloop.formats.traces import task_to_row
from stemloop.model.chat_format import load_chat_format
from stemloop.model.resolve import resolve_model
from stemloop.recipes.demo import SETTINGS
from stemloop.rollout.scorer import Scorer
from stemloop.rollout.script_player import score_scripts
from stemloop.train.config import GrpoConfig
from stemloop.train.trainer import TaskOrder
from stemloop.utils.files import write_jsonl

# TRL pays for every sample in full, so it does best with few. Chosen on dev.
FEW = {"prompts_per_step": 4, "group_size": 9}
Curve = tuple[list[float], list[Path]]  # each step's seconds, and the model after it


def tasks(settings: dict) -> list[sl.Task]:
    """Those that the demo takes, in its order."""
    count = settings["steps"] * settings["prompts_per_step"]
    return TaskOrder(sl.tasks(env="triage"), seed=0).take(count)


def ours(settings: dict, out: Path, pause: Callable) -> Curve:
    write_jsonl(data := out / "tasks.jsonl", map(task_to_row, unshuffled(tasks(settings))))
    saving = {"save_every": 1, "keep_checkpoints": settings["steps"]}
    run = sl.grpo(**settings, **saving, data=data, out=out / "run", on_step=pause)
    return [row["step_seconds"] for row in run.metrics], sorted(run.path.glob("checkpoints/step-*"))


def theirs(settings: dict, out: Path, pause: Callable) -> Curve:
    from benchmarks.training import trl_side

    config, env = load_config_and_env(GrpoConfig, None, settings | {"out": out})
    chat, given = load_chat_format(resolve_model(config.model), config, True)[0], tasks(settings)

    class Saving(trl_side.Clock):
        def on_step_end(self, *args, model, **kwargs) -> None:
            super().on_step_end()
            model.save_pretrained(out / f"step-{len(self.seconds):06}")

    def reward(completions, place, **_) -> list[float]:
        pairs = zip(place, completions, strict=True)
        plays = [(given[i], lambda task, text=text: text) for i, text in pairs]
        return [trace.reward for trace in score_scripts(scorer, plays)]

    with Scorer(env, config) as scorer, redirect_stdout(sys.stderr):
        trl_side.train(
            config.model,
            [{"prompt": chat.text(t.messages, t.tools), "place": i} for i, t in enumerate(given)],
            reward,
            clock := Saving(pause),
            config.prompts_per_step,
            config.group_size,
            *TRL_ON_CPU["agent"],  # whose prompts are the most like these
            max_completion_length=env.default_max_new_tokens,
            learning_rate=config.lr,
            lr_scheduler_type=config.optim.schedule,
            adam_beta1=config.optim.beta1,
        )
    return clock.seconds, sorted(out.glob("step-*"))


def main() -> None:
    sides = {"trl": (theirs, FEW), "stemloop-few": (ours, FEW), "stemloop": (ours, {})}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=sides, default=list(sides))
    parser.add_argument("--split", choices=["dev", "test"], default="test", help="tune on dev")
    parser.add_argument("--every", type=int, default=2, help="steps between evaluations")
    for name in ("model", "steps", "prompts_per_step", "group_size", "lr"):
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=type(SETTINGS[name]), help="for every side")
    args = parser.parse_args()
    given = {name: value for name in SETTINGS if (value := vars(args).get(name))}
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        sl.tasks(env="triage", split=args.split, out=(held_out := f"{scratch}/held-out.jsonl"))
        jobs = [
            (sides[side][0], SETTINGS | sides[side][1] | given, Path(scratch, side))
            for side in args.sides
        ]
        results = in_turns(jobs, lambda: None)
        print("| trainer | step | seconds so far | held-out right |\n|---|---|---|---|")
        for side, ((seconds, models), _) in zip(args.sides, results, strict=True):
            steps = list(enumerate(zip(accumulate(seconds), models, strict=True), 1))
            for step, (spent, model) in steps[args.every - 1 :: args.every]:
                out = f"{scratch}/eval-{side}-{step}"
                score = sl.evaluate(model=model, env="triage", data=held_out, out=out)["pass_rate"]
                print(f"| {side} | {step} | {spent:.0f} | {score:.1%} |", flush=True)


if __name__ == "__main__":
    main()
