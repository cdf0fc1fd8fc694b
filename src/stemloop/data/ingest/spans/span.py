"""`Span`, the common form of every tracing tool's records."""

from dataclasses import dataclass, field
from typing import Any

from stemloop.records import Json

# The lengths at which Azure's exporter truncates a property and GenAI content.
TRUNCATED_LENGTHS = (2**13, 2**18)


@dataclass(slots=True)
class Span:
    """A span of any tracing tool, or one piece of it. Pieces with the same id are merged.

    An event is [time, name, attributes]. `lossy` says that the exporter dropped or cut attributes.
    The span whose id is "" stands for the trace itself.
    """

    trace: str
    id: str
    parent: str | None = None
    time: float | None = None
    attributes: Json = field(default_factory=dict)
    events: list[list[Any]] = field(default_factory=list)
    error: str | None = None
    lossy: bool = False
    format: str = "otel"
    where: str = ""
    end: float | None = None
