"""A Foundry project's REST routes. Those for jobs are a preview, which has no public client."""

import json
import logging
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from stemloop.errors import InputError, StemloopError
from stemloop.launchers.azure import blobs
from stemloop.launchers.azure.client import asking, found, pipeline, sdk
from stemloop.launchers.azure.validation import fits
from stemloop.records import Json
from stemloop.utils.azure_identity import sign_in

log = logging.getLogger("stemloop")

SCOPE = "https://ai.azure.com/.default"
PREVIEW, FEATURE = "2026-01-15-preview", {"Foundry-Features": "Jobs=V1Preview"}
FORM = "https://ACCOUNT.services.ai.azure.com/api/projects/PROJECT"
WHOLE = {"managed-by": "stemloop"}  # a version exists from the start of its upload, without this
MAX_PAGES = 1000
# The host gets the user's token, so a slip in its name must not make it a stranger's.
HOST = r"[-a-z0-9]+\.(services\.ai|cognitiveservices)\.azure\.com|127\.0\.0\.1:\d+"


def endpoint_of(project: str | None) -> str:
    if not fits(rf"https://({HOST})/api/projects/[-.\w]+/?", project or ""):
        raise InputError(f"name the project: --set job.project={FORM}")
    return str(project).rstrip("/")


class Project:
    def __init__(self, project: str | None, credential: str) -> None:
        self.url = endpoint_of(project)
        self._client = pipeline(self.url, sign_in(credential), SCOPE)

    def ask(self, method: str, route: str, body: Json | None = None, **query: str) -> Json:
        query["api-version"] = PREVIEW if route.startswith("jobs") else "v1"
        return self._send(method, f"{self.url}/{route}", body, query)

    def _send(self, method: str, url: str, body: Json | None, query: dict[str, str]) -> Json:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        options = {"headers": FEATURE | {"Content-Type": kind}, "params": query}
        content = None if body is None else json.dumps(body)
        for _ in range(2):  # after a 401 the client asks for a new token
            request = sdk("core.rest").HttpRequest(method, url, content=content, **options)
            # All of these can be repeated; the client would not repeat a POST or a PATCH.
            response = self._client.send_request(request, retry_on_methods=[method])
            if response.status_code != 401:
                break
        errors = sdk("core.exceptions")
        if response.status_code >= 300:
            missing = response.status_code == 404
            raise (errors.ResourceNotFoundError if missing else errors.HttpResponseError)(
                response=response
            )
        try:
            return dict(response.json()) if response.content else {}
        except (ValueError, TypeError) as error:
            raise StemloopError(f"{self.url} did not answer as a Foundry project does") from error

    def listed(self, route: str, **query: str) -> Iterator[Json]:
        page = self.ask("GET", route, None, **query)
        for _ in range(MAX_PAGES):
            yield from page.get("value", [])
            if not (link := page.get("nextLink")):
                return
            if _origin(link) != _origin(self.url):
                raise StemloopError(
                    f"the next page is said to be at {urlsplit(link).netloc or link[:80]!r}, which "
                    "is not the project's address, so it was not asked and got no token"
                )
            page = self._send("GET", link, None, {})
        raise StemloopError(f"the project's list of {route} has over {MAX_PAGES} pages")

    def dataset(self, name: str, version: str) -> Json | None:
        return found(self.ask, "GET", _route(name, version))

    def upload(self, name: str, version: str, files: blobs.Files, connection: str | None) -> Json:
        """A new version of a dataset, in place of any that was left unfinished."""
        route = _route(name, version)
        with asking(f"upload the dataset {name}"):
            if self.dataset(name, version):
                self.remove(name, version)
            log.info("uploading the dataset %s:%s", name, version)
            wish = {"pendingUploadType": "BlobReference"}
            wish |= {"connectionName": connection} if connection else {}
            store, prefix, uri = _stored(self.ask("POST", f"{route}/startPendingUpload", wish))
            blobs.upload(store, prefix, files)
            return self.ask("PATCH", route, {"type": "uri_folder", "dataUri": uri, "tags": WHOLE})

    def remove(self, name: str, version: str) -> None:
        found(self.ask, "DELETE", _route(name, version))

    def files(self, name: str, version: str) -> tuple[Any, str] | None:
        """A dataset's container, and its prefix there."""
        answer = found(self.ask, "POST", f"{_route(name, version)}/credentials")
        return _stored(answer)[:2] if answer else None


def _route(name: str, version: str) -> str:
    return f"datasets/{name}/versions/{version}"


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower().removesuffix(":443")


def _stored(answer: Json) -> tuple[Any, str, str]:
    """Storage is reached by its signature alone, and never gets the token."""
    reference = answer["blobReference"]
    store = sdk("storage.blob").ContainerClient.from_container_url(
        reference["credential"]["sasUri"]
    )
    path = urlsplit(uri := reference["blobUri"]).path
    inside = path.removeprefix(urlsplit(store.url).path).strip("/")
    return store, f"{inside}/" if inside else "", uri
