"""Finding passwords and keys in text, by their format or by the name before them.

This is shared by log scrubbing and PII redaction. Each pattern has a "sign", a short string that
must be in the text for it to match, so that most patterns are never tried.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

from stemloop.utils.prefilter import KeywordSet, in_ascii

Span = tuple[int, int]
# What a name says of its value. With "maybe", the value is secret only if it looks random.
Kind = Literal["password", "key", "maybe"]
# The syntax around a named value: ?key=x, KEY=x or --key x, key: "x", key=x, the key is x, key x.
Place = Literal["url", "setting", "quoted", "code", "sentence", "beside"]

_PASSWORD = re.compile(
    r"(pass_?(wor[dt]|wd|phrase|code)|kennwort|pwd|(^|_)pw)s?(_?\d+)?$"
    r"|(^|(db|user|admin|root|auth|login|mail|smtp|ftp|ssh|proxy|sql|pg|redis|mongo)_?)pass$"
)
_KEY = re.compile(
    r"((api|access|account|subscription|secret|private|auth|master|signing|encryption|license)_?keys?"
    r"|(api|access|auth|refresh|session|private|bearer|hf)_?token|(api|access|auth)_?tokens"
    r"|secrets?|credentials?|authorization|(^|_)(cookies?|creds?))(_?\d+)?$"
)
_MAYBE = re.compile(r"(^|_)(keys?|tokens?|auth|sig)(_?\d+)?$")
# Names of tools and metrics, such as reset_password, and keys that are no credentials.
_HARMLESS = re.compile(
    r"^(reset|change|update|forgot|verify|check|has|is|no|leaks?|use)_"
    r"|(^|_)(sort|primary|foreign|partition|cache|label|idempotency|public|page|next|continuation"
    r"|eos|bos|pad|unk|stop|special|max|min|num)_(key|token)s?$"
)

# Key formats, by their signs in lower case. Group 1 is the issuer's prefix.
_FORMATS = {
    "sk- pk-lf": r"([sp]k-(?:proj-|ant-|lf-)?)(?=[\w-]{0,40}[0-9A-Z]|[\w-]{0,20}\w{32})"
    r"(?=[\w-]{0,100}\w{12})[\w-]{16,}",
    "k_live_ k_test_ whsec_": r"([sr]k_(?:live|test)_|whsec_)\w{16,}",
    "ghp_ gho_ ghs_ ghu_ ghr_ github_pat_": r"(gh[posur]_|github_pat_)\w{20,}",
    "hf_ gsk_ npm_ xai- pplx-": r"(hf_|gsk_|npm_|xai-|pplx-)[A-Za-z0-9]{30,}",
    "sg.": r"(SG\.)[\w-]{20,24}\.[\w-]{30,}",
    "ya29.": r"(ya29\.)[\w-]{30,}",
    "glpat- xox": r"(glpat-|xox[abprs]-)[\w-]{10,}",
    "akia asia": r"(A[KS]IA)[0-9A-Z]{16}\b",
    "aiza": r"(AIza)[\w-]{30,}",
    "eyj": r"(eyJ)[\w-]{8,2000}+\.[\w-]{8,}\.[\w-]{8,}",
}
_FORMAT_PATTERNS = {
    sign: re.compile(rf"(?<![A-Za-z0-9]){pattern}", re.ASCII)
    for signs, pattern in _FORMATS.items()
    for sign in signs.split()
}
_PEM = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(.{0,8000}?)(?:-----|\"|$)", re.DOTALL)
_PEM_LINE = re.compile(r"[A-Za-z0-9+/=]{16,}")
_BASIC = re.compile(r"""authorization[\s"'\\:=]{1,8}basic ([A-Za-z0-9+/]{8,}=*)""", re.IGNORECASE)
_CURL = re.compile(
    r"""curl [^\n]{0,300}?(?:-u|--user) [\\"']*[\w.@-]+:([^\s"'\\$<]{3,200})(?<!\.)"""
)
_BEARER = re.compile(r"bearer\s+(?=[\w+/.~-]{0,200}\d)([\w+/~-][\w+/.~-]{6,}[\w+/~-]=*)", re.I)
_COOKIES = re.compile(r"""cookie[\\"']*: ?[\\"']*((?:[\w.-]{1,80}=[^\s;"'\\]*+;? ?)+)""", re.I)
COOKIE_VALUE = re.compile(r"""=([^\s;"'\\]{8,})""")  # shorter ones are settings: lang=en
# Whoever knows a webhook's URL can post to it.
_WEBHOOK = re.compile(
    r"(?:(?:://hooks\.|webhookb2/|webhooks?/\d)[\w./@-]{0,200}/|webhooks?/(?=[\w-]{0,40}\d))"
    r"(\w[\w-]{15,})(?![\w-]*[/.]\w)",
    re.ASCII,
)

# A password may hold / and @, so it runs to the last @ before the query.
_LOGIN = re.compile(
    r"""://(?:[^\s/:"\\]{0,128}:(?P<password>(?:(?!://|[?&]\w+=)[^\s"\\]){1,300})
    |(?P<token>(?=[\w-]{0,200}\d)[\w-]{16,200}))@""",
    re.VERBOSE,
)
# With no scheme: user/password@host:1521/db. Without a port, it could be org/model@main.
_SERVER = re.compile(r"@(?:[\w.-]{1,200}:\d{2,5}\b|//|tcp\()")
_BARE_LOGIN = re.compile(r"""(?<![\w./-])(?!jdbc:|oracle:|thin:)\w+[:/]([^\s/"'\\][^\s"'\\]*)$""")
_PORT_AND_PATH = re.compile(r"\d{1,5}[/?#]")

_NAME_SIGNS = ("key", "token", "secret", "pass", "pw", "kennwort", "sig=", "cred")
_NAME_START = re.compile(r"(?:(?i:api|access|account|secret|private|subscription) )?[\w-]*$", re.A)
_ASSIGNMENT = re.compile(
    r"""(?P<name>[\w-]{1,24}+)(?:\\*["']|[*`]{1,2})?
    (?P<link>[ ]?(?:=>?|:|\uff1a)[*]{0,2}[ \t]{0,8}|[ ](?:ist?|to):?[ ]|[ ])
    [*]{0,2}(?:\[(?=\\*["']))?
    (?:(?P<quote>\\*["'`])(?P<quoted>.{1,500}?)(?<!\\)(?P=quote)
      |(?<==)\{(?P<braced>[^{}\s"]*[^\w{}\s".:!()\[\]'][^{}"]{0,100})\}
      |(?:\\*["'`](?=[\w-]{16}))?  # a quote that never closes
       (?P<bare>(?:[^\s"'`\\;&,<>{}\[\]()]|[;&](?=\w)(?![\w -]{1,30}=)){1,4000}+)(?![(\[]))""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_SETTINGS = re.compile(r"[; ]\w[\w ]{0,30}=")  # the rest of a connection string
_PLACEHOLDER = re.compile(
    r"(?i:none|null|nil|true|false|undefined|str|string|text|passw(or)?d|pass|token|key"
    r"|required|optional|incorrect|invalid|expired|missing|wrong|hidden|redacted|reset|changed"
    r"|updated|empty|your[ _-].*|.* (password|required|must|invalid|incorrect)\b.*|password .*)"
    r"|https?://.*|\W+|[xX]+|\$\{.*|\$[A-Z_]+|\{.*\}|<.*>|\[.*\]|%\(?\w*\)?s|.*\(hidden\).*|[A-Z]+(_[A-Z]+)+",
    re.DOTALL,
)
_VARIABLE = re.compile(r"[A-Za-z]*+(?:[_.]++[A-Za-z]++\d?)+")
_RANDOM = re.compile(r"(?=\D*\d)[\w+/~-][\w+/.~-]{14,}[\w+/~-]=*", re.ASCII)

_VALUE_PATTERNS = {"bearer": _BEARER, "curl": _CURL, "basic": _BASIC, "hook": _WEBHOOK}
_ESCAPES = {"\\n": "\n\n", "\\t": "  ", "\\r": "\n\n"}  # same length, so offsets are kept
_SIGNS = KeywordSet(
    [*_FORMAT_PATTERNS, *_NAME_SIGNS, *_VALUE_PATTERNS, *_ESCAPES, "cookie", "private key-", "@"]
)


@lru_cache(4096)
def name_kind(name: str) -> Kind | None:
    """Whether a name such as dbPassword or X-Api-Key suggests a password, a key or neither."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name[-100:]).lower()
    if _HARMLESS.search(name):
        return None
    if _PASSWORD.search(name):
        return "password"
    return "key" if _KEY.search(name) else "maybe" if _MAYBE.search(name) else None


def looks_random(value: str) -> bool:
    return bool(_RANDOM.fullmatch(value))


def key_prefix(key: str) -> str:
    """The prefix that identifies a key's issuer, such as sk-proj-, or ""."""
    return next((m[1] for pattern in _FORMAT_PATTERNS.values() if (m := pattern.match(key))), "")


def find_secrets(text: str) -> list[Span]:
    """The spans of the secrets in the text, which may overlap. JSON needs no unescaping first."""
    signs = _SIGNS.find_in(in_ascii(text).lower())
    if signs <= _ESCAPES.keys():
        return []
    for escape in filter(signs.__contains__, _ESCAPES):
        text = text.replace(escape, _ESCAPES[escape])
    spans = _find_known_keys(text, signs) if not signs.isdisjoint(_FORMAT_PATTERNS) else []
    spans += _find_named_values(text, signs) if not signs.isdisjoint(_NAME_SIGNS) else ()
    for sign, pattern in _VALUE_PATTERNS.items():
        if sign in signs:
            spans += [match.span(1) for match in pattern.finditer(text)]
    if "cookie" in signs:
        for header in _COOKIES.finditer(text):
            spans += [value.span(1) for value in COOKIE_VALUE.finditer(text, *header.span(1))]
    if "private key-" in signs:
        for body in _PEM.finditer(text):
            spans += [line.span() for line in _PEM_LINE.finditer(text, *body.span(1))]
    if "@" in signs:
        spans += [secret for _, secret in find_logins(text)]
    return spans


def find_logins(text: str) -> Iterator[tuple[Span, Span]]:
    """Each `user:password` in a URL or before a server, and the password within it."""
    for login in _LOGIN.finditer(text):
        group = "password" if login["password"] else "token"
        on_web = text.endswith(("http", "https"), 0, login.start())
        is_port = on_web and _PORT_AND_PATH.match(login[group])  # http://host:80/@name
        if not is_port and not login[group].startswith(("${", "{", "<")):
            yield (login.start() + 3, login.end() - 1), login.span(group)
    for server in _SERVER.finditer(text):
        at = server.start()
        word = max(at - 200, text.rfind(" ", max(at - 200, 0), at), 0)
        bare = "://" not in text[word:at] and _BARE_LOGIN.search(text, word, at)
        if bare and not bare[1].startswith(("$", "{", "<", "(hidden)")):
            yield bare.span(), bare.span(1)


def has_known_key(text: str) -> bool:
    """Whether the text holds a key that its format alone gives away."""
    return bool(_find_known_keys(text, _SIGNS.find_in(text.lower())) or _PEM.search(text))


def _find_known_keys(text: str, signs: set[str]) -> list[Span]:
    patterns = (pattern for sign, pattern in _FORMAT_PATTERNS.items() if sign in signs)
    return [match.span() for pattern in patterns for match in pattern.finditer(text)]


def _find_named_values(text: str, signs: set[str]) -> Iterator[Span]:
    """Values after a name, as in DB_PASS=..., "password": "..." or ?api_key=..."""
    lower = in_ascii(text).lower()
    for sign in filter(signs.__contains__, _NAME_SIGNS):
        at = lower.find(sign)
        while at >= 0:
            end = at + len(sign)
            if (found := _ASSIGNMENT.match(text, at)) and (span := _secret_span(text, found)):
                yield span
                end = span[1]
            at = lower.find(sign, end)


def _secret_span(text: str, found: re.Match[str]) -> Span | None:
    # Rule out a name by its ending, such as "keyboard", before the slow search for its start.
    if name_kind(f"auth_{found['name']}") is None:
        return None
    start = _NAME_START.search(text, max(found.start() - 40, 0), found.start())
    assert start is not None
    name = start[0] + found["name"]
    if (kind := name_kind(name)) is None:
        return None
    group = next(group for group in ("quoted", "braced", "bare") if found[group])
    value = found[group].rstrip(".:?*") if group == "bare" else found[group]
    is_folder = name.upper().endswith("PWD") and value.startswith("/")
    if not value or is_folder or _PLACEHOLDER.fullmatch(value):
        return None
    place = _classify_place(text, start.start(), name, found)
    is_secret = _is_secret(kind, place, value, name)
    return (found.start(group), found.start(group) + len(value)) if is_secret else None


def _classify_place(text: str, start: int, name: str, found: re.Match[str]) -> Place:
    link, after = found["link"], text[found.end() : found.end() + 1]
    if link == "=" and text[start - 1 : start] in ("?", "&", ";"):
        return "url"
    if link == " ":
        return "setting" if name.startswith("--") else "beside"
    if found["bare"] is None:
        return "quoted"
    if link == "=" and (name.isupper() or _SETTINGS.match(text, found.end())):
        return "setting"
    ends_line = link.startswith(":") and after in '\n"\\' and not found["bare"].endswith(".")
    return "code" if link == "=" or ends_line else "sentence"


def _is_secret(kind: Kind, place: Place, value: str, name: str) -> bool:
    """The weaker the evidence from the name and the syntax, the more random the value must look."""
    if kind == "maybe" and not (name.isupper() and name.endswith(("_KEY", "_KEYS", "_TOKEN"))):
        # A bare "key" is often a dictionary key.
        if name.lower() == "key":
            return place == "url" and looks_random(value)
        return place == "url" or looks_random(value)
    if place == "url":
        return True
    if kind == "key" and name in ("secret", "credentials") and value.isalpha() and len(value) < 12:
        return False  # a game's secret, or fetch's credentials: "include"
    if place == "quoted":
        return len(value) > 2 and (kind == "password" or " " not in value)
    if place == "setting":
        return len(value) > 3 and not value.startswith(("-", "os.", "process.", "self.", "args."))
    if place == "code":
        return (_is_literal(value) and value not in name) or looks_random(value)
    if place == "sentence" and kind == "password":
        return _is_literal(value) and bool(re.search(r"\d|\w[!@#$%^*]+\w", value))
    return looks_random(value)


def _is_literal(value: str) -> bool:
    """Whether a value in code is a literal, unlike the variable in password=args.password."""
    return len(value) > 3 and not _VARIABLE.fullmatch(value)
