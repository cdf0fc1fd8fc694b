"""`deploy kubernetes`: a model server as a Deployment and a Service, behind an API key."""

from stemloop.launchers.kubernetes import client, pods, preflight, volume
from stemloop.launchers.kubernetes.client import Cluster
from stemloop.launchers.spec import KEY_VARIABLE, SERVE_PORT, Deployment, check_name
from stemloop.records import Json

MODEL_MOUNT = "/mnt/model"
LOAD_SECONDS = 1800


class KubernetesDeployer:
    def manifest(self, deployment: Deployment, shared: bool = True) -> list[Json]:
        """A rolling update needs a `shared` volume, which an old and a new pod can both mount."""
        name, job = deployment.name, deployment.job
        check_name(name, 63 - len(pods.SERVICE_SUFFIX), "Deployment")
        model = pods.store_volume(job) | {"subPath": _model_folder(deployment), "readOnly": True}
        mounts = {MODEL_MOUNT: model, **pods.SHARED_MEMORY}
        pod = pods.pod_spec(job, _container(deployment), mounts) | {
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
            "terminationGracePeriodSeconds": 120,
        }
        labels = {"stemloop/server": name}
        annotations = {"stemloop/model": deployment.reference}
        body = {
            "replicas": deployment.replicas,
            "selector": {"matchLabels": labels},
            "strategy": {"type": "RollingUpdate" if shared else "Recreate"},
            "progressDeadlineSeconds": 2 * LOAD_SECONDS,
            "template": {"metadata": {"labels": labels, "annotations": annotations}, "spec": pod},
        }
        server = pods.manifest("Deployment", name, job, queued=True, spec=body)
        return [server, *pods.service_manifests(name, job, labels)]

    def check(self, deployment: Deployment) -> tuple[Cluster, list[Json]]:
        """Returns the cluster, and the manifests that suit its volume."""
        job, replicas = deployment.job, deployment.replicas
        pod = self.manifest(deployment)[0]["spec"]["template"]["spec"]
        job.require_image("Kubernetes")
        cluster = Cluster(job.context, job.namespace)
        modes = preflight.check_prerequisites(cluster, job, replicas)
        items = self.manifest(deployment, shared="ReadWriteMany" in modes or replicas > 1)
        may_wait = bool(job.queue or client.find_existing(cluster, items[0]))
        preflight.check_pods(cluster, job, [preflight.PodGroup(pod, replicas)], may_wait)
        client.dry_run(cluster, items)
        return cluster, items

    def deploy(self, deployment: Deployment) -> Json:
        cluster, items = self.check(deployment)
        with volume.open_volume(cluster, volume.copier_pod(deployment.job)) as store:
            store.upload(f"{pods.STORE}/{_model_folder(deployment)}", deployment.files)
        client.apply_all(cluster, items)
        watch = {"status_hint": f"{cluster.kubectl} rollout status deployment/{deployment.name}"}
        return pods.describe_access(deployment.name, deployment.job, cluster) | watch


def _model_folder(deployment: Deployment) -> str:
    return f"deployed/{deployment.sha256}-{deployment.dtype}"


def _container(deployment: Deployment) -> Json:
    job, served = deployment.job, deployment.served_name
    secrets = {name: where for name, where in job.secrets.items() if name != KEY_VARIABLE}
    key = "/".join(pods.parse_secret(KEY_VARIABLE, pods.key_secret(deployment.name, job)))
    if deployment.engine == "vllm":
        command = ["vllm", "serve", MODEL_MOUNT, "--served-model-name", served]
        command += ["--tensor-parallel-size", str(max(job.gpus, 1)), "--generation-config", "vllm"]
        defaults, key_variable = {"VLLM_NO_USAGE_STATS": "1"}, "VLLM_API_KEY"
    else:
        command = ["python", "-m", "stemloop", "serve", "--model", MODEL_MOUNT, "--name", served]
        defaults, key_variable = {}, KEY_VARIABLE
    command += ["--host", "0.0.0.0", "--port", str(SERVE_PORT), *deployment.server_args]
    return {
        "name": "server",
        "command": [pods.escape(word) for word in command],
        "env": pods.container_env(job, defaults, secrets | {key_variable: key}),
        "resources": pods.container_resources(job),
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
