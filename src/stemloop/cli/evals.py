"""The commands that measure models."""

from collections.abc import Callable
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
    NewTokens,
    Seed,
    Sets,
    Text,
    option,
    options_of,
    output,
)

EXIT_CODES = {"pass": 0, "fail": 3, "inconclusive": 4}
Number = float | None


def evaluate(
    model: Annotated[
        Text,
        option("A hub id, a folder, a registry name, or an endpoint's URL.", metavar="NAME"),
    ] = None,
    env: Env = None,
    data: Data = None,
    out: Annotated[Text, option("Gets traces.jsonl and summary.json.", metavar="DIR")] = None,
    agent: Annotated[
        Text, option("Your own agent, to play the episodes.", metavar="FILE:NAME")
    ] = None,
    limit: Annotated[Count, option("Only the first N tasks.")] = None,
    samples: Annotated[Count, option("Episodes for each task, for pass@k. Default 1.")] = None,
    temperature: Annotated[Number, option("Default 0, which is greedy.")] = None,
    slices: Annotated[
        list[str] | None, option("A field to break results down by.", "--slice", metavar="FIELD")
    ] = None,
    model_name: Annotated[
        Text, option("The endpoint's model. Default: the only one it lists.", metavar="NAME")
    ] = None,
    api_key_env: Annotated[
        Text, option("The variable that holds the endpoint's key.", metavar="NAME")
    ] = None,
    concurrency: Annotated[Count, option("Requests to the endpoint at once. Default 8.")] = None,
    fresh: Annotated[bool | None, option("Play every episode again.", "--fresh")] = None,
    max_new_tokens: NewTokens = None,
    seed: Seed = None,
    env_arg: EnvArgs = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Grade a local or hosted model on some tasks. Repeating the command resumes it."""
    flags = dict(locals())
    with output(as_json) as show:
        from stemloop.cli.evals_output import eval_text

        summary = stemloop.evaluate(**options_of(flags))
        show(summary, eval_text(summary))


def gate(
    candidate: Annotated[Text, option("The new model's evaluation.", metavar="DIR")] = None,
    baseline: Annotated[Text, option("That of the model to beat.", metavar="DIR")] = None,
    metric: Annotated[Text, option("reward (the default) or pass_rate.", metavar="NAME")] = None,
    min_gain: Annotated[Number, option("The gain to be shown. Default 0.")] = None,
    floor: Annotated[Number, option("The least that the candidate's mean may be.")] = None,
    protect: Annotated[
        list[str] | None, option("Slices that must not regress.", metavar="FIELD[=VALUE]")
    ] = None,
    max_drop: Annotated[Number, option("How far those, or the pass rate, may fall.")] = None,
    env: Annotated[Text, option("The grader, if it has moved.", metavar="FILE:NAME")] = None,
    env_arg: EnvArgs = None,
    stored_grades: Annotated[
        bool | None, option("Trust the stored grades, and run no grader.", "--stored-grades")
    ] = None,
    out: Annotated[Text, option("Default: CANDIDATE/gate.json.", metavar="FILE")] = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Test whether a model beats another. Exits with 3 if not, with 4 if it can't tell."""
    flags = dict(locals())
    with output(as_json) as show:
        from stemloop.cli.evals_output import gate_text

        verdict = stemloop.gate(**options_of(flags))
        show(verdict, gate_text(verdict))
    raise typer.Exit(EXIT_CODES[verdict["verdict"]])


def leaderboard(
    folders: Annotated[
        list[str], typer.Argument(help="Evaluations, or folders that hold some.", metavar="DIR...")
    ],
    as_json: AsJson = False,
) -> None:
    """Rank evaluations that have the same tasks and grader."""
    with output(as_json) as show:
        from stemloop.cli.evals_output import leaderboard_text

        ranking = stemloop.leaderboard(*folders)
        show(ranking, leaderboard_text(ranking))


COMMANDS: dict[str, Callable[..., None]] = {
    "eval": evaluate,
    "gate": gate,
    "leaderboard": leaderboard,
}
