"""Writing the output folder: the data files and `report.json`."""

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
from stemloop.data.curate.dedup import Mask, exact_duplicates, index_mask, is_in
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
from stemloop.data.curate.select_tasks import TaskSelection
from stemloop.data.curate.split import Split
from stemloop.data.curate.tasks import ORIGINS
from stemloop.errors import InputError, check_version
from stemloop.formats import originals
from stemloop.records import Json
from stemloop.utils.parallel import ProcessPool, batched

FORMAT = 1
WRITE_BYTES = 2**18
DATA_FILES = ("train", "test", "train_tasks", "test_tasks")
PAIR_FILES = ("train_preferences", "test_preferences")
# The report's hash fields, each with the files that it covers.
HASH_FIELDS = {"sha256": DATA_FILES, "preferences_sha256": PAIR_FILES}
HASH_FIELDS |= {"dropped_sha256": ("dropped",)}
FILES = {"report.json", *(f"{name}.jsonl" for names in HASH_FIELDS.values() for name in names)}
SIDES = ("train", "test")


def is_curated(out: Path) -> bool:
    """Check that a folder holds only an unchanged earlier output, since it is replaced whole."""
    names = {path.name for path in out.glob("*")} - {".DS_Store"}
    report: Json = {}
    with suppress(OSError, ValueError, TypeError):
        report |= loads((out / "report.json").read_bytes())
    pair_files = {f"{name}.jsonl" for name in PAIR_FILES}
    expected = FILES if "preferences_sha256" in report else FILES - pair_files
    if foreign := sorted(names - expected if report.get("kind") == "curate" else names):
        raise InputError(f"{out} holds {foreign[0]}, which curate did not write; choose another")
    check_version(report.get("format", FORMAT), FORMAT, out)
    for field, parts in HASH_FIELDS.items():
        if field in report and report[field] != _combined_hash(_file_hash(out, n) for n in parts):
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
    folder: Path, selected: TaskSelection, split: Split, workers: ProcessPool
) -> tuple[Counter[str], Json]:
    """Write the data files. Returns the formatter's counts, and the hashes for the report."""
    selection = selected.selection
    config = selection.config
    writer = Formatter(config.follow_ups, config.unrated, selection.features.turn_names)
    counts: Counter[str] = Counter()
    hashes = {name: hashlib.sha256() for names in HASH_FIELDS.values() for name in names}
    with ExitStack() as stack:
        files = {n: stack.enter_context((folder / f"{n}.jsonl").open("wb")) for n in hashes}
        (private := folder / originals.SUFFIX).touch(0o600)
        files["originals"] = stack.enter_context(private.open("wb"))
        files["originals"].write(dumps(originals.HEADER) + b"\n")
        for written in workers.map(writer, _plans(selected, split)):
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
    """A few large writes are faster, but all of a long conversation's tasks would fill memory."""
    return map(b"".join, batched((text[:length] for text, length in pieces), WRITE_BYTES, len))


def _start_writeback(file: IO[bytes]) -> None:
    """Ask Linux to start writing to disk now, so that the final sync is short."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _plans(selected: TaskSelection, split: Split) -> Iterator[BatchPlan]:
    selection, features, turns = selected.selection, selected.selection.features, selected.turns
    named_after = selected.named_after
    donors = np.array(list(named_after.values()), np.int64)
    written = index_mask(len(selection.kept), turns["row"][selected.tasks | selected.pairs], donors)
    written |= selection.kept
    renamed = _unique_ids(features, written)
    edges = np.searchsorted(turns["row"], np.array(features.starts, np.int32)).tolist()
    ranges = zip(features.batches, pairwise(features.starts), pairwise(edges), strict=True)
    for chats, (start, end), (first, last) in ranges:
        rows, in_batch = slice(start, end), slice(first, last)
        dropped = (start + np.flatnonzero(~selection.kept[rows])).tolist()
        donor_of = {i - first: named_after[i] for i in range(first, last) if i in named_after}
        yield BatchPlan(
            chats,
            start,
            test=split.test[rows],
            written=written[rows],
            clusters=split.names(rows),
            ids={i: renamed[i] for i in range(start, end) if i in renamed},
            dropped={i: (REASONS[selection.reasons[i]], selection.detail(i)) for i in dropped},
            judged={i: selection.judged[i] for i in range(start, end) if i in selection.judged},
            turns=turns[in_batch],
            origins=selected.origins[in_batch],
            tasks=selected.tasks[in_batch],
            pairs=selected.pairs[in_batch],
            task_ids={i: renamed.get(row) or features.names(row).id for i, row in donor_of.items()},
        )


def _unique_ids(features: FeatureStore, written: Mask) -> dict[int, str]:
    """Add -2, -3 and so on to repeated ids, which `grpo` and `eval` would refuse."""
    keys, renamed, uses = features.rows["name"], {}, dict[int, int]()
    taken = np.sort(keys[written])
    for row, first in zip(*exact_duplicates(np.flatnonzero(written), keys), strict=True):
        base = name = features.names(row).id
        while name == base or is_in(np.array([value_hash(name)]), taken)[0]:
            uses[first] = uses.get(first, 1) + 1
            name = f"{base}-{uses[first]}"
        renamed[int(row)] = name
    return renamed


def move_originals(folder: Path, out: Path, count: int) -> None:
    """Move the original values out of the folder, so that sharing the data does not share them."""
    written, target = folder / originals.SUFFIX, originals.originals_path(out)
    originals.check_originals_file(target)
    if count:
        written.replace(target)
    else:
        written.unlink()
        target.unlink(missing_ok=True)


def build_report(selected: TaskSelection, split: Split, written: Counter[str]) -> Json:
    selection, turns = selected.selection, selected.turns
    read, kept, learned = len(selection.kept), int(selection.kept.sum()), selection.learned
    sizes = np.bincount(split.clusters[selection.kept], minlength=1)
    rated = index_mask(read, turns["row"][learned & turns["approved"]])
    # A reply with no fault of its own was dropped with its row.
    masks = np.where(turns["mask"] == 0, selection.reasons[turns["row"]], turns["mask"])
    corrections = selection.rows["correction"] & ~selection.replaced
    kept_or_copy = selection.kept | has_reason(selection.reasons, *COPIES)
    return {
        "format": FORMAT,
        "kind": "curate",
        "read": read,
        "kept": kept,
        "dropped": read - kept,
        "unrated": int((selection.kept & ~rated).sum()),
        "clusters": {"count": int((sizes > 0).sum()), "largest": int(sizes.max())},
        "reasons": count_reasons(selection.reasons),
        "funnel": selection.funnel,
        "redactions": dict(sorted(selection.features.redactions.items())),
        **{name: written[name] for name in (*SIDES, "originals")},
        "turns": {
            "learned": _by_origin(selected.origins[learned]),
            "masked": count_reasons(masks[masks != CODES["no_reply"]]),
        },
        "corrections": {
            "found": int(corrections.sum()),
            "added": int((selection.rows["rows_back"] > 0).sum()),
            "learned": int((corrections & kept_or_copy).sum()),
        },
        "preferences": {side: written[f"{side}_preferences"] for side in SIDES},
        "tasks": _task_counts(selected, split, written),
    }


def _task_counts(selected: TaskSelection, split: Split, written: Counter[str]) -> Json:
    rows = selected.row[selected.tasks]
    held_out = split.test[rows[~selected.selection.kept[rows]]]
    return {side: written[f"{side}_tasks"] for side in SIDES} | {
        "from_dropped": {"train": int((~held_out).sum()), "test": int(held_out.sum())},
        "follow_ups": written["follow_ups"],
        "label_origins": _by_origin(selected.origins[selected.tasks]),
        "unlabelled": written["unlabelled"],
        "left_out": dict(+selected.left_out),
    }


def _by_origin(origins: Table) -> dict[str, int]:
    counts = zip(ORIGINS, np.bincount(origins).tolist(), strict=False)
    return {origin: count for origin, count in reversed(list(counts)) if count}
