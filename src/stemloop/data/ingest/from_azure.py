"""Pulling GenAI spans from Application Insights, where Foundry's agents log."""

import hashlib
import logging
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from stemloop.chat.json_text import dumps
from stemloop.data.ingest.pull_cache import Page
from stemloop.errors import InputError, StemloopError, first_line, require
from stemloop.formats.times import format_time, parse_time
from stemloop.records import Json
from stemloop.utils.azure_identity import sign_in

log = logging.getLogger("stemloop")

PURPOSE = "pulling from Application Insights"
PAGE_SIZE = 5000
RETRIES = 8
MAX_PAGE_SIZE = 500_000  # the service's limit on the rows of one answer
# A resource uses the classic table names. The last of each holds the text of messages.
WORKSPACE_TABLES = ("AppDependencies", "AppRequests", "AppTraces", "AppEvents", "AppGenAIContent")
RESOURCE_TABLES = ("dependencies", "requests", "traces", "customEvents", "genAIContent")
GENAI_MARKERS = ("gen_ai.", "openinference.", "llm.request.", "ai.operationId")


def azure_feeds(target: str, credential: Any, endpoint: str) -> list["AzureFeed"]:
    is_resource = target.lower().startswith("/subscriptions/")
    if not is_resource and not re.fullmatch(r"[0-9a-fA-F-]{36}", target):
        raise InputError(
            f"appinsights:{target}: give a workspace's id, or a resource id (/subscriptions/...)"
        )
    address = urlsplit(endpoint)
    if address.scheme != "https" and address.hostname not in ("127.0.0.1", "localhost", "::1"):
        raise InputError(f"azure_endpoint must be an https URL, as it gets a token; got {endpoint}")
    sdk = require("azure.monitor.query", "azure", PURPOSE)
    if credential is None:
        raise InputError(
            "say how to sign in to Azure: --credential cli (after az login), or "
            "--credential environment (a service principal in the AZURE_* variables)"
        )
    credential = sign_in(credential) if isinstance(credential, str) else credential
    client = sdk.LogsQueryClient(credential, endpoint=endpoint)
    query = client.query_resource if is_resource else client.query_workspace
    tables = RESOURCE_TABLES if is_resource else WORKSPACE_TABLES
    # A query is a POST, which the SDK would not repeat after a 429 that has no Retry-After.
    options: Json = {"retry_on_methods": ["POST"], "retry_status": RETRIES}
    if address.scheme != "https":
        options["enforce_https"] = False
    return [AzureFeed(partial(query, **options), target, table) for table in tables]


class AzureFeed:
    """One table. The service has no paging, so each page starts at the previous one's last time."""

    def __init__(self, query: Any, target: str, table: str) -> None:
        self.query, self.target, self.table = query, target, table
        self.name = f"appinsights:{target} {table}"
        self.time = "timestamp" if table in RESOURCE_TABLES else "TimeGenerated"
        self.properties = "customDimensions" if table in RESOURCE_TABLES else "Properties"
        self.is_content = table in (WORKSPACE_TABLES[-1], RESOURCE_TABLES[-1])

    def pages(self, start: float, end: float) -> Iterator[Page]:
        size, too_many = PAGE_SIZE, MAX_PAGE_SIZE + 1
        while True:
            rows = self._rows(start, end, size)
            if isinstance(rows, str):  # a partial answer need not hold the earliest rows
                if size == 1:
                    raise StemloopError(f"{self.name}: only partial answers came: {rows}")
                size, too_many = size // 2, size
                continue
            if not rows and self.is_content:
                return  # a protected table looks empty, so ask for this range again next time
            reached = end if len(rows) < size else parse_time(rows[-1][self.time]) or start
            yield Page({_row_id(row): row for row in rows}, reached)
            if len(rows) < size:
                return
            if reached > start:
                start, too_many = reached, MAX_PAGE_SIZE + 1
            elif size + 1 < too_many:
                size = min(2 * size, too_many - 1)
            else:
                time = format_time(start)
                raise StemloopError(f"{self.name}: the rows at {time} exceed one answer")

    def _rows(self, start: float, end: float, size: int) -> list[Json] | str:
        """The earliest rows of a time range, or the reason that the answer is partial."""
        from azure.core.exceptions import AzureError, HttpResponseError

        time = self.time
        steps = [self.table, f"where {time} >= datetime({format_time(start)})"]
        steps.append(f"where {time} <= datetime({format_time(end)})")
        if not self.is_content:
            text = f"tostring({self.properties})"
            conditions = (f'{text} contains "{marker}"' for marker in GENAI_MARKERS)
            steps.append("where " + " or ".join(conditions))
        steps.append(f"top {size} by {time} asc")
        # The timespan is a second wider on each side, since the query sets the exact bounds.
        span = tuple(datetime.fromtimestamp(t, UTC) for t in (max(0, start - 1), end + 1))
        try:
            answer = self.query(self.target, " | ".join(steps), timespan=span)
        except AzureError as error:
            response = error.response if isinstance(error, HttpResponseError) else None
            if response and re.search("(?i)failed to resolve table", response.text()):
                log.warning("%s has no table %s", self.target, self.table)
                return []
            if response and response.status_code == 403 and self.is_content:
                return []  # spans that need it are set aside, naming the missing role
            raise StemloopError(f"can't pull {self.name}: {first_line(error)}") from error
        if hasattr(answer, "partial_error"):
            return str(answer.partial_error.message)
        return [dict(zip(t.columns, row, strict=True)) for t in answer.tables for row in t.rows]


def _row_id(row: Json) -> str:
    """A hash of the row. The pull cache stores it, so it must not change."""
    plain = {k: v.isoformat() if isinstance(v, datetime) else v for k, v in row.items()}
    return hashlib.sha256(dumps(plain)).hexdigest()[:24]
