"""What launching, following and stopping have in common on Kubeflow Trainer and KubeRay."""

import base64
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stemloop.errors import InputError, StemloopError
from stemloop.launchers import bundle, local_models
from stemloop.launchers.kubernetes import apply, pods, preflight, volume
from stemloop.launchers.kubernetes.client import Cluster, Refused, wait_until
from stemloop.launchers.spec import JobSpec, JobStatus
from stemloop.records import Json

log = logging.getLogger("stemloop")

CONFIG_MAP_BYTES = 2**20 - 2**10
ARCHIVE = "bundle.tar.gz"
POLL_SECONDS, DELETE_SECONDS = 2.0, 300


@dataclass(frozen=True)
class Work:
    """A job's container, and how its files get there."""

    command: list[str]
    variables: list[Json]
    mounts: dict[str, Json]
    items: list[Json]
    copies: dict[str, volume.Files]  # by their folder on the volume


class KubernetesJob(ABC):
    kind: str
    platform: str
    starts_ray: bool

    @abstractmethod
    def _items(self, spec: JobSpec, work: Work, schema: Json | None) -> list[Json]:
        """The job first, in the form that the cluster's `schema` takes, or else the newest."""

    @abstractmethod
    def _pods(self, spec: JobSpec, work: Work) -> list[preflight.Group]:
        """The pods that the operator will make."""

    @abstractmethod
    def _labels(self, name: str, *, speaking: bool) -> dict[str, str]:
        """Those of the pod that runs the command, or with `speaking`, that has its output."""

    @abstractmethod
    def _state(self, job: Json) -> JobStatus | None:
        """None leaves it to the pods to tell."""

    @abstractmethod
    def _check(self, cluster: Cluster, spec: JobSpec, schema: Json) -> bool:
        """Refuse what this platform can't run. True if its pods can't open the volume alone."""

    def manifest(self, spec: JobSpec) -> list[Json]:
        items = self._all(spec, work := _work(spec), None)
        pods.note_placeholder(spec.job)
        for folder in work.copies:
            log.info("launching first copies local files to %s on the volume", folder)
        return items

    def submit(self, spec: JobSpec) -> Json:
        self._all(spec, work := _work(spec), None)
        pods.need_image(job := spec.job)
        cluster = Cluster(job.context, job.namespace)
        if (schema := cluster.schema(self.kind)) is None:
            raise InputError(f"the cluster knows no {self.kind}: install {self.platform}")
        preflight.check_needs(cluster, job, job.nodes)
        must_open = self._check(cluster, spec, schema)
        items = self._all(spec, work, schema)
        old = apply.existing(cluster, items[0])
        if old and not self._status(cluster, old).ended:
            raise InputError(
                f"the {self.kind} {spec.name} has not ended: run `stemloop jobs stop {spec.name}`, "
                "or choose another --name"
            )
        leaving = bool(old and "deletionTimestamp" in old["metadata"])
        preflight.check_pods(cluster, job, self._pods(spec, work), bool(job.queue) or leaving)
        apply.rehearse(cluster, items)
        copier = volume.copier(job)
        if work.copies or must_open:
            with volume.opened(cluster, copier) as store:
                store.check_writable()
                for folder, files in work.copies.items():
                    store.put(folder, files)
        self._make_way(cluster, items)
        apply.put_all(cluster, items)
        where = {"context": cluster.context, "namespace": cluster.namespace, "name": spec.name}
        server = pods.access(spec.name, job, cluster.namespace) if job.command == "serve" else {}
        return where | server | {"copier": copier}

    def status(self, handle: Json) -> JobStatus:
        return self._look(_cluster(handle), handle["name"])

    def logs(self, handle: Json, follow: bool) -> Iterator[str]:
        cluster, name = _cluster(handle), handle["name"]
        read: dict[str, tuple[str, int]] = {}
        while True:
            ended = self._look(cluster, name).ended
            speakers = cluster.every("Pod", self._labels(name, speaking=True))
            speakers = [pod for pod in speakers if _has_output(pod)]
            if speakers:
                yield from _new_lines(cluster, _newest(speakers), follow and not ended, read)
            elif ended and not read:
                yield from _kept_lines(cluster, handle)
            if ended or not follow:
                return
            time.sleep(POLL_SECONDS)

    def stop(self, handle: Json) -> None:
        cluster, name = _cluster(handle), handle["name"]
        if (job := cluster.find(cluster.path(self.kind, name))) and pods.is_ours(job):
            # It then stays until its pods are gone, so that no second run writes beside them.
            cluster.delete(self.kind, name, propagationPolicy="Foreground")

    def fetch(self, handle: Json, folder: Path) -> None:
        with volume.opened(_cluster(handle), handle["copier"]) as store:
            if not store.has(out := _out(handle["name"])):
                raise InputError(f"{handle['name']} has written nothing to the volume yet")
            store.get(out, folder)

    def _all(self, spec: JobSpec, work: Work, schema: Json | None) -> list[Json]:
        items = [*self._items(spec, work, schema), *work.items]
        if spec.job.command == "serve":
            items += pods.service(spec.name, spec.job, self._labels(spec.name, speaking=False))
        return items

    def _make_way(self, cluster: Cluster, items: list[Json]) -> None:
        """A job can't be changed, so the next takes its place. The run stays on the volume."""
        name = items[0]["metadata"]["name"]
        if cluster.find(path := cluster.path(self.kind, name)):
            log.info("replacing the %s %s, which has ended", self.kind, name)
            cluster.delete(self.kind, name, propagationPolicy="Foreground")
            if not wait_until(lambda: not cluster.find(path), DELETE_SECONDS):
                raise StemloopError(
                    f"the old {self.kind} {name} is still being deleted: repeat the command once "
                    f"`{cluster.kubectl()} get pods` no longer lists its pods"
                )
        for item in items[1:]:
            if apply.existing(cluster, item):
                cluster.delete(item["kind"], item["metadata"]["name"])

    def _look(self, cluster: Cluster, name: str) -> JobStatus:
        job = cluster.find(cluster.path(self.kind, name))
        if not job or not pods.is_ours(job):
            return JobStatus("stopped", "deleted from the cluster; its files stay on the volume")
        return self._status(cluster, job)

    def _status(self, cluster: Cluster, job: Json) -> JobStatus:
        state, metadata = self._state(job), job["metadata"]
        if "deletionTimestamp" in metadata:
            return JobStatus("stopped", "its pods are being deleted")
        if state and state.ended:
            return state
        if job["spec"].get("suspend"):
            queue = metadata["labels"].get(pods.QUEUE)
            return JobStatus("pending", f"waiting in the queue {queue}" if queue else "suspended")
        if state:
            return state
        first = cluster.every("Pod", self._labels(metadata["name"], speaking=False))
        if not first:
            return JobStatus("pending", f"{self.platform} has made no pod yet")
        return self._pod_state(job, _newest(first))

    def _pod_state(self, job: Json, pod: Json) -> JobStatus:
        return JobStatus("pending", pods.trouble(pod) or "starting")


def _cluster(handle: Json) -> Cluster:
    return Cluster(handle["context"], handle["namespace"])


def _out(name: str) -> str:
    return f"{pods.STORE}/runs/{name}"


def _log_file(name: str) -> str:
    return f"{pods.STORE}/logs/{name}.log"


def _work(spec: JobSpec) -> Work:
    job, packed = spec.job, bundle.make_archive(spec)
    mounts = {pods.STORE: pods.store(job), **pods.shared_memory()}
    items: list[Json] = []
    copies: dict[str, volume.Files] = {}
    if len(packed) <= CONFIG_MAP_BYTES:
        folder, name = "/mnt/bundle", f"{spec.name}-bundle"
        encoded = base64.b64encode(packed).decode()
        items.append(pods.item("ConfigMap", name, job, binaryData={ARCHIVE: encoded}))
        mounts[folder] = {"name": "bundle", "configMap": {"name": name}}
    else:
        copies[folder := f"{pods.STORE}/bundles/{spec.digest}"] = {ARCHIVE: packed}
    model = None
    if spec.model:
        files = {file.name: file for file in local_models.model_files(spec.model)}
        copies[model := f"{pods.STORE}/models/{bundle.hash_files(files)}"] = files
    variables = pods.variables(job, {"HF_HOME": f"{pods.STORE}/cache"}, job.secrets)
    keep = ["python", "-m", "stemloop.launchers.kubernetes.logged", _log_file(spec.name)]
    command = spec.command(f"{folder}/{ARCHIVE}", _out(spec.name), model)
    return Work([*keep, *command], variables, mounts, items, copies)


def _newest(found: list[Json]) -> Json:
    return max(found, key=lambda pod: pod["metadata"]["creationTimestamp"])


def _has_output(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Running", "Succeeded", "Failed")


def _new_lines(
    cluster: Cluster, pod: Json, follow: bool, read: dict[str, tuple[str, int]]
) -> Iterator[str]:
    """Streams get cut. `read` has, for each pod, the last time stamp and how many lines bore it."""
    path, uid = f"{cluster.path('Pod', pod['metadata']['name'])}/log", pod["metadata"]["uid"]
    since, repeats = read.get(uid, ("", 0))
    query = {"container": pod["spec"]["containers"][0]["name"], "timestamps": "true"}
    query |= {"follow": str(follow).lower()} | ({"sinceTime": since} if since else {})
    try:
        for line in cluster.lines(path, **query):
            stamp, _, text = line.partition(" ")
            if stamp < since or (stamp == since and (repeats := repeats - 1) >= 0):
                continue
            if stamp[:4].isdecimal():  # else the kubelet's own remark
                last, count = read.get(uid, ("", 0))
                read[uid], since = (stamp, count + 1 if stamp == last else 1), ""
                yield text
    except Refused as error:
        if error.status not in (400, 404):  # between two containers, or just deleted
            raise
    except StemloopError:
        if not follow:  # else the next look at the job tells whether the cluster is there
            raise


def _kept_lines(cluster: Cluster, handle: Json) -> Iterator[str]:
    with volume.opened(cluster, handle["copier"]) as store:
        if store.has(file := _log_file(handle["name"])):
            yield from store.lines(file)
