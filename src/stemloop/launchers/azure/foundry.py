"""A command job on Microsoft Foundry (preview), which starts Ray and runs it on the head."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stemloop.errors import InputError, StemloopError
from stemloop.launchers.azure import blobs, command_job, validation
from stemloop.launchers.azure.client import asking, found, sdk, undoing
from stemloop.launchers.azure.foundry_project import FORM, PREVIEW, WHOLE, Project, endpoint_of
from stemloop.launchers.config import LaunchConfig
from stemloop.launchers.spec import JobSpec, JobStatus
from stemloop.model.config import UNREPORTED
from stemloop.records import Json

log = logging.getLogger("stemloop")

TAG, PRESET_GPUS = "stemloop", 8
MACHINES = {"a100": "Singularity.ND96amsr_A100_v4", "h100": "Singularity.ND96r_H100_v5"}
CPU_MACHINE = "Singularity.D4_v3"
COMPUTE = (
    rf"{validation.GROUP}/Microsoft\.CognitiveServices/accounts/[-.\w]+/computes/{validation.WORD}"
)
COMPUTE_FORM = (
    "/subscriptions/ID/resourceGroups/GROUP/providers/Microsoft.CognitiveServices"
    "/accounts/ACCOUNT/computes/NAME"
)


@dataclass(frozen=True)
class Dataset:
    name: str
    version: str
    files: blobs.Files


class Foundry:
    starts_ray = True

    def manifest(self, spec: JobSpec) -> list[Json]:
        datasets, job, stamp = _datasets(spec), spec.job, command_job.stamp()
        validation.note_image(job)
        url = endpoint_of(job.project or FORM)
        account, project = urlsplit(url).netloc.partition(".")[0], url.rpartition("/")[2]
        versions = {key: (each.name, each.version) for key, each in datasets.items()}
        versions |= {"start": (f"{job.start_from}-model", "LATEST")} if job.start_from else {}
        data = f"azureai://accounts/{account}/projects/{project}/data"
        inputs = {key: f"{data}/{name}/versions/{at}" for key, (name, at) in versions.items()}
        uploads = [
            {
                "dataset": d.name,
                "version": d.version,
                "connection": job.storage,
                "files": [*d.files],
            }
            for d in datasets.values()
        ]
        route = f"{url}/jobs/{spec.name}-{stamp}?api-version={PREVIEW}"
        return [*uploads, {"method": "PUT", "url": route, "body": _body(spec, stamp, inputs, None)}]

    def submit(self, spec: JobSpec) -> Json:
        datasets, job = _datasets(spec), spec.job
        validation.need_image(job)
        project = Project(job.project, job.credential)
        if not job.compute:
            raise InputError(f"name the compute: --set job.compute={COMPUTE_FORM}")
        with asking("check the project"):
            earlier = _attempts(project, spec.name)
            command_job.check_alone(
                spec.name, {name: was.get("status") for name, was in earlier.items()}
            )
            run = _earlier_run(project, earlier)
            inputs = {"start": _trained(project, job.start_from)} if job.start_from else {}
        name = f"{spec.name}-{(stamp := command_job.stamp())}"
        with asking("submit the job"), ExitStack() as undone:
            for key, each in datasets.items():
                held = project.dataset(each.name, each.version) or {}
                if not WHOLE.items() <= (held.get("tags") or {}).items():
                    undone.enter_context(undoing(project.remove, each.name, each.version))
                    held = project.upload(each.name, each.version, each.files, job.storage)
                inputs[key] = held["id"]
            with undoing(project.ask, "POST", f"jobs/{name}/cancel"):  # its answer may be lost
                project.ask("PUT", f"jobs/{name}", _body(spec, stamp, inputs, run))
        kept = {"project": project.url, "credential": job.credential}
        return kept | {"job": name, "run": f"{spec.name}-run", "version": stamp}

    def status(self, handle: Json) -> JobStatus:
        with asking(f"read the job {handle['job']}"):
            job = _open(handle).ask("GET", f"jobs/{handle['job']}")["properties"]
        cause = (job.get("error") or {}).get("message") or ""
        return command_job.status_of(job.get("status"), " ".join(cause.split())[:500])

    def logs(self, handle: Json, follow: bool) -> Iterator[str]:
        project, route = _open(handle), f"jobs/{handle['job']}"
        blob = sdk("storage.blob").BlobClient.from_blob_url

        def look() -> tuple[bool, dict[str, Any]]:
            ended = command_job.has_ended(project.ask("GET", route)["properties"].get("status"))
            run = found(project.ask, "GET", f"{route}/history/runs/{handle['job']}/details") or {}
            return ended, {name: blob(url) for name, url in (run.get("logFiles") or {}).items()}

        with asking(f"read the log of {handle['job']}"):
            yield from blobs.tail(look, follow)

    def stop(self, handle: Json) -> None:
        project, route = _open(handle), f"jobs/{handle['job']}"
        with asking(f"stop {handle['job']}"):
            if not command_job.has_ended(project.ask("GET", route)["properties"].get("status")):
                project.ask("POST", f"{route}/cancel")

    def fetch(self, handle: Json, folder: Path) -> None:
        with asking(f"fetch the run of {handle['job']}"):
            if not (stored := _open(handle).files(handle["run"], handle["version"])):
                raise StemloopError(
                    f"Foundry has registered no output of {handle['job']}: "
                    "`stemloop jobs logs` says how far it got"
                )
            blobs.download(*stored, folder)


def _open(handle: Json) -> Project:
    return Project(handle["project"], handle["credential"])


def _datasets(spec: JobSpec) -> dict[str, Dataset]:
    """By input, once all that needs no network has been checked."""
    validation.check_job(spec)
    job = spec.job
    endpoint_of(job.project or FORM)
    if (machine := _machine(job)) in MACHINES.values() and job.gpus < PRESET_GPUS:
        note = "%s has %d GPUs, and the job uses %d: raise --gpus, or name a size in job.machine"
        log.warning(note, machine, PRESET_GPUS, job.gpus)
    if job.compute and not validation.fits(COMPUTE, job.compute):
        raise InputError(f"on Foundry, job.compute is a resource id: {COMPUTE_FORM}")
    datasets = {"bundle": Dataset(f"{spec.name}-bundle", spec.digest[:24], spec.files)}
    if spec.model:
        files = command_job.model_files(spec.model)
        datasets["base"] = Dataset("stemloop-base", blobs.digest(files), files)
    return datasets


def _machine(job: LaunchConfig) -> str:
    if not (preset := MACHINES.get(job.machine.lower())):
        return job.machine
    if job.gpus > PRESET_GPUS:
        raise InputError(f"{preset} has {PRESET_GPUS} GPUs: lower job.gpus and raise job.nodes")
    return preset if job.gpus else CPU_MACHINE


def _attempts(project: Project, name: str) -> dict[str, Json]:
    """The jobs that were launched by a name, the latest first."""
    listed = found(lambda: list(project.listed("jobs", tag=f"{TAG}={name}")))
    if listed is None:
        raise InputError(
            f"{project.url} has no jobs route: correct job.project, or ask Microsoft to admit "
            "the project to the preview of custom training"
        )
    ours = (job for job in listed if (job["properties"].get("tags") or {}).get(TAG) == name)
    return dict(sorted(((job["name"], job["properties"]) for job in ours), reverse=True))


def _output(project: Project, job: Json, name: str) -> Json:
    """The dataset that an output became, if it has."""
    output = (job.get("outputs") or {}).get(name) or {}
    asset = output.get("assetName", ""), output.get("assetVersion", "")
    return (project.dataset(*asset) if all(asset) else None) or {}


def _earlier_run(project: Project, attempts: dict[str, Json]) -> str | None:
    """Where they wrote, so that this one resumes."""
    for job in attempts.values():
        given = ((job.get("outputs") or {}).get("run") or {}).get("uri")
        if uri := given or _output(project, job, "run").get("dataUri"):
            return str(uri)
    if attempts:
        log.warning("Foundry shows no output of %s, so the run starts afresh", next(iter(attempts)))
    return None


def _trained(project: Project, name: str) -> str:
    for job in _attempts(project, name).values():
        if job.get("status") == "Completed" and (model := _output(project, job, "model")):
            return str(model["id"])
    raise InputError(
        f"job.start_from: no job named {name} has succeeded in this project; wait for it"
    )


def _body(spec: JobSpec, stamp: str, inputs: dict[str, str], run: str | None) -> Json:
    job = spec.job
    written = {"jobOutputType": "uri_folder", "mode": "ReadWriteMount", "assetVersion": stamp}
    scale = {"minInstanceTypeCount": job.nodes, "maxInstanceTypeCount": job.nodes}
    tier = {"interactive": False, "slaTier": "Premium", "imageVersion": ""}
    properties = {
        "jobType": "Command",
        "displayName": spec.name,
        "tags": {TAG: spec.name},
        "command": command_job.command(spec, ray=True),
        "environmentImageReference": validation.image_of(job),
        "environmentVariables": command_job.VARIABLES | UNREPORTED | job.variables,
        "computeId": job.compute or COMPUTE_FORM,
        "resources": {
            "instanceCount": job.nodes,
            "instanceType": _machine(job),
            "shmSize": command_job.SHARED_MEMORY,
            "properties": {
                "AISuperComputer": tier | {"scalePolicy": scale | {"autoScaleIntervalInSec": 120}}
            },
        },
        "distribution": {"distributionType": "Ray", "port": 6379, "includeDashboard": False},
        "inputs": {
            key: {"jobInputType": "uri_folder", "uri": uri, "mode": "ReadOnlyMount"}
            for key, uri in inputs.items()
        },
        "outputs": {
            "run": written | {"assetName": f"{spec.name}-run"} | ({"uri": run} if run else {}),
            "model": written | {"assetName": f"{spec.name}-model"},
        },
    }
    identity = {"userAssignedIdentityId": job.identity} if job.identity else {}
    return {"properties": properties | identity}
