"""The `foundry` target (preview): a command job that runs on the head of a new Ray cluster."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from stemloop.errors import InputError, StemloopError
from stemloop.launchers.azure import blobs, client, command_job
from stemloop.launchers.azure.client import azure_errors, get_or_none, sdk, undo_on_failure
from stemloop.launchers.azure.validation import GROUP, WORD, matches
from stemloop.launchers.config import IMAGE_PLACEHOLDER, LaunchConfig
from stemloop.launchers.local_models import model_files
from stemloop.launchers.spec import Files, Handle, JobSpec, JobStatus
from stemloop.model.config import RAY_TELEMETRY_OFF
from stemloop.records import Json
from stemloop.utils.azure_identity import sign_in
from stemloop.utils.retry import RetryPolicy

log = logging.getLogger("stemloop")

TAG, PRESET_GPUS = "stemloop", 8
MACHINES = {"a100": "Singularity.ND96amsr_A100_v4", "h100": "Singularity.ND96r_H100_v5"}
CPU_MACHINE = "Singularity.D4_v3"
COMPUTE = rf"{GROUP}/Microsoft\.CognitiveServices/accounts/[-.\w]+/computes/{WORD}"
COMPUTE_FORM = (
    "/subscriptions/ID/resourceGroups/GROUP/providers/Microsoft.CognitiveServices"
    "/accounts/ACCOUNT/computes/NAME"
)
SCOPE = "https://ai.azure.com/.default"
PREVIEW, FEATURE = "2026-01-15-preview", {"Foundry-Features": "Jobs=V1Preview"}
URL_FORM = "https://ACCOUNT.services.ai.azure.com/api/projects/PROJECT"
DATASET_ROUTE = "datasets/{}/versions/{}"
MAX_PAGES = 1000
RENEW_TOKEN = RetryPolicy(retries=1, first_wait=0)  # after a 401, the client gets a new token
# The user's token is sent to this host, so a typo must not lead to someone else's domain.
HOST = r"[-a-z0-9]+\.(services\.ai|cognitiveservices)\.azure\.com|127\.0\.0\.1:\d+"


def parse_endpoint(project: str | None) -> str:
    if not matches(rf"https://({HOST})/api/projects/[-.\w]+/?", project or ""):
        raise InputError(f"name the project: --set job.project={URL_FORM}")
    return str(project).rstrip("/")


class FoundryProject:
    """A REST client for a project. Its jobs API is in preview, and has no public SDK."""

    def __init__(self, project: str | None, credential: str) -> None:
        self.url = parse_endpoint(project)
        self._client = client.http_client(self.url, sign_in(credential), SCOPE)

    def request(self, method: str, route: str, body: Json | None = None, **query: str) -> Json:
        query["api-version"] = PREVIEW if route.startswith("jobs") else "v1"
        return self._send(method, f"{self.url}/{route}", body, query)

    def _send(self, method: str, url: str, body: Json | None, query: dict[str, str]) -> Json:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        options = {"headers": FEATURE | {"Content-Type": kind}, "params": query}
        content = None if body is None else json.dumps(body)
        errors = sdk("core.exceptions")
        kinds = {401: errors.ClientAuthenticationError, 404: errors.ResourceNotFoundError}
        for attempt in RENEW_TOKEN.retrying(on=errors.ClientAuthenticationError):
            with attempt:
                request = sdk("core.rest").HttpRequest(method, url, content=content, **options)
                # All our requests are idempotent. By default the SDK retries no POST or PATCH.
                response = self._client.send_request(request, retry_on_methods=[method])
                errors.map_error(response.status_code, response, kinds)
        if response.status_code >= 300:
            raise errors.HttpResponseError(response=response)
        try:
            return dict(response.json()) if response.content else {}
        except (ValueError, TypeError) as error:
            raise StemloopError(f"{self.url} did not answer as a Foundry project does") from error

    def list_all(self, route: str, **query: str) -> Iterator[Json]:
        page = self.request("GET", route, None, **query)
        for _ in range(MAX_PAGES):
            yield from page.get("value", [])
            if not (link := page.get("nextLink")):
                return
            if _origin(link) != _origin(self.url):
                raise StemloopError(
                    f"the next page is linked at {urlsplit(link).netloc or link[:80]!r}, which "
                    "is not the project's address, so no request or token was sent there"
                )
            page = self._send("GET", link, None, {})
        raise StemloopError(f"the project's list of {route} has over {MAX_PAGES} pages")

    def read_job(self, name: str) -> Json:
        return dict(self.request("GET", f"jobs/{name}")["properties"])

    def cancel(self, name: str) -> None:
        self.request("POST", f"jobs/{name}/cancel")

    def find_dataset(self, name: str, version: str) -> Json | None:
        return get_or_none(self.request, "GET", DATASET_ROUTE.format(name, version))

    def upload(self, name: str, version: str, files: Files, connection: str | None) -> Json:
        """Upload a dataset version, replacing an unfinished one. Its tag marks it as complete."""
        route = DATASET_ROUTE.format(name, version)
        with azure_errors(f"upload the dataset {name}"):
            if self.find_dataset(name, version):
                self.remove(name, version)
            log.info("uploading the dataset %s:%s", name, version)
            body = {"pendingUploadType": "BlobReference"}
            body |= {"connectionName": connection} if connection else {}
            pending = self.request("POST", f"{route}/startPendingUpload", body)
            store, prefix, uri = _open_storage(pending)
            blobs.upload(store, prefix, files)
            version_info = {"type": "uri_folder", "dataUri": uri, "tags": client.MANAGED_BY}
            return self.request("PATCH", route, version_info)

    def remove(self, name: str, version: str) -> None:
        get_or_none(self.request, "DELETE", DATASET_ROUTE.format(name, version))

    def open_dataset(self, name: str, version: str) -> tuple[Any, str] | None:
        """The blob container that holds a dataset, and the dataset's prefix in it."""
        route = DATASET_ROUTE.format(name, version)
        response = get_or_none(self.request, "POST", f"{route}/credentials")
        return _open_storage(response)[:2] if response else None


class Dataset(NamedTuple):
    name: str
    version: str
    files: Files


class FoundryHandle(Handle):
    project: str
    credential: str
    job: str
    run: str  # the name and `version` of the dataset that the run is written to
    version: str

    def connect(self) -> FoundryProject:
        return FoundryProject(self.project, self.credential)


class FoundryTarget:
    handle_type = FoundryHandle
    starts_ray = True

    def manifest(self, spec: JobSpec) -> list[Json]:
        datasets, job, stamp = _plan_datasets(spec), spec.job, command_job.attempt_id()
        url = parse_endpoint(job.project or URL_FORM)
        account, project = urlsplit(url).netloc.partition(".")[0], url.rpartition("/")[2]
        versions = {key: (each.name, each.version) for key, each in datasets.items()}
        versions |= {"start": (f"{job.start_from}-model", "LATEST")} if job.start_from else {}
        data = f"azureai://accounts/{account}/projects/{project}/data"
        inputs = {key: f"{data}/{name}/versions/{at}" for key, (name, at) in versions.items()}
        uploads = [
            {"dataset": name, "version": version, "connection": job.storage, "files": [*files]}
            for name, version, files in datasets.values()
        ]
        route = f"{url}/jobs/{spec.name}-{stamp}?api-version={PREVIEW}"
        body = _job_body(spec, stamp, inputs, None)
        return [*uploads, {"method": "PUT", "url": route, "body": body}]

    def submit(self, spec: JobSpec) -> FoundryHandle:
        datasets, job = _plan_datasets(spec), spec.job
        job.require_image("Azure")
        project = FoundryProject(job.project, job.credential)
        if not job.compute:
            raise InputError(f"name the compute: --set job.compute={COMPUTE_FORM}")
        with azure_errors("check the project"):
            earlier = _list_attempts(project, spec.name)
            states = {name: each.get("status") for name, each in earlier.items()}
            command_job.check_not_running(spec.name, states)
            run, start = _find_earlier_run(project, earlier), job.start_from
            inputs = {"start": _find_trained_model(project, start)} if start else {}
        name = f"{spec.name}-{(stamp := command_job.attempt_id())}"
        with azure_errors("submit the job"), ExitStack() as undo:
            for key, each in datasets.items():
                dataset = project.find_dataset(each.name, each.version) or {}
                if not client.is_managed(dataset.get("tags")):  # missing or incomplete
                    undo.enter_context(undo_on_failure(project.remove, each.name, each.version))
                    dataset = project.upload(each.name, each.version, each.files, job.storage)
                inputs[key] = dataset["id"]
            with undo_on_failure(project.cancel, name):  # if the reply is lost, it may have started
                project.request("PUT", f"jobs/{name}", _job_body(spec, stamp, inputs, run))
        where = {"project": project.url, "credential": job.credential}
        return FoundryHandle(**where, job=name, run=f"{spec.name}-run", version=stamp)

    def status(self, handle: FoundryHandle) -> JobStatus:
        with azure_errors(f"read the job {handle.job}"):
            job = handle.connect().read_job(handle.job)
        cause = (job.get("error") or {}).get("message") or ""
        return command_job.parse_status(job.get("status"), " ".join(cause.split())[:500])

    def logs(self, handle: FoundryHandle, follow: bool) -> Iterator[str]:
        project, details = handle.connect(), f"jobs/{handle.job}/history/runs/{handle.job}/details"
        blob = sdk("storage.blob").BlobClient.from_blob_url

        def poll() -> tuple[bool, dict[str, Any]]:
            ended = command_job.has_ended(project.read_job(handle.job).get("status"))
            run = get_or_none(project.request, "GET", details) or {}
            return ended, {name: blob(url) for name, url in (run.get("logFiles") or {}).items()}

        with azure_errors(f"read the log of {handle.job}"):
            yield from blobs.tail(poll, follow)

    def stop(self, handle: FoundryHandle) -> None:
        project = handle.connect()
        with azure_errors(f"stop {handle.job}"):
            if not command_job.has_ended(project.read_job(handle.job).get("status")):
                project.cancel(handle.job)

    def fetch(self, handle: FoundryHandle, folder: Path) -> None:
        with azure_errors(f"fetch the run of {handle.job}"):
            if not (stored := handle.connect().open_dataset(handle.run, handle.version)):
                raise StemloopError(
                    f"Foundry has registered no output of {handle.job}: "
                    "`stemloop jobs logs` says how far it got"
                )
            blobs.download(*stored, folder)


def _plan_datasets(spec: JobSpec) -> dict[str, Dataset]:
    """Make the checks that need no network, and return the datasets to upload by input name."""
    command_job.check_job(spec)
    job = spec.job
    parse_endpoint(job.project or URL_FORM)
    if (machine := _machine_type(job)) in MACHINES.values() and job.gpus < PRESET_GPUS:
        note = "%s has %d GPUs, and the job uses %d: raise --gpus, or name a size in job.machine"
        log.warning(note, machine, PRESET_GPUS, job.gpus)
    if job.compute and not matches(COMPUTE, job.compute):
        raise InputError(f"on Foundry, job.compute is a resource id: {COMPUTE_FORM}")
    datasets = {"bundle": Dataset(f"{spec.name}-bundle", spec.digest[:24], spec.files)}
    if spec.model:
        files = model_files(spec.model)
        datasets["base"] = Dataset("stemloop-base", blobs.digest(files), files)
    return datasets


def _machine_type(job: LaunchConfig) -> str:
    if not (preset := MACHINES.get(job.machine.lower())):
        return job.machine
    if job.gpus > PRESET_GPUS:
        raise InputError(f"{preset} has {PRESET_GPUS} GPUs: lower job.gpus and raise job.nodes")
    return preset if job.gpus else CPU_MACHINE


def _list_attempts(project: FoundryProject, name: str) -> dict[str, Json]:
    """The properties of each job that was launched under `name`, the latest first."""
    listed = get_or_none(lambda: list(project.list_all("jobs", tag=f"{TAG}={name}")))
    if listed is None:
        raise InputError(
            f"{project.url} has no jobs route: correct job.project, or ask Microsoft to admit "
            "the project to the preview of custom training"
        )
    ours = (job for job in listed if (job["properties"].get("tags") or {}).get(TAG) == name)
    return dict(sorted(((job["name"], job["properties"]) for job in ours), reverse=True))


def _find_output(project: FoundryProject, job: Json, name: str) -> Json:
    """The dataset that a job's output was registered as, or {} if there is none yet."""
    output = (job.get("outputs") or {}).get(name) or {}
    asset = output.get("assetName", ""), output.get("assetVersion", "")
    return (project.find_dataset(*asset) if all(asset) else None) or {}


def _find_earlier_run(project: FoundryProject, attempts: dict[str, Json]) -> str | None:
    """The URI that earlier attempts wrote their run to, from which the new one resumes."""
    for job in attempts.values():
        given = ((job.get("outputs") or {}).get("run") or {}).get("uri")
        if uri := given or _find_output(project, job, "run").get("dataUri"):
            return str(uri)
    if attempts:
        log.warning("Foundry shows no output of %s, so the run starts afresh", next(iter(attempts)))
    return None


def _find_trained_model(project: FoundryProject, name: str) -> str:
    for job in _list_attempts(project, name).values():
        if job.get("status") == "Completed" and (model := _find_output(project, job, "model")):
            return str(model["id"])
    raise InputError(
        f"job.start_from: no job named {name} has succeeded in this project; wait for it"
    )


def _job_body(spec: JobSpec, stamp: str, inputs: dict[str, str], run: str | None) -> Json:
    job = spec.job
    written = {"jobOutputType": "uri_folder", "mode": "ReadWriteMount", "assetVersion": stamp}
    scale = {"minInstanceTypeCount": job.nodes, "maxInstanceTypeCount": job.nodes}
    tier = {"interactive": False, "slaTier": "Premium", "imageVersion": ""}
    properties = {
        "jobType": "Command",
        "displayName": spec.name,
        "tags": {TAG: spec.name},
        "command": command_job.shell_command(spec, ray=True),
        "environmentImageReference": job.image or IMAGE_PLACEHOLDER,
        "environmentVariables": command_job.VARIABLES | RAY_TELEMETRY_OFF | job.variables,
        "computeId": job.compute or COMPUTE_FORM,
        "resources": {
            "instanceCount": job.nodes,
            "instanceType": _machine_type(job),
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


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower().removesuffix(":443")


def _open_storage(response: Json) -> tuple[Any, str, str]:
    """A container client, a prefix and a URI. The client uses a SAS, never the user's token."""
    reference = response["blobReference"]
    sas_url = reference["credential"]["sasUri"]
    store = sdk("storage.blob").ContainerClient.from_container_url(sas_url)
    path = urlsplit(uri := reference["blobUri"]).path
    inside = path.removeprefix(urlsplit(store.url).path).strip("/")
    return store, f"{inside}/" if inside else "", uri
