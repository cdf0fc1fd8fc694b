"""The files that curation leaves."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import orjson

from stemloop.data.curate.chats import Chat
from stemloop.data.curate.checks import calls_in
from stemloop.data.curate.choose import Choice
from stemloop.data.curate.ledger import digest, labels_in
from stemloop.data.curate.split import Split
from stemloop.data.curate.spool import encoded
from stemloop.errors import InputError, check_version
from stemloop.records import Json, Task, Trace
from stemloop.store import originals
from stemloop.store.traces import task_row, trace_row

FORMAT = 1
DATA = ("train", "test", "train_tasks", "test_tasks")
HASHED = {"sha256": DATA, "dropped_sha256": ("dropped",)}  # by field of the report
FILES = {"report.json", "dropped.jsonl", *(f"{name}.jsonl" for name in DATA)}


def is_curated(out: Path) -> bool:
    """The folder is replaced whole, so it must hold nothing but an unchanged curation."""
    names = {path.name for path in out.glob("*")} - {".DS_Store"}
    report: Json = {}
    with suppress(OSError, ValueError, TypeError):
        report |= orjson.loads((out / "report.json").read_bytes())
    if foreign := sorted(names - FILES if report.get("kind") == "curate" else names):
        raise InputError(f"{out} holds {foreign[0]}, which curate did not write; choose another")
    check_version(report.get("format", FORMAT), FORMAT, out)
    for field, parts in HASHED.items():
        if field in report and report[field] != _version(_hash(out, name) for name in parts):
            raise InputError(
                f"{out} was changed after curate wrote it, and replacing it would lose that; "
                "move it away, or choose another --out"
            )
    return True


def _hash(folder: Path, name: str) -> bytes:
    with suppress(FileNotFoundError), (folder / f"{name}.jsonl").open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return b""


def _version(hashes: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def write(folder: Path, chats: Iterable[Chat], choice: Choice, split: Split) -> Json:
    """Write the rows, and return the counts and the hash for the report."""
    counts: Counter[str] = Counter()
    hashes = {name: hashlib.sha256() for name in (*DATA, "dropped")}
    ids = _Ids()
    with ExitStack() as stack:
        files = {
            name: stack.enter_context((folder / f"{name}.jsonl").open("wb", buffering=2**20))
            for name in (*DATA, "dropped")
        }
        (real := folder / originals.SUFFIX).touch(0o600)
        files["originals"] = stack.enter_context(real.open("wb"))
        files["originals"].write(encoded(originals.HEADER) + b"\n")

        def put(name: str, row: Json) -> None:
            files[name].write(line := encoded(row).lstrip() + b"\n")
            counts[name] += 1
            if name in hashes:
                hashes[name].update(line)

        for i, chat in enumerate(chats):
            side = "test" if split.test[i] else "train"
            if i in choice.judged:
                chat.scores["judge"] = choice.judged[i]
            if choice.kept[i] or choice.tasks[i]:
                chat.id, chat.cluster = ids.unique(chat), split.name(i)
            link = {}
            if swaps := chat.originals:  # all of the row's, since a tool may return any of them
                name = chat.id if choice.kept[i] or choice.tasks[i] else None
                link[originals.FIELD] = key = originals.key_of(name or f"row {i}", swaps)
                put("originals", {"key": key, "swaps": swaps})
            chat.meta |= link
            if choice.kept[i]:
                put(side, _trace(chat))
            else:
                why = {"reason": choice.reasons[i], "detail": choice.details.get(i, chat.detail)}
                row = _trace(chat) if chat.messages else _unread(chat)
                put("dropped", row | why | {"where": chat.where})
            if choice.tasks[i]:
                task = _task(chat, bool(choice.trusted[i]))
                put(f"{side}_tasks", task_row(task) | link)
                counts[f"{side}_dropped"] += not choice.kept[i]
                counts["unlabelled"] += bool(task.tools) and not labels_in(task.info)

    tasks: Json = {side: counts[f"{side}_tasks"] for side in ("train", "test")}
    tasks["from_dropped"] = {side: counts[f"{side}_dropped"] for side in ("train", "test")}
    tasks |= {"unlabelled": counts["unlabelled"], "left_out": dict(choice.tasks_dropped)}
    versions = {
        field: _version(hashes[name].digest() for name in parts) for field, parts in HASHED.items()
    }
    written = {name: counts[name] for name in ("train", "test", "originals")}
    return written | {"tasks": tasks} | versions


def move_originals(folder: Path, out: Path, count: int) -> None:
    """Out of the new folder, so that sharing the data does not share them."""
    written, target = folder / originals.SUFFIX, originals.file_beside(out)
    originals.check_ours(target)
    if count:
        written.replace(target)
    else:
        written.unlink()
        target.unlink(missing_ok=True)


class _Ids:
    """`grpo` and `eval` refuse a file in which an id recurs."""

    def __init__(self) -> None:
        self.uses: dict[str, int] = {}

    def unique(self, chat: Chat) -> str:
        name = base = chat.id or chat.task_id or digest(chat.messages).hex()
        while name in self.uses:
            self.uses[base] += 1
            name = f"{base}-{self.uses[base]}"
        self.uses[name] = 1
        return name


def _trace(chat: Chat) -> Json:
    """Without `turns`: token ids would spell out what was redacted."""
    trace = Trace(
        chat.messages,
        chat.tools,
        chat.task_id,
        cluster=chat.cluster,
        scores=chat.scores,
        reward=chat.reward,
        passed=bool(chat.passed),
        status=chat.status,  # type: ignore[arg-type]
        meta=chat.meta,
        start=chat.first_reply,
    )
    return {"id": chat.id} | trace_row(trace) | chat.extra


def _unread(chat: Chat) -> Json:
    if isinstance(chat.raw, dict):
        return {key: value for key, value in chat.raw.items() if key != "turns"}
    return {"text": chat.raw}


def _task(chat: Chat, trusted: bool) -> Task:
    info = chat.info
    info.pop(originals.FIELD, None)  # that of its task in `--data`
    labelled = "expected_calls" in info or "target_tool_name" in info
    if not labelled and trusted and chat.tools:
        calls = chat.messages[chat.cut].get("tool_calls", [])
        info["expected_calls"] = [call["function"] for call in calls]
    elif not labelled and any(calls_in(chat.messages[: chat.cut])):
        info["unlabelled"] = True  # the calls within its prompt are no labels
    prompt = [{k: v for k, v in m.items() if k != "weight"} for m in chat.messages[: chat.cut]]
    return Task(str(chat.id), prompt, chat.tools, info, chat.cluster)
