"""Creating a job or a Deployment together with its other objects: all of them, or none."""

import logging
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from stemloop.errors import InputError, StemloopError
from stemloop.launchers.kubernetes import pods
from stemloop.launchers.kubernetes.client import ApiRefusal, Cluster
from stemloop.records import Json

log = logging.getLogger("stemloop")


def find_existing(cluster: Cluster, item: Json) -> Json | None:
    """The object that has this item's name now, if any. Raises if Stemloop did not create it."""
    kind, name = item["kind"], item["metadata"]["name"]
    found = cluster.find(cluster.path(kind, name))
    if found and not pods.is_managed(found):
        raise InputError(
            f"namespace {cluster.namespace} has a {kind} {name} that Stemloop did not make: "
            "choose another --name"
        )
    return found


def dry_run(cluster: Cluster, items: list[Json]) -> None:
    """Have the API server and its webhooks validate each item, without storing any."""
    owner = items[0]
    for item in items:
        if not (found := find_existing(cluster, item)):
            cluster.create(item, dryRun="All")
            continue
        # A TrainJob, a RayJob and a Deployment of one name would each claim the Service.
        for other in found["metadata"].get("ownerReferences", []):
            if item is not owner and other["kind"] != owner["kind"]:
                raise InputError(
                    f"the {other['kind']} {other['name']} has that name: choose another --name, "
                    f"or run `{cluster.kubectl()} delete {other['kind'].lower()} {other['name']}`"
                )
        try:
            cluster.create(item, dryRun="All")
        except ApiRefusal as error:
            # The old object causes these two, which are checked after the item has passed.
            if error.status != 409 and "exceeded quota" not in str(error):
                raise


def apply_all(cluster: Cluster, items: list[Json]) -> None:
    """Create or update the items. The first owns the rest, so deleting it deletes them too."""
    with ExitStack() as undo:
        owner = _apply(cluster, items[0], undo)
        reference = {key: owner[key] for key in ("apiVersion", "kind")}
        reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
        for item in items[1:]:
            metadata = item["metadata"] | {"ownerReferences": [reference]}
            _apply(cluster, item | {"metadata": metadata}, undo)
        undo.pop_all()


def _apply(cluster: Cluster, item: Json, undo: ExitStack) -> Json:
    kind, name = item["kind"], item["metadata"]["name"]
    old = find_existing(cluster, item)
    if kind == "Secret":  # clients keep their key from one version to the next
        fresh = {
            "stringData": {pods.KEY_VARIABLE: f"tml-{secrets.token_urlsafe(32)}"}
        }  # Tinker's prefix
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
        log.warning("the change to %s could not be undone: %s", what, error)
