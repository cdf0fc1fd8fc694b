"""What the API server would take, and a controller then fail on or wait for in silence."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal

from stemloop.errors import InputError
from stemloop.launchers.config import LaunchConfig
from stemloop.launchers.kubernetes import pods
from stemloop.launchers.kubernetes.client import Cluster, Refused
from stemloop.records import Json

log = logging.getLogger("stemloop")

Group = tuple[Json, int]  # a pod's spec, and how many run at once


@contextmanager
def if_allowed(what: str) -> Iterator[None]:
    """Someone who may launch a job need not be allowed to read all that it uses."""
    try:
        yield
    except Refused as error:
        if not error.lacks_right:
            raise
        log.warning("you may not check %s; going on", what)


def check_needs(cluster: Cluster, job: LaunchConfig, sharers: int) -> list[str]:
    """All that the job section names. Returns the volume's access modes, where known."""
    try:
        if not cluster.find(f"/api/v1/namespaces/{cluster.namespace}"):
            raise InputError(
                f"there is no namespace {cluster.namespace}: create it, or set job.namespace"
            )
    except Refused as error:
        if not error.lacks_right:
            raise
    with if_allowed("the Secrets"):
        _check_secrets(cluster, job)
    if job.queue:
        with if_allowed("the queue"):
            _check_queue(cluster, job.queue)
    with if_allowed("the volume"):
        return _check_volume(cluster, job.volume, sharers)
    return []


def _check_volume(cluster: Cluster, name: str, sharers: int) -> list[str]:
    claim = cluster.find(cluster.path("PersistentVolumeClaim", name))
    if not claim or "deletionTimestamp" in claim["metadata"]:
        raise InputError(
            f"namespace {cluster.namespace} has no PersistentVolumeClaim {name}: create it "
            "(docs/clusters.md has one), or name another with job.volume"
        )
    modes: list[str] = claim["spec"]["accessModes"]
    if modes == ["ReadOnlyMany"] or claim["spec"].get("volumeMode") == "Block":
        raise InputError(f"the volume {name} is no writable file system: set another job.volume")
    if claim.get("status", {}).get("phase") == "Lost":
        raise InputError(f"the claim {name} has lost its volume: set another job.volume")
    if sharers > 1 and "ReadWriteMany" not in modes:
        raise InputError(
            f"{sharers} pods must share the volume {name}, which is {modes[0]}: "
            "set job.volume to a ReadWriteMany claim"
        )
    return modes


def _check_secrets(cluster: Cluster, job: LaunchConfig) -> None:
    for variable, where in job.secrets.items():
        name, key = pods.secret_of(variable, where)
        found = cluster.find(cluster.path("Secret", name))
        if not found:  # not quoted, since it may be the secret itself
            raise InputError(
                f"job.secrets.{variable} names no Secret in namespace {cluster.namespace}: run "
                f"`{cluster.kubectl()} create secret generic NAME --from-literal={variable}=...`"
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
            f"`{cluster.kubectl()} create secret docker-registry`, or change job.pull_secret"
        )


def _check_queue(cluster: Cluster, queue: str) -> None:
    if not (group := cluster.find("/apis/kueue.x-k8s.io")):
        raise InputError("the cluster has no Kueue: install it, or leave out job.queue")
    version = group["preferredVersion"]["groupVersion"]
    if not cluster.find(f"/apis/{version}/namespaces/{cluster.namespace}/localqueues/{queue}"):
        raise InputError(
            f"namespace {cluster.namespace} has no LocalQueue {queue}: set job.queue to one "
            f"that `{cluster.kubectl()} get localqueues` lists"
        )


def check_pods(cluster: Cluster, job: LaunchConfig, groups: list[Group], may_wait: bool) -> None:
    """Rehearse the pods that a controller will make, and hold their sum to the quotas.

    With `may_wait`, what is in use now will be free later, so only a quota's size counts.
    """
    admitted = []
    for spec, count in groups:
        with if_allowed("the pods"):
            spec = _rehearsed(cluster, job, spec, may_wait)
        admitted.append((spec, count))
    with if_allowed("the quota"):
        _check_quotas(cluster, admitted, may_wait)


def _rehearsed(cluster: Cluster, job: LaunchConfig, spec: Json, may_wait: bool) -> Json:
    """As admitted, with the namespace's default resources."""
    try:
        trial = cluster.create(pods.item("Pod", "stemloop-trial", job, spec=spec), dryRun="All")
    except Refused as error:
        if "must specify" in str(error):
            raise InputError(f"{error}. Set job.cpus and job.memory") from error
        if "exceeded quota" not in str(error):
            raise
        if may_wait:
            return spec
        raise InputError(f"{error}. Ask for less, or have the quota raised") from error
    return dict(trial["spec"])


def _check_quotas(cluster: Cluster, groups: list[Group], may_wait: bool) -> None:
    from kubernetes.utils.quantity import parse_quantity

    def amount(text: str) -> Decimal:
        return Decimal(parse_quantity(text))  # type: ignore[no-untyped-call]

    needed = defaultdict[str, Decimal](Decimal)
    for spec, count in groups:
        needed["pods"] += count
        for side, amounts in spec["containers"][0].get("resources", {}).items():
            for resource, text in amounts.items():
                needed[f"{side}.{resource}"] += count * amount(text)
    for short, full in [("cpu", "requests.cpu"), ("memory", "requests.memory")]:
        needed[short] = needed[full]
    for quota in cluster.every("ResourceQuota"):
        if quota["spec"].keys() & {"scopes", "scopeSelector"}:
            continue  # it may not cover these pods
        used = {} if may_wait else quota.get("status", {}).get("used", {})
        for resource, hard in quota["spec"].get("hard", {}).items():
            free = max(amount(hard) - amount(used.get(resource, "0")), Decimal(0))
            if needed[resource] > free:
                unit, suffix = (2**30, "Gi") if resource.endswith("memory") else (1, "")
                asked, left = (f"{float(n) / unit:g}{suffix}" for n in (needed[resource], free))
                raise InputError(
                    f"this needs {asked} of {resource}, and the quota {quota['metadata']['name']} "
                    f"leaves {left}: ask for less, or have the quota raised"
                )
