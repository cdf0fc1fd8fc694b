"""Parts of a private value that a row repeats: an address's mailbox, an IBAN's account number."""

import re
from collections.abc import Iterator, Sequence

from stemloop.data.curate.pii.detect import Found, only_digits

PARTS = ("mailbox", "account")  # each has the `value` of the whole, and part of its stand-in
SHORTEST = 5  # characters of a mailbox
_USERNAME = r"""(?i:user ?name|login|handle)(?:[\s"'\\:=*`]|is){1,8}"""


def find_parts(private: Sequence[Found], unknown: Sequence[Found], text: str) -> Iterator[Found]:
    """`unknown` has the numbers in the row's `text` that are not private by themselves."""
    for whole in private:
        if whole.kind == "email":
            yield from _mailboxes(whole, text)
        elif whole.kind == "iban":
            own = (one for one in unknown if only_digits(one.text) in whole.value[4:])
            yield from (Found("account", one.text, whole.value) for one in own)


def part_of(found: Found, stand_in: str) -> str:
    """What stands in for a part, given the stand-in of its whole. Of anything else, all of it."""
    if found.kind == "account":
        start = found.value.rindex(digits := only_digits(found.text))
        return stand_in[start : start + len(digits)]
    return stand_in.rpartition("@")[0] if found.kind == "mailbox" else stand_in


def _mailboxes(address: Found, text: str) -> Iterator[Found]:
    written = address.text.replace("%40", "@").rpartition("@")[0]
    for name in dict.fromkeys((written, written.lower())) if len(written) >= SHORTEST else ():
        if text.count(name) == text.count(f"{name}@"):
            continue
        # A plain word, such as "sales", has other uses.
        if not name.isalpha() or re.search(_USERNAME + name, text):
            yield Found("mailbox", name, address.value)
