"""Creating a job or a Deployment with all that belongs to it, or nothing."""

import logging
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from stemloop.errors import InputError, StemloopError
from stemloop.launchers.kubernetes import pods
from stemloop.launchers.kubernetes.client import Cluster, Refused
from stemloop.records import Json

log = logging.getLogger("stemloop")


def existing(cluster: Cluster, item: Json) -> Json | None:
    """What has this item's name now. We replace only what we made."""
    kind, name = item["kind"], item["metadata"]["name"]
    found = cluster.find(cluster.path(kind, name))
    if found and not pods.is_ours(found):
        raise InputError(
            f"namespace {cluster.namespace} has a {kind} {name} that Stemloop did not make: "
            "choose another --name"
        )
    return found


def rehearse(cluster: Cluster, items: list[Json]) -> None:
    """Have the API server and its webhooks judge each item, and store none."""
    owner = items[0]
    for item in items:
        if not (found := existing(cluster, item)):
            cluster.create(item, dryRun="All")
            continue
        # A TrainJob, a RayJob and a Deployment of one name would fight over a Service.
        for other in found["metadata"].get("ownerReferences", []):
            if item is not owner and other["kind"] != owner["kind"]:
                raise InputError(
                    f"the {other['kind']} {other['name']} has that name: choose another --name, "
                    f"or run `{cluster.kubectl()} delete {other['kind'].lower()} {other['name']}`"
                )
        try:
            cluster.create(item, dryRun="All")
        except Refused as error:
            # These come last, after the item itself has passed.
            if error.status != 409 and "exceeded quota" not in str(error):
                raise


def put_all(cluster: Cluster, items: list[Json]) -> None:
    """The first item owns the rest, so that they go with it. Its pods wait for them."""
    with ExitStack() as undo:
        owner = _put(cluster, items[0], undo)
        reference = {key: owner[key] for key in ("apiVersion", "kind")}
        reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
        for item in items[1:]:
            metadata = item["metadata"] | {"ownerReferences": [reference]}
            _put(cluster, item | {"metadata": metadata}, undo)
        undo.pop_all()


def _put(cluster: Cluster, item: Json, undo: ExitStack) -> Json:
    kind, name = item["kind"], item["metadata"]["name"]
    old = existing(cluster, item)
    if kind == "Secret":  # clients keep their key from one version to the next
        fresh = {"stringData": {pods.KEY: f"tml-{secrets.token_urlsafe(32)}"}}  # Tinker's prefix
        item = item | ({"data": old["data"]} if old and old.get("data") else fresh)
    if old and kind in ("Deployment", "Service", "Secret", "ConfigMap"):
        made = cluster.replace(item)
        del old["metadata"]["resourceVersion"]
        undo.callback(_undo, partial(cluster.replace, old), f"{kind} {name}")
    else:
        made = cluster.create(item)
        undo.callback(_undo, partial(cluster.delete, kind, name), f"{kind} {name}")
    return made


def _undo(step: Callable[[], object], what: str) -> None:
    try:
        step()
    except StemloopError as error:
        log.warning("the change to %s could not be taken back: %s", what, error)
