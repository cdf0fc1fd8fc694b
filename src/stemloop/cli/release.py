"""The commands that put a model into production."""

from collections.abc import Callable
from typing import Annotated

import typer

import stemloop
from stemloop.cli.common import AsJson, Config, Count, Model, Sets, Text, option, options_of, output
from stemloop.records import Json

Registry = Annotated[
    Text, option("Default: $STEMLOOP_REGISTRY, else runs/registry.", metavar="DIR")
]
Trained = Annotated[
    str, option("A model, adapter or run folder; or NAME@ALIAS.", "--model", metavar="NAME")
]


def promote(
    name: Annotated[
        str, option("NAME or NAME@ALIAS; the default alias is prod.", "--name", metavar="NAME")
    ],
    model: Trained,
    verdict: Annotated[
        Text, option("The gate.json of this model, or its folder.", metavar="FILE")
    ] = None,
    force: Annotated[
        bool, option("Promote without a passing verdict. This is recorded.", "--force")
    ] = False,
    registry: Registry = None,
    as_json: AsJson = False,
) -> None:
    """Put a model that passed the gate into the registry, under an alias."""
    with output(as_json) as show:
        done = stemloop.promote(
            model=model, name=name, verdict=verdict, force=force, registry=registry
        )
        show(done, _moved(done))


def rollback(
    name: Annotated[str, typer.Argument(help="NAME or NAME@ALIAS.")],
    registry: Registry = None,
    as_json: AsJson = False,
) -> None:
    """Undo the last promotion."""
    with output(as_json) as show:
        done = stemloop.rollback(name, registry=registry)
        show(done, _moved(done))


def _moved(event: Json) -> str:
    was = f" (it was {event['previous']})" if event.get("previous") else ""
    forced = ", by force" if event.get("forced") else ""
    return f"{event['name']}@{event['alias']} is version {event['version']}{was}{forced}"


def models(
    name: Annotated[Text, typer.Argument(help="One model, with its lineage and history.")] = None,
    registry: Registry = None,
    as_json: AsJson = False,
) -> None:
    """List the registry's models, versions and aliases."""
    with output(as_json) as show:
        from stemloop.cli.release_output import models_text

        found = stemloop.models(name, registry=registry)
        show(found, models_text(found, detailed=name is not None))


def export(
    out: Annotated[str, option("A new folder.", metavar="DIR")],
    model: Trained,
    dtype: Annotated[
        str, option("float32 (the default, and exact), bfloat16 or float16.")
    ] = "float32",
    format: Annotated[str, option("transformers (the default) or mlflow.")] = "transformers",
    registry: Registry = None,
    as_json: AsJson = False,
) -> None:
    """Write a transformers folder or an MLflow model, with the adapter merged in."""
    with output(as_json) as show:
        folder = stemloop.export(
            model=model, out=out, dtype=dtype, format=format, registry=registry
        )
        show({"out": str(folder)}, f"wrote {out}")


def serve(
    model: Model = None,
    port: Annotated[Count, option("Default 8000.")] = None,
    host: Annotated[Text, option("Default 127.0.0.1. Any other needs an API key.")] = None,
    api_key: Annotated[Text, option("Default: $STEMLOOP_API_KEY.", metavar="KEY")] = None,
    record: Annotated[Text, option("Gets traces and feedback.", metavar="FILE")] = None,
    train: Annotated[bool | None, option("Offer training sessions too.", "--train")] = None,
    name: Annotated[Text, option("Another name for requests to use.")] = None,
    registry: Registry = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Serve a model with OpenAI's routes. An alias such as support@prod is followed."""
    flags = dict(locals())
    with output(as_json) as show:
        stemloop.serve(
            on_ready=lambda at: show(at, f"serving {at['model']} at {at['url']}/v1"),
            **options_of(flags),
        )


def loop(
    config: Annotated[str, option("The YAML file that describes the loop.", metavar="FILE")],
    out: Annotated[Text, option("Gets one folder for each stage.", metavar="DIR")] = None,
    registry: Registry = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """From traces to a promoted model, as one job. Stages that are up to date are skipped.

    Exits with 3 if the audit or the gate says no, and with 4 if the gate can't tell.
    """
    flags = dict(locals())
    with output(as_json) as show:
        from stemloop.cli.release_output import loop_text

        result = stemloop.loop(**options_of(flags))
        show(result, loop_text(result))
    raise typer.Exit(
        {"hole": 3, "fail": 3, "withdrawn": 3, "inconclusive": 4}.get(result["outcome"], 0)
    )


COMMANDS: dict[str, Callable[..., None]] = {
    command.__name__: command for command in (loop, promote, rollback, models, serve, export)
}
