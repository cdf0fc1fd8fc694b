"""The commands. Each imports what it needs when it runs, which keeps `--help` quick."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer

import stemloop

app = typer.Typer(
    help="Train open models with GRPO, computing shared prefixes once. Start with `stemloop demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


Text = str | None
Count = int | None
Model = Annotated[Text, option("A hub id, or a model, adapter or run folder.", metavar="NAME")]
Env = Annotated[Text, option("mcq, toolcall, math, triage, or file.py:name.", metavar="NAME")]
EnvArgs = Annotated[list[str] | None, option("An option of the environment.", metavar="KEY=VALUE")]
Data = Annotated[Text, option("Tasks: JSONL, JSON, CSV, Parquet or hf:NAME.", metavar="FILE")]
Config = Annotated[Text, option("A YAML file of options; flags override it.", metavar="FILE")]
Sets = Annotated[
    list[str] | None, option("Any option, such as algo.kl=0.01.", "--set", metavar="KEY=VALUE")
]
NewTokens = Annotated[Count, option("Longest reply. Default: the environment's own.")]
Seed = Annotated[Count, option("Fixes all randomness. Default 0.")]
AsJson = Annotated[bool, option("Print the result as one JSON object.", "--json")]


def _options(flags: dict[str, Any]) -> dict[str, Any]:
    """Flags as keyword arguments, with --env-arg and --set folded in."""
    from stemloop.store.settings import merge, nested, parse_assignment

    own = ("as_json", "env_arg", "sets")
    given = {key: value for key, value in flags.items() if value is not None and key not in own}
    pairs = [f"env_args.{pair}" for pair in flags.get("env_arg") or []] + (flags.get("sets") or [])
    assigned = [nested(*parse_assignment(pair)) for pair in pairs]
    for key in {"config", "on_step", "traces"} & {key for pair in assigned for key in pair}:
        raise stemloop.InputError(f"unknown option {key!r} for --set")
    return merge(given, *assigned)


@contextmanager
def _output(as_json: bool) -> Iterator[Callable[[Any, str], None]]:
    """Only the result reaches standard output: a reward's own prints go to standard error."""
    stdout = sys.stdout

    def show(result: Any, text: str) -> None:
        from stemloop.api.console import harmless

        print(json.dumps(result) if as_json else harmless(text), file=stdout)

    try:
        with redirect_stdout(sys.stderr):
            yield show
    except (stemloop.StemloopError, OSError, KeyboardInterrupt) as error:
        from stemloop.api.console import harmless
        from stemloop.store.secrets import scrub

        stopped = isinstance(error, KeyboardInterrupt)
        message = harmless(scrub("stopped; repeat the command to go on" if stopped else str(error)))
        print(message if stopped else f"error: {message}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": message}))
        raise typer.Exit(getattr(error, "exit_code", 130 if stopped else 1)) from error


def _version(asked: bool) -> None:
    if asked:
        print(f"stemloop {stemloop.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[Text, option("The run folder. Default runs/demo.", metavar="DIR")] = None,
    seed: Seed = None,
    as_json: AsJson = False,
) -> None:
    """Train a small model on a bundled task, in minutes on a CPU."""
    with _output(as_json) as show:
        from stemloop.cli.results import demo_text, run_result

        run = stemloop.demo(out=out, seed=seed or 0)
        show(run_result(run), demo_text(run))


@app.command()
def grpo(
    model: Model = None,
    env: Env = None,
    data: Data = None,
    out: Annotated[Text, option("The run folder.", metavar="DIR")] = None,
    eval_data: Annotated[Text, option("Held-out tasks.", metavar="FILE")] = None,
    steps: Annotated[Count, option("Batches to train on. Default 30.")] = None,
    prompts_per_step: Annotated[Count, option("Tasks in a batch. Default 8.")] = None,
    group_size: Annotated[Count, option("Replies for each task. Default 8.")] = None,
    max_new_tokens: NewTokens = None,
    lr: Annotated[float | None, option("Peak learning rate. Default 5e-5 with LoRA.")] = None,
    max_staleness: Annotated[Count, option("Only 0, synchronous training, is supported.")] = None,
    eval_every: Annotated[Count, option("Steps between evaluations. Default 15.")] = None,
    save_every: Annotated[Count, option("Steps between checkpoints. Default 5.")] = None,
    seed: Seed = None,
    env_arg: EnvArgs = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Train with GRPO. Repeating the command resumes the run."""
    flags = dict(locals())
    with _output(as_json) as show:
        from stemloop.cli.results import run_result, run_text

        run = stemloop.grpo(**_options(flags))
        show(run_result(run), run_text(run))


@app.command("eval")
def evaluate(
    model: Model = None,
    env: Env = None,
    data: Data = None,
    out: Annotated[Text, option("Gets traces.jsonl and summary.json.", metavar="DIR")] = None,
    limit: Annotated[Count, option("Only the first N tasks.")] = None,
    max_new_tokens: NewTokens = None,
    seed: Seed = None,
    env_arg: EnvArgs = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Grade one model's greedy replies to some tasks."""
    flags = dict(locals())
    with _output(as_json) as show:
        from stemloop.api.console import describe

        summary = stemloop.evaluate(**_options(flags))
        show(
            summary, f"{summary['n']} tasks  {describe(summary)}\nwrote {summary['config']['out']}"
        )


@app.command()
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
    with _output(as_json) as show:
        from stemloop.api.console import describe

        summary = stemloop.score(**_options(flags))
        show(summary, f"{summary['n']} replies  {describe(summary)}")


@app.command()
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
    with _output(as_json) as show:
        made = len(stemloop.tasks(**_options(flags)))
        show({"out": out, "n": made}, f"wrote {made} tasks to {out}")


@app.command()
def export(
    out: Annotated[str, option("A new folder.", metavar="DIR")],
    source: Annotated[Text, typer.Argument(metavar="MODEL", help="The same as --model.")] = None,
    model: Model = None,
    dtype: Annotated[
        str, option("float32 (the default, and exact), bfloat16 or float16.")
    ] = "float32",
    as_json: AsJson = False,
) -> None:
    """Write a plain transformers folder, with the adapter merged in."""
    with _output(as_json) as show:
        if bool(model) == bool(source):
            raise stemloop.InputError("name the model once, with --model")
        folder = stemloop.export(model=model or source or "", out=out, dtype=dtype)
        show({"out": str(folder)}, f"wrote {out}")


@app.command()
def convert(
    trl_config: Annotated[str, typer.Argument(help="A YAML config for TRL's GRPOTrainer.")],
    as_json: AsJson = False,
) -> None:
    """Print a TRL GRPO config as one of ours, with the dropped keys."""
    with _output(as_json) as show:
        from stemloop.cli.results import conversion_text

        result = stemloop.convert(trl_config)
        show(result, conversion_text(result))


def main() -> None:
    app(prog_name="stemloop")
