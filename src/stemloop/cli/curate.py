"""The command that turns traces into training data."""

from collections.abc import Callable
from typing import Annotated

import typer

import stemloop
from stemloop.cli.common import (
    AsJson,
    Config,
    Count,
    EnvArgs,
    Sets,
    Text,
    option,
    options_of,
    output,
)
from stemloop.records import Json


def curate(
    traces: Annotated[
        str,
        typer.Argument(help="Chat rows, as from ingest; - is standard input.", metavar="TRACES"),
    ],
    out: Annotated[Text, option("Required. The folder to write or replace.", metavar="DIR")] = None,
    exclude: Annotated[
        list[str] | None,
        option("An evaluation set to keep away from. May be repeated.", metavar="FILE"),
    ] = None,
    holdout: Annotated[
        float | None, option("The share of clusters to hold out. Default 0.1.", metavar="SHARE")
    ] = None,
    min_feedback: Annotated[
        float | None, option("The lowest feedback that is good. Default 0.5.", metavar="SCORE")
    ] = None,
    unrated: Annotated[
        Text, option("Replies with no feedback or grade: keep (the default), drop or trust.")
    ] = None,
    follow_ups: Annotated[
        bool | None,
        option("Make a task of every reply. By default, unless a conversation has one label."),
    ] = None,
    limit: Annotated[Count, option("Keep at most N conversations, the least alike.")] = None,
    redact: Annotated[
        bool | None, option("Replace addresses, numbers and keys. On by default.")
    ] = None,
    public: Annotated[
        list[str] | None,
        option("A company's address or number, which stays. May be repeated.", metavar="CONTACT"),
    ] = None,
    presidio: Annotated[
        Text, option("Replace names too, found with this spaCy pipeline.", metavar="PIPELINE")
    ] = None,
    originals: Annotated[
        bool | None, option("Keep real values for tools' lookups in DIR.originals. On by default.")
    ] = None,
    env: Annotated[
        Text, option("Keep only what passes this environment's grader.", metavar="NAME")
    ] = None,
    data: Annotated[
        Text, option("Tasks with its labels, if the traces lack them.", metavar="FILE")
    ] = None,
    env_arg: EnvArgs = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Check, redact, de-duplicate and split traces into SFT data and GRPO tasks."""
    flags = dict(locals())
    with output(as_json) as show:
        report = stemloop.curate(**options_of(flags))
        show(report, _text(report))


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"


def _text(report: Json) -> str:
    tasks, turns, corrections = report["tasks"], report["turns"], report["corrections"]
    added, pairs = corrections["added"], report["preferences"]
    lines = {
        "read": f"{report['read'] - added:,}" + (f", and {added:,} corrections" if added else ""),
        "dropped": _counts(report["reasons"]),
        "kept": f"{report['train']:,} train, {report['test']:,} test, "
        f"in {report['clusters']['count']:,} clusters",
        "learned": f"{sum(turns['learned'].values()):,} replies: {_counts(turns['learned'])}",
        "masked": _counts(turns["masked"]),
        "corrected": f"{corrections['learned']:,} of {corrections['found']:,} are learned"
        if corrections["found"]
        else "",
        "pairs": f"{pairs['train']:,} train, {pairs['test']:,} test" if any(pairs.values()) else "",
        "tasks": f"{tasks['train']:,} train, {tasks['test']:,} test; "
        f"{tasks['follow_ups']:,} are follow-ups",
        "labels": _counts(tasks["label_origins"]),
        "no task": _counts(tasks["left_out"]) if tasks["left_out"] else "",
        "redacted": _counts(report["redactions"]),
        "public": ", ".join(report["public"]),
        "originals": f"those of {count:,} rows are beside the folder; keep that file private"
        if (count := report["originals"])
        else "",
        "version": report["sha256"][:12],
    }
    return "\n".join(f"{name:<9} {text}" for name, text in lines.items() if text)


COMMANDS: dict[str, Callable[..., None]] = {"curate": curate}
