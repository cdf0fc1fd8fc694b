"""The commands for clusters: `plan`, `launch`, `jobs` and `deploy`."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import typer

import stemloop
from stemloop.cli import flags
from stemloop.cli.flags import Int, Str, Strs, argument, option, switch, to_options
from stemloop.cli.printing import REJECTED, Output, Printer, plain_table
from stemloop.errors import unknown
from stemloop.records import Json
from stemloop.utils.console import escape_controls

if TYPE_CHECKING:
    from stemloop.launchers.launch import Job
    from stemloop.launchers.spec import JobStatus

ACTIONS = ("list", "status", "logs", "stop", "fetch")
JOB_HINTS = {"url": "address", "forward_hint": "to reach it from here", "key_hint": "its key"}
HINTS = {"key_hint": "its key", "status_hint": "wait for it", "forward_hint": "reach it from here"}
DRY_RUN = switch("Print the manifest, and create nothing.", "--dry-run", default=False)


def plan(
    config: Str = flags.CONFIG,
    model: Str = flags.MODEL,
    command: Str = option("grpo, sft, loop or serve. Default: job.command, else grpo.", "NAME"),
    nodes: Int = option("The number of machines. Default: job.nodes."),
    gpus: Int = option("GPUs per machine. Default: job.gpus, else as needed."),
    gpu: Str = option("A GPU, such as h100 (default) or a100-40, or its memory: 24GB.", "CARD"),
    sets: Strs = flags.SETS,
) -> Output:
    """Estimate a job's GPU memory, without loading the model.

    Exits with 2 if the GPU layout can't work, and with 3 if the estimate does not fit.
    """
    result = stemloop.plan(**to_options(locals()))
    notes = [f"note: {note}" for note in result["notes"]]
    text = "\n".join([*map(_stage_text, result["stages"]), *notes])
    return Output(result, text, 0 if result["fits"] else REJECTED)


def launch(
    target: str = argument("One of ray, kubeflow, kuberay, azureml or foundry.", default=...),
    config: Str = flags.CONFIG,
    image: Str = option("A container image that has Stemloop.", "NAME"),
    nodes: Int = option("The number of machines. Default: what the config needs."),
    gpus: Int = option("GPUs per machine. Default: what the config needs."),
    name: Str = option("The job's name. Default: the name of the run's folder."),
    dry_run: bool = DRY_RUN,
    follow: bool = switch("Then fetch its results until it ends.", "--follow", default=False),
    sets: Strs = flags.SETS,
) -> Output:
    """Submit a config as a job to a cluster. Launch the same name again to resume its run."""
    from stemloop.launchers.launch import submit

    section = to_options({"image": image, "nodes": nodes, "gpus": gpus, "name": name})
    job = submit(target, config, to_options({"job": section, "sets": sets}), dry_run, follow)
    if isinstance(job, dict):
        return _dry_run_output(job)
    if follow:
        with _detach_on_interrupt(job.name):
            return _fetch(job, None, follow=True)
    action = "logs" if job.command == "serve" else "fetch"
    lines = [f"submitted {job.name}; to follow it: stemloop jobs {action} {job.name} -f"]
    lines += [f"{JOB_HINTS[key]}: {text}" for key, text in job.handle.items() if key in JOB_HINTS]
    return Output(_job_json(job), "\n".join(lines))


def jobs(
    printer: Printer,
    action: str = argument("list (the default), status, logs, stop or fetch.", default="list"),
    name: Str = argument("The job's name. Every action but list needs it."),
    follow: bool = switch("Keep going until the job ends.", "--follow", "-f", default=False),
    out: Str = option("Where fetch writes. Default: the config's out.", "DIR"),
) -> Output:
    """List, follow, stop or fetch jobs launched from this machine.

    With --follow, exits with 1 unless the job succeeds. Ctrl-C leaves the job running.
    """
    if action not in ACTIONS:
        raise stemloop.InputError(unknown("action", action, ACTIONS))
    if out and action != "fetch":
        raise stemloop.InputError("--out is for `stemloop jobs fetch`")
    if action == "list":
        return _list_jobs()
    if not name:
        raise stemloop.InputError(f"name the job: stemloop jobs {action} NAME")
    with nullcontext() if action == "stop" else _detach_on_interrupt(name):
        job = stemloop.job(name)
        if action == "fetch":
            return _fetch(job, out, follow)
        if action == "logs":
            lines = job.logs(follow)
            if printer.as_json:
                printer.show({"name": name, "lines": list(lines)}, "")
            else:
                for line in lines:
                    printer.show({}, line)
            raise typer.Exit(int(follow and _wait(job).state != "succeeded"))
        if action == "stop":
            job.stop()
        status = _wait(job) if follow else job.status()
    failed = follow and action == "status" and status.state != "succeeded"
    return Output(_job_json(job, status), _status_text(job, status), int(failed))


def deploy(
    target: str = argument("Where to serve: kubernetes or azureml.", default=...),
    model: Str = option("A promoted NAME, NAME@ALIAS or NAME@VERSION.", "NAME"),
    name: Str = option("The server's name. Default: the model's name."),
    image: Str = option("A container image that has the inference engine."),
    engine: Str = option("The inference engine: stemloop (the default) or vllm."),
    replicas: Int = option("The number of servers behind the address. Default 1."),
    gpus: Int = option("GPUs for each replica. Default 1."),
    dry_run: bool = DRY_RUN,
    registry: Str = flags.REGISTRY,
    config: Str = flags.CONFIG,
    sets: Strs = flags.SETS,
) -> Output:
    """Serve a promoted model on a cluster, behind an API key. Repeat it to change the model."""
    given = dict(locals())
    job = to_options({key: given.pop(key) for key in ("name", "image", "gpus")})
    options = to_options(given | {"job": job or None}, reserved=("target", "dry_run"))
    result = stemloop.deploy(target, dry_run=dry_run, **options)
    if "manifest" in result:
        return _dry_run_output(result)
    hints = [f"{label}: {result[key]}" for key, label in HINTS.items() if key in result]
    return Output(result, "\n".join([f"deployed {result['model']} at {result['url']}", *hints]))


def _dry_run_output(result: Json) -> Output:
    from stemloop.launchers.bundle import dump_config

    plain = json.loads(json.dumps(result, default=str))  # no object twice, so no YAML aliases
    return Output(plain, "---\n".join(map(dump_config, plain["manifest"])).removesuffix("\n"))


@contextmanager
def _detach_on_interrupt(name: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(f"the job was not stopped; to stop it: stemloop jobs stop {name}", file=sys.stderr)
        raise typer.Exit(130) from None


def _list_jobs() -> Output:
    from stemloop.launchers import job_records

    keys = ("name", "target", "command", "time", "out")
    records = map(job_records.load_record, job_records.job_names())
    rows = [{key: getattr(record, key) for key in keys} for record in records]
    table = plain_table([list(row.values()) for row in rows])
    return Output({"jobs": rows}, table or "no job has been launched from this machine")


def _fetch(job: "Job", out: Str, follow: bool) -> Output:
    status = job.follow(out) if follow else job.status()
    try:
        run = job.fetch(out)
    except stemloop.StemloopError as error:
        if status.state != "failed" or isinstance(error, stemloop.InputError):
            raise
        raise stemloop.StemloopError(f"{_status_text(job, status)}; {error}") from error
    result = _job_json(job, status) | {"out": str(run.path)}
    failed = follow and status.state != "succeeded"
    return Output(result, f"{_status_text(job, status)}; wrote {run.path}", int(failed))


def _wait(job: "Job") -> "JobStatus":
    last = None
    while not (status := job.status()).ended:
        if status != last:
            print(escape_controls(_status_text(job, last := status)), file=sys.stderr)
        time.sleep(3)
    return status


def _job_json(job: "Job", status: "JobStatus | None" = None) -> Json:
    state = {"state": status.state, "detail": status.detail} if status else {}
    return {"name": job.name, "target": job.target, **state, "handle": job.handle}


def _status_text(job: "Job", status: "JobStatus") -> str:
    detail = f" ({status.detail})" if status.detail else ""
    return f"{job.name} on {job.target}: {status.state}{detail}"


def _stage_text(stage: Json) -> str:
    lines = [
        f"{stage['stage']} of {stage['model']} on {stage['devices']} x {stage['device']}: "
        f"{stage['parameters'] / 1e6:,.0f}M parameters, {stage['trained'] / 1e6:,.0f}M trained, "
        f"up to {stage['tokens']:,} tokens"
    ]
    for role in stage["roles"]:
        memory = f"{role['gigabytes']:.1f} of {role['limit']:.1f} GB"
        lines.append(f"  {role['count']} x {role['role']}: {memory}")
        lines += [f"    {name:<12}{size:7.1f}" for name, size in role["parts"].items()]
    return "\n".join([*lines, "fits" if stage["fits"] else f"does not fit: {stage['fix']}"])
