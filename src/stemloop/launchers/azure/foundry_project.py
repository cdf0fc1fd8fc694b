"""A REST client for a Foundry project. Its jobs API is in preview, and has no public SDK."""

import json
import logging
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from stemloop.errors import InputError, StemloopError
from stemloop.launchers.azure import blobs
from stemloop.launchers.azure.client import MANAGED_BY, azure_errors, get_or_none, http_client, sdk
from stemloop.launchers.azure.validation import matches
from stemloop.launchers.spec import Files
from stemloop.records import Json
from stemloop.utils.azure_identity import sign_in

log = logging.getLogger("stemloop")

SCOPE = "https://ai.azure.com/.default"
PREVIEW, FEATURE = "2026-01-15-preview", {"Foundry-Features": "Jobs=V1Preview"}
URL_FORM = "https://ACCOUNT.services.ai.azure.com/api/projects/PROJECT"
MAX_PAGES = 1000
# The user's token is sent to this host, so a typo must not lead to someone else's domain.
HOST = r"[-a-z0-9]+\.(services\.ai|cognitiveservices)\.azure\.com|127\.0\.0\.1:\d+"


def parse_endpoint(project: str | None) -> str:
    if not matches(rf"https://({HOST})/api/projects/[-.\w]+/?", project or ""):
        raise InputError(f"name the project: --set job.project={URL_FORM}")
    return str(project).rstrip("/")


class FoundryProject:
    def __init__(self, project: str | None, credential: str) -> None:
        self.url = parse_endpoint(project)
        self._client = http_client(self.url, sign_in(credential), SCOPE)

    def request(self, method: str, route: str, body: Json | None = None, **query: str) -> Json:
        query["api-version"] = PREVIEW if route.startswith("jobs") else "v1"
        return self._send(method, f"{self.url}/{route}", body, query)

    def _send(self, method: str, url: str, body: Json | None, query: dict[str, str]) -> Json:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        options = {"headers": FEATURE | {"Content-Type": kind}, "params": query}
        content = None if body is None else json.dumps(body)
        for _ in range(2):  # after a 401 the client asks for a new token
            request = sdk("core.rest").HttpRequest(method, url, content=content, **options)
            # All our requests are idempotent. By default the SDK retries no POST or PATCH.
            response = self._client.send_request(request, retry_on_methods=[method])
            if response.status_code != 401:
                break
        errors = sdk("core.exceptions")
        if response.status_code == 404:
            raise errors.ResourceNotFoundError(response=response)
        if response.status_code >= 300:
            raise errors.HttpResponseError(response=response)
        try:
            return dict(response.json()) if response.content else {}
        except (ValueError, TypeError) as error:
            raise StemloopError(f"{self.url} did not answer as a Foundry project does") from error

    def list_all(self, route: str, **query: str) -> Iterator[Json]:
        page = self.request("GET", route, None, **query)
        for _ in range(MAX_PAGES):
            yield from page.get("value", [])
            if not (link := page.get("nextLink")):
                return
            if _origin(link) != _origin(self.url):
                raise StemloopError(
                    f"the next page is linked at {urlsplit(link).netloc or link[:80]!r}, which "
                    "is not the project's address, so no request or token was sent there"
                )
            page = self._send("GET", link, None, {})
        raise StemloopError(f"the project's list of {route} has over {MAX_PAGES} pages")

    def read_job(self, name: str) -> Json:
        return dict(self.request("GET", f"jobs/{name}")["properties"])

    def cancel(self, name: str) -> None:
        self.request("POST", f"jobs/{name}/cancel")

    def find_dataset(self, name: str, version: str) -> Json | None:
        return get_or_none(self.request, "GET", _dataset_route(name, version))

    def upload(self, name: str, version: str, files: Files, connection: str | None) -> Json:
        """Upload a dataset version, replacing an unfinished one. Its tag marks it as complete."""
        route = _dataset_route(name, version)
        with azure_errors(f"upload the dataset {name}"):
            if self.find_dataset(name, version):
                self.remove(name, version)
            log.info("uploading the dataset %s:%s", name, version)
            body = {"pendingUploadType": "BlobReference"}
            body |= {"connectionName": connection} if connection else {}
            pending = self.request("POST", f"{route}/startPendingUpload", body)
            store, prefix, uri = _open_storage(pending)
            blobs.upload(store, prefix, files)
            version_info = {"type": "uri_folder", "dataUri": uri, "tags": MANAGED_BY}
            return self.request("PATCH", route, version_info)

    def remove(self, name: str, version: str) -> None:
        get_or_none(self.request, "DELETE", _dataset_route(name, version))

    def open_dataset(self, name: str, version: str) -> tuple[Any, str] | None:
        """The blob container that holds a dataset, and the dataset's prefix in it."""
        response = get_or_none(self.request, "POST", f"{_dataset_route(name, version)}/credentials")
        return _open_storage(response)[:2] if response else None


def _dataset_route(name: str, version: str) -> str:
    return f"datasets/{name}/versions/{version}"


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower().removesuffix(":443")


def _open_storage(response: Json) -> tuple[Any, str, str]:
    """A container client, a prefix and a URI. The client uses a SAS, never the user's token."""
    reference = response["blobReference"]
    sas_url = reference["credential"]["sasUri"]
    store = sdk("storage.blob").ContainerClient.from_container_url(sas_url)
    path = urlsplit(uri := reference["blobUri"]).path
    inside = path.removeprefix(urlsplit(store.url).path).strip("/")
    return store, f"{inside}/" if inside else "", uri
