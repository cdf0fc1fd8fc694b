"""`grpo`: check everything, then put the loop together."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from stemloop.backends.fsdp.backend import join_torchrun, run_with_restarts
from stemloop.backends.rollouts import open_rollouts
from stemloop.env_options import load_config_and_env
from stemloop.envs.env import Env
from stemloop.envs.loading import load_tasks
from stemloop.envs.source_hash import hash_sources
from stemloop.options import GrpoOptions
from stemloop.recipes.distill import check_teacher, load_teacher
from stemloop.recipes.holdout import separate
from stemloop.recipes.training_run import TrainingRun
from stemloop.records import Json, Task
from stemloop.rollout.model_player import load_chat_and_limits
from stemloop.runs.outputs import locked
from stemloop.runs.run_dir import Run
from stemloop.train.config import GrpoConfig
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors

log = logging.getLogger("stemloop")


def grpo(
    *,
    config: str | Path | None = None,
    on_step: Callable[[Json], object] | None = None,
    **options: Unpack[GrpoOptions],
) -> Run:
    """Train a model with GRPO, or resume the run in `out`.

    Options are in docs/reference/options.md, with sections as dicts. They override the YAML file
    `config`. `env` may also be an `Env` or a function, and `agent` a function. `on_step` gets each
    step's metrics row.
    """
    with show_progress() as progress, translate_errors():
        settings, env = load_config_and_env(GrpoConfig, config, options)
        join_torchrun(settings.backend)
        train, held_out = load_training_tasks(settings, env)
        out = Path(settings.out).expanduser()

        def attempt() -> None:
            with ExitStack() as stack:
                data = settings.data, train, held_out
                job = TrainingRun(
                    stack, settings, out, "grpo", *data, progress, on_step, settings.teacher
                )
                if not job.done(settings.steps):
                    _train(job, settings, env, train, held_out)

        with locked(out):
            run_with_restarts(settings.backend, attempt)
    return Run(out)


def load_training_tasks(config: GrpoConfig, env: Env) -> tuple[list[Task], list[Task]]:
    train = load_tasks(env, config.data, "train", config.seed)
    no_test_set = config.holdout or (config.data and not config.eval_data)
    held_out = [] if no_test_set else load_tasks(env, config.eval_data, "test", 0)
    return separate(config, train, held_out, by_fields=env.episode is not None)


def _train(
    job: TrainingRun, config: GrpoConfig, env: Env, train: list[Task], held_out: list[Task]
) -> None:
    # torch takes seconds to import, so it waits until the quick checks have passed.
    job.progress(f"loading {config.model}")
    code = hash_sources(env)
    from stemloop.rollout.model_player import filter_by_length
    from stemloop.train.grpo import Grpo

    chat, lengths = load_chat_and_limits(job.source, config, env, train + held_out)
    if job.teacher:
        lengths = check_teacher(job.teacher, config, chat, lengths)
    held_out = held_out[: config.eval_limit]
    kept, kept_out = (
        filter_by_length(tasks, chat, lengths.prompt, name or "generated tasks")
        for tasks, name in ((train, config.data), (held_out, config.eval_data or config.data))
    )
    sizes = {"train": (len(kept), len(train)), "eval": (len(kept_out), len(held_out))}
    teacher = load_teacher(job.teacher, config, chat) if job.teacher else None
    job.begin(chat.tokenizer, sizes, {"max_new_tokens": lengths.reply}, code)
    backend = job.backend
    scorer = backend.scorer(env, config, config.steps)
    learner = backend.learner(keep_reference=config.algo.kl > 0)
    with open_rollouts(backend.sampler(), chat, lengths, scorer, config.seed) as episodes:
        method = Grpo(config, learner, episodes, kept, kept_out, teacher, backend.disaggregated)
        job.run(method, config.steps)
    if not any(row.get("updates") for row in job.writer.run.metrics):
        log.warning(
            "the model is unchanged: no group had replies with different rewards to train on. "
            "Read rollouts/; try easier tasks, a larger --group-size or more --max-new-tokens"
        )
