"""Checks for mistakes that the API server accepts, after which a job would hang or fail."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import NamedTuple

from stemloop.errors import InputError
from stemloop.launchers.config import LaunchConfig
from stemloop.launchers.kubernetes import pods
from stemloop.launchers.kubernetes.client import ApiRefusal, Cluster
from stemloop.records import Json

log = logging.getLogger("stemloop")


class PodGroup(NamedTuple):
    spec: Json
    replicas: int


@contextmanager
def skip_if_forbidden(what: str) -> Iterator[None]:
    """Skip a check, with a warning, if the user may launch jobs but not read what it needs."""
    try:
        yield
    except ApiRefusal as error:
        if not error.is_forbidden:
            raise
        log.warning("you may not check %s; going on", what)


def check_prerequisites(cluster: Cluster, job: LaunchConfig, pod_count: int) -> list[str]:
    """Check that everything in the job section exists. Returns the volume's access modes."""
    try:
        if not cluster.find(f"/api/v1/namespaces/{cluster.namespace}"):
            raise InputError(
                f"there is no namespace {cluster.namespace}: create it, or set job.namespace"
            )
    except ApiRefusal as error:
        if not error.is_forbidden:
            raise
    with skip_if_forbidden("the Secrets"):
        _check_secrets(cluster, job)
    if job.queue:
        with skip_if_forbidden("the queue"):
            _check_queue(cluster, job.queue)
    with skip_if_forbidden("the volume"):
        return _check_volume(cluster, job.volume, pod_count)
    return []


def _check_volume(cluster: Cluster, name: str, pod_count: int) -> list[str]:
    claim = cluster.find(cluster.path("PersistentVolumeClaim", name))
    if not claim or "deletionTimestamp" in claim["metadata"]:
        raise InputError(
            f"namespace {cluster.namespace} has no PersistentVolumeClaim {name}: create it "
            "(docs/clusters.md has one), or name another with job.volume"
        )
    modes: list[str] = claim["spec"]["accessModes"]
    if modes == ["ReadOnlyMany"] or claim["spec"].get("volumeMode") == "Block":
        raise InputError(f"the volume {name} is not a writable file system: set another job.volume")
    if claim.get("status", {}).get("phase") == "Lost":
        raise InputError(f"the claim {name} has lost its volume: set another job.volume")
    if pod_count > 1 and "ReadWriteMany" not in modes:
        raise InputError(
            f"{pod_count} pods must share the volume {name}, which is {modes[0]}: "
            "set job.volume to a ReadWriteMany claim"
        )
    return modes


def _check_secrets(cluster: Cluster, job: LaunchConfig) -> None:
    for variable, where in job.secrets.items():
        name, key = pods.parse_secret(variable, where)
        found = cluster.find(cluster.path("Secret", name))
        if not found:  # the name is not shown, since it may be the secret itself
            raise InputError(
                f"job.secrets.{variable} names no Secret in namespace {cluster.namespace}: run "
                f"`{cluster.kubectl} create secret generic NAME --from-literal={variable}=...`"
            )
        if key not in found.get("data", {}):
            keys = ", ".join(found.get("data", {})) or "none"
            raise InputError(
                f"the Secret {name} has no key {key}, only: {keys}. "
                f"Set job.secrets.{variable} to {name}/KEY"
            )
    if job.pull_secret and not cluster.find(cluster.path("Secret", job.pull_secret)):
        raise InputError(
            f"namespace {cluster.namespace} has no Secret {job.pull_secret}: create it with "
            f"`{cluster.kubectl} create secret docker-registry`, or change job.pull_secret"
        )


def _check_queue(cluster: Cluster, queue: str) -> None:
    if not (group := cluster.find("/apis/kueue.x-k8s.io")):
        raise InputError("the cluster has no Kueue: install it, or leave out job.queue")
    version = group["preferredVersion"]["groupVersion"]
    if not cluster.find(f"/apis/{version}/namespaces/{cluster.namespace}/localqueues/{queue}"):
        raise InputError(
            f"namespace {cluster.namespace} has no LocalQueue {queue}: set job.queue to one "
            f"that `{cluster.kubectl} get localqueues` lists"
        )


def check_pods(cluster: Cluster, job: LaunchConfig, groups: list[PodGroup], may_wait: bool) -> None:
    """Dry-run the pods that a controller will create, and check their total against the quotas.

    If the job `may_wait`, what is in use now will be freed, so only a quota's limit counts.
    """
    admitted = []
    for spec, count in groups:
        with skip_if_forbidden("the pods"):
            spec = _dry_run_pod(cluster, job, spec, may_wait)
        admitted.append(PodGroup(spec, count))
    with skip_if_forbidden("the quota"):
        _check_quotas(cluster, admitted, may_wait)


def _dry_run_pod(cluster: Cluster, job: LaunchConfig, spec: Json, may_wait: bool) -> Json:
    """The pod's spec as it would be admitted, with the namespace's default resources."""
    try:
        trial = cluster.create(pods.manifest("Pod", "stemloop-trial", job, spec=spec), dryRun="All")
    except ApiRefusal as error:
        if "must specify" in str(error):
            raise InputError(f"{error}. Set job.cpus and job.memory") from error
        if "exceeded quota" not in str(error):
            raise
        if may_wait:
            return spec
        raise InputError(f"{error}. Request less, or have the quota raised") from error
    return dict(trial["spec"])


def _check_quotas(cluster: Cluster, groups: list[PodGroup], may_wait: bool) -> None:
    from kubernetes.utils.quantity import parse_quantity

    def amount(text: str) -> Decimal:
        return Decimal(parse_quantity(text))  # type: ignore[no-untyped-call]

    needed = defaultdict[str, Decimal](Decimal)
    for spec, count in groups:
        needed["pods"] += count
        for side, amounts in spec["containers"][0].get("resources", {}).items():
            for resource, text in amounts.items():
                needed[f"{side}.{resource}"] += count * amount(text)
    needed["cpu"], needed["memory"] = needed["requests.cpu"], needed["requests.memory"]
    for quota in cluster.list_all("ResourceQuota"):
        if quota["spec"].keys() & {"scopes", "scopeSelector"}:
            continue  # it may not cover these pods
        used = {} if may_wait else quota.get("status", {}).get("used", {})
        for resource, hard in quota["spec"].get("hard", {}).items():
            free = max(amount(hard) - amount(used.get(resource, "0")), Decimal(0))
            if needed[resource] > free:
                unit, suffix = (2**30, "Gi") if resource.endswith("memory") else (1, "")
                wanted, left = (f"{float(n) / unit:g}{suffix}" for n in (needed[resource], free))
                raise InputError(
                    f"this needs {wanted} of {resource}, and the quota {quota['metadata']['name']} "
                    f"leaves {left}: request less, or have the quota raised"
                )
