"""The `mcq` environment: the model reasons, and then names one letter.

A row's options and answer are read in the formats of common data sets.
"""

import re
from collections.abc import Sequence
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from stemloop.chat.message_formats import decode_json
from stemloop.envs import Row, make_task, read_prompt
from stemloop.envs.env import Env, read_answer, unwrap_answer
from stemloop.envs.format_rewards import think_answer_format
from stemloop.envs.mcq.answers import match_option_text, parse_choice
from stemloop.errors import InputError
from stemloop.records import Json, Task, Trace

SYSTEM = (
    "Answer the multiple-choice question. Reason inside <think></think>, then put only the letter "
    "of the best option inside <answer></answer>, in this form:\n"
    "<think>your reasoning</think><answer>X</answer>"
)
LABEL_FIELDS = ("cop", "answer", "answerkey", "solution", "label")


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
                choices.append(read_choices(row))
        base = detect_answer_base(rows, choices) if self.answer_base is None else self.answer_base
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
        options = options or parse_inline_options(question)
        if not options and row.has("question"):
            raise ValueError("no options: a question needs `choices`, or columns opa, opb, ...")
        options = options or dict.fromkeys("ABCDEFGHIJ", "")
        return make_task(
            row, messages, options=options, letter=read_answer_letter(row, options, base)
        )

    def constant_replies(self, tasks: Sequence[Task]) -> list[Json]:
        letters = sorted({task.info["letter"] for task in tasks})
        return [{"role": "assistant", "content": _format_answer(letter)} for letter in letters]


def read_choices(row: Row) -> list[str]:
    """The options' texts, if the row has them in fields other than its question."""
    for prefix in ("op", "option_", "choice_", ""):
        names = list(takewhile(row.has, (prefix + letter for letter in ascii_lowercase)))
        if len(names) > 1:
            gap = [prefix + letter for letter in ascii_lowercase[len(names) :][:2]]
            if len(gap) == 2 and row.get(gap[1]) is not None:
                raise ValueError(f"there is an option {gap[1]}, but no {gap[0]}")
            while len(names) > (4 if prefix == "op" else 2) and row.get(names[-1]) is None:
                names.pop()
            if missing := [name for name in names if row.get(name) is None]:
                raise ValueError(f"the option {missing[0]} is empty")
            return [str(row.get(name)).strip() for name in names]
    listed = decode_json(row.get("choices", "options"), "choices")
    if listed is None:
        return []
    if isinstance(listed, list) and all(isinstance(c, dict) and "text" in c for c in listed):
        listed = {choice.get("label", i): choice["text"] for i, choice in enumerate(listed)}
    elif isinstance(listed, dict) and isinstance(texts := listed.get("text"), list):
        listed = dict(zip(listed.get("label") or range(len(texts)), texts, strict=True))
    if isinstance(listed, dict):
        listed = [listed[key] for key in sorted(listed, key=lambda key: str(key).rjust(4))]
    plain = isinstance(listed, list) and all(isinstance(c, str | int | float) for c in listed)
    if not plain or not 2 <= len(listed) <= len(ascii_uppercase):
        raise ValueError("choices must be a list of 2 to 26 texts")
    return [str(choice).strip() for choice in listed]


def parse_inline_options(question: str) -> dict[str, str]:
    for label in (r"([A-Z])[.):\]]\s", r"([A-Za-z])[ ]?[.):\]-]"):
        parts = re.split(rf"(?:^|\s)[(\[]?{label}", question)
        options: dict[str, str] = {}
        for letter, text in zip(parts[1::2], parts[2::2], strict=True):
            if ascii_uppercase.index(letter.upper()) == len(options):
                options[letter.upper()] = text.strip().partition("\n")[0]
        if len(options) > 1:
            return options
    return {}


def _read_label(row: Row) -> Any:
    with row.locate_errors():
        return unwrap_answer(read_answer(row, *LABEL_FIELDS))


def _parse_number(label: Any) -> int | None:
    found = re.fullmatch(r"(-?\d+)(?:[.,]0*)?", str(label).strip())
    return int(found[1]) if found else None


def detect_answer_base(rows: Sequence[Row], choices: list[list[str]]) -> int | str | None:
    """Work out what the file's labels are: numbers from 0 or from 1, letters or text."""
    unfit: dict[int | str, Row] = {}
    numbered = False
    for row, texts in zip(rows, choices, strict=True):
        label = _read_label(row)
        if (number := _parse_number(label)) is None:
            continue
        numbered = True
        size = len(texts) or 4
        fits: dict[int | str, bool] = {0: 0 <= number < size, 1: 0 < number <= size}
        fits["text"] = not row.has("cop") and str(label).strip() in texts
        if not any(fits.values()):
            raise InputError(f"{row.where}: the answer {label} is none of the {size} options")
        for base, ok in fits.items():
            if not ok:
                unfit.setdefault(base, row)
    possible: list[int | str] = [base for base in (0, 1, "text") if base not in unfit]
    if not numbered:
        return _letters_or_text(rows, choices)
    if len(possible) == 1:
        return possible[0]
    if not possible:
        raise InputError(
            f"{unfit[1].where}: this answer can't count from 1, and the one at {unfit[0].where} "
            "can't count from 0; make the file use one numbering"
        )
    source = rows[0].where.rpartition(", ")[0]
    meanings = {0: "0 means A", 1: "1 means A", "text": "they are the options' own text"}
    hints = ", or ".join(f"--env-arg answer_base={base} if {meanings[base]}" for base in possible)
    raise InputError(f"{source}: can't tell how to read its numeric answers. Pass {hints}")


def _letters_or_text(rows: Sequence[Row], choices: list[list[str]]) -> str | None:
    """Among blood groups, "A" may be a letter or an option's text. The other rows tell which."""
    unclear, kinds = None, set()
    for row, texts in zip(rows, choices, strict=True):
        label = str(_read_label(row)).strip()
        by_letter = dict(zip(ascii_uppercase, texts, strict=False)).get(label.upper())
        if by_letter is None or label not in texts or row.has("cop"):
            kinds.add("text" if by_letter is None and label in texts else "letter")
        elif by_letter != label:
            unclear = row
    if unclear and len(kinds) != 1:
        raise InputError(
            f"{unclear.where}: the answer is both a letter and another option's text. "
            "Pass --env-arg answer_base=letter, or --env-arg answer_base=text"
        )
    return kinds.pop() if unclear else None


def read_answer_letter(row: Row, options: dict[str, str], base: int | str | None) -> str:
    label = _read_label(row)
    if label is None:
        raise ValueError(f"no answer: a row needs one of {', '.join(LABEL_FIELDS)}")
    text, number = str(label).strip(), _parse_number(label)
    if number is not None and isinstance(base, int):
        found = dict(enumerate(options, base)).get(number)
    elif text.upper() in options and base != "text":
        found = text.upper()
    else:
        exact = {letter for letter, option in options.items() if option == text}
        matching = exact or match_option_text(text, options)
        found = min(matching) if matching else parse_choice(text, options)
    if found is None:
        raise ValueError(f"the answer {text[:60]!r} is none of the options {', '.join(options)}")
    return found
