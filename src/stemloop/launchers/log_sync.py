"""A run folder, carried to the laptop in the job's log: the one channel that every platform has.

A message is a file's name and text, compressed, and cut into lines of `MARK PART/PARTS BASE64`.
"""

import base64
import json
import re
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stemloop.utils.files import to_json
from stemloop.utils.secrets import HIDDEN

MARK = "::stemloop-mirror-1::"
FRAME = re.compile(rf"{MARK} (\d{{1,5}})/(\d{{1,5}}) ([A-Za-z0-9+/=]+)\s*$")
NAMES = re.compile(
    r"loop\.json|((sft|grpo)/)?"
    r"(config\.yaml|manifest\.json|metrics\.jsonl|rollouts/(train|eval)-[0-9]{6,9}\.jsonl)"
)
LINE = 8000  # container runtimes cut longer lines at 16 KB
RATE, BURST = 2048, 2**20  # bytes of log a second that rollouts may take, and at once
REPEAT = 2**22  # a rotated log loses its start, so after this many bytes the small files go again
MAX_ROLLOUTS, MAX_MESSAGE = 2**20, 2**26


@dataclass(frozen=True)
class Update:
    name: str
    text: str
    append: bool = False


def frames(update: Update) -> list[str]:
    message = json.dumps([update.name, update.text, update.append]).encode()
    packed = base64.b64encode(zlib.compress(message)).decode()
    parts = [packed[start : start + LINE] for start in range(0, len(packed), LINE)]
    return [f"{MARK} {number}/{len(parts)} {part}" for number, part in enumerate(parts, 1)]


def defused(line: str) -> str:
    """What a job prints is never taken for a frame."""
    return line.replace(MARK, MARK.replace("-", " "))


class Reader:
    """Puts frames together. It drops whatever is damaged, or names any other file than a run's."""

    def __init__(self) -> None:
        self.parts: list[str] = []

    def read(self, line: str) -> Update | None:
        if not (frame := FRAME.search(line)):
            return None
        number, count = int(frame[1]), int(frame[2])
        if number != len(self.parts) + 1:
            self.parts = []
        if number == len(self.parts) + 1 and len(frame[3]) <= LINE:
            self.parts.append(frame[3])
        if len(self.parts) != count:
            return None
        packed, self.parts = "".join(self.parts), []
        with suppress(ValueError, TypeError, RecursionError, zlib.error):
            message = zlib.decompressobj().decompress(base64.b64decode(packed), MAX_MESSAGE)
            name, text, append = json.loads(message)
            if NAMES.fullmatch(name) and isinstance(text, str):
                return Update(name, text, append is True)
        return None


class Watcher:
    """Turns what has changed in a run's or a loop's folder into frames."""

    def __init__(
        self, out: Path, clock: Callable[[], float] = time.monotonic, secrets: Sequence[str] = ()
    ) -> None:
        self.out, self.clock = out, clock
        self.secrets = [to_json(secret)[1:-1] for secret in secrets]  # a tool's reply may hold one
        self.texts: dict[str, str] = {}  # the small files, as they were last sent
        self.stamps: dict[Path, tuple[int, int]] = {}
        self.allowance, self.checked, self.sent = float(BURST), clock(), 0

    def poll(self) -> Iterator[tuple[Update, list[str]]]:
        now = self.clock()
        self.allowance = min(self.allowance + (now - self.checked) * RATE, BURST)
        self.checked = now
        for update in self._updates():
            lines = frames(update)
            self.allowance -= (size := sum(map(len, lines)))
            self.sent += size
            yield update, lines

    def _updates(self) -> Iterator[Update]:
        if self.sent > REPEAT:
            yield from (Update(name, text) for name, text in self.texts.items())
            self.sent = 0
        runs = (self.out, self.out / "sft", self.out / "grpo")
        small = [run / n for run in runs for n in ("manifest.json", "config.yaml", "metrics.jsonl")]
        for file in filter(self._changed, [self.out / "loop.json", *small]):
            with suppress(OSError):
                yield from self._small(file)
        rollouts = [file for run in runs for file in run.glob("rollouts/*.jsonl")]
        # Evaluations first, then the newest: a fast run's older steps wait, perhaps for good.
        rollouts.sort(key=lambda file: (file.name[0] == "e", file.name), reverse=True)
        for file in rollouts:
            if self.allowance <= 0:
                break
            if NAMES.fullmatch(self._name(file)) and self._changed(file):
                with suppress(OSError, ValueError):
                    text = _readable(file)
                    for secret in self.secrets:
                        text = text.replace(secret, HIDDEN)
                    yield Update(self._name(file), text)

    def _name(self, file: Path) -> str:
        return file.relative_to(self.out).as_posix()

    def _changed(self, file: Path) -> bool:
        try:
            found = file.stat()
        except OSError:
            return False
        was, self.stamps[file] = self.stamps.get(file), (found.st_mtime_ns, found.st_size)
        return was != self.stamps[file]

    def _small(self, file: Path) -> Iterator[Update]:
        name, text = self._name(file), file.read_text("utf-8", "replace")
        text = text[: text.rfind("\n") + 1]  # a row may be half written
        was, self.texts[name] = self.texts.get(name), text
        if text != was:
            grew = bool(was) and text.startswith(was or "")
            yield Update(name, text[len(was or "") :] if grew else text, grew)


def _readable(file: Path) -> str:
    """The first traces, in whole groups where they fit, without their token ids."""
    lines: list[str] = []
    size, group, whole = 0, None, 0
    with file.open("rb") as rows:
        for row in map(json.loads, rows):
            if row.get("group_id") != group:
                group, whole = row.get("group_id"), len(lines)
            line = to_json(row | {"turns": []}) + "\n"
            if (size := size + len(line)) > MAX_ROLLOUTS:
                return "".join(lines[: whole or None])
            lines.append(line)
    return "".join(lines)
