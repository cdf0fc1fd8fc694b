"""`sft`: check everything, then put the loop together."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from stemloop.backends.fsdp.backend import join_torchrun, run_with_restarts
from stemloop.chat.messages import clean_tools, split_parallel_calls, with_system
from stemloop.config_loader import load_config
from stemloop.env_options import object_label
from stemloop.envs.config import EnvConfig
from stemloop.envs.loading import load_env
from stemloop.errors import InputError
from stemloop.formats.readers import read_rows
from stemloop.formats.sft_data import read_sft_data
from stemloop.model.chat_format import load_chat_format
from stemloop.model.stop_tokens import listed_stops
from stemloop.options import SftOptions
from stemloop.recipes.holdout import keeps_first_rules, separate
from stemloop.recipes.training_run import TrainingRun
from stemloop.records import Json, Task
from stemloop.runs.dataset_info import read_curation_info
from stemloop.runs.outputs import locked
from stemloop.runs.run_dir import Run
from stemloop.train.config import SftConfig
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors

if TYPE_CHECKING:
    from stemloop.chat.template import ChatFormat
    from stemloop.train.sft import SftExample

log = logging.getLogger("stemloop")

Lines = dict[str, str]  # the file and line of each conversation, by id


def sft(
    *,
    config: str | Path | None = None,
    on_step: Callable[[Json], object] | None = None,
    **options: Unpack[SftOptions],
) -> Run:
    """Train a model on the assistant's side of conversations, or resume the run in `out`.

    Options are given as to `grpo`.
    """
    with show_progress() as progress, translate_errors():
        given = None if isinstance(options.get("env"), str) else options.get("env")
        settings = load_config(
            SftConfig, config, options | ({"env": object_label(given)} if given else {})
        )
        join_torchrun(settings.backend)
        defaults = _defaults(settings, given)
        train, lines = _read(settings.data, settings, *defaults)
        out = Path(settings.out).expanduser()
        held_out: list[Task] = []
        eval_lines = lines
        if settings.eval_data:
            held_out, eval_lines = _read(settings.eval_data, settings, *defaults)
        train, held_out = separate(settings, train, held_out)
        judged = held_out[: settings.eval_limit], eval_lines

        def attempt() -> None:
            with ExitStack() as stack:
                data = settings.data, train, held_out
                job = TrainingRun(stack, settings, out, "sft", *data, progress, on_step)
                _train(job, settings, (train, lines), judged)

        with locked(out):
            run_with_restarts(settings.backend, attempt)
    return Run(out)


def _defaults(config: SftConfig, given: Any) -> tuple[list[Json], str | None]:
    """The tools and the system prompt for rows that have none."""
    tools: list[Json] = []
    for row in read_rows(config.tools) if config.tools else []:
        with row.locate_errors():
            tools += clean_tools(row.get("tools") or [row.fields])
    if config.env is None:
        return tools, None
    env = load_env(EnvConfig(env=config.env, env_args=config.env_args), given)
    return tools or [tool.schema for tool in env.tools.values()], env.system_prompt


def _read(
    source: str, config: SftConfig, tools: list[Json], system: str | None
) -> tuple[list[Task], Lines]:
    # `curate` has chosen the replies, by floors of its own.
    by_ratings = not (read_curation_info(source) or keeps_first_rules(config))
    floors = config.min_scores
    if config.min_feedback is not None:
        floors = {"feedback": config.min_feedback} | floors
    found, lines = read_sft_data(source, config.turns == "last", floors, by_ratings)
    tasks = []
    for task in found:
        messages = with_system(task.messages, system)
        trained = [i + len(messages) - len(task.messages) for i in task.info["trained"]]
        own = task.tools or tools
        tasks.append(replace(task, messages=messages, tools=own, info={"trained": trained}))
    if blind := [task for task in tasks if _called(task) - _offered(task)]:
        log.warning(
            "%d conversations call tools that are not on offer, such as %s. Rollouts show the "
            "model its tools: pass --env, or --set tools=FILE",
            *(len(blind), lines[blind[0].id]),
        )
    return tasks, lines


def _called(task: Task) -> set[str]:
    return {call["function"]["name"] for m in task.messages for call in m.get("tool_calls", [])}


def _offered(task: Task) -> set[str]:
    return {tool["function"]["name"] for tool in task.tools}


def _train(
    job: TrainingRun,
    config: SftConfig,
    train: tuple[list[Task], Lines],
    held: tuple[list[Task], Lines],
) -> None:
    job.progress(f"loading {config.model}")
    from stemloop.model.loading import check_adapter
    from stemloop.train.sft import Sft

    if job.source.base:  # first, or tokens that it added would be blamed on the data
        check_adapter(job.source, None)
    uses_tools = any(task.tools or _called(task) for task in train[0] + held[0])
    chat, context = load_chat_format(job.source, config, uses_tools)
    limit = min(config.max_episode_tokens or context, context)
    lessons = _lessons(*train, chat, limit, config.data)
    if _adapt_template(job, config, chat, lessons):
        lessons = _lessons(*train, chat, limit, config.data)
    held_out = _lessons(*held, chat, limit, config.eval_data or config.data)
    batches = config.epochs * len(lessons) / min(config.batch_size, len(lessons))
    if job.done(steps := config.steps or math.ceil(round(batches, 9)) or 1):
        return
    sizes = {"train": (len(lessons), len(train[0])), "eval": (len(held_out), len(held[0]))}
    job.begin(chat.tokenizer, sizes, {})
    job.run(Sft(config, job.backend.learner(), lessons, held_out), steps)


def _adapt_template(
    job: TrainingRun, config: SftConfig, chat: "ChatFormat", lessons: list["SftExample"]
) -> bool:
    """Whether the template had to change, for LoRA to be able to learn its tokens."""
    from stemloop.model.untrained_tokens import adapt_template

    root = job.source.root
    if not config.lora.rank:
        return False
    # A remote run fetches no weights, unless the template has a stop token that is new to them.
    if (
        root.on_hub
        and config.backend.kind == "remote"
        and chat.stop <= {*listed_stops(root.folder)}
    ):
        return False
    taught = {token for lesson in lessons for row in lesson.rows for token in compress(*row)}
    return adapt_template(job.source, chat, taught)


def _split_calls(task: Task) -> Task:
    """For a template that holds one call a turn, as Llama 3's does."""
    split, trained = split_parallel_calls(task.messages), set(task.info["trained"])
    info = {"trained": [i for i, (origin, _) in enumerate(split) if origin in trained]}
    return replace(task, messages=[message for _, message in split], info=info)


def _lessons(
    tasks: list[Task], lines: Lines, chat: "ChatFormat", limit: int, source: str
) -> list["SftExample"]:
    """Those that fit. A conversation is never cut: that could leave nothing of it to learn."""
    from stemloop.train.sft import SftExample

    lessons = []
    for task in tasks:
        try:
            lessons.append(SftExample.of(task if chat.parallel_calls else _split_calls(task), chat))
        except ValueError as error:
            raise InputError(f"{lines[task.id]}: {error}") from error
    kept = [lesson for lesson in lessons if lesson.length <= limit]
    if tasks and not kept:
        raise InputError(
            f"{source}: all {len(tasks)} conversations are over the limit of {limit} tokens "
            f"(the shortest has {min(lesson.length for lesson in lessons)}), which is "
            "max_episode_tokens or the model's context, whichever is less"
        )
    if dropped := len(tasks) - len(kept):
        note = "%s: dropped %d of %d conversations over %d tokens"
        log.warning(note, source, dropped, len(tasks), limit)
    reasoned = (m for task in tasks for m in task.messages if m.get("reasoning_content"))
    if any(reasoned) and not chat.shows_reasoning():
        log.warning("%s: this model's template has no place for reasoning_content", source)
    return kept
