"""The flags and the output that commands share."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer

import stemloop


def option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


Text = str | None
Count = int | None
Model = Annotated[
    Text, option("A hub id; a model, adapter or run folder; or NAME@ALIAS.", metavar="NAME")
]
Env = Annotated[
    Text, option("mcq, toolcall, math, triage, retail or file.py:name.", metavar="NAME")
]
EnvArgs = Annotated[list[str] | None, option("An option of the environment.", metavar="KEY=VALUE")]
Data = Annotated[Text, option("Tasks: JSONL, JSON, CSV, Parquet or hf:NAME.", metavar="FILE")]
Config = Annotated[Text, option("A YAML file of options; flags override it.", metavar="FILE")]
Sets = Annotated[
    list[str] | None, option("Any option, such as algo.kl=0.01.", "--set", metavar="KEY=VALUE")
]
NewTokens = Annotated[Count, option("Longest reply. Default: the environment's own.")]
Seed = Annotated[Count, option("Fixes all randomness. Default 0.")]
AsJson = Annotated[bool, option("Print the result as one JSON object.", "--json")]


def options_of(flags: dict[str, Any]) -> dict[str, Any]:
    """Flags as keyword arguments, with --env-arg and --set folded in."""
    from stemloop.config_loader import merge, nested
    from stemloop.formats.yaml_config import parse_assignment

    own = ("as_json", "env_arg", "sets")
    given = {key: value for key, value in flags.items() if value is not None and key not in own}
    pairs = [f"env_args.{pair}" for pair in flags.get("env_arg") or []] + (flags.get("sets") or [])
    assigned = [nested(*parse_assignment(pair)) for pair in pairs]
    for key in {"config", "on_step", "on_ready"} & {key for pair in assigned for key in pair}:
        raise stemloop.InputError(f"unknown option {key!r} for --set")
    return merge(given, *assigned)


@contextmanager
def output(as_json: bool) -> Iterator[Callable[[Any, str], None]]:
    """Only the result reaches standard output: a reward's own prints go to standard error."""
    stdout = sys.stdout

    def show(result: Any, text: str) -> None:
        from stemloop.utils.console import escape_controls

        shown = json.dumps(result) if as_json else escape_controls(text)
        encoding = getattr(stdout, "encoding", None) or "utf-8"
        print(shown.encode(encoding, "replace").decode(encoding), file=stdout, flush=True)

    try:
        with redirect_stdout(sys.stderr):
            yield show
    except (stemloop.StemloopError, OSError, KeyboardInterrupt) as error:
        from stemloop.utils.console import escape_controls
        from stemloop.utils.secrets import scrub

        stopped = isinstance(error, KeyboardInterrupt)
        message = escape_controls(
            scrub("stopped; repeat the command to go on" if stopped else str(error))
        )
        print(message if stopped else f"error: {message}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": message}))
        raise typer.Exit(getattr(error, "exit_code", 130 if stopped else 1)) from error
