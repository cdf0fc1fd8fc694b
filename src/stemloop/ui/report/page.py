"""Rendering index.html. The template escapes all text, and the page loads and runs nothing."""

from base64 import b64encode
from collections.abc import Iterator
from importlib.resources import files
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from stemloop.chat.messages import split_reasoning
from stemloop.records import Json
from stemloop.runs.rollouts import format_tool_calls, pick_samples, rollout_file
from stemloop.ui.curves import Panel
from stemloop.ui.readers.run_status import RunStatus, flatten_options
from stemloop.ui.report.charts import draw
from stemloop.utils.secrets import scrub

SAMPLES, TEXT_CHARS, MAX_MESSAGES = 4, 6000, 60
TRIVIAL = {"Turns": {1}, "Staleness": {0}}  # a panel with only these values is left out


def render(run: RunStatus, name: str, panels: list[Panel], notes: list[str]) -> str:
    def hide(value: Any) -> Any:
        """Jinja calls this on every value before escaping it."""
        return scrub(value) if type(value) is str else value  # a macro's Markup is already clean

    def cut(text: str) -> str:
        more = len(text := scrub(text)) - TEXT_CHARS
        return f"{text[:TEXT_CHARS]}\n[and {more:,} more characters]" if more > 0 else text

    jinja = Environment(autoescape=True, undefined=StrictUndefined, finalize=hide, trim_blocks=True)
    jinja.filters["cut"] = cut
    template = jinja.from_string((files(__package__) / "page.html").read_text("utf-8"))
    panels = [panel for panel in panels if not _is_trivial(panel)]
    sizes = chain([(11, 3.8)], repeat((4.4, 2.8)))  # the main panel is wide
    pictures = [b64encode(png).decode() for png in map(draw, panels, sizes, repeat(130))]
    return template.render(
        run=run,
        name=name,
        notes=notes,
        headlines=list(_headlines(run)),
        charts=list(zip(panels, pictures, strict=True)),
        sections=list(_sections(run.path, run.metrics)),
        options=flatten_options(run.config),
    )


def _is_trivial(panel: Panel) -> bool:
    values = {point.value for curve in panel.curves for point in curve.points}
    return values == TRIVIAL.get(panel.title)


def _headlines(run: RunStatus) -> Iterator[tuple[str, str, str]]:
    """For each main metric: a title, its first and last value, and their steps."""
    main = run.main_metric
    name = "KL to the teacher" if main == "teacher_kl" else main
    for title, phase, key, form in (
        (f"Held-out {name}", "eval", main, ".3f"),
        ("Held-out pass rate", "eval", "pass_rate", ".1%"),
        (f"Train {name}", "train", main, ".3f"),
    ):
        if (ends := run.end_rows(phase, key)) and (key == main or main == "reward"):
            steps = " to ".join(str(row["step"]) for row in ends)
            yield title, " → ".join(format(row[key], form) for row in ends), f"step {steps}"


def _sections(run: Path, metrics: list[Json]) -> Iterator[tuple[str, list[Json]]]:
    """Sample episodes from the last evaluation, the last training step and the first evaluation."""
    train, evals = ([row for row in metrics if row["phase"] == p] for p in ("train", "eval"))
    for row in [*evals[1:][-1:], *train[-1:], *evals[:1]]:
        if found := pick_samples(rollout_file(run, row["phase"], row["step"]), SAMPLES):
            where = "Held-out tasks" if row["phase"] == "eval" else "Training"
            yield f"{where}, step {row['step']}", [_episode(trace) for trace in found]


def _episode(trace: Json) -> Json:
    """Split a trace's messages at the prompt's last one. The page folds away those before it."""
    messages, split = trace["messages"], max(trace["start"] - 1, 0)
    before, after = messages[:split][-MAX_MESSAGES:], messages[split:][:MAX_MESSAGES]
    return trace | {
        "before": [_message(message) for message in before],
        "after": [_message(message) for message in after],
        "left_out": len(messages) - len(before) - len(after),
    }


def _message(message: Json) -> Json:
    reasoning, text = "", str(message.get("content") or "")
    if message["role"] == "assistant":
        reasoning, text = split_reasoning(text)
    return {
        "role": message["role"],
        "reasoning": message.get("reasoning_content") or reasoning,
        "text": text.strip(),
        "calls": format_tool_calls(message),
    }
