"""Multiple choice: think, then name one letter."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from stemloop.chat.messages import decoded
from stemloop.envs.base import Env, make_task, prompt_of
from stemloop.envs.letters import chosen
from stemloop.errors import InputError
from stemloop.records import Json, Task, Trace
from stemloop.store.rows import Row

SYSTEM = (
    "Answer the multiple-choice question. Reason inside <think></think>, then put only the letter "
    "of the best option inside <answer></answer>, in this form:\n"
    "<think>your reasoning</think><answer>X</answer>"
)
MEDMCQA_OPTIONS = ("opa", "opb", "opc", "opd")
LABEL_FIELDS = ("cop", "answer", "answerkey", "solution", "label")
_PART = r"(?:(?!</?(?:think|answer)>).)*"
_FORM = re.compile(rf"<think>{_PART}</think><answer>(?!<){_PART}</answer>")


def accuracy(task: Task, trace: Trace) -> float:
    return float(chosen(trace.reply, task.info["options"]) == task.info["letter"])


def well_formed(task: Task, trace: Trace) -> float:
    return float(bool(_FORM.fullmatch("".join(trace.reply.split()))))


class Mcq(Env):
    """`answer_base` says how to read numeric labels where the file can't: 0, 1 or "text"."""

    _decider = "accuracy"

    def __init__(self, answer_base: int | str | None = None, system_prompt: str = SYSTEM) -> None:
        super().__init__(
            rewards={"accuracy": accuracy, "format": well_formed},
            weights={"accuracy": 0.8, "format": 0.2},
        )
        if answer_base not in (None, 0, 1, "text"):
            raise InputError(f"answer_base must be 0, 1 or text, not {answer_base!r}")
        self.answer_base, self.system_prompt = answer_base, system_prompt

    def _tasks(self, rows: Sequence[Row]) -> list[Task]:
        choices = []
        for row in rows:
            with row.blamed():
                choices.append(_choices(row))
        base = _detect_base(rows, choices) if self.answer_base is None else self.answer_base
        tasks = []
        for row, own in zip(rows, choices, strict=True):
            with row.blamed():
                tasks.append(self._task(row, own, base))
        return tasks

    def _task(self, row: Row, choices: list[str], base: int | str | None) -> Task:
        messages = prompt_of(row, self.system_prompt)
        question = messages[-1]["content"].strip()
        options = dict(zip(ascii_uppercase, choices, strict=False))
        if options:
            question = "\n".join([question, *(f"{k}. {text}" for k, text in options.items())])
        messages[-1] = {**messages[-1], "content": question}
        options = options or _options_in(question)
        return make_task(row, messages, options=options, letter=_letter(row, options, base))

    def _constant_replies(self, tasks: Sequence[Task]) -> list[Json]:
        letters = sorted({task.info["letter"] for task in tasks})
        form = "<think></think><answer>{}</answer>"
        return [{"role": "assistant", "content": form.format(letter)} for letter in letters]


def _choices(row: Row) -> list[str]:
    """The options that a row lists apart from its question, if it does."""
    if row.has("opa"):
        # "None" and "NA" are options too, and some writers turn them into empty cells.
        if missing := [name for name in MEDMCQA_OPTIONS if row.get(name) is None]:
            raise ValueError(f"the option {missing[0]} is empty")
        return [str(row.get(name)).strip() for name in MEDMCQA_OPTIONS]
    listed = decoded(row.get("choices", "options"), "choices")
    if listed is None:
        return []
    if isinstance(listed, dict):
        listed = listed.get("text") or [listed[key] for key in sorted(listed)]
    if not isinstance(listed, list) or not 2 <= len(listed) <= len(ascii_uppercase):
        raise ValueError("choices must be a list of 2 to 26 options")
    return [str(choice).strip() for choice in listed]


def _options_in(question: str) -> dict[str, str]:
    parts = re.split(r"(?:^|\s)\(?([A-Z])[.):]\s", question)
    options: dict[str, str] = {}
    for letter, text in zip(parts[1::2], parts[2::2], strict=True):
        if ascii_uppercase.index(letter) == len(options):
            options[letter] = text.strip().partition("\n")[0]
    return options if len(options) > 1 else dict.fromkeys("ABCDEFGHIJ", "")


def _number(label: Any) -> int | None:
    found = re.fullmatch(r"(-?\d+)(?:[.,]0*)?", str(label).strip())
    return int(found[1]) if found else None


def _detect_base(rows: Sequence[Row], choices: list[list[str]]) -> int | str | None:
    """The one reading that fits every numeric label in the file."""
    unfit: dict[int | str, Row] = {}
    numbered = False
    for row, own in zip(rows, choices, strict=True):
        label = row.get(*LABEL_FIELDS)
        if (number := _number(label)) is None:
            continue
        numbered = True
        size = len(own) or 4
        is_text = not row.has("cop") and str(label).strip() in own
        fits: dict[int | str, bool] = {
            0: 0 <= number < size,
            1: 0 < number <= size,
            "text": is_text,
        }
        if not any(fits.values()):
            raise InputError(f"{row.where}: the answer {label} is none of the {size} options")
        for base, ok in fits.items():
            if not ok:
                unfit.setdefault(base, row)
    possible: list[int | str] = [base for base in (0, 1, "text") if base not in unfit]
    if not numbered or len(possible) == 1:
        return possible[0] if numbered else None
    if not possible:
        raise InputError(
            f"{unfit[1].where}: this answer can't count from 1, and the one at {unfit[0].where} "
            "can't count from 0; make the file use one numbering"
        )
    source = rows[0].where.rpartition(", ")[0]
    meanings = {0: "0 means A", 1: "1 means A", "text": "they are the options' own text"}
    hints = ", or ".join(f"--env-arg answer_base={base} if {meanings[base]}" for base in possible)
    raise InputError(f"{source}: can't tell how to read its numeric answers. Pass {hints}")


def _letter(row: Row, options: dict[str, str], base: int | str | None) -> str:
    label = row.get(*LABEL_FIELDS)
    if label is None:
        raise ValueError(f"no answer: a row needs one of {', '.join(LABEL_FIELDS)}")
    text, number = str(label).strip(), _number(label)
    if number is not None and isinstance(base, int):
        found = dict(enumerate(options, base)).get(number)
    elif text.upper() in options and base != "text":
        found = text.upper()
    else:
        named = [letter for letter, option in options.items() if option == text]
        found = named[0] if len(named) == 1 else chosen(text, options)
    if found is None:
        raise ValueError(f"the answer {text[:60]!r} is none of the options {', '.join(options)}")
    return found
