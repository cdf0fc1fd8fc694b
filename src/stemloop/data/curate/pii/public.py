"""Learning which contacts are the company's own, and so need no redaction."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from operator import itemgetter
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from stemloop.chat.json_text import dumps
from stemloop.data.curate.boilerplate import text_hash
from stemloop.data.curate.chat import Chat
from stemloop.data.curate.pii.detect import PiiMatch, find_contacts
from stemloop.data.curate.pii.surrogates import LOCALES, MAIL_PROVIDERS, common_names
from stemloop.data.curate.spool import tools_json
from stemloop.data.curate.text_cache import TextCache
from stemloop.errors import InputError
from stemloop.records import Json

MIN_CONVERSATIONS = 5  # a contact is public once this many give it as the company's
MAX_CONTACTS = 20  # how many are examined in a conversation's replies, and in its system prompt
MAX_PROMPT = 2**16  # characters of a system prompt that are examined
MIN_PER_USER_VALUES = 3  # different values after the same words mark a per-user field
MAX_REPORTED = 5  # recurring values in the report
SAMPLE_ROWS = 1000  # a system prompt or tool list in a fifth of these is "usual"
_SEPARATORS = str.maketrans("", "", " \t\r\n\xa0\u2009\u202f()./-\u2010\u2011\u2012\u2013")
_ROLE = re.compile(
    r"(support|help|helpdesk|info|contact|hello|sales|billing|service|care|returns|orders|privacy"
    r"|security|legal|press|feedback|no-?reply|customer[._-]?(service|care|support))@"
)
_US = re.compile(
    r"\b(us|uns|nous|our|support|helpline|hotline|help ?desk|customer (service|care))\b",
    re.IGNORECASE,
)
_INVITATION = re.compile(
    r"(^|please|can|or|,)\W*\b(contact|call|dial|e-?mail|write to|reach( out to)?)( \w+){0,3} \W*$",
    re.IGNORECASE,
)
_THEIRS = re.compile(
    r"\b(your|his|her|their)( [\w-]+){0,3}(?<! to)(?<! at)(?<! call)(?<! contact)\W*$"
    r"|\b(you|him|them) (back )?(at|on|via)\W*$|\b(on file|records?|registered|sent|have)\b[^,]*$",
    re.IGNORECASE,
)
_TITLES = ("Mr", "Mrs", "Ms", "Miss", "Dr", "Herr", "Frau", "Mme", "Sr", "Sra")
_PERSON = re.compile(
    rf"\b(?:{'|'.join(_TITLES)})\.? \w"
    r"|\b[A-Z][a-z]+ [A-Z][a-z]+ ?[,(\u2013-] ?$"  # any name, as in a list of people
    r"|(?i:(?:logged|signed) in|(?:talking|speaking|chatting) (?:to|with)"
    r"|\b(?:user|customer|patient|caller|client|member|guest)"
    r"""(?:'s|"?:|[ _]?(?:e-?mail|phone|mobile|iban|id|name|profile|details|info|is)\b))"""
)
_PERSONA = re.compile(r"(?:[Yy]ou are|[Yy]our name is|I am|I'm) [A-Z]\w+")
_SENTENCE_END = re.compile(r"[.!?]\s" + "".join(rf"(?<!\b{title}\. )" for title in _TITLES))
_CAPITALISED = re.compile(r"\b[A-Z][a-z]{2,}\b")
_DOMAIN = re.compile(r"@([\w.-]+\w)")
# The layout counts too: as bare digits, 8001234567 may be a mobile in India.
_TOLL_FREE = re.compile(
    r"(\+1\D*|1\D+|(?=.{3,4}\D))\(?8(00|33|44|55|66|77|88)\D*\d{3}\D?\d{4}"
    r"|(0|(\+|00)(3[1239]|4[1349]) ?(\(0\))? ?)800\D.*|\+(4[49]800|44 ?808|800)\D?\d.*"
    r"|\+\d{2,3} ?116 ?\d{3}"
)


class Mention(NamedTuple):
    """A contact in a system prompt or a reply."""

    found: PiiMatch
    vote: int  # 1 if given as the company's, -1 as a person's, or 0
    conversation: int  # a hash, if the vote is 1
    field: str = ""  # the words before it in a system prompt


class RowContacts(NamedTuple):
    """What `ContactSurvey` needs to know of one row."""

    where: str
    preamble: tuple[int, ...]  # the hashes of its tools and its system prompt
    mentions: list[Mention]


def find_row_contacts(chat: Chat) -> RowContacts:
    """Summarize a row for `ContactSurvey.add`. This runs in the workers."""
    hashes = tuple(map(text_hash, tools_and_system(chat))) if chat.messages else ()
    return RowContacts(chat.where, hashes, [*_in_prompt(chat), *_in_replies(chat)])


class ContactSurvey:
    """Counts contacts by their normalized value. `add` every row before asking for results."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()  # rows whose system prompt or replies have it
        self._common: dict[str, tuple[PiiMatch, str]] = {}  # frequent ones, with a place
        self._endorsed_by: dict[str, tuple[int, ...]] = {}  # conversations that call it ours
        self._votes: Counter[str] = Counter()  # mentions as the company's, less those as a person's
        self._fields: defaultdict[str, set[str]] = defaultdict(set)  # by the words before them
        self._field_of: dict[str, str] = {}
        self._preambles: Counter[int] = Counter()
        self._rows = 0

    def add(self, row: RowContacts) -> None:
        self._rows += 1
        if self._rows <= SAMPLE_ROWS:
            self._preambles.update(row.preamble)
        for value, found in {one.found.value: one.found for one in row.mentions}.items():
            self._seen[value] += 1
            if self._seen[value] == MIN_CONVERSATIONS:
                self._common[value] = found, row.where
        for (_, _, value), vote, conversation, field in row.mentions:
            if vote and value in self._common:
                self._votes[value] += vote
            if vote > 0 and len(given := self._endorsed_by.get(value, ())) < MIN_CONVERSATIONS:
                self._endorsed_by[value] = tuple({*given, conversation})
            if vote > 0 and field:
                self._field_of.setdefault(value, field)
                if len(self._fields[field]) < MIN_PER_USER_VALUES:
                    self._fields[field].add(value)

    def public(self) -> list[str]:
        """The contacts that many conversations give as the company's."""
        return sorted(
            found.text
            for value, (found, _) in self._common.items()
            if len(self._endorsed_by.get(value, ())) >= MIN_CONVERSATIONS
            and self._votes[value] > 0
            and len(self._fields.get(self._field_of.get(value, ""), ())) < MIN_PER_USER_VALUES
        )

    def recurring(self, public: Collection[str]) -> list[Json]:
        """The most common contacts that get redacted, reported by place and not by value."""
        replaced = [
            {"kind": found.kind, "rows": self._seen[value], "where": where}
            for value, (found, where) in self._common.items()
            if value not in public and not is_toll_free(found)
        ]
        return sorted(replaced, key=itemgetter("rows"), reverse=True)[:MAX_REPORTED]

    def usual(self) -> frozenset[int]:
        """The hashes of the usual system prompts and tools."""
        needed = max(MIN_CONVERSATIONS, min(self._rows, SAMPLE_ROWS) / 5)
        return frozenset(key for key, count in self._preambles.items() if count >= needed)


def tools_and_system(chat: Chat) -> tuple[str, str]:
    """The tools as JSON, and the system prompt."""
    first = chat.messages[0] if chat.messages else {"role": ""}
    return tools_json(chat.tools).decode(), first["content"] if first["role"] == "system" else ""


def contact_values(contacts: Iterable[str]) -> frozenset[str]:
    """Normalize contacts, so that a number is recognized however it is written."""
    values = set()
    for contact in contacts:
        if not (found := find_contacts(contact)):
            raise InputError(f"public: {contact!r} is not an e-mail address, a number or an IBAN")
        values.add(found[0].value)
    return frozenset(values)


def _in_prompt(chat: Chat) -> Iterator[Mention]:
    """The contacts in the system prompt. They count as a reply to the first request."""
    if not chat.messages or chat.messages[0]["role"] != "system":
        return
    if contacts := _in_system(chat.messages[0]["content"][:MAX_PROMPT]):
        first_user = next((i for i, m in enumerate(chat.messages) if m["role"] == "user"), 0)
        conversation = _conversation_hash(chat, first_user + 1)
        yield from (Mention(found, vote, conversation, field) for found, vote, field in contacts)


@TextCache
def _in_system(text: str) -> list[tuple[PiiMatch, int, str]]:
    """Each contact in a system prompt, with its `Mention.vote` and `Mention.field`."""
    contacts: list[tuple[PiiMatch, int, str]] = []
    for found in _contacts(text)[:MAX_CONTACTS]:
        before, after = _words_around(found, text)
        label = re.sub(r"\d", "", before)[-12:]
        # By position too, since a list of branches has the same words before each number.
        field = "" if _US.search(before) else f"{len(contacts)} {label}"
        contacts.append((found, -1 if _is_personal(found, before, after) else 1, field))
    return contacts


def _in_replies(chat: Chat) -> Iterator[Mention]:
    contacts = [(i, text, found) for i, text in _replies(chat) for found in _contacts(text)]
    plain: dict[int, str] = {}

    def is_given_by(is_user: bool, end: int, value: str) -> bool:
        """Whether an earlier message of the user, or of anyone else, holds it in any spelling."""
        for i in reversed(range(end)):
            if (chat.messages[i]["role"] == "user") == is_user:
                if i not in plain:
                    plain[i] = _plain(chat.messages[i]["content"])
                if value in plain[i]:
                    return True
        return False

    for i, text, found in contacts[:MAX_CONTACTS]:
        value = _plain(found.value.partition("@")[0]) + ("@" if found.kind == "email" else "")
        # A customer's address is in many replies too, but comes from the user or from a record.
        if is_given_by(True, i, value):
            continue
        before, after = _words_around(found, text)
        if _is_personal(found, before, after):
            yield Mention(found, -1, 0)
        elif _is_offered(found, before) or not is_given_by(False, i, value):
            yield Mention(found, 1, _conversation_hash(chat, i))
        else:
            yield Mention(found, 0, 0)


def _replies(chat: Chat) -> Iterator[tuple[int, str]]:
    """The text of each reply and correction. A correction may hold the company's right number."""
    for i, message in enumerate(chat.messages):
        if message["role"] == "assistant":
            if message["content"]:
                yield i, message["content"]
            if "meta" in message and (correction := message["meta"].get("correction")):
                yield i, correction["content"]


def _contacts(text: str) -> list[PiiMatch]:
    return [one for one in find_contacts(text) if one.kind in ("email", "phone", "iban")]


def _plain(text: str) -> str:
    return text.lower().replace("%40", "@").translate(_SEPARATORS)


def _conversation_hash(chat: Chat, i: int) -> int:
    """A key by which the rows of one person, or of one growing conversation, count once."""
    fields = chat.extra | chat.meta
    for name in ("user", "user_id", "session", "session_id", "conversation_id"):
        if fields.get(name):
            return xxh3_64_intdigest(dumps(fields[name]))
    if not any(message["role"] == "user" for message in chat.messages[i:]):
        return text_hash(chat.id or chat.where)
    history = [(m["role"], m["content"], m.get("tool_calls")) for m in chat.messages[:i]]
    return xxh3_64_intdigest(dumps(history))


def is_toll_free(found: PiiMatch) -> bool:
    """Whether it is toll-free or a European 116 helpline. Emergency numbers are never matched."""
    return found.kind == "phone" and bool(_TOLL_FREE.fullmatch(found.text))


def _words_around(found: PiiMatch, text: str) -> tuple[str, str]:
    """The text just before and just after a match, within its sentence."""
    at = max(text.find(found.text), 0)
    end = at + len(found.text)
    before, after = text[max(at - 80, 0) : at], text[end : end + 60]
    return _SENTENCE_END.split(before)[-1], _SENTENCE_END.split(after)[0].partition("\n")[0]


def _is_personal(found: PiiMatch, before: str, after: str) -> bool:
    """Whether it is a consumer mailbox, is called someone's, or is next to a person's name."""
    if _ROLE.match(found.value):
        return bool("your" in before.lower() and _THEIRS.search(before))
    # In "Dear Ann, call us on ...", the name is not the owner's.
    near = _PERSONA.sub("", _US.split(before)[-1])
    if _THEIRS.search(before) or _PERSON.search(near):
        return True
    nearby = f"{near} {found.text} {'' if _US.search(before) else after}"
    if any(MAIL_PROVIDERS.fullmatch(domain.lower()) for domain in _DOMAIN.findall(nearby)):
        return True
    return any(word.lower() in _first_names() for word in _CAPITALISED.findall(nearby))


def _is_offered(found: PiiMatch, before: str) -> bool:
    """Whether it is a mailbox such as support@, or follows words such as "contact us"."""
    return bool(_ROLE.match(found.value) or _US.search(before) or _INVITATION.search(before))


@cache
def _first_names() -> frozenset[str]:
    return frozenset(name for locale in LOCALES for name in common_names(locale, "first"))
