"""The program on each node: it unpacks the bundle, runs the command, and syncs the run."""

import argparse
import json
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

from stemloop.config_loader import validate
from stemloop.errors import InputError, StemloopError, check_version
from stemloop.formats.yaml_config import read_yaml
from stemloop.launchers import bundle, local_models, log_sync
from stemloop.launchers.kubernetes import progress
from stemloop.launchers.spec import STOP_SECONDS, is_single_process
from stemloop.model.config import BackendConfig
from stemloop.records import Json
from stemloop.runs.run_dir import Run
from stemloop.train.config import SftConfig
from stemloop.utils.files import read_json
from stemloop.utils.secrets import HIDDEN, scrub

POLL_SECONDS = 2
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
PROGRESS_METRICS = ("reward", "pass_rate", "loss", "grad_norm", "entropy", "step_seconds")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m stemloop.launchers.entry")
    parser.add_argument("command", choices=["grpo", "sft", "loop", "serve"])
    parser.add_argument("--bundle", required=True, help="a folder or a .tar.gz")
    parser.add_argument("--out", required=True, help="a folder that all nodes share")
    parser.add_argument("--model", help="overrides the config's model")
    args = parser.parse_args(arguments)
    source, out = (Path(path).expanduser().absolute() for path in (args.bundle, args.out))
    try:
        return _run(args.command, source, out, args.model)
    except (StemloopError, OSError) as error:
        print(f"error: {scrub(str(error))}", file=sys.stderr)
        return getattr(error, "exit_code", 1)


def _run(command: str, source: Path, out: Path, model: str | None) -> int:
    is_first = all(os.environ.get(name, "0") == "0" for name in ("RANK", "PET_NODE_RANK"))
    with _unpack_bundle(source, out) as (folder, values):
        job = values.pop("job", {})
        check_version(job.get("format", 1), bundle.FORMAT, "the job's bundle")
        backend = validate(BackendConfig, values.get("backend", {}), {})
        secrets = [_read_secret(name) for name in job.get("secrets", [])]
        variables = os.environ | {"PYTHONUNBUFFERED": "1"}
        variables.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(STOP_SECONDS))
        if single_process := is_single_process(command, backend):
            if not is_first:
                print("this command is one process, which the first rank runs")
                return 0
            variables = {k: v for k, v in variables.items() if k not in RANK_VARIABLES}
        if model:
            values["model"] = os.path.abspath(model) if os.path.exists(model) else model
        if model and is_first:  # a platform may mount the model at a new path on each restart
            for adapter, base in local_models.find_adapter_bases(out).items():
                if not os.path.exists(base):
                    local_models.set_adapter_base(adapter, Path(values["model"]))
        text = bundle.dump_config(values | _output_paths(command, values, out))
        (folder / bundle.CONFIG_FILE).write_text(text, "utf-8")
        # -P keeps an uploaded file from shadowing a library's module.
        line = [sys.executable, "-P", "-m", "stemloop", command, "--config", bundle.CONFIG_FILE]
        if not single_process and _needs_torchrun():
            line = [sys.executable, "-P", "-m", "torch.distributed.run", "--no-python", *line]
        return _supervise(line, folder, variables, _JobLog(secrets), out if is_first else None)


def _read_secret(name: str) -> str:
    """An empty value counts as missing: Ray expands an unset variable to that."""
    if not (value := os.environ.get(name)):
        raise InputError(f"job.secrets.{name} has no value on this node: set what it names there")
    return value


@contextmanager
def _unpack_bundle(source: Path, out: Path) -> Iterator[tuple[Path, Json]]:
    """Yield a temporary copy of the bundle, and its config, whose paths are relative to it."""
    with tempfile.TemporaryDirectory(prefix="stemloop-job-") as scratch:
        bundle.unpack(source, Path(scratch))
        values = read_yaml(Path(scratch, bundle.CONFIG_FILE))[0]
        if values.get("backend", {}).get("kind") != "ray":
            yield Path(scratch), values
            return
    out.mkdir(parents=True, exist_ok=True)  # Ray actors on other nodes need the files too
    with tempfile.TemporaryDirectory(prefix=".bundle-", dir=out) as scratch:
        bundle.unpack(source, Path(scratch))
        yield Path(scratch), values


def _output_paths(command: str, values: Json, out: Path) -> Json:
    """The options that put a command's output below `out`. Absolute paths stay as they are."""
    if command == "serve":
        paths = {"checkpoints": "sessions"} | values
        return {key: str(out / paths[key]) for key in ("checkpoints", "record") if paths.get(key)}
    if command == "loop" and not (values.get("registry") or os.environ.get("STEMLOOP_REGISTRY")):
        return {"out": str(out), "registry": str(out / "registry")}
    return {"out": str(out)}


def _needs_torchrun() -> bool:
    """Kubeflow sets torchrun's options as variables. Azure ML starts each rank itself."""
    counts = {os.environ.get(name, "1") for name in ("PET_NNODES", "PET_NPROC_PER_NODE")}
    return "RANK" not in os.environ and counts != {"1"}


class _JobLog:
    """The only writer of stdout. It hides secrets, and keeps the command's output out of frames."""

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
            self.write([log_sync.escape_marker(scrub(line.removesuffix("\n")))])


def _supervise(
    line: list[str], folder: Path, variables: dict[str, str], log: _JobLog, out: Path | None
) -> int:
    """Run the command and relay its output. If `out` is given, sync that folder through the log."""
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
    # Ray and terminals signal the child directly. A second signal would make it skip its save.
    by_ray = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    signal.signal(signal.SIGTERM, lambda *_: None if by_ray else child.terminate())
    signal.signal(signal.SIGINT, lambda *_: None)
    relay = threading.Thread(target=log.relay, args=[child.stdout], daemon=True)
    relay.start()
    watcher, code = log_sync.RunWatcher(out, secrets=log.secrets) if out else None, None
    while code is None:
        with suppress(subprocess.TimeoutExpired):
            code = child.wait(POLL_SECONDS)
        with suppress(OSError):  # shared storage can fail briefly
            if watcher:
                _sync_run(watcher, log)
    relay.join(5)  # something that the child started may still hold the pipe
    return code if code >= 0 else 128 - code


def _sync_run(watcher: log_sync.RunWatcher, log: _JobLog) -> None:
    for update, lines in watcher.poll():
        log.write(lines)
        if update.name.endswith("metrics.jsonl"):
            with suppress(StemloopError, ValueError, KeyError):
                _report_progress(update.text, Run((watcher.out / update.name).parent))


def _report_progress(text: str, run: Run) -> None:
    """Tell Kubeflow Trainer about the last training step in some new rows of metrics.jsonl."""
    rows = [row for row in map(json.loads, text.split("\n")[:-1]) if row["phase"] == "train"]
    if rows:
        last, config = rows[-1], run.config
        if not (steps := config.get("steps")):
            conversations = read_json(run.path / "manifest.json")["tasks"]["train"]
            steps = SftConfig.model_construct(**config).count_steps(conversations)
        metrics = {key: float(last[key]) for key in PROGRESS_METRICS if last.get(key) is not None}
        progress.report_progress(last["step"], steps, metrics)


if __name__ == "__main__":
    sys.exit(main())
