"""Times as logs and users write them, as seconds since 1970."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

EARLIEST = 1e5  # less is no count of seconds, but perhaps a spreadsheet's count of days
UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
# The Azure portal's CSV, in the one language whose order of day and month is certain.
AZURE_PORTAL_FORMATS = ("%m/%d/%Y, %I:%M:%S.%f %p", "%m/%d/%Y, %I:%M:%S %p")


def parse_time(value: Any) -> float | None:
    """Of ISO 8601, in UTC unless it says otherwise, or of a count of s, ms, µs or ns."""
    if re.fullmatch(r"20\d{6}", str(value)):  # a date, and not a second in 1970
        value = _parse_date(str(value))
    if isinstance(value, str) and not value.replace(".", "", 1).isdigit():
        value = _parse_date(value.strip())
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
    if not isinstance(value, str | int | float) or not 0 < (number := float(value)) < 1e20:
        return None
    while number > 1e11:
        number /= 1000
    return round(number, 6)  # as it is written, so that a written time bounds a range exactly


def _parse_date(text: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    for form in AZURE_PORTAL_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(text, form)
    return None


def format_time(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat().replace("+00:00", "Z")


def parse_duration(text: str) -> float | None:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text.strip())
    return float(found[1]) * UNITS[found[2]] if found else None


def parse_time_or_age(text: str, now: float) -> float | None:
    """A date, a time, or how long ago."""
    if (ago := parse_duration(text)) is not None:
        return max(0, now - ago)
    return parse_time(text) if re.match(r"\d{4}-", text) else None
