"""What the `kubeflow` and `kuberay` targets share: submitting, following and stopping a job."""

import base64
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stemloop.errors import InputError, StemloopError
from stemloop.launchers import bundle, local_models
from stemloop.launchers.kubernetes import client, pods, preflight, volume
from stemloop.launchers.kubernetes.client import ApiRefusal, Cluster
from stemloop.launchers.polling import polls, wait_until
from stemloop.launchers.spec import Files, Handle, JobSpec, JobStatus
from stemloop.records import Json

log = logging.getLogger("stemloop")

CONFIG_MAP_BYTES = 2**20 - 2**10  # a larger bundle goes to the volume
DELETE_SECONDS = 300
RUNS, LOGS = f"{pods.STORE}/runs", f"{pods.STORE}/logs"
STARTED = ("Running", "Succeeded", "Failed")  # the phases in which a pod has a log


class KubernetesHandle(Handle):
    context: str | None
    namespace: str
    name: str
    url: str | None = None  # this and the two hints are for `serve` jobs
    key_hint: str | None = None
    forward_hint: str | None = None
    copier: Json  # the manifest of a pod that can read the job's volume

    def connect(self) -> Cluster:
        return Cluster(self.context, self.namespace)


class Workload(NamedTuple):
    """What a job's container runs, and how its files reach it."""

    command: list[str]
    variables: list[Json]
    mounts: dict[str, Json]
    items: list[Json]  # manifests to create with the job
    copies: dict[str, Files]  # files to upload first, by their folder on the volume


class OperatorTarget(ABC):
    """A target whose job is a custom resource, for which an operator creates the pods."""

    handle_type = KubernetesHandle
    kind: str  # of the custom resource
    platform: str  # the operator's name, for messages
    starts_ray: bool

    @abstractmethod
    def _manifests(self, spec: JobSpec, work: Workload, schema: Json | None) -> list[Json]:
        """The manifests, with the job first. Without a `schema`, use the newest API version."""

    @abstractmethod
    def _pod_groups(self, spec: JobSpec, work: Workload) -> list[preflight.PodGroup]:
        """The pods that the operator will create."""

    @abstractmethod
    def _pod_labels(self, name: str, *, for_log: bool) -> dict[str, str]:
        """The labels of the pod that runs the command or, `for_log`, that holds its log."""

    @abstractmethod
    def _operator_status(self, job: Json) -> JobStatus | None:
        """The status that the operator reports, or None if it must be read from the pods."""

    @abstractmethod
    def _check_operator(self, cluster: Cluster, spec: JobSpec, schema: Json) -> bool:
        """Refuse what the operator can't run. Returns True if it can't set the pods' fsGroup."""

    def manifest(self, spec: JobSpec) -> list[Json]:
        items = self._all_manifests(spec, work := _plan_workload(spec), None)
        for folder in work.copies:
            log.info("launching first copies local files to %s on the volume", folder)
        return items

    def submit(self, spec: JobSpec) -> KubernetesHandle:
        job, work = spec.job, _plan_workload(spec)
        self._all_manifests(spec, work, None)  # for the checks that need no cluster
        job.require_image("Kubernetes")
        cluster = Cluster(job.context, job.namespace)
        if (schema := cluster.schema(self.kind)) is None:
            raise InputError(f"the cluster knows no {self.kind}: install {self.platform}")
        preflight.check_prerequisites(cluster, job, job.nodes)
        needs_fs_group = self._check_operator(cluster, spec, schema)
        items = self._all_manifests(spec, work, schema)
        old = client.find_existing(cluster, items[0])
        if old and not self._read_status(cluster, spec.name).ended:
            raise InputError(
                f"the {self.kind} {spec.name} has not ended: run `stemloop jobs stop {spec.name}`, "
                "or choose another --name"
            )
        may_wait = bool(job.queue or (old and "deletionTimestamp" in old["metadata"]))
        preflight.check_pods(cluster, job, self._pod_groups(spec, work), may_wait)
        client.dry_run(cluster, items)
        copier = volume.copier_pod(job)
        if work.copies or needs_fs_group:  # the copier sets fsGroup, which grants write access
            with volume.open_volume(cluster, copier) as store:
                store.check_writable()
                for folder, files in work.copies.items():
                    store.upload(folder, files)
        self._delete_previous(cluster, items)
        client.apply_all(cluster, items)
        fields: Json = {"context": cluster.context, "namespace": cluster.namespace}
        if job.command == "serve":
            fields |= pods.describe_access(spec.name, job, cluster)
        return KubernetesHandle(**fields, name=spec.name, copier=copier)

    def status(self, handle: KubernetesHandle) -> JobStatus:
        return self._read_status(handle.connect(), handle.name)

    def logs(self, handle: KubernetesHandle, follow: bool) -> Iterator[str]:
        cluster, name = handle.connect(), handle.name
        cursors: dict[str, tuple[str, int]] = {}
        for _ in polls():
            ended = self._read_status(cluster, name).ended
            log_pods = cluster.list_all("Pod", self._pod_labels(name, for_log=True))
            if started := [pod for pod in log_pods if pod["status"].get("phase") in STARTED]:
                yield from _read_new_lines(cluster, _newest(started), follow and not ended, cursors)
            elif ended and not cursors:  # the pods are gone, but the volume has a copy of the log
                with volume.open_volume(cluster, handle.copier) as store:
                    if store.exists(file := f"{LOGS}/{name}.log"):
                        yield from store.read_lines(file)
            if ended or not follow:
                return

    def stop(self, handle: KubernetesHandle) -> None:
        cluster, name = handle.connect(), handle.name
        if (job := cluster.find(cluster.path(self.kind, name))) and client.is_managed(job):
            # The job then exists until its pods are gone, which blocks an early relaunch.
            cluster.delete(self.kind, name, propagationPolicy="Foreground")

    def fetch(self, handle: KubernetesHandle, folder: Path) -> None:
        with volume.open_volume(handle.connect(), handle.copier) as store:
            if not store.exists(out := f"{RUNS}/{handle.name}"):
                raise InputError(f"{handle.name} has written nothing to the volume yet")
            store.download(out, folder)

    def _all_manifests(self, spec: JobSpec, work: Workload, schema: Json | None) -> list[Json]:
        items = [*self._manifests(spec, work, schema), *work.items]
        if spec.job.command == "serve":
            selector = self._pod_labels(spec.name, for_log=False)
            items += pods.service_manifests(spec.name, spec.job, selector)
        return items

    def _delete_previous(self, cluster: Cluster, items: list[Json]) -> None:
        """Delete an earlier job of this name, since jobs are immutable. Its run is kept."""
        name = items[0]["metadata"]["name"]
        if cluster.find(path := cluster.path(self.kind, name)):
            log.info("replacing the %s %s, which has ended", self.kind, name)
            cluster.delete(self.kind, name, propagationPolicy="Foreground")
            failure = (
                f"the old {self.kind} {name} is still being deleted: repeat the command once "
                f"`{cluster.kubectl} get pods` no longer lists its pods"
            )
            wait_until(lambda: not cluster.find(path), DELETE_SECONDS, failure)
        for item in items[1:]:
            if client.find_existing(cluster, item):
                cluster.delete(item["kind"], item["metadata"]["name"])

    def _read_status(self, cluster: Cluster, name: str) -> JobStatus:
        job = cluster.find(cluster.path(self.kind, name))
        if not job or not client.is_managed(job):
            return JobStatus("stopped", "deleted from the cluster; its files stay on the volume")
        state, metadata = self._operator_status(job), job["metadata"]
        if "deletionTimestamp" in metadata:
            return JobStatus("stopped", "its pods are being deleted")
        if job["spec"].get("suspend") and not (state and state.ended):
            queue = metadata["labels"].get(pods.QUEUE_LABEL)
            return JobStatus("pending", f"waiting in the queue {queue}" if queue else "suspended")
        if state:
            return state
        if not (first := cluster.list_all("Pod", self._pod_labels(name, for_log=False))):
            return JobStatus("pending", f"{self.platform} has made no pod yet")
        return self._pod_status(job, _newest(first))

    def _pod_status(self, job: Json, pod: Json) -> JobStatus:
        return JobStatus("pending", pods.waiting_reason(pod) or "starting")


def _plan_workload(spec: JobSpec) -> Workload:
    job, packed = spec.job, bundle.make_archive(spec.files)
    mounts = {pods.STORE: pods.store_volume(job), **pods.SHARED_MEMORY}
    items: list[Json] = []
    copies: dict[str, Files] = {}
    if len(packed) <= CONFIG_MAP_BYTES:
        folder, name = "/mnt/bundle", f"{spec.name}-bundle"
        data = {bundle.ARCHIVE_FILE: base64.b64encode(packed).decode()}
        items.append(pods.manifest("ConfigMap", name, job, binaryData=data))
        mounts[folder] = {"name": "bundle", "configMap": {"name": name}}
    else:
        copies[folder := f"{pods.STORE}/bundles/{spec.digest}"] = {bundle.ARCHIVE_FILE: packed}
    model = None
    if spec.model:
        files = local_models.model_files(spec.model)
        copies[model := f"{pods.STORE}/models/{bundle.hash_files(files)}"] = files
    variables = pods.container_env(job, {"HF_HOME": f"{pods.STORE}/cache"}, job.secrets)
    save_log = ["python", "-m", "stemloop.launchers.kubernetes.logged", f"{LOGS}/{spec.name}.log"]
    command = spec.command(f"{folder}/{bundle.ARCHIVE_FILE}", f"{RUNS}/{spec.name}", model)
    return Workload([*save_log, *command], variables, mounts, items, copies)


def _newest(found: list[Json]) -> Json:
    return max(found, key=lambda pod: pod["metadata"]["creationTimestamp"])


def _read_new_lines(
    cluster: Cluster, pod: Json, follow: bool, cursors: dict[str, tuple[str, int]]
) -> Iterator[str]:
    """The lines of a pod's log that were not read yet, so that a broken stream can be resumed.

    `cursors` holds, by pod, the last timestamp that was read and the number of lines that had it.
    """
    path, uid = f"{cluster.path('Pod', pod['metadata']['name'])}/log", pod["metadata"]["uid"]
    since, repeats = cursors.get(uid, ("", 0))
    query = {"container": pod["spec"]["containers"][0]["name"], "timestamps": "true"}
    query |= {"follow": str(follow).lower()} | ({"sinceTime": since} if since else {})
    try:
        for line in cluster.stream_lines(path, **query):
            stamp, _, text = line.partition(" ")
            if stamp < since or (stamp == since and (repeats := repeats - 1) >= 0):
                continue
            if stamp[:4].isdecimal():  # other lines come from the kubelet
                last, count = cursors.get(uid, ("", 0))
                cursors[uid], since = (stamp, count + 1 if stamp == last else 1), ""
                yield text
    except ApiRefusal as error:
        if error.status not in (400, 404):  # between two containers, or just deleted
            raise
    except StemloopError:
        if not follow:  # when following, the next status request reports a lost cluster
            raise
