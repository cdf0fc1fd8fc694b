"""Keeping credentials out of what is stored or printed."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(r"(^|_|api)(key|token|secret|password|credentials?)$", re.IGNORECASE)


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.replace("-", "_"))) and name.lower() != "answer_key"


def scrub(text: str, options: Mapping[str, Any] | None = None) -> str:
    """Hide passwords in URLs, and the values of variables and options named like secrets."""
    for name, value in [*os.environ.items(), *(options or {}).items()]:
        if isinstance(value, str) and len(value) >= 8 and _is_secret(name):
            text = text.replace(value, HIDDEN)
    return re.sub(r"(?<=://)[^/\s:@]+:[^/\s@]+(?=@)", HIDDEN, text)


def redact(value: Any) -> Any:
    """A copy of some options without the values of keys named like secrets."""
    if isinstance(value, dict):
        return {
            key: HIDDEN if isinstance(item, str) and _is_secret(str(key)) else redact(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [redact(item) for item in value]
    return scrub(value) if isinstance(value, str) else value
