"""The report's page. The template escapes everything, and the page may load and run nothing."""

from base64 import b64encode
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from stemloop.chat.messages import split_reasoning
from stemloop.records import Json
from stemloop.runs.rollouts import calls_of, rollout_file, samples
from stemloop.ui.curves import Panel
from stemloop.ui.readers.run_status import Status, flat
from stemloop.ui.report.charts import draw
from stemloop.utils.secrets import scrub

SAMPLES, TEXT_CHARS, MOST_MESSAGES = 4, 6000, 60
DULL = {"Turns": {1}, "Staleness": {0}}  # panels that say nothing if these are their only values


def render(run: Status, name: str, panels: list[Panel], notes: list[str]) -> str:
    def shown(value: Any) -> Any:
        """Runs on every value before it is escaped."""
        return scrub(value) if type(value) is str else value  # a macro's Markup is done

    def cut(text: str) -> str:
        more = len(text := scrub(text)) - TEXT_CHARS
        return f"{text[:TEXT_CHARS]}\n[and {more:,} more characters]" if more > 0 else text

    jinja = Environment(
        autoescape=True, undefined=StrictUndefined, finalize=shown, trim_blocks=True
    )
    jinja.filters |= {"figure": _figure, "cut": cut}
    template = jinja.from_string((files(__package__) / "page.html").read_text("utf-8"))
    panels = [
        p for p in panels if {x.value for c in p.curves for x in c.points} != DULL.get(p.title)
    ]
    sizes = [(11, 3.8), *[(4.4, 2.8)] * len(panels)]
    pictures = [
        b64encode(draw(p, size, 130)).decode() for p, size in zip(panels, sizes, strict=False)
    ]
    return template.render(
        run=run,
        name=name,
        notes=notes,
        headlines=list(_headlines(run.metrics, run.figure)),
        charts=list(zip(panels, pictures, strict=True)),
        sections=list(_sections(run.path, run.metrics)),
        options=flat(run.config),
    )


def _figure(value: Any) -> str:
    return f"{value:.3f}" if isinstance(value, int | float) else "none"


def _headlines(metrics: list[Json], main: str) -> Iterator[tuple[str, str, str]]:
    """A title, a figure's first and last value, and their steps."""
    name = "KL to the teacher" if main == "teacher_kl" else main
    for title, phase, key, form in (
        (f"Held-out {name}", "eval", main, ".3f"),
        ("Held-out pass rate", "eval", "pass_rate", ".1%"),
        (f"Train {name}", "train", main, ".3f"),
    ):
        rows = [r for r in metrics if r["phase"] == phase and isinstance(r.get(key), int | float)]
        if (ends := rows[:1] + rows[1:][-1:]) and (key == main or main == "reward"):
            steps = " to ".join(str(row["step"]) for row in ends)
            yield title, " → ".join(format(row[key], form) for row in ends), f"step {steps}"


def _sections(run: Path, metrics: list[Json]) -> Iterator[tuple[str, list[Json]]]:
    """Episodes of the last step, and of the last and the first evaluation."""
    train, evals = ([row for row in metrics if row["phase"] == p] for p in ("train", "eval"))
    for row in [*evals[1:][-1:], *train[-1:], *evals[:1]]:
        if found := samples(rollout_file(run, row["phase"], row["step"]), SAMPLES):
            where = "Held-out tasks" if row["phase"] == "eval" else "Training"
            yield f"{where}, step {row['step']}", [_episode(trace) for trace in found]


def _episode(trace: Json) -> Json:
    """All that comes before the task's last message is folded away."""
    messages, asked = trace["messages"], max(trace["start"] - 1, 0)
    before, after = messages[:asked][-MOST_MESSAGES:], messages[asked:][:MOST_MESSAGES]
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
        "calls": calls_of(message),
    }
