"""From a config to a JobSpec: all the checks that need no cluster."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stemloop.config import Section
from stemloop.config_loader import load_config, merge, nested, validate
from stemloop.envs.config import EnvConfig
from stemloop.envs.loading import load_env, read_tasks
from stemloop.errors import InputError
from stemloop.formats import originals
from stemloop.formats.readers import read_rows
from stemloop.formats.yaml_config import read_yaml
from stemloop.launchers import bundle, job_records, layout, secret_checks
from stemloop.launchers.config import LaunchConfig
from stemloop.launchers.packing import STAGES, Packer
from stemloop.launchers.plan.plan import check_layout
from stemloop.launchers.spec import SERVE_PORT, JobSpec
from stemloop.model.config import BackendConfig
from stemloop.recipes.loop_config import LoopConfig
from stemloop.recipes.loop_options import OBJECTS, stage_options
from stemloop.records import Json
from stemloop.runs.registry import Registry, is_reference
from stemloop.serving.config import SamplingSettings, ServeConfig
from stemloop.train.config import GrpoConfig, SftConfig

log = logging.getLogger("stemloop")

KINDS: dict[str, type[Section]] = {
    "grpo": GrpoConfig,
    "sft": SftConfig,
    "loop": LoopConfig,
    "serve": ServeConfig,
}


class _JobSection(Section):
    job: LaunchConfig = LaunchConfig()


@dataclass(frozen=True)
class Prepared:
    spec: JobSpec
    out: Path  # the local folder for the results
    notes: list[str]


def prepare(
    config: str | Path | None,
    options: Json,
    starts_ray: bool,
    scratch: Path,
    existing: bool = False,
) -> Prepared:
    """`scratch` gets job.yaml, and must last as long as the spec is used.

    `existing` says that the job runs on machines that are there already, and that others share.
    """
    for key in OBJECTS:
        if not isinstance(options.get(key), str | None):
            raise InputError(f"a Python object can't be shipped: give {key} as file.py:name")
    stored, origins = read_yaml(config) if config else ({}, {})
    stored, given = (merge({}, *map(nested, each, each.values())) for each in (stored, options))
    both = merge(stored, given)
    overridden = given["job"] if isinstance(given.get("job"), dict) else {}
    origins = {k: at for k, at in origins.items() if k.removeprefix("job.") not in overridden}
    job = validate(_JobSection, {"job": both.get("job") or {}}, origins).job
    name = _name(job, both.get("out") or (config and Path(config).stem))
    given.pop("job", None)
    if job.command != "serve" and not both.get("out"):
        given["out"] = f"runs/{name}"
    try:
        settings = load_config(KINDS[job.command], config, given)
    except InputError as error:  # launch has no --model
        hint = str(error).replace("pass --model,", "pass --set model=NAME,")
        raise InputError(hint) from None
    if isinstance(settings, ServeConfig):
        settings = _as_tested(settings, job)
    values = _plain(settings.model_dump(exclude_unset=True))
    out = Path(values.pop("out", f"runs/{name}")).expanduser().absolute()
    secret_checks.check_options(values, job)
    _check_variables(job)
    if isinstance(settings, LoopConfig):
        _check_stages(stage_options(settings, config, {}), values)

    packer = Packer(job.cluster_paths, values.get("registry"))
    job = job.model_copy(update={"name": name})
    values, job, notes = layout.fit(values, job, starts_ray, existing)
    notes += _for_the_cluster(values, job, packer, existing)
    model = packer.model(values["model"]) if values.get("model") else None
    shipped: Json = packer.rewrite(values) | ({"model": str(model)} if model else {})
    if model and job.command == "serve":  # clients don't know its folder on the cluster
        shipped["name"] = values.get("name") or values["model"]
    for path in job.include:
        packer.ship("job.include", path)
    _check_tasks(settings, packer)
    notes += check_layout(values | ({} if job.command == "serve" else {"out": str(out)}), job)

    if not packer.on_cluster(shipped.get("registry")):
        shipped.pop("registry", None)
    # The secrets are named so that the log can hide their values.
    shipped["job"] = {"format": bundle.FORMAT, "secrets": sorted(job.secrets)}
    (file := scratch / bundle.CONFIG_FILE).write_text(bundle.dump_config(shipped), "utf-8")
    files, size = {bundle.CONFIG_FILE: file, **packer.files}, packer.size + file.stat().st_size
    spec = JobSpec(name, job, shipped, files, size, bundle.hash_files(files), model)
    return Prepared(spec, out, notes)


def _as_tested(settings: ServeConfig, job: LaunchConfig) -> ServeConfig:
    """A version of the local registry is shipped as a folder, which lacks its tested settings."""
    name, packer = settings.model, Packer(job.cluster_paths, settings.registry)
    if not is_reference(name) or Path(name).exists() or not packer.model(name):
        return settings
    return settings.with_defaults(SamplingSettings.of(*Registry(settings.registry).find(name)))


def _name(job: LaunchConfig, fallback: object) -> str:
    if job.name is None:
        words = re.findall("[a-z0-9]+", Path(str(fallback or job.command)).name.lower())
        name = "-".join(words if words and words[0][0].isalpha() else ["job", *words])
        return name[:63].rstrip("-")
    if not re.fullmatch(job_records.JOB_NAME, job.name):
        raise InputError(
            f"{job.name!r} can't name a job: use at most 63 lower-case letters, digits and -, "
            "with a letter first and no - last"
        )
    return job.name


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _check_variables(job: LaunchConfig) -> None:
    for name in [*job.variables, *job.secrets]:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise InputError(f"{name!r} can't name a variable: use letters, digits and _")
        if name in job.variables and name in job.secrets:
            raise InputError(f"{name} is in both job.variables and job.secrets; keep one")
    if job.command == "serve" and "STEMLOOP_API_KEY" not in job.secrets:
        raise InputError("a server on a cluster needs a key: add STEMLOOP_API_KEY to job.secrets")


def _check_stages(stages: dict[str, Json], values: Json) -> None:
    """The machines are fitted to a loop's own `backend`, and its stages all run on them."""
    shared = BackendConfig(**values.get("backend", {}))
    for stage, options in stages.items():
        for key, value in options.get("backend", {}).items():
            if key in ("kind", "device", "address") and value != getattr(shared, key):
                raise InputError(
                    f"{stage}.backend.{key}: a job's stages share their machines, "
                    f"so give it at the top, as backend.{key}"
                )


def _for_the_cluster(values: Json, job: LaunchConfig, packer: Packer, existing: bool) -> list[str]:
    """Change, in place, what only makes sense on this machine. Returns notes."""
    notes = []
    sections = [values, *filter(None, map(values.get, STAGES))]
    if [section for section in sections if section.pop("dashboard", False)]:
        notes.append("no dashboard runs on the cluster: use `stemloop jobs fetch --follow`")
    judge = (values.get("curate") or {}).get("judge") or {}
    if not packer.on_cluster(judge.get("cache")) and judge.pop("cache", None):
        notes.append("curate.judge.cache is left out, since it is not in job.cluster_paths")
    if job.command == "serve":
        # A container has its ports to itself, and the platform expects the server at this one.
        for key, usual in {"host": "0.0.0.0", "port": SERVE_PORT}.items():
            values[key] = (existing and values.get(key)) or usual
        values["train"] = True
        for key in ("checkpoints", "record"):
            if values.get(key) and not packer.on_cluster(values[key]):
                values[key] = Path(values[key]).name
                notes.append(f"{key} is {values[key]} in the job's folder on the cluster")
    if job.command == "loop":
        notes += _registry(values, job, packer)
    return notes


def _registry(values: Json, job: LaunchConfig, packer: Packer) -> list[str]:
    if packer.on_cluster(values.get("registry")) or "STEMLOOP_REGISTRY" in job.variables:
        return []
    local, name = Registry(values.get("registry")), values["name"]
    fix = "set `registry` to a folder on shared storage, and list that in job.cluster_paths"
    if local.current(name):
        raise InputError(f"the job can't reach {name}, the model to beat, in {local.path}: {fix}")
    if not values.get("model"):
        raise InputError(f"set `model`, the one to train; or, if the cluster has {name}, {fix}")
    return [f"the loop gets a registry of its own, in its folder. To use another, {fix}"]


def _check_tasks(settings: Section, packer: Packer) -> None:
    """Your own code is not run here: it may need packages that only the cluster has."""
    options = settings.model_dump()
    sources = [
        source
        for source in (options.get("data"), options.get("eval_data"))
        if source and not source.startswith("hf:") and not packer.on_cluster(source)
    ]
    named = str([options.get(key) for key in ("env", "agent", "rewards", "env_args")])
    elsewhere = ".py:" in named or any(root.rstrip("/") in named for root in packer.roots)
    env = load_env(settings) if isinstance(settings, EnvConfig) and not elsewhere else None
    for source in sources:
        if env:
            rows, looks_up = [task.info for task in read_tasks(env, source)], env.is_interactive
        else:
            rows, looks_up = [row.fields for row in read_rows(source)], elsewhere
        if looks_up and any(originals.ORIGINALS_KEY in row for row in rows):
            packer.link_originals(source)
