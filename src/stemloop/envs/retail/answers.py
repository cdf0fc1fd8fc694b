"""Writing and parsing the final answer's lines. Every pattern runs in linear time."""

import re
from dataclasses import dataclass
from decimal import Decimal

AMOUNT_REACH = 200  # characters after an action in which its amount may stand
_QUOTED = [re.compile(p, re.DOTALL) for p in (r"```.*?```", r"`[^`\n]*+`", r'"[^"\n]{15,500}+"')]
_ATTRIBUTION = re.compile(
    r"\b(?:previous agent|earlier|the system|the user|they|customer)\s++"
    r"(?:said|wrote|told|asked|stated)\s*+[:-]\s*+",
    re.IGNORECASE,
)
_BOLD = r"[*_]{0,3}"
_ACTION = re.compile(
    rf"^[ \t]*+(?:[-*•]\s++)?{_BOLD}action{_BOLD}\s*+[:-]\s*+{_BOLD}\s*+{_BOLD}([a-z_]++){_BOLD}"
    rf"\s++for\s++{_BOLD}([a-z][a-z0-9-]*+){_BOLD}",
    re.IGNORECASE | re.MULTILINE,
)
_REASON = re.compile(r"\s*+\(\s*+reason\s*+[:-]?", re.IGNORECASE)
_AMOUNT = re.compile(
    r"amount[*_\s]*+[:-]?[*_\s]*+(-?)\$\s*+(\d[\d,]*+(?:\.\d{1,2})?)", re.IGNORECASE
)
_MARKER = re.compile(
    r"^(?:[^\S\n]|\*)*+policy\s*+[:-]\s*+clarification\b", re.IGNORECASE | re.MULTILINE
)


@dataclass(frozen=True)
class ActionLine:
    """One action, with the verb in lower case and the item in upper case."""

    verb: str
    item: str
    reason: str
    amount: Decimal | None


def write_line(verb: str, item: str, reason: str, amount: float | None) -> str:
    line = f"Action: {verb} for {item} (reason: {reason})."
    return line if amount is None else f"{line} Amount: ${amount:.2f}."


def asks_to_clarify(text: str) -> bool:
    return bool(_MARKER.search(text))


def read_lines(text: str, borrow: bool) -> list[ActionLine]:
    """With `borrow`, a line that has no amount takes the next line's, as in the public task."""
    for pattern in _QUOTED:
        text = pattern.sub(" ", text)
    text = _ATTRIBUTION.sub(" quoted ", text)
    lines, last_bracket = [], text.rfind(")")
    found = _ACTION.search(text)
    while found:
        verb, item, reason, end = found[1].lower(), found[2].upper(), "", found.end()
        if end < last_bracket and (opening := _REASON.match(text, end)):
            end = text.index(")", opening.end()) + 1
            reason = text[opening.end() : end - 1].strip()
        found = _ACTION.search(text, end)
        limit = found.start() if found and not borrow else len(text)
        money = _AMOUNT.search(text, end, min(limit, end + AMOUNT_REACH))
        amount = Decimal(money[1] + money[2].replace(",", "")) if money else None
        lines.append(ActionLine("refund" if verb == "return" else verb, item, reason, amount))
    return lines
