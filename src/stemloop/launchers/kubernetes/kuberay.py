"""The `kuberay` target: a RayJob, which starts a Ray cluster and runs the command on its head."""

import shlex

from stemloop.errors import InputError
from stemloop.launchers.kubernetes import pods, preflight
from stemloop.launchers.kubernetes.client import Cluster
from stemloop.launchers.kubernetes.operator_target import OperatorTarget, Workload
from stemloop.launchers.spec import JobSpec, JobStatus, check_name
from stemloop.model.config import RAY_TELEMETRY_OFF
from stemloop.records import Json

MAX_NAME = 47  # KubeRay's limit
OLDEST_RAY = "2.60.0"  # the oldest that we support; KubeRay needs a version to set a token
CLUSTER_CONFIG = "ray_bootstrap_config.yaml"


class KubeRayTarget(OperatorTarget):
    kind = "RayJob"
    platform = "KubeRay"
    starts_ray = True

    def _manifests(self, spec: JobSpec, work: Workload, schema: Json | None) -> list[Json]:
        job, name = spec.job, spec.name
        check_name(name, MAX_NAME, self.kind)
        (node, _), (submitter, _) = self._pod_groups(spec, work)

        def template(role: str, pod: Json) -> Json:
            return {"metadata": {"labels": _role_labels(name, role)}, "spec": pod}

        counts = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), job.nodes - 1)
        workers = {"groupName": "nodes", **counts, "template": template("worker", node)}
        body = {
            # Kubernetes expands it, and then a shell reads it.
            "entrypoint": pods.escape(shlex.join(work.command)),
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
            pods.manifest(self.kind, name, job, queued=True, spec=body),
            pods.manifest("ConfigMap", f"{name}-ray", job, data={CLUSTER_CONFIG: "{}\n"}),
        ]

    def _pod_groups(self, spec: JobSpec, work: Workload) -> list[preflight.PodGroup]:
        job = spec.job
        no_telemetry = [{"name": name, "value": value} for name, value in RAY_TELEMETRY_OFF.items()]
        variables = [each for each in work.variables if each["name"] not in RAY_TELEMETRY_OFF]
        # Without this file in HOME, Ray's head probes the metadata addresses of three clouds.
        config_map = {"name": "ray", "configMap": {"name": f"{spec.name}-ray"}}
        mounts = {f"{pods.HOME}/{CLUSTER_CONFIG}": config_map | {"subPath": CLUSTER_CONFIG}}
        env = [*variables, *no_telemetry]
        node = {"name": "ray", "env": env, "resources": pods.container_resources(job)}
        submitter = {
            "name": "submitter",
            "env": [{"name": "HOME", "value": pods.HOME}, *no_telemetry],
            "resources": pods.fixed_resources({"cpu": "500m", "memory": "1Gi"}),
        }
        return [
            preflight.PodGroup(pods.pod_spec(job, node, work.mounts | mounts), job.nodes),
            preflight.PodGroup(pods.pod_spec(job, submitter) | {"restartPolicy": "Never"}, 1),
        ]

    def _pod_labels(self, name: str, *, for_log: bool) -> dict[str, str]:
        return _role_labels(name, "submitter" if for_log else "head")

    def _operator_status(self, job: Json) -> JobStatus | None:
        status = job.get("status", {})
        deployment_state, ray_state = status.get("jobDeploymentStatus"), status.get("jobStatus")
        if ray_state == "STOPPED":
            return JobStatus("stopped", "stopped through Ray")
        command_failed = deployment_state == "Complete" and ray_state == "FAILED"
        if deployment_state in ("Failed", "ValidationFailed") or command_failed:
            return JobStatus("failed", (status.get("message") or deployment_state).splitlines()[0])
        if deployment_state == "Complete":
            return JobStatus("succeeded")
        # Ray's job ends before the submitter has all of its output.
        return JobStatus("running") if ray_state in ("RUNNING", "SUCCEEDED", "FAILED") else None

    def _check_operator(self, cluster: Cluster, spec: JobSpec, schema: Json) -> bool:
        if "authOptions" not in schema["properties"]["rayClusterSpec"]["properties"]:
            raise InputError(
                "this KubeRay can't put a token on Ray's dashboard, through which anyone could "
                "run code: upgrade it to a version that has authOptions"
            )
        return False


def _role_labels(name: str, role: str) -> dict[str, str]:
    return {"stemloop/job": name, "stemloop/role": role}
