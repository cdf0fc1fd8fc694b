"""Replacing private values with stand-ins.

A chat's stand-ins are drawn from a hash of the chat with its private values taken out. So the same
chat always gets the same ones, different chats get different ones, and no guess at an original can
be checked against its stand-in.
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
from stemloop.data.curate.filters import call_fault, format_fault
from stemloop.data.curate.pii.detect import PiiMatch, find_answers, find_contacts, find_pii
from stemloop.data.curate.pii.fragments import FRAGMENT_KINDS, find_fragments
from stemloop.data.curate.pii.message_meta import MessageMeta, numeric_meta
from stemloop.data.curate.pii.occurrences import Occurrences
from stemloop.data.curate.pii.owners import is_toll_free
from stemloop.data.curate.pii.public import tools_and_system
from stemloop.data.curate.pii.surrogates import SurrogateGenerator, format_like
from stemloop.data.curate.pii.tables import find_in_columns
from stemloop.data.curate.text_cache import TextCache
from stemloop.formats.originals import Swap
from stemloop.records import Json

FIELDS = ("messages", "meta", "extra", "raw", "detail", "id", "task_id", "cluster")
MAX_VALUES = 2000  # each is looked for in all of its row
MAX_DRAWS = 20
MIN_CHARS_IN_ID = 9  # characters, from which a value is in no id or model's name by chance
_CONTENT_HASH = re.compile(r"[0-9a-f]{24}(~\d+)?((:\d+)?/corrected)?")

_fields_of = attrgetter(*FIELDS)
_find_cached = TextCache(find_pii)  # system prompts and tools recur


@dataclass(frozen=True)
class RedactionRules:
    """Small enough to send to another process."""

    public: frozenset[str] = frozenset()  # values that stay
    usual: frozenset[int] = frozenset()  # hashes of the system prompts and tools that many share
    find_more: Callable[[Iterable[str]], Iterable[PiiMatch]] | None = None


class Redacted(NamedTuple):
    chat: Chat  # with stand-ins
    masked: Chat  # for comparing chats: with [EMAIL_1], and without a turn's id, usage and latency
    kinds: Sequence[str] = ()  # that of each value


def redact(chat: Chat, rules: RedactionRules = RedactionRules()) -> Redacted:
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
    staying = _values_to_keep(chat, found, rules)
    private = {
        x.value: x.kind for x in found if x.value not in staying and x.kind not in FRAGMENT_KINDS
    }
    if private and "source" in chat.meta:
        fields |= _without_content_hashes(fields)
    if _find_cached(tools):
        fields["tools"] = chat.tools
    places, names = Occurrences(dumps([fields, metas.notes]), found), metas.names()
    try:
        masked, masked_notes = _mask(chat, places)
        usual = [
            text
            for text in (tools, system)
            if _find_cached(text) and text_hash(text) in rules.usual
        ]
        name = None if chat.id in names else masked.id  # a row may be named after a response
        stand_ins = _draw_surrogates(places, usual, staying, dumps([name, masked.messages]))
        clean, notes = _rebuild(chat, places.filled(stand_ins))
    except ValueError:
        return _discard(chat, "a private value can't be replaced without breaking its JSON")
    masked.messages = metas.comparable(masked.messages, masked_notes)
    clean.messages = metas.restored(clean.messages, notes, _redact_names(names, stand_ins))
    clean.meta |= measures
    masked.meta |= measures
    clean.originals = chat.originals + [
        (one.kind, new, one.text) for one, new in stand_ins.items() if new != one.text
    ]
    if detail := _broken_schema(chat, clean):
        clean.fail("redaction", detail)
    return Redacted(clean, masked, list(private.values()))


def originals_in(part: Any, chat: Chat) -> list[Swap]:
    """Those of a redacted chat whose stand-ins are in a part of it."""
    text = dumps(part) if chat.originals else b""
    return [swap for swap in chat.originals if swap[1].encode() in text]


def _values_to_keep(chat: Chat, found: list[PiiMatch], rules: RedactionRules) -> set[str]:
    """The values that are nobody's own: public ones, and the stand-ins of an earlier curation."""
    values = {one.value for one in found if one.value in rules.public or is_toll_free(one)}
    for kind, stand_in, _ in chat.originals:
        values |= {stand_in.lower() if kind == "name" else stand_in}
        values |= {one.value for one in find_contacts(stand_in)}
    return values


def _find_all(
    chat: Chat, fields: Json, metas: MessageMeta, tools: str, rules: RedactionRules
) -> list[PiiMatch]:
    """Each spelling once. A number that is private anywhere in the chat is so everywhere.

    What only a message's meta holds comes last, so that it changes no other value's stand-in.
    """
    messages, notes = metas.messages, [own for own in metas.notes if own]
    head = messages[0]["content"] if messages else ""
    first = [{**message, "content": ""} for message in messages[:1]]
    rest = [first, messages[1:], *list(fields.values())[1:]]
    noted = dumps(notes).decode() if notes else ""
    found = [
        *_find_cached(head),
        *find_pii(text := dumps(rest).decode()),
        *_find_cached(tools),
        *find_answers(messages),
    ]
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
        for own, texts in ((found, [messages, chat.info, chat.raw, chat.meta]), (late, notes)):
            more = list(rules.find_more(_texts(texts)))
            own += [one for one in more if one.text not in known]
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
    """An id may have the layout of any number, so only a + marks one as a phone's."""
    found = find_pii("\n".join(names)) if names else ()
    return [one for one in found if one.kind in ("email", "key") or one.text[0] == "+"]


def _redact_names(names: list[str], stand_ins: dict[PiiMatch, str]) -> dict[str, str]:
    """The ids and models' names that hold a private value, each with that replaced."""
    renamed: dict[str, str] = {}
    every = "\n".join(names)
    held = [one for one in stand_ins if one.text in every]
    for one in sorted(held, key=lambda one: -len(one.text)):
        if one.kind == "email" or (one.kind != "name" and len(one.text) >= MIN_CHARS_IN_ID):
            for name in (name for name in set(names) if one.text in name):
                renamed[name] = renamed.get(name, name).replace(one.text, stand_ins[one])
    return renamed


def _texts(value: Any) -> Iterator[str]:
    """The texts that someone wrote, also within a tool's JSON."""
    if isinstance(value, dict):
        structure = ("role", "id", "type", "tool_call_id", "source", "format", "model")
        own = {key: item for key, item in value.items() if key not in structure}
        is_call = own.keys() == {"name", "arguments"}
        yield from _texts(own["arguments"] if is_call else list(own.values()))
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, str):
        try:
            yield from _texts(json.loads(value)) if value.startswith(("{", "[")) else [value]
        except (ValueError, RecursionError):
            yield value


def _without_content_hashes(fields: Json) -> Json:
    """`ingest` names a row without an id by a hash of its text, which would confirm a guess."""
    meta, own = dict(fields["meta"]), fields["id"]
    if isinstance(joined := meta.get("joined"), list):
        meta["joined"] = [name for name in joined if not _CONTENT_HASH.fullmatch(str(name))]
    if _CONTENT_HASH.fullmatch(str(meta.get("corrects"))):
        del meta["corrects"]
    return {"meta": meta, "id": None if _CONTENT_HASH.fullmatch(own or "") else own}


def _mask(chat: Chat, places: Occurrences) -> tuple[Chat, list[Json]]:
    numbers: dict[str, dict[str, int]] = {}
    labels, numerals = {}, {}
    for one in places.found:
        own = numbers.setdefault(one.kind, {})
        n = own.setdefault(one.value, len(own) + 1)
        labels[one] = f"[{one.kind.upper()}_{n}]"
        if one.text.isdigit():
            numerals[one] = str(10 ** (len(one.text) - 1) + n)
    endings = dict.fromkeys(places.endings, "1000")
    try:
        return _rebuild(chat, places.filled(labels | endings))
    except ValueError:  # a label in brackets can't stand where a JSON number stood
        return _rebuild(chat, places.filled(labels | numerals | endings))


def _draw_surrogates(
    places: Occurrences, usual: list[str], staying: set[str], seed: bytes
) -> dict[PiiMatch, str]:
    """The usual system prompt and tools get the same ones in every chat, and so stay shared."""
    maker, values = SurrogateGenerator(), {value: value for value in staying}
    own = {one.text: one for one in places.found}
    shared = [own[one.text] for text in usual for one in _find_cached(text) if one.text in own]
    for group, group_seed in ((shared, b""), (places.found, seed)):
        if all(one.value in values for one in group):
            continue  # seeding takes as long as a draw
        rng = Random(hashlib.sha256(group_seed).digest())
        for one in group:
            if one.value not in values:
                draws = (maker.draw(one, rng) for _ in range(MAX_DRAWS))
                values[one.value] = _first_unused(one, draws, places, values.values())
    texts = {
        one: one.text if one.value in staying else format_like(one, values[one.value])
        for one in places.found
    }
    return texts | {ending: values[ending.value][-4:] for ending in places.endings}


def _first_unused(
    one: PiiMatch, draws: Iterable[str], places: Occurrences, taken: Iterable[str]
) -> str:
    """A stand-in must not be mistaken for anything else in the chat, least of all its original."""
    own = [one, *(x for x in places.found if x.value == one.value and x.kind in FRAGMENT_KINDS)]
    for value in draws:
        texts = [format_like(each, value) for each in own]
        # A part may be a number in JSON, which can't start with 0.
        fits = all(part[0] != "0" for part in texts[1:])
        if fits and value not in taken and not any(map(places.holds, texts)):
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
    """What is wrong with a reply or a correction that matched its schema before."""
    for old, new in zip(chat.messages, clean.messages, strict=True):
        if old["role"] != "assistant" or old == new:
            continue
        was, now = old.get("meta", {}), new.get("meta", {})
        for before, after in ((old, new), (was.get("correction"), now.get("correction"))):
            if before != after:
                fault = _schema_fault(after, clean.tools, now.get("response_format"))
                if fault and not _schema_fault(before, chat.tools, was.get("response_format")):
                    return fault
    return None


def _schema_fault(reply: Json, tools: list[Json], response_format: Json | None) -> str | None:
    fault = call_fault([reply], tools) or format_fault(reply, response_format)
    return fault[1] if fault else None
