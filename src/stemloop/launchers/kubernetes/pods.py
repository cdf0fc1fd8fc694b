"""The parts that all our pods share."""

import logging
import re

from stemloop.errors import InputError
from stemloop.launchers.config import NAME, LaunchConfig
from stemloop.launchers.kubernetes.client import VERSIONS
from stemloop.launchers.spec import SERVE_PORT
from stemloop.records import Json

log = logging.getLogger("stemloop")

USER = 1000  # the Dockerfile's user and group
STORE, HOME = "/mnt/stemloop", "/mnt/home"
OURS = {"app.kubernetes.io/managed-by": "stemloop"}
QUEUE = "kueue.x-k8s.io/queue-name"
GPU = "nvidia.com/gpu"
KEY = "STEMLOOP_API_KEY"
NO_IMAGE = "YOUR-IMAGE"
API = "-api"  # ends the name of a server's Service: JobSet needs the bare one for a TrainJob
RESERVED = (
    r"PET_.*|KUBEFLOW_TRAINER_.*|RAY_(ADDRESS|AUTH_.*)|HOME|(LOCAL_)?RANK|WORLD_SIZE|MASTER_.*"
)
DEFAULTS = {
    "HOME": HOME,
    "USER": "stemloop",  # torch asks for it, and an image may not know the user's number
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def check_name(name: str, limit: int, kind: str) -> None:
    if not re.fullmatch("[a-z]([-a-z0-9]*[a-z0-9])?", name) or len(name) > limit:
        raise InputError(
            f"{name!r} can't name this {kind}: choose a --name of at most {limit} lower-case "
            "letters, digits and inner hyphens that starts with a letter"
        )


def need_image(job: LaunchConfig) -> None:
    if not job.image:
        raise InputError("Kubernetes needs an image: build the Dockerfile, push it, pass --image")


def note_placeholder(job: LaunchConfig) -> None:
    if not job.image:
        log.warning("%s stands for the image, which you name with --image", NO_IMAGE)


def literal(text: str) -> str:
    """Kubernetes reads $(NAME) and $$ in commands and variables."""
    if "\0" in text:
        raise InputError(f"{text[:40]!r} holds a NUL, which no command or variable can")
    return text.replace("$", "$$")


def item(
    kind: str, name: str, job: LaunchConfig, *, queued: bool = False, **fields: object
) -> Json:
    labels = OURS | ({QUEUE: job.queue} if queued and job.queue else {})
    where = {"namespace": job.namespace} if job.namespace else {}
    metadata = {"name": name, **where, "labels": labels}
    return {"apiVersion": VERSIONS.get(kind, "v1"), "kind": kind, "metadata": metadata, **fields}


def is_ours(found: Json) -> bool:
    return bool(OURS.items() <= found["metadata"].get("labels", {}).items())


def secret_of(variable: str, where: str) -> tuple[str, str]:
    """The Secret, and its key."""
    name, _, key = where.partition("/")
    if not re.fullmatch(NAME, name) or not re.fullmatch(r"[-.\w]*", key, re.ASCII):
        # Not quoted, since it may be the secret itself.
        raise InputError(f"job.secrets.{variable} must name a Secret, as SECRET or SECRET/KEY")
    return name, key or variable


def variables(job: LaunchConfig, own: dict[str, str], secrets: dict[str, str]) -> list[Json]:
    for name in [*job.variables, *job.secrets]:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InputError(f"{name!r} can't name a variable: use letters, digits and _")
        if re.fullmatch(RESERVED, name):
            raise InputError(f"the cluster sets {name} itself: remove it from the job section")
    if both := job.variables.keys() & secrets.keys():
        raise InputError(f"{min(both)} comes from a Secret: remove it from job.variables")
    plain = DEFAULTS | own | job.variables
    listed: list[Json] = [
        {"name": name, "value": literal(value)}
        for name, value in plain.items()
        if name not in secrets
    ]
    for name, where in secrets.items():
        secret, key = secret_of(name, where)
        listed.append({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})
    return listed


def resources(job: LaunchConfig) -> Json:
    asked = {"cpu": job.cpus, "memory": job.memory, GPU: job.gpus}
    return fixed({name: str(amount) for name, amount in asked.items() if amount})


def fixed(amounts: dict[str, str]) -> Json:
    return {"requests": dict(amounts), "limits": dict(amounts)}


def toleration(text: str) -> Json:
    form = r"([-./\w]+)(?:=([-.\w]+))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?"
    if not (found := re.fullmatch(form, text, re.ASCII)):
        raise InputError(
            f"job.tolerations: write {text!r} as KEY[=VALUE][:EFFECT], such as gpu=a100:NoSchedule"
        )
    key, value, effect = found.groups()
    test = {"operator": "Equal", "value": value} if value else {"operator": "Exists"}
    return {"key": key, **test, **({"effect": effect} if effect else {})}


def pod(job: LaunchConfig, container: Json, mounts: dict[str, Json] | None = None) -> Json:
    """A pod's spec. `mounts` has, by path, a volume with its name and any `subPath`."""
    volumes, mounted = [], []
    home = {"name": "home", "emptyDir": {}}
    for path, volume in {HOME: home, **(mounts or {})}.items():
        own: Json = {key: volume[key] for key in ("subPath", "readOnly") if key in volume}
        mounted.append({"name": volume["name"], "mountPath": path, **own})
        volumes.append({key: value for key, value in volume.items() if key not in own})
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    container = container | {"image": job.image or NO_IMAGE, "securityContext": confined}
    spec = {
        "containers": [container | {"volumeMounts": mounted}],
        "volumes": volumes,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "fsGroup": USER,  # which opens a fresh volume to that user
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "nodeSelector": dict(job.node_selector),
        "tolerations": [toleration(text) for text in job.tolerations],
        "imagePullSecrets": [{"name": job.pull_secret}] if job.pull_secret else [],
    }
    return {key: value for key, value in spec.items() if value}


def store(job: LaunchConfig) -> Json:
    return {"name": "store", "persistentVolumeClaim": {"claimName": job.volume}}


def shared_memory() -> dict[str, Json]:
    """A container's own is 64 MB, too little for NCCL."""
    return {"/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory"}}}


def key_of(name: str, job: LaunchConfig) -> str:
    """Where a server's key is kept: in the user's Secret, or else in one of ours."""
    return job.secrets.get(KEY, f"{name}-key")


def service(name: str, job: LaunchConfig, selector: dict[str, str]) -> list[Json]:
    """A server's address, and its Secret, which gets a value only as it is created."""
    ports = [{"name": "http", "port": SERVE_PORT, "targetPort": SERVE_PORT}]
    made = [item("Service", name + API, job, spec={"selector": selector, "ports": ports})]
    return made if KEY in job.secrets else [*made, item("Secret", key_of(name, job), job)]


def access(name: str, job: LaunchConfig, namespace: str) -> Json:
    secret, key = secret_of(KEY, key_of(name, job))
    kubectl, field = f"kubectl -n {namespace}", key.replace(".", r"\.")
    return {
        "url": f"http://{name}{API}.{namespace}.svc:{SERVE_PORT}",
        "key_hint": f"{kubectl} get secret {secret} -o jsonpath='{{.data.{field}}}' | base64 -d",
        "forward_hint": f"{kubectl} port-forward service/{name}{API} {SERVE_PORT}",
    }


def trouble(found: Json) -> str:
    """Why a pod is not running, if it says."""
    status = found.get("status", {})
    for each in [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]:
        if waiting := each.get("state", {}).get("waiting"):
            return ": ".join(filter(None, [waiting.get("reason"), waiting.get("message")]))
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return str(condition.get("message", "it can't be scheduled"))
    return str(status.get("message", ""))
