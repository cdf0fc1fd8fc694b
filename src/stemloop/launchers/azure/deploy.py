"""A promoted model on a managed online endpoint of Azure ML, behind Azure's key."""

import json
import logging
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from stemloop.errors import InputError
from stemloop.launchers.azure import blobs, validation
from stemloop.launchers.azure.client import asking, found
from stemloop.launchers.azure.workspace import (
    DATASTORE,
    OURS,
    Asset,
    Workspace,
    document,
    entity,
    identity_of,
    lacks_identity,
    model_asset,
    parts_of,
    size_of,
)
from stemloop.launchers.spec import SERVE_PORT, Deployment
from stemloop.records import Json

log = logging.getLogger("stemloop")

REQUESTS = {"request_timeout_ms": 180_000, "max_concurrent_requests_per_instance": 256}
# The client offers no probe for start-up, so these leave a model half an hour to load.
PROBE = {"initial_delay": 30, "period": 30, "timeout": 10, "failure_threshold": 60}
LIVENESS = PROBE | {"initial_delay": 1500, "failure_threshold": 10}


@dataclass(frozen=True)
class Plan:
    model: Asset
    environment: Asset
    endpoint: Json
    deployment: Json


class AzureDeployer:
    def manifest(self, deployment: Deployment) -> list[Json]:
        plan = _plan(deployment)
        validation.note_image(deployment.job)
        return [plan.model.document, plan.environment.document, plan.endpoint, plan.deployment]

    def check(self, deployment: Deployment) -> None:
        """All that can be known before the model has been merged."""
        _checked(deployment, _plan(deployment))

    def deploy(self, deployment: Deployment) -> Json:
        assert deployment.folder is not None
        job, name = deployment.job, deployment.name
        if job.secrets:
            log.warning("job.secrets is left out: the endpoint has its model, and Azure's key")
        workspace, endpoint = _checked(deployment, plan := _plan(deployment))
        client, new = workspace.client, plan.deployment["name"]
        # The client prints a dot each time that it asks how far Azure has got.
        with redirect_stdout(sys.stderr), asking(f"deploy to {name}"):
            workspace.register(plan.model, job.storage)
            workspace.register(_built(plan.environment, workspace), DATASTORE)
            exists = endpoint and _reusable(client, endpoint, new)
            with ExitStack() as undone:
                endpoint = endpoint or undone.enter_context(workspace.creating(plan.endpoint))
                if exists:
                    client.online_deployments.begin_create_or_update(
                        entity(plan.deployment)
                    ).result()
                else:
                    undone.enter_context(workspace.creating(plan.deployment, name))
                endpoint.traffic = {new: 100}
                client.online_endpoints.begin_create_or_update(endpoint).result()
            _retire(client, name, new)
        where = f"-n {name} -g {workspace.group} -w {workspace.name}"
        return {
            "url": f"https://{urlsplit(endpoint.scoring_uri).netloc}",
            "key_hint": f"az ml online-endpoint get-credentials {where} --query primaryKey -o tsv",
            "deployment": new,
        }


def _reusable(client: Any, endpoint: Any, name: str) -> bool:
    """A deployment that never came up, left by a command that was killed, can only be deleted."""
    if not (earlier := found(client.online_deployments.get, name, endpoint.name)):
        return False
    if earlier.provisioning_state not in ("Failed", "Canceled") or endpoint.traffic.get(name):
        return True
    log.info("removing the failed deployment %s", name)
    client.online_deployments.begin_delete(name, endpoint.name).result()
    return False


def _retire(client: Any, endpoint: str, kept: str) -> None:
    """Its machines would be paid for until someone noticed."""
    for each in list(client.online_deployments.list(endpoint)):
        if each.name != kept and OURS.items() <= each.tags.items():
            log.info("removing the earlier deployment %s", each.name)
            with asking(f"remove {each.name}, although {kept} now has all the traffic"):
                client.online_deployments.begin_delete(each.name, endpoint).result()


def _checked(deployment: Deployment, plan: Plan) -> tuple[Workspace, Any]:
    """The workspace, and the endpoint if it exists."""
    job, name = deployment.job, deployment.name
    validation.need_image(job)
    workspace = Workspace(job.workspace, job.credential)
    with asking(f"check the workspace {workspace.name}"):
        location, size = workspace.location(), plan.deployment["instance_type"]
        workspace.container(job.storage)
        workspace.check_room(location, size, job.gpus, deployment.replicas)
        endpoint = found(workspace.client.online_endpoints.get, name)
    if endpoint and (endpoint.auth_mode != "key" or not OURS.items() <= endpoint.tags.items()):
        raise InputError(
            f"the endpoint {name} was made or changed elsewhere: choose another --name"
        )
    if endpoint and lacks_identity(endpoint, job):
        raise InputError(
            f"the endpoint {name} does not have job.identity, and can't be given it: "
            "choose another --name"
        )
    return workspace, endpoint


def _plan(deployment: Deployment) -> Plan:
    job, name, folder = deployment.job, deployment.name, deployment.folder
    validation.check_options(job)
    if job.workspace:
        parts_of(job.workspace)
    if not validation.fits("[a-z][-a-z0-9]{1,30}[a-z0-9]", name):
        raise InputError(
            f"{name!r} can't name an endpoint: choose a --name of 3 to 32 letters, digits and "
            "inner hyphens that starts with a letter"
        )
    if job.nodes > 1:
        raise InputError("a replica runs on one node: leave out job.nodes, and use --replicas")
    about = {"tags": OURS | {"model": deployment.reference, "sha256": deployment.sha256}}
    files = {p.name: p for p in folder.iterdir() if p.is_file()} if folder else None
    model = model_asset(job, f"{name}-{deployment.sha256[:24]}-{deployment.dtype}", files, **about)
    environment = _environment(deployment)
    fields = {
        "endpoint_name": name,
        "model": model.reference,
        "environment": environment.reference,
        "environment_variables": {"VLLM_NO_USAGE_STATS": "1"} | job.variables,
        "instance_type": size_of(job),
    }
    # Any change but the count is a new deployment, which gets traffic only once it is ready.
    own = f"stemloop-{blobs.digest({'': json.dumps(fields).encode()})[:12]}"
    probes = {"liveness_probe": LIVENESS, "readiness_probe": PROBE}
    scale = {"instance_count": deployment.replicas, "scale_settings": {"type": "default"}}
    rest = about | probes | scale | {"request_settings": REQUESTS}
    return Plan(
        model,
        environment,
        document("managedOnlineEndpoint", name, auth_mode="key", tags=OURS, **identity_of(job)),
        document("managedOnlineDeployment", own, **fields, **rest),
    )


def _command(deployment: Deployment) -> list[str]:
    job, served = deployment.job, deployment.reference.partition("@")[0]
    if any(word.startswith(("--api-key", "--api_key", "api_key=")) for word in job.server_args):
        raise InputError("Azure makes the endpoint's key: remove yours from job.server_args")
    address = ["--host", "0.0.0.0", "--port", str(SERVE_PORT)]
    if deployment.engine == "vllm":
        start = ["sh", "-c", 'exec vllm serve "$AZUREML_MODEL_DIR/model" "$@"', "vllm", *address]
        gpus = ["--tensor-parallel-size", str(max(job.gpus, 1))]
        own = ["--served-model-name", served, "--generation-config", "vllm"]
        return [*start, *gpus, *own, *deployment.server_args]
    if job.gpus > 1:
        raise InputError("our server uses one GPU: pass --gpus 1 and --replicas, or --engine vllm")
    relay = ["python", "-m", "stemloop.launchers.azure.relay", *address]
    return [*relay, "--", "--name", served, *deployment.server_args]


def _environment(deployment: Deployment) -> Asset:
    """A deployment can't name a command, so Azure builds the image again with an entry point."""
    image = validation.image_of(deployment.job)
    recipe = f"FROM {image}\nENTRYPOINT {json.dumps(_command(deployment))}\n"
    version = blobs.digest(files := {"Dockerfile": recipe.encode()})
    prefix = f"stemloop/environments/{version}/"
    health = {"port": SERVE_PORT, "path": "/health"}
    scoring = {"port": SERVE_PORT, "path": "/"}
    described = document(
        "environment",
        "stemloop-server",
        version=version,
        description=recipe,
        build={"path": f"https://ACCOUNT.blob.core.windows.net/CONTAINER/{prefix}"},
        inference_config={
            "liveness_route": health,
            "readiness_route": dict(health),
            "scoring_route": scoring,
        },
    )
    return Asset(described, prefix, files)


def _built(environment: Asset, workspace: Workspace) -> Asset:
    """With the address of its Dockerfile, which only the workspace knows."""
    context = f"{workspace.container(DATASTORE).url.partition('?')[0]}/{environment.prefix}"
    build = {"build": {"path": context, "dockerfile_path": "Dockerfile"}}
    return Asset(environment.document | build, environment.prefix, environment.files)
