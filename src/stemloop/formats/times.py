"""Parsing times and durations. A time is held as seconds since 1970."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

EARLIEST = 1e5  # a smaller number is no timestamp, but may be a spreadsheet's day count
UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
# The Azure portal's CSV in US English, the only locale whose order of day and month is certain.
AZURE_PORTAL_FORMATS = ("%m/%d/%Y, %I:%M:%S.%f %p", "%m/%d/%Y, %I:%M:%S %p")


def parse_time(value: Any) -> float | None:
    """Parse ISO 8601 (UTC by default), or a Unix time in s, ms, µs or ns."""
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
    return round(number, 6)  # as precise as `format_time`, so written times match exactly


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
    """Parse a date, a time, or an age such as 7d."""
    if (ago := parse_duration(text)) is not None:
        return max(0, now - ago)
    return parse_time(text) if re.match(r"\d{4}-", text) else None
