"""`launch` and `job`: submit a config to a cluster, and follow the job from this machine."""

import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from stemloop.errors import InputError, StemloopError
from stemloop.launchers import job_records, log_sync
from stemloop.launchers.build_spec import prepare_job
from stemloop.launchers.local_copy import LocalCopy, check_folder_is_free, open_local_copy
from stemloop.launchers.polling import wait_until
from stemloop.launchers.spec import JobSpec, JobStatus, Target, load_platform
from stemloop.options import SubmitOptions
from stemloop.records import Json
from stemloop.runs.outputs import access_of
from stemloop.runs.registry import utc_now
from stemloop.runs.run_dir import Run
from stemloop.utils.console import show_progress
from stemloop.utils.files import check_writable
from stemloop.utils.secrets import scrub

log = logging.getLogger("stemloop")

TARGETS = {
    "ray": "ray_jobs:RayTarget",
    "kubeflow": "kubernetes.kubeflow:KubeflowTarget",
    "kuberay": "kubernetes.kuberay:KubeRayTarget",
    "azureml": "azure.azureml:AzureMlTarget",
    "foundry": "azure.foundry:FoundryTarget",
}
JOB_KEYS = ("name", "image", "nodes", "gpus")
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
    """Run a config as a job on `target`: ray, kubeflow, kuberay, azureml or foundry.

    Options override the YAML file `config`. `name`, `image`, `nodes` and `gpus` are short for keys
    of its `job` section. Launching the same name again resumes the run. Returns a `Job`, or with
    `dry_run` a dict of what would be sent: the `manifest`, `config` and `files`.
    """
    given = {f"job.{key}" if key in JOB_KEYS else key: value for key, value in options.items()}
    return submit(target, config, given, dry_run)


def submit(
    target: str, config: Config, options: Json, dry_run: bool, follows: bool = False
) -> "Job | Json":
    """Do the work of `launch`. If the caller `follows` the job, its local folder must be free."""
    with show_progress(), tempfile.TemporaryDirectory() as scratch:
        platform: Target[Any] = load_platform(target, TARGETS)
        is_ray = target == "ray"  # the one target whose cluster exists already, and needs no image
        spec, out, notes = prepare_job(config, options, platform.starts_ray, Path(scratch), is_ray)
        for note in notes:
            log.warning("%s", note)
        log.info("%s", _summarize(spec, target))
        if dry_run:
            manifest = platform.manifest(spec)
            if not is_ray:
                spec.job.warn_if_no_image()
            log.warning("a dry run does not check the cluster, its credentials or hub ids")
            sent = {"manifest": manifest, "config": spec.config, "files": sorted(spec.files)}
            return {"name": spec.name, "target": target, **sent, "notes": notes}
        check_writable(job_records.records_folder(), folder=True)
        _check_not_running_elsewhere(spec.name, target)
        try:
            check_folder_is_free(spec.name, target, out)
        except InputError as error:  # often it holds a local run of the same config
            if follows:
                raise
            log.warning("%s", error)
        handle = platform.submit(spec)
        record = job_records.JobRecord(
            name=spec.name,
            target=target,
            command=spec.job.command,
            time=utc_now(),
            out=str(out),
            model=str(spec.model) if spec.model else None,
            handle=handle.model_dump(exclude_unset=True),
            access=access_of([*spec.files.values(), spec.model]),
        )
        try:
            job_records.save_record(record)
        except OSError as error:
            platform.stop(handle)  # without a record, nobody could follow or stop it
            raise StemloopError(f"can't record the job, so it was stopped: {error}") from error
        return Job(record)


def _summarize(spec: JobSpec, target: str) -> str:
    size = math.ceil(sum(file.stat().st_size for file in spec.files.values()) / 1024)
    names = ", ".join([*spec.files][:6] + ["..."] * (len(spec.files) > 6))
    model = f", and the model in {spec.model}" if spec.model else ""
    what = f"{spec.job.command} on {target}, {spec.job.describe_machines()}"
    return f"{spec.name}: {what}; uploading {size:,} KB ({names}){model}"


def _check_not_running_elsewhere(name: str, target: str) -> None:
    """The new record replaces the old one, without which the old job could not be stopped."""
    running = None
    with suppress(StemloopError):
        if (earlier := job(name)).target != target and not earlier.status().ended:
            running = earlier.target
    if running:
        raise InputError(f"{name} is still running on {running}: stop it, or use --name")


def job(name: str) -> "Job":
    """Return the `Job` that was launched from this machine under `name`."""
    return Job(job_records.load_record(name))


class Job:
    """A job on a cluster. `out` is the local folder that `follow` and `fetch` write by default."""

    def __init__(self, record: job_records.JobRecord) -> None:
        self.name, self.target, self.out = record.name, record.target, Path(record.out)
        self.command, self.handle = record.command, record.handle
        self._record = record
        self._platform: Target[Any] = load_platform(record.target, TARGETS)
        self._handle = self._platform.handle_type.model_construct(**record.handle)

    def __repr__(self) -> str:
        return f"Job({self.name!r} on {self.target})"

    def status(self) -> JobStatus:
        """The job's status, whose `state` is pending, running, succeeded, failed or stopped."""
        status = self._platform.status(self._handle)
        return JobStatus(status.state, scrub(status.detail))

    def logs(self, follow: bool = False) -> Iterator[str]:
        """Yield the lines of the first node's log. With `follow`, go on until the job ends."""
        return self._read_log(follow, None)

    def follow(self, out: str | Path | None = None) -> JobStatus:
        """Print the log and sync metrics and rollouts to `out` until the job ends."""
        with show_progress(), open_local_copy(self._record, out) as copy:
            log.info("to watch it in a browser: stemloop dashboard %s", copy.folder)
            for line in self._read_log(True, copy):
                log.info("%s", line)
        wait_until(lambda: self.status().ended)  # the log may close before the job ends
        return self.status()

    def stop(self) -> None:
        """Stop the job. Its run is kept, and resumes when the job is launched again."""
        self._platform.stop(self._handle)

    def fetch(self, out: str | Path | None = None) -> Run:
        """Download the run to `out`. Until the job ends, that is only its metrics and rollouts."""
        with show_progress(), open_local_copy(self._record, out) as copy:
            if self.status().ended:
                copy.replace(lambda folder: self._platform.fetch(self._handle, folder))
            else:
                log.warning("%s has not ended, so this is only its progress so far", self.name)
                for _ in self._read_log(False, copy):
                    pass
        return Run(copy.folder)

    def _read_log(self, follow: bool, copy: LocalCopy | None) -> Iterator[str]:
        """Yield the log's text, and apply the file updates in it to `copy`."""
        reader = log_sync.FrameReader()
        for line in self._platform.logs(self._handle, follow):
            if log_sync.MARK not in line:
                yield scrub(line.rstrip("\r\n"))
            elif copy and (update := reader.read(line)):
                copy.apply(update)
