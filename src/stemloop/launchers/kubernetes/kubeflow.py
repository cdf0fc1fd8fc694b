"""The `kubeflow` target: a TrainJob of Kubeflow Trainer, whose nodes each run the command."""

from stemloop.errors import InputError, unknown
from stemloop.launchers.kubernetes import pods, preflight
from stemloop.launchers.kubernetes.client import VERSIONS, Cluster
from stemloop.launchers.kubernetes.operator_target import OperatorTarget, Workload
from stemloop.launchers.kubernetes.preflight import PodGroup
from stemloop.launchers.spec import STOP_SECONDS, JobSpec, JobStatus, check_name
from stemloop.records import Json

NODE = "node"  # the name of a runtime's replicated job, and of its container
RUNTIMES = f"/apis/{VERSIONS['TrainJob']}/clustertrainingruntimes"
MAX_VARIABLES = 128
NEWER_FIELDS = {"securityContext", "terminationGracePeriodSeconds"}  # older Trainers lack these


class KubeflowTarget(OperatorTarget):
    kind = "TrainJob"
    platform = "Kubeflow Trainer"
    starts_ray = False

    def _manifests(self, spec: JobSpec, work: Workload, schema: Json | None) -> list[Json]:
        job = spec.job
        # JobSet refuses a name that makes a pod's longer than 63 characters.
        check_name(spec.name, 63 - len(f"-{NODE}-0-{job.nodes - 1}-xxxxx"), self.kind)
        if len(work.variables) > MAX_VARIABLES:
            raise InputError(f"a TrainJob takes {MAX_VARIABLES} variables: set fewer")
        [(pod, _)] = self._pod_groups(spec, work)
        [container] = pod["containers"]
        trainer = {key: container[key] for key in ("image", "command", "env")} | {
            "numNodes": job.nodes,
            "numProcPerNode": spec.processes_per_node,
            "resourcesPerNode": container["resources"],
        }
        rest = {key: container[key] for key in ("name", "volumeMounts", "securityContext")}
        body = {"runtimeRef": {"name": job.runtime}, "trainer": trainer}
        body |= _pod_overrides(pod | {"containers": [rest]}, schema)
        waiting = {"suspend": True} if job.queue else {}
        return [pods.manifest(self.kind, spec.name, job, queued=True, spec=body | waiting)]

    def _pod_groups(self, spec: JobSpec, work: Workload) -> list[PodGroup]:
        container = {
            "name": NODE,
            "command": [pods.escape(word) for word in work.command],
            "env": work.variables,
            "resources": pods.container_resources(spec.job),
        }
        pod = pods.pod_spec(spec.job, container, work.mounts)
        return [PodGroup(pod | {"terminationGracePeriodSeconds": STOP_SECONDS}, spec.job.nodes)]

    def _pod_labels(self, name: str, *, for_log: bool) -> dict[str, str]:
        return {
            "jobset.sigs.k8s.io/jobset-name": name,
            "jobset.sigs.k8s.io/replicatedjob-name": NODE,
            "batch.kubernetes.io/job-completion-index": "0",
        }

    def _operator_status(self, job: Json) -> JobStatus | None:
        for condition in job.get("status", {}).get("conditions", []):
            if condition["status"] == "True" and condition["type"] == "Complete":
                return JobStatus("succeeded")
            if condition["status"] == "True" and condition["type"] == "Failed":
                return JobStatus("failed", condition["message"] or condition["reason"])
        return None

    def _pod_status(self, job: Json, pod: Json) -> JobStatus:
        if pod["status"].get("phase") not in ("Running", "Succeeded"):
            return super()._pod_status(job, pod)
        done = job.get("status", {}).get("trainerStatus", {}).get("progressPercentage")
        progress = "" if done is None else f"{done}%"
        return JobStatus("running", pods.waiting_reason(pod) or progress)

    def _check_operator(self, cluster: Cluster, spec: JobSpec, schema: Json) -> bool:
        fields = _pod_schema(schema)["properties"]
        with preflight.skip_if_forbidden("the runtime"):
            _check_runtime(cluster, spec.job.runtime)
        with preflight.skip_if_forbidden("the Services"):
            _check_host_names(cluster, spec.name)
        return "securityContext" not in fields


def _check_host_names(cluster: Cluster, name: str) -> None:
    """JobSet would not replace a Service of the job's name, and the ranks could not connect."""
    if found := cluster.find(cluster.path("Service", name)):
        owners = [owner["kind"] for owner in found["metadata"].get("ownerReferences", [])]
        if "JobSet" not in owners:
            raise InputError(
                f"namespace {cluster.namespace} has a Service {name}, and a TrainJob needs that "
                "name for its nodes: choose another --name"
            )


def _check_runtime(cluster: Cluster, name: str) -> None:
    if not (runtime := cluster.find(f"{RUNTIMES}/{name}")):
        listed = (cluster.find(RUNTIMES) or {}).get("items", [])
        cause = unknown("ClusterTrainingRuntime", name, [r["metadata"]["name"] for r in listed])
        raise InputError(f"{cause} Set job.runtime, or install Trainer's runtimes")
    containers = [
        container["name"]
        for job in runtime["spec"].get("template", {}).get("spec", {}).get("replicatedJobs", [])
        if job["name"] == NODE
        for container in job["template"]["spec"]["template"]["spec"]["containers"]
    ]
    if "torch" not in runtime["spec"].get("mlPolicy", {}) or NODE not in containers:
        raise InputError(
            f"the runtime {name} lacks the torch policy, or a job and container named {NODE}: "
            "set job.runtime to one like torch-distributed"
        )


def _pod_overrides(pod: Json, schema: Json | None) -> Json:
    """The pod's settings as runtimePatches, or as podTemplateOverrides before Trainer 2.2."""
    if schema:
        pod = _drop_unsupported(pod, allowed := _pod_schema(schema))
        container = allowed["properties"]["containers"]["items"]
        pod["containers"] = [_drop_unsupported(each, container) for each in pod["containers"]]
        if "runtimePatches" not in schema["properties"]:
            return {"podTemplateOverrides": [{"targetJobs": [{"name": NODE}], "spec": pod}]}
    job = {"name": NODE, "template": {"spec": {"template": {"spec": pod}}}}
    patch = {"template": {"spec": {"replicatedJobs": [job]}}}
    return {"runtimePatches": [{"manager": "stemloop/launch", "trainingRuntimeSpec": patch}]}


def _drop_unsupported(values: Json, schema: Json) -> Json:
    """Drop what this Trainer does not support. Without securityContext, the image's user runs."""
    lacking = NEWER_FIELDS - schema["properties"].keys()
    return {key: value for key, value in values.items() if key not in lacking}


def _pod_schema(schema: Json) -> Json:
    """The part of a TrainJob's schema that lists the pod fields that a job may override."""
    if "runtimePatches" in schema["properties"]:
        jobs = "runtimePatches.trainingRuntimeSpec.template.spec.replicatedJobs"
        path = f"{jobs}.template.spec.template.spec"
    elif "podTemplateOverrides" in schema["properties"]:
        path = "podTemplateOverrides.spec"
    else:
        raise InputError("this Kubeflow Trainer is too old: upgrade it to 2.1 or newer")
    for key in path.split("."):
        schema = schema["properties"][key]
        schema = schema.get("items", schema)
    return schema
