"""KubeRay: a RayJob, which starts a Ray cluster, runs the command on its head, and removes it."""

import shlex

from stemloop.errors import InputError
from stemloop.launchers.kubernetes import pods, preflight
from stemloop.launchers.kubernetes.client import Cluster
from stemloop.launchers.kubernetes.operator_target import KubernetesJob, Work
from stemloop.launchers.spec import JobSpec, JobStatus
from stemloop.model.config import UNREPORTED
from stemloop.records import Json

MAX_NAME = 47  # KubeRay's
OLDEST_RAY = "2.60.0"  # that the image can have; KubeRay wants a version before it sets a token
CLUSTER_CONFIG = "ray_bootstrap_config.yaml"


class KubeRay(KubernetesJob):
    kind = "RayJob"
    platform = "KubeRay"
    starts_ray = True

    def _items(self, spec: JobSpec, work: Work, schema: Json | None) -> list[Json]:
        job, name = spec.job, spec.name
        pods.check_name(name, MAX_NAME, self.kind)
        (node, _), (submitter, _) = self._pods(spec, work)

        def template(role: str, pod: Json) -> Json:
            return {"metadata": {"labels": _role(name, role)}, "spec": pod}

        counts = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), job.nodes - 1)
        workers = {"groupName": "nodes", **counts, "template": template("worker", node)}
        body = {
            # Kubernetes expands it, and then a shell reads it.
            "entrypoint": pods.literal(shlex.join(work.command)),
            "submissionMode": "K8sJobMode",  # its pod keeps the logs once the cluster is gone
            "shutdownAfterJobFinishes": True,
            **({"suspend": True} if job.queue else {}),
            "submitterPodTemplate": template("submitter", submitter),
            "rayClusterSpec": {
                "rayVersion": OLDEST_RAY,
                "authOptions": {"mode": "token"},
                "headGroupSpec": {"serviceType": "ClusterIP", "template": template("head", node)},
                "workerGroupSpecs": [workers] if job.nodes > 1 else [],
            },
        }
        return [
            pods.item(self.kind, name, job, queued=True, spec=body),
            pods.item("ConfigMap", f"{name}-ray", job, data={CLUSTER_CONFIG: "{}\n"}),
        ]

    def _pods(self, spec: JobSpec, work: Work) -> list[preflight.Group]:
        job, unreported = spec.job, [{"name": k, "value": v} for k, v in UNREPORTED.items()]
        variables = [each for each in work.variables if each["name"] not in UNREPORTED]
        # Without this file in its HOME, a head asks three clouds' metadata addresses where it is.
        quiet = {"name": "ray", "configMap": {"name": f"{spec.name}-ray"}}
        mounts = {f"{pods.HOME}/{CLUSTER_CONFIG}": quiet | {"subPath": CLUSTER_CONFIG}}
        node = {"name": "ray", "env": [*variables, *unreported], "resources": pods.resources(job)}
        submitter = {
            "name": "submitter",
            "env": [{"name": "HOME", "value": pods.HOME}, *unreported],
            "resources": pods.fixed({"cpu": "500m", "memory": "1Gi"}),
        }
        return [
            (pods.pod(job, node, work.mounts | mounts), job.nodes),
            (pods.pod(job, submitter) | {"restartPolicy": "Never"}, 1),
        ]

    def _labels(self, name: str, *, speaking: bool) -> dict[str, str]:
        return _role(name, "submitter" if speaking else "head")

    def _state(self, job: Json) -> JobStatus | None:
        status = job.get("status", {})
        outer, inner = status.get("jobDeploymentStatus"), status.get("jobStatus")
        if inner == "STOPPED":
            return JobStatus("stopped", "stopped through Ray")
        if outer in ("Failed", "ValidationFailed") or (outer, inner) == ("Complete", "FAILED"):
            return JobStatus("failed", (status.get("message") or outer).splitlines()[0])
        if outer == "Complete":
            return JobStatus("succeeded")
        # Ray's job ends before the submitter has all of its output.
        return JobStatus("running") if inner in ("RUNNING", "SUCCEEDED", "FAILED") else None

    def _check(self, cluster: Cluster, spec: JobSpec, schema: Json) -> bool:
        if "authOptions" not in schema["properties"]["rayClusterSpec"]["properties"]:
            raise InputError(
                "this KubeRay can't put a token on Ray's dashboard, through which anyone could "
                "run code: upgrade it to a version that has authOptions"
            )
        return False


def _role(name: str, role: str) -> dict[str, str]:
    return {"stemloop/job": name, "stemloop/role": role}
