"""Writes options.md from the config classes: `make docs`."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from stemloop.config import Section
from stemloop.data.curate.config import CurateConfig, JudgeConfig
from stemloop.data.ingest.config import IngestConfig
from stemloop.envs.config import EnvConfig
from stemloop.evals.config import AuditConfig, EvalConfig, GateConfig, ScoreConfig
from stemloop.launchers.config import DeployConfig, LaunchConfig
from stemloop.model.config import JobConfig, ModelOptions
from stemloop.recipes.loop_config import LoopConfig
from stemloop.rollout.config import RolloutConfig
from stemloop.serving.config import ServeConfig
from stemloop.train.config import GrpoConfig, SftConfig, TrainConfig

INTRO = """# Options

Generated from `src/stemloop/config/` by `make docs`.

Later sources win: defaults, `--config FILE.yaml`, flags, `--set a.b=value`. The common keys have
flags, which `--help` lists; `--set` reaches them all. In Python the keys are keyword arguments, and
a section is a dict: `sl.grpo(..., algo={"preset": "dapo"})`. Paths are relative to the working
directory. A config file may hold 1 MB and 10,000 values.
"""


def table(title: str, kind: type[Section], keys: set[str] | None = None) -> str:
    lines = [f"\n## {title}\n", "| key | default | meaning |", "|---|---|---|"]
    for name, field in kind.model_fields.items():
        if (keys and name not in keys) or isinstance(field.default, Section):
            continue
        default = f"`{str(field.default).lower()}`" if field.default not in (None, {}, []) else ""
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        listed = f" One of {', '.join(f'`{c}`' for c in choices)}." if len(choices) > 1 else ""
        default = "required" if field.is_required() else default
        lines.append(f"| `{name}` | {default} | {field.description}{listed} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    sections = {n: f.default for n, f in GrpoConfig.model_fields.items()}

    def own(kind: type[Section], *bases: type[Section]) -> set[str]:
        return set(kind.model_fields) - {key for base in bases for key in base.model_fields}

    return "".join(
        [
            INTRO,
            table(
                "`grpo`, `eval`, `score`, `audit`, `curate` and `loop`", EnvConfig, own(EnvConfig)
            ),
            table(
                "`grpo`, `eval`, `audit` and `loop`",
                RolloutConfig,
                own(RolloutConfig, EnvConfig, JobConfig),
            ),
            table("Every command that runs a model", ModelOptions),
            table("`grpo`, `sft` and `eval`", JobConfig, own(JobConfig, ModelOptions)),
            table("`grpo` and `sft`", TrainConfig, own(TrainConfig, JobConfig)),
            table("`grpo`", GrpoConfig, own(GrpoConfig, TrainConfig, RolloutConfig)),
            table("`sft`", SftConfig, own(SftConfig, TrainConfig)),
            table("`eval`", EvalConfig, own(EvalConfig, RolloutConfig, JobConfig)),
            table("`score`", ScoreConfig, own(ScoreConfig, EnvConfig)),
            table(
                "`audit`",
                AuditConfig,
                own(AuditConfig, EnvConfig, ModelOptions) - own(RolloutConfig, ModelOptions),
            ),
            table("`ingest`", IngestConfig),
            table("`curate`", CurateConfig, own(CurateConfig, EnvConfig)),
            table("`curate`, section `judge`", JudgeConfig),
            table("`gate`", GateConfig),
            table("`serve`", ServeConfig, own(ServeConfig, ModelOptions)),
            table("`loop`", LoopConfig, own(LoopConfig, RolloutConfig) | {"data"}),
            table("`deploy`", DeployConfig),
            table("Section `job`, for `launch`, `plan` and `deploy`", LaunchConfig),
            *(
                table(f"Section `{name}`", type(section))
                for name, section in sections.items()
                if isinstance(section, Section)
            ),
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(page(), "utf-8")
