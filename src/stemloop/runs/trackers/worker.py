"""The process that follows a run folder and uploads what is new to one tracker.

Standard input brings its settings, and later the status with which training ended. If it fails, it
writes one line to standard output. It exits with 0 only if the tracker has everything.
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
from typing import BinaryIO, cast, get_args

from filelock import FileLock

from stemloop.errors import first_line
from stemloop.provenance import flatten_config
from stemloop.records import Json
from stemloop.runs.rollouts import format_transcript, pick_samples, rollout_file
from stemloop.runs.run_dir import Run
from stemloop.runs.trackers.base import RunInfo, RunStatus, Tracker, TrackerState, state_file
from stemloop.runs.trackers.config import TrackConfig
from stemloop.utils.retry import RetryPolicy
from stemloop.utils.secrets import redact, scrub

POLL_SECONDS = 0.5
RETRY = RetryPolicy(retries=math.inf, max_wait=30)
SAMPLE_EVERY, SAMPLE_CHARS = 10, 20_000


class Uploader:
    """Tails metrics.jsonl. It needs no queue: whatever the tracker lacks is still in that file."""

    def __init__(self, name: str, run: Run, track: TrackConfig, start: int) -> None:
        self.name, self.run, self.track = name, run, track
        self.start: int | None = start  # the step that training resumes after; None once saved
        self.file = state_file(run.path, name)
        self.ended = threading.Event()
        self.status: RunStatus = "KILLED"
        self.last_progress = time.monotonic()  # when a call last returned

    def upload(self, report: Callable[[Exception], None]) -> bool:
        """Upload until training ends, retrying failures. After the end it retries only once."""

        def attempt() -> bool:
            is_last = self.ended.is_set()
            try:
                self._copy()
            except Exception as error:
                self.last_progress = math.inf  # waiting to retry doesn't count as being stuck
                report(error)
                if is_last:
                    return False
                raise
            return True

        return RETRY.retrying(on=Exception, sleep=self.ended.wait)(attempt)

    def _copy(self) -> None:
        self.state = state = TrackerState.read(self.file)
        if self.start is not None:
            state.rewind(self.start)
        self._save_state()
        self.start = None
        tracker, offset = self._open(), 0
        self._save_state()
        while True:
            is_last = self.ended.is_set()
            with (self.run.path / "metrics.jsonl").open("rb") as file:
                file.seek(offset)
                lines = [line for line in file if line.endswith(b"\n")]
            offset += sum(map(len, lines))
            self._send(tracker, [json.loads(line) for line in lines if line.strip()])
            self.last_progress = time.monotonic()
            if is_last:
                break
            self.ended.wait(POLL_SECONDS)
        if self.status == "FINISHED" and self.track.model:
            step = json.loads((self.run.model / "state.json").read_bytes())["step"]
            if step != state.model:
                tracker.log_model(self.run.model)
                state.model = step
        tracker.close(self.status)
        self._save_state()

    def _open(self) -> Tracker:
        options = flatten_config(redact(self.run.config))
        params = {key: value for key, value in options.items() if not key.startswith("track.")}
        name = self.track.name or self.run.path.name
        module = importlib.import_module(f"stemloop.runs.trackers.to_{self.name}")
        run_info = RunInfo(self.run.path, name, self.track.project, params)
        tracker: Tracker = module.Adapter(run_info, self.state)
        return tracker

    def _send(self, tracker: Tracker, rows: list[Json]) -> None:
        """Metrics go first, so that an artifact store that is down does not hold them up."""
        state = self.state
        if new := [row for row in rows if row["step"] > state.metrics.get(row["phase"], -1)]:
            tracker.log_metrics(new)
            state.metrics |= {row["phase"]: row["step"] for row in new}
            self._save_state()
        for phase, step in ((row["phase"], row["step"]) for row in rows):
            due = self.track.samples and (phase == "eval" or step % SAMPLE_EVERY == 0)
            if due and step > state.samples.get(phase, -1):
                file = rollout_file(self.run.path, phase, step)
                if found := pick_samples(file, self.track.samples):
                    tracker.log_samples(phase, step, [_format_sample(trace) for trace in found])
                state.samples[phase] = step
                self._save_state()

    def _save_state(self) -> None:
        self.state.write(self.file)
        self.last_progress = time.monotonic()

    def watch_trainer(self) -> None:
        """Wait until training ends or is killed. Then exit if the upload is stuck or too slow."""
        line = sys.stdin.readline().strip()
        self.status = cast(RunStatus, line) if line in get_args(RunStatus) else "KILLED"
        self.ended.set()
        end = time.monotonic()
        while time.monotonic() < min(end, self.last_progress) + self.track.wait:
            time.sleep(0.1)
        os._exit(1)


def _format_sample(trace: Json) -> Json:
    def text(messages: list[Json]) -> str:
        return scrub(format_transcript(messages))[-SAMPLE_CHARS:].encode(errors="replace").decode()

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
    pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    request = json.loads(sys.stdin.readline())
    run, track = Run(Path(request["run"])), TrackConfig(**request["track"])
    uploader = Uploader(request["name"], run, track, request["start"])
    threading.Thread(target=uploader.watch_trainer, daemon=True).start()
    uploader.file.parent.mkdir(exist_ok=True)
    with FileLock(uploader.file.with_suffix(".lock")):  # a killed run's worker may still run
        done = uploader.upload(partial(_report, pipe))
    sys.exit(not done)


def _report(pipe: BinaryIO, error: Exception) -> None:
    if not pipe.closed:
        with suppress(OSError), pipe:
            pipe.write(scrub(first_line(error)).encode(errors="replace") + b"\n")


if __name__ == "__main__":
    main()
