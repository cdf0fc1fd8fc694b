"""What a platform runs on each node: unpack the bundle, run the command, mirror its run."""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from stemloop.errors import InputError, StemloopError, check_version
from stemloop.formats.yaml_config import read_yaml
from stemloop.launchers import bundle, local_models, log_sync
from stemloop.launchers.kubernetes import progress
from stemloop.launchers.spec import STOP_SECONDS, runs_once
from stemloop.records import Json
from stemloop.runs.run_dir import Run
from stemloop.utils.files import read_json
from stemloop.utils.secrets import HIDDEN, scrub

POLL_SECONDS = 2
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
REPORTED = ("reward", "pass_rate", "loss", "grad_norm", "entropy", "step_seconds")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m stemloop.launchers.entry")
    parser.add_argument("command", choices=["grpo", "sft", "loop", "serve"])
    parser.add_argument("--bundle", required=True, help="a folder or a .tar.gz")
    parser.add_argument("--out", required=True, help="storage that all nodes share")
    parser.add_argument("--model", help="takes the place of the config's")
    given = parser.parse_args(arguments)
    source, out = (Path(path).expanduser().absolute() for path in (given.bundle, given.out))
    try:
        return _run(given.command, source, out, given.model)
    except (StemloopError, OSError) as error:
        print(f"error: {scrub(str(error))}", file=sys.stderr)
        return getattr(error, "exit_code", 1)


def _run(command: str, source: Path, out: Path, model: str | None) -> int:
    first = all(os.environ.get(name, "0") == "0" for name in ("RANK", "PET_NODE_RANK"))
    with _unpacked(source, out) as (folder, values):
        job = values.pop("job", {})
        check_version(job.get("format", 1), bundle.FORMAT, "the job's bundle")
        secrets = [_secret(name) for name in job.get("secrets", [])]
        variables = os.environ | {"PYTHONUNBUFFERED": "1"}
        variables.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(STOP_SECONDS))
        if once := runs_once(command, values):
            if not first:
                print("this command is one process, which the first rank runs")
                return 0
            variables = {k: v for k, v in variables.items() if k not in RANK_VARIABLES}
        if model:
            values["model"] = os.path.abspath(model) if os.path.exists(model) else model
        if model and first:  # a platform may mount the model elsewhere each time
            for adapter, base in local_models.folder_bases(out).items():
                if not os.path.exists(base):
                    local_models.rebase(adapter, Path(values["model"]))
        text = bundle.dump_config(values | _places(command, values, out))
        (folder / bundle.CONFIG_FILE).write_text(text, "utf-8")
        # -P: a shipped file must not take the place of a library's module.
        line = [sys.executable, "-P", "-m", "stemloop", command, "--config", bundle.CONFIG_FILE]
        if not once and _needs_torchrun():
            line = [sys.executable, "-P", "-m", "torch.distributed.run", "--no-python", *line]
        return _supervise(line, folder, variables, _Log(secrets), out if first else None)


def _secret(name: str) -> str:
    """Ray fills in a variable that a node lacks with nothing."""
    if not (value := os.environ.get(name)):
        raise InputError(f"job.secrets.{name} has no value on this node: set what it names there")
    return value


@contextmanager
def _unpacked(source: Path, out: Path) -> Iterator[tuple[Path, Json]]:
    """The config's paths stay relative to this folder, so a run resumes wherever that is."""
    with tempfile.TemporaryDirectory(prefix="stemloop-job-") as scratch:
        bundle.unpack(source, Path(scratch))
        values = read_yaml(Path(scratch, bundle.CONFIG_FILE))[0]
        if values.get("backend", {}).get("kind") != "ray":
            yield Path(scratch), values
            return
    out.mkdir(parents=True, exist_ok=True)  # actors on other nodes read the files too
    with tempfile.TemporaryDirectory(prefix=".bundle-", dir=out) as scratch:
        bundle.unpack(source, Path(scratch))
        yield Path(scratch), values


def _places(command: str, values: Json, out: Path) -> Json:
    """All that a command writes goes below `out`, unless it has a place on the cluster."""
    if command == "serve":
        named = {
            "checkpoints": values.get("checkpoints", "sessions"),
            "record": values.get("record"),
        }
        return {key: str(out / path) for key, path in named.items() if path}
    if command == "loop" and not (values.get("registry") or os.environ.get("STEMLOOP_REGISTRY")):
        return {"out": str(out), "registry": str(out / "registry")}
    return {"out": str(out)}


def _needs_torchrun() -> bool:
    """Kubeflow sets torchrun's options as variables. Azure ML starts each rank itself."""
    counts = {os.environ.get(name, "1") for name in ("PET_NNODES", "PET_NPROC_PER_NODE")}
    return "RANK" not in os.environ and counts != {"1"}


class _Log:
    """The one writer of standard output, so that nothing breaks into a frame or poses as one."""

    def __init__(self, secrets: Sequence[str]) -> None:
        self.secrets = [line for value in secrets for line in value.split("\n") if len(line) >= 8]
        self.lock = threading.Lock()

    def write(self, lines: Sequence[str]) -> None:
        with self.lock, suppress(OSError):  # a full log must not block the run
            sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
            sys.stdout.buffer.flush()

    def relay(self, output: IO[str]) -> None:
        while line := output.readline(2**20):
            for secret in self.secrets:
                line = line.replace(secret, HIDDEN)
            self.write([log_sync.defused(scrub(line.removesuffix("\n")))])


def _supervise(
    line: list[str], folder: Path, variables: dict[str, str], log: _Log, out: Path | None
) -> int:
    child = subprocess.Popen(
        line,
        cwd=folder,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    # Ray, like a terminal, signals the child itself; on a second signal it would not save.
    by_ray = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    signal.signal(signal.SIGTERM, lambda *_: None if by_ray else child.terminate())
    signal.signal(signal.SIGINT, lambda *_: None)
    relay = threading.Thread(target=log.relay, args=[child.stdout], daemon=True)
    relay.start()
    watcher, code = log_sync.Watcher(out, secrets=log.secrets) if out else None, None
    while code is None:
        with suppress(subprocess.TimeoutExpired):
            code = child.wait(POLL_SECONDS)
        with suppress(OSError):  # shared storage has its bad moments
            if watcher:
                _mirror(watcher, log)
    relay.join(5)  # something that the child started may still hold the pipe
    return code if code >= 0 else 128 - code


def _mirror(watcher: log_sync.Watcher, log: _Log) -> None:
    for update, lines in watcher.poll():
        log.write(lines)
        if update.name.endswith("metrics.jsonl"):
            with suppress(StemloopError, ValueError, KeyError):
                _report(update.text, Run((watcher.out / update.name).parent))


def _report(text: str, run: Run) -> None:
    rows = [row for row in map(json.loads, text.split("\n")[:-1]) if row["phase"] == "train"]
    if rows:
        last, config = rows[-1], run.config
        steps = config.get("steps") or _steps_of_epochs(run.path, config)
        figures = {key: float(last[key]) for key in REPORTED if last.get(key) is not None}
        progress.report(last["step"], steps, figures)


def _steps_of_epochs(run: Path, config: Json) -> int:
    conversations = read_json(run / "manifest.json")["tasks"]["train"]
    batches = config["epochs"] * conversations / min(config["batch_size"], conversations)
    return int(math.ceil(round(batches, 9)) or 1)


if __name__ == "__main__":
    sys.exit(main())
