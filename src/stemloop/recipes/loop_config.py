"""The options of `loop`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from stemloop.config import Location, Locations, Section
from stemloop.config_loader import merge, nested, validate
from stemloop.data.curate.config import CurateConfig
from stemloop.data.ingest.config import IngestConfig
from stemloop.errors import InputError
from stemloop.evals.config import AuditConfig, EvalConfig, GateConfig
from stemloop.formats.yaml_config import read_yaml
from stemloop.model.config import LoraConfig
from stemloop.provenance import INCIDENTAL, INPUTS, part_of
from stemloop.records import Json
from stemloop.rollout.config import RolloutConfig
from stemloop.train.config import GrpoConfig, SftConfig
from stemloop.utils.secrets import redact

Options = Annotated[dict[str, Any], BeforeValidator(lambda v: {} if v is True else v)]


class LoopConfig(RolloutConfig):
    name: str
    """NAME or NAME@ALIAS in the registry: the model to beat, and to replace."""
    traces: Locations = Field(min_length=1)
    """What `ingest` reads: files, folders or servers."""
    out: Location
    """Gets a folder for each stage."""
    model: Location | None = None
    """The model to train. Default: the one that `name` points at."""
    data: Location | None = None
    """Tasks for `audit` and `grpo`. Default: those that `curate` makes of the traces."""
    eval_data: Location | None = None
    """Tasks for the gate, which `curate` keeps out of training. Default: its test tasks."""
    lora: Options = {}
    """For `sft` and `grpo` alike, as are `optim` and `track`."""
    optim: Options = {}
    """See `lora`."""
    track: Options = {}
    """See `lora`."""
    algo: Options = {}
    """For `grpo`."""
    ingest: Options = {}
    """That command's options. They override the shared ones."""
    curate: Options = {}
    """Likewise."""
    audit: Options | Literal[False] = {}
    """Likewise; false leaves the stage out."""
    sft: Options | Literal[False] = {}
    """Likewise; false leaves the stage out."""
    grpo: Options | Literal[False] = {}
    """Likewise; false leaves the stage out."""
    eval: Options = {}
    """Likewise, for both the candidate and the baseline."""
    gate: Options = {}
    """Likewise."""


# Each stage's config, and the keys of it that the loop fills in.
STAGES: dict[str, tuple[type[Section], set[str]]] = {
    "ingest": (IngestConfig, {"out", "sources"}),
    "curate": (CurateConfig, {"out"}),
    "audit": (AuditConfig, {"out", "data"}),
    "sft": (SftConfig, {"out", "data", "model"}),
    "grpo": (GrpoConfig, {"out", "data", "model"}),
    "eval": (EvalConfig, {"out", "data", "model"}),
    "gate": (GateConfig, {"out", "candidate", "baseline"}),
}


OBJECT_OPTIONS = ("env", "agent")


def resolve_stage_options(
    config: LoopConfig, file: str | Path | None, objects: Json
) -> dict[str, Json]:
    """`objects` has `env` and `agent`, if they were passed from Python."""
    origins = read_yaml(file)[1] if file else {}
    shared = config.model_dump(exclude_unset=True, exclude={"model", "data", "eval_data", "out"})
    options = {}
    for stage, (kind, filled) in STAGES.items():
        if (own := getattr(config, stage)) is False:
            continue
        for key in filled & own.keys():
            where = f"{origins[f'{stage}.{key}']}: " if f"{stage}.{key}" in origins else ""
            raise InputError(
                f"{where}{stage}.{key} is set by the loop; give it at the top, if at all"
            )
        # For curate, an environment means a filter, which has to be asked for. The gate takes
        # that of the evaluations.
        fitting = (
            kind.model_fields.keys() - STAGES.keys()
            if stage not in ("ingest", "curate", "gate")
            else ()
        )
        given = merge(
            {k: v for k, v in shared.items() if k in fitting}, *map(nested, own, own.values())
        )
        lines = origins | {
            key.removeprefix(f"{stage}."): at
            for key, at in origins.items()
            if key.startswith(f"{stage}.")
        }
        try:
            validate(kind, with_placeholders(stage, given), lines)
        except InputError as error:
            raise InputError(f"{error} (in the stage {stage})") from error
        options[stage] = given | {k: v for k, v in objects.items() if given.get(k) == shared[k]}
    if not {"sft", "grpo"} & options.keys():
        raise InputError("sft and grpo are both false, so there is nothing to train")
    if options.get("audit", {}).get("agent"):
        raise InputError("audit can't play an agent; set audit: false")
    _check_servers(options)
    slices, protected = (_checked(options, *at) for at in (("eval", "slices"), ("gate", "protect")))
    options["eval"]["slices"] = [*dict.fromkeys(slices + [p.partition("=")[0] for p in protected])]
    return options


def _check_servers(options: dict[str, Json]) -> None:
    """Only adapters are sent to a server that evaluates, so both sides would get its one model."""
    trained = [options[stage].get("lora", {}) for stage in ("sft", "grpo") if stage in options]
    full = any(LoraConfig(**lora).rank == 0 for lora in trained)
    if full and options["eval"].get("backend", {}).get("engine_urls"):
        raise InputError(
            "the gate can't compare full weights on backend.engine_urls: set eval.backend to "
            "{engine: stemloop, engine_urls: []}"
        )


def _checked(options: dict[str, Json], stage: str, key: str) -> list[str]:
    return list(
        getattr(
            validate(
                STAGES[stage][0], with_placeholders(stage, {key: options[stage].get(key, [])}), {}
            ),
            key,
        )
    )


def with_placeholders(stage: str, options: Json) -> Json:
    """With stand-ins for what the loop fills in later."""
    return options | dict.fromkeys(STAGES[stage][1], ".")


def decisive(options: Json) -> Json:
    """The options that decide a stage's output, without an object that has no stable text."""
    plain = {k: v for k, v in options.items() if k not in OBJECT_OPTIONS or isinstance(v, str)}
    backend = options.get("backend", {})
    plain["dtype"] = "4bit" if backend.get("quantize") == "4bit" else backend.get("dtype")
    return dict(redact({k: v for k, v in plain.items() if part_of(k) not in INCIDENTAL | INPUTS}))
