"""Pass 1: parsing rows into chats on disk, and counting what they have in common."""

from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from stemloop.chat.messages import strip_metadata
from stemloop.data.curate.boilerplate import Boilerplate, Requests, collect_requests
from stemloop.data.curate.chat import Chat, looks_like_spans, read_chats
from stemloop.data.curate.config import CurateConfig
from stemloop.data.curate.filters import configured_min_scores
from stemloop.data.curate.fingerprints import message_content, value_hash
from stemloop.data.curate.pii.public import ContactSurvey, RowContacts, find_row_contacts
from stemloop.data.curate.pii.redact import redact
from stemloop.data.curate.spool import MAX_ROW_BYTES, Spool, pack_chat, unpack_chats
from stemloop.errors import InputError
from stemloop.formats.json_stream import Batch, read_json_records, source_name
from stemloop.formats.originals import ORIGINALS_KEY, Swap, missing_originals, read_originals
from stemloop.formats.readers import read_batches
from stemloop.records import Json
from stemloop.utils.files import read_json
from stemloop.utils.parallel import ProcessPool

# Identifies a corrected reply: its trace's id, its index, and a hash of the messages before it.
CorrectionKey = tuple[str, int, int]

TOO_LARGE = f"it holds more than {MAX_ROW_BYTES // 2**20} MB, the limit for one conversation"


class EarlierSurrogates:
    """Finds the original values for input that was redacted before.

    Such input is either curated rows, or traces of the curated tasks in the file `tasks`.
    """

    def __init__(self, source: str, tasks: str | None, wanted: bool) -> None:
        self.source, self.wanted = Path(source).expanduser().resolve(), wanted
        self.tasks = Path(tasks).expanduser() if tasks else _evaluated_tasks(self.source.parent)

    def link(self, chat: Chat) -> Chat:
        """Set `chat.originals` to the real values behind its surrogates."""
        keys = [fields.pop(ORIGINALS_KEY, None) for fields in (chat.meta, chat.extra)]
        if not self.wanted:
            return chat
        if key := keys[0] or keys[1] or (chat.task_id and self._keys.get(chat.task_id)):
            if (swaps := self._swaps.get(str(key))) is None:
                raise missing_originals(chat.where, self.source, "pass --no-originals")
            chat.originals = list(swaps)
        return chat

    @cached_property
    def _keys(self) -> dict[str, str]:
        """The originals key of each task, by id."""
        if not (self.tasks and self.tasks.suffix == ".jsonl" and self.tasks.is_file()):
            return {}
        rows = (r.value for r in read_json_records(str(self.tasks)) if isinstance(r.value, dict))
        return {str(row.get("id")): row[ORIGINALS_KEY] for row in rows if ORIGINALS_KEY in row}

    @cached_property
    def _swaps(self) -> dict[str, tuple[Swap, ...]]:
        return (read_originals(self.tasks) if self.tasks else {}) | read_originals(self.source)


def _evaluated_tasks(folder: Path) -> Path | None:
    """If the folder holds an evaluation, the path of its tasks."""
    with suppress(InputError, OSError, KeyError, TypeError):
        summary = read_json(folder / "summary.json")
        return Path(folder, summary["grader"]["cwd"], Path(summary["data"]["name"]).expanduser())
    return None


class _ReadBatch(NamedTuple):
    chats: bytes
    readable: bool
    requests: Requests
    contacts: list[RowContacts]
    corrected: list[CorrectionKey]


def _read_batch(earlier: EarlierSurrogates, config: CurateConfig, batch: Batch) -> _ReadBatch:
    min_scores = configured_min_scores(config)
    chats = [chat for record in list(batch) for chat in read_chats(record, min_scores)]
    lines = [pack_chat(earlier.link(chat)) for chat in chats]
    for i in (i for i, line in enumerate(lines) if len(line) > MAX_ROW_BYTES):
        chats[i] = Chat(chats[i].where, reason="too_large", detail=TOO_LARGE)
        lines[i] = pack_chat(chats[i])
    return _ReadBatch(
        b"".join(lines),
        any(chat.messages for chat in chats),
        collect_requests(chat.messages for chat in chats),
        list(map(find_row_contacts, chats)) if config.redact else [],
        list(filter(None, map(correction_key, chats))),
    )


def read_input(
    source: str, config: CurateConfig, workers: ProcessPool, spool: Spool
) -> tuple[Boilerplate, ContactSurvey, dict[CorrectionKey, Json]]:
    """Fill the spool with batches of chats, and return what was learned about them.

    The last result has the wrong reply of each correction that was logged without it.
    """
    earlier = EarlierSurrogates(source, config.data, config.originals)
    boilerplate, survey = Boilerplate(), ContactSurvey()
    readable, corrected = False, dict[str, set[CorrectionKey]]()
    for batch in workers.map(partial(_read_batch, earlier, config), read_batches(source)):
        if batch.chats:
            spool.append(batch.chats)
        readable |= batch.readable
        boilerplate.add(batch.requests)
        for row in batch.contacts:
            survey.add(row)
        for key in batch.corrected:
            corrected.setdefault(key[0], set()).add(key)
    if not spool:
        raise InputError(f"{source_name(source)} has no rows")
    if not readable:
        raise InputError(_why_unreadable(source, unpack_chats(spool[0])[0]))
    found = workers.map(partial(_wrong_replies, corrected), spool) if corrected else ()
    return boilerplate, survey, {key: reply for batch in found for key, reply in batch}


def _why_unreadable(source: str, first: Chat) -> str:
    if looks_like_spans(first):
        return (
            f"{source_name(source)} holds spans or a provider's log, not conversations; "
            f"first run: stemloop ingest {source} --out traces.jsonl"
        )
    return f"no row can be read. {first.where}: {redact(first).chat.detail}"


def correction_key(chat: Chat) -> CorrectionKey | None:
    """The reply that a row corrects, if it has only the correction, as `serve --record` writes."""
    if not chat.is_correction or "rejected" in chat.meta_at(at := len(chat.messages) - 1):
        return None
    return str(chat.meta.get("corrects")), at, _history_hash(chat, at)


def _history_hash(chat: Chat, end: int) -> int:
    """Hash the messages before `end`, except the system prompt, which may have changed since."""
    return value_hash([message_content(m) for m in chat.messages[:end] if m["role"] != "system"])


def _wrong_replies(
    wanted: dict[str, set[CorrectionKey]], batch: bytes
) -> list[tuple[CorrectionKey, Json]]:
    found = []
    for chat in unpack_chats(batch):
        joined, messages = chat.meta.get("joined"), chat.messages  # the requests merged into it
        ids = map(str, [chat.id, *(joined if isinstance(joined, list) else ())])
        for key in (key for name in ids for key in wanted.get(name, ())):
            _, at, history = key
            replied = chat.first_reply <= at < len(messages) and messages[at]["role"] == "assistant"
            if replied and _history_hash(chat, at) == history:
                found.append((key, strip_metadata(messages[at])))
    return found
