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
    Model,
    NewTokens,
    Seed,
    Sets,
    Text,
    option,
    options_of,
    output,
)

HOLE = 3  # the exit code of a check that said no


def score(
    traces: Annotated[
        str,
        typer.Argument(
            help="Saved replies or episodes, with ids or in the tasks' order.", metavar="TRACES"
        ),
    ],
    env: Env = None,
    data: Data = None,
    out: Annotated[
        Text, option("Required. Gets the rows with their grades.", metavar="FILE")
    ] = None,
    against: Annotated[
        Text, option("Another environment, to show what changed from it.", metavar="NAME")
    ] = None,
    against_arg: Annotated[
        list[str] | None,
        option("An option of that one or, without --against, a changed one.", metavar="KEY=VALUE"),
    ] = None,
    env_arg: EnvArgs = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Grade saved replies or episodes with no model, or compare two graders on them."""
    flags = dict(locals())
    with output(as_json) as show:
        from stemloop.cli.rewards_output import score_text

        changed = [f"against_args.{pair}" for pair in flags.pop("against_arg") or []]
        summary = stemloop.score(**options_of(flags | {"sets": changed + (sets or [])}))
        show(summary, score_text(summary))


def audit(
    env: Env = None,
    data: Data = None,
    eval_data: Annotated[
        Text, option("Held-out tasks, to check for overlap and wrong labels.", metavar="FILE")
    ] = None,
    model: Model = None,
    out: Annotated[Text, option("Gets the report as JSON.", metavar="FILE")] = None,
    limit: Annotated[Count, option("Only the first N tasks, and all of those.")] = None,
    group_size: Annotated[Count, option("The model's replies to each task. Default 8.")] = None,
    max_new_tokens: NewTokens = None,
    seed: Seed = None,
    env_arg: EnvArgs = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Check that a reward can't be had without the work. Exits with 3 if it can.

    With --model, also says whether to prompt, do SFT first, or start RL.
    """
    flags = dict(locals())
    with output(as_json) as show:
        from stemloop.cli.rewards_output import audit_text

        report = stemloop.audit(**options_of(flags))
        show(report, audit_text(report))
    if not report["ok"]:
        raise typer.Exit(HOLE)


def tasks(
    env: Annotated[str, option("triage or retail; with --data, any.", metavar="NAME")],
    out: Annotated[Text, option("The JSONL file to write or replace.", metavar="FILE")] = None,
    data: Annotated[Text, option("Read the tasks from here instead.", metavar="FILE")] = None,
    split: Annotated[Text, option("train (the default), dev or test.")] = None,
    count: Annotated[Count, option("How many tasks.")] = None,
    seed: Seed = None,
    traces: Annotated[
        Text, option("Gets a scored demonstration of each task, as for SFT.", metavar="FILE")
    ] = None,
    mistakes: Annotated[
        float | None, option("The share of those that go wrong. Default 0.", metavar="SHARE")
    ] = None,
    env_arg: EnvArgs = None,
    as_json: AsJson = False,
) -> None:
    """Write an environment's generated tasks, or a right answer to each task, to a file."""
    flags = dict(locals())
    with output(as_json) as show:
        if not (out or traces):
            raise stemloop.InputError("nothing to write: pass --out, --traces or both")
        made = len(stemloop.tasks(**options_of(flags)))
        also = f", and a trace of each to {traces}" if traces else ""
        wrote = f"{made} tasks to {out}{also}" if out else f"{made} traces to {traces}"
        show({"out": out, "n": made, "traces": traces}, f"wrote {wrote}")
