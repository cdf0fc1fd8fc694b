"""An Azure ML workspace, through the official SDK. A "document" is a resource as YAML."""

import functools
import io
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import yaml

from stemloop.errors import InputError, StemloopError, unknown
from stemloop.launchers.azure import blobs
from stemloop.launchers.azure.client import MORE_QUOTA, azure_errors, get_or_none, sdk
from stemloop.launchers.azure.validation import GROUP, WORD, matches
from stemloop.launchers.config import LaunchConfig
from stemloop.launchers.spec import Files
from stemloop.records import Json
from stemloop.utils.azure_identity import sign_in

log = logging.getLogger("stemloop")

DATASTORE = "workspaceblobstore"
SIGNATURE_SECONDS = 1200
SCHEMAS = "https://azuremlschemas.azureedge.net/latest/"
# For each schema, the SDK's function that loads it and MLClient's attribute that manages it.
KINDS = {
    "amlCompute": ("load_compute", "compute"),
    "commandJob": ("load_job", "jobs"),
    "data": ("load_data", "data"),
    "environment": ("load_environment", "environments"),
    "managedOnlineDeployment": ("load_online_deployment", "online_deployments"),
    "managedOnlineEndpoint": ("load_online_endpoint", "online_endpoints"),
    "model": ("load_model", "models"),
}
CPU_SIZE = "Standard_E8s_v3"
# VM sizes, by their number of GPUs.
A100 = {1: "NC24ads_A100_v4", 2: "NC48ads_A100_v4", 4: "NC96ads_A100_v4", 8: "ND96amsr_A100_v4"}
H100 = {1: "NC40ads_H100_v5", 2: "NC80adis_H100_v5", 8: "ND96isr_H100_v5"}


def choose_vm_size(job: LaunchConfig) -> str:
    """The VM size. For a100 or h100, that is the smallest with enough GPUs."""
    if (sizes := {"a100": A100, "h100": H100}.get(job.machine.lower())) is None:
        return job.machine
    if job.gpus > max(sizes):
        fix = "use job.gpus=8 and job.nodes"
        raise InputError(f"no {job.machine} machine has {job.gpus} GPUs: {fix}")
    return f"Standard_{sizes[min(n for n in sizes if n >= job.gpus)]}" if job.gpus else CPU_SIZE


def make_document(kind: str, name: str, **fields: Any) -> Json:
    return {"$schema": f"{SCHEMAS}{kind}.schema.json", "name": name, **fields}


def kind_of(document: Json) -> str:
    return str(document["$schema"]).removeprefix(SCHEMAS).partition(".")[0]


def to_entity(document: Json) -> Any:
    load = getattr(sdk("ai.ml"), KINDS[kind_of(document)][0])
    return load(io.StringIO(yaml.safe_dump(document)))


def datastore_uri(job: LaunchConfig, prefix: str) -> str:
    return f"azureml://datastores/{job.storage or DATASTORE}/paths/{prefix}"


def identity_fields(job: LaunchConfig) -> Json:
    assigned = {"user_assigned_identities": [{"resource_id": job.identity}]}
    return {"identity": {"type": "user_assigned", **assigned}} if job.identity else {}


def lacks_identity(resource: Any, job: LaunchConfig) -> bool:
    """Whether a cluster or an endpoint lacks the managed identity that the job names."""
    assigned = getattr(getattr(resource, "identity", None), "user_assigned_identities", None) or []
    ids = [each.resource_id.lower() for each in assigned]
    return bool(job.identity and job.identity.lower() not in ids)


class Asset(NamedTuple):
    """An asset to register, and its `files`, which are uploaded to `prefix` in a datastore."""

    document: Json
    prefix: str = ""
    files: Files | None = None

    @property
    def reference(self) -> str:
        return f"azureml:{self.document['name']}:{self.document['version']}"


def model_asset(job: LaunchConfig, name: str, files: Files | None, **fields: Any) -> Asset:
    """A model's version has to be a number, so `name` holds the hash."""
    prefix = f"stemloop/models/{name}/model/"
    fields |= {"version": "1", "type": "custom_model", "path": datastore_uri(job, prefix)}
    return Asset(make_document("model", name, **fields), prefix, files)


def parse_workspace(workspace: str | None) -> tuple[str, ...]:
    short = rf"([-0-9a-f]{{36}})/([-.()\w]+)/({WORD})"
    resource_id = rf"{GROUP}/Microsoft\.MachineLearningServices/workspaces/{WORD}"
    if workspace and matches(resource_id, workspace):
        workspace = "/".join(workspace.split("/")[i] for i in (2, 4, 8))
    if not (match := matches(short, workspace or "")):
        form = "SUBSCRIPTION_ID/RESOURCE_GROUP/WORKSPACE"
        raise InputError(f"name the workspace: --set job.workspace={form}")
    return match.groups()


def _storage_credential(secret: Callable[[], Any]) -> Any:
    """A datastore's key, or a SAS that renews itself: one lasts an hour, an upload maybe more."""
    from azure.core.credentials import AzureSasCredential

    cached = functools.lru_cache(1)(lambda _period: secret())

    def latest() -> Any:
        return cached(time.time() // SIGNATURE_SECONDS)

    class Signature(AzureSasCredential):
        @property
        def signature(self) -> str:
            return str(latest().sas_token)

    return getattr(latest(), "account_key", None) or Signature("")


class Workspace:
    def __init__(self, workspace: str | None, credential: str) -> None:
        _, self.group, self.name = parts = parse_workspace(workspace)
        self.credential = sign_in(credential)
        quiet = {"enable_telemetry": False, "show_progress": False}
        self.client = sdk("ai.ml").MLClient(self.credential, *parts, **quiet)
        # The SDK logs its progress, and a warning for each experimental class that it loads itself.
        logging.getLogger("azure.ai.ml").setLevel(logging.WARNING)
        logging.getLogger("azure.ai.ml._utils._experimental").setLevel(logging.ERROR)

    def location(self) -> str:
        with azure_errors(f"open the workspace {self.name}"):
            if not (workspace := get_or_none(self.client.workspaces.get, self.name)):
                raise InputError(
                    f"{self.group} has no workspace {self.name}: correct job.workspace, or run "
                    f"`az ml workspace create -g {self.group} -n {self.name}`"
                )
        return str(workspace.location)

    def datastore(self, name: str | None) -> Any:
        if not (store := get_or_none(self.client.datastores.get, name := name or DATASTORE)):
            raise InputError(f"{self.name} has no datastore {name}: correct job.storage")
        return store

    def container(self, datastore: str | None) -> Any:
        store, get = self.datastore(datastore), self.client.datastores.get
        if not (folder := getattr(store, "container_name", getattr(store, "filesystem", None))):
            raise InputError(f"{store.name} is not blob storage: choose another job.storage")
        key = None
        if type(store.credentials).__name__ in ("AccountKeyConfiguration", "SasTokenConfiguration"):
            # Someone who may not list its secrets may still have a role on the storage.
            with suppress(sdk("core.exceptions").HttpResponseError):
                key = _storage_credential(lambda: get(store.name, include_secrets=True).credentials)
        account = f"https://{store.account_name}.blob.{store.endpoint}"
        return sdk("storage.blob").ContainerClient(account, folder, key or self.credential)

    def check_capacity(
        self, where: str, size: str, gpus: int, count: int, quota: bool = True
    ) -> None:
        """Check the VM size and the quota. Azure accepts a job over the quota, which then hangs."""
        sizes = {s.name.lower(): vars(s) for s in self.client.compute.list_sizes(location=where)}
        if not (machine := sizes.get(size.lower())):
            raise InputError(f"job.machine, in {where}: {unknown('size', size, sizes)}")
        if (have := machine["gpus"] or 0) < gpus:
            raise InputError(f"{size} has {have} GPUs, not {gpus}: change job.gpus or job.machine")
        needed = count * (machine.get("vCPUs") or machine["v_cp_us"])
        quotas = (machine["family"].lower(), "totaldedicatedcores")
        for usage in self.client.compute.list_usage(location=where) if quota else ():
            is_dedicated = "lowpriority" not in (usage.type or "").lower()
            if usage.name["value"].lower() in quotas and is_dedicated and 0 <= usage.limit < needed:
                raise InputError(
                    f"{count} x {size} needs {needed} cores, and the quota of "
                    f"{usage.name['value']} in {where} is {usage.limit}: {MORE_QUOTA}"
                )

    def register(self, asset: Asset, datastore: str | None) -> None:
        """Register an asset unless it exists. Its files go first, so none is ever incomplete."""
        kind, name = kind_of(asset.document), asset.document["name"]
        operations = getattr(self.client, KINDS[kind][1])
        with azure_errors(f"register the {kind} {name}"):
            if get_or_none(operations.get, name, asset.document["version"]):
                return
            log.info("registering the %s %s", kind, asset.reference.removeprefix("azureml:"))
            if asset.files:
                blobs.upload(self.container(datastore), asset.prefix, asset.files)
            operations.create_or_update(to_entity(asset.document))

    def create_or_update(self, document: Json) -> Any:
        operations = getattr(self.client, KINDS[kind_of(document)][1])
        return operations.begin_create_or_update(to_entity(document)).result()

    @contextmanager
    def create_or_roll_back(self, document: Json, *names: str) -> Iterator[Any]:
        """Create a resource that costs money, and delete it if that or the block fails."""
        operations = getattr(self.client, KINDS[kind_of(document)][1])
        log.info("creating %s", name := document["name"])
        try:
            with azure_errors(f"create {name}"):
                made = self.create_or_update(document)
            yield made
        except BaseException:
            if names:  # a deployment's log is deleted with it, so show it first
                with suppress(sdk("core.exceptions").AzureError):
                    log.warning("the end of its log:\n%s", operations.get_logs(name, *names, 30))
            try:
                with azure_errors(f"remove {name} again"):
                    get_or_none(lambda: operations.begin_delete(name, *names).result())
            except StemloopError as error:
                log.warning("%s. Delete it in the portal", error)
            raise
