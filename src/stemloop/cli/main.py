"""The commands. Each imports what it needs when it runs, which keeps `--help` quick."""

from typing import Annotated

import typer

import stemloop
from stemloop.cli import curate as curating
from stemloop.cli import dashboard as viewing
from stemloop.cli import deploy as deploying
from stemloop.cli import evals as evidence
from stemloop.cli import ingest as ingesting
from stemloop.cli import launch as launching
from stemloop.cli import plan as planning
from stemloop.cli import release as shipping
from stemloop.cli import report as reporting
from stemloop.cli import rewards as checks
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

Dashboard = Annotated[bool | None, option("Show the run in a browser as it goes.", "--dashboard")]

app = typer.Typer(
    help="From an agent's traces to a better, smaller model. Start with `stemloop demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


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
    with output(as_json) as show:
        from stemloop.cli.train_output import demo_text, run_result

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
    group_size: Annotated[Count, option("Episodes for each task. Default 8.")] = None,
    max_new_tokens: NewTokens = None,
    lr: Annotated[float | None, option("Peak learning rate. Default 5e-5 with LoRA.")] = None,
    agent: Annotated[
        Text, option("Your own agent, to play the episodes.", metavar="FILE:NAME")
    ] = None,
    teacher: Annotated[Text, option("A model to distil from.", metavar="NAME")] = None,
    max_staleness: Annotated[Count, option("Steps that sampling may run ahead. Default 0.")] = None,
    eval_every: Annotated[Count, option("Steps between evaluations. Default 15.")] = None,
    save_every: Annotated[Count, option("Steps between checkpoints. Default 5.")] = None,
    seed: Seed = None,
    dashboard: Dashboard = None,
    env_arg: EnvArgs = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Train with GRPO. Repeating the command resumes the run."""
    flags = dict(locals())
    with output(as_json) as show:
        from stemloop.cli.train_output import run_result, run_text

        run = stemloop.grpo(**options_of(flags))
        show(run_result(run), run_text(run))


@app.command()
def sft(
    model: Model = None,
    data: Annotated[
        Text, option("Chat, prompt/completion, Alpaca or ShareGPT rows.", metavar="FILE")
    ] = None,
    out: Annotated[Text, option("The run folder.", metavar="DIR")] = None,
    eval_data: Annotated[Text, option("Held-out conversations.", metavar="FILE")] = None,
    steps: Annotated[Count, option("Batches to train on, in place of --epochs.")] = None,
    epochs: Annotated[float | None, option("Passes over the data. Default 1.")] = None,
    batch_size: Annotated[Count, option("Conversations in a batch. Default 8.")] = None,
    lr: Annotated[float | None, option("Peak learning rate. Default 3e-4 with LoRA.")] = None,
    min_feedback: Annotated[float | None, option("The lowest good rating. Default 0.5.")] = None,
    env: Annotated[Text, option("Gives its tools to rows that have none.", metavar="NAME")] = None,
    eval_every: Annotated[Count, option("Steps between evaluations. Default 15.")] = None,
    save_every: Annotated[Count, option("Steps between checkpoints. Default 5.")] = None,
    seed: Seed = None,
    dashboard: Dashboard = None,
    env_arg: EnvArgs = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Train on the assistant's side of conversations. Repeating the command resumes the run."""
    flags = dict(locals())
    with output(as_json) as show:
        from stemloop.cli.train_output import run_result, sft_text

        run = stemloop.sft(**options_of(flags))
        show(run_result(run), sft_text(run))


MODULES = (
    ingesting,
    curating,
    evidence,
    shipping,
    viewing,
    reporting,
    planning,
    launching,
    deploying,
)
for module in MODULES:
    for name, command in module.COMMANDS.items():
        app.command(name)(command)
app.command()(checks.score)
app.command()(checks.audit)
app.command()(checks.tasks)


@app.command()
def convert(
    trl_config: Annotated[str, typer.Argument(help="A YAML config for TRL's GRPOTrainer.")],
    as_json: AsJson = False,
) -> None:
    """Print a TRL GRPO config as one of ours, with the dropped keys."""
    with output(as_json) as show:
        from stemloop.cli.train_output import conversion_text

        result = stemloop.convert(trl_config)
        show(result, conversion_text(result))


def main() -> None:
    app(prog_name="stemloop")
