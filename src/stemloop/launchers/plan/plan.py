"""`plan`: check a job's GPU layout and estimate each GPU's memory, without loading a model."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

import psutil

from stemloop.backends import gpu_layout as layout
from stemloop.config_loader import load_config, validate
from stemloop.envs.env import Env
from stemloop.envs.graders.env import GraderEnv
from stemloop.envs.loading import BUILT_IN, load_built_in, with_default_env
from stemloop.errors import InputError
from stemloop.launchers.config import LaunchConfig, split_job_section
from stemloop.launchers.plan.devices import Device, local_cpu, parse_gpu
from stemloop.launchers.plan.memory import Batch
from stemloop.launchers.plan.model_shape import ModelShape
from stemloop.launchers.plan.read_shape import find_config_folder, read_heads, read_shape
from stemloop.launchers.plan.stages import Stage
from stemloop.model.config import BackendConfig
from stemloop.model.resolve import resolve_model
from stemloop.options import PlanOptions
from stemloop.recipes import loop_config
from stemloop.records import Json
from stemloop.runs.registry import parse_reference
from stemloop.serving.config import ServeConfig
from stemloop.train.config import GrpoConfig, SftConfig

ASSUMED_TOKENS = 4096  # an episode's length, if nothing in the config limits it

StageConfig = GrpoConfig | SftConfig | ServeConfig
TRAINING_STAGES: dict[str, type[StageConfig]] = {"sft": SftConfig, "grpo": GrpoConfig}


def plan(*, config: str | Path | None = None, **options: Unpack[PlanOptions]) -> Json:
    """Estimate the memory that each GPU needs, from the model's config.json alone.

    The options are those of the command that `job.command` names. `command`, `nodes` and `gpus` are
    short for keys of `job`, and `gpu` is a card's name or its size in GB. A layout that can't work
    raises InputError. If the estimate is too large, `fits` is False and the stage has a `fix`.
    """
    given: Json = dict(options)
    gpu = given.pop("gpu", None)
    given |= {f"job.{key}": given.pop(key) for key in ("command", "nodes", "gpus") if key in given}
    job, given = split_job_section(config, given)
    has_machines = bool({"nodes", "gpus"} & job.model_fields_set)
    planner = _Planner(job, has_machines, gpu, is_quick=False)
    stages = [_stage_to_json(stage) for stage in planner.stages(config, given)]
    fits = all(stage["fits"] for stage in stages)
    notes = list(dict.fromkeys(planner.notes))
    return {"command": job.command, "fits": fits, "stages": stages, "notes": notes}


def check_layout(values: Json, job: LaunchConfig) -> list[str]:
    """Refuse a layout that can't work on the job's machines, and return warnings.

    Uses neither the network nor torch. We don't know the platform's GPUs, so too little memory is
    only a warning.
    """
    planner = _Planner(job, True, None, is_quick=True)
    for stage in planner.stages(None, values):
        if stage.shape and stage.device.cuda and stage.excess:
            planner.notes.append(f"{stage.name} may not fit GPUs of 80 GB: {stage.suggest_fix()}")
    return list(dict.fromkeys(planner.notes))


@dataclass
class _Planner:
    """Builds the `Stage`s of a job from its config, and collects notes for the user."""

    job: LaunchConfig
    has_machines: bool  # otherwise the job gets as many GPUs as its backend asks for
    gpu: str | float | None
    is_quick: bool  # it then neither downloads a config nor builds a model
    notes: list[str] = field(default_factory=list)

    def stages(self, file: str | Path | None, options: Json) -> list[Stage]:
        found = []
        for name, config in self._load_configs(file, options).items():
            if config.backend.kind == "remote":
                self.notes.append("with backend.kind=remote, the server holds the model")
            elif not config.model:
                self.notes.append("this server only forwards calls, and holds no model")
            else:
                found.append(self._build_stage(name, config))
        return found

    def _load_configs(self, file: str | Path | None, options: Json) -> dict[str, StageConfig]:
        """Each stage's config. `data` and `out` don't affect memory, so they get placeholders."""
        match self.job.command:
            case "serve":
                return {"serve": load_config(ServeConfig, file, options)}
            case "sft":
                return {"sft": load_config(SftConfig, file, options | {"out": ".", "data": "."})}
            case "loop":
                loop = load_config(loop_config.LoopConfig, file, options | {"out": "."})
                model = {"model": loop.model or "@".join(parse_reference(loop.name))}
                return {
                    name: validate(kind, loop_config.with_placeholders(name, stage) | model, {})
                    for name, stage in loop_config.resolve_stage_options(loop, file, {}).items()
                    if (kind := TRAINING_STAGES.get(name))
                }
        try:
            return {"grpo": load_config(GrpoConfig, file, options | {"out": "."})}
        except InputError as error:
            if "command" in self.job.model_fields_set or "unknown option" not in str(error):
                raise
            raise InputError(f"{error} (for sft, loop or serve, set job.command)") from error

    def _build_stage(self, name: str, config: StageConfig) -> Stage:
        backend, gpus = self._fit_backend(name, config.backend)
        shape, heads = self._load_shape(config.model, config)
        grpo = config if isinstance(config, GrpoConfig) else None
        lora = None if isinstance(config, ServeConfig) else config.lora
        if shape and grpo and backend.engine != "stemloop":
            lora = shape.lora_for_engine(grpo.lora, backend.engine)
        stage = Stage(
            name,
            config.model,
            backend,
            lora,
            self._worst_batch(config, shape),
            shape,
            heads,
            self._choose_device(backend, name == "grpo"),
            gpus,
            max_staleness=grpo.max_staleness if grpo else 0,
            reference=bool(grpo and grpo.algo.kl),
            teacher=self._load_shape(grpo.teacher, config)[0] if grpo and grpo.teacher else None,
        )
        stage.check()
        if gpus and (idle := gpus - layout.gpus_needed(backend, stage.samples)):
            self.notes.append(f"{name} leaves {idle} of the job's {gpus} GPUs idle")
        if shape and not shape.why_plain and stage.memory.has_rough_activations:
            self.notes.append(f"the activations of {config.model} are a rough figure")
        if shape and backend.cpu_offload and stage.device.cuda:
            host = sum(stage.memory.training_state(stage.reference).values()) / 1e9
            self.notes.append(f"cpu_offload takes {host:.1f} GB of host memory for each rank")
        if isinstance(config, ServeConfig) and config.train:
            self.notes.append("training sessions are not counted: plan one as an sft job")
        return stage

    def _fit_backend(self, name: str, backend: BackendConfig) -> tuple[BackendConfig, int | None]:
        """The backend as it will run on the job's machines, and their number of GPUs."""
        job = self.job
        if name == "serve":  # one process, whatever the backend says
            backend = backend.model_copy(update={"workers": 1, "cpu_offload": False})
        elif self.has_machines:
            requested = backend.workers
            backend = layout.fit_to_nodes(backend, job.nodes, job.gpus, name == "grpo")
            if 1 < requested < backend.workers:
                note = f"the job starts {backend.workers} ranks, in place of backend.workers"
                self.notes.append(note)
        counted = self.has_machines and backend.device != "cpu"
        return backend, (job.nodes * job.gpus or None) if counted else None

    def _choose_device(self, backend: BackendConfig, samples: bool) -> Device:
        cuda = bool(self.job.gpus) and backend.device not in ("cpu", "mps")
        if self.gpu is None and not cuda:
            processes = math.ceil(layout.gpus_needed(backend, samples) / self.job.nodes)
            return local_cpu(psutil.virtual_memory().total / processes)
        card = parse_gpu("h100" if self.gpu is None else self.gpu)
        return card if cuda else local_cpu(card.size)

    def _load_shape(
        self, model: str, config: StageConfig
    ) -> tuple[ModelShape | None, tuple[int, int] | None]:
        """The model's shape and its heads, as far as they can be known."""
        folder, heads = find_config_folder(model, config.registry), None
        if not self.is_quick:
            folder = folder or resolve_model(model, registry=config.registry).root.folder
        try:
            if folder is None:
                raise InputError(f"the config.json of {model} is not on this machine")
            heads = read_heads(folder)
            shape = read_shape(folder, model, may_build=not self.is_quick)
        except InputError as error:
            if not self.is_quick:
                raise
            unchecked = "memory was" if heads else "heads and memory were"
            self.notes.append(f"{error}; so its {unchecked} not checked")
            return None, heads
        if shape.why_plain:
            self.notes.append(
                f"{model} takes the plain pass, for which the estimate is rough: {shape.why_plain}"
            )
        return shape, shape.heads

    def _worst_batch(self, config: StageConfig, shape: ModelShape | None) -> Batch:
        context = shape.context if shape else ASSUMED_TOKENS
        if isinstance(config, ServeConfig):
            longest = min(config.max_context or context, context, 2**20)
            return Batch(longest, config.max_queue, longest * config.max_queue)
        limit, shared = config.max_episode_tokens, 0
        if isinstance(config, GrpoConfig):
            name = with_default_env(config).env or ""
            other = GraderEnv if name.endswith(".json") else Env
            env = load_built_in(name) if name in BUILT_IN else other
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


def _stage_to_json(stage: Stage) -> Json:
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
        "model": stage.model,
        "parameters": stage.memory.shape.parameters,
        "trained": stage.memory.trained_params,
        "tokens": stage.batch.longest,
        "device": stage.device.name,
        "devices": layout.gpus_needed(stage.backend, stage.samples),
        "roles": roles,
        "fits": not stage.excess,
        "fix": stage.suggest_fix() if stage.excess else None,
    }
