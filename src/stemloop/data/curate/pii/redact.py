"""Redaction: replacing private values with surrogates (stand-ins), made up in the same shape.

A chat's surrogates are seeded by a hash of the chat without its private values. So the same chat
always gets the same ones, different chats get different ones, and a guess at an original can't be
checked against its surrogate.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from random import Random
from typing import Any, NamedTuple

from stemloop.chat.json_text import dumps, loads
from stemloop.data.curate.boilerplate import text_hash
from stemloop.data.curate.chat import Chat
from stemloop.data.curate.filters import schema_fault
from stemloop.data.curate.pii.detect import (
    FRAGMENT_KINDS,
    PiiMatch,
    find_answers,
    find_contacts,
    find_fragments,
    find_in_columns,
    find_pii,
)
from stemloop.data.curate.pii.message_meta import MessageMeta, numeric_meta
from stemloop.data.curate.pii.occurrences import Occurrences
from stemloop.data.curate.pii.public import is_toll_free, tools_and_system
from stemloop.data.curate.pii.surrogates import SurrogateGenerator, format_like
from stemloop.data.curate.text_cache import TextCache
from stemloop.formats.originals import Swap
from stemloop.records import Json

FIELDS = ("messages", "meta", "extra", "raw", "detail", "id", "task_id", "cluster")
MAX_VALUES = 2000  # each is looked for in all of its row
MAX_DRAWS = 20
MIN_CHARS_IN_ID = 9  # a value this long is not in an id or a model's name by chance
_CONTENT_HASH = re.compile(r"[0-9a-f]{24}(~\d+)?((:\d+)?/corrected)?")

_fields_of = attrgetter(*FIELDS)
_find_cached = TextCache(find_pii)  # system prompts and tools recur


@dataclass(frozen=True)
class RedactionRules:
    """What redaction has learned from the whole input, and any extra detector."""

    public: frozenset[str] = frozenset()  # values that stay
    usual: frozenset[int] = frozenset()  # hashes of the system prompts and tools that many share
    find_more: Callable[[Iterable[str]], Iterable[PiiMatch]] | None = None


class Redacted(NamedTuple):
    chat: Chat  # with surrogates
    masked: Chat  # for comparisons: with labels such as [EMAIL_1], and no ids, usage or latency
    kinds: Sequence[str] = ()  # the kind of each replaced value


def redact(chat: Chat, rules: RedactionRules = RedactionRules()) -> Redacted:
    """Replace a chat's private values. If that would break it, the result has a `reason`."""
    tools, system = tools_and_system(chat)
    metas = MessageMeta(chat.messages)
    fields = dict(zip(FIELDS, _fields_of(chat), strict=True), messages=metas.messages)
    if measures := numeric_meta(chat.meta):
        fields["meta"] = chat.meta | dict.fromkeys(measures)
    if not (found := _find_all(chat, fields, metas, tools, rules)):
        if not metas.notes:
            return Redacted(chat, chat)
        messages = metas.comparable(metas.messages, metas.notes)
        return Redacted(chat, _with(chat, {"messages": messages}))
    if len(found) > MAX_VALUES and len({one.value for one in found}) > MAX_VALUES:
        return _discard(chat, f"it holds more than {MAX_VALUES} private values, the limit")
    kept = _values_to_keep(chat, found, rules)
    wholes = (one for one in found if one.kind not in FRAGMENT_KINDS)
    private = {one.value: one.kind for one in wholes if one.value not in kept}
    if private and "source" in chat.meta:
        fields |= _without_content_hashes(fields)
    if _find_cached(tools):
        fields["tools"] = chat.tools
    occurrences, names = Occurrences(dumps([fields, metas.notes]), found), metas.names()
    try:
        masked, masked_notes = _mask(chat, occurrences)
        usual = [t for t in (tools, system) if _find_cached(t) and text_hash(t) in rules.usual]
        name = None if chat.id in names else masked.id  # a row may be named after a response
        surrogates = _draw_surrogates(occurrences, usual, kept, dumps([name, masked.messages]))
        clean, notes = _rebuild(chat, occurrences.replace(surrogates))
    except ValueError:
        return _discard(chat, "a private value can't be replaced without breaking its JSON")
    masked.messages = metas.comparable(masked.messages, masked_notes)
    clean.messages = metas.restored(clean.messages, notes, _redact_names(names, surrogates))
    clean.meta |= measures
    masked.meta |= measures
    swaps = [(one.kind, new, one.text) for one, new in surrogates.items() if new != one.text]
    clean.originals = chat.originals + swaps
    if detail := _broken_schema(chat, clean):
        clean.fail("redaction", detail)
    return Redacted(clean, masked, list(private.values()))


def originals_in(part: Any, chat: Chat) -> list[Swap]:
    """The swaps of a redacted chat whose surrogates occur in `part` of it."""
    text = dumps(part) if chat.originals else b""
    return [swap for swap in chat.originals if swap[1].encode() in text]


def _values_to_keep(chat: Chat, found: list[PiiMatch], rules: RedactionRules) -> set[str]:
    """Public values, and the surrogates from an earlier curation."""
    values = {one.value for one in found if one.value in rules.public or is_toll_free(one)}
    for kind, surrogate, _ in chat.originals:
        values |= {surrogate.lower() if kind == "name" else surrogate}
        values |= {one.value for one in find_contacts(surrogate)}
    return values


def _find_all(
    chat: Chat, fields: Json, metas: MessageMeta, tools: str, rules: RedactionRules
) -> list[PiiMatch]:
    """Find each spelling once. A number that is private anywhere in the chat is so everywhere.

    Values found only in a message's meta come last, so that they change no other surrogate.
    """
    messages, notes = metas.messages, [group for group in metas.notes if group]
    head = messages[0]["content"] if messages else ""
    first = [{**message, "content": ""} for message in messages[:1]]
    rest = [first, messages[1:], *list(fields.values())[1:]]
    noted = dumps(notes).decode() if notes else ""
    text = dumps(rest).decode()
    found = [*_find_cached(head), *find_pii(text), *_find_cached(tools), *find_answers(messages)]
    late = find_pii(noted) if noted else []
    if unsure := {one.text for one in found + late if not one.kind}:
        contents = (message["content"] for message in messages)
        if tables := list(filter(_has_lines, contents)):
            found += _in_tables(tables, unsure)
        late += _in_tables(notes, unsure) if _has_lines(noted) else []
    late += _in_names(metas.names())
    kinds = {one.value: one.kind for one in late + found if one.kind}
    if rules.find_more:
        known = {one.text for one in found + late if one.value in kinds}
        for group, texts in ((found, [messages, chat.info, chat.raw, chat.meta]), (late, notes)):
            more = list(rules.find_more(_texts(texts)))
            group += [one for one in more if one.text not in known]
            kinds = {one.value: one.kind for one in more} | kinds
    found += late
    private = {x.text: PiiMatch(kinds[x.value], x.text, x.value) for x in found if x.value in kinds}
    if len(kinds) <= MAX_VALUES:
        unknown = [one for one in found if one.value not in kinds]
        for part in find_fragments(list(private.values()), unknown, head + text + noted):
            private.setdefault(part.text, part)
    return list(private.values())


def _has_lines(text: str) -> bool:
    return "\n" in text or ("\\" in text and "\\n" in text)


def _in_tables(values: list[Any], numbers: set[str]) -> Iterator[PiiMatch]:
    for text in _texts(values):
        if len(numbers) > 20 or any(number in text for number in numbers):
            yield from find_in_columns(text)


def _in_names(names: list[str]) -> list[PiiMatch]:
    """Find PII in ids and model names. An id can look like any number, so a phone needs a +."""
    found = find_pii("\n".join(names)) if names else ()
    return [one for one in found if one.kind in ("email", "key") or one.text[0] == "+"]


def _redact_names(names: list[str], surrogates: dict[PiiMatch, str]) -> dict[str, str]:
    """Map each id or model name that holds a private value to its redacted form."""
    renamed: dict[str, str] = {}
    every = "\n".join(names)
    held = [one for one in surrogates if one.text in every]
    for one in sorted(held, key=lambda one: -len(one.text)):
        if one.kind == "email" or (one.kind != "name" and len(one.text) >= MIN_CHARS_IN_ID):
            for name in (name for name in set(names) if one.text in name):
                renamed[name] = renamed.get(name, name).replace(one.text, surrogates[one])
    return renamed


def _texts(value: Any) -> Iterator[str]:
    """The human-written texts in a value, including those inside a tool's JSON."""
    if isinstance(value, dict):
        structure = ("role", "id", "type", "tool_call_id", "source", "format", "model")
        content = {key: item for key, item in value.items() if key not in structure}
        is_call = content.keys() == {"name", "arguments"}
        yield from _texts(content["arguments"] if is_call else list(content.values()))
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, str):
        try:
            yield from _texts(json.loads(value)) if value.startswith(("{", "[")) else [value]
        except (ValueError, RecursionError):
            yield value


def _without_content_hashes(fields: Json) -> Json:
    """Drop ids that `ingest` made by hashing the text, since they would confirm a guess."""
    meta, row_id = dict(fields["meta"]), fields["id"]
    if isinstance(joined := meta.get("joined"), list):
        meta["joined"] = [name for name in joined if not _CONTENT_HASH.fullmatch(str(name))]
    if _CONTENT_HASH.fullmatch(str(meta.get("corrects"))):
        del meta["corrects"]
    return {"meta": meta, "id": None if _CONTENT_HASH.fullmatch(row_id or "") else row_id}


def _mask(chat: Chat, occurrences: Occurrences) -> tuple[Chat, list[Json]]:
    """Replace private values with numbered labels, such as [EMAIL_1]."""
    numbers: dict[str, dict[str, int]] = {}
    labels, numerals = {}, {}
    for one in occurrences.found:
        of_kind = numbers.setdefault(one.kind, {})
        n = of_kind.setdefault(one.value, len(of_kind) + 1)
        labels[one] = f"[{one.kind.upper()}_{n}]"
        if one.text.isdigit():
            numerals[one] = str(10 ** (len(one.text) - 1) + n)
    endings = dict.fromkeys(occurrences.endings, "1000")
    try:
        return _rebuild(chat, occurrences.replace(labels | endings))
    except ValueError:  # a label in brackets can't stand where a JSON number stood
        return _rebuild(chat, occurrences.replace(labels | numerals | endings))


def _draw_surrogates(
    occurrences: Occurrences, usual: list[str], kept: set[str], seed: bytes
) -> dict[PiiMatch, str]:
    """Values in the usual system prompt and tools get the same surrogates in every chat."""
    generator, values = SurrogateGenerator(), {value: value for value in kept}
    by_text = {one.text: one for one in occurrences.found}
    shared = [by_text[x.text] for text in usual for x in _find_cached(text) if x.text in by_text]
    for group, group_seed in ((shared, b""), (occurrences.found, seed)):
        if all(one.value in values for one in group):
            continue  # seeding takes as long as a draw
        rng = Random(hashlib.sha256(group_seed).digest())
        for one in group:
            if one.value not in values:
                draws = (generator.draw(one, rng) for _ in range(MAX_DRAWS))
                values[one.value] = _first_unused(one, draws, occurrences, values.values())
    texts = {
        one: one.text if one.value in kept else format_like(one, values[one.value])
        for one in occurrences.found
    }
    return texts | {ending: values[ending.value][-4:] for ending in occurrences.endings}


def _first_unused(
    one: PiiMatch, draws: Iterable[str], occurrences: Occurrences, taken: Iterable[str]
) -> str:
    """The first draw that can't be mistaken for anything in the chat, including its original."""
    fragments = (x for x in occurrences.found if x.value == one.value and x.kind in FRAGMENT_KINDS)
    forms = [one, *fragments]
    for value in draws:
        texts = [format_like(each, value) for each in forms]
        # A fragment may be a number in JSON, which can't start with 0.
        fits = all(part[0] != "0" for part in texts[1:])
        if fits and value not in taken and not any(text in occurrences.text for text in texts):
            break
    return value


def _rebuild(chat: Chat, text: bytes) -> tuple[Chat, list[Json]]:
    """The chat, and the notes of its messages."""
    fields, notes = loads(text)
    return _with(chat, fields), notes


def _with(chat: Chat, fields: Json) -> Chat:
    """Like `dataclasses.replace`, but several times faster."""
    changed = object.__new__(Chat)
    changed.__dict__ = vars(chat) | fields
    return changed


def _discard(chat: Chat, why: str) -> Redacted:
    empty = Chat(chat.where, reason="redaction", detail=why)
    return Redacted(empty, empty)


def _broken_schema(chat: Chat, clean: Chat) -> str | None:
    """The fault of a reply or correction that matched its schema before redaction."""
    for old, new in zip(chat.messages, clean.messages, strict=True):
        if old["role"] != "assistant" or old == new:
            continue
        was, now = old.get("meta", {}), new.get("meta", {})
        for before, after in ((old, new), (was.get("correction"), now.get("correction"))):
            if before != after:
                fault = schema_fault(after, clean.tools, now.get("response_format"))
                if fault and not schema_fault(before, chat.tools, was.get("response_format")):
                    return fault[1]
    return None
