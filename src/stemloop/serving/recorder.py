"""The file of `--record`: lines are only ever added, so it can be read or rotated at any time."""

import json
import os
import re
import stat
import threading
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from stemloop.errors import InputError
from stemloop.formats import feedback
from stemloop.formats.providers import parse_usage
from stemloop.formats.request_settings import reply_constraints
from stemloop.formats.rows import read_row
from stemloop.formats.traces import chat_to_row, trace_to_row
from stemloop.records import Json, Trace
from stemloop.serving.openai_errors import Problem, as_bytes
from stemloop.serving.openai_requests import Feedback
from stemloop.serving.openai_responses import Answers
from stemloop.utils import files

REMEMBERED = 1_000_000  # the latest traces, which can still get feedback
ID = re.compile(rb'\{"id": "([\w/-]{1,64})"')


class Recorder:
    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self._offsets: dict[str, int] = {}
        files.check_writable(path, folder=False)
        if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".gz"):
            raise InputError(f"{path}: the record is JSONL; give it a name that ends in .jsonl")
        if path.exists():
            self._index()
            try:
                _make_private(path)
            except PermissionError as error:
                raise InputError(
                    f"other users can read {path}; record into a file of your own"
                ) from error

    def _index(self) -> None:
        offset = 0
        with self.path.open("rb") as file:
            for line in file:
                if not offset and not re.match(rb'\s*$|\{\s*"', line):
                    raise InputError(f"{self.path} is not a file of traces; record into another")
                if found := ID.match(line):
                    self._remember(found[1].decode(), offset)
                offset += len(line)

    def add(self, answers: Answers, sha256: str, seconds: float) -> None:
        asked = answers.asked
        meta = {
            "model": answers.model,
            "model_sha256": sha256,
            "route": "chat" if answers.is_chat else "completions",
            "time": datetime.fromtimestamp(answers.created, UTC).isoformat(),
            "seconds": round(seconds, 3),
            "usage": answers.usage,
            "temperature": asked.temperature,
            **asked.model_dump(include={"user", "metadata"}, exclude_defaults=True),
        }
        of_reply = {"model": answers.model, "usage": parse_usage(answers.usage)}
        of_reply["seconds"] = meta["seconds"]
        of_reply |= reply_constraints(
            asked.model_dump(exclude={"messages", "tools"}, exclude_unset=True)
        )
        for choice in answers.choices:
            key = f"{answers.id}/{choice.index}" if choice.index else answers.id
            trace = Trace(
                [*choice.prompt.messages, choice.message | {"meta": {"id": key} | of_reply}],
                choice.prompt.tools,
                status="truncated" if choice.finish == "length" else "ok",
                meta=meta,
                start=len(choice.prompt.messages),
            )
            self.append({"id": key, **trace_to_row(trace)})

    def attach(self, given: Feedback) -> Json:
        """The trace is written again with its feedback, so that every such line stands alone.

        The body is read as `ingest` reads a line of a feedback file.
        """
        key = given.id.removesuffix("/0")
        if not (found := feedback.feedback_from_record(given.model_dump(exclude_none=True))):
            raise ValueError("give a score, a comment, info, a correction or weight: 0")
        with self._lock:
            rows = [_with_feedback(self._read(key), found)]
            # An older file holds a correction as a trace of its own, which a new one overrules.
            if found.correction and (old := f"{key}/corrected") in self._offsets:
                rows.append(_with_feedback(self._read(old), replace(found, scores={})))
            for row in rows:
                self._write(row)
        return {"id": key, "scores": rows[0]["scores"]}

    def append(self, row: Json) -> None:
        with self._lock:
            self._write(row)

    def _read(self, key: str) -> Json:
        try:
            with self.path.open("rb") as file:
                file.seek(self._offsets[key])
                if (row := dict(json.loads(file.readline())))["id"] == key:
                    return row
        except (KeyError, TypeError, ValueError, FileNotFoundError):  # or the file was rotated
            pass
        raise Problem(404, f"no trace {key[:80]!r} is in the record", "trace_not_found", "id")

    def _write(self, row: Json) -> None:
        line = as_bytes(row) + b"\n"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "a+b", opener=lambda path, how: os.open(path, how, 0o600)) as file:
            _make_private(self.path)  # whatever rotated the file may have made a new one
            file.seek(max(file.tell() - 1, 0))
            file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)  # after a kill
            file.flush()
            if "id" in row:
                self._remember(row["id"], file.tell() - len(line))

    def _remember(self, key: str, offset: int) -> None:
        self._offsets[key] = offset
        if len(self._offsets) > 1.1 * REMEMBERED:
            self._offsets = dict(list(self._offsets.items())[-REMEMBERED:])


def _make_private(path: Path) -> None:
    """It holds what users wrote, unredacted."""
    if stat.S_ISREG(mode := path.stat().st_mode) and mode & 0o077:
        path.chmod(mode & 0o700)


def _with_feedback(row: Json, found: feedback.Feedback) -> Json:
    (part,) = read_row(row)
    feedback.attach_feedback(part, part.replies, found, replace=True)
    return {"id": row["id"]} | chat_to_row(part)  # the id comes first, for the index
