"""What `sft` and `grpo` share: the held-out split, the run folder, the model, and reporting."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

from stemloop.backends.factory import create_backend, uses_gpus
from stemloop.backends.fsdp.backend import run_with_restarts
from stemloop.envs.holdout import drop_held_out, split_holdout
from stemloop.model.resolve import resolve_model
from stemloop.records import Json, Task
from stemloop.rollout.rollouts import Progress
from stemloop.runs.dataset_info import dataset_info
from stemloop.runs.health import HealthMonitor, format_finding
from stemloop.runs.outputs import access_of, locked, restricted
from stemloop.runs.run_dir import DATA_RULES, Run, RunWriter, data_rules_of, list_checkpoints
from stemloop.runs.trackers.tracking import check_trackers, reset_trackers, tracking
from stemloop.train.config import GrpoConfig, SftConfig
from stemloop.train.trainer import Algorithm, Splits, Trainer
from stemloop.ui.dashboard.dashboard import background_dashboard, check_dashboard
from stemloop.utils.console import format_metrics

log = logging.getLogger("stemloop")

RunConfig = GrpoConfig | SftConfig
OnStep = Callable[[Json], object]


def uses_old_rules(config: RunConfig) -> bool:
    """Whether the run began under older data rules. It must resume on the same tasks."""
    return data_rules_of(Path(config.out).expanduser()) < DATA_RULES


def split_tasks(
    config: RunConfig, train: list[Task], held_out: list[Task], by_fields: bool = False
) -> Splits[Task]:
    """Keep held-out prompts out of training, unless one file is named for both.

    With `by_fields`, tasks with the same prompt still differ if any other field does.
    """
    by_prompt = not uses_old_rules(config)
    if config.holdout:
        return Splits(*split_holdout(train, config.holdout, by_fields, by_prompt))
    if config.eval_data and config.eval_data == config.data:
        log.warning("eval_data is data, so the evaluations measure what is trained on")
    elif held_out and by_prompt:
        train = drop_held_out(train, held_out, by_fields)
    return Splits(train, held_out)


def run_training(
    config: RunConfig, tasks: Splits[Task], train: Callable[["TrainingRun"], None]
) -> Run:
    """Lock the run folder and call `train`, again each time that a learner rank dies."""

    def attempt() -> None:
        with ExitStack() as stack:
            train(TrainingRun(config, tasks, stack))

    with locked(out := Path(config.out).expanduser()):
        run_with_restarts(config.backend, attempt)
    return Run(out)


def _in_float32_on_cpus(config: RunConfig) -> RunConfig:
    backend = config.backend
    if backend.dtype != "auto" or backend.kind == "remote" or uses_gpus(backend):
        return config
    return config.model_copy(update={"backend": backend.model_copy(update={"dtype": "float32"})})


class TrainingRun:
    """A run folder and its backend, which `stack` closes. Refuses a folder with another run."""

    def __init__(self, config: RunConfig, tasks: Splits[Task], stack: ExitStack) -> None:
        self.config, out = config, Path(config.out).expanduser()
        check_trackers(config.track, out)
        if config.dashboard:
            check_dashboard()
        self.writer = RunWriter(out, "grpo" if isinstance(config, GrpoConfig) else "sft")
        source = resolve_model(config.model, registry=config.registry)
        if self.writer.step:
            source = source.resuming(list_checkpoints(out)[self.writer.step])
        teacher = config.teacher if isinstance(config, GrpoConfig) else None
        self.teacher = resolve_model(teacher, registry=config.registry) if teacher else None
        own = _in_float32_on_cpus(config) if self.writer.dtype_rules == 1 else config
        self.backend = stack.enter_context(closing(create_backend(source, own, config.lora)))
        self.source, self._tasks = self.backend.source, tasks
        self._data = {
            "data": dataset_info(config.data, tasks.train),
            "eval_data": dataset_info(config.eval_data, tasks.held_out),
        }
        if self.writer.has_trained():
            self.writer.check_same(config.model_dump(), self._inputs())
        stack.enter_context(restricted(out, access_of([config.data, config.eval_data], out)))

    def is_finished(self, steps: int) -> bool:
        if finished := self.writer.step >= steps and self.writer.finished():
            log.info("%s has already done %d steps", self.writer.path, self.writer.step)
            with tracking(self.config.track, self.writer.path):
                pass  # lets the trackers catch up
        return finished

    def begin(
        self, tokenizer: Any, kept: Splits[Any], resolved: Json, code: Json | None = None
    ) -> None:
        """Load the model, and write the run's config and manifest.

        `kept` is the data that fits the model, and `resolved` has defaults that were worked out.
        """
        config, placement = self.config, self.backend.load(tokenizer)
        counts = {
            "train": len(kept.train),
            "eval": len(kept.held_out),
            "train_too_long": len(self._tasks.train) - len(kept.train),
            "eval_too_long": len(self._tasks.held_out[: config.eval_limit]) - len(kept.held_out),
        }
        options = config.model_dump() | {"lr": config.peak_lr} | resolved
        if not self.writer.has_trained():
            reset_trackers(self.writer.path)
        self.writer.begin(options, self._inputs(), counts, self.source.root.fingerprint, code)
        noun = "conversations" if self.writer.kind == "sft" else "tasks"
        message = "training %s on %d %s, %d held out (%s)"
        log.info(message, config.model, counts["train"], noun, counts["eval"], placement)
        if not kept.held_out:
            message = "no held-out %s: pass --eval-data, or --set holdout=0.1, to measure progress"
            log.warning(message, noun)

    def train(
        self, algorithm: Algorithm, steps: int, progress: Progress, on_step: OnStep | None
    ) -> None:
        config, out = self.config, self.writer.path
        watch = HealthMonitor(config.model_dump())

        def check_health(row: Json) -> None:
            for finding in watch.add(row):
                log.warning("%s", format_finding(finding))

        def report(row: Json) -> None:
            log.info("%-5s %2d/%d  %s", row["phase"], row["step"], steps, format_metrics(row))
            check_health(row)
            if on_step and row["phase"] == "train":
                on_step(row)

        for earlier in self.writer.run.metrics:
            check_health(earlier)
        dashboard = background_dashboard(out) if config.dashboard else nullcontext()
        with dashboard, tracking(config.track, out):
            Trainer(algorithm, config, steps, self.writer, report, progress).run()

    def _inputs(self) -> Json:
        # A fingerprint needs the weights, which a new run fetches only once all checks pass.
        sources = {"model": self.source, "teacher": self.teacher}
        earlier = self.writer.manifest.inputs
        models = {key: s.describe(earlier.get(key)) for key, s in sources.items() if s}
        return models | self._data
