"""Each shortcut of redaction and similarity agrees with the plain way, and is taken."""

import json
import random
import re
import sys
from itertools import product
from types import SimpleNamespace

import pytest

from stemloop.data.curate import boilerplate, text_cache, write_output
from stemloop.data.curate.chat import Chat
from stemloop.data.curate.pii import detect, redact
from stemloop.data.curate.text_cache import ITEM_BYTES, TextCache
from stemloop.utils import secret_patterns
from stemloop.utils.prefilter import KeywordSet

CUES = (
    "phone|Telefon|T\xe9l\xe9phone|homeMobile|mob\u0131le|WhatsApp|tel|cell|fax|msisdn|landline|mob"
    "|handy|Rufnummer|my number|caller id|callback no|sms_num|alt contact|text me|reach us|ring her"
    "|message them|call|dial|contacts|\u7535\u8bdd|SSN|itin|social security|tax id|order|IBAN|card"
    "|pass|db_pass|Password|pwd|pw|Kennwort|api key|apiKeys|keyboard|key|token|max_tokens|hf_token"
    "|auth_tokens|secret|client_secrets2|creds|credit|?sig|passenger|Bearer|Cookie: a|curl -u a"
    "|Authorization: Basic|https://hooks.test/a/|redis://a|cvv|Security code| pin|PIN|name,phone"
)
LINKS = [" ", ": ", "=", ":", '": "', " is ", "\t", "\nAnn,", "", "\\"]
VALUES = [
    *("4155550132", "(415) 555-0132", "415\u2011555\xa00132", "536228741", "536-22-8741", "4821"),
    *("4111 1111 1111 1111", "DE89 3704 0044 0532 0130 00", "GB82WEST12345698765432", "1 2 3"),
    *("2026-07-15", "ann@x.org", "pw1@db:5432", "0f3a" * 8, "sk-" + "a1B2" * 8, "\ud83d", "737"),
]


def texts(count):
    rng, cues = random.Random(0), CUES.split("|")
    yield from map("".join, product(cues, (" ", ": "), ("4155550132", "536228741", "0f3a" * 8)))
    for _ in range(count):
        pairs = ("".join(map(rng.choice, (cues, LINKS, VALUES))) for _ in range(2))
        text = rng.choice([" ", "\n", ", "]).join(pairs)
        yield rng.choice([str, str, str.upper, json.dumps])(text)


def spy(monkeypatch, module, name):
    """The calls that are made of a compiled pattern's methods."""
    pattern, calls = getattr(module, name), []

    def method(name):
        return lambda *given: calls.append(given) or getattr(pattern, name)(*given)

    methods = {each: method(each) for each in ("search", "finditer", "findall")}
    monkeypatch.setattr(module, name, SimpleNamespace(**methods))
    return calls


def test_the_quick_tests_rule_out_only_what_no_pattern_would_find(monkeypatch):
    def everything():
        return [(set(detect.find_pii(text)), list(detect._in_columns(text))) for text in texts(700)]

    def with_any_ending(name, name_kind=secret_patterns.name_kind):
        """The shortcut asks about a name's ending as auth_ENDING."""
        return name_kind(name) or ("key" if name.startswith("auth_") else None)

    fast = everything()
    kinds = {one.kind for found, _ in fast for one in found}
    assert kinds == {"", "email", "phone", "card", "ssn", "iban", "key"}
    assert any(columns for _, columns in fast)
    monkeypatch.setattr(KeywordSet, "find_in", lambda self, text: set(self.keywords))
    monkeypatch.setattr(secret_patterns, "name_kind", with_any_ending)
    monkeypatch.setattr(detect, "_IBAN_START", re.compile(""))
    assert everything() == fast


def test_ordinary_text_meets_none_of_the_slow_patterns(monkeypatch):
    slow = {
        detect: ("_PHONE_CUE", "_ID_CUE", "_IBAN", "_CVV"),
        secret_patterns: ("_NAME_START", "_BEARER", "_COOKIES", "_PEM"),
    }
    calls = {name: spy(monkeypatch, module, name) for module in slow for name in slow[module]}
    monkeypatch.setattr(detect, "_cells", None)
    text = 'The keyboard, 2 of them, came.\n{"item": "1801728040", "credit": 12}'
    assert detect.find_pii(text) == [("", "1801728040", "801728040")]
    assert not list(detect._in_columns(text)) and not any(calls.values())
    detect.find_pii("phone 4155550132, password: hunter22")
    assert calls["_PHONE_CUE"] and calls["_NAME_START"]


def test_signs_may_overlap():
    signs = KeywordSet(["pw", "pwd", "wd", "key", "\\n"])
    for text in ("a pwd", "\ud83d key \xe9", "", *texts(200)):
        assert signs.find_in(text) == {sign for sign in signs.keywords if sign in text}


def test_runs_of_digits_are_those_of_the_plain_pattern():
    plain, rng = re.compile(r"[0-9](?:[ ()./-]{0,3}[0-9]){6,}"), random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("01234567890123 ()./-a\u0661\U0001f44d\ud83d", k=60))
        assert detect._digit_runs(text) == [run.span() for run in plain.finditer(text)]


def test_ascii_has_the_words_and_symbols_of_any_text(monkeypatch):
    text = "".join(f"{chr(c)}aB{chr(c)} " for c in range(128))
    slow = boilerplate.split_words(f"{text} \xe9")[:-1], boilerplate.symbols(f"{text} \xe9")
    monkeypatch.setattr(boilerplate, "_WORD", None)
    monkeypatch.setattr(boilerplate, "_SYMBOL", None)
    assert (boilerplate.split_words(text), boilerplate.symbols(text)) == slow


def test_a_system_prompt_and_tools_are_searched_once(monkeypatch):
    searched = []
    cache = TextCache(lambda text: searched.append(text) or detect.find_pii(text))
    system = {"role": "system", "content": "Write to jo@gmail.com. " + "Be kind. " * 10_000}
    tools = [{"function": {"name": "mail", "description": "As in al@x.org"}}]
    chats = [Chat("", [system, {"role": "user", "content": str(n)}], tools) for n in range(3)]
    results = []
    for find in (cache, detect.find_pii):
        monkeypatch.setattr(redact, "_find_cached", find)
        results.append([redact.redact(chat) for chat in chats])
    assert results[0] == results[1] and results[0][2].kinds == ["email"] * 2 and len(searched) == 2


@pytest.mark.parametrize(("length", "calls"), [(100, 3), (400, 6), (5000, 6)])
def test_a_cache_is_bounded_in_bytes(monkeypatch, length, calls):
    seen, room = [], 3 * (sys.getsizeof("a" * 100) + 2 * ITEM_BYTES)
    monkeypatch.setattr(text_cache, "MAX_BYTES", room)
    cache = TextCache(lambda text: seen.append(text) or [text[0]])
    assert [cache(letter * length) for letter in "abcabc"] == [[letter] for letter in "abcabc"]
    assert len(seen) == calls and sum(map(sys.getsizeof, cache._results)) <= room


def test_each_row_is_checked_against_its_own_tools(curated, make):
    strict = {"name": "refund", "parameters": {"type": "object", "required": ["reason"]}}
    offers = [list(make.tools), [{"type": "function", "function": strict}]] * 2
    call = make.call({"order": "1"})
    rows = [make.chat(make.prose(n), call, id=n, tools=own) for n, own in enumerate(offers)]
    got = curated(rows, holdout=0)
    assert got.why == {"1": "bad_call", "3": "bad_call"}
    assert [task["tools"] for task in got.tasks] == offers


def test_output_is_written_in_chunks_of_bounded_size():
    text = bytes(range(256)) * 40
    pieces = [(text, length) for length in range(0, len(text), 50)]
    chunks = list(write_output._chunks(pieces))
    assert b"".join(chunks) == b"".join(text[:length] for _, length in pieces)
    assert len(chunks) > 2 and max(map(len, chunks)) < write_output.WRITE_BYTES + len(text)
