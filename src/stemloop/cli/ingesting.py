"""The command that reads production traces."""

from collections.abc import Callable
from typing import Annotated

import typer

import stemloop
from stemloop.cli.common import AsJson, Config, Sets, Text, option, options_of, output
from stemloop.records import Json


def ingest(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            help="Files, folders, - (standard input), mlflow:EXPERIMENT or appinsights:WORKSPACE.",
            metavar="SOURCE...",
            show_default=False,
        ),
    ] = None,
    out: Annotated[
        Text, option("Required. Gets a row for each conversation.", metavar="FILE")
    ] = None,
    since: Annotated[Text, option("A date, a time, or how long ago: 7d.", metavar="TIME")] = None,
    until: Annotated[Text, option("The end of that range.", metavar="TIME")] = None,
    overlap: Annotated[
        Text, option("How much of the last pull to fetch again. Default 24h.", metavar="LENGTH")
    ] = None,
    feedback: Annotated[Text, option("The score that is users' feedback.", metavar="NAME")] = None,
    mlflow_uri: Annotated[Text, option("The MLflow server.", metavar="URL")] = None,
    credential: Annotated[Text, option("For Azure: cli or environment.", metavar="KIND")] = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Turn traces and logs, in any usual format, into one row for each conversation."""
    flags = dict(locals()) | {"sources": sources or None}
    with output(as_json) as show:
        summary = stemloop.ingest(**options_of(flags))
        show(summary, _text(summary))


def _text(summary: Json) -> str:
    def listed(counts: Json) -> str:
        return ", ".join(f"{name} {count:,}" for name, count in counts.items())

    lines = (
        [] if summary["pulled"] is None else [f"pulled     {summary['pulled']:,} new or changed"]
    )
    lines.append(f"records    {summary['read']:,}")
    formats = listed(summary["formats"])
    lines.append(f"wrote      {summary['conversations']:,} to {summary['out']} ({formats})")
    lines.append(f"feedback   on {summary['with_feedback']:,}")
    if summary["outside_range"]:
        lines.append(f"left out   {summary['outside_range']:,} outside the range of time")
    if summary["set_aside"]:
        place, reasons = summary["set_aside_file"], listed(summary["reasons"])
        lines.append(f"set aside  {summary['set_aside']:,} in {place} ({reasons})")
    return "\n".join(lines)


COMMANDS: dict[str, Callable[..., None]] = {"ingest": ingest}
