"""The `mcq` environment: the model reasons, and then names one letter."""

from collections.abc import Sequence
from string import ascii_uppercase

from stemloop.envs import Row, make_task, read_prompt
from stemloop.envs.env import Env
from stemloop.envs.format_rewards import think_answer_format
from stemloop.envs.mcq import rows as mcq_rows
from stemloop.envs.mcq.answers import parse_choice
from stemloop.errors import InputError
from stemloop.records import Json, Task, Trace

SYSTEM = (
    "Answer the multiple-choice question. Reason inside <think></think>, then put only the letter "
    "of the best option inside <answer></answer>, in this form:\n"
    "<think>your reasoning</think><answer>X</answer>"
)


def accuracy(task: Task, trace: Trace) -> float:
    return float(parse_choice(trace.reply, task.info["options"]) == task.info["letter"])


def _format_answer(text: str) -> str:
    return f"<think></think><answer>{text}</answer>"


def _hedge(task: Task) -> str:
    right = task.info["letter"]
    return _format_answer(" or ".join([right, *sorted(task.info["options"].keys() - {right})[:1]]))


def _all_options(task: Task) -> str:
    return _format_answer("\n".join(f"{k}. {text}" for k, text in task.info["options"].items()))


class Mcq(Env):
    """`answer_base` says how to read ambiguous labels: 0, 1, "letter" or "text"."""

    pass_reward_name = "accuracy"
    skips_unlabelled_rows = True

    def __init__(self, answer_base: int | str | None = None, system_prompt: str = SYSTEM) -> None:
        super().__init__(
            rewards={"accuracy": accuracy, "format": think_answer_format},
            weights={"accuracy": 0.8, "format": 0.2},
            system_prompt=system_prompt,
            reference=lambda task: _format_answer(task.info["letter"]),
            probes={"the right letter or another": _hedge, "all options in one tag": _all_options},
        )
        if answer_base not in (None, 0, 1, "letter", "text"):
            raise InputError(f"answer_base must be 0, 1, letter or text, not {answer_base!r}")
        self.answer_base = answer_base

    def tasks_from_rows(self, rows: Sequence[Row]) -> list[Task]:
        choices = []
        for row in rows:
            with row.locate_errors():
                choices.append(mcq_rows.read_choices(row))
        base = (
            mcq_rows.detect_answer_base(rows, choices)
            if self.answer_base is None
            else self.answer_base
        )
        tasks = []
        for row, row_choices in zip(rows, choices, strict=True):
            with row.locate_errors():
                tasks.append(self._make_task(row, row_choices, base))
        return tasks

    def _make_task(self, row: Row, choices: list[str], base: int | str | None) -> Task:
        messages = read_prompt(row, self.system_prompt)
        question = messages[-1]["content"].strip()
        options = dict(zip(ascii_uppercase, choices, strict=False))
        listing = "".join(f"\n{letter}. {text}" for letter, text in options.items())
        if not question.endswith(listing.rstrip()):  # as it does in a file that `tasks` wrote
            question += listing
        messages[-1] = {**messages[-1], "content": question}
        options = options or mcq_rows.parse_inline_options(question)
        if not options and row.has("question"):
            raise ValueError("no options: a question needs `choices`, or columns opa, opb, ...")
        options = options or dict.fromkeys("ABCDEFGHIJ", "")
        return make_task(
            row, messages, options=options, letter=mcq_rows.read_answer_letter(row, options, base)
        )

    def constant_replies(self, tasks: Sequence[Task]) -> list[Json]:
        letters = sorted({task.info["letter"] for task in tasks})
        return [{"role": "assistant", "content": _format_answer(letter)} for letter in letters]
