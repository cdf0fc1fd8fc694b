"""The file of `--record`: lines are only ever added, so it can be read or rotated at any time."""

import json
import os
import re
import stat
import threading
from datetime import UTC, datetime
from pathlib import Path

from stemloop.chat.messages import clean_messages, for_openai
from stemloop.errors import InputError
from stemloop.records import Json, Trace
from stemloop.server.answers import Answers
from stemloop.server.problems import Problem, as_bytes
from stemloop.server.schemas import Feedback
from stemloop.store import files
from stemloop.store.traces import trace_row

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
        for choice in answers.choices:
            trace = Trace(
                [*choice.prompt.messages, choice.message],
                choice.prompt.tools,
                status="truncated" if choice.finish == "length" else "ok",
                meta=meta,
                start=len(choice.prompt.messages),
            )
            key = f"{answers.id}/{choice.index}" if choice.index else answers.id
            self.append({"id": key, **trace_row(trace)})

    def attach(self, feedback: Feedback) -> Json:
        """The trace is written again with its scores, so that every such line stands alone."""
        with self._lock:
            row = self._read(feedback.id.removesuffix("/0"))
            if feedback.correction:
                row["scores"]["feedback"] = 0.0
            if feedback.score is not None:
                row["scores"][feedback.name] = feedback.score
            if feedback.comment:
                row["meta"].setdefault("comments", []).append(feedback.comment)
            if feedback.info:
                row["meta"].setdefault("info", {}).update(feedback.info)
            for each in [row, _corrected(row, feedback)] if feedback.correction else [row]:
                self._write(each)
        return {"id": row["id"], "scores": row["scores"]}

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


def _corrected(row: Json, feedback: Feedback) -> Json:
    """A trace of its own, with the reply that should have been given."""
    given = feedback.correction
    reply = {"content": given} if isinstance(given, str) else given or {}
    (message,) = clean_messages([reply | {"role": "assistant"}])
    if not (message["content"].strip() or message.get("tool_calls")):
        raise ValueError("a correction needs content or tool_calls")
    as_bytes(message := for_openai(message))  # so that a NaN fails before anything is written
    kept = {
        key: row["meta"][key] for key in ("time", "user", "metadata", "info") if key in row["meta"]
    }
    return row | {
        "id": f"{row['id']}/corrected",
        "messages": [*row["messages"][:-1], message],
        "scores": {"feedback": 1.0},
        "status": "ok",
        "meta": kept | {"corrects": row["id"]},
    }
