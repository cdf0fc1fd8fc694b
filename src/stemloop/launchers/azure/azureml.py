"""The `azureml` target: a command job with one process for each GPU."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from stemloop.errors import InputError
from stemloop.launchers.azure import blobs, command_job, ml
from stemloop.launchers.azure.client import MANAGED_BY, azure_errors, get_or_none, undo_on_failure
from stemloop.launchers.azure.ml import Asset, Workspace, make_document
from stemloop.launchers.azure.validation import matches
from stemloop.launchers.bundle import CONFIG_FILE, dump_config
from stemloop.launchers.config import IMAGE_PLACEHOLDER, LaunchConfig
from stemloop.launchers.local_models import model_files
from stemloop.launchers.spec import Files, Handle, JobSpec, JobStatus
from stemloop.records import Json

# Mount paths differ between nodes, but ranks exchange paths, so each node links its mounts here.
LINKS = "/tmp/stemloop"
IDLE_SECONDS = 300
# Without this, the SDK records the checkout's git remote, including any password in its URL.
NO_GIT_INFO = {"azureml.git.dirty": "True"}


class JobResources(NamedTuple):
    """What a job needs in the workspace, as documents in the SDK's YAML schema."""

    cluster: Json
    assets: list[Asset]
    job: Json
    run: str  # the run's folder in the datastore


class AzureMlHandle(Handle):
    workspace: str | None
    credential: str
    storage: str | None
    job: str
    run: str  # the run's folder in the datastore `storage`
    url: str | None  # the job's page in the studio

    def connect(self) -> Workspace:
        return Workspace(self.workspace, self.credential)


class AzureMlTarget:
    handle_type = AzureMlHandle
    starts_ray = False

    def manifest(self, spec: JobSpec) -> list[Json]:
        plan = _plan_resources(spec)
        return [plan.cluster, *(asset.document for asset in plan.assets), plan.job]

    def submit(self, spec: JobSpec) -> AzureMlHandle:
        plan, job = _plan_resources(spec), spec.job
        job.require_image("Azure")
        workspace = Workspace(job.workspace, job.credential)
        with azure_errors(f"check the workspace {workspace.name}"):
            has_cluster = _check_workspace(workspace, spec, plan.cluster)
        with ExitStack() as undo:
            if not has_cluster:
                undo.enter_context(workspace.create_or_roll_back(plan.cluster))
            for asset in plan.assets:
                workspace.register(asset, job.storage)
            name = plan.job["name"]  # if the reply is lost, the job may have started all the same
            with azure_errors("submit the job"), undo_on_failure(_cancel, workspace, name):
                made = workspace.client.jobs.create_or_update(ml.to_entity(plan.job))
        where = job.model_dump(include={"workspace", "credential", "storage"})
        return AzureMlHandle(**where, job=made.name, run=plan.run, url=made.studio_url)

    def status(self, handle: AzureMlHandle) -> JobStatus:
        with azure_errors(f"read the job {handle.job}"):
            state = _read_state(handle.connect().client.jobs.get(handle.job))
        return command_job.parse_status(state, handle.url or "")

    def logs(self, handle: AzureMlHandle, follow: bool) -> Iterator[str]:
        workspace, prefix = handle.connect(), f"ExperimentRun/dcid.{handle.job}/"

        def poll() -> tuple[bool, dict[str, Any]]:
            ended = command_job.has_ended(_read_state(workspace.client.jobs.get(handle.job)))
            names = store.list_blob_names(name_starts_with=f"{prefix}user_logs/")
            return ended, {name.removeprefix(prefix): store.get_blob_client(name) for name in names}

        with azure_errors(f"read the log of {handle.job}"):
            store = workspace.container("workspaceartifactstore")
            yield from blobs.tail(poll, follow)

    def stop(self, handle: AzureMlHandle) -> None:
        with azure_errors(f"stop {handle.job}"):
            _cancel(handle.connect(), handle.job)

    def fetch(self, handle: AzureMlHandle, folder: Path) -> None:
        with azure_errors(f"fetch the run of {handle.job}"):
            blobs.download(handle.connect().container(handle.storage), handle.run, folder)


def _read_state(resource: Any, key: str = "status") -> str:
    """The SDK gives an enum for the states that it knows, and a string for others."""
    return str(getattr(state := getattr(resource, key), "value", state))


def _cancel(workspace: Workspace, name: str) -> None:
    if not command_job.has_ended(_read_state(workspace.client.jobs.get(name))):
        workspace.client.jobs.begin_cancel(name, polling=False)


def _tag(spec: JobSpec) -> str:
    """Jobs can be listed by a tag's key, and not by its value."""
    return f"stemloop-{spec.name}"


def _plan_resources(spec: JobSpec) -> JobResources:
    command_job.check_job(spec)
    job = spec.job
    if job.workspace:
        ml.parse_workspace(job.workspace)
    cluster, bundle = _cluster_document(job), _bundle_asset(spec)
    image = job.image or IMAGE_PLACEHOLDER
    version = blobs.digest({"image": image.encode()})
    environment = Asset(make_document("environment", "stemloop", version=version, image=image))
    assets = [environment, bundle]
    inputs = {"bundle": {"type": "uri_folder", "path": bundle.reference, "mode": "download"}}
    model = {"type": "custom_model", "mode": "download"}
    if spec.model:
        files = model_files(spec.model)
        assets.append(ml.model_asset(job, f"stemloop-base-{blobs.digest(files)}", files))
        inputs["base"] = model | {"path": assets[-1].reference}
    if job.start_from:
        inputs["start"] = model | {"path": f"azureml:{job.start_from}@latest"}
    run_uri = ml.datastore_uri(job, run := f"stemloop/runs/{spec.name}/")
    job_document = make_document(
        "commandJob",
        f"{spec.name}-{command_job.attempt_id()}",
        type="command",
        display_name=spec.name,
        experiment_name=spec.name,
        tags=MANAGED_BY | {_tag(spec): job.command},
        properties=NO_GIT_INFO,
        command=command_job.shell_command(spec, LINKS),
        environment=environment.reference,
        environment_variables=command_job.VARIABLES | job.variables,
        compute=f"azureml:{cluster['name']}",
        resources={"instance_count": job.nodes, "shm_size": command_job.SHARED_MEMORY},
        inputs=inputs,
        outputs={
            "run": {"type": "uri_folder", "mode": "rw_mount", "path": run_uri},
            "model": {"type": "custom_model", "mode": "rw_mount", "name": spec.name},
        },
        distribution={"type": "pytorch", "process_count_per_instance": spec.processes_per_node},
    )
    return JobResources(cluster, assets, job_document, run)


def _cluster_document(job: LaunchConfig) -> Json:
    size = ml.choose_vm_size(job)
    shape = blobs.digest({"": f"{size} {job.nodes} {job.identity}".lower().encode()})
    name = job.compute or f"stemloop-{shape[:7]}"
    if not matches("[a-z][-a-z0-9]{0,30}[a-z0-9]", name) or name.lower() == "local":
        raise InputError(
            f"job.compute: {name!r} can't name a cluster; use 2 to 32 letters, digits and hyphens"
        )
    return make_document(
        "amlCompute",
        name,
        type="amlcompute",
        size=size,
        min_instances=0,
        max_instances=job.nodes,
        idle_time_before_scale_down=IDLE_SECONDS,
        ssh_public_access_enabled=False,
        tags=MANAGED_BY,
        **ml.identity_fields(job),
    )


def _bundle_asset(spec: JobSpec) -> Asset:
    """The bundle as a data asset. Unless it names trackers, it logs to the workspace's MLflow."""
    if "to" not in (track := spec.config.get("track") or {}):
        track = {"to": ["mlflow"], "model": False} | track
    config = dump_config(spec.config | {"track": track}).encode()
    version = blobs.digest({"bundle": spec.digest.encode(), CONFIG_FILE: config})
    prefix = f"stemloop/bundles/{spec.name}/{version}/"  # unshared: a failed upload is deleted
    fields = {"version": version, "type": "uri_folder", "path": ml.datastore_uri(spec.job, prefix)}
    files: Files = {**spec.files, CONFIG_FILE: config}
    return Asset(make_document("data", f"{spec.name}-bundle", **fields), prefix, files)


def _check_workspace(workspace: Workspace, spec: JobSpec, wanted: Json) -> bool:
    """Check everything that could make the job fail. Returns whether its cluster exists."""
    client, job, location = workspace.client, spec.job, workspace.location()
    workspace.container(job.storage)
    earlier = [e for e in client.jobs.list(tag=_tag(spec)) if e and _tag(spec) in e.tags]
    command_job.check_not_running(spec.name, {each.name: _read_state(each) for each in earlier})
    start = job.start_from
    if start and not get_or_none(lambda: next(iter(client.models.list(start)), None)):
        raise InputError(
            f"job.start_from: {workspace.name} has no model {job.start_from}; "
            "it is registered once the job of that name has succeeded"
        )
    cluster = get_or_none(client.compute.get, name := wanted["name"])
    store = workspace.datastore(job.storage)
    identity = getattr(getattr(cluster, "identity", None), "type", "none")
    keyless = type(store.credentials).__name__ == "NoneCredentialConfiguration"
    if keyless and not job.identity and identity == "none":  # it would fail once it had machines
        raise InputError(
            f"the datastore {store.name} holds no key, so the job can't mount it: set job.identity "
            "to a managed identity that has the role Storage Blob Data Contributor there"
        )
    if not cluster:
        workspace.check_capacity(location, wanted["size"], job.gpus, job.nodes)
        return False
    if (state := _read_state(cluster, "provisioning_state")) in ("Failed", "Deleting"):
        raise InputError(
            f"the state of the cluster {name} is {state}: "
            f"run `az ml compute delete -n {name}`, and launch again once it is gone"
        )
    if ml.lacks_identity(cluster, job):
        raise InputError(f"{name} does not have job.identity: assign it, or leave out job.compute")
    if cluster.type == "amlcompute":
        if cluster.max_instances < job.nodes:
            raise InputError(
                f"{name} grows to {cluster.max_instances} nodes, not {job.nodes}: run "
                f"`az ml compute update -n {name} --max-instances {job.nodes}`"
            )
        dedicated = (cluster.tier or "dedicated").lower() == "dedicated"
        where = cluster.location or location
        workspace.check_capacity(where, cluster.size, job.gpus, job.nodes, dedicated)
    return True
