"""`grpo`: check everything, then put the loop together."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stemloop.api.console import describe, reporting
from stemloop.api.failures import explained
from stemloop.api.setup import configure, described, tasks_from, text_side
from stemloop.config import GrpoConfig
from stemloop.envs.base import Env
from stemloop.envs.loading import split_off
from stemloop.envs.scorer import Scorer
from stemloop.model.sources import locate
from stemloop.records import Json, Task
from stemloop.store.runs import Run, RunWriter, locked

log = logging.getLogger("stemloop")


def grpo(
    *,
    config: str | Path | None = None,
    on_step: Callable[[Json], object] | None = None,
    **options: Any,
) -> Run:
    """Train a model with GRPO, or resume the run in `out`.

    Options are those of docs/options.md, with sections as dicts; they override the YAML file
    `config`. `env` may also be an `Env` or a function. `on_step` gets each step's metrics row.
    """
    with reporting() as progress, explained():
        settings, env = configure(GrpoConfig, config, options)
        train, held_out = _tasks(settings, env)
        out = Path(settings.out).expanduser()
        with locked(out):
            _train(settings, env, train, held_out, RunWriter(out), on_step, progress)
    return Run(out)


def _tasks(config: GrpoConfig, env: Env) -> tuple[list[Task], list[Task]]:
    train = tasks_from(env, config.data, "train", config.seed)
    if config.holdout:
        return split_off(train, config.holdout)
    if not config.eval_data and config.data:
        return train, []
    held_out = tasks_from(env, config.eval_data, "test", 0)
    seen = {ascii((task.messages, task.tools)) for task in train}
    if leaked := sum(ascii((task.messages, task.tools)) in seen for task in held_out):
        log.warning("%d of %d held-out prompts are also trained on", leaked, len(held_out))
    return train, held_out


def _train(
    config: GrpoConfig,
    env: Env,
    train: list[Task],
    held_out: list[Task],
    writer: RunWriter,
    on_step: Callable[[Json], object] | None,
    progress: Callable[[str], None],
) -> None:
    source = locate(config.model)
    data = {
        "data": described(config.data, train),
        "eval_data": described(config.eval_data, held_out),
    }

    def inputs() -> Json:
        # The fingerprint needs the weights, which a new run fetches only once all checks pass.
        return {"model": {"name": source.name, "sha256": source.fingerprint}, **data}

    if writer.has_trained():
        writer.check_same(config.model_dump(), inputs())
    if writer.step >= config.steps and writer.finished():
        log.info("%s has already done %d steps", writer.path, writer.step)
        return

    # torch takes seconds to import, so it waits until the quick checks have passed.
    progress(f"loading {config.model}")
    from stemloop.backends.learner import LocalLearner
    from stemloop.backends.sampler import local_sampler
    from stemloop.model.loading import load_policy
    from stemloop.rollout.episodes import Episodes, fitting
    from stemloop.train.batches import TaskOrder
    from stemloop.train.loop import Grpo

    side = text_side(source, config, env, train + held_out)
    held_out = held_out[: config.eval_limit]
    kept, kept_out = (
        fitting(tasks, side.chat, side.max_prompt_tokens, name or "generated tasks")
        for tasks, name in ((train, config.data), (held_out, config.eval_data or config.data))
    )
    policy = load_policy(source, side.chat.tokenizer, config.backend, config.lora, config.seed)
    counts = {
        "train": len(kept),
        "eval": len(kept_out),
        "train_too_long": len(train) - len(kept),
        "eval_too_long": len(held_out) - len(kept_out),
    }
    resolved = {"lr": config.peak_lr, "max_new_tokens": side.max_new_tokens}
    writer.begin(config.model_dump() | resolved, inputs(), counts, source.root.fingerprint)
    log.info(
        "training %s on %d tasks, %d held out (%s)", config.model, len(kept), len(kept_out), policy
    )
    if not kept_out:
        log.warning(
            "no held-out tasks: pass --eval-data, or --set holdout=0.1, to measure progress"
        )

    def report(row: Json) -> None:
        log.info("%-5s %2d/%d  %s", row["phase"], row["step"], config.steps, describe(row))
        if on_step and row["phase"] == "train":
            on_step(row)

    with Scorer(env, config, config.steps) as scorer:
        episodes = Episodes(
            local_sampler(policy), side.chat, scorer, side.max_new_tokens, config.seed
        )
        learner = LocalLearner(policy, keep_reference=config.algo.kl > 0)
        order = TaskOrder(kept, config.seed)
        Grpo(config, learner, episodes, order, kept_out, writer, report, progress).run()
    if not any(row.get("updates") for row in writer.run.metrics):
        log.warning(
            "the model is unchanged: no group had replies with different rewards to train on. "
            "Read rollouts/; try easier tasks, a larger --group-size or more --max-new-tokens"
        )
