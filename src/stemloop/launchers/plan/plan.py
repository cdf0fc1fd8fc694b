"""`plan`: whether a job's layout can work, and the memory that each GPU needs. Loads no model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import psutil

from stemloop.backends import gpu_layout as layout
from stemloop.config import Section
from stemloop.config_loader import load_config, merge, nested, validate
from stemloop.envs.env import Env
from stemloop.envs.loading import BUILT_IN, load_built_in
from stemloop.errors import InputError
from stemloop.formats.yaml_config import read_yaml
from stemloop.launchers.config import LaunchConfig
from stemloop.launchers.plan.gpu_memory import read_card
from stemloop.launchers.plan.memory import Batch, Device
from stemloop.launchers.plan.model_shape import ModelShape, find_config_folder, read_shape
from stemloop.launchers.plan.stages import Stage
from stemloop.model.config import BackendConfig
from stemloop.model.resolve import resolve_model
from stemloop.options import PlanOptions
from stemloop.recipes.loop_config import LoopConfig
from stemloop.recipes.loop_options import STAGES, complete, stage_options
from stemloop.records import Json
from stemloop.runs.registry import parse
from stemloop.serving.config import ServeConfig
from stemloop.train.config import GrpoConfig, SftConfig

ASSUMED_TOKENS = 4096  # in an episode that nothing in the config bounds

Command = GrpoConfig | SftConfig | ServeConfig


class _File(Section):
    job: LaunchConfig = LaunchConfig()


def plan(*, config: str | Path | None = None, **options: Unpack[PlanOptions]) -> Json:
    """Estimate the memory on each GPU from the model's config.json, without its weights.

    Options are those of the command that `job.command` names; `command`, `nodes` and `gpus` are
    short for the keys of `job`, and `gpu` is a card's name or its gigabytes. A layout that can't
    work raises InputError. If the estimate is too large, `fits` is False and the stage has a `fix`.
    """
    gpu = options.pop("gpu", None)
    short = {key: options.pop(key) for key in ("command", "nodes", "gpus") if key in options}
    given = merge(_sections(options), {"job": short} if short else {})
    stored, origins = read_yaml(config) if config else ({}, {})
    asked = merge(_sections(stored), given).get("job")
    job = validate(_File, {} if asked is None else {"job": asked}, origins).job
    given.pop("job", None)
    sized = bool({"nodes", "gpus"} & job.model_fields_set)
    planner = _Planner(job, sized, gpu, fetch=True)
    stages = [_described(stage, model) for stage, model in planner.stages(config, given)]
    fits = all(stage["fits"] for stage in stages)
    return {"command": job.command, "fits": fits, "stages": stages, "notes": planner.noted()}


def check_layout(values: Json, job: LaunchConfig) -> list[str]:
    """Refuse a layout that can't work on the job's machines, and return notes on the rest.

    It never uses the network. The platform's card is unknown, so memory is only a note.
    """
    planner = _Planner(job, True, None, fetch=False)
    for stage, _ in planner.stages(None, values):
        if stage.shape and stage.device.cuda and stage.excess:
            planner.notes.append(f"{stage.name} may not fit GPUs of 80 GB: {stage.fix()}")
    return planner.noted()


def _sections(values: Mapping[str, Any]) -> Json:
    return merge({}, *(nested(key, value) for key, value in values.items()))


@dataclass
class _Planner:
    job: LaunchConfig
    sized: bool  # otherwise the job gets as many GPUs as its backend asks for
    gpu: str | float | None
    fetch: bool
    notes: list[str] = field(default_factory=list)

    def noted(self) -> list[str]:
        return list(dict.fromkeys(self.notes))

    def stages(self, file: str | Path | None, options: Json) -> list[tuple[Stage, str]]:
        found = []
        for name, config in self._commands(file, options).items():
            if config.backend.kind == "remote":
                self.notes.append("with backend.kind=remote, the server holds the model")
            else:
                found.append((self._stage(name, config), config.model))
        return found

    def _commands(self, file: str | Path | None, options: Json) -> dict[str, Command]:
        """Where data and results go has no bearing on memory, so those may be missing."""
        match self.job.command:
            case "serve":
                return {"serve": load_config(ServeConfig, file, options)}
            case "sft":
                return {"sft": load_config(SftConfig, file, options | {"out": ".", "data": "."})}
            case "loop":
                loop = load_config(LoopConfig, file, options | {"out": "."})
                model = {"model": loop.model or "@".join(parse(loop.name))}
                each = (
                    (name, validate(STAGES[name][0], complete(name, own) | model, {}))
                    for name, own in stage_options(loop, file, {}).items()
                    if name in ("sft", "grpo")
                )
                return {name: own for name, own in each if isinstance(own, Command)}
        try:
            return {"grpo": load_config(GrpoConfig, file, options | {"out": "."})}
        except InputError as error:
            if "command" in self.job.model_fields_set or "unknown option" not in str(error):
                raise
            raise InputError(f"{error} (for sft, loop or serve, set job.command)") from error

    def _stage(self, name: str, config: Command) -> Stage:
        backend, gpus = self._placed(name, config.backend)
        shape, grpo = self._shape(config.model, config), isinstance(config, GrpoConfig) and config
        stage = Stage(
            name,
            backend,
            None if isinstance(config, ServeConfig) else config.lora,
            self._batch(config, shape),
            shape,
            self._device(backend, name == "grpo"),
            gpus,
            max_staleness=grpo.max_staleness if grpo else 0,
            reference=bool(grpo and grpo.algo.kl),
            teacher=self._shape(grpo.teacher, config) if grpo and grpo.teacher else None,
        )
        stage.check()
        if gpus and (idle := gpus - layout.gpus_needed(backend, stage.samples)):
            self.notes.append(f"{name} leaves {idle} of the job's {gpus} GPUs idle")
        if shape and backend.cpu_offload and stage.device.cuda:
            host = sum(stage.memory.state(stage.reference).values()) / 1e9
            self.notes.append(f"cpu_offload takes {host:.1f} GB of host memory for each rank")
        if isinstance(config, ServeConfig) and config.train:
            self.notes.append("training sessions are not counted: plan one as an sft job")
        return stage

    def _placed(self, name: str, backend: BackendConfig) -> tuple[BackendConfig, int | None]:
        job = self.job
        if name == "serve":  # one process, whatever the backend says
            backend = backend.model_copy(update={"workers": 1, "cpu_offload": False})
        elif self.sized:
            asked = backend.workers
            backend = layout.fit_to_nodes(backend, job.nodes, job.gpus, name == "grpo")
            if 1 < asked < backend.workers:
                note = f"the job starts {backend.workers} ranks, in place of backend.workers"
                self.notes.append(note)
        counted = self.sized and backend.device != "cpu"
        return backend, (job.nodes * job.gpus or None) if counted else None

    def _device(self, backend: BackendConfig, samples: bool) -> Device:
        cuda = bool(self.job.gpus) and backend.device not in ("cpu", "mps")
        if self.gpu is None and not cuda:
            processes = math.ceil(layout.gpus_needed(backend, samples) / self.job.nodes)
            return Device("cpu", psutil.virtual_memory().total / processes, False)
        card = read_card("h100" if self.gpu is None else self.gpu)
        return card if cuda else replace(card, name="cpu", cuda=False)

    def _shape(self, model: str, config: Command) -> ModelShape | None:
        folder = find_config_folder(model, config.registry)
        if self.fetch:
            shape = read_shape(
                folder or resolve_model(model, registry=config.registry).root.folder, model
            )
        else:
            try:
                if folder is None:
                    raise InputError(f"the config.json of {model} is not on this machine")
                shape = read_shape(folder, model)
            except InputError as error:
                self.notes.append(f"{error}; so its heads and memory were not checked")
                return None
        if not shape.exact:
            self.notes.append(
                f"{model} ({shape.family}) is counted as if its layers were Llama's"
                f"{', with experts' * bool(shape.experts)}: the estimate is loose"
            )
        return shape

    def _batch(self, config: Command, shape: ModelShape | None) -> Batch:
        context = shape.context if shape else ASSUMED_TOKENS
        if isinstance(config, ServeConfig):
            longest = min(config.max_context or context, context, 2**20)
            return Batch(longest, config.max_queue, longest * config.max_queue)
        limit, shared = config.max_episode_tokens, 0
        if isinstance(config, GrpoConfig):
            env = load_built_in(config.env) if config.env and config.env in BUILT_IN else Env
            limit, reply = limit or env.default_max_episode_tokens, config.max_new_tokens
            groups, size = config.prompts_per_step, config.group_size
            shared = config.max_prompt_tokens or 0
            if shared and not limit:
                limit = shared + (reply or env.default_max_new_tokens) * (config.max_turns or 1)
        else:
            groups, size = config.batch_size, 1
        if shape and not limit and context > ASSUMED_TOKENS:
            self.notes.append(
                f"episodes of up to {ASSUMED_TOKENS} tokens are assumed, and longer ones take "
                "more memory: set max_episode_tokens"
            )
        longest = min(limit or ASSUMED_TOKENS, context)
        shared = min(shared, longest - 1)
        return Batch(longest, groups * size, groups * (shared + size * (longest - shared)))


def _described(stage: Stage, model: str) -> Json:
    def gigabytes(size: float) -> float:
        return round(size / 1e9, 3)

    roles = [
        {
            "role": role.name,
            "count": role.count,
            "gigabytes": gigabytes(sum(role.parts.values())),
            "limit": gigabytes(role.limit),
            "parts": {name: gigabytes(size) for name, size in role.parts.items() if size},
        }
        for role in stage.roles
    ]
    return {
        "stage": stage.name,
        "model": model,
        "parameters": stage.memory.shape.parameters,
        "trained": stage.memory.trained,
        "tokens": stage.batch.longest,
        "device": stage.device.name,
        "devices": layout.gpus_needed(stage.backend, stage.samples),
        "roles": roles,
        "fits": not stage.excess,
        "fix": stage.fix() if stage.excess else None,
    }
