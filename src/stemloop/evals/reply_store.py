"""The replies of one evaluation. Each is stored as it ends, so that none is paid for twice."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from stemloop.envs.env import Env
from stemloop.errors import InputError
from stemloop.evals.regrade import restore_trace
from stemloop.evals.results import GATE, HEADER, PROGRESS, SUMMARY, TRACES, read_summary
from stemloop.formats.readers import Row
from stemloop.formats.traces import trace_to_row
from stemloop.provenance import REPLIES, Part, evaluation_provenance
from stemloop.records import Json, Task, Trace
from stemloop.runs import outputs
from stemloop.utils import files

log = logging.getLogger("stemloop")

Key = tuple[str, int]  # a task's id and a sample's number
PROGRESS_HEADER = {"format": 2, "kind": "eval progress"}


def check_folder(folder: Path, inputs: outputs.Inputs) -> None:
    """The folder may hold other files, but none by a name that an evaluation writes."""
    finished = read_summary(folder).get("kind") == "eval"
    unfinished = next(_lines(folder / PROGRESS), {}).get("kind") == PROGRESS_HEADER["kind"]
    for name, ours in {SUMMARY: finished, TRACES: finished, PROGRESS: unfinished}.items():
        outputs.check_replaceable(folder / name, inputs, lambda _: ours)  # noqa: B023


def read_stored_header(folder: Path) -> tuple[Json, str]:
    """The `model`, `data`, `config` and `code` of the replies in a folder, and their file."""
    header = next(_lines(folder / PROGRESS), {})
    if header.get("format") == PROGRESS_HEADER["format"]:
        return header, PROGRESS
    # Version 1 of the progress file has only a hash, which a finished evaluation may explain.
    summary = read_summary(folder)
    goes_on = header and header.get("identity") == summary.get("identity")
    return summary, PROGRESS if goes_on else TRACES


class ReplyStore:
    """`head` describes the evaluation that is asked for, as `stored_head` does.

    Stored replies that it can't use move to earlier/ when the first new one arrives.
    """

    def __init__(self, folder: Path, head: Json, access: int) -> None:
        self.folder, self.head, self.access = folder, head, access
        self.traces: dict[Key, Trace] = {}  # not yet graded
        self.code: Json | None = None  # that the stored ones were played with
        self.too_long: set[str] = set()  # the tasks that are known not to fit the model
        self._superseded = any((folder / name).exists() for name in (TRACES, PROGRESS))
        self._open = False

    def reuse(self, env: Env, tasks: Sequence[Task], samples: int) -> None:
        """Take up the stored replies that the same model gave with the same settings."""
        was, file = read_stored_header(self.folder)
        if not was.get("config") or not self._has_same_provenance(was, env):
            return
        self.code = was.get("code")
        same_tasks = was["data"]["sha256"] == self.head["data"]["sha256"]
        by_id, seen = {task.id: task for task in tasks}, set()
        self._superseded = file == TRACES and (self.folder / PROGRESS).exists()
        for number, row in enumerate(_lines(self.folder / file)):
            with suppress(KeyError, TypeError, ValueError):  # a damaged row is played again
                seen.add(row["task_id"])
                key, task = (row["task_id"], row["meta"]["sample"]), by_id.get(row["task_id"])
                if row["meta"].get("stopped") == "error":
                    continue
                trace = task and restore_trace(Row(number, file, row), task, env)
                if trace and key[1] < samples and (same_tasks or _asks(task, trace, row, env)):
                    self.traces[key] = trace
                else:
                    self._superseded = True
        if same_tasks and file == TRACES and len(by_id.keys() - seen) == was.get("too_long"):
            self.too_long = by_id.keys() - seen

    def _has_same_provenance(self, was: Json, env: Env) -> bool:
        now, earlier = evaluation_provenance(self.head), evaluation_provenance(was)
        # An alias, or the folder of a run that went on, names a new model on purpose.
        same_name = was["model"]["sha256"] and (
            was["config"]["model"] == self.head["config"]["model"]
            or was["model"]["name"] == self.head["model"]["name"]
        )
        if now.changes_since(earlier, Part.MODEL) and not same_name:
            raise InputError(
                f"{self.folder} holds the replies of another model, {earlier.names['model']}; "
                "choose another --out, or pass --fresh to move them to earlier/"
            )
        changes = now.changes_since(earlier, REPLIES)
        if _takes_part(env):  # then its options may change what the model is told
            keys = ("env_args",) if was.get("code") else ("env", "agent")
            changes += [
                c for c in now.changes_since(earlier, Part.GRADER) if c.key.startswith(keys)
            ]
        if changes:
            log.warning("every episode is played again: %s", "; ".join(map(str, changes)))
        return not changes

    def add(self, traces: Sequence[Trace]) -> None:
        if played := list(filter(_was_played, traces)):
            if not self._open:
                self._rewrite()  # a kill may have left half a line
            with (self.folder / PROGRESS).open("ab") as file:
                lines = "".join(files.to_json(trace_to_row(trace)) + "\n" for trace in played)
                file.write(lines.encode(errors="backslashreplace"))
        self.traces |= {(str(trace.task_id), trace.meta["sample"]): trace for trace in traces}

    def forget(self, keys: Iterable[Key]) -> None:
        for key in keys:
            del self.traces[key]
        self._superseded = True
        self._rewrite()

    def finish(self, graded: Sequence[Trace], summary: Json) -> None:
        if not self._open:
            self._rewrite()
        rows = [json.loads(files.to_json(trace_to_row(trace))) for trace in graded]
        if list(_lines(self.folder / TRACES)) != rows and self._has_verdict():
            (self.folder / GATE).unlink()
        # Until both files are new, the summary must not describe the old traces.
        files.write_json(self.folder / SUMMARY, {**HEADER, "incomplete": True}, self.access)
        files.write_jsonl(self.folder / TRACES, rows, self.access)
        files.write_json(self.folder / SUMMARY, summary, self.access)
        (self.folder / PROGRESS).unlink()

    def _has_verdict(self) -> bool:
        return outputs.of_kind("gate")(self.folder / GATE)

    def _rewrite(self) -> None:
        if self._superseded:
            kept = outputs.next_earlier(self.folder, "eval")
            kept.mkdir()
            for name in [TRACES, SUMMARY, PROGRESS] + [GATE] * self._has_verdict():
                with suppress(FileNotFoundError):
                    (self.folder / name).rename(kept / name)
            log.warning("the replies that were in %s are now in %s", self.folder, kept)
        played = map(trace_to_row, filter(_was_played, self.traces.values()))
        files.write_jsonl(
            self.folder / PROGRESS, [PROGRESS_HEADER | self.head, *played], self.access
        )
        self._open, self._superseded = True, False


def _was_played(trace: Trace) -> bool:
    return trace.meta.get("stopped") != "error"


def _takes_part(env: Env) -> bool:
    """Does the environment do more than ask one question?"""
    return env.is_interactive or env.external_agent is not None


def _asks(task: Task | None, trace: Trace, row: Json, env: Env) -> bool:
    """Is a task from other data the very question that was answered? Its label may differ."""
    if task is None or _takes_part(env):
        return False
    asked = trace_to_row(Trace(task.messages, task.tools))
    return (row["messages"][: trace.start], row["tools"]) == (asked["messages"], asked["tools"])


def _lines(path: Path) -> Iterator[Json]:
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):
                    yield dict(json.loads(line))
