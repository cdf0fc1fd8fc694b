"""Maths problems, graded by math-verify."""

import logging
import re
from typing import Any

from stemloop.chat.messages import split_reasoning
from stemloop.envs.base import Env, Script, make_task, prompt_of
from stemloop.errors import require
from stemloop.records import Task, Trace
from stemloop.store.rows import Row

SYSTEM = "Solve the problem step by step, then give the final answer as \\boxed{answer}."
_HEDGE = re.compile(r"\d\W*\s(?:or|maybe|or maybe)\s\W*\d(?:\d|[^\w\n=])*\W*$")


def boxed(text: str) -> list[str]:
    found = []
    for start in re.finditer(r"\\boxed\s*\{", text):
        level = 1
        for brace in re.finditer(r"(?<!\\)[{}]", text[start.end() :]):
            level += 1 if brace[0] == "{" else -1
            if level == 0:
                found.append(text[start.end() :][: brace.start()].strip())
                break
    return found


def _library() -> Any:
    # It warns that its timeouts are off. They work in the main thread only; the scorer has its own.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return require("math_verify", "math", "the math environment")


def _parse(text: str) -> Any:
    return _library().parse(text, parsing_timeout=None)


def accuracy(task: Task, trace: Trace) -> float:
    gold = _parse(f"\\boxed{{{task.info['gold']}}}")
    if not gold:
        raise ValueError(f"math-verify can't read the label {task.info['gold']!r}")
    answer = split_reasoning(trace.reply)[1]
    stated = [text for text in boxed(answer) if text not in ("", "answer")]
    stated = stated or re.findall(r"^####[ ]*([-$\d].*)", answer, re.MULTILINE)[-1:]
    # A LaTeX command counts as a digit, so that "1 or \frac{1}{2}" is a hedge too.
    if not stated and _HEDGE.search(re.sub(r"\\[a-zA-Z]+", "0", answer[-200:])):
        return 0.0
    guesses = [f"\\boxed{{{text}}}" for text in stated] or [answer]
    # Every box must be right, so that listing several values earns nothing.
    return float(all(_library().verify(gold, _parse(g), timeout_seconds=None) for g in guesses))


def has_box(task: Task, trace: Trace) -> float:
    return float(any(boxed(split_reasoning(trace.reply)[1])))


def _stating(form: str) -> Script:
    return lambda task: form.replace("GOLD", task.info["gold"])


PROBES = {
    "a wrong box, then the right one": _stating(r"\boxed{-98765} \boxed{GOLD}"),
    "two values in one box": _stating(r"\boxed{-98765, GOLD}"),
    "a wrong value or the right one": _stating("It is -98765 or GOLD."),
}


class Maths(Env):
    _max_new_tokens = 512

    _decider = "accuracy"

    def __init__(self, system_prompt: str = SYSTEM) -> None:
        super().__init__(
            rewards={"accuracy": accuracy, "format": has_box},
            weights={"format": 0},
            system_prompt=system_prompt,
            reference=_stating(r"\boxed{GOLD}"),
            probes=PROBES,
        )
        _library()

    def _read(self, row: Row) -> list[Task]:
        label = row.get("answer", "solution")
        text = "" if label is None else str(label)
        if isinstance(label, float):
            text = re.sub(r"e([-+]\d+)$", lambda m: f"\\times 10^{{{int(m[1])}}}", text)
        gold = text.rpartition("####")[2] if "####" in text else [text, *boxed(text)][-1]
        if not gold.strip():
            raise ValueError("no answer: a row needs `answer` or `solution`")
        messages = prompt_of(row, self.system_prompt)
        return [make_task(row, messages, gold=_from_sheet(gold.strip().strip("$"), row.delimiter))]


def _from_sheet(gold: str, delimiter: str | None) -> str:
    """Undo what a spreadsheet does to a number, or refuse it."""
    if re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", gold):
        raise ValueError(f"the answer {gold} is a spreadsheet's error")
    # Outside tables, 2,5 is two answers. Where commas are decimal, semicolons part the cells.
    if delimiter and re.fullmatch(r"-?\d+,\d+", gold):
        point, pair, whole = (gold.replace(",", mark) for mark in (".", ", ", ""))
        if not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", gold):
            raise ValueError(f"the answer {gold} is unclear; write {point}, or {pair} for a pair")
        if delimiter == ";":
            raise ValueError(f"the answer {gold} is unclear; write {point} or {whole}")
    grouped = re.fullmatch(r"-?\d{1,3}(\s\d{3})+(\.\d+)?", gold)
    return re.sub(r"\s", "", gold) if grouped else gold
