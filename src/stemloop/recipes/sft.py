"""`sft`: reads and tokenizes conversations, and connects a backend to `train/sft.py`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from stemloop.backends.fsdp.backend import join_torchrun
from stemloop.chat.messages import split_parallel_calls, with_system
from stemloop.chat.template import ChatFormat
from stemloop.chat.tool_schemas import clean_tools
from stemloop.config_loader import load_config
from stemloop.env_options import object_label
from stemloop.envs.config import EnvConfig
from stemloop.envs.loading import load_env
from stemloop.errors import InputError
from stemloop.formats.readers import read_rows
from stemloop.formats.sft_data import read_sft_data
from stemloop.model.chat_format import load_chat_format
from stemloop.model.resolve import ModelSource
from stemloop.model.stop_tokens import read_eos_tokens
from stemloop.options import SftOptions
from stemloop.recipes.training_run import TrainingRun, run_training, split_tasks, uses_old_rules
from stemloop.records import Json, Task
from stemloop.runs.dataset_info import read_curation_info
from stemloop.runs.run_dir import Run
from stemloop.train.config import SftConfig
from stemloop.train.trainer import Splits
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors

if TYPE_CHECKING:
    from stemloop.train.sft import SftExample

log = logging.getLogger("stemloop")

Lines = dict[str, str]  # the file and line of each conversation, by id


class Conversations(NamedTuple):
    tasks: list[Task]
    lines: Lines
    source: str


def sft(
    *,
    config: str | Path | None = None,
    on_step: Callable[[Json], object] | None = None,
    **options: Unpack[SftOptions],
) -> Run:
    """Train a model on the assistant's side of conversations, or resume the run in `out`.

    Options are in docs/reference/options.md, with sections as dicts. They override the YAML file
    `config`. `on_step` gets each step's metrics row.
    """
    with show_progress() as progress, translate_errors():
        given = None if isinstance(options.get("env"), str) else options.get("env")
        settings = load_config(
            SftConfig, config, options | ({"env": object_label(given)} if given else {})
        )
        join_torchrun(settings.backend)
        defaults = _load_defaults(settings, given)
        train, lines = _read(settings.data, settings, *defaults)
        held_out, eval_lines = list[Task](), lines
        if settings.eval_data:
            held_out, eval_lines = _read(settings.eval_data, settings, *defaults)
        tasks = split_tasks(settings, train, held_out)
        data = Conversations(tasks.train, lines, settings.data)
        eval_source = settings.eval_data or settings.data
        eval_data = Conversations(tasks.held_out[: settings.eval_limit], eval_lines, eval_source)

        def run_sft(run: TrainingRun) -> None:
            progress(f"loading {settings.model}")
            from stemloop.train.sft import Sft  # imports torch, so it waits for the quick checks

            chat, examples = _prepare(run.source, settings, data, eval_data)
            if not run.is_finished(steps := settings.count_steps(len(examples.train))):
                run.begin(chat.tokenizer, examples, {})
                run.train(Sft(settings, run.backend.learner(), examples), steps, progress, on_step)

        return run_training(settings, tasks, run_sft)


def _load_defaults(config: SftConfig, given: Any) -> tuple[list[Json], str | None]:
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
    # In curated data, the replies to train on have already been chosen.
    by_ratings = not (read_curation_info(source) or uses_old_rules(config))
    min_scores = config.min_scores
    if config.min_feedback is not None:
        min_scores = {"feedback": config.min_feedback} | min_scores
    found, lines = read_sft_data(source, config.turns == "last", min_scores, by_ratings)
    tasks = []
    for task in found:
        messages = with_system(task.messages, system)
        trained = [i + len(messages) - len(task.messages) for i in task.info["trained"]]
        info = {"trained": trained}
        tasks.append(replace(task, messages=messages, tools=task.tools or tools, info=info))
    if lacking := [task for task in tasks if _called_tools(task) - _offered_tools(task)]:
        log.warning(
            "%d conversations call tools that are not on offer, such as %s. Rollouts show the "
            "model its tools: pass --env, or --set tools=FILE",
            *(len(lacking), lines[lacking[0].id]),
        )
    return tasks, lines


def _called_tools(task: Task) -> set[str]:
    return {call["function"]["name"] for m in task.messages for call in m.get("tool_calls", [])}


def _offered_tools(task: Task) -> set[str]:
    return {tool["function"]["name"] for tool in task.tools}


def _prepare(
    source: ModelSource, config: SftConfig, train: Conversations, held_out: Conversations
) -> tuple[ChatFormat, Splits["SftExample"]]:
    """Load the model's chat template, and tokenize both sets with it."""
    from stemloop.model.adapters import check_adapter

    if source.base:  # first, or the tokens that it added would be blamed on the data
        check_adapter(source, None)
    uses_tools = any(task.tools or _called_tools(task) for task in train.tasks + held_out.tasks)
    chat, context = load_chat_format(source, config, uses_tools)
    limit = min(config.max_episode_tokens or context, context)
    examples = _tokenize(train, chat, limit)
    if _adapt_template(source, config, chat, examples):
        examples = _tokenize(train, chat, limit)
    return chat, Splits(examples, _tokenize(held_out, chat, limit))


def _adapt_template(
    source: ModelSource, config: SftConfig, chat: ChatFormat, examples: list["SftExample"]
) -> bool:
    """Change the template if LoRA can't learn its tokens. Returns whether it changed."""
    from stemloop.model.untrained_tokens import adapt_template

    root = source.root
    if not config.lora.rank:
        return False
    # A remote run fetches no weights, unless the template has a stop token that is new to them.
    is_remote = root.on_hub and config.backend.kind == "remote"
    if is_remote and chat.stop <= {*read_eos_tokens(root.folder)}:
        return False
    trained = {token for example in examples for row in example.rows for token in compress(*row)}
    return adapt_template(source, chat, trained)


def _split_calls(task: Task) -> Task:
    """For a template that allows one tool call in each turn, as Llama 3's does."""
    split, trained = split_parallel_calls(task.messages), set(task.info["trained"])
    info = {"trained": [i for i, (origin, _) in enumerate(split) if origin in trained]}
    return replace(task, messages=[message for _, message in split], info=info)


def _tokenize(data: Conversations, chat: ChatFormat, limit: int) -> list["SftExample"]:
    """Keep the conversations that fit. Truncating one could leave nothing of it to learn."""
    from stemloop.train.sft import SftExample

    tasks, lines, source = data
    examples = []
    for task in tasks:
        writable = task if chat.parallel_calls else _split_calls(task)
        try:
            examples.append(SftExample.of(writable, chat))
        except ValueError as error:
            raise InputError(f"{lines[task.id]}: {error}") from error
    kept = [example for example in examples if example.length <= limit]
    if tasks and not kept:
        raise InputError(
            f"{source}: all {len(tasks)} conversations are over the limit of {limit} tokens "
            f"(the shortest has {min(example.length for example in examples)}), which is "
            "max_episode_tokens or the model's context, whichever is less"
        )
    if dropped := len(tasks) - len(kept):
        message = "%s: dropped %d of %d conversations over %d tokens"
        log.warning(message, source, dropped, len(tasks), limit)
    reasoning = (m for task in tasks for m in task.messages if m.get("reasoning_content"))
    if any(reasoning) and not chat.shows_reasoning():
        log.warning("%s: this model's template has no place for reasoning_content", source)
    return kept
