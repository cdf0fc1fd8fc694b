"""What runs around the entry point on an Azure node: secrets, mounts, and the trained model."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from stemloop.errors import StemloopError
from stemloop.launchers.azure.client import asking, pipeline, sdk
from stemloop.launchers.local_models import rebase
from stemloop.model.resolve import ADAPTER_CONFIG
from stemloop.utils.azure_identity import sign_in

VAULT = "https://vault.azure.net/.default"
TRAINED = ("model", "grpo/model", "sft/model")  # of a run, or of a loop's last training


def read_secret(url: str, credential: Any) -> str:
    with asking(f"read {url}"):
        request = sdk("core.rest").HttpRequest("GET", url, params={"api-version": "7.4"})
        response = pipeline(url, credential, VAULT).send_request(request)
        response.raise_for_status()
    return str(response.json()["value"])


def check_mount(out: Path) -> None:
    """Find out now, and not at the first checkpoint."""
    trial = out / ".trial"
    shutil.rmtree(trial, ignore_errors=True)
    try:
        (trial / "a").mkdir(parents=True)
        for _ in range(2):
            with (trial / "a" / "a").open("a") as file:
                file.write("x")
        (trial / "a" / "a").replace(trial / "a" / "b")
        if ((trial / "a").rename(trial / "b") / "b").read_text() != "xx":
            raise OSError("an append was lost")
    except OSError as error:
        raise StemloopError(
            f"the output's mount must allow appends and renames ({error}): "
            "set job.storage to storage with a hierarchical namespace"
        ) from error
    finally:
        shutil.rmtree(trial, ignore_errors=True)


def drop_half_moved(out: Path) -> None:
    """Blob storage renames a folder file by file. If both names exist, it was cut short."""
    for scratch in [*out.rglob(".*.partial"), *out.rglob(".*.removed")]:
        if scratch.is_dir() and (folder := scratch.with_name(scratch.stem[1:])).is_dir():
            shutil.rmtree(folder)


def _link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):  # by another rank of this node
        path.symlink_to(target.absolute())


def _model_in(mount: Path) -> Path:
    """A model that is downloaded may keep its folder's name."""
    return mount / "model" if (mount / "model").is_dir() else mount


def model_for(out: Path, base: Path | None, start: Path | None, links: Path | None) -> Path | None:
    """Where every rank finds the model to train, if it is not the config's."""
    given = {name: _model_in(p) for name, p in {"base": base, "start": start}.items() if p}
    if links:  # file by file, since a model's folder is known by its real path
        for name, folder in given.items():
            for file in folder.iterdir():
                _link(links / name / file.name, file)
        given = {name: links / name for name in given}
    elif len(given) == 2 and (given["start"] / ADAPTER_CONFIG).exists():
        # The adapter names its base by the path that it had in the earlier job.
        given["start"] = _copy(given["start"], out / ".start")
        rebase(given["start"] / ADAPTER_CONFIG, given["base"].absolute())
    return given.get("start") or given.get("base")


def _copy(source: Path, folder: Path) -> Path:
    """Contents only: a mount has no modes or times to set."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        if file.is_file():
            shutil.copyfile(file, folder / file.name)
    return folder


def run(given: argparse.Namespace) -> int:
    variables, out = dict(os.environ), given.out
    if given.ray:
        variables.setdefault("RAY_ADDRESS", "auto")  # or the run starts a Ray of its own, here
        variables.pop("WORLD_SIZE", None)  # no other rank will join, whatever the platform says
    if given.secret:
        credential = sign_in("managed")
        for name, _, url in (each.partition("=") for each in given.secret):
            variables[name] = read_secret(url, credential)
    if first := int(os.environ.get("RANK", 0)) == 0:
        check_mount(out)
        drop_half_moved(out)
    if given.links:
        _link(given.links / "out", out)
    model = model_for(out, given.base, given.start, given.links)
    command = [*given.command, *(["--model", str(model)] if model else [])]
    with subprocess.Popen(command, env=variables) as process:
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    if code := process.returncode:
        return code if code > 0 else 128 - code
    if first and (trained := next((out / p for p in TRAINED if (out / p).is_dir()), None)):
        _copy(trained, given.trained)  # which Azure registers
    return 0


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("out", "trained", "base", "start", "links"):
        parser.add_argument(f"--{name}", type=Path, required=name in ("out", "trained"))
    parser.add_argument("--secret", action="append")
    parser.add_argument("--ray", action="store_true", help="this is the head of a Ray cluster")
    parser.add_argument("command", nargs="+")
    try:
        sys.exit(run(parser.parse_args()))
    except StemloopError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
