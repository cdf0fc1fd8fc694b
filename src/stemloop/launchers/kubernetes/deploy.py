"""A promoted model as a Deployment and a Service, behind a key."""

from stemloop.errors import InputError
from stemloop.launchers.kubernetes import apply, pods, preflight, volume
from stemloop.launchers.kubernetes.client import Cluster
from stemloop.launchers.spec import SERVE_PORT, Deployment
from stemloop.records import Json

MODEL = "/mnt/model"
LOAD_SECONDS = 1800


class KubernetesDeployer:
    def manifest(self, deployment: Deployment) -> list[Json]:
        items = _items(deployment, shared=True)
        pods.note_placeholder(deployment.job)
        return items

    def check(self, deployment: Deployment) -> None:
        """All that can be known before the model has been merged."""
        _checked(deployment)

    def deploy(self, deployment: Deployment) -> Json:
        assert deployment.folder is not None
        (cluster, items), name = _checked(deployment), deployment.name
        files = {file.name: file for file in deployment.folder.iterdir() if file.is_file()}
        with volume.opened(cluster, volume.copier(deployment.job)) as store:
            store.put(f"{pods.STORE}/{_folder(deployment)}", files)
        apply.put_all(cluster, items)
        watch = {"status_hint": f"{cluster.kubectl()} rollout status deployment/{name}"}
        return pods.access(name, deployment.job, cluster.namespace) | watch


def _folder(deployment: Deployment) -> str:
    return f"deployed/{deployment.sha256}-{deployment.dtype}"


def _checked(deployment: Deployment) -> tuple[Cluster, list[Json]]:
    pod, job = _items(deployment, shared=True)[0]["spec"]["template"]["spec"], deployment.job
    pods.need_image(job)
    cluster = Cluster(job.context, job.namespace)
    modes = preflight.check_needs(cluster, job, deployment.replicas)
    items = _items(deployment, shared="ReadWriteMany" in modes or deployment.replicas > 1)
    may_wait = bool(job.queue or apply.existing(cluster, items[0]))
    preflight.check_pods(cluster, job, [(pod, deployment.replicas)], may_wait)
    apply.rehearse(cluster, items)
    return cluster, items


def _items(deployment: Deployment, shared: bool) -> list[Json]:
    """`shared` says whether an old pod and a new one can have the volume at once."""
    name, job = deployment.name, deployment.job
    pods.check_name(name, 63 - len(pods.API), "Deployment")
    if job.nodes > 1:
        raise InputError("a replica runs on one node: leave out job.nodes, and use --replicas")
    model = pods.store(job) | {"subPath": _folder(deployment), "readOnly": True}
    pod = pods.pod(job, _container(deployment), {MODEL: model, **pods.shared_memory()}) | {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "terminationGracePeriodSeconds": 120,
    }
    labels = {"stemloop/server": name}
    about = {"stemloop/model": deployment.reference}
    body = {
        "replicas": deployment.replicas,
        "selector": {"matchLabels": labels},
        "strategy": {"type": "RollingUpdate" if shared else "Recreate"},
        "progressDeadlineSeconds": 2 * LOAD_SECONDS,
        "template": {"metadata": {"labels": labels, "annotations": about}, "spec": pod},
    }
    server = pods.item("Deployment", name, job, queued=True, spec=body)
    return [server, *pods.service(name, job, labels)]


def _container(deployment: Deployment) -> Json:
    job, served = deployment.job, deployment.reference.partition("@")[0]
    if any(word.startswith(("--api-key", "--api_key", "api_key=")) for word in job.server_args):
        raise InputError(f"job.server_args appears in the manifest: use job.secrets.{pods.KEY}")
    secrets = {name: where for name, where in job.secrets.items() if name != pods.KEY}
    key = "/".join(pods.secret_of(pods.KEY, pods.key_of(deployment.name, job)))
    if deployment.engine == "vllm":
        command = ["vllm", "serve", MODEL, "--served-model-name", served]
        command += ["--tensor-parallel-size", str(max(job.gpus, 1)), "--generation-config", "vllm"]
        variables = pods.variables(
            job, {"VLLM_NO_USAGE_STATS": "1"}, secrets | {"VLLM_API_KEY": key}
        )
    elif job.gpus > 1:
        raise InputError("our server uses one GPU: pass --gpus 1 and --replicas, or --engine vllm")
    else:
        command = ["python", "-m", "stemloop", "serve", "--model", MODEL, "--name", served]
        variables = pods.variables(job, {}, secrets | {pods.KEY: key})
    command += ["--host", "0.0.0.0", "--port", str(SERVE_PORT), *deployment.server_args]
    return {
        "name": "server",
        "command": [pods.literal(word) for word in command],
        "env": variables,
        "resources": pods.resources(job),
        "ports": [{"name": "http", "containerPort": SERVE_PORT}],
        "startupProbe": _probe(every=5, failures=LOAD_SECONDS // 5),
        "readinessProbe": _probe(every=5, failures=3),
        "livenessProbe": _probe(every=20, failures=6),
        # Requests still arrive for a moment after a pod is told to stop.
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", "5"]}}},
    }


def _probe(every: int, failures: int) -> Json:
    return {
        "httpGet": {"path": "/health", "port": "http"},
        "periodSeconds": every,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }
