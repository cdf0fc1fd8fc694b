"""Syncing a run's metrics and rollouts to the user's machine while the job runs.

The log is the only channel that every platform has, so the files travel in it. Each `FileUpdate`
is compressed, base64-encoded and split into frames: log lines of `MARK PART/PARTS BASE64`.
"""

import base64
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from stemloop.launchers.local_models import RUN_FOLDERS
from stemloop.utils.files import to_json
from stemloop.utils.secrets import HIDDEN

MARK = "::stemloop-mirror-1::"
FRAME = re.compile(rf"{MARK} (\d{{1,5}})/(\d{{1,5}}) ([A-Za-z0-9+/=]+)\s*$")
SYNCED_FILES = re.compile(
    r"loop\.json|((sft|grpo)/)?"
    r"(config\.yaml|manifest\.json|metrics\.jsonl|rollouts/(train|eval)-[0-9]{6,9}\.jsonl)"
)
FRAME_CHARS = 8000  # container runtimes split lines at 16 KB
RATE, BURST = 2048, 2**20  # a token bucket for rollouts: bytes of log a second, and its size
RESEND_BYTES = 2**22  # log rotation drops old lines, so the small files are resent this often
MAX_ROLLOUT_CHARS, MAX_UPDATE_BYTES = 2**20, 2**26


@dataclass(frozen=True)
class FileUpdate:
    """New text for a file of the run, which replaces its content or is appended to it."""

    name: str
    text: str
    append: bool = False


def encode_frames(update: FileUpdate) -> list[str]:
    message = json.dumps([update.name, update.text, update.append]).encode()
    packed = base64.b64encode(zlib.compress(message)).decode()
    parts = [packed[start : start + FRAME_CHARS] for start in range(0, len(packed), FRAME_CHARS)]
    return [f"{MARK} {number}/{len(parts)} {part}" for number, part in enumerate(parts, 1)]


def escape_marker(line: str) -> str:
    """Alter the marker in the job's own output, so that it can't be taken for a frame."""
    return line.replace(MARK, MARK.replace("-", " "))


class FrameReader:
    """Reassembles updates from frames. Drops those that are damaged or name an unexpected file."""

    def __init__(self) -> None:
        self.parts: list[str] = []

    def read(self, line: str) -> FileUpdate | None:
        if not (frame := FRAME.search(line)):
            return None
        number, count = int(frame[1]), int(frame[2])
        if number != len(self.parts) + 1:
            self.parts = []
        if number == len(self.parts) + 1 and len(frame[3]) <= FRAME_CHARS:
            self.parts.append(frame[3])
        if len(self.parts) != count:
            return None
        packed, self.parts = "".join(self.parts), []
        with suppress(ValueError, TypeError, RecursionError, zlib.error):
            message = zlib.decompressobj().decompress(base64.b64decode(packed), MAX_UPDATE_BYTES)
            name, text, append = json.loads(message)
            if SYNCED_FILES.fullmatch(name) and isinstance(text, str):
                return FileUpdate(name, text, append is True)
        return None


class RunWatcher:
    """Watches a run's or a loop's folder on the node, and encodes what has changed as frames."""

    def __init__(self, out: Path, secrets: Sequence[str] = ()) -> None:
        self.out = out
        self.secrets = [to_json(secret)[1:-1] for secret in secrets]  # a tool's reply may hold one
        self.texts: dict[str, str] = {}  # the last text that was sent of each small file
        self.stamps: dict[Path, tuple[int, int]] = {}
        self.allowance, self.checked, self.sent = float(BURST), monotonic(), 0

    def poll(self) -> Iterator[tuple[FileUpdate, list[str]]]:
        now = monotonic()
        self.allowance = min(self.allowance + (now - self.checked) * RATE, BURST)
        self.checked = now
        for update in self._updates():
            lines = encode_frames(update)
            self.allowance -= (size := sum(map(len, lines)))
            self.sent += size
            yield update, lines

    def _updates(self) -> Iterator[FileUpdate]:
        if self.sent > RESEND_BYTES:
            yield from (FileUpdate(name, text) for name, text in self.texts.items())
            self.sent = 0
        runs = [self.out / name for name in RUN_FOLDERS]
        small = [run / n for run in runs for n in ("manifest.json", "config.yaml", "metrics.jsonl")]
        for file in filter(self._has_changed, [self.out / "loop.json", *small]):
            with suppress(OSError):
                yield from self._small_file_update(file)
        rollouts = [file for run in runs for file in run.glob("rollouts/*.jsonl")]
        # Evaluations first, then the newest: a fast run's older steps may never be sent.
        rollouts.sort(key=lambda file: (file.name[0] == "e", file.name), reverse=True)
        for file in rollouts:
            if self.allowance <= 0:
                break
            if SYNCED_FILES.fullmatch(self._name(file)) and self._has_changed(file):
                with suppress(OSError, ValueError):
                    text = _shorten_rollouts(file)
                    for secret in self.secrets:
                        text = text.replace(secret, HIDDEN)
                    yield FileUpdate(self._name(file), text)

    def _name(self, file: Path) -> str:
        return file.relative_to(self.out).as_posix()

    def _has_changed(self, file: Path) -> bool:
        try:
            found = file.stat()
        except OSError:
            return False
        previous, self.stamps[file] = self.stamps.get(file), (found.st_mtime_ns, found.st_size)
        return previous != self.stamps[file]

    def _small_file_update(self, file: Path) -> Iterator[FileUpdate]:
        name, text = self._name(file), file.read_text("utf-8", "replace")
        text = text[: text.rfind("\n") + 1]  # a row may be half written
        previous, self.texts[name] = self.texts.get(name), text
        if text != previous:
            grew = bool(previous) and text.startswith(previous or "")
            yield FileUpdate(name, text[len(previous or "") :] if grew else text, grew)


def _shorten_rollouts(file: Path) -> str:
    """A rollout file without its token ids, cut to the size limit after a whole group."""
    lines: list[str] = []
    size, group, whole = 0, None, 0
    with file.open("rb") as rows:
        for row in map(json.loads, rows):
            if row.get("group_id") != group:
                group, whole = row.get("group_id"), len(lines)
            line = to_json(row | {"turns": []}) + "\n"
            if (size := size + len(line)) > MAX_ROLLOUT_CHARS:
                return "".join(lines[: whole or None])
            lines.append(line)
    return "".join(lines)
