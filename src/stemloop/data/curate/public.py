"""What conversations have in common: the company's own contacts, and its usual prompt."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from stemloop.data.curate.chats import Chat
from stemloop.data.curate.private import Found, find_contacts
from stemloop.data.curate.spool import encoded
from stemloop.errors import InputError

MANY = 5  # conversations
MAX_CONTACTS = 20  # that are examined in one conversation
SAMPLE = 1000  # the first rows, of which a fifth make a system prompt or a set of tools usual

_ROLE = re.compile(
    r"(support|help|helpdesk|info|contact|hello|sales|billing|service|care|returns|orders|privacy"
    r"|security|legal|press|feedback|no-?reply|customer[._-]?(service|care|support))@"
)
# The words before a contact, within its sentence.
_OURS = re.compile(
    r"\b(us|uns|nous|our|support|helpline|hotline|help ?desk|customer (service|care))\b"
    r"|(^|please|can|or|,)\W*\b(contact|call|dial|e-?mail|write to|reach( out to)?)"
    r"( \w+){0,3} \W*$",
    re.IGNORECASE,
)
_THEIRS = re.compile(
    r"\b(your|his|her|their)( [\w-]+){0,3}(?<! to)(?<! at)(?<! call)(?<! contact)\W*$"
    r"|\b(you|him|them) (back )?(at|on|via)\W*$|\b(on file|records?|registered|sent|have)\b[^,]*$",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"[.!?]\s")


class Survey:
    """`see` every conversation, then ask for the results."""

    def __init__(self) -> None:
        self._given: defaultdict[str, set[int]] = defaultdict(set)  # conversations, by value
        self._spelling: dict[str, str] = {}
        self._preambles: Counter[int] = Counter()
        self._rows = 0

    def see(self, chat: Chat) -> None:
        self._rows += 1
        if self._rows <= SAMPLE and chat.messages:
            self._preambles.update(map(hash, preamble(chat)))
        for i, found in _offered(chat):
            if len(self._given[found.value]) < MANY:
                self._given[found.value].add(_conversation(chat, i))
                self._spelling.setdefault(found.value, found.text)

    def public(self) -> list[str]:
        """The contacts that the assistant gave to many people as the company's."""
        return sorted(self._spelling[v] for v, own in self._given.items() if len(own) >= MANY)

    def usual(self) -> frozenset[int]:
        """The hashes of the usual system prompts and tools."""
        needed = max(MANY, min(self._rows, SAMPLE) / 5)
        return frozenset(key for key, count in self._preambles.items() if count >= needed)


def preamble(chat: Chat) -> tuple[str, str]:
    """The tools as JSON, and the system prompt."""
    first = chat.messages[0] if chat.messages else {"role": ""}
    return encoded(chat.tools).decode(), first["content"] if first["role"] == "system" else ""


def values_of(contacts: Iterable[str]) -> frozenset[str]:
    """So that a number is known in any spelling."""
    values = set()
    for contact in contacts:
        if not (found := find_contacts(contact)):
            raise InputError(f"public: {contact!r} is not an e-mail address, a number or an IBAN")
        values.add(found[0].value)
    return frozenset(values)


def _offered(chat: Chat) -> Iterator[tuple[int, Found]]:
    """A customer's address is in many replies too, but comes from the user or from a record."""
    for i, found in islice(_in_replies(chat), MAX_CONTACTS):
        text = chat.messages[i]["content"]
        at = text.find(found.text)
        before = _SENTENCE_END.split(text[max(at - 80, 0) : at])[-1]
        is_role = bool(_ROLE.match(found.value))
        if _THEIRS.search(before) and not (is_role and "your" not in before.lower()):
            continue
        sources = _sources(chat, i, found)
        if "user" not in sources and (not sources or is_role or _OURS.search(before)):
            yield i, found


def _in_replies(chat: Chat) -> Iterator[tuple[int, Found]]:
    for i, message in enumerate(chat.messages):
        if message["role"] == "assistant" and message["content"]:
            found = find_contacts(message["content"])
            yield from ((i, one) for one in found if one.kind in ("email", "phone", "iban"))


def _sources(chat: Chat, end: int, found: Found) -> set[str]:
    """The roles of the earlier messages that hold a value, in any spelling."""
    plain = re.compile(r"[\s().\u2010-\u2013-]")
    value = plain.sub("", found.value.lower().partition("@")[0])
    value += "@" if found.kind == "email" else ""
    earlier = ((m["role"], m["content"].lower().replace("%40", "@")) for m in chat.messages[:end])
    return {role for role, text in earlier if value in plain.sub("", text)}


def _conversation(chat: Chat, i: int) -> int:
    """Rows of one person, or of one conversation as it grew, count once."""
    fields = chat.extra | chat.meta
    for name in ("user", "user_id", "session", "session_id", "conversation_id"):
        if fields.get(name):
            return hash(encoded(fields[name]))
    goes_on = any(message["role"] == "user" for message in chat.messages[i:])
    return hash(encoded(chat.messages[:i])) if goes_on else hash(chat.id or chat.where)
