"""Finding the task that a saved row answers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stemloop.chat.messages import strip_metadata
from stemloop.envs.env import PROMPT_FIELDS
from stemloop.evals.saved_replies import REPLY_FIELDS, reply_start
from stemloop.formats.fields import QUESTION_FIELDS, Fields, normalize_name
from stemloop.formats.logged_calls import is_api_log
from stemloop.formats.readers import Row
from stemloop.formats.rows import read_task_prompt
from stemloop.records import Json, Task

# In a row of replies, such a field may hold the model's own answer, so it can't identify a task.
LABEL_NAMES = r"answer|label|target|solution|gold|expected|truth|reference"


class TaskIndex:
    """Finds a row's task by id, or by a field unique to each task, by prompt, or by position."""

    def __init__(
        self, tasks: Sequence[Task], rows: Sequence[Row], source: str, interactive: bool = False
    ) -> None:
        self.tasks, self.rows, self.source, self.interactive = tasks, rows, source, interactive
        unique: dict[str, Mapping[Any, Task]] = {}
        for name in tasks[0].info:
            found = {_key(task.info.get(name)): task for task in tasks}
            if len(found) == len(tasks) and None not in found:
                unique[normalize_name(name)] = found
        by_id = {task.id: task for task in tasks}
        # A log's own `id` often numbers its rows, so any other id comes first.
        self.by_id: list[tuple[str, Mapping[Any, Task]]] = [
            ("task_id", by_id),
            *((name, found) for name, found in unique.items() if name.endswith("_id")),
            ("id", by_id),
        ]
        if len({str(row.get("split")) for row in rows}) == 1:
            self.by_id.append(("row", {str(i): task for i, task in enumerate(tasks)}))
        self.by_field = {
            name: found
            for name, found in unique.items()
            if name not in (*REPLY_FIELDS, *PROMPT_FIELDS)
            and not re.search(LABEL_NAMES, name)
            and all(_key(row.get(name)) in found for row in rows)
        }
        self.by_prompt: dict[str, list[Task]] = {}
        for task in tasks:
            for text in filter(None, _task_texts(task)):
                self.by_prompt.setdefault(text, []).append(task)

    def match_rows(self) -> list[Task]:
        """Each row's task. Raises InputError, naming the row, if there is none or several."""
        found = []
        for row in self.rows:
            with row.locate_errors():
                found.append(self.task_of(row))
        in_order = len(found) == len(self.tasks) and all(
            task is None or _is_copy(task, at) for task, at in zip(found, self.tasks, strict=True)
        )
        paired = []
        for row, task in zip(self.rows, found, strict=True):
            with row.locate_errors():
                paired.append(task or self._find_by_position(row, in_order))
        return paired

    def task_of(self, row: Row) -> Task | None:
        """None if only the row's position could identify it. ValueError if nothing can."""
        given = [name for name, _ in self.by_id if row.get(name) is not None]
        if row.has("trace_format") and "id" in given and "task_id" not in given:
            given = ["id"]  # curate names a conversation's task after it
        trusted = [(n, tasks) for n, tasks in self.by_id if n in given[:1] or n.endswith("_id")]
        named = _look_up(row, trusted if given else self.by_field.items())
        prompt = _row_messages(row)
        if named and self._matches_prompt(named, prompt):
            return named
        if given in ([], ["id"]) and (task := self._find_by_prompt(prompt)):
            return task
        if named:
            raise ValueError(
                f"its prompt is not that of task {named.id!r} in {self.source}. If these are the "
                "right tasks, give the row only a task_id and a reply"
            )
        if given:
            field = "" if given[0] in ("task_id", "id") else f"with the {given[0]} "
            raise ValueError(f"there is no task {field}{row.get(given[0])!r:.80} in {self.source}")
        if row.get("row") is not None:
            raise ValueError("the rows belong to several splits; keep those of the one in --data")
        return None

    def _find_by_position(self, row: Row, in_order: bool) -> Task:
        task = self.tasks[row.number] if in_order else None
        if prompt := _row_messages(row):  # it may be the task's prompt within a template
            if task and _user_text(task.messages) and self._matches_prompt(task, prompt):
                return task
            raise ValueError(f"no task_id, and no task in {self.source} has its prompt")
        if task:
            return task
        raise ValueError(
            f"no task_id or prompt, and the {len(self.rows)} replies are not one for each of the "
            f"{len(self.tasks)} tasks, in order"
        )

    def _matches_prompt(self, task: Task, prompt: list[Json]) -> bool:
        prompt = prompt[: reply_start(prompt, task)] if self.interactive else prompt
        # "Add 1" is part of "Add 1 and 2", but not the same task if both are listed.
        if _user_text(task.messages) and (same := self.by_prompt.get(_user_text(prompt))):
            return task in same
        return has_same_prompt(task, prompt)

    def _find_by_prompt(self, prompt: list[Json]) -> Task | None:
        # In an episode, the user may have spoken again after the prompt.
        ends = range(len(prompt), 0, -1) if self.interactive else [len(prompt)]
        found = next(filter(None, (self.by_prompt.get(_user_text(prompt[:n])) for n in ends)), [])
        if not found:
            return None
        # The system prompt or an earlier reply may tell them apart.
        whole = _transcript(prompt)
        exact = [t for t in found if _transcript(t.messages) == whole[: len(t.messages)]]
        first, *others = exact or found
        if other := next((task for task in others if not _is_copy(task, first)), None):
            raise ValueError(
                f"tasks {first.id!r} and {other.id!r} in {self.source} both have its prompt; "
                "give it a task_id"
            )
        return first


def _look_up(row: Row, indexes: Iterable[tuple[str, Mapping[Any, Task]]]) -> Task | None:
    return next(filter(None, (tasks.get(_key(row.get(name))) for name, tasks in indexes)), None)


def has_same_prompt(task: Task, prompt: Sequence[Json]) -> bool:
    """Whether one prompt contains the other. Either may hold more, such as answer options."""
    theirs = _user_text(prompt)
    return any(ours in theirs or theirs in ours for ours in _task_texts(task))


def _row_messages(row: Row) -> list[Json]:
    """The row's prompt or conversation. Empty if it has no prompt that could identify a task."""
    meta, start = row.get("meta"), row.get("start")
    if row.has("trace_format") and isinstance(meta, dict) and "calls" in meta:
        return []  # a user's agent played it, and writes its own prompts
    # Beside a bare reply, a column such as `input` need not be the prompt.
    fields = Fields(row.fields)
    is_logged = is_api_log(fields) and fields.holds_conversation
    if not (is_logged or fields.name("messages", *QUESTION_FIELDS)):
        return []
    messages = [strip_metadata(message) for message in read_task_prompt(row.fields)[0]]
    if row.has("trace_format") and isinstance(start, int):
        messages = messages[:start]
    return messages if _user_text(messages) else []


def _task_texts(task: Task) -> set[str]:
    """The task's prompt as the model sees it, and as its row has it, without added instructions."""
    given = (value for name, value in task.info.items() if normalize_name(name) in PROMPT_FIELDS)
    texts = {_space_tokens(x) for x in given if isinstance(x, str) and x.strip()}
    return texts | {_user_text(task.messages)}


def _user_text(messages: Sequence[Json]) -> str:
    return _space_tokens(" ".join(m["content"] for m in messages if m["role"] == "user"))


def _space_tokens(text: str) -> str:
    """Put spaces around each word or sign, so that "1 + 1" is not found in "1 + 12"."""
    words = re.findall(r"[A-Za-z0-9]+|\S", text)
    return f" {' '.join(words)} " if words else ""


def _transcript(messages: Sequence[Json]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"].strip()) for message in messages]


def _is_copy(a: Task, b: Task) -> bool:
    """Copies of one task can stand in for each other."""
    return (a.messages, a.tools, a.info) == (b.messages, b.tools, b.info)


def _key(value: Any) -> str | None:
    return str(value).strip() if isinstance(value, str | int) else None
