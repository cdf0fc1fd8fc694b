"""Replacing private values with stand-ins.

A chat's stand-ins are drawn from a hash of the chat with its private values taken out. So the same
chat always gets the same ones, different chats get different ones, and no guess at an original can
be checked against its stand-in.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from random import Random
from typing import Any, NamedTuple

from stemloop.data.curate.chats import Chat
from stemloop.data.curate.checks import call_fault
from stemloop.data.curate.occurrences import Occurrences
from stemloop.data.curate.owners import is_toll_free
from stemloop.data.curate.parts import PARTS, find_parts
from stemloop.data.curate.private import Found, find, find_answers, find_contacts
from stemloop.data.curate.public import preamble
from stemloop.data.curate.spool import decoded, encoded
from stemloop.data.curate.stand_ins import StandIns, spelled
from stemloop.data.curate.tables import find_in_columns
from stemloop.data.curate.wording import text_hash
from stemloop.store.originals import Swap

FIELDS = ("messages", "meta", "extra", "raw", "detail", "id", "task_id", "cluster")
MAX_VALUES = 2000  # each is looked for in all of its row
DRAWS = 20
_CONTENT_HASH = re.compile(r"[0-9a-f]{24}(~\d+)?")

_find_again = lru_cache(256)(find)  # system prompts and tools recur


@dataclass(frozen=True)
class Rules:
    """Small enough to send to another process."""

    public: frozenset[str] = frozenset()  # values that stay
    usual: frozenset[int] = frozenset()  # hashes of the system prompts and tools that many share
    find_more: Callable[[Iterable[str]], Iterable[Found]] | None = None


class Redacted(NamedTuple):
    chat: Chat  # with stand-ins
    masked: Chat  # with [EMAIL_1] and the like, for comparing chats
    counts: Counter[str]  # of values, by kind


def redact(chat: Chat, rules: Rules = Rules()) -> Redacted:
    tools, system = preamble(chat)
    if not (found := _find(chat, tools, rules)):
        return Redacted(chat, chat, Counter())
    if len({one.value for one in found}) > MAX_VALUES:
        return _emptied(chat, f"it holds more than {MAX_VALUES} private values, the limit")
    staying = _staying(chat, found, rules)
    private = {x.value: x.kind for x in found if x.value not in staying and x.kind not in PARTS}
    chat = _without_content_hashes(chat) if private else chat
    names = (*FIELDS, "tools") if _find_again(tools) else FIELDS
    places = Occurrences(encoded({name: getattr(chat, name) for name in names}), found)
    try:
        masked = _masked(chat, places)
        usual = [text for text in (tools, system) if text_hash(text) in rules.usual]
        stand_ins = _stand_ins(places, usual, staying, encoded([masked.id, masked.messages]))
        clean = _rebuilt(chat, places.filled(stand_ins))
    except ValueError:
        return _emptied(chat, "a private value can't be replaced without breaking its JSON")
    clean.originals = chat.originals + [
        (one.kind, new, one.text) for one, new in stand_ins.items() if new != one.text
    ]
    if detail := _spoilt(chat, clean):
        clean.fail("redaction", detail)
    return Redacted(clean, masked, Counter(private.values()))


def originals_in(part: Any, chat: Chat) -> list[Swap]:
    """Those of a redacted chat whose stand-ins are in a part of it."""
    text = encoded(part) if chat.originals else b""
    return [swap for swap in chat.originals if swap[1].encode() in text]


def _staying(chat: Chat, found: list[Found], rules: Rules) -> set[str]:
    """The values that are nobody's own: public ones, and the stand-ins of an earlier curation."""
    values = {one.value for one in found if one.value in rules.public or is_toll_free(one)}
    for kind, stand_in, _ in chat.originals:
        values |= {stand_in.lower() if kind == "name" else stand_in}
        values |= {one.value for one in find_contacts(stand_in)}
    return values


def _find(chat: Chat, tools: str, rules: Rules) -> list[Found]:
    """Each spelling once. A number that is private anywhere in the chat is so everywhere."""
    head = chat.messages[0]["content"] if chat.messages else ""
    first = [{**message, "content": ""} for message in chat.messages[:1]]
    rest = [first, chat.messages[1:], *(getattr(chat, name) for name in FIELDS[1:])]
    found = [
        *(_find_again if len(head) < 2**16 else find)(head),
        *find(text := encoded(rest).decode()),
        *_find_again(tools),
        *find_answers(chat.messages),
    ]
    if unsure := {one.text for one in found if not one.kind}:
        contents = (message["content"] for message in chat.messages)
        for own in _texts([each for each in contents if "\n" in each or "\\n" in each]):
            if len(unsure) > 20 or any(number in own for number in unsure):
                found += find_in_columns(own)
    kinds = {one.value: one.kind for one in found if one.kind}
    if rules.find_more:
        more = list(rules.find_more(_texts([chat.messages, chat.info, chat.raw, chat.meta])))
        known = {one.text for one in found if one.value in kinds}
        found += [one for one in more if one.text not in known]
        kinds = {one.value: one.kind for one in more} | kinds
    private = {x.text: Found(kinds[x.value], x.text, x.value) for x in found if x.value in kinds}
    if len(kinds) <= MAX_VALUES:
        unknown = [one for one in found if one.value not in kinds]
        for part in find_parts(list(private.values()), unknown, head + text):
            private.setdefault(part.text, part)
    return list(private.values())


def _texts(value: Any) -> Iterator[str]:
    """The texts that someone wrote, also within a tool's JSON."""
    if isinstance(value, dict):
        structure = ("role", "id", "type", "tool_call_id", "source", "format", "model")
        own = {key: item for key, item in value.items() if key not in structure}
        yield from _texts(own["arguments"] if "arguments" in own else list(own.values()))
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, str):
        try:
            yield from _texts(json.loads(value)) if value.startswith(("{", "[")) else [value]
        except (ValueError, RecursionError):
            yield value


def _without_content_hashes(chat: Chat) -> Chat:
    """`ingest` names a row without an id by a hash of its text, which would confirm a guess."""
    if "source" not in chat.meta:
        return chat
    meta = dict(chat.meta)
    if isinstance(joined := meta.get("joined"), list):
        meta["joined"] = [name for name in joined if not _CONTENT_HASH.fullmatch(str(name))]
    return replace(chat, meta=meta, id=None if _CONTENT_HASH.fullmatch(chat.id or "") else chat.id)


def _masked(chat: Chat, places: Occurrences) -> Chat:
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
        return _rebuilt(chat, places.filled(labels | endings))
    except ValueError:  # a label in brackets can't stand where a JSON number stood
        return _rebuilt(chat, places.filled(labels | numerals | endings))


def _stand_ins(
    places: Occurrences, usual: list[str], staying: set[str], seed: bytes
) -> dict[Found, str]:
    """The usual system prompt and tools get the same ones in every chat, and so stay shared."""
    maker, values = StandIns(), {value: value for value in staying}
    own = {one.text: one for one in places.found}
    shared = [own[one.text] for text in usual for one in _find_again(text) if one.text in own]
    for group, group_seed in ((shared, b""), (places.found, seed)):
        rng = Random(hashlib.sha256(group_seed).digest()) if group else None
        for one in group:
            if rng and one.value not in values:
                draws = (maker.draw(one, rng) for _ in range(DRAWS))
                values[one.value] = _unused(one, draws, places, values.values())
    texts = {
        one: one.text if one.value in staying else spelled(one, values[one.value])
        for one in places.found
    }
    return texts | {ending: values[ending.value][-4:] for ending in places.endings}


def _unused(one: Found, draws: Iterable[str], places: Occurrences, taken: Iterable[str]) -> str:
    """A stand-in must not be mistaken for anything else in the chat, least of all its original."""
    own = [one, *(x for x in places.found if x.value == one.value and x.kind in PARTS)]
    for value in draws:
        texts = [spelled(each, value) for each in own]
        # A part may be a number in JSON, which can't start with 0.
        fits = all(part[0] != "0" for part in texts[1:])
        if fits and value not in taken and not any(map(places.holds, texts)):
            break
    return value


def _rebuilt(chat: Chat, text: bytes) -> Chat:
    return Chat(**vars(chat) | decoded(text))


def _emptied(chat: Chat, why: str) -> Redacted:
    empty = Chat(chat.where, reason="redaction", detail=why)
    return Redacted(empty, empty, Counter())


def _spoilt(chat: Chat, clean: Chat) -> str | None:
    """What is wrong with a call that matched its schema before."""
    for old, new in zip(chat.messages, clean.messages, strict=True):
        changed = old.get("tool_calls") != new.get("tool_calls")
        fault = changed and call_fault([new], clean.tools)
        if fault and not call_fault([old], chat.tools):
            return fault[1]
    return None
