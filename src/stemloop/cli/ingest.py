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
    field: Annotated[
        list[str] | None,
        option(
            "A column of yours, by our name: correction='Better answer'.", metavar="NAME=COLUMN"
        ),
    ] = None,
    mlflow_uri: Annotated[Text, option("The MLflow server.", metavar="URL")] = None,
    credential: Annotated[Text, option("For Azure: cli or environment.", metavar="KIND")] = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Turn traces and logs, in any usual format, into one row for each conversation."""
    flags = dict(locals()) | {"sources": sources or None}
    del flags["field"]
    with output(as_json) as show:
        if odd := [pair for pair in field or () if not all(pair.partition("="))]:
            raise stemloop.InputError(f"--field needs NAME=COLUMN, not {odd[0]!r}")
        flags["fields"] = dict(pair.split("=", 1) for pair in field or ()) or None
        summary = stemloop.ingest(**options_of(flags))
        show(summary, _text(summary))


def _text(summary: Json) -> str:
    lines = _example(summary["example"])
    if summary["pulled"] is not None:
        lines.append(f"pulled     {summary['pulled']:,} new or changed")
    lines.append(f"records    {summary['read']:,}")
    formats = _listed(summary["formats"])
    lines.append(f"wrote      {summary['conversations']:,} to {summary['out']} ({formats})")
    lines += _found(summary["found"])
    if summary["outside_range"]:
        lines.append(f"left out   {summary['outside_range']:,} outside the range of time")
    if summary["set_aside"]:
        place, reasons = summary["set_aside_file"], _listed(summary["reasons"], 99)
        lines.append(f"set aside  {summary['set_aside']:,} in {place} ({reasons})")
        lines += [f"  {reason}: {cause[:300]}" for reason, cause in summary["causes"].items()]
    return "\n".join(lines)


def _example(example: Json) -> list[str]:
    lines = [f"One conversation as it was read, from {example['source']}:"]
    if example["tools"]:
        lines.append(f"  tools      {', '.join(example['tools'])[:160]}")
    if example["earlier"]:
        lines.append(f"  ({example['earlier']:,} earlier messages)")
    for message in example["messages"]:
        verdict = f"  [{message['verdict']}]" if "verdict" in message else ""
        lines.append(f"  {message['role']:<10} {message['text']}{verdict}")
        if "correction" in message:
            lines.append(f"  corrected  {message['correction']}")
    return [*lines, ""]


def _found(found: Json) -> list[str]:
    ratings = {kind: found[kind] for kind in ("approved", "bad", "unrated")}
    if found["off_scale"]:  # which of them are good is not known yet
        ratings = {"rated": found["approved"] + found["bad"], "unrated": found["unrated"]}
    if found["masked"]:
        ratings["not to be learned"] = found["masked"]
    stars = (
        "; some are not on a scale of 0 to 1, so curate needs --min-feedback"
        if found["off_scale"]
        else ""
    )
    tools = "on offer: " + ", ".join(found["tools"])[:160] if found["tools"] else "none on offer"
    lines = [f"replies    {found['replies']:,}, with {found['follow_ups']:,} follow-up questions"]
    if found["models"]:
        lines.append(f"models     {_listed(found['models'])}")
    lines += [
        f"tools      {found['tool_calls']:,} calls; {tools}",
        f"feedback   {_listed(ratings)}{stars}",
        f"corrected  {found['corrections']:,}",
        f"schemas    {found['schemas']:,} replies had a response_format",
    ]
    if others := _listed(found["other_scores"] | found["other_fields"], 12):
        lines.append(f"not used   {others}")
        lines.append("  If one is feedback, say so: --feedback NAME, or --field correction=NAME")
    return lines


def _listed(counts: Json, most: int = 8) -> str:
    named = [f"{name} {count:,}" for name, count in counts.items()]
    return ", ".join(named[:most] + ["..."] * (len(named) > most))


COMMANDS: dict[str, Callable[..., None]] = {"ingest": ingest}
