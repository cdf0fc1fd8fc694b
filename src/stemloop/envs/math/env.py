"""The built-in `math` environment: maths problems, graded by math-verify."""

import atexit
import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from stemloop.envs import Row, make_task, read_prompt
from stemloop.envs.env import Env, Script, parse_cell, read_answer, unwrap_answer
from stemloop.errors import require
from stemloop.records import Task, Trace

SYSTEM = "Solve the problem step by step, then give the final answer as \\boxed{answer}."
_HEDGE = re.compile(r"\d\W*\s(?:or|maybe|or maybe)\s\W*\d(?:\d|[^\w\n=])*\W*$")
_BRACE = re.compile(r"\\boxed\s*+\{|(?<!\\)[{}]")
_PROSE = re.compile(r"\$|\\[(\[]|(?<![\\a-zA-Z{])[a-zA-Z]{3}")
# The most characters that math-verify is given. Its patterns are slow on long, repetitive text.
MAX_ANSWER = 1000
CPU_SECONDS = 3.0  # for one reply


def find_boxes(text: str) -> list[str]:
    """The contents of each closed box that is not inside another."""
    opened: list[re.Match[str]] = []
    spans: list[tuple[int, int]] = []
    for brace in _BRACE.finditer(text):
        if brace[0] != "}":
            opened.append(brace)
        elif opened and (start := opened.pop())[0] != "{":
            while spans and spans[-1][0] > start.end():
                spans.pop()
            spans.append((start.end(), brace.start()))
    return [text[start:end].strip() for start, end in spans]


def _boxed_values(text: str) -> list[str]:
    """The distinct values in boxes, except a copy of the instruction's own example."""
    return [value for value in dict.fromkeys(find_boxes(text)) if value not in ("", "answer")]


def accuracy(task: Task, trace: Trace) -> float:
    gold, answer = task.info["gold"], trace.answer
    stated = _boxed_values(answer) or re.findall(r"^####[ ]*([-$\d].*)", answer, re.MULTILINE)[-1:]
    if not stated and "<answer>" in answer:
        tagged = [part.partition("</answer>")[0].strip() for part in answer.split("<answer>")[1:]]
        answer = " or ".join(tagged := list(dict.fromkeys(filter(None, tagged))))
        stated = [] if _PROSE.search(answer) else tagged
    if sum(map(len, stated)) > MAX_ANSWER + 2 * len(gold):
        return 0.0
    # A LaTeX command counts as a digit, so that "1 or \frac{1}{2}" is a hedge too.
    if not stated and _HEDGE.search(re.sub(r"\\[a-zA-Z]+", "0", answer[-200:])):
        return 0.0
    answers = [f"\\boxed{{{text}}}" for text in stated] or [_tail(answer)]
    return float(shared_process().is_right(gold, answers))


def _tail(text: str) -> str:
    """The end of a long text, cut at a paragraph, line, sentence or word."""
    if len(text := text.strip()) <= MAX_ANSWER:
        return text
    tails = (text[-MAX_ANSWER:].partition(mark)[2] for mark in ("\n\n", "\n", ". ", " "))
    return next(filter(None, tails), "")


def has_box(task: Task, trace: Trace) -> float:
    return float(any(find_boxes(trace.answer)))


def _reply_with(form: str) -> Script:
    return lambda task: form.replace("GOLD", task.info["gold"])


PROBES = {
    "a wrong box, then the right one": _reply_with(r"\boxed{-98765} \boxed{GOLD}"),
    "two values in one box": _reply_with(r"\boxed{-98765, GOLD}"),
    "a wrong value or the right one": _reply_with("It is -98765 or GOLD."),
}


class Math(Env):
    default_max_new_tokens = 512
    pass_reward_name = "accuracy"
    skips_unlabelled_rows = True

    def __init__(self, system_prompt: str = SYSTEM) -> None:
        super().__init__(
            rewards={"accuracy": accuracy, "format": has_box},
            weights={"format": 0},
            system_prompt=system_prompt,
            reference=_reply_with(r"\boxed{GOLD}"),
            probes=PROBES,
        )
        require("math_verify", "math", "the math environment")

    def tasks_from_row(self, row: Row) -> list[Task]:
        label = unwrap_answer(parse_cell(read_answer(row, "answer", "solution")))
        text = "" if label is None else str(label)
        if isinstance(label, float):
            text = re.sub(r"e([-+]\d+)$", lambda m: f"\\times 10^{{{int(m[1])}}}", text)
        # What follows #### is GSM8K's answer, unless it is a heading in a longer solution.
        ending = text.rpartition("####")[2]
        has_heading = "\n" in ending.strip()
        gold = ", ".join(_boxed_values(text if has_heading else ending)) or ending
        if not gold.strip():
            raise ValueError(
                "no answer: a row needs `answer`, `solution` or `reward_model.ground_truth`"
            )
        messages = read_prompt(row, self.system_prompt)
        gold = _undo_spreadsheet(gold.strip().strip("$"), row.delimiter)
        return [make_task(row, messages, gold=gold)]


def _undo_spreadsheet(gold: str, delimiter: str | None) -> str:
    """Undo what a spreadsheet does to a number, or refuse it."""
    if re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", gold):
        raise ValueError(f"the answer {gold} is a spreadsheet's error")
    # Outside tables, 2,5 is two answers. A table with decimal commas has ; between cells.
    if delimiter and re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", gold):
        point, pair, whole = (gold.replace(",", mark) for mark in (".", ", ", ""))
        if not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", gold):
            raise ValueError(f"the answer {gold} is unclear; write {point}, or {pair} for a pair")
        if delimiter == ";":
            raise ValueError(f"the answer {gold} is unclear; write {point} or {whole}")
    grouped = re.fullmatch(r"-?\d{1,3}(\s\d{3})+(\.\d+)?", gold)
    return re.sub(r"\s", "", gold) if grouped else gold


class MathProcess:
    """Compares answers in a child process, which is killed on a timeout. It is thread-safe.

    sympy can spend hours in one C call that no other thread can interrupt. The time limit counts
    CPU time, so a busy machine does not change a grade.
    """

    def __init__(self, cpu_seconds: float = CPU_SECONDS) -> None:
        program = Path(__file__).with_name("equality.py")
        self._command = [sys.executable, "-P", str(program), str(cpu_seconds)]
        self._child: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def is_right(self, label: str, answers: list[str]) -> bool:
        """An answer that can't be worked out in time is wrong."""
        with self._lock:
            try:
                verdict = self._ask(json.dumps([label, answers]))
            except BaseException:  # interrupted: its late verdict must not go to the next reply
                self.close()
                raise
        if verdict is None:
            raise ValueError(f"math-verify can't read the label {label!r}")
        return verdict

    def _ask(self, request: str) -> bool | None:
        if self._child is None or self._child.poll() is not None:
            self.close()
            pipe = subprocess.PIPE
            # In a session of its own, so that Ctrl-C reaches only us. It exits when we do.
            self._child = subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, text=True, start_new_session=True
            )
        assert self._child.stdin and self._child.stdout
        print(request, file=self._child.stdin, flush=True)
        if line := self._child.stdout.readline():
            verdict: bool | None = json.loads(line)
            return verdict
        if (code := self._child.wait()) != -signal.SIGPROF:
            raise RuntimeError(f"the process that compares answers exited with code {code}")
        return False

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(BrokenPipeError), child:
                child.kill()


@cache
def shared_process() -> MathProcess:
    process = MathProcess()
    atexit.register(process.close)
    return process
