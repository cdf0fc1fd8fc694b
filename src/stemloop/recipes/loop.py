"""`loop`: from traces to a promoted model, as one job that can be repeated."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from stemloop.backends.fsdp.backend import join_torchrun
from stemloop.data.curate.curate import curate
from stemloop.data.ingest.ingest import ingest
from stemloop.env_options import load_config_and_env
from stemloop.envs.env import Env
from stemloop.envs.holdout import drop_held_out
from stemloop.envs.loading import read_tasks
from stemloop.envs.source_hash import hash_sources
from stemloop.errors import InputError, StemloopError
from stemloop.evals.audit.audit import audit
from stemloop.evals.breakdown import assign_slices
from stemloop.evals.evaluate import evaluate
from stemloop.evals.gate import gate
from stemloop.evals.reply_store import read_stored_header
from stemloop.formats.traces import hash_tasks
from stemloop.model.resolve import resolve_model
from stemloop.options import LoopOptions
from stemloop.provenance import INCIDENTAL, Provenance
from stemloop.recipes.grpo import grpo, load_training_tasks
from stemloop.recipes.loop_config import (
    OBJECT_OPTIONS,
    STAGES,
    LoopConfig,
    decisive,
    resolve_stage_options,
    with_placeholders,
)
from stemloop.recipes.loop_state import LoopState, content_of, key_of
from stemloop.recipes.sft import sft
from stemloop.records import Json, Task
from stemloop.release.promote import alias_of, promote
from stemloop.runs.dataset_info import dataset_info
from stemloop.runs.outputs import access_of, locked, restricted
from stemloop.runs.registry import Registry, is_reference, parse
from stemloop.runs.run_dir import Run, provenance_of
from stemloop.train.config import GrpoConfig
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors
from stemloop.utils.files import read_json

log = logging.getLogger("stemloop")


def loop(*, config: str | Path | None = None, **options: Unpack[LoopOptions]) -> Json:
    """Run ingest, curate, audit, sft, grpo, eval, gate and promote, skipping what is up to date.

    `outcome` is "promoted", "hole" (the audit's), "fail" or "inconclusive" (the gate's), or
    "withdrawn" if this very model was promoted before and has been replaced since.
    """
    with show_progress(), translate_errors():
        settings, env = load_config_and_env(LoopConfig, config, options)
        join_torchrun(settings.backend)
        given = {k: v for k in OBJECT_OPTIONS if not isinstance(v := options.get(k), str | None)}
        each = resolve_stage_options(settings, config, given)
        registry, name = Registry(settings.registry), "@".join(alias_of(settings.name))
        registry.check_writable()
        if settings.model is None and registry.current(name) is None:
            raise InputError(f"{name} is not in {registry.path} yet; set `model`, the one to train")
        resolve_model(settings.model or name, registry=registry.path)
        if teacher := each.get("grpo", {}).get("teacher"):
            resolve_model(teacher, registry=registry.path)
        for source in filter(None, (settings.data, settings.eval_data)):
            read_tasks(env, source)
        if "-" in settings.traces:
            raise InputError("a loop can't read standard input again when it resumes; name a file")
        out = Path(settings.out).expanduser().resolve()
        for source in settings.traces:
            if out.is_relative_to(Path(source).expanduser().resolve()):
                raise InputError(f"{out} lies in {source}, and would be read as traces; move it")
        with locked(out):
            stages = LoopState(out)
            try:
                with restricted(
                    out, access_of([*settings.traces, settings.data, settings.eval_data], out)
                ):
                    result = Round(settings, each, env, stages, registry, name).run()
            except InputError:
                if stages.file.exists():
                    stages.save(training=False)  # more traces may be the cure
                raise
            stages.save(training=False, outcome=result["outcome"])
        blank: Json = {"out": str(out), "name": name, "version": None, "gate": None, "holes": []}
        return blank | result | {"stages": stages.shown}


@dataclass
class Round:
    config: LoopConfig
    options: dict[str, Json]
    env: Env
    stages: LoopState
    registry: Registry
    name: str

    def run(self) -> Json:
        folder = self.stages.path / "curate"
        report = self._curate(self._ingest())
        tasks = self.config.data or str(folder / "train_tasks.jsonl")
        held_out = self.config.eval_data or str(folder / "test_tasks.jsonl")
        if not (self.config.data or report["tasks"]["train"]):
            raise InputError(f"no trace gave a task to train on; {folder}/dropped.jsonl says why")
        if not (self.config.eval_data or report["tasks"]["test"]):
            raise InputError("too few traces to hold any out for the gate; set eval_data")
        own_tasks, gate_tasks = (read_tasks(self.env, source) for source in (tasks, held_out))
        hashes = [hash_tasks(own_tasks), hash_tasks(gate_tasks)]
        assign_slices(gate_tasks, self.options["eval"]["slices"])
        if self.config.data and "grpo" in self.options:  # curate has kept its own tasks apart
            _check_apart(own_tasks, gate_tasks, self.env, tasks, held_out)
        graders = {stage: self._grader(stage) for stage in ("grpo", "eval")}  # both must load
        if holes := self._audit(tasks, held_out, hashes):
            return {"outcome": "hole", "holes": holes}

        start = model = self._start(report["sha256"], hashes[0])
        self.stages.save(training=True, outcome=None)
        if report["train"]:
            curve = folder / "test.jsonl" if report["test"] else None
            model = self._train("sft", sft, model, folder / "train.jsonl", curve, report["sha256"])
        else:
            self._leave_out("sft", "no conversation to learn from")
        curve = folder / "test_tasks.jsonl" if report["tasks"]["test"] else None
        inputs = [hashes[0], report["sha256"], graders["grpo"]]
        if teacher := self.options.get("grpo", {}).get("teacher"):
            inputs.append(resolve_model(teacher, registry=self.registry.path).fingerprint)
        model = self._train("grpo", grpo, model, tasks, curve, inputs)
        if model is start:
            raise InputError(f"no trace is fit for sft; {folder}/dropped.jsonl says why")
        return self._decide(model, start, held_out)

    def _stage(
        self, name: str, inputs: object, work: Callable[[Path], Json], kept: bool = False
    ) -> Json:
        options = self.options[name]

        def announced(folder: Path) -> Json:
            log.info("== %s", name)
            return work(folder)

        key = self._key(name, inputs)
        return self.stages.run(name, key, announced, options.get("steps") or 0, kept)

    def _key(self, name: str, inputs: object) -> str:
        """More steps extend a run. Any other change makes a new one."""
        return key_of(inputs, decisive(self.options[name]), "steps" in self.options[name])

    def _leave_out(self, name: str, why: str = "turned off") -> None:
        self.stages.retire(name)
        self.stages.shown[name] = f"left out: {why}" if name in self.options else "left out"

    def _grader(self, stage: str) -> str:
        """A hash of the stage's environment and agent, their code included."""
        if stage not in self.options:
            return ""
        kind: Any = STAGES[stage][0]
        return key_of(
            hash_sources(
                load_config_and_env(kind, None, with_placeholders(stage, self.options[stage]))[1]
            )
        )

    def _ingest(self) -> Path:
        sources, state = self.config.traces, self.stages.state
        file = self.stages.path / "ingest" / "traces.jsonl"
        asked = key_of(sources, self.options["ingest"])
        if state.get("training") and state["sources"] == asked and file.exists():
            # A server keeps recording, and its new traces would start everything again.
            log.info("going on with the traces as they were when this round began")
            self.stages.shown["ingest"] = "unchanged"
            return file
        paths = [Path(source).expanduser() for source in sources]
        inputs = [content_of(path) if path.exists() else time.time() for path in paths]

        def work(folder: Path) -> Json:
            ingest(*sources, **self.options["ingest"], out=file)
            return {"sha256": content_of(file)}

        self._stage("ingest", inputs, work, kept=state.get("sources") == asked)
        self.stages.save(sources=asked)
        return file

    def _curate(self, traces: Path) -> Json:
        options, held_out = self.options["curate"], self.config.eval_data
        own = options.get("exclude") or []
        exclude = [*([own] if isinstance(own, str | Path) else own), *filter(None, [held_out])]
        named = [
            Path(each).expanduser() for each in (traces, *exclude, options.get("data")) if each
        ]
        inputs = [content_of(path) if path.is_file() else path for path in named]

        def work(folder: Path) -> Json:
            given: Json = options | {"exclude": exclude, "out": folder}
            report = curate(traces, **given)
            log.info("kept %d of %d traces", report["kept"], report["read"])
            return {key: report[key] for key in ("sha256", "train", "test", "tasks")}

        return self._stage(
            "curate", [inputs, self._grader("curate") if "env" in options else 0], work
        )

    def _audit(self, tasks: str, held_out: str, hashes: list[str]) -> list[str]:
        if "audit" not in self.options:
            self._leave_out("audit")
            return []

        def work(folder: Path) -> Json:
            where: Json = {"data": tasks, "eval_data": held_out, "out": folder / "report.json"}
            report = audit(**self.options["audit"] | where)
            for warning in report["warnings"]:
                log.warning("%s", warning)
            return {"holes": report["holes"]}

        return list(self._stage("audit", [hashes, self._grader("audit")], work)["holes"])

    def _start(self, *data: str) -> Json:
        """An alias is followed only when the data changes: this loop is what moves it."""
        key, pinned = key_of(self.config.model, self.name, data), self.stages.state.get("start")
        name = self.config.model or self.name
        if pinned and pinned["key"] == key and not self._rolled_back(pinned["name"], name):
            name = pinned["name"]
        source = resolve_model(name, registry=self.registry.path)
        self.stages.save(start={"key": key, "name": source.name})
        return {"name": source.name, "sha256": source.fingerprint}

    def _rolled_back(self, version: str, followed: str) -> bool:
        if not (is_reference(version) and is_reference(followed)):
            return False
        name, alias = parse(followed)
        stack = self.registry.entry(name).aliases.get(alias)
        return stack is not None and int(parse(version)[1]) not in stack

    def _train(
        self,
        name: str,
        train: Callable[..., Run],
        parent: Json,
        data: str | Path,
        curve: Path | None,
        inputs: object,
    ) -> Json:
        if name not in self.options:
            self._leave_out(name)
            return parent
        options, folder = self.options[name], self.stages.path / name
        held_out = {} if options.get("holdout") else {"eval_data": curve}
        given = held_out | options | {"model": parent["name"], "data": data, "out": folder}
        earlier = provenance_of(folder) if (folder / "config.yaml").exists() else None
        if earlier:  # it may know the same parent by an older form of hash
            stored = {"sha256": earlier.values["model"]}
            parent = resolve_model(parent["name"], registry=self.registry.path).described(stored)

        def work(folder: Path) -> Json:
            return {"sha256": resolve_model(str(train(**given).path)).fingerprint}

        inputs = [parent["sha256"], inputs]
        self.stages.adopt(
            name, self._key(name, inputs), lambda _: _is_run_of(earlier, given, parent)
        )
        result = self._stage(name, inputs, work)
        return result | {"name": str(self.stages.path / name)}

    def _decide(self, model: Json, start: Json, held_out: str) -> Json:
        current, earlier = self.registry.current(self.name), self.stages.state.get("promoted") or {}
        is_current = current is not None and current["sha256"] == model["sha256"]
        if is_current or earlier.get("model") == [self.name, model["sha256"]]:
            log.info("this model has been promoted before, so it is not evaluated or gated again")
            self.stages.shown |= dict.fromkeys(("eval", "baseline", "gate", "promote"), "unchanged")
            file = self.stages.path / "gate" / "gate.json"
            return {
                "outcome": "promoted" if is_current else "withdrawn",
                "version": current["version"] if current and is_current else None,
                "gate": read_json(file) if file.exists() else None,
            }
        rival = start
        if current:
            rival = {"name": self.registry.find(self.name)[0], "sha256": current["sha256"]}
        sides = [self._evaluate(*side, held_out) for side in (("eval", model), ("baseline", rival))]

        def work(folder: Path) -> Json:
            candidate, baseline = folder.with_name("eval"), folder.with_name("baseline")
            out = folder / "gate.json"
            return gate(**self.options["gate"], candidate=candidate, baseline=baseline, out=out)

        verdict = self._stage("gate", sides, work)
        if verdict["verdict"] != "pass":
            return {"outcome": verdict["verdict"], "gate": verdict}
        if self.registry.current(self.name) != current:
            raise StemloopError(f"{self.name} moved during the evaluation; repeat the command")
        evidence: Json = {"verdict": self.stages.path / "gate", "registry": self.registry.path}
        event = promote(model=model["name"], name=self.name, **evidence)
        self.stages.save(promoted={"model": [self.name, model["sha256"]]})
        self.stages.shown["promote"] = "done"
        return {"outcome": "promoted", "version": event["version"], "gate": verdict}

    def _evaluate(self, name: str, model: Json, held_out: str) -> Json:
        """`evaluate` reuses the replies that it can, and grades them again."""

        def work(folder: Path) -> Json:
            log.info("== %s", name)
            summary = evaluate(
                **self.options["eval"], model=model["name"], data=held_out, out=folder
            )
            return {"sha256": content_of(folder / "traces.jsonl"), "errors": summary["errors"]}

        stored = read_stored_header(self.stages.path / name)[0].get("model")
        source = resolve_model(model["name"], registry=self.registry.path)
        if stored and not source.matches(stored["sha256"]):
            self.stages.retire(name)
        return self.stages.repeat(name, work)


def _check_apart(train: list[Task], test: list[Task], env: Env, data: str, held_out: str) -> None:
    kept = {task.id for task in drop_held_out(train, test, env.episode is not None)}
    if shared := [task.id for task in train if task.id not in kept]:
        raise InputError(
            f"{len(shared)} tasks in {data}, such as {shared[0]!r}, are also among the gate's in "
            f"{held_out}; take them out of one of the two"
        )


def _is_run_of(stored: Provenance | None, options: Json, parent: Json) -> bool:
    """Would GRPO with these options make the run that has this provenance?"""
    settings, env = load_config_and_env(GrpoConfig, None, options)
    train, held_out = load_training_tasks(settings, env)
    inputs = {"model": parent, "data": dataset_info(settings.data, train)}
    inputs["eval_data"] = dataset_info(settings.eval_data, held_out)
    if settings.teacher:
        inputs["teacher"] = resolve_model(settings.teacher, registry=settings.registry).described()
    limit = settings.max_new_tokens or env.default_max_new_tokens
    resolved = settings.model_dump() | {"lr": settings.peak_lr, "max_new_tokens": limit}
    return bool(stored and not Provenance.of(resolved, inputs).changes_since(stored, ~INCIDENTAL))
