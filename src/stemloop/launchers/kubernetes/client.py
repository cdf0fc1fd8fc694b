"""One namespace of an API server, through the official client, in plain JSON."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stemloop.errors import InputError, StemloopError, first_line, require
from stemloop.records import Json

log = logging.getLogger("stemloop")

VERSIONS = {
    "Deployment": "apps/v1",
    "RayJob": "ray.io/v1",
    "TrainJob": "trainer.kubeflow.org/v1alpha1",
}
OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
TIMEOUT = (10, 60)  # seconds to connect, and to answer


class Refused(InputError):
    """The API server said no."""

    def __init__(self, status: int, message: str) -> None:
        self.status = status
        # Quotas and admission rules answer 403 too, in other words.
        self.lacks_right = status == 403 and " cannot " in message and " resource " in message
        fix = ". Ask the cluster's administrator for that right" if self.lacks_right else ""
        super().__init__(f"Kubernetes refused: {' '.join(message.split())[:600]}{fix}")


class Cluster:
    def __init__(self, context: str | None, namespace: str | None) -> None:
        kubernetes = require("kubernetes", "k8s", "Kubernetes")
        settings = kubernetes.client.Configuration(retries=1)
        self.context, usual = _credentials(kubernetes.config, settings, context)
        self.namespace: str = namespace or usual
        self.client = kubernetes.client.ApiClient(settings)

    def path(self, kind: str, name: str = "") -> str:
        root = f"/apis/{VERSIONS[kind]}" if kind in VERSIONS else "/api/v1"
        return f"{root}/namespaces/{self.namespace}/{kind.lower()}s/{name}".rstrip("/")

    def kubectl(self) -> str:
        """The start of a command that a message suggests."""
        return f"kubectl -n {self.namespace}"

    def call(self, method: str, path: str, body: Json | None = None, /, **query: str) -> Json:
        with self._explained():
            return dict(json.loads(self._request(method, path, body, query, TIMEOUT).read()))

    def find(self, path: str) -> Json | None:
        try:
            return self.call("GET", path)
        except Refused as error:
            if error.status == 404:
                return None
            raise

    def every(self, kind: str, labels: dict[str, str] | None = None) -> list[Json]:
        selector = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
        return [*self.call("GET", self.path(kind), labelSelector=selector)["items"]]

    def create(self, item: Json, **query: str) -> Json:
        return self.call("POST", self.path(item["kind"]), item, fieldValidation="Strict", **query)

    def replace(self, item: Json, **query: str) -> Json:
        path = self.path(item["kind"], item["metadata"]["name"])
        return self.call("PUT", path, item, fieldValidation="Strict", **query)

    def delete(self, kind: str, name: str, **query: str) -> None:
        try:
            self.call("DELETE", self.path(kind, name), **query)
        except Refused as error:
            if error.status != 404:
                raise

    def schema(self, kind: str) -> Json | None:
        """The `spec` of a CRD. Every user may read it here, and few may read the CRD itself."""
        published = self.find(f"/openapi/v3/apis/{VERSIONS[kind]}") or {}
        for name, schema in published.get("components", {}).get("schemas", {}).items():
            if name.endswith(f".{kind}"):
                return dict(schema["properties"]["spec"])
        return None

    def lines(self, path: str, **query: str) -> Iterator[str]:
        with self._explained():
            response = self._request("GET", path, None, query, (TIMEOUT[0], None))
            try:
                rest = b""
                while chunk := response.read1(2**16):
                    *whole, rest = (rest + chunk).split(b"\n")
                    yield from (line.decode(errors="replace") for line in whole)
                if rest:
                    yield rest.decode(errors="replace")
            finally:
                response.close()

    @contextmanager
    def socket(self, path: str, query: "Query") -> Iterator[Any]:
        """A WebSocket whose messages begin with a channel's number."""
        from kubernetes.stream import ws_client

        headers = {"sec-websocket-protocol": ws_client.V4_CHANNEL_PROTOCOL}
        _, url, headers, *_ = self._serialized("GET", path, None, query, headers)
        with self._explained():
            address = ws_client.get_websocket_url(url)  # type: ignore[no-untyped-call]
            socket = ws_client.create_websocket(  # type: ignore[no-untyped-call]
                self.client.configuration, address, headers
            )
            try:
                socket.settimeout(600)
                yield socket
            finally:
                socket.shutdown()

    def _serialized(
        self, method: str, path: str, body: Json | None, query: "Query", headers: Json
    ) -> Any:
        return self.client.param_serialize(
            method,
            path,
            query_params=query,
            header_params=headers,
            body=body,
            auth_settings=["BearerToken"],
        )

    def _request(self, method: str, path: str, body: Json | None, query: Json, timeout: Any) -> Any:
        headers = {"Accept": "application/json, */*", "Content-Type": "application/json"}
        request = self._serialized(method, path, body, [*query.items()], headers)
        response = self.client.call_api(*request, _request_timeout=timeout).response
        if response.status >= 300:
            raise self._failure(response.status, response.read())
        return response

    def _failure(self, status: int, body: bytes | None) -> StemloopError:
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
        return Refused(status, message)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError
        from websocket import WebSocketBadStatusException, WebSocketException

        try:
            yield
        except WebSocketBadStatusException as error:
            raise self._failure(error.status_code, error.resp_body) from error
        except (HTTPError, ApiException, WebSocketException, ConnectionError) as error:
            cause = first_line(getattr(error, "reason", None) or error)
            raise StemloopError(
                f"can't reach Kubernetes at {self.client.configuration.host} ({cause}): "
                "see whether `kubectl get pods` works, or choose another job.context"
            ) from error


Query = list[tuple[str, str]]


def _credentials(config: Any, settings: Any, context: str | None) -> tuple[str | None, str]:
    """Fill `settings` in. Returns the context, which a pod lacks, and its namespace."""
    files = os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        if any(Path(file).expanduser().is_file() for file in files.split(os.pathsep)):
            settings_of = {"config_file": files, "client_configuration": settings}
            config.load_kube_config(context=context, **settings_of)
            loaded = config.kube_config.KubeConfigMerger(files).config
            chosen = loaded["contexts"].get_with_name(context or loaded["current-context"])
            return chosen["name"], chosen["context"].safe_get("namespace") or "default"
        if "KUBERNETES_SERVICE_HOST" in os.environ and not context:
            config.load_incluster_config(client_configuration=settings)
            return None, OWN_NAMESPACE.read_text().strip()
    except config.ConfigException as error:
        cause = f"{files} can't be used ({first_line(error)})"
        raise InputError(f"{cause}: see `kubectl config get-contexts`") from error
    except Exception as error:  # its text may quote a token
        raise InputError(f"{files} is damaged: see `kubectl config view`") from error
    raise InputError(f"no Kubernetes credential in {files}: log in to a cluster, or set KUBECONFIG")


def wait_until(done: Callable[[], object], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.05
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause := min(2 * pause, 2))
    return True
