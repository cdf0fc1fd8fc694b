"""A command job on Azure ML, with a process for each GPU."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stemloop.errors import InputError
from stemloop.launchers.azure import blobs, command_job, validation
from stemloop.launchers.azure.client import asking, found, undoing
from stemloop.launchers.azure.workspace import (
    OURS,
    Asset,
    Workspace,
    document,
    entity,
    identity_of,
    lacks_identity,
    model_asset,
    parts_of,
    place,
    size_of,
)
from stemloop.launchers.bundle import CONFIG_FILE, dump_config
from stemloop.launchers.config import LaunchConfig
from stemloop.launchers.spec import JobSpec, JobStatus
from stemloop.records import Json

LINKS = "/tmp/stemloop"  # the mounts have another path on each node, and ranks exchange paths
IDLE_SECONDS = 300
# The job is no commit. Without this the client adds the checkout's remote, password and all.
NO_COMMIT = {"azureml.git.dirty": "True"}


@dataclass(frozen=True)
class Plan:
    cluster: Json
    assets: list[Asset]
    job: Json


class AzureMl:
    starts_ray = False

    def manifest(self, spec: JobSpec) -> list[Json]:
        plan = _plan(spec)
        validation.note_image(spec.job)
        return [plan.cluster, *(asset.document for asset in plan.assets), plan.job]

    def submit(self, spec: JobSpec) -> Json:
        plan, job = _plan(spec), spec.job
        validation.need_image(job)
        workspace = Workspace(job.workspace, job.credential)
        with asking(f"check the workspace {workspace.name}"):
            has_cluster = _check(workspace, spec, plan.cluster)
        with ExitStack() as undone:
            if not has_cluster:
                undone.enter_context(workspace.creating(plan.cluster))
            for asset in plan.assets:
                workspace.register(asset, job.storage)
            # A request whose answer is lost may still have started a job that nobody knows of.
            with asking("submit the job"), undoing(_cancel, workspace, plan.job["name"]):
                made = workspace.client.jobs.create_or_update(entity(plan.job))
        kept = job.model_dump(include={"workspace", "credential", "storage"})
        return kept | {"job": made.name, "run": _run(spec), "url": made.studio_url}

    def status(self, handle: Json) -> JobStatus:
        with asking(f"read the job {handle['job']}"):
            state = _state(_open(handle).client.jobs.get(handle["job"]))
        return command_job.status_of(state, handle["url"] or "")

    def logs(self, handle: Json, follow: bool) -> Iterator[str]:
        workspace, prefix = _open(handle), f"ExperimentRun/dcid.{handle['job']}/"

        def look() -> tuple[bool, dict[str, Any]]:
            ended = command_job.has_ended(_state(workspace.client.jobs.get(handle["job"])))
            names = store.list_blob_names(name_starts_with=f"{prefix}user_logs/")
            return ended, {name.removeprefix(prefix): store.get_blob_client(name) for name in names}

        with asking(f"read the log of {handle['job']}"):
            store = workspace.container("workspaceartifactstore")
            yield from blobs.tail(look, follow)

    def stop(self, handle: Json) -> None:
        with asking(f"stop {handle['job']}"):
            _cancel(_open(handle), handle["job"])

    def fetch(self, handle: Json, folder: Path) -> None:
        with asking(f"fetch the run of {handle['job']}"):
            blobs.download(_open(handle).container(handle["storage"]), handle["run"], folder)


def _state(resource: Any, key: str = "status") -> str:
    """The client gives an enum for the states that it knows."""
    return str(getattr(state := getattr(resource, key), "value", state))


def _cancel(workspace: Workspace, name: str) -> None:
    if not command_job.has_ended(_state(workspace.client.jobs.get(name))):
        workspace.client.jobs.begin_cancel(name, polling=False)


def _open(handle: Json) -> Workspace:
    return Workspace(handle["workspace"], handle["credential"])


def _run(spec: JobSpec) -> str:
    return f"stemloop/runs/{spec.name}/"


def _tag(spec: JobSpec) -> str:
    """Jobs can be listed by a tag's key, and not by its value."""
    return f"stemloop-{spec.name}"


def _plan(spec: JobSpec) -> Plan:
    validation.check_job(spec)
    job = spec.job
    if job.workspace:
        parts_of(job.workspace)
    cluster, bundle, image = _cluster(job), _bundle(spec), validation.image_of(job)
    version = blobs.digest({"image": image.encode()})
    environment = Asset(document("environment", "stemloop", version=version, image=image))
    assets = [environment, bundle]
    inputs = {"bundle": {"type": "uri_folder", "path": bundle.reference, "mode": "download"}}
    model = {"type": "custom_model", "mode": "download"}
    if spec.model:
        files = command_job.model_files(spec.model)
        assets.append(model_asset(job, f"stemloop-base-{blobs.digest(files)}", files))
        inputs["base"] = model | {"path": assets[-1].reference}
    if job.start_from:
        inputs["start"] = model | {"path": f"azureml:{job.start_from}@latest"}
    described = document(
        "commandJob",
        f"{spec.name}-{command_job.stamp()}",
        type="command",
        display_name=spec.name,
        experiment_name=spec.name,
        tags=OURS | {_tag(spec): job.command},
        properties=NO_COMMIT,
        command=command_job.command(spec, LINKS),
        environment=environment.reference,
        environment_variables=command_job.VARIABLES | job.variables,
        compute=f"azureml:{cluster['name']}",
        resources={"instance_count": job.nodes, "shm_size": command_job.SHARED_MEMORY},
        inputs=inputs,
        outputs={
            "run": {"type": "uri_folder", "mode": "rw_mount", "path": place(job, _run(spec))},
            "model": {"type": "custom_model", "mode": "rw_mount", "name": spec.name},
        },
        distribution={"type": "pytorch", "process_count_per_instance": spec.processes},
    )
    return Plan(cluster, assets, described)


def _cluster(job: LaunchConfig) -> Json:
    size = size_of(job)
    shape = blobs.digest({"": f"{size} {job.nodes} {job.identity}".lower().encode()})
    name = job.compute or f"stemloop-{shape[:7]}"
    if not validation.fits("[a-z][-a-z0-9]{0,30}[a-z0-9]", name) or name.lower() == "local":
        raise InputError(
            f"job.compute: {name!r} can't name a cluster; use 2 to 32 letters, digits and hyphens"
        )
    scale = {"min_instances": 0, "max_instances": job.nodes}
    return document(
        "amlCompute",
        name,
        type="amlcompute",
        size=size,
        **scale,
        idle_time_before_scale_down=IDLE_SECONDS,
        ssh_public_access_enabled=False,
        tags=OURS,
        **identity_of(job),
    )


def _bundle(spec: JobSpec) -> Asset:
    """The run logs to the workspace's MLflow, unless the config chooses its trackers."""
    if "to" not in (track := spec.config.get("track") or {}):
        track = {"to": ["mlflow"], "model": False} | track
    config = dump_config(spec.config | {"track": track}).encode()
    version = blobs.digest({"bundle": spec.digest.encode(), CONFIG_FILE: config})
    prefix = f"stemloop/bundles/{spec.name}/{version}/"  # its own: a failed upload is deleted
    fields = {"version": version, "type": "uri_folder", "path": place(spec.job, prefix)}
    files: blobs.Files = {**spec.files, CONFIG_FILE: config}
    return Asset(document("data", f"{spec.name}-bundle", **fields), prefix, files)


def _check_access(store: Any, cluster: Any, job: LaunchConfig) -> None:
    """Or the job gets its machines, and only then fails to mount."""
    identity = getattr(getattr(cluster, "identity", None), "type", "none")
    keyless = type(store.credentials).__name__ == "NoneCredentialConfiguration"
    if keyless and not job.identity and identity == "none":
        raise InputError(
            f"the datastore {store.name} holds no key, so the job can't mount it: set job.identity "
            "to a managed identity that has the role Storage Blob Data Contributor there"
        )


def _check(workspace: Workspace, spec: JobSpec, wanted: Json) -> bool:
    """Everything that could refuse the job. Says whether its cluster exists."""
    client, job, location = workspace.client, spec.job, workspace.location()
    workspace.container(job.storage)
    earlier = (each for each in client.jobs.list(tag=_tag(spec)) if each)
    command_job.check_alone(spec.name, {e.name: _state(e) for e in earlier if _tag(spec) in e.tags})
    if job.start_from and not found(lambda: next(iter(client.models.list(job.start_from)), None)):
        raise InputError(
            f"job.start_from: {workspace.name} has no model {job.start_from}; "
            "it is registered once the job of that name has succeeded"
        )
    cluster = found(client.compute.get, name := wanted["name"])
    _check_access(workspace.datastore(job.storage), cluster, job)
    if not cluster:
        workspace.check_room(location, wanted["size"], job.gpus, job.nodes)
        return False
    if (state := _state(cluster, "provisioning_state")) in ("Failed", "Deleting"):
        raise InputError(
            f"the state of the cluster {name} is {state}: "
            f"run `az ml compute delete -n {name}`, and launch again once it is gone"
        )
    if lacks_identity(cluster, job):
        raise InputError(f"{name} does not have job.identity: assign it, or leave out job.compute")
    if cluster.type == "amlcompute":
        if cluster.max_instances < job.nodes:
            raise InputError(
                f"{name} grows to {cluster.max_instances} nodes, not {job.nodes}: run "
                f"`az ml compute update -n {name} --max-instances {job.nodes}`"
            )
        dedicated = (cluster.tier or "dedicated").lower() == "dedicated"
        where = cluster.location or location
        workspace.check_room(where, cluster.size, job.gpus, job.nodes, dedicated)
    return True
