"""`deploy azureml`: a model server on a managed online endpoint, behind Azure's key."""

import json
import logging
import sys
from contextlib import ExitStack, redirect_stdout
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from stemloop.errors import InputError
from stemloop.launchers.azure import blobs, ml
from stemloop.launchers.azure.client import MANAGED_BY, azure_errors, get_or_none, is_managed
from stemloop.launchers.azure.ml import Asset, Workspace, make_document
from stemloop.launchers.azure.validation import check_options, matches
from stemloop.launchers.config import IMAGE_PLACEHOLDER
from stemloop.launchers.spec import SERVE_PORT, Deployment
from stemloop.records import Json

log = logging.getLogger("stemloop")

REQUESTS = {"request_timeout_ms": 180_000, "max_concurrent_requests_per_instance": 256}
# The SDK has no startup probe, so these give a model half an hour to load.
PROBE = {"initial_delay": 30, "period": 30, "timeout": 10, "failure_threshold": 60}
LIVENESS = PROBE | {"initial_delay": 1500, "failure_threshold": 10}


class EndpointResources(NamedTuple):
    model: Asset
    environment: Asset
    endpoint: Json
    deployment: Json


class AzureDeployer:
    def manifest(self, deployment: Deployment) -> list[Json]:
        plan = _plan_resources(deployment)
        return [plan.model.document, plan.environment.document, plan.endpoint, plan.deployment]

    def check(self, deployment: Deployment) -> tuple[Workspace, Any]:
        """Returns the workspace and the endpoint, which is None if it is new."""
        job, name = deployment.job, deployment.name
        size = _plan_resources(deployment).deployment["instance_type"]
        job.require_image("Azure")
        workspace = Workspace(job.workspace, job.credential)
        with azure_errors(f"check the workspace {workspace.name}"):
            location = workspace.location()
            workspace.container(job.storage)
            workspace.check_capacity(location, size, job.gpus, deployment.replicas)
            endpoint = get_or_none(workspace.client.online_endpoints.get, name)
        if endpoint and (endpoint.auth_mode != "key" or not is_managed(endpoint.tags)):
            problem = "was made or changed elsewhere"
        elif endpoint and ml.lacks_identity(endpoint, job):
            problem = "does not have job.identity, and can't be given it"
        else:
            return workspace, endpoint
        raise InputError(f"the endpoint {name} {problem}: choose another --name")

    def deploy(self, deployment: Deployment) -> Json:
        job, name = deployment.job, deployment.name
        if job.secrets:
            log.warning("job.secrets is ignored: Azure mounts the model and makes the key")
        (workspace, endpoint), plan = self.check(deployment), _plan_resources(deployment)
        client, new = workspace.client, plan.deployment["name"]
        # The SDK prints a dot to stdout each time that it polls.
        with redirect_stdout(sys.stderr), azure_errors(f"deploy to {name}"):
            workspace.register(plan.model, job.storage)
            workspace.register(_with_build_context(plan.environment, workspace), ml.DATASTORE)
            exists = endpoint and _prepare_update(client, endpoint, new)
            with ExitStack() as undo:
                if not endpoint:
                    endpoint = undo.enter_context(workspace.create_or_roll_back(plan.endpoint))
                if exists:
                    workspace.create_or_update(plan.deployment)
                else:
                    undo.enter_context(workspace.create_or_roll_back(plan.deployment, name))
                endpoint.traffic = {new: 100}
                client.online_endpoints.begin_create_or_update(endpoint).result()
            _delete_old_deployments(client, name, new)
        where = f"-n {name} -g {workspace.group} -w {workspace.name}"
        return {
            "url": f"https://{urlsplit(endpoint.scoring_uri).netloc}",
            "key_hint": f"az ml online-endpoint get-credentials {where} --query primaryKey -o tsv",
            "deployment": new,
        }


def _prepare_update(client: Any, endpoint: Any, name: str) -> bool:
    """Whether the deployment exists and can be updated. One that never started is deleted."""
    if not (earlier := get_or_none(client.online_deployments.get, name, endpoint.name)):
        return False
    if earlier.provisioning_state not in ("Failed", "Canceled") or endpoint.traffic.get(name):
        return True
    log.info("removing the failed deployment %s", name)
    client.online_deployments.begin_delete(name, endpoint.name).result()
    return False


def _delete_old_deployments(client: Any, endpoint: str, kept: str) -> None:
    """Delete our earlier deployments, whose machines would go on costing money."""
    for each in list(client.online_deployments.list(endpoint)):
        if each.name != kept and is_managed(each.tags):
            log.info("removing the earlier deployment %s", each.name)
            with azure_errors(f"remove {each.name}, although {kept} now has all the traffic"):
                client.online_deployments.begin_delete(each.name, endpoint).result()


def _plan_resources(deployment: Deployment) -> EndpointResources:
    job, name = deployment.job, deployment.name
    check_options(job)
    if job.workspace:
        ml.parse_workspace(job.workspace)
    if not matches("[a-z][-a-z0-9]{1,30}[a-z0-9]", name):
        raise InputError(
            f"{name!r} can't name an endpoint: choose a --name of 3 to 32 letters, digits and "
            "inner hyphens that starts with a letter"
        )
    tags = {"tags": MANAGED_BY | {"model": deployment.reference, "sha256": deployment.sha256}}
    model_name = f"{name}-{deployment.sha256[:24]}-{deployment.dtype}"
    model = ml.model_asset(job, model_name, deployment.files, **tags)
    environment = _environment(deployment)
    fields = {
        "endpoint_name": name,
        "model": model.reference,
        "environment": environment.reference,
        "environment_variables": {"VLLM_NO_USAGE_STATS": "1"} | job.variables,
        "instance_type": ml.choose_vm_size(job),
    }
    # Any change but the number of replicas makes a new deployment, which gets traffic once ready.
    hashed_name = f"stemloop-{blobs.digest({'': json.dumps(fields).encode()})[:12]}"
    probes = {"liveness_probe": LIVENESS, "readiness_probe": PROBE}
    scale = {"instance_count": deployment.replicas, "scale_settings": {"type": "default"}}
    rest = tags | probes | scale | {"request_settings": REQUESTS}
    endpoint = make_document("managedOnlineEndpoint", name, auth_mode="key", tags=MANAGED_BY)
    served = make_document("managedOnlineDeployment", hashed_name, **fields, **rest)
    return EndpointResources(model, environment, endpoint | ml.identity_fields(job), served)


def _command(deployment: Deployment) -> list[str]:
    job, served = deployment.job, deployment.served_name
    address = ["--host", "0.0.0.0", "--port", str(SERVE_PORT)]
    if deployment.engine == "vllm":
        start = ["sh", "-c", 'exec vllm serve "$AZUREML_MODEL_DIR/model" "$@"', "vllm", *address]
        gpus = ["--tensor-parallel-size", str(max(job.gpus, 1))]
        naming = ["--served-model-name", served, "--generation-config", "vllm"]
        return [*start, *gpus, *naming, *deployment.server_args]
    relay = ["python", "-m", "stemloop.launchers.azure.relay", *address]
    return [*relay, "--", "--name", served, *deployment.server_args]


def _environment(deployment: Deployment) -> Asset:
    """A deployment can't name a command, so Azure builds the image again with an entry point."""
    image = deployment.job.image or IMAGE_PLACEHOLDER
    dockerfile = f"FROM {image}\nENTRYPOINT {json.dumps(_command(deployment))}\n"
    version = blobs.digest(files := {"Dockerfile": dockerfile.encode()})
    prefix = f"stemloop/environments/{version}/"
    routes = {"liveness_route": "/health", "readiness_route": "/health", "scoring_route": "/"}
    environment = make_document(
        "environment",
        "stemloop-server",
        version=version,
        description=dockerfile,
        build={"path": f"https://ACCOUNT.blob.core.windows.net/CONTAINER/{prefix}"},
        inference_config={key: {"port": SERVE_PORT, "path": path} for key, path in routes.items()},
    )
    return Asset(environment, prefix, files)


def _with_build_context(environment: Asset, workspace: Workspace) -> Asset:
    """Fill in the URL of the Dockerfile, which depends on the workspace's storage."""
    context = f"{workspace.container(ml.DATASTORE).url.partition('?')[0]}/{environment.prefix}"
    build = {"build": {"path": context, "dockerfile_path": "Dockerfile"}}
    return environment._replace(document=environment.document | build)
