"""Finding repeated parts of a private value: an address's mailbox, an IBAN's account number."""

import re
from collections.abc import Iterator, Sequence

from stemloop.data.curate.pii.detect import PiiMatch, only_digits

FRAGMENT_KINDS = (
    "mailbox",
    "account",
)  # each has the whole's `value`, and part of its surrogate
MIN_MAILBOX_CHARS = 5
_USERNAME = r"""(?i:user ?name|login|handle)(?:[\s"'\\:=*`]|is){1,8}"""


def find_fragments(
    private: Sequence[PiiMatch], unknown: Sequence[PiiMatch], text: str
) -> Iterator[PiiMatch]:
    """`unknown` has the numbers in the row's `text` that are not private by themselves."""
    for whole in private:
        if whole.kind == "email":
            yield from _mailboxes(whole, text)
        elif whole.kind == "iban":
            inside = (one for one in unknown if only_digits(one.text) in whole.value[4:])
            yield from (PiiMatch("account", one.text, whole.value) for one in inside)


def _mailboxes(address: PiiMatch, text: str) -> Iterator[PiiMatch]:
    written = address.text.replace("%40", "@").rpartition("@")[0]
    for name in (
        dict.fromkeys((written, written.lower())) if len(written) >= MIN_MAILBOX_CHARS else ()
    ):
        if text.count(name) == text.count(f"{name}@"):
            continue
        # A plain word, such as "sales", has other uses.
        if not name.isalpha() or re.search(_USERNAME + name, text):
            yield PiiMatch("mailbox", name, address.value)
