"""`launch` and `job`: send a config to a cluster, and follow it from here."""

import logging
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal, Unpack, overload

from stemloop.errors import InputError, StemloopError, unknown
from stemloop.launchers import job_records, log_sync
from stemloop.launchers.build_spec import prepare
from stemloop.launchers.local_copy import Copy, check_free, local_copy
from stemloop.launchers.spec import JobSpec, JobStatus, Target
from stemloop.options import SubmitOptions
from stemloop.records import Json
from stemloop.runs.outputs import access_of
from stemloop.runs.registry import now
from stemloop.runs.run_dir import Run
from stemloop.utils.console import show_progress
from stemloop.utils.files import check_writable
from stemloop.utils.secrets import scrub

log = logging.getLogger("stemloop")

TARGETS = {
    "ray": "ray_jobs:RayJobs",
    "kubeflow": "kubernetes.kubeflow:Kubeflow",
    "kuberay": "kubernetes.kuberay:KubeRay",
    "azureml": "azure.azureml:AzureMl",
    "foundry": "azure.foundry:Foundry",
}
FLAGS = ("name", "image", "nodes", "gpus")
Config = str | Path | None


@overload
def launch(
    target: str, *, config: Config = None, dry_run: Literal[True], **options: Unpack[SubmitOptions]
) -> Json: ...
@overload
def launch(
    target: str,
    *,
    config: Config = None,
    dry_run: Literal[False] = False,
    **options: Unpack[SubmitOptions],
) -> "Job": ...
def launch(
    target: str, *, config: Config = None, dry_run: bool = False, **options: Unpack[SubmitOptions]
) -> "Job | Json":
    """Submit a config to ray, kubeflow, kuberay, azureml or foundry. The same name resumes.

    Options override the YAML file `config`; `name`, `image`, `nodes` and `gpus` are those of its
    `job` section. A dry run returns what would be sent, as `manifest`, `config` and `files`.
    """
    given = {f"job.{key}" if key in FLAGS else key: value for key, value in options.items()}
    return submit(target, config, given, dry_run)


def submit(
    target: str, config: Config, options: Json, dry_run: bool, follows: bool = False
) -> "Job | Json":
    with show_progress(), tempfile.TemporaryDirectory() as scratch:
        platform = _platform(target)
        prepared = prepare(config, options, platform.starts_ray, Path(scratch), target == "ray")
        spec = prepared.spec
        for note in prepared.notes:
            log.warning("%s", note)
        log.info("%s", _summary(spec, target))
        if dry_run:
            manifest = platform.manifest(spec)
            log.warning("a dry run does not check the cluster, its credentials or hub ids")
            sent = {"manifest": manifest, "config": spec.config, "files": sorted(spec.files)}
            return {"name": spec.name, "target": target, **sent, "notes": prepared.notes}
        check_writable(job_records.records_folder(), folder=True)
        _check_not_elsewhere(spec.name, target)
        try:
            check_free(spec.name, target, prepared.out)
        except InputError as error:  # often the same config's local run
            if follows:
                raise
            log.warning("%s", error)
        handle, model = platform.submit(spec), str(spec.model) if spec.model else None
        access = access_of([*spec.files.values(), spec.model])
        launched = job_records.JobRecord(
            spec.name, target, spec.job.command, now(), str(prepared.out), model, handle, access
        )
        try:
            job_records.save_record(launched)
        except OSError as error:
            platform.stop(handle)  # nobody could follow it
            raise StemloopError(f"can't record the job, so it was stopped: {error}") from error
        return Job(launched)


def _platform(target: str) -> Target:
    if target not in TARGETS:
        raise InputError(unknown("target", target, TARGETS))
    platform: Target = resolve_name(f"stemloop.launchers.{TARGETS[target]}")()
    return platform


def _summary(spec: JobSpec, target: str) -> str:
    job = spec.job
    machines = f"{job.nodes} x {job.gpus} GPUs" if job.gpus else f"{job.nodes} x CPU"
    model = f", and the model in {spec.model}" if spec.model else ""
    names = ", ".join([*spec.files][:6] + ["..."] * (len(spec.files) > 6))
    shipping = f"shipping {math.ceil(spec.size / 1024):,} KB ({names}){model}"
    return f"{spec.name}: {job.command} on {target}, {machines}; {shipping}"


def _check_not_elsewhere(name: str, target: str) -> None:
    """Its record is about to be replaced, and is the only way to stop it from here."""
    running = None
    with suppress(StemloopError):
        if (earlier := job(name)).target != target and not earlier.status().ended:
            running = earlier.target
    if running:
        raise InputError(f"{name} is still running on {running}: stop it, or use --name")


def job(name: str) -> "Job":
    """A job that was launched from this machine."""
    return Job(job_records.load_record(name))


class Job:
    """A job on a cluster. `out` is the local folder that `follow` and `fetch` write by default."""

    def __init__(self, launched: job_records.JobRecord) -> None:
        self.name, self.target, self.out = launched.name, launched.target, Path(launched.out)
        self.command, self.handle = launched.command, launched.handle
        self._launched, self._platform = launched, _platform(launched.target)

    def __repr__(self) -> str:
        return f"Job({self.name!r} on {self.target})"

    def status(self) -> JobStatus:
        """Its `state` is pending, running, succeeded, failed or stopped."""
        status = self._platform.status(self.handle)
        return JobStatus(status.state, scrub(status.detail))

    def logs(self, follow: bool = False) -> Iterator[str]:
        """The first node's lines. With `follow`, until the job has ended."""
        return self._lines(follow, None)

    def follow(self, out: str | Path | None = None) -> JobStatus:
        """Show the log, and keep the metrics and rollouts in `out` current, until the job ends."""
        with show_progress(), local_copy(self._launched, self._folder(out)) as copy:
            log.info("to watch it in a browser: stemloop dashboard %s", copy.folder)
            for line in self._lines(True, copy):
                log.info("%s", line)
        while not (status := self.status()).ended:  # a log may close first
            time.sleep(2)
        return status

    def stop(self) -> None:
        """The run is kept, and goes on when the job is launched again."""
        self._platform.stop(self.handle)

    def fetch(self, out: str | Path | None = None) -> Run:
        """The whole run, with its model; before the job's end, its metrics and rollouts so far."""
        with show_progress(), local_copy(self._launched, self._folder(out)) as copy:
            if self.status().ended:
                copy.replace(lambda folder: self._platform.fetch(self.handle, folder))
            else:
                log.warning("%s has not ended, so this is only its progress so far", self.name)
                for _ in self._lines(False, copy):
                    pass
        return Run(copy.folder)

    def _folder(self, out: str | Path | None) -> Path:
        return Path(out).expanduser() if out else self.out

    def _lines(self, follow: bool, copy: Copy | None) -> Iterator[str]:
        reader = log_sync.Reader()
        for line in self._platform.logs(self.handle, follow):
            if log_sync.MARK not in line:
                yield scrub(line.rstrip("\r\n"))
            elif copy and (update := reader.read(line)):
                copy.apply(update)
