"""The commands that check an environment."""

from typing import Annotated

import typer

import stemloop
from stemloop.cli.common import (
    AsJson,
    Config,
    Count,
    Data,
    Env,
    EnvArgs,
    Seed,
    Sets,
    Text,
    option,
    options_of,
    output,
)


def score(
    traces: Annotated[
        str,
        typer.Argument(
            help="Saved replies, with task ids or in the tasks' order.", metavar="TRACES"
        ),
    ],
    env: Env = None,
    data: Data = None,
    out: Annotated[
        Text, option("Required. Gets the rows with their grades.", metavar="FILE")
    ] = None,
    env_arg: EnvArgs = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Grade saved replies, with no model."""
    flags = dict(locals())
    with output(as_json) as show:
        from stemloop.api.console import describe

        summary = stemloop.score(**options_of(flags))
        show(summary, f"{summary['n']} replies  {describe(summary)}")


def tasks(
    env: Annotated[str, option("An environment that generates tasks: triage.", metavar="NAME")],
    out: Annotated[str, option("The JSONL file to write or replace.", metavar="FILE")],
    split: Annotated[Text, option("train (the default), dev or test.")] = None,
    count: Annotated[Count, option("How many tasks.")] = None,
    seed: Seed = None,
    env_arg: EnvArgs = None,
    as_json: AsJson = False,
) -> None:
    """Write an environment's generated tasks to a file."""
    flags = dict(locals())
    with output(as_json) as show:
        made = len(stemloop.tasks(**options_of(flags)))
        show({"out": out, "n": made}, f"wrote {made} tasks to {out}")
