"""`deploy`."""

from collections.abc import Callable
from typing import Annotated

import typer

import stemloop
from stemloop.cli.common import AsJson, Config, Count, Sets, Text, option, options_of, output
from stemloop.cli.release import Registry
from stemloop.records import Json

HINTS = {"key_hint": "its key", "status_hint": "wait for it", "forward_hint": "reach it from here"}


def deploy(
    target: Annotated[str, typer.Argument(help="kubernetes or azureml.")],
    model: Annotated[Text, option("NAME, NAME@ALIAS or NAME@VERSION.", metavar="NAME")] = None,
    name: Annotated[Text, option("The server's name. Default: the model's.")] = None,
    image: Annotated[Text, option("A container image that has the engine.")] = None,
    engine: Annotated[Text, option("stemloop (the default) or vllm.")] = None,
    replicas: Annotated[Count, option("Servers behind the one address. Default 1.")] = None,
    gpus: Annotated[Count, option("GPUs for each replica. Default 1.")] = None,
    dry_run: Annotated[
        bool, option("Print the manifest, and create nothing.", "--dry-run")
    ] = False,
    registry: Registry = None,
    config: Config = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Serve a promoted model on a cluster, behind a key. Repeat it to change the model."""
    flags = dict(locals())
    job = {key: value for key in ("name", "image", "gpus") if (value := flags.pop(key)) is not None}
    del flags["target"], flags["dry_run"]
    with output(as_json) as show:
        options = options_of(flags | {"job": job or None})
        for key in {"target", "dry_run"} & options.keys():
            raise stemloop.InputError(f"unknown option {key!r} for --set")
        done = stemloop.deploy(target, dry_run=dry_run, **options)
        show(done, _text(done))


def _text(done: Json) -> str:
    if "manifest" in done:
        import yaml

        class Plain(yaml.SafeDumper):
            def ignore_aliases(self, data: object) -> bool:
                return True

        return yaml.dump_all(done["manifest"], Dumper=Plain, sort_keys=False).rstrip()
    hints = [f"{label}: {done[key]}" for key, label in HINTS.items() if key in done]
    return "\n".join([f"deployed {done['model']} at {done['url']}", *hints])


COMMANDS: dict[str, Callable[..., None]] = {"deploy": deploy}
