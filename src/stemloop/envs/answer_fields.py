"""Reading the correct answer from a row of a data set."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from stemloop.formats.readers import Row


def read_answer(row: Row, *names: str) -> Any:
    """The first of these fields that has a value, or else verl's `reward_model.ground_truth`."""
    answer = row.get(*names, "ground_truth", "reward_model.ground_truth")
    if answer is None and isinstance(verl := parse_cell(row.get("reward_model")), dict):
        answer = verl.get("ground_truth")
    return answer


def unwrap_answer(answer: Any) -> Any:
    """Take an answer out of the list that many data sets wrap it in."""
    if isinstance(answer, list):
        if len({str(one).strip() for one in answer}) > 1:
            raise ValueError(
                f"the answer {answer!r:.60} is a list, which may mean all of its values or any "
                "one of them; write one text, with commas between values that are all needed"
            )
        answer = answer[0] if answer else None
    if isinstance(answer, dict | list):
        raise ValueError(f"the answer {answer!r:.60} must be text or a number")
    return answer


def parse_cell(cell: Any) -> Any:
    """Parse a cell with an object or a list of strings. [1, 2] stays: it may be an interval."""
    if isinstance(cell, str) and re.match(r"""\s*[\[{]\s*["']""", cell):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return read(cell.strip())
    return cell
