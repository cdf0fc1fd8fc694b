"""`launch` and `jobs`."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

import stemloop
from stemloop.cli.common import AsJson, Config, Count, Sets, Text, option, options_of, output
from stemloop.errors import unknown

if TYPE_CHECKING:
    from stemloop.launchers.launch import Job
    from stemloop.launchers.spec import JobStatus

ACTIONS = ("list", "status", "logs", "stop", "fetch")
HINTS = {"url": "address", "forward_hint": "to reach it from here", "key_hint": "its key"}
Show = Callable[[Any, str], None]


def launch(
    target: Annotated[str, typer.Argument(help="ray, kubeflow, kuberay, azureml or foundry.")],
    config: Config = None,
    image: Annotated[Text, option("A container image that has Stemloop.", metavar="NAME")] = None,
    nodes: Annotated[Count, option("Machines. Default: what the config needs.")] = None,
    gpus: Annotated[Count, option("GPUs on each. Default: what the config needs.")] = None,
    name: Annotated[Text, option("The job's name. Default: that of the run folder.")] = None,
    dry_run: Annotated[bool, option("Print the manifest, and send nothing.", "--dry-run")] = False,
    follow: Annotated[bool, option("Go on as `jobs fetch --follow` does.", "--follow")] = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Run a config on a cluster. Launching the same name again resumes its run."""
    flags = {"image": image, "nodes": nodes, "gpus": gpus, "name": name}
    with output(as_json) as show:
        from stemloop.launchers.bundle import dump_config
        from stemloop.launchers.launch import submit

        section = {key: value for key, value in flags.items() if value is not None}
        done = submit(target, config, options_of({"job": section, "sets": sets}), dry_run, follow)
        if isinstance(done, dict):
            plain = json.loads(json.dumps(done, default=str))
            show(plain, "---\n".join(map(dump_config, plain["manifest"])).removesuffix("\n"))
        elif follow:
            with _leaving(done.name):
                _fetch(done, None, True, show)
        else:
            action = "logs" if done.command == "serve" else "fetch"
            lines = [f"submitted {done.name}; to follow it: stemloop jobs {action} {done.name} -f"]
            lines += [f"{HINTS[key]}: {text}" for key, text in done.handle.items() if key in HINTS]
            show(_about(done), "\n".join(lines))


def jobs(
    action: Annotated[str, typer.Argument(help="list, status, logs, stop or fetch.")] = "list",
    name: Annotated[Text, typer.Argument(help="The job.")] = None,
    follow: Annotated[bool, option("Go on until the job has ended.", "--follow", "-f")] = False,
    out: Annotated[Text, option("For fetch. Default: the config's out.", metavar="DIR")] = None,
    as_json: AsJson = False,
) -> None:
    """Follow, stop or fetch the jobs that were launched from this machine.

    With --follow, exits with 1 unless the job succeeds. Ctrl-C leaves the job running.
    """
    stdout = sys.stdout
    with output(as_json) as show, _leaving(name if action != "stop" else None):
        if action not in ACTIONS:
            raise stemloop.InputError(unknown("action", action, ACTIONS))
        if out and action != "fetch":
            raise stemloop.InputError("--out is for `stemloop jobs fetch`")
        if action == "list":
            return _list(show)
        if not name:
            raise stemloop.InputError(f"name the job: stemloop jobs {action} NAME")
        job = stemloop.job(name)
        if action == "fetch":
            return _fetch(job, out, follow, show)
        if action == "logs":
            from stemloop.utils.console import escape_controls

            lines = job.logs(follow)
            if as_json:
                show({"name": name, "lines": list(lines)}, "")
            for line in lines:
                print(escape_controls(line), file=stdout, flush=True)
            return _exit(_ended(job)) if follow else None
        if action == "stop":
            job.stop()
        status = _ended(job) if follow else job.status()
        show(_about(job, status), _line(job, status))
        if follow and action == "status":
            _exit(status)


@contextmanager
def _leaving(name: Text) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if name is None:
            raise
        print(f"the job was not stopped; to stop it: stemloop jobs stop {name}", file=sys.stderr)
        raise typer.Exit(130) from None


def _list(show: Show) -> None:
    from stemloop.launchers import job_records

    keys = ("name", "target", "command", "time", "out")
    rows = [
        {key: getattr(job_records.load_record(name), key) for key in keys}
        for name in job_records.job_names()
    ]
    widths = {key: max((len(row[key]) for row in rows), default=0) for key in keys}
    lines = ["  ".join(row[key].ljust(widths[key]) for key in keys).rstrip() for row in rows]
    show({"jobs": rows}, "\n".join(lines) or "no job has been launched from this machine")


def _fetch(job: "Job", out: Text, follow: bool, show: Show) -> None:
    status = job.follow(out) if follow else job.status()
    try:
        run = job.fetch(out)
    except stemloop.StemloopError as error:
        if status.state != "failed" or isinstance(error, stemloop.InputError):
            raise
        raise stemloop.StemloopError(f"{_line(job, status)}; {error}") from error
    show(_about(job, status) | {"out": str(run.path)}, f"{_line(job, status)}; wrote {run.path}")
    if follow:
        _exit(status)


def _ended(job: "Job") -> "JobStatus":
    shown = None
    while not (status := job.status()).ended:
        if status != shown:
            from stemloop.utils.console import escape_controls

            print(escape_controls(_line(job, shown := status)), file=sys.stderr)
        time.sleep(3)
    return status


def _exit(status: "JobStatus") -> None:
    raise typer.Exit(int(status.state != "succeeded"))


def _about(job: "Job", status: "JobStatus | None" = None) -> dict[str, Any]:
    state = {"state": status.state, "detail": status.detail} if status else {}
    return {"name": job.name, "target": job.target, **state, "handle": job.handle}


def _line(job: "Job", status: "JobStatus") -> str:
    return f"{job.name} on {job.target}: {status.state}" + f" ({status.detail})" * bool(
        status.detail
    )


COMMANDS: dict[str, Callable[..., None]] = {"launch": launch, "jobs": jobs}
