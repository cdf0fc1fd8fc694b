"""Keeping a run's training tasks apart from its held-out ones."""

import logging
from pathlib import Path

from stemloop.envs.holdout import drop_held_out, split_holdout
from stemloop.records import Task
from stemloop.runs.run_dir import DATA_RULES, data_rules_of
from stemloop.train.config import GrpoConfig, SftConfig, TrainConfig

log = logging.getLogger("stemloop")


def keeps_first_rules(config: TrainConfig) -> bool:
    """A run resumes on the tasks that it began with, or its place among them would be lost."""
    return data_rules_of(Path(config.out).expanduser()) < DATA_RULES


def separate(
    config: GrpoConfig | SftConfig, train: list[Task], held_out: list[Task], by_fields: bool = False
) -> tuple[list[Task], list[Task]]:
    """No prompt is on both sides, unless one file is named for both.

    `by_fields` is as for `split_off`.
    """
    by_prompt = not keeps_first_rules(config)
    if config.holdout:
        return split_holdout(train, config.holdout, by_fields, by_prompt)
    if config.eval_data and config.eval_data == config.data:  # a choice, and not a leak
        log.warning("eval_data is data, so the evaluations measure what is trained on")
    elif held_out and by_prompt:
        train = drop_held_out(train, held_out, by_fields)
    return train, held_out
