"""The process that follows a run folder and copies what is new to one tracker.

It reads its orders from standard input, and later how training ended. It writes one line to
standard output if it fails, and exits with 0 only if the tracker has everything.
"""

import importlib
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from stemloop.errors import first_line
from stemloop.provenance import flatten_config
from stemloop.records import Json
from stemloop.runs.rollouts import rollout_file, samples, transcript
from stemloop.runs.run_dir import Run
from stemloop.runs.trackers.base import Ending, Ledger, Subject, Tracker, ledger_file
from stemloop.runs.trackers.config import TrackConfig
from stemloop.utils.secrets import redact, scrub

POLL_SECONDS, LONGEST_PAUSE = 0.5, 30.0
SAMPLE_EVERY, SAMPLE_CHARS = 10, 20_000


class Follower:
    """metrics.jsonl is the queue: whatever the tracker lacks is still there."""

    def __init__(self, name: str, run: Run, track: TrackConfig, start: int) -> None:
        self.name, self.run, self.track = name, run, track
        self.start: int | None = start  # the step that this attempt goes on from, until noted
        self.file = ledger_file(run.path, name)
        self.ended = threading.Event()
        self.ending: Ending = "KILLED"
        self.moved = time.monotonic()  # when a call last came back

    def follow(self, complain: Callable[[Exception], None]) -> bool:
        """Until training has ended. After that, a failure gets one more try."""
        pause = POLL_SECONDS
        while True:
            last = self.ended.is_set()
            try:
                self._copy()
                return True
            except Exception as error:
                self.moved = math.inf  # resting, not stuck
                complain(error)
            if last:
                return False
            self.ended.wait(pause := min(2 * pause, LONGEST_PAUSE))

    def _copy(self) -> None:
        self.ledger = ledger = Ledger.read(self.file)
        if self.start is not None:
            ledger.rewind(self.start)
        self._keep()
        self.start = None
        tracker, offset = self._open(), 0
        self._keep()
        while True:
            last = self.ended.is_set()
            with (self.run.path / "metrics.jsonl").open("rb") as file:
                file.seek(offset)
                lines = [line for line in file if line.endswith(b"\n")]
            offset += sum(map(len, lines))
            self._send(tracker, [json.loads(line) for line in lines if line.strip()])
            self.moved = time.monotonic()
            if last:
                break
            self.ended.wait(POLL_SECONDS)
        if self.ending == "FINISHED" and self.track.model:
            step = json.loads((self.run.model / "state.json").read_bytes())["step"]
            if step != ledger.model:
                tracker.log_model(self.run.model)
                ledger.model = step
        tracker.close(self.ending)
        self._keep()

    def _open(self) -> Tracker:
        params = {
            k: v
            for k, v in flatten_config(redact(self.run.config)).items()
            if not k.startswith("track.")
        }
        name = self.track.name or self.run.path.name
        module = importlib.import_module(f"stemloop.runs.trackers.to_{self.name}")
        subject = Subject(self.run.path, name, self.track.project, params)
        tracker: Tracker = module.Adapter(subject, self.ledger)
        return tracker

    def _send(self, tracker: Tracker, rows: list[Json]) -> None:
        """Metrics go first, so that an artifact store that is down does not hold them up."""
        ledger = self.ledger
        if new := [row for row in rows if row["step"] > ledger.metrics.get(row["phase"], -1)]:
            tracker.log_metrics(new)
            ledger.metrics |= {row["phase"]: row["step"] for row in new}
            self._keep()
        for phase, step in ((row["phase"], row["step"]) for row in rows):
            due = self.track.samples and (phase == "eval" or step % SAMPLE_EVERY == 0)
            if due and step > ledger.samples.get(phase, -1):
                if found := samples(rollout_file(self.run.path, phase, step), self.track.samples):
                    tracker.log_samples(phase, step, [_shown(trace) for trace in found])
                ledger.samples[phase] = step
                self._keep()

    def _keep(self) -> None:
        self.ledger.write(self.file)
        self.moved = time.monotonic()

    def await_the_end(self) -> None:
        """Also ends a process whose trainer was killed, and one that has long been stuck."""
        told = sys.stdin.readline().strip()
        self.ending = (
            "FINISHED" if told == "FINISHED" else "FAILED" if told == "FAILED" else "KILLED"
        )
        self.ended.set()
        end = time.monotonic()
        while time.monotonic() < min(end, self.moved) + self.track.wait:
            time.sleep(0.1)
        os._exit(1)


def _shown(trace: Json) -> Json:
    def text(messages: list[Json]) -> str:
        return scrub(transcript(messages))[-SAMPLE_CHARS:].encode(errors="replace").decode()

    messages, start = trace["messages"], trace["start"]
    return {
        "task": scrub(str(trace["task_id"])),
        "prompt": text(messages[:start]),
        "reply": text(messages[start:]),
        **{key: trace[key] for key in ("reward", "passed", "status")},
        "scores": json.dumps(trace["scores"]),
    }


def main() -> None:
    # The trackers' libraries print; only our own line may reach the trainer.
    notes = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    orders = json.loads(sys.stdin.readline())
    run, track = Run(Path(orders["run"])), TrackConfig(**orders["track"])
    follower = Follower(orders["name"], run, track, orders["start"])
    threading.Thread(target=follower.await_the_end, daemon=True).start()
    follower.file.parent.mkdir(exist_ok=True)
    with FileLock(follower.file.with_suffix(".lock")):  # a killed run's worker may still be at it
        done = follower.follow(partial(_complain, notes))
    sys.exit(not done)


def _complain(notes: BinaryIO, error: Exception) -> None:
    if not notes.closed:
        with suppress(OSError), notes:
            notes.write(scrub(first_line(error)).encode(errors="replace") + b"\n")


if __name__ == "__main__":
    main()
