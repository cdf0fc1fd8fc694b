"""The options of `ingest`."""

from datetime import date
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from stemloop.config import Location, Locations, Section

# YAML reads an unquoted date as a date.
Moment = Annotated[str, BeforeValidator(lambda v: v.isoformat() if isinstance(v, date) else v)]


class IngestConfig(Section):
    sources: Locations = []
    """What to read: files, folders, `-`, `mlflow:EXPERIMENT` or `appinsights:WORKSPACE`."""
    out: Location
    """The JSONL file to write."""
    since: Moment | None = None
    """Keep only conversations from this time on: an ISO 8601 time, or an age such as 7d."""
    until: Moment | None = None
    """Keep only conversations that began before this time: ISO 8601, or an age such as 1d."""
    overlap: str = "24h"
    """How far back before the end of the last pull to fetch again, for late spans and feedback."""
    feedback: str | None = Field(default=None, min_length=1)
    """The name of the score or field that holds users' ratings, if it is not a common one."""
    fields: dict[str, str] = {}
    """Maps standard field names to your column names, as in {prompt: Customer message}."""
    mlflow_uri: str | None = None
    """The URI of the MLflow server to pull from. Default: MLFLOW_TRACKING_URI."""
    credential: Literal["cli", "environment"] | None = None
    """How to sign in to Azure: cli or environment. From Python, also a credential object."""
    azure_endpoint: str = "https://api.loganalytics.io"
    """The Log Analytics query endpoint. Change it for another Azure cloud."""
