"""Wraps entry.py on Azure: reads secrets, prepares the mounts, and saves the trained model."""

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
from stemloop.launchers.azure.client import azure_errors, http_client, sdk
from stemloop.launchers.local_models import set_adapter_base
from stemloop.model.resolve import ADAPTER_CONFIG
from stemloop.utils.azure_identity import sign_in

VAULT_SCOPE = "https://vault.azure.net/.default"
MODEL_FOLDERS = ("model", "grpo/model", "sft/model")  # of a run, or of a loop's last stage


def read_secret(url: str, credential: Any) -> str:
    with azure_errors(f"read {url}"):
        request = sdk("core.rest").HttpRequest("GET", url, params={"api-version": "7.4"})
        response = http_client(url, credential, VAULT_SCOPE).send_request(request)
        response.raise_for_status()
    return str(response.json()["value"])


def check_mount(out: Path) -> None:
    """Test appends and renames now, so that the job does not fail at its first checkpoint."""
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


def remove_half_renamed(out: Path) -> None:
    """Blob storage renames a folder file by file. If both names exist, it was interrupted."""
    for scratch in [*out.rglob(".*.partial"), *out.rglob(".*.removed")]:
        if scratch.is_dir() and (folder := scratch.with_name(scratch.stem[1:])).is_dir():
            shutil.rmtree(folder)


def _link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):  # by another rank of this node
        path.symlink_to(target.absolute())


def find_model(out: Path, base: Path | None, start: Path | None, links: Path | None) -> Path | None:
    """The model's path, which is the same on every rank. None leaves the config's model."""
    mounts = {name: path for name, path in {"base": base, "start": start}.items() if path}
    # Azure may put a downloaded model in a subfolder with its original name.
    mounts |= {name: path / "model" for name, path in mounts.items() if (path / "model").is_dir()}
    if links:  # link each file, because a link to the folder would be resolved to the mount
        for name, folder in mounts.items():
            for file in folder.iterdir():
                _link(links / name / file.name, file)
        mounts = {name: links / name for name in mounts}
    elif len(mounts) == 2 and (mounts["start"] / ADAPTER_CONFIG).exists():
        # The adapter names its base by the path that it had in the earlier job.
        mounts["start"] = _copy(mounts["start"], out / ".start")
        set_adapter_base(mounts["start"] / ADAPTER_CONFIG, mounts["base"].absolute())
    return mounts.get("start") or mounts.get("base")


def _copy(source: Path, folder: Path) -> Path:
    """Copy only the files' contents, since a mount can't set modes or times."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        if file.is_file():
            shutil.copyfile(file, folder / file.name)
    return folder


def run(args: argparse.Namespace) -> int:
    variables, out = dict(os.environ), args.out
    if args.ray:
        variables.setdefault("RAY_ADDRESS", "auto")  # else the run would start a second, local Ray
        variables.pop("WORLD_SIZE", None)  # no other rank will join, whatever the platform says
    if args.secret:
        credential = sign_in("managed")
        for name, _, url in (each.partition("=") for each in args.secret):
            variables[name] = read_secret(url, credential)
    if is_first := int(os.environ.get("RANK", 0)) == 0:
        check_mount(out)
        remove_half_renamed(out)
    if args.links:
        _link(args.links / "out", out)
    model = find_model(out, args.base, args.start, args.links)
    command = [*args.command, *(["--model", str(model)] if model else [])]
    with subprocess.Popen(command, env=variables) as process:
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    if code := process.returncode:
        return code if code > 0 else 128 - code
    if is_first and (trained := next((out / p for p in MODEL_FOLDERS if (out / p).is_dir()), None)):
        _copy(trained, args.trained)  # Azure registers this output as a model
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
