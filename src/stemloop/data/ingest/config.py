"""The options of `ingest`."""

from datetime import date
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from stemloop.config import Location, Locations, Section

# YAML reads an unquoted date as a date.
Moment = Annotated[str, BeforeValidator(lambda v: v.isoformat() if isinstance(v, date) else v)]


class IngestConfig(Section):
    sources: Locations = []
    """Files, folders, `-`, `mlflow:EXPERIMENT` or `appinsights:WORKSPACE`."""
    out: Location
    """The JSONL file to write."""
    since: Moment | None = None
    """Only conversations from this time on: ISO 8601, or how long ago, such as 7d."""
    until: Moment | None = None
    """Only conversations that began before this time."""
    overlap: str = "24h"
    """How much of the last pull to fetch again, for late spans and feedback."""
    feedback: str | None = Field(default=None, min_length=1)
    """The score that holds users' feedback, if its name is not a usual one."""
    fields: dict[str, str] = {}
    """Your own names of columns, by ours: {prompt: Customer message, correction: Better answer}."""
    mlflow_uri: str | None = None
    """The MLflow server. Default: MLFLOW_TRACKING_URI."""
    credential: Literal["cli", "environment"] | None = None
    """How to sign in to Azure: cli or environment. From Python, also a credential object."""
    azure_endpoint: str = "https://api.loganalytics.io"
    """The query API of another Azure cloud."""
