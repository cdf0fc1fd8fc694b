"""TensorBoard: one event file in RUN/tensorboard."""

import textwrap
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.metadata import create_summary_metadata
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from stemloop.records import Json
from stemloop.runs.trackers.base import RunInfo, RunStatus, TrackerState, scalars
from stemloop.utils.files import to_json


class Adapter:
    """Rewrites the whole run on each start, so that steps redone after a resume are replaced."""

    def __init__(self, run_info: RunInfo, state: TrackerState) -> None:
        folder = run_info.folder / "tensorboard"
        folder.mkdir(exist_ok=True)
        for old in folder.glob("events.out.tfevents.*.stemloop"):
            old.unlink()
        state.metrics, state.samples, state.redone = {}, {}, []
        name = f"events.out.tfevents.{time.time():.6f}.stemloop"
        self.writer = RecordWriter((folder / name).open("wb"))
        self._write(Event(file_version="brain.Event:2"))
        self._text("config", 0, to_json(run_info.params, 2))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self.writer.write(event.SerializeToString())
        self.writer.flush()

    def _text(self, tag: str, step: int, text: str) -> None:
        # TensorBoard renders Markdown, but not inside an indented block.
        block = textwrap.indent("\n".join(text.splitlines()), "    ")
        tensor = make_tensor_proto(block.encode(errors="replace"))
        value = Summary.Value(tag=tag, tensor=tensor, metadata=create_summary_metadata(tag, ""))
        self._write(Event(step=step, summary=Summary(value=[value])))

    def log_metrics(self, rows: list[Json]) -> None:
        for row in rows:
            values = [Summary.Value(tag=tag, simple_value=x) for tag, x in scalars(row).items()]
            self._write(Event(step=row["step"], summary=Summary(value=values)))

    def log_samples(self, phase: str, step: int, samples: list[Json]) -> None:
        texts = (
            f"task {s['task']}, reward {s['reward']}\n{s['prompt']}\n{s['reply']}" for s in samples
        )
        self._text(f"{phase}/samples", step, "\n\n".join(texts))

    def log_model(self, folder: Path) -> None:
        """TensorBoard has no place for one."""

    def close(self, status: RunStatus) -> None:
        self.writer.close()
