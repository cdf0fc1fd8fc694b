"""An evaluation's replies on disk. Each is stored as it ends, so that none is paid for twice."""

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
    """Refuse a folder in which an evaluation would overwrite a file that is not its own."""
    finished = read_summary(folder).get("kind") == "eval"
    unfinished = next(_read_rows(folder / PROGRESS), {}).get("kind") == PROGRESS_HEADER["kind"]
    for name, ours in {SUMMARY: finished, TRACES: finished, PROGRESS: unfinished}.items():
        outputs.check_replaceable(folder / name, inputs, lambda _: ours)  # noqa: B023


def read_stored_header(folder: Path) -> tuple[Json, str]:
    """The `model`, `data`, `config` and `code` of the replies in a folder, and their file."""
    header = next(_read_rows(folder / PROGRESS), {})
    if header.get("format") == PROGRESS_HEADER["format"]:
        return header, PROGRESS
    # A progress file of format 1 has only a hash, which a finished evaluation's summary may match.
    summary = read_summary(folder)
    continues = header and header.get("identity") == summary.get("identity")
    return summary, PROGRESS if continues else TRACES


class ReplyStore:
    """The replies for the evaluation that `header` describes, in `read_stored_header`'s form.

    Stored replies that this evaluation can't use move to earlier/ when the first new one arrives.
    """

    def __init__(self, folder: Path, header: Json, access: int) -> None:
        self.folder, self.header, self.access = folder, header, access
        self.traces: dict[Key, Trace] = {}  # not yet graded
        self.code: Json | None = None  # hashes of the code that played the stored ones
        self.too_long: set[str] = set()  # the tasks that are known not to fit the model
        self._superseded = any((folder / name).exists() for name in (TRACES, PROGRESS))
        self._is_appendable = False

    def load(self, env: Env, tasks: Sequence[Task], samples: int) -> None:
        """Load the stored replies that the same model gave with the same settings."""
        stored, file = read_stored_header(self.folder)
        if not stored.get("config") or not self._has_same_provenance(stored, env):
            return
        self.code = stored.get("code")
        same_tasks = stored["data"]["sha256"] == self.header["data"]["sha256"]
        by_id, seen = {task.id: task for task in tasks}, set()
        self._superseded = file == TRACES and (self.folder / PROGRESS).exists()
        for number, row in enumerate(_read_rows(self.folder / file)):
            with suppress(KeyError, TypeError, ValueError):  # a damaged row is played again
                seen.add(row["task_id"])
                key, task = (row["task_id"], row["meta"]["sample"]), by_id.get(row["task_id"])
                if row["meta"].get("stopped") == "error":
                    continue
                trace = task and restore_trace(Row(number, file, row), task, env)
                is_wanted = key[1] < samples
                if trace and is_wanted and (same_tasks or _has_same_prompt(task, trace, row, env)):
                    self.traces[key] = trace
                else:
                    self._superseded = True
        if same_tasks and file == TRACES and len(by_id.keys() - seen) == stored.get("too_long"):
            self.too_long = by_id.keys() - seen

    def _has_same_provenance(self, stored: Json, env: Env) -> bool:
        now, earlier = evaluation_provenance(self.header), evaluation_provenance(stored)
        # Under the same alias or run folder, a newer model is expected, and is no mistake.
        same_name = stored["model"]["sha256"] and (
            stored["config"]["model"] == self.header["config"]["model"]
            or stored["model"]["name"] == self.header["model"]["name"]
        )
        if now.changes_since(earlier, Part.MODEL) and not same_name:
            raise InputError(
                f"{self.folder} holds the replies of another model, {earlier.names['model']}; "
                "choose another --out, or pass --fresh to move them to earlier/"
            )
        changes = now.changes_since(earlier, REPLIES)
        if _is_multi_turn(env):  # then the environment's options may change the prompts
            keys = ("env_args",) if stored.get("code") else ("env", "agent")
            changes += [
                c for c in now.changes_since(earlier, Part.GRADER) if c.key.startswith(keys)
            ]
        if changes:
            log.warning("every episode is played again: %s", "; ".join(map(str, changes)))
        return not changes

    def add(self, traces: Sequence[Trace]) -> None:
        """Masked episodes are not written to the progress file, so the next run retries them."""
        if played := list(filter(_was_played, traces)):
            if not self._is_appendable:
                self._rewrite()  # a kill may have left half a line
            with (self.folder / PROGRESS).open("ab") as file:
                lines = "".join(files.to_json(trace_to_row(trace)) + "\n" for trace in played)
                file.write(lines.encode(errors="backslashreplace"))
        self.traces |= {(str(trace.task_id), trace.meta["sample"]): trace for trace in traces}

    def drop(self, keys: Iterable[Key]) -> None:
        for key in keys:
            del self.traces[key]
        self._superseded = True
        self._rewrite()

    def finish(self, graded: Sequence[Trace], summary: Json) -> None:
        """Write the final files. A gate result about other traces is deleted."""
        if not self._is_appendable:
            self._rewrite()
        rows = [json.loads(files.to_json(trace_to_row(trace))) for trace in graded]
        if list(_read_rows(self.folder / TRACES)) != rows and self._has_gate_result():
            (self.folder / GATE).unlink()
        # Until both files are new, the summary must not describe the old traces.
        files.write_json(self.folder / SUMMARY, {**HEADER, "incomplete": True}, self.access)
        files.write_jsonl(self.folder / TRACES, rows, self.access)
        files.write_json(self.folder / SUMMARY, summary, self.access)
        (self.folder / PROGRESS).unlink()

    def _has_gate_result(self) -> bool:
        return outputs.of_kind("gate")(self.folder / GATE)

    def _rewrite(self) -> None:
        if self._superseded:
            kept = outputs.next_earlier(self.folder, "eval")
            kept.mkdir()
            for name in [TRACES, SUMMARY, PROGRESS] + [GATE] * self._has_gate_result():
                with suppress(FileNotFoundError):
                    (self.folder / name).rename(kept / name)
            log.warning("the replies that were in %s are now in %s", self.folder, kept)
        played = map(trace_to_row, filter(_was_played, self.traces.values()))
        files.write_jsonl(
            self.folder / PROGRESS, [PROGRESS_HEADER | self.header, *played], self.access
        )
        self._is_appendable, self._superseded = True, False


def _was_played(trace: Trace) -> bool:
    return trace.meta.get("stopped") != "error"


def _is_multi_turn(env: Env) -> bool:
    return env.is_interactive or env.external_agent is not None


def _has_same_prompt(task: Task | None, trace: Trace, row: Json, env: Env) -> bool:
    """Whether a task from other data has the prompt that was answered. Its label may differ."""
    if task is None or _is_multi_turn(env):
        return False
    prompt = trace_to_row(Trace(task.messages, task.tools))
    return (row["messages"][: trace.start], row["tools"]) == (prompt["messages"], prompt["tools"])


def _read_rows(path: Path) -> Iterator[Json]:
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):
                    yield dict(json.loads(line))
