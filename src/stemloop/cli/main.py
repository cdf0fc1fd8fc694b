"""Assembles the `stemloop` command."""

from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperGroup

import stemloop
from stemloop.cli import data, evals, launch, release, rewards, train, ui

# The sections of `--help`, in the order of the loop.
SECTIONS: dict[str, list[Callable[..., None]]] = {
    "Run end to end": [train.demo, release.loop],
    "Prepare data": [data.ingest, data.curate, data.tasks],
    "Check rewards": [rewards.audit, rewards.score],
    "Train": [train.sft, train.grpo, train.convert],
    "Monitor": [ui.dashboard, ui.report],
    "Evaluate": [evals.eval, evals.gate, evals.leaderboard],
    "Release": [release.promote, release.rollback, release.models, release.serve, release.export],
    "Run on a cluster": [launch.plan, launch.launch, launch.jobs, launch.deploy],
}


class SectionedGroup(TyperGroup):
    """Typer groups commands only in its rich help, which is slow to import."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, functions in SECTIONS.items():
            names = [function.__name__ for function in functions]
            rows = [(n.ljust(width), self.commands[n].get_short_help_str(100)) for n in names]
            with formatter.section(title):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=SectionedGroup,
    help="Turn an agent's production traces into a better, smaller model. Try `stemloop demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for section in SECTIONS.values():
    for command in section:
        app.command()(command)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"stemloop {stemloop.__version__}")
        raise typer.Exit


VERSION = typer.Option(False, "--version", callback=_print_version, help="Print the version.")


@app.callback()
def _root(version: bool = VERSION) -> None:
    pass


def main() -> None:
    app(prog_name="stemloop")
