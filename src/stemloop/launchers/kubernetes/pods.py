"""The pieces of manifests that our jobs and servers have in common."""

import re

from stemloop.errors import InputError
from stemloop.launchers.config import IMAGE_PLACEHOLDER, KUBERNETES_NAME, LaunchConfig
from stemloop.launchers.kubernetes.client import MANAGED_BY, VERSIONS, Cluster
from stemloop.launchers.spec import KEY_VARIABLE, SERVE_PORT
from stemloop.records import Json

USER = 1000  # the Dockerfile's user and group
STORE, HOME = "/mnt/stemloop", "/mnt/home"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
GPU = "nvidia.com/gpu"
SERVICE_SUFFIX = "-api"  # JobSet creates a Service with a TrainJob's own name
# A container's default /dev/shm of 64 MB is too small for NCCL.
SHARED_MEMORY: Json = {"/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory"}}}
RESERVED_VARIABLES = (
    r"PET_.*|KUBEFLOW_TRAINER_.*|RAY_(ADDRESS|AUTH_.*)|HOME|(LOCAL_)?RANK|WORLD_SIZE|MASTER_.*"
)
DEFAULT_VARIABLES = {
    "HOME": HOME,
    "USER": "stemloop",  # torch asks for the user's name, and the image may have none for our uid
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def escape(text: str) -> str:
    """Escape a command or a variable, in which Kubernetes would expand $(NAME) and $$."""
    if "\0" in text:
        raise InputError(f"{text[:40]!r} holds a NUL, which no command or variable can")
    return text.replace("$", "$$")


def manifest(
    kind: str, name: str, job: LaunchConfig, *, queued: bool = False, **fields: object
) -> Json:
    """A manifest with our labels. If it is `queued`, it waits in the job's Kueue queue."""
    labels = MANAGED_BY | ({QUEUE_LABEL: job.queue} if queued and job.queue else {})
    where = {"namespace": job.namespace} if job.namespace else {}
    metadata = {"name": name, **where, "labels": labels}
    return {"apiVersion": VERSIONS.get(kind, "v1"), "kind": kind, "metadata": metadata, **fields}


def parse_secret(variable: str, where: str) -> tuple[str, str]:
    """Split SECRET or SECRET/KEY into its two parts. The key defaults to the variable's name."""
    name, _, key = where.partition("/")
    if not re.fullmatch(KUBERNETES_NAME, name) or not re.fullmatch(r"[-.\w]*", key, re.ASCII):
        # The value is not shown, since it may be the secret itself.
        raise InputError(f"job.secrets.{variable} must name a Secret, as SECRET or SECRET/KEY")
    return name, key or variable


def container_env(job: LaunchConfig, extra: dict[str, str], secrets: dict[str, str]) -> list[Json]:
    """A container's `env`: our defaults and `extra`, the job's variables, and `secrets`."""
    job.check_not_reserved(RESERVED_VARIABLES, "the cluster")
    if both := job.variables.keys() & secrets.keys():
        raise InputError(f"{min(both)} comes from a Secret: remove it from job.variables")
    values = DEFAULT_VARIABLES | extra | job.variables
    plain = {name: value for name, value in values.items() if name not in secrets}
    listed: list[Json] = [{"name": name, "value": escape(value)} for name, value in plain.items()]
    for name, where in secrets.items():
        secret, key = parse_secret(name, where)
        listed.append({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})
    return listed


def container_resources(job: LaunchConfig) -> Json:
    amounts = {"cpu": job.cpus, "memory": job.memory, GPU: job.gpus}
    return fixed_resources({name: str(amount) for name, amount in amounts.items() if amount})


def fixed_resources(amounts: dict[str, str]) -> Json:
    return {"requests": dict(amounts), "limits": dict(amounts)}


def parse_toleration(text: str) -> Json:
    form = r"([-./\w]+)(?:=([-.\w]+))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?"
    if not (found := re.fullmatch(form, text, re.ASCII)):
        raise InputError(
            f"job.tolerations: write {text!r} as KEY[=VALUE][:EFFECT], such as gpu=a100:NoSchedule"
        )
    key, value, effect = found.groups()
    test = {"operator": "Equal", "value": value} if value else {"operator": "Exists"}
    return {"key": key, **test, **({"effect": effect} if effect else {})}


def pod_spec(job: LaunchConfig, container: Json, mounts: dict[str, Json] | None = None) -> Json:
    """An unprivileged pod. `mounts` maps paths to volumes, each with any `subPath`, `readOnly`."""
    volumes, mounted = [], []
    home = {"name": "home", "emptyDir": {}}
    for path, volume in {HOME: home, **(mounts or {})}.items():
        options: Json = {key: volume[key] for key in ("subPath", "readOnly") if key in volume}
        mounted.append({"name": volume["name"], "mountPath": path, **options})
        volumes.append({key: value for key, value in volume.items() if key not in options})
    security = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    container = container | {"image": job.image or IMAGE_PLACEHOLDER, "securityContext": security}
    spec = {
        "containers": [container | {"volumeMounts": mounted}],
        "volumes": volumes,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "fsGroup": USER,  # makes a new volume writable for that user
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "nodeSelector": dict(job.node_selector),
        "tolerations": [parse_toleration(text) for text in job.tolerations],
        "imagePullSecrets": [{"name": job.pull_secret}] if job.pull_secret else [],
    }
    return {key: value for key, value in spec.items() if value}


def store_volume(job: LaunchConfig) -> Json:
    return {"name": "store", "persistentVolumeClaim": {"claimName": job.volume}}


def key_secret(name: str, job: LaunchConfig) -> str:
    """The Secret that holds a server's API key: the user's, or else one that we create."""
    return job.secrets.get(KEY_VARIABLE, f"{name}-key")


def service_manifests(name: str, job: LaunchConfig, selector: dict[str, str]) -> list[Json]:
    """A server's Service and Secret. The key is added later, so no dry run shows it."""
    ports = [{"name": "http", "port": SERVE_PORT, "targetPort": SERVE_PORT}]
    spec = {"selector": selector, "ports": ports}
    secret = [] if KEY_VARIABLE in job.secrets else [manifest("Secret", key_secret(name, job), job)]
    return [manifest("Service", name + SERVICE_SUFFIX, job, spec=spec), *secret]


def describe_access(name: str, job: LaunchConfig, cluster: Cluster) -> Json:
    """A server's URL, and the commands that print its key and forward its port."""
    secret, key = parse_secret(KEY_VARIABLE, key_secret(name, job))
    kubectl, field = cluster.kubectl, key.replace(".", r"\.")
    return {
        "url": f"http://{name}{SERVICE_SUFFIX}.{cluster.namespace}.svc:{SERVE_PORT}",
        "key_hint": f"{kubectl} get secret {secret} -o jsonpath='{{.data.{field}}}' | base64 -d",
        "forward_hint": f"{kubectl} port-forward service/{name}{SERVICE_SUFFIX} {SERVE_PORT}",
    }


def waiting_reason(found: Json) -> str:
    """Why a pod is not running, or "" if it gives no reason."""
    status = found.get("status", {})
    for each in [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]:
        if waiting := each.get("state", {}).get("waiting"):
            return ": ".join(filter(None, [waiting.get("reason"), waiting.get("message")]))
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return str(condition.get("message", "it can't be scheduled"))
    return str(status.get("message", ""))
