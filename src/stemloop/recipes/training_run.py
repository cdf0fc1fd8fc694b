"""What `sft` and `grpo` share: opening the run folder, loading the model, and reporting."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stemloop.backends.factory import create_backend
from stemloop.model.resolve import resolve_model
from stemloop.records import Json, Task
from stemloop.runs.dataset_info import dataset_info
from stemloop.runs.health import Watch, warning_text
from stemloop.runs.outputs import access_of, restricted
from stemloop.runs.run_dir import RunWriter
from stemloop.runs.trackers.tracking import check_trackers, forget, tracking
from stemloop.train.config import TrainConfig
from stemloop.ui.dashboard.dashboard import background_dashboard, check_dashboard
from stemloop.utils.console import format_metrics

if TYPE_CHECKING:
    from stemloop.train.trainer import Method

log = logging.getLogger("stemloop")


class TrainingRun:
    """Use inside `locked`. Refuses a folder that holds another run."""

    def __init__(
        self,
        stack: ExitStack,
        config: TrainConfig,
        out: Path,
        kind: str,
        data: str | None,
        train: list[Task],
        held_out: list[Task],
        progress: Callable[[str], None],
        on_step: Callable[[Json], object] | None,
        teacher: str | None = None,
    ) -> None:
        self.config, self.progress, self.on_step = config, progress, on_step
        check_trackers(config.track, out)
        if config.dashboard:
            check_dashboard()
        self.writer, source = (
            RunWriter(out, kind),
            resolve_model(config.model, registry=config.registry),
        )
        self.teacher = resolve_model(teacher, registry=config.registry) if teacher else None
        self.backend = stack.enter_context(closing(create_backend(source, config, config.lora)))
        self.source = self.backend.source
        self._data = {
            "data": dataset_info(data, train),
            "eval_data": dataset_info(config.eval_data, held_out),
        }
        if self.writer.has_trained():
            self.writer.check_same(config.model_dump(), self._inputs())
        stack.enter_context(restricted(out, access_of([data, config.eval_data], out)))

    def _inputs(self) -> Json:
        # The fingerprint needs the weights, which a new run fetches only once all checks pass.
        sources = {"model": self.source, "teacher": self.teacher}
        earlier = self.writer.manifest.get("inputs", {})
        models = {key: s.described(earlier.get(key)) for key, s in sources.items() if s}
        return models | self._data

    def done(self, steps: int) -> bool:
        if done := self.writer.step >= steps and self.writer.finished():
            log.info("%s has already done %d steps", self.writer.path, self.writer.step)
            with tracking(self.config.track, self.writer.path):
                pass  # the trackers catch up
        return done

    def begin(
        self,
        tokenizer: Any,
        sizes: dict[str, tuple[int, int]],
        resolved: Json,
        code: Json | None = None,
    ) -> None:
        """Load the model. `sizes` says how many train and eval tasks fit, and of how many."""
        config, how = self.config, self.backend.load(tokenizer)
        counts = {name: kept for name, (kept, _) in sizes.items()}
        counts |= {f"{name}_too_long": read - kept for name, (kept, read) in sizes.items()}
        options = config.model_dump() | {"lr": config.peak_lr} | resolved
        if not self.writer.has_trained():
            forget(self.writer.path)
        self.writer.begin(options, self._inputs(), counts, self.source.root.fingerprint, code)
        noun = "conversations" if self.writer.kind == "sft" else "tasks"
        note = "training %s on %d %s, %d held out (%s)"
        log.info(note, config.model, counts["train"], noun, counts["eval"], how)
        if not counts["eval"]:
            note = "no held-out %s: pass --eval-data, or --set holdout=0.1, to measure progress"
            log.warning(note, noun)

    def run(self, method: "Method[Any]", steps: int) -> None:
        from stemloop.train.trainer import Trainer

        config, out = self.config, self.writer.path
        watch = Watch(config.model_dump())

        def examine(row: Json) -> None:
            for finding in watch.add(row):
                log.warning("%s", warning_text(finding))

        def report(row: Json) -> None:
            log.info("%-5s %2d/%d  %s", row["phase"], row["step"], steps, format_metrics(row))
            examine(row)
            if self.on_step and row["phase"] == "train":
                self.on_step(row)

        for earlier in self.writer.run.metrics:
            examine(earlier)
        with (
            background_dashboard(out) if config.dashboard else nullcontext(),
            tracking(config.track, out),
        ):
            Trainer(method, config, steps, self.writer, report, self.progress).run()
