"""Writes options.md from the config classes: `make docs`."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from stemloop.config import EvalConfig, GrpoConfig, ScoreConfig, Section

INTRO = """# Options

Generated from `src/stemloop/config.py` by `make docs`.

Later sources win: defaults, `--config FILE.yaml`, flags, `--set a.b=value`. The common keys have
flags, which `--help` lists; `--set` reaches them all. In Python the keys are keyword arguments, and
a section is a dict: `sl.grpo(..., algo={"preset": "dapo"})`. Paths are relative to the working
directory. A config file may hold 1 MB and 10,000 values.
"""


def table(title: str, kind: type[Section], skip: set[str] = frozenset()) -> str:
    lines = [f"\n## {title}\n", "| key | default | meaning |", "|---|---|---|"]
    for name, field in kind.model_fields.items():
        if name in skip or isinstance(field.default, Section):
            continue
        default = f"`{str(field.default).lower()}`" if field.default not in (None, {}) else ""
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        listed = f" One of {', '.join(f'`{c}`' for c in choices)}." if len(choices) > 1 else ""
        default = "required" if field.is_required() else default
        lines.append(f"| `{name}` | {default} | {field.description}{listed} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    common = set(ScoreConfig.model_fields) - {"out"}
    with_model = set(GrpoConfig.model_fields) & set(EvalConfig.model_fields) - {"temperature"}
    sections = {n: f.default for n, f in GrpoConfig.model_fields.items()}
    return "".join(
        [
            INTRO,
            table("`grpo`, `eval` and `score`", ScoreConfig, {"out"}),
            table("`grpo` and `eval`", EvalConfig, common | {"limit", "temperature"}),
            table("`eval`", EvalConfig, with_model),
            table("`grpo`", GrpoConfig, with_model),
            *(
                table(f"Section `{name}`", type(section))
                for name, section in sections.items()
                if isinstance(section, Section)
            ),
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(page(), "utf-8")
