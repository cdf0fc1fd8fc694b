"""Calling the API server through the official client, and applying manifests all or nothing."""

import json
import logging
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from stemloop.errors import InputError, StemloopError, first_line, require
from stemloop.launchers.polling import split_lines
from stemloop.launchers.spec import KEY_VARIABLE
from stemloop.records import Json

log = logging.getLogger("stemloop")

MANAGED_BY = {"app.kubernetes.io/managed-by": "stemloop"}  # the label on all that we create
VERSIONS = {
    "Deployment": "apps/v1",
    "RayJob": "ray.io/v1",
    "TrainJob": "trainer.kubeflow.org/v1alpha1",
}
POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
TIMEOUT = (10, 60)  # seconds to connect, and to answer


class ApiRefusal(InputError):
    """The API server rejected a request. `status` is the HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        self.status = status
        # Quotas and admission rules answer 403 too, so RBAC is recognised by its wording.
        self.is_forbidden = status == 403 and " cannot " in message and " resource " in message
        fix = ". Ask the cluster's administrator for that right" if self.is_forbidden else ""
        super().__init__(f"Kubernetes refused: {' '.join(message.split())[:600]}{fix}")


class Cluster:
    """One namespace of a cluster. Errors are translated into ours."""

    def __init__(self, context: str | None, namespace: str | None) -> None:
        kubernetes = require("kubernetes", "k8s", "Kubernetes")
        settings = kubernetes.client.Configuration(retries=1)
        self.context, default_namespace = _load_credentials(kubernetes.config, settings, context)
        self.namespace: str = namespace or default_namespace
        self.kubectl = f"kubectl -n {self.namespace}"  # the start of a command, for messages
        self.client = kubernetes.client.ApiClient(settings)
        self._serialize = partial(self.client.param_serialize, auth_settings=["BearerToken"])

    def path(self, kind: str, name: str = "") -> str:
        root = f"/apis/{VERSIONS[kind]}" if kind in VERSIONS else "/api/v1"
        return f"{root}/namespaces/{self.namespace}/{kind.lower()}s/{name}".rstrip("/")

    def call(self, method: str, path: str, body: Json | None = None, /, **query: str) -> Json:
        with self._translate_errors():
            return dict(json.loads(self._request(method, path, body, query, TIMEOUT).read()))

    def find(self, path: str, method: str = "GET", /, **query: str) -> Json | None:
        """Like `call`, but returns None if there is no such object."""
        try:
            return self.call(method, path, **query)
        except ApiRefusal as error:
            if error.status == 404:
                return None
            raise

    def list_all(self, kind: str, labels: dict[str, str] | None = None) -> list[Json]:
        selector = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
        return [*self.call("GET", self.path(kind), labelSelector=selector)["items"]]

    def create(self, item: Json, **query: str) -> Json:
        return self.call("POST", self.path(item["kind"]), item, fieldValidation="Strict", **query)

    def replace(self, item: Json, **query: str) -> Json:
        path = self.path(item["kind"], item["metadata"]["name"])
        return self.call("PUT", path, item, fieldValidation="Strict", **query)

    def delete(self, kind: str, name: str, **query: str) -> None:
        self.find(self.path(kind, name), "DELETE", **query)

    def schema(self, kind: str) -> Json | None:
        """The schema of a custom resource's `spec`. It is public, unlike the CRD itself."""
        published = self.find(f"/openapi/v3/apis/{VERSIONS[kind]}") or {}
        for name, schema in published.get("components", {}).get("schemas", {}).items():
            if name.endswith(f".{kind}"):
                return dict(schema["properties"]["spec"])
        return None

    def stream_lines(self, path: str, **query: str) -> Iterator[str]:
        with self._translate_errors():
            response = self._request("GET", path, None, query, (TIMEOUT[0], None))
            with closing(response):
                yield from split_lines(iter(lambda: response.read1(2**16), b""))

    @contextmanager
    def open_socket(self, path: str, query: list[tuple[str, str]]) -> Iterator[Any]:
        """Open a WebSocket. The first byte of each message is the number of its channel."""
        from kubernetes.stream import ws_client

        headers = {"sec-websocket-protocol": ws_client.V4_CHANNEL_PROTOCOL}
        url, headers = self._serialize("GET", path, query_params=query, header_params=headers)[1:3]
        with self._translate_errors():
            address = ws_client.get_websocket_url(url)  # type: ignore[no-untyped-call]
            socket = ws_client.create_websocket(  # type: ignore[no-untyped-call]
                self.client.configuration, address, headers
            )
            try:
                socket.settimeout(600)
                yield socket
            finally:
                socket.shutdown()

    def _request(self, method: str, path: str, body: Json | None, query: Json, timeout: Any) -> Any:
        headers = {"Accept": "application/json, */*", "Content-Type": "application/json"}
        parts = {"query_params": [*query.items()], "header_params": headers, "body": body}
        request = self._serialize(method, path, **parts)
        response = self.client.call_api(*request, _request_timeout=timeout).response
        if response.status >= 300:
            raise self._error_for(response.status, response.read())
        return response

    def _error_for(self, status: int, body: bytes | None) -> StemloopError:
        try:
            message = str(json.loads(body or b"")["message"])
        except (ValueError, KeyError, TypeError):
            message = f"HTTP {status}"
        if status == 401 or "system:anonymous" in message:
            return InputError(
                f"{self.client.configuration.host} does not accept the credential of context "
                f"{self.context}: log in again, until `kubectl get pods` works"
            )
        if status >= 500 or status == 429:
            return StemloopError(f"Kubernetes failed: {message[:600]}. Repeat the command")
        return ApiRefusal(status, message)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError
        from websocket import WebSocketBadStatusException, WebSocketException

        try:
            yield
        except WebSocketBadStatusException as error:
            raise self._error_for(error.status_code, error.resp_body) from error
        except (HTTPError, ApiException, WebSocketException, ConnectionError) as error:
            cause = first_line(getattr(error, "reason", None) or error)
            raise StemloopError(
                f"can't reach Kubernetes at {self.client.configuration.host} ({cause}): "
                "see whether `kubectl get pods` works, or choose another job.context"
            ) from error


def is_managed(item: Json) -> bool:
    return bool(MANAGED_BY.items() <= item["metadata"].get("labels", {}).items())


def find_existing(cluster: Cluster, item: Json) -> Json | None:
    """The object that has this item's name now, if any. Raises if Stemloop did not create it."""
    kind, name = item["kind"], item["metadata"]["name"]
    if (found := cluster.find(cluster.path(kind, name))) and not is_managed(found):
        raise InputError(
            f"namespace {cluster.namespace} has a {kind} {name} that Stemloop did not make: "
            "choose another --name"
        )
    return found


def dry_run(cluster: Cluster, items: list[Json]) -> None:
    """Have the API server and its webhooks validate each item, without storing any."""
    owner = items[0]
    for item in items:
        found = find_existing(cluster, item)
        # A TrainJob, a RayJob and a Deployment of one name would each claim the Service.
        for other in found["metadata"].get("ownerReferences", []) if found else ():
            if item is not owner and other["kind"] != owner["kind"]:
                raise InputError(
                    f"the {other['kind']} {other['name']} has that name: choose another --name, "
                    f"or run `{cluster.kubectl} delete {other['kind'].lower()} {other['name']}`"
                )
        try:
            cluster.create(item, dryRun="All")
        except ApiRefusal as error:
            # The old object causes these two, which are checked after the item has passed.
            if not (found and (error.status == 409 or "exceeded quota" in str(error))):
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
        key = f"tml-{secrets.token_urlsafe(32)}"  # Tinker's client needs this prefix
        fresh = {"stringData": {KEY_VARIABLE: key}}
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


def _load_credentials(config: Any, settings: Any, context: str | None) -> tuple[str | None, str]:
    """Load credentials into `settings`. Returns the context (None in a pod) and its namespace."""
    files = os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        if any(Path(file).expanduser().is_file() for file in files.split(os.pathsep)):
            options = {"config_file": files, "client_configuration": settings}
            config.load_kube_config(context=context, **options)
            loaded = config.kube_config.KubeConfigMerger(files).config
            chosen = loaded["contexts"].get_with_name(context or loaded["current-context"])
            return chosen["name"], chosen["context"].safe_get("namespace") or "default"
        if "KUBERNETES_SERVICE_HOST" in os.environ and not context:
            config.load_incluster_config(client_configuration=settings)
            return None, POD_NAMESPACE_FILE.read_text().strip()
    except config.ConfigException as error:
        cause = f"{files} can't be used ({first_line(error)})"
        raise InputError(f"{cause}: see `kubectl config get-contexts`") from error
    except Exception as error:  # its text may quote a token
        raise InputError(f"{files} is damaged: see `kubectl config view`") from error
    raise InputError(f"no Kubernetes credential in {files}: log in to a cluster, or set KUBECONFIG")
