"""`plan`."""

from collections.abc import Callable
from typing import Annotated

import typer

import stemloop
from stemloop.cli.common import AsJson, Config, Count, Model, Sets, Text, option, options_of, output
from stemloop.records import Json


def plan(
    config: Config = None,
    model: Model = None,
    command: Annotated[
        Text, option("grpo, sft, loop or serve. Default: job.command, else grpo.", metavar="NAME")
    ] = None,
    nodes: Annotated[Count, option("Machines. Default: job.nodes.")] = None,
    gpus: Annotated[Count, option("GPUs on each. Default: job.gpus, else what it takes.")] = None,
    gpu: Annotated[
        Text,
        option(
            "A card, as h100 (default), 4090 or a100-40; or its memory, as 24GB.", metavar="CARD"
        ),
    ] = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Estimate the memory on each GPU, and check the layout, without loading the model.

    Exits with 2 if the layout can't work, and with 3 if the estimate does not fit.
    """
    flags = dict(locals())
    with output(as_json) as show:
        result = stemloop.plan(**options_of(flags))
        notes = [f"note: {note}" for note in result["notes"]]
        show(result, "\n".join([*map(_stage_text, result["stages"]), *notes]))
    raise typer.Exit(0 if result["fits"] else 3)


def _stage_text(stage: Json) -> str:
    lines = [
        f"{stage['stage']} of {stage['model']} on {stage['devices']} x {stage['device']}: "
        f"{stage['parameters'] / 1e6:,.0f}M parameters, {stage['trained'] / 1e6:,.0f}M trained, "
        f"up to {stage['tokens']:,} tokens"
    ]
    for role in stage["roles"]:
        lines.append(
            f"  {role['count']} x {role['role']}: {role['gigabytes']:.1f} of {role['limit']:.1f} GB"
        )
        lines += [f"    {name:<12}{size:7.1f}" for name, size in role["parts"].items()]
    return "\n".join([*lines, "fits" if stage["fits"] else f"does not fit: {stage['fix']}"])


COMMANDS: dict[str, Callable[..., None]] = {"plan": plan}
