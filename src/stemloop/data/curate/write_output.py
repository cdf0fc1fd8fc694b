"""The files that curation leaves."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np

from stemloop.chat.json_text import dumps, loads
from stemloop.data.curate.dedup import exact_duplicates, index_mask, is_in
from stemloop.data.curate.features import (
    CODES,
    COPIES,
    REASONS,
    FeatureStore,
    Table,
    count_reasons,
    has_reason,
)
from stemloop.data.curate.fingerprints import value_hash
from stemloop.data.curate.format_rows import BatchPlan, Formatter, Piece
from stemloop.data.curate.minhash import Mask
from stemloop.data.curate.select_tasks import TaskSelection
from stemloop.data.curate.split import Split
from stemloop.data.curate.tasks import ORIGINS
from stemloop.errors import InputError, check_version
from stemloop.formats import originals
from stemloop.records import Json
from stemloop.utils.parallel import ProcessPool

FORMAT = 1
WRITE_BYTES = 2**18  # bytes
DATA_FILES = ("train", "test", "train_tasks", "test_tasks")
PAIR_FILES = ("train_preferences", "test_preferences")
HASH_FIELDS = {
    "sha256": DATA_FILES,
    "preferences_sha256": PAIR_FILES,
    "dropped_sha256": ("dropped",),
}  # by field
FILES = {"report.json", *(f"{name}.jsonl" for names in HASH_FIELDS.values() for name in names)}
SIDES = ("train", "test")


def is_curated(out: Path) -> bool:
    """The folder is replaced whole, so it must hold nothing but an unchanged curation."""
    names = {path.name for path in out.glob("*")} - {".DS_Store"}
    report: Json = {}
    with suppress(OSError, ValueError, TypeError):
        report |= loads((out / "report.json").read_bytes())
    ours = FILES if "preferences_sha256" in report else FILES - {f"{n}.jsonl" for n in PAIR_FILES}
    if foreign := sorted(names - ours if report.get("kind") == "curate" else names):
        raise InputError(f"{out} holds {foreign[0]}, which curate did not write; choose another")
    check_version(report.get("format", FORMAT), FORMAT, out)
    for field, parts in HASH_FIELDS.items():
        if field in report and report[field] != _combined_hash(
            _file_hash(out, name) for name in parts
        ):
            raise InputError(
                f"{out} was changed after curate wrote it, and replacing it would lose that; "
                "move it away, or choose another --out"
            )
    return True


def _file_hash(folder: Path, name: str) -> bytes:
    with suppress(FileNotFoundError), (folder / f"{name}.jsonl").open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return b""


def _combined_hash(hashes: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def write_rows(
    folder: Path, chosen: TaskSelection, split: Split, workers: ProcessPool
) -> tuple[Counter[str], Json]:
    """Write the rows. Returns what `Writer` counted, and the hashes for the report."""
    choice = chosen.choice
    writer = Formatter(choice.config.follow_ups, choice.config.unrated, choice.ledger.turn_names)
    counts: Counter[str] = Counter()
    hashes = {name: hashlib.sha256() for names in HASH_FIELDS.values() for name in names}
    with ExitStack() as stack:
        files = {
            name: stack.enter_context((folder / f"{name}.jsonl").open("wb")) for name in hashes
        }
        (real := folder / originals.SUFFIX).touch(0o600)
        files["originals"] = stack.enter_context(real.open("wb"))
        files["originals"].write(dumps(originals.HEADER) + b"\n")
        for written in workers.map(writer, _plans(chosen, split)):
            counts.update(written.counts)
            for name, pieces in written.pieces.items():
                for chunk in _chunks(pieces):
                    files[name].write(chunk)
                    if name in hashes:
                        hashes[name].update(chunk)
                _start_writeback(files[name])
    return counts, {
        field: _combined_hash(hashes[name].digest() for name in parts)
        for field, parts in HASH_FIELDS.items()
    }


def _chunks(pieces: list[Piece]) -> Iterator[bytes]:
    """Few large writes are faster, but all of a long conversation's tasks would fill memory."""
    held, size = [], 0
    for text, length in pieces:
        held.append(text[:length])
        if (size := size + length) >= WRITE_BYTES:
            yield b"".join(held)
            held, size = [], 0
    yield b"".join(held)


def _start_writeback(file: IO[bytes]) -> None:
    """Have Linux write to disk while we work, so that the final sync waits for little."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _plans(chosen: TaskSelection, split: Split) -> Iterator[BatchPlan]:
    choice, ledger, turns = chosen.choice, chosen.choice.ledger, chosen.turns
    heirs = np.array(list(chosen.named_after.values()), np.int64)
    written = index_mask(len(choice.kept), turns["row"][chosen.tasks | chosen.pairs], heirs)
    written |= choice.kept
    renamed = _unique_ids(ledger, written)
    edges = np.searchsorted(turns["row"], np.array(ledger.starts, np.int32)).tolist()
    ranges = zip(ledger.batches, pairwise(ledger.starts), pairwise(edges), strict=True)
    for chats, (start, end), (first, last) in ranges:
        rows, own = slice(start, end), slice(first, last)
        dropped = (start + np.flatnonzero(~choice.kept[rows])).tolist()
        heirs_of = {
            i: row for i in range(first, last) if (row := chosen.named_after.get(i)) is not None
        }
        yield BatchPlan(
            chats,
            start,
            test=split.test[rows],
            written=written[rows],
            clusters=split.names(rows),
            ids={i: renamed[i] for i in range(start, end) if i in renamed},
            dropped={i: (REASONS[choice.reasons[i]], choice.detail(i)) for i in dropped},
            judged={i: choice.judged[i] for i in range(start, end) if i in choice.judged},
            turns=turns[own],
            origins=chosen.origins[own],
            tasks=chosen.tasks[own],
            pairs=chosen.pairs[own],
            task_ids={
                i - first: renamed.get(row) or ledger.names(row).id for i, row in heirs_of.items()
            },
        )


def _unique_ids(ledger: FeatureStore, written: Mask) -> dict[int, str]:
    """A repeated id gets -2, -3 and so on: `grpo` and `eval` refuse a file in which one recurs."""
    keys, renamed, uses = ledger.rows["name"], {}, dict[int, int]()
    taken = np.sort(keys[written])
    for row, first in zip(*exact_duplicates(np.flatnonzero(written), keys), strict=True):
        base = name = ledger.names(row).id
        while name == base or is_in(np.array([value_hash(name)]), taken)[0]:
            uses[first] = uses.get(first, 1) + 1
            name = f"{base}-{uses[first]}"
        renamed[int(row)] = name
    return renamed


def move_originals(folder: Path, out: Path, count: int) -> None:
    """Out of the new folder, so that sharing the data does not share them."""
    written, target = folder / originals.SUFFIX, originals.originals_path(out)
    originals.check_originals_file(target)
    if count:
        written.replace(target)
    else:
        written.unlink()
        target.unlink(missing_ok=True)


def build_report(chosen: TaskSelection, split: Split, written: Counter[str]) -> Json:
    choice, turns = chosen.choice, chosen.turns
    read, kept, learned = len(choice.kept), int(choice.kept.sum()), choice.learned
    sizes = np.bincount(split.clusters[choice.kept], minlength=1)
    rated = index_mask(read, turns["row"][learned & turns["approved"]])
    # A reply with no fault of its own went with its row.
    masks = np.where(turns["mask"] == 0, choice.reasons[turns["row"]], turns["mask"])
    corrections = choice.rows["correction"] & ~choice.replaced
    return {
        "format": FORMAT,
        "kind": "curate",
        "read": read,
        "kept": kept,
        "dropped": read - kept,
        "unrated": int((choice.kept & ~rated).sum()),
        "clusters": {"count": int((sizes > 0).sum()), "largest": int(sizes.max())},
        "reasons": count_reasons(choice.reasons),
        "funnel": choice.funnel,
        "redactions": dict(sorted(choice.ledger.redactions.items())),
        **{name: written[name] for name in (*SIDES, "originals")},
        "turns": {
            "learned": _by_origin(chosen.origins[learned]),
            "masked": count_reasons(masks[masks != CODES["no_reply"]]),
        },
        "corrections": {
            "found": int(corrections.sum()),
            "added": int((choice.rows["host"] > 0).sum()),
            "learned": int(
                (corrections & (choice.kept | has_reason(choice.reasons, *COPIES))).sum()
            ),
        },
        "preferences": {side: written[f"{side}_preferences"] for side in SIDES},
        "tasks": _task_counts(chosen, split, written),
    }


def _task_counts(chosen: TaskSelection, split: Split, written: Counter[str]) -> Json:
    rows = chosen.row[chosen.tasks]
    held_out = split.test[rows[~chosen.choice.kept[rows]]]
    return {side: written[f"{side}_tasks"] for side in SIDES} | {
        "from_dropped": {"train": int((~held_out).sum()), "test": int(held_out.sum())},
        "follow_ups": written["follow_ups"],
        "label_origins": _by_origin(chosen.origins[chosen.tasks]),
        "unlabelled": written["unlabelled"],
        "left_out": dict(+chosen.left_out),
    }


def _by_origin(origins: Table) -> dict[str, int]:
    counts = zip(ORIGINS, np.bincount(origins).tolist(), strict=False)
    return {origin: count for origin, count in reversed(list(counts)) if count}
